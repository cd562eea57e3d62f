"""The output of every reader. Later stages do not depend on the source format."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Count, Diagnostic, Location, Parameter, PatientValue, Severity
from chartcast.core.errors import ParameterError, StudyError
from chartcast.core.reason_codes import Code, ParseNote, RejectReason
from chartcast.core.storage.spill_store import StoredFrame
from chartcast.core.study import RoleColumn, Settings
from chartcast.core.study.table import DateFormat, DecimalMark
from chartcast.core.time import DAY, TimeAxis, parse_duration, to_microseconds

EVENT_SCHEMA = pl.Schema(
    {
        "patient": pl.UInt32(),  # row index into Records.patients
        "time": pl.Int64(),  # when the event occurred; null for a static fact
        "known_at": pl.Int64(),  # when it became available; by default ALWAYS for a static fact
        "code": pl.Categorical(),  # the variable, named as in core.codes
        "number": pl.Float64(),  # finite, or null
        "text": pl.Categorical(),  # a categorical level or a text result, where there is no number
        "visit": pl.Categorical(),  # the visit's id, if the source has one
    }
)
IMPRECISE_TIME_SCHEMA = pl.Schema(
    {
        "patient": pl.UInt32(),
        "table": pl.String(),
        "key": pl.String(),  # the column's purpose, as in ReadSchema.time_precisions
        "visit": pl.String(),
        "earliest": pl.Int64(),  # the row's inputs became available between these two times
        "latest": pl.Int64(),  # null if no input depends on this date
        "day_start": pl.Int64(),
    }
)
UNDATED_OUTCOME_SCHEMA = pl.Schema(
    {
        "patient": pl.UInt32(),
        "table": pl.String(),
        "code": pl.String(),  # for an outcome that is a code
        "key": pl.String(),  # otherwise the column of Records.tables that holds its time
        "has_visit": pl.Boolean(),  # whether the code's row has a visit id
        "earliest": pl.Int64(),  # ALWAYS if the row has no time
        "latest": pl.Int64(),  # NEVER if the row has no time, or lies in an open visit
    }
)
INDEX_KEY = "index"
"""Stands for the column of index dates, beside a table's own keys `time`, `known_at` and `end`."""
_NO_IMPRECISE_TIMES, _NO_UNDATED_OUTCOMES = IMPRECISE_TIME_SCHEMA.to_frame(), UNDATED_OUTCOME_SCHEMA.to_frame()

type TimePrecision = Literal["date", "time"]


class ReadSchema(Settings):
    """Parsing decisions inferred from the training data. Prediction reuses them, so they never depend on a batch.

    Attributes:
        time_axis: Whether times are dates, offsets or only an order of visits.
        has_timestamps: Whether times are finer than days. If so, a date-only value is not known until its day ends.
            If not, a time of day is dropped from any date.
        date_only_columns: Columns in which midnight represents the whole day.
        time_precisions: By table and key, such as `labs.time`: "date" if the column held only whole days, so that a
            time of day is dropped, or "time" if nearly all of its values were finer, so that a date may not suffice.
        has_discharge_at_day_end: Whether a visit's end alone decides when its own columns are known, and a date-only
            index date in an `end` column is the end of its day.
        time_zone: Time zone of the source's local times. If it is set, all parsed times are in UTC.
        date_formats: Date format by column.
        decimal_marks: Decimal mark by column.
        units: Most common unit by variable. Values in another unit form a separate variable, `labs/urea [mg/dl]`.
        descriptions: Description from a code dictionary, by variable.
        absent_tables: Tables of a standard data model that the training data lacked. Prediction does not read them.
    """

    time_axis: TimeAxis
    has_timestamps: bool = False
    date_only_columns: tuple[str, ...] = ()
    time_precisions: dict[str, TimePrecision] = {}
    has_discharge_at_day_end: bool = True
    time_zone: str | None = None
    date_formats: dict[str, DateFormat] = {}
    decimal_marks: dict[str, DecimalMark] = {}
    units: dict[str, str] = {}
    descriptions: dict[str, str] = {}
    absent_tables: tuple[str, ...] = ()

    def truncate_time(self, time: int) -> int:
        """Return `time` at the precision of training: the start of its day, if the data had only dates."""
        return time - time % DAY if self.time_axis == "dates" and not self.has_timestamps else time

    def describe_variable(self, variable: str) -> str:
        """Return the display name of `variable`, with its description if it has one: `labs/50912 (Creatinine)`."""
        description = self.descriptions.get(variable) or self.descriptions.get(variable.rpartition(" [")[0])
        return f"{variable} ({description})" if description else variable


