"""Draft a study for an export in a common data model."""

from dataclasses import replace
from pathlib import Path

from chartcast.core.errors import ChartcastError
from chartcast.core.study.data_models import DATA_MODEL_TABLES, DataConfig, DataModelName
from chartcast.readers.data_models import open_data_model
from chartcast.readers.data_models.meds import SPLITS_PATH
from chartcast.readers.schema_inference.ambiguities import draft_merge_gap
from chartcast.readers.schema_inference.table_samples import sample_source
from chartcast.readers.schema_inference.task import (
    EACH_VISIT_COMMENT,
    FATAL_COMMENT,
    HORIZON_COMMENT,
    make_outcome_suggestion,
)
from chartcast.readers.schema_inference.toml_writer import TomlSection


def draft_data_model_sections(directory: Path, data_model: DataModelName, prefix: str) -> list[TomlSection]:
    """Return the sections of a study for the `data_model` export in `directory`, with `prefix` before each path."""
    data, task = TomlSection("data"), TomlSection("task")
    data.notes.append(f"Tables of this data model, if present: {', '.join(DATA_MODEL_TABLES[data_model])}.")
    data.add_entry("layout", data_model)
    data.add_entry("path", prefix or ".")
    task.add_entry("kind", "risk")
    if data_model == "meds" and (labels := min(directory.glob("label*"), default=None)):
        data.add_entry("labels", prefix + labels.name, "CHECK: the labels of one task, as a Parquet file or directory")
        task.add_entry("predict_at", {"table": "labels", "column": "prediction_time"})
        return [data, task, *_draft_meds_label_sections(directory)]
    if data_model == "meds":
        data.notes.append('For a task defined by MEDS labels, add labels = "PATH". See the documentation.')
        predict_at = {"table": "events", "first": ["*"], "after": "24h"}
        task.add_entry("predict_at", predict_at, "CHECK: list the codes of the index event")
    else:
        task.add_entry("predict_at", "each-visit", EACH_VISIT_COMMENT)
    task.add_entry("horizons", ["1y"], HORIZON_COMMENT)
    if data_model == "omop":
        task.add_entry("observed_from", {"table": "periods", "column": "start"})
        task.add_entry("follow_up", {"table": "periods", "column": "end"})
    else:
        task.notes.append("CHECK: add the date up to which deaths are complete, such as follow_up = 2024-12-31.")
    outcome = make_outcome_suggestion("death", "deaths")
    outcome.add_entry("time", "time")
    outcome.add_entry("fatal", True, FATAL_COMMENT)
    return [data, *_draft_visit_overrides(directory, data_model), task, outcome]


def _draft_visit_overrides(directory: Path, data_model: DataModelName) -> list[TomlSection]:
    """Return [tables.visits] with `merge_gap` if the export has transfers."""
    if "visits" not in DATA_MODEL_TABLES[data_model]:
        return []
    reader, section = open_data_model(DataConfig(layout=data_model), directory), TomlSection("tables.visits")
    try:
        sample = sample_source(reader.derive_columns("visits", reader.open_table("visits")), "visits", {})
    except ChartcastError:  # `check` reports it, if the task needs the table
        return []
    draft_merge_gap(replace(sample, patient_column="patient"), section, "time", "end")
    return [section] if section.entries else []


def _draft_meds_label_sections(directory: Path) -> list[TomlSection]:
    outcome = make_outcome_suggestion("label", "labels")
    outcome.add_entry("event", "boolean_value")
    if not (directory / SPLITS_PATH).exists():
        return [outcome]
    validation = TomlSection("validation")
    validation.add_entry("split", {"table": "splits", "column": "split"})
    validation.add_entry("test", ["held_out"])
    return [outcome, validation]
