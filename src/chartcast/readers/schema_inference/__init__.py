"""Infer a draft study from samples of an export. Uncertain inferences are marked CHECK for the user to review."""

from dataclasses import replace
from pathlib import Path

from chartcast.core.diagnostics import PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers.data_models import detect_data_model
from chartcast.readers.schema_inference.ambiguities import add_sites_to_ids
from chartcast.readers.schema_inference.data_models import draft_data_model_sections
from chartcast.readers.schema_inference.table_samples import sample_tables
from chartcast.readers.schema_inference.tables import draft_table_sections
from chartcast.readers.schema_inference.task import draft_task_sections, find_outcome
from chartcast.readers.schema_inference.toml_writer import render_document

_MAX_SOLE_TABLE_NAME_LENGTH = 16
_HEADER = (
    "Draft inferred from a sample of the files. Review it, especially the lines marked CHECK.",
    "Then confirm the outcome under [task], and run: chartcast check study.toml",
)


def draft_study(directory: str | Path, prefix: str = "") -> str:
    """Infer a study from the files of an export.

    Args:
        directory: Directory that holds the export.
        prefix: The path from the study file's directory to `directory`, which is prepended to each path.

    Returns:
        The TOML text of the study. Its outcome is commented out until the user confirms it.

    Raises:
        DataError: If `directory` does not exist, or has no table with a patient id column.
    """
    directory, prefix = Path(directory), prefix and prefix.removesuffix("/") + "/"
    if not directory.is_dir():
        raise DataError(f"{directory} does not exist or is not a directory.", code=Code.MISSING_TABLE)
    if data_model := detect_data_model(directory):
        return render_document(_HEADER, draft_data_model_sections(directory, data_model, prefix))
    samples, skip_reasons = sample_tables(directory)
    if not samples:
        details = PatientValue("".join(f"\n{reason}" for reason in skip_reasons), placeholder="")
        raise DataError(t"{directory} has no table with a patient id column.{details}", code=Code.MISSING_TABLE)
    if len(samples) == 1 and len(samples[0].name) > _MAX_SOLE_TABLE_NAME_LENGTH:
        samples = [replace(samples[0], name="records")]  # the table name is a prefix of every variable name
    samples, id_notes = add_sites_to_ids(samples)
    outcome = find_outcome(samples)
    table_sections = draft_table_sections(samples, outcome, prefix)
    header = [*_HEADER, *id_notes, *(f"Not used: {' '.join(reason.split())}" for reason in skip_reasons)]
    return render_document(header, [*table_sections.values(), *draft_task_sections(samples, table_sections, outcome)])
