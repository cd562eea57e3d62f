"""The predict command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import chartcast
from chartcast.cli.options import (
    ClusterOption,
    DataOption,
    ForceOption,
    ModelArgument,
    PrefilteredOption,
    SharedOption,
    SiteStudyOption,
)
from chartcast.cli.terminal import print_text
from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError


def run_predict(
    model: ModelArgument,
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="Prediction file to write: .csv or .parquet.")],
    data: DataOption = None,
    at: Annotated[
        str | None, Option(metavar="TIME", help="Prediction time, as a date or an offset. Overrides the study.")
    ] = None,
    as_of: Annotated[str | None, Option(metavar="TIME", help="Date of the export. Default: today.")] = None,
    study: SiteStudyOption = None,
    prefiltered: PrefilteredOption = False,
    explain: Annotated[bool, Option("--explain", help="Add the variables that contribute most to each risk.")] = False,
    reasons: Annotated[int, Option(metavar="N", min=1, help="Number of variables that --explain lists.")] = 5,
    cluster: ClusterOption = None,
    shared: SharedOption = None,
    force: ForceOption = False,
) -> None:
    """Predict the risks of new patients.

    The data needs no outcome columns.
    """
    from chartcast.core.storage.atomic_write import check_overwrite, write_table
    from chartcast.predictor import Predictor
    from chartcast.predictor.explanations import CAVEAT, flatten_reasons
    from chartcast.workflow.input_discovery import find_input_paths

    suffix = output_path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise ParameterError(t"{Parameter('out')} must end in .csv or .parquet, got {output_path}.")
    site_study = chartcast.Study.load(study) if study else None
    predictor = Predictor.load(model, prefiltered=prefiltered)
    find_input_paths(site_study or predictor.study, data, model, study).check_output_file(output_path)
    check_overwrite(output_path, force)
    scores = predictor.predict(
        data, at=at, as_of=as_of, study=site_study, explain=explain, reasons=reasons, cluster=cluster, shared=shared
    )
    write_table(flatten_reasons(scores) if explain and suffix == ".csv" else scores, output_path, private=True)

    scored_count, patient_count = scores.drop_nulls("risk")["patient"].n_unique(), scores["patient"].n_unique()
    print_text(f"Scored {scored_count:,} of {patient_count:,} patients: {output_path}")
    for note, row_count in scores.filter(scores["risk"].is_null())["note"].value_counts(sort=True).iter_rows():
        print_text(f"  {row_count:,} risks left empty: {note}")
    if explain:
        print_text(CAVEAT)
