"""Scoring of a request, with the same readers and predictor as the command line."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from chartcast.core.diagnostics import Severity
from chartcast.core.errors import ChartcastError
from chartcast.core.progress import log
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.predictor import Predictor
from chartcast.predictor.explanations import CAVEAT
from chartcast.predictor.scoring import ScoringRun
from chartcast.serve import limits
from chartcast.serve.errors import RequestError, convert_error, sanitize_key
from chartcast.serve.schemas import PatientRecords, PredictRequest


def build_predict_response(predictor: Predictor, request: PredictRequest) -> dict[str, Any]:
    """Score `request` with `predictor`, and return the fields of `PredictResponse`."""
    run = read_request(predictor, request, limits.MAX_EXPLAINED_ROWS if request.explain else limits.MAX_SCORED_ROWS)
    scores = run.build_scores(request.reasons if request.explain else 0)
    response = {"risks": scores.to_dicts()} | render_diagnostics(run)
    return response | {"caveat": CAVEAT} if request.explain else response


def read_request(predictor: Predictor, request: PatientRecords, max_rows: int) -> ScoringRun:
    """Parse the records of a request and select the rows to score.

    Args:
        predictor: The served model.
        request: The validated request body.
        max_rows: Maximum number of prediction times, over all patients.

    Returns:
        The scoring run, whose risks are not yet computed.

    Raises:
        RequestError: If the records cannot be read, or have more than `max_rows` prediction times.
    """
    _check_table_names(predictor.study, request)
    try:
        with _suppress_thread_logs(), _stage_data(request) as data:
            run = predictor.prepare_scoring(data, at=request.at, as_of=request.as_of)
    except ChartcastError as error:
        raise convert_error(error, request) from None
    if len(run.cohort) > max_rows:
        raise RequestError(
            413,
            request.main_field,
            f"The request exceeds the limit of {max_rows:,} prediction times over all patients. "
            "Send fewer patients, or use chartcast predict.",
            code=Code.LIMIT_EXCEEDED,
        )
    return run


def render_diagnostics(run: ScoringRun) -> dict[str, Any]:
    """Return the `warnings` and `diagnostics` fields of the response for `run`."""
    # Unknown inputs are among the warnings, because a misspelled test name appears only there.
    return {
        "warnings": [
            diagnostic.render()
            for diagnostic in run.diagnostics
            if diagnostic.severity is Severity.WARNING or diagnostic.code is Code.UNKNOWN_INPUTS
        ],
        "diagnostics": [diagnostic.to_dict() for diagnostic in run.diagnostics],
    }


def is_fhir_study(study: Study) -> bool:
    """Return whether `study` reads FHIR resources."""
    return study.data is not None and study.data.layout == "fhir"


def _check_table_names(study: Study, request: PatientRecords) -> None:
    if request.bundle is not None and not is_fhir_study(study):
        raise RequestError(422, "bundle", "This model was not trained on FHIR. Send the records as 'tables'.")
    for field, names in (("tables", request.tables.keys()), ("files", request.files.keys())):
        if unknown_names := names - study.tables.keys():
            detail = f"Unknown table. The model's tables are: {', '.join(study.tables)}."
            raise RequestError(422, f"{field}.{sanitize_key(min(unknown_names))}", detail)
    if duplicate_names := request.tables.keys() & request.files.keys():
        raise RequestError(422, f"files.{min(duplicate_names)}", "This table is in both 'tables' and 'files'.")


@contextmanager
def _suppress_thread_logs() -> Iterator[None]:
    """Drop this thread's log records: the readers log request content, such as the FHIR resource types they skip."""
    thread_id = threading.get_ident()

    def is_from_other_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    log.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_other_thread)


@contextmanager
def _stage_data(request: PatientRecords) -> Iterator[Any]:
    """Yield the `data` to predict from. Rows stay in memory; file readers need paths in a private temp directory."""
    if request.bundle is None and not request.files:
        yield request.tables
        return
    with TemporaryDirectory(prefix="chartcast-") as directory:
        if request.bundle is not None:
            yield _write_file(Path(directory, "bundle.json"), json.dumps(request.bundle).encode())
        else:
            paths = {name: _write_file(Path(directory, f"{name}.csv"), data) for name, data in request.files.items()}
            yield request.tables | paths


def _write_file(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path