@dataclass(frozen=True)
class RowCounts:
    """Row accounting for one table.

    Attributes:
        table: Name of the table in the study.
        source: File name or other description of where the rows were read from.
        read: Number of rows read, equal to `used` plus all `rejected`.
        used: Number of rows used.
        rejected: Number of rejected rows by reason.
        parse_notes: Number of used rows by how they were interpreted.
    """

    table: str
    source: str
    read: int
    used: int
    rejected: dict[RejectReason, int] = field(default_factory=dict)
    parse_notes: dict[ParseNote, int] = field(default_factory=dict)

    def list_diagnostics(self, data_loss_severity: Severity) -> list[Diagnostic]:
        """Return a diagnostic for each reject reason and parse note. Those that lose data get `data_loss_severity`."""
        groups: list[tuple[Code, str, Iterable[tuple[RejectReason | ParseNote, int]]]] = [
            (Code.ROWS_REJECTED, "rejected", self.rejected.items()),
            (Code.ROWS_INTERPRETED, "used with a note", self.parse_notes.items()),
        ]
        return [
            Diagnostic(
                code,
                t"{self.source}: {Count('rows', count)} of {Count('rows_read', self.read)} rows {action}: "
                t"{reason.description}.",
                data_loss_severity if reason.loses_data else Severity.INFO,
                location=Location(self.table, self.source),
                reason=reason,
            )
            for code, action, counts in groups
            for reason, count in counts
        ]


@dataclass(frozen=True, repr=False)
class EventShard:
    """All events of a consecutive range of patients.

    Attributes:
        patients: Row indices into `Records.patients`.
        events: The inputs, as rows of EVENT_SCHEMA in any order.
        non_inputs: Events that only the task reads, if there are any: ignored codes, and outcomes that lack a value
            or never become known (their `known_at` is NEVER).
    """

    patients: range
    events: StoredFrame
    non_inputs: StoredFrame | None = None

    def load_all_events(self) -> pl.DataFrame:
        """Return the inputs and `non_inputs`. Outcomes, index dates, inclusion rules and follow-up use both."""
        events = self.events.load_frame()
        return events if self.non_inputs is None else pl.concat([events, self.non_inputs.load_frame()])

    def slice_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the slice of `rows`, which must be sorted by `patient`, that belongs to this shard's patients."""
        start, stop = np.searchsorted(rows["patient"].to_numpy(), [self.patients.start, self.patients.stop]).tolist()
        return rows.slice(start, stop - start)

    def with_events(self, events: pl.DataFrame, non_inputs: pl.DataFrame | None = None) -> EventShard:
        """Return a shard of the same patients that holds `events` and, if they are given, other `non_inputs`."""
        store = self.events.store
        stored_non_inputs = self.non_inputs if non_inputs is None else store.store_frame(non_inputs)
        return replace(self, events=store.store_frame(events), non_inputs=stored_non_inputs)


