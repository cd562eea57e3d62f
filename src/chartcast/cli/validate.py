"""The validate command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import chartcast
from chartcast.cli.options import (
    ClusterOption,
    DataOption,
    ForceOption,
    ModelArgument,
    OutOption,
    PrefilteredOption,
    SharedOption,
    SiteStudyOption,
)
from chartcast.cli.result_output import check_output_directory, print_metrics
from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError


def run_validate(
    model: ModelArgument,
    output_directory: OutOption,
    data: DataOption = None,
    study: SiteStudyOption = None,
    as_of: Annotated[str | None, Option(metavar="TIME", help="Time up to which the outcomes are complete.")] = None,
    recalibrate: Annotated[bool, Option("--recalibrate", help="Also write a model recalibrated on this data.")] = False,
    fingerprints: Annotated[
        Path | None,
        Option(metavar="FILE", help="Fingerprints of the training patients. Default: those beside the model file."),
    ] = None,
    full_cohort: Annotated[
        bool, Option("--full-cohort", help="The data is not a sample, so 'prevalence' and 'weight' do not apply.")
    ] = False,
    prefiltered: PrefilteredOption = False,
    cluster: ClusterOption = None,
    shared: SharedOption = None,
    force: ForceOption = False,
) -> None:
    """Validate a saved model on another site or period.

    Patients that the model learned from are excluded.
    """
    from chartcast.core.storage.atomic_write import RESULT_ENTRIES
    from chartcast.workflow.fingerprints import locate_fingerprints
    from chartcast.workflow.input_discovery import find_input_paths

    if model.resolve() == (output_directory / "model.chartcast").resolve():
        raise ParameterError(
            t"{Parameter('out')} must not be the directory of the model, which the result would replace, "
            t"got {output_directory}."
        )
    check_output_directory(output_directory, force)
    predictor = chartcast.load(model, prefiltered=prefiltered)
    site_study = chartcast.Study.load(study) if study else None
    inputs = find_input_paths(
        site_study or predictor.study, data, model, study, locate_fingerprints(predictor, fingerprints)
    )
    inputs.check_output_directory(output_directory, RESULT_ENTRIES)
    result = chartcast.validate(
        predictor,
        data,
        study=site_study,
        as_of=as_of,
        recalibrate=recalibrate,
        fingerprints=fingerprints,
        full_cohort=full_cohort,
        cluster=cluster,
        shared=shared,
    )
    result.save(output_directory, force=force)
    print_metrics(result.metrics, output_directory)
