"""Example cohorts: simulated patients with known true risks, and the public NAFLD cohort."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError, suggest_closest
from chartcast.core.storage.atomic_write import write_directory_atomically
from chartcast.core.study import Study
from chartcast.synthetic.readmissions import simulate_readmissions
from chartcast.synthetic.table_builders import PatientBatch
from chartcast.synthetic.ulcer_bleed import simulate_ulcer_bleeds

MAX_PATIENTS = 10_000_000
PATIENT_BATCH_SIZE = 50_000

_GENERATORS = {"risk": simulate_ulcer_bleeds, "diagnoses": simulate_readmissions}
_STUDY_FILES = {"risk": "ulcer-bleed.toml", "diagnoses": "admissions.toml"}
_TRUE_RISK_TABLE = "truth"


def read_study_text(name: str) -> str:
    """Return the text of the packaged study file `name`."""
    return (files(__name__) / "studies" / name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Simulation:
    """A simulated cohort, generated on first use. `simulate` creates it.

    Attributes:
        patients: Number of patients.
        task: `"risk"` or `"diagnoses"`.
        seed: Random seed.
    """

    patients: int
    task: str
    seed: int

    @cached_property
    def tables(self) -> dict[str, pl.DataFrame]:
        """The simulated export, by table name."""
        return {name: frame for name, frame in self._frames.items() if name != _TRUE_RISK_TABLE}

    @property
    def truth(self) -> pl.DataFrame:
        """The true risks, with columns `patient`, `predict_at`, `outcome`, `horizon` and `true_risk`."""
        return self._frames[_TRUE_RISK_TABLE]

    @property
    def study_text(self) -> str:
        """The TOML text of the study, whose paths are those that `save` writes."""
        return read_study_text(_STUDY_FILES[self.task])

    @property
    def study(self) -> Study:
        """The study, with in-memory tables instead of paths."""
        config = tomllib.loads(self.study_text)
        tables = {name: table | {"path": self.tables[name]} for name, table in config["tables"].items()}
        return Study.from_dict(config | {"tables": tables})

    def save(self, directory: str | Path, *, force: bool = False) -> None:
        """Write the tables and true risks as CSV files, and the study as study.toml.

        Patients are generated and written in batches, so memory use does not grow with their number.

        Args:
            directory: Output directory.
            force: Whether to replace existing output.
        """
        table_names = [*tomllib.loads(self.study_text)["tables"], _TRUE_RISK_TABLE]
        file_names = ("study.toml", *(f"{name}.csv" for name in table_names))
        with write_directory_atomically(Path(directory), file_names, force) as temp_directory:
            for batch_index, tables in enumerate(self._generate_batches()):
                for name in table_names:
                    with (temp_directory / f"{name}.csv").open("ab") as file:
                        tables[name].write_csv(file, include_header=batch_index == 0)
            (temp_directory / "study.toml").write_text(self.study_text, encoding="utf-8")

    @cached_property
    def _frames(self) -> dict[str, pl.DataFrame]:
        batches = list(self._generate_batches())
        return {name: pl.concat(batch[name] for batch in batches) for name in batches[0]}

    def _generate_batches(self) -> Iterator[dict[str, pl.DataFrame]]:
        generate_tables, rng = _GENERATORS[self.task], np.random.default_rng(self.seed)
        for offset in range(0, self.patients, PATIENT_BATCH_SIZE):
            batch = PatientBatch(
                offset, min(PATIENT_BATCH_SIZE, self.patients - offset), self.patients > PATIENT_BATCH_SIZE
            )
            tables, true_risks = generate_tables(batch, rng)
            yield tables | {_TRUE_RISK_TABLE: true_risks}


def simulate(patients: int = 2000, task: str = "risk", *, seed: int = 0) -> Simulation:
    """Simulate a hospital's export with known true risks.

    Args:
        patients: Number of patients, from 1 to 10,000,000.
        task: `"risk"` for death after an ulcer bleed, or `"diagnoses"` for the diagnoses of each admission.
        seed: Random seed.

    Returns:
        The tables, a study that describes them, and the true risks.

    Raises:
        ParameterError: If `task` is unknown or `patients` is out of range.
    """
    if task not in _GENERATORS:
        raise ParameterError(t"{Parameter('task')} '{task}' is unknown. {suggest_closest(task, _GENERATORS)}")
    if not 0 < patients <= MAX_PATIENTS:
        raise ParameterError(t"{Parameter('patients')} must be between 1 and {MAX_PATIENTS:,}, got {patients:,}.")
    return Simulation(patients, task, seed)
