"""The meds-data and meds-predictions commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from chartcast.cli.options import DataOption, ForceOption, OutOption, SeedOption, StudyArgument
from chartcast.cli.terminal import print_text

SelectorOption = Annotated[str | None, Option(metavar="NAME", help="Value to select, if the file has several.")]


def run_meds_data(
    study: StudyArgument,
    output_directory: OutOption,
    data: DataOption = None,
    seed: SeedOption = 0,
    force: ForceOption = False,
) -> None:
    """Export a study's events, labels and split as MEDS.

    MEDS is the Medical Event Data Standard.
    """
    from chartcast.core.storage.atomic_write import check_result_directory
    from chartcast.core.study import Study
    from chartcast.workflow.dataset import Dataset
    from chartcast.workflow.input_discovery import find_input_paths
    from chartcast.workflow.meds_export import MEDS_ENTRIES, write_meds

    find_input_paths(Study.load(study), data, study).check_output_directory(output_directory, MEDS_ENTRIES)
    check_result_directory(output_directory, MEDS_ENTRIES, force)
    write_meds(Dataset.load(Study.load(study), data), output_directory, seed=seed, force=force)
    print_text(f"Wrote {output_directory}. It contains patient records, and is readable only by you.")


def run_meds_predictions(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="The private/predictions.csv of a result.")],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="Parquet file to write.")],
    outcome: SelectorOption = None,
    horizon: SelectorOption = None,
    model: SelectorOption = None,
    threshold: Annotated[float, Option(metavar="RISK", min=0, max=1, help="Lowest risk classified as positive.")] = 0.5,
    force: ForceOption = False,
) -> None:
    """Export held-out predictions for meds-evaluation."""
    from chartcast.core.storage.atomic_write import check_overwrite
    from chartcast.core.storage.input_paths import InputPaths
    from chartcast.workflow.meds_export import write_meds_predictions

    InputPaths((predictions,)).check_output_file(output_path)
    check_overwrite(output_path, force)
    write_meds_predictions(predictions, output_path, threshold, outcome=outcome, horizon=horizon, model=model)
    print_text(f"Wrote {output_path}.")
