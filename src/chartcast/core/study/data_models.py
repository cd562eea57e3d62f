"""The tables of each common data model. `readers.data_models` supplies the columns that are named here."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from chartcast.core.errors import suggest_closest
from chartcast.core.study.settings import InvalidKeyError, Settings, Texts
from chartcast.core.study.table import is_database, validate_path

type DataModelName = Literal["fhir", "meds", "mimic-iv", "omop"]

_COMMON_KEYS: dict[str, Any] = {"patient": "patient", "decimal": "."}
_PATIENTS = _COMMON_KEYS | {"columns": ["sex"], "categories": ["sex"]}
_VISITS = _COMMON_KEYS | {"visit": "visit", "time": "time", "end": "end", "columns": ["kind"], "categories": ["kind"]}
_CODES = _COMMON_KEYS | {"visit": "visit", "time": "time", "code": "code"}
_BILLING_CODES = _CODES | {"known_at_visit_end": True}
_LAB_RESULTS = _CODES | {"value": "value", "unit": "unit"}
_OBSERVATIONS = _LAB_RESULTS | {"value_optional": True}
_MEDS = _COMMON_KEYS | {"code": "code", "value": "value", "unit": "unit", "value_optional": True}
_ICD = _COMMON_KEYS | {"visit": "visit", "code": "icd_code", "code_version": "icd_version"}
_OMOP_TABLES: dict[str, dict[str, Any]] = {
    "patients": _PATIENTS | {"birth": "birth"},
    "deaths": _COMMON_KEYS,
    "periods": _COMMON_KEYS,
    "visits": _VISITS,
    "diagnoses": _BILLING_CODES,
    "labs": _OBSERVATIONS,
    "observations": _OBSERVATIONS,
    "drugs": _CODES,
    "procedures": _BILLING_CODES,
    "notes": _CODES | {"code": (), "text": "note_text"},
}

DATA_MODEL_TABLES: dict[DataModelName, dict[str, dict[str, Any]]] = {
    "fhir": {
        "patients": _PATIENTS | {"birth": "birth"},
        "deaths": _COMMON_KEYS,
        "visits": _VISITS,
        "diagnoses": _BILLING_CODES | {"code_version": "version"},
        "observations": _OBSERVATIONS | {"known_at": "issued"},
        "drugs": _CODES,
        "procedures": _BILLING_CODES,
    },
    "meds": {
        "patients": _MEDS | {"birth": "birth"},
        "deaths": _COMMON_KEYS,
        "events": _MEDS | {"time": "time"},
        "splits": _COMMON_KEYS,
    },
    "mimic-iv": {
        "patients": _PATIENTS | {"age": "anchor_age", "age_at": "anchor_year"},
        "deaths": _COMMON_KEYS,
        "visits": _VISITS | {"known_at_start": ["kind"]},
        "diagnoses": _ICD,
        "labs": _LAB_RESULTS | {"known_at": "storetime"},
        "drugs": _CODES,
        "procedures": _ICD,
    },
    # The OMOP CDM stores midnight where the time of day is unknown.
    "omop": {name: keys | {"midnight": "date"} for name, keys in _OMOP_TABLES.items()},
}
_MEDS_LABELS = {"patient": "subject_id", "time": "prediction_time"}


class DataConfig(Settings):
    """The [data] section of a study: an export in a common data model.

    Attributes:
        layout: Name of the data model.
        path: Directory of the export, or a PostgreSQL URL for OMOP and MIMIC-IV.
        database_schema: Database schema that holds the tables.
        labels: Path or data frame of a MEDS label table.
        leave_out: Tables of the data model that are not read.
    """

    layout: DataModelName
    path: Any = Field(default=None, repr=False)
    database_schema: str | None = None
    labels: Any = Field(default=None, repr=False)
    leave_out: Texts = ()

    _validate_paths = field_validator("path", "labels")(validate_path)

    @model_validator(mode="after")
    def _check_keys_match_layout(self) -> Self:
        tables = DATA_MODEL_TABLES[self.layout]
        if unknown_tables := set(self.leave_out) - set(tables):
            name = min(unknown_tables)
            raise InvalidKeyError(
                "leave_out", f"'{self.layout}' has no table '{name}'. {suggest_closest(name, tables)}"
            )
        if self.labels is not None and self.layout != "meds":
            message = f"'labels' requires layout 'meds', got '{self.layout}'. Define other labels under [tables]"
            raise InvalidKeyError("labels", message)
        if not isinstance(self.path, str | None) or (is_database(self.path) and self.layout in ("fhir", "meds")):
            raise InvalidKeyError("path", f"'path' must be a directory for layout '{self.layout}'")
        return self

    def has_table(self, name: str) -> bool:
        """Return whether the data model has the table `name` and `leave_out` does not list it."""
        return name in DATA_MODEL_TABLES[self.layout] and name not in self.leave_out

    def expand_tables(self, raw_tables: dict[str, Any]) -> dict[str, Any]:
        """Return the data model's tables, overridden key by key by `raw_tables`, and then the rest of `raw_tables`."""
        tables = {name: keys for name, keys in DATA_MODEL_TABLES[self.layout].items() if self.has_table(name)}
        if self.labels is not None:
            tables["labels"] = _MEDS_LABELS | {"path": self.labels}
        for name, keys in raw_tables.items():
            tables[name] = tables.get(name, {}) | keys if isinstance(keys, dict) else keys
        return tables
