"""Growth of time and memory with input size: along each dimension of an export, and up to a million patients."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from measurement import BenchmarkContext, Command, print_table, run_commands

_EVENT_BATCH_SIZE = 2_000_000
_HISTORY_DAYS = 1000
_HEADER = ["Model", "Step", "Smaller", "Ten times larger", "Time ratio", "Memory ratio"]
STUDY_TEMPLATE = """
[tables]
patients = {{ path = "patients.csv", patient = "id", columns = ["age", "sex"] }}
labs = {{ path = "labs.csv", patient = "id", time = "day", time_unit = "days", code = "test", value = "value" }}
diagnoses = {{ path = "diagnoses.csv", patient = "id", time = "day", time_unit = "days", code = "code" }}

[task]
predict_at = {prediction_times}
horizons = ["5y"]
outcomes.death = {{ table = "patients", event = "died", time = "last_seen", time_unit = "days" }}
"""


class ExportShape(NamedTuple):
    """Dimensions of a synthetic export.

    Attributes:
        patient_count: Number of patients.
        events_per_patient: A fifth are diagnoses, and the rest are results of 20 lab tests.
        code_count: Number of distinct diagnosis codes.
        times_per_patient: Number of prediction times.
    """

    patient_count: int
    events_per_patient: int
    code_count: int = 200
    times_per_patient: int = 1

    def __str__(self) -> str:
        return " / ".join(f"{size:,}" for size in self)


def measure_shapes(context: BenchmarkContext, models: list[str]) -> None:
    """Print the cost of `models` as each dimension of an export, scaled by `context`, grows tenfold."""
    scale = context.scale_count
    cases = {
        "Few patients, very long histories": (ExportShape(300, scale(5_000, 50)), "events_per_patient"),
        "Many patients, short histories": (ExportShape(scale(30_000), 5), "patient_count"),
        "Thousands of codes": (ExportShape(scale(10_000), 200, code_count=1_000), "code_count"),
        "Many prediction times": (ExportShape(scale(1_000), 500, times_per_patient=10), "times_per_patient"),
    }
    _fill_kernel_cache(context, models)
    for name, (smaller, dimension) in cases.items():
        larger = smaller._replace(**{dimension: 10 * getattr(smaller, dimension)})
        for directory, shape in zip(_get_export_directories(context), (smaller, larger), strict=True):
            _write_export(directory, shape)
        caption = f"{name}: {smaller}, then {larger} (patients / events each / codes / prediction times each)."
        print_table(caption, _HEADER, _measure_rows(context, models))


def measure_scale(context: BenchmarkContext, models: list[str]) -> None:
    """Print the cost of `models` on 100,000 and on 1,000,000 simulated patients, scaled by `context`."""
    _fill_kernel_cache(context, models)
    descriptions, base_count = [], context.scale_count(100_000)
    for directory, patient_count in zip(_get_export_directories(context), (base_count, 10 * base_count), strict=True):
        run_commands(context.build_cli_command("simulate", "--patients", patient_count, "--out", directory))
        tables = (pl.scan_csv(directory / f"{name}.csv") for name in ("labs", "diagnoses", "drugs"))
        event_count = sum(table.select(pl.len()).collect().item() for table in tables)
        descriptions.append(f"{patient_count:,} simulated patients with {event_count:,} events")
    print_table(f"{', then '.join(descriptions)}.", _HEADER, _measure_rows(context, models))


def _fill_kernel_cache(context: BenchmarkContext, models: list[str]) -> None:
    """Run `models` once on a small export, so that no measurement includes compilation."""
    _write_export(directory := context.directory / "warm-up", ExportShape(300, 50))
    for model in models:
        run_commands(*_build_commands(context, directory, model))


def _get_export_directories(context: BenchmarkContext) -> tuple[Path, Path]:
    return context.directory / "smaller", context.directory / "larger"


def _build_commands(context: BenchmarkContext, directory: Path, model: str) -> list[Command]:
    return context.build_train_predict_commands(directory / "study.toml", directory, model, directory / "out")


def _measure_rows(context: BenchmarkContext, models: list[str]) -> Iterator[list[object]]:
    directories = _get_export_directories(context)
    for model in models:
        commands_by_size = (_build_commands(context, directory, model) for directory in directories)
        for step, *commands in zip(("train --folds 0", "predict"), *commands_by_size, strict=True):
            smaller_cost, larger_cost = map(context.measure_median, commands)
            ratios = (f"{larger / smaller:.1f}" for smaller, larger in zip(smaller_cost, larger_cost, strict=True))
            yield [f"`{model}`", f"`{step}`", smaller_cost, larger_cost, *ratios]
    for directory in directories:
        shutil.rmtree(directory)


def _write_export(directory: Path, shape: ExportShape) -> None:
    """Write an export and its study in batches of patients, so that it can be larger than memory."""
    directory.mkdir()
    batch_size = max(_EVENT_BATCH_SIZE // shape.events_per_patient, 1)
    for start in range(0, shape.patient_count, batch_size):
        ids = np.arange(start, min(start + batch_size, shape.patient_count))
        for name, table in _simulate_tables(ids, shape).items():
            with (directory / f"{name}.csv").open("ab") as file:
                table.write_csv(file, include_header=start == 0)
    days = np.linspace(_HISTORY_DAYS, 0, shape.times_per_patient, endpoint=False)[::-1]
    (directory / "study.toml").write_text(STUDY_TEMPLATE.format(prediction_times=[f"{day:.0f}d" for day in days]))


def _simulate_tables(ids: np.ndarray, shape: ExportShape) -> dict[str, pl.DataFrame]:
    """Simulate patients whose latent frailty drives mortality, some lab values and the codes, so there is a signal."""
    rng = np.random.default_rng(ids[0])
    age, frailty = rng.normal(65, 12, len(ids)), rng.normal(size=len(ids))
    death_day = _HISTORY_DAYS + rng.exponential(6000 * np.exp(-frailty - (age - 65) / 25))
    censoring_day = _HISTORY_DAYS + 3000
    patients = {
        "id": ids,
        "age": age.round(),
        "sex": rng.choice(["F", "M"], len(ids)),
        "died": (death_day < censoring_day).astype(np.int8),
        "last_seen": np.minimum(death_day, censoring_day).round() + 1,
    }

    def simulate_events(events_per_patient: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        days = np.sort(rng.uniform(0, _HISTORY_DAYS, (len(ids), events_per_patient))).round(2).ravel()
        return np.repeat(frailty, events_per_patient), {"id": np.repeat(ids, events_per_patient), "day": days}

    diagnoses_per_patient = shape.events_per_patient // 5
    lab_frailty, labs = simulate_events(shape.events_per_patient - diagnoses_per_patient)
    test_index = rng.integers(20, size=len(lab_frailty))
    labs["value"] = (50 + 10 * rng.normal(lab_frailty * (test_index < 5) * labs["day"] / _HISTORY_DAYS)).round(1)
    diagnosis_frailty, diagnoses = simulate_events(diagnoses_per_patient)
    code_quantile = rng.random(len(diagnosis_frailty)) ** (3 * np.exp(diagnosis_frailty / 5))
    code_index = (shape.code_count * code_quantile).astype(np.int64)
    return {
        "patients": pl.DataFrame(patients),
        "labs": pl.DataFrame(labs).with_columns(test="test " + pl.Series(test_index).cast(pl.String)),
        "diagnoses": pl.DataFrame(diagnoses).with_columns(code="C" + pl.Series(code_index).cast(pl.String)),
    }
