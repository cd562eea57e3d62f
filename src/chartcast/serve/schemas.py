"""Request and response schemas, from which the OpenAPI description is generated."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    model_validator,
)

from chartcast.core.diagnostics import Severity
from chartcast.predictor.explanations import DEFAULT_REASON_COUNT
from chartcast.serve import limits

_MAX_TIME_LENGTH = 64


class TableTooLargeError(ValueError):
    """A table in a request exceeds `limits.MAX_TABLE_CELLS`."""


def _validate_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ValueError("must be a string, a number, a boolean or null")
    return value


def _validate_time(value: Any) -> str | None:
    if value is not None and (isinstance(value, bool | list | dict) or len(str(value)) > _MAX_TIME_LENGTH):
        raise ValueError("must be a date such as 2024-03-31, or an offset such as 30d")
    return None if value is None else str(value)


def _validate_table_size(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(rows) * len(set().union(*rows)) > limits.MAX_TABLE_CELLS:
        raise TableTooLargeError(f"rows times distinct columns must be at most {limits.MAX_TABLE_CELLS:,}")
    return rows


Cell = Annotated[Any, PlainValidator(_validate_cell, json_schema_input_type=str | float | bool | None)]
Rows = Annotated[list[dict[str, Cell]], Field(fail_fast=True), AfterValidator(_validate_table_size)]
Time = Annotated[str | None, PlainValidator(_validate_time, json_schema_input_type=str | float | None)]


class PatientRecords(BaseModel):
    """Records as `tables` and `files`, or as a FHIR `bundle`. A Bundle may also be the whole body."""

    model_config = ConfigDict(extra="forbid")

    tables: dict[str, Rows] = Field({}, description="Each table's rows, as in its file. An empty list is valid.")
    files: dict[str, Base64Bytes] = Field({}, description="Base64-encoded CSV files of tables not given in `tables`.")
    bundle: dict[str, Any] | None = Field(None, description="A FHIR R4 Bundle, for a model trained on FHIR.")
    at: Time = Field(None, description="Prediction time, as a date or an offset. Overrides the study.")
    as_of: Time = Field(None, description="Date of the export. Default: today.")

    @model_validator(mode="before")
    @classmethod
    def _wrap_bundle(cls, body: Any) -> Any:
        return {"bundle": body} if isinstance(body, dict) and "resourceType" in body else body

    @model_validator(mode="after")
    def _check_exclusive_fields(self) -> Self:
        if self.bundle is not None and (self.tables or self.files):
            raise ValueError("'bundle' cannot be combined with 'tables' or 'files'")
        return self

    @property
    def main_field(self) -> str:
        """The field that holds the records, for errors that concern no single table."""
        return "bundle" if self.bundle is not None else "files" if self.files else "tables"


class PredictRequest(PatientRecords):
    """Records to score, with the options of explanations."""

    explain: StrictBool = Field(False, description="Add `baseline`, `reasons` and `others`, which sum to the risk.")
    reasons: StrictInt = Field(DEFAULT_REASON_COUNT, ge=1, le=limits.MAX_REASONS, description="Reasons for each risk.")


class Reason(BaseModel):
    """The contribution of one variable to a risk."""

    variable: str
    values: str = Field(description="The recorded values and their times.")
    direction: Literal["raises", "lowers"]
    contribution: float = Field(description="The part of the difference between the risk and the baseline.")


class RiskRow(BaseModel):
    """The risk of one patient at one prediction time, for one outcome and horizon."""

    patient: str = Field(description="The id as sent. The parts of a compound id are joined with `|`.")
    predict_at: str | float | None = Field(description="ISO 8601, or a number of days if the data has offsets.")
    outcome: str
    horizon: str | None
    risk: float | None = Field(description="Null if the patient cannot be scored, in which case `note` says why.")
    note: str | None
    baseline: float | None = None
    reasons: list[Reason] | None = None
    others: float | None = Field(None, description="The sum of the contributions that are not listed.")


class DiagnosticRow(BaseModel):
    """A warning or a note about the records."""

    code: str = Field(description="Stable identifier of the kind of finding.")
    severity: Severity
    message: str
    table: str | None
    column: str | None
    row: int | None
    key: str | None = Field(description="The study key that resolves it.")
    reason: str | None = Field(description="For row counts, why the rows were rejected or how they were interpreted.")
    counts: dict[str, int]


class PredictResponse(BaseModel):
    """Risks, with the diagnostics of the records."""

    risks: list[RiskRow]
    warnings: list[str] = Field(description="Problems that may make these risks wrong. Display them with the risks.")
    diagnostics: list[DiagnosticRow] = Field(description="The warnings as data, and notes that need no action.")
    caveat: str | None = Field(None, description="Disclaimer to display with the reasons.")


class ErrorResponse(BaseModel):
    """An error. It contains no values from the request."""

    code: str = Field(description="Stable identifier of the cause.")
    field: str = Field(description="The part of the request at fault, such as `tables.labs[2].date`.")
    detail: str
