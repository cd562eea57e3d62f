"""The compare command."""

from typing import Annotated

from typer import Option

import chartcast
from chartcast.cli.input_checks import check_study_output
from chartcast.cli.options import (
    ClusterOption,
    DataOption,
    FoldsOption,
    ForceOption,
    OutOption,
    SeedOption,
    SharedOption,
    StudyArgument,
)
from chartcast.cli.result_output import check_output_directory, print_metrics


def run_compare(
    study: StudyArgument,
    output_directory: OutOption,
    models: Annotated[str, Option(metavar="A,B,..", help="Models to compare. The first is the reference.")] = "",
    suite: Annotated[str | None, Option(metavar="NAME", help="Published experiment: hybrid or time-lstm.")] = None,
    folds: FoldsOption = None,
    seed: SeedOption = 0,
    data: DataOption = None,
    cluster: ClusterOption = None,
    shared: SharedOption = None,
    force: ForceOption = False,
) -> None:
    """Compare models on the same folds, with paired tests.

    After an interruption, the same command resumes from the last checkpoint.
    """
    check_output_directory(output_directory, force)
    check_study_output(study, data, output_directory)
    result = chartcast.compare(
        study,
        models.replace(",", " ").split(),
        suite=suite,
        data=data,
        folds=folds,
        seed=seed,
        checkpoint_directory=output_directory / ".resume",
        cluster=cluster,
        shared=shared,
    )
    result.save(output_directory, force=force)
    print_metrics(result.table, output_directory)
