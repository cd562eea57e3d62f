"""Predictive performance of models on the public data sets, with fixed protocols and identical folds.

python benchmarks/accuracy.py DATA [--tasks A,B] [--models auto,trees] [--out DIR]

DATA has one directory per data set, as listed in docs/data.md. The first model is the reference.
"""

import argparse
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

import chartcast
from chartcast.core.glm import fit_logistic, logit
from chartcast.core.study import Study, ValidationConfig

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
TASKS = {
    "physionet": ("physionet2012", "physionet2012"),
    "physionet-folds": ("physionet2012", "physionet2012"),
    "nafld": ("nafld", "nafld"),
    "nafld-diagnoses": ("nafld-diagnoses", "nafld"),
    "diabetes130": ("diabetes130", "diabetes130"),
    "eicu": ("eicu", "eicu-demo"),
}
"""Names of the example study and of the data directory, by task."""
_METRIC_COLUMNS_PATTERN = "^(model|horizon|auroc.*|auprc|mean_risk|observed_risk|calibration_slope|seconds)$"


@contextmanager
def _prepare_data(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or for PhysioNet its extracted archives with a fold (RecordID modulo 5) in the outcomes."""
    if "physionet" not in directory.name:
        yield directory
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        for archive_path in directory.glob("*.tar.xz"):
            with tarfile.open(archive_path) as archive:
                archive.extractall(temp_directory, filter="data")
        for outcomes_path in directory.glob("Outcomes-*.txt"):
            outcomes = pl.read_csv(outcomes_path).with_columns(fold=pl.col("RecordID") % 5)
            outcomes.write_csv(Path(temp_directory, outcomes_path.name))
        yield Path(temp_directory)


def _print_pooled_slopes(predictions: pl.DataFrame) -> None:
    for (model,), scores in predictions.group_by("model", maintain_order=True):
        design = np.column_stack([np.ones(scores.height), logit(scores["risk"].to_numpy())])
        (_, slope), _ = fit_logistic(design, scores["observed"].to_numpy())
        print(f"{model}: calibration slope {slope:.3f}, pooled over all labels and visits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", default=",".join(TASKS))
    parser.add_argument("--models", default="trees,auto")
    parser.add_argument("--out", type=Path, help="directory in which to save each task's report")
    args = parser.parse_args()
    for task in args.tasks.split(","):
        study_name, directory_name = TASKS[task]
        study = Study.load(EXAMPLES_DIRECTORY / f"{study_name}.toml")
        if task == "physionet-folds":
            validation = ValidationConfig(split={"table": "outcomes", "column": "fold"})
            study = study.model_copy(update={"validation": validation})
        with _prepare_data(args.data / directory_name) as data_directory:
            result = chartcast.compare(study, args.models.split(","), data=data_directory)
        if args.out:
            result.save(args.out / task, force=True)
        metrics = result.metrics.select(pl.col(_METRIC_COLUMNS_PATTERN))
        print(task, metrics.write_csv(float_precision=4), sep="\n", flush=True)
        if result.metrics["outcome"][0] == "all labels":
            _print_pooled_slopes(result.predictions)


if __name__ == "__main__":
    main()