@dataclass(frozen=True, repr=False)
class Records:
    """A parsed export.

    On the `order` time axis, a patient's k-th visit (from 0) is timed at day k, and its id is its order value.

    Attributes:
        patients: One row per patient, sorted by id. Columns: `id` (as read), `birth` (a time or null),
            `birth_known_at` (that of its source row, if timed) and `listed`, which is false if the study has static
            inputs and the patient is in none of their tables.
        shards: Events in patient order. An export that fits in memory has one shard.
        visits: One row per visit. Columns: `patient`, `visit` (its id or null), `start` and `end` (null while open).
        tables: The used rows of each table that has role columns, or whose next row is an outcome. Columns: `patient`,
            `row` (its number in the source), `time`, `known_at` and `visit` as in EVENT_SCHEMA, and the key of each
            role column. A visit's row has its start as `time` and its end as `known_at` (NEVER while open). A static
            table without codes has one row per patient.
        row_counts: Row accounting of each table.
        read_schema: Parsing decisions, inferred from this export or given by a model.
        imprecise_times: Date-only values in columns that had timestamps in training, in IMPRECISE_TIME_SCHEMA.
        undated_outcomes: Possible outcomes whose time is missing or spans over a day, in UNDATED_OUTCOME_SCHEMA.
        max_undated_fractions: By table, the largest fraction of an outcome's patients for whom it may be undated.
        has_outcomes: Whether the export was read for training or validation, and not for prediction.
    """

    patients: pl.DataFrame
    shards: list[EventShard]
    visits: pl.DataFrame
    tables: dict[str, pl.DataFrame]
    row_counts: list[RowCounts]
    read_schema: ReadSchema
    imprecise_times: pl.DataFrame = field(default_factory=lambda: _NO_IMPRECISE_TIMES)
    undated_outcomes: pl.DataFrame = field(default_factory=lambda: _NO_UNDATED_OUTCOMES)
    max_undated_fractions: dict[str, float] = field(default_factory=dict)
    has_outcomes: bool = True

    @property
    def events(self) -> pl.LazyFrame:
        """The events of all shards, loaded into memory. Code that must handle large exports iterates over `shards`."""
        return pl.concat(shard.events.load_frame() for shard in self.shards).lazy()

    def has_column(self, column: RoleColumn) -> bool:
        """Return whether `column` was read into `tables`."""
        return column.table in self.tables and column.key in self.tables[column.table].columns

    def get_source_name(self, table: str) -> str:
        """Return the name of the file or other source that `table` was read from."""
        return next(counts.source for counts in self.row_counts if counts.table == table)

    def list_diagnostics(self, data_loss_severity: Severity) -> list[Diagnostic]:
        """Return the row accounting of all tables. Rows that lose data are reported with `data_loss_severity`."""
        return [diagnostic for counts in self.row_counts for diagnostic in counts.list_diagnostics(data_loss_severity)]

    def parse_time(self, text: str, key: str | Parameter, *, whole_day: bool = False) -> int:
        """Parse a user-supplied time on this export's time axis.

        Args:
            text: An ISO 8601 date or timestamp on the `dates` axis. A duration or a number of days on `offsets`.
            key: Study key or parameter that `text` came from, for the error message.
            whole_day: Whether a date-only value means the end of that day rather than its start.

        Returns:
            The time in microseconds.

        Raises:
            ParameterError: If `text` is invalid on this time axis and `key` is a Parameter.
            StudyError: If `text` is invalid on this time axis and `key` is a study key.
        """
        try:
            if self.read_schema.time_axis == "dates":
                is_date_only = len(text.strip()) <= len("2000-01-01")
                timestamp = datetime.fromisoformat(text.strip())
                timestamp += timedelta(microseconds=DAY - 1 if whole_day and is_date_only else 0)
                if not self.read_schema.has_timestamps:
                    timestamp = timestamp.replace(tzinfo=None)  # data without timestamps has calendar dates
                elif self.read_schema.time_zone and not timestamp.tzinfo:
                    timestamp = timestamp.replace(tzinfo=ZoneInfo(self.read_schema.time_zone))
                return to_microseconds(timestamp)
            if self.read_schema.time_axis == "offsets":
                return parse_duration(text if text.strip()[-1:].isalpha() else f"{text}d")
        except ValueError, OverflowError:
            pass
        remedies = {
            "dates": "The data has dates, so use an ISO 8601 value such as 2024-03-31 or 2024-03-31T08:00.",
            "offsets": "The data has offsets from time zero, so use a duration such as 30d or 2y.",
            "order": "The visits have an order but no dates, so no time can be given.",
        }
        message = t"{key} is {PatientValue(f"'{text}'")}. {remedies[self.read_schema.time_axis]}"
        raise ParameterError(message) if isinstance(key, Parameter) else StudyError(message, key=key)
