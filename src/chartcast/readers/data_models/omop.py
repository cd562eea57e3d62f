"""The OMOP Common Data Model (CDM), versions 5.3 and 5.4. Only columns common to both are read."""

from dataclasses import replace
from typing import override

import polars as pl

from chartcast.core.reason_codes import RejectReason
from chartcast.readers.data_models.base import DataModel, TextColumns
from chartcast.readers.sources.base import REJECT_REASON_COLUMN, TableSource

# For each study table of clinical events: the CDM table, and the prefixes of its concept and time columns.
_EVENT_TABLES = {
    "diagnoses": ("condition_occurrence", "condition", "condition_start"),
    "labs": ("measurement", "measurement", "measurement"),
    "observations": ("observation", "observation", "observation"),
    "drugs": ("drug_exposure", "drug", "drug_exposure_start"),
    "procedures": ("procedure_occurrence", "procedure", "procedure"),
}
_CDM_TABLES = {
    **{name: table for name, (table, _, _) in _EVENT_TABLES.items()},
    "patients": "person",
    "deaths": "death",
    "periods": "observation_period",
    "visits": "visit_occurrence",
    "notes": "note",
}
_SEX_CONCEPTS = {"8507": "male", "8532": "female"}


class Omop(DataModel):
    """Reads the CDM tables from a directory or a database. Codes are concept ids."""

    _concepts: TableSource | None = None

    @override
    def matches_root(self) -> bool:
        if not self._find_export_file("person"):
            return False
        return any(self._find_export_file(_CDM_TABLES[name]) for name in _EVENT_TABLES)

    @override
    def open_table(self, name: str) -> TableSource:
        return self._open_export_table(_CDM_TABLES[name])

    @override
    def derive_columns(self, name: str, source: TableSource) -> TableSource:
        columns = TextColumns(source)
        source = columns.with_columns(patient=columns["person_id"], **_derive_table_columns(name, columns))
        return _reject_later_periods(source) if name == "periods" and columns.schema else source

    @override
    def open_dictionary(self, name: str) -> TableSource | None:
        if name not in _EVENT_TABLES:
            return None
        if not self._concepts:
            self._concepts = self._open_optional_table("concept", code="concept_id", title="concept_name")
        return self._concepts


def _derive_table_columns(name: str, columns: TextColumns) -> dict[str, pl.Expr]:
    if name == "patients":
        sex = _replace_zero_with_null(columns["gender_concept_id"]).replace(_SEX_CONCEPTS)
        return {"sex": sex, "birth": _derive_birth_date(columns)}
    if name == "deaths":
        return {"time": _derive_time(columns, "death")}
    if name == "periods":
        return {"start": columns["observation_period_start_date"], "end": columns["observation_period_end_date"]}
    if name == "visits":
        return {
            "time": _derive_time(columns, "visit_start"),
            "end": _derive_time(columns, "visit_end"),
            "visit": columns["visit_occurrence_id"],
            "kind": _replace_zero_with_null(columns["visit_concept_id"]),
        }
    if name == "notes":
        return {"visit": columns.get("visit_occurrence_id"), "time": _derive_time(columns, "note")}
    return _derive_event_columns(name, columns)


def _derive_event_columns(name: str, columns: TextColumns) -> dict[str, pl.Expr]:
    _, concept_prefix, time_prefix = _EVENT_TABLES[name]
    concept = _replace_zero_with_null(columns[f"{concept_prefix}_concept_id"])
    derived = {
        "visit": columns.get("visit_occurrence_id"),
        "time": _derive_time(columns, time_prefix),
        "code": pl.coalesce(concept, "source " + columns.get(f"{concept_prefix}_source_value")),
    }
    if name in ("labs", "observations"):
        value_concept = "concept " + _replace_zero_with_null(columns.get("value_as_concept_id"))
        unit_concept = _replace_zero_with_null(columns.get("unit_concept_id"))
        derived["value"] = pl.coalesce(columns.get("value_as_number"), value_concept, columns.get("value_as_string"))
        derived["unit"] = pl.coalesce(unit_concept, columns.get("unit_source_value"))
    return derived


def _replace_zero_with_null(number: pl.Expr) -> pl.Expr:
    """Concept 0 means "no matching concept". As a code, it would pool all unmapped values."""
    integer = number.str.strip_suffix(".0")
    return pl.when(integer != "0").then(integer)


def _derive_time(columns: TextColumns, prefix: str) -> pl.Expr:
    return pl.coalesce(columns.get(f"{prefix}_datetime"), columns[f"{prefix}_date"])


def _derive_birth_date(columns: TextColumns) -> pl.Expr:
    """Follow the CDM convention: day 1 if the day is unknown, and 15 June if the month is."""
    year, month, day = (_replace_zero_with_null(columns.get(f"{part}_of_birth")) for part in ("year", "month", "day"))
    month_and_day = pl.coalesce(month + "-" + day.fill_null("1"), pl.lit("6-15"))
    return pl.coalesce(columns.get("birth_datetime"), year + "-" + month_and_day)


def _reject_later_periods(source: TableSource) -> TableSource:
    """Outcomes are not observed between two observation periods, so follow-up ends with the first."""
    start = pl.col("start").str.replace_all("-", "", literal=True)
    # Only year-first dates sort as text. In any other format all periods are kept, and two for one patient is an error.
    is_sortable = start.str.contains(r"^(19|2\d)\d{6}").all()
    is_later = is_sortable & (start != start.min().over("patient"))
    reason = pl.when(is_later).then(pl.lit(RejectReason.LATER_OBSERVATION_PERIOD.value))
    return replace(source, frame=source.frame.lazy().with_columns(reason.alias(REJECT_REASON_COLUMN)))
