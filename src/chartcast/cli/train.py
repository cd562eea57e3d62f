"""The train command."""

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


def run_train(
    study: StudyArgument,
    output_directory: OutOption,
    model: Annotated[str | None, Option(metavar="NAME", help="Model to train. Overrides the study.")] = None,
    folds: FoldsOption = None,
    seed: SeedOption = 0,
    data: DataOption = None,
    cluster: ClusterOption = None,
    shared: SharedOption = None,
    force: ForceOption = False,
) -> None:
    """Validate a model, then fit it on all training patients.

    With --folds 0, validation is skipped.
    """
    check_output_directory(output_directory, force)
    check_study_output(study, data, output_directory)
    result = chartcast.train(study, model, data=data, folds=folds, seed=seed, cluster=cluster, shared=shared)
    result.save(output_directory, force=force)
    print_metrics(result.metrics, output_directory)
