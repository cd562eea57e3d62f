"""The [tables.NAME] sections of a study: the location and the columns of each source table."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self, override

from pydantic import Field, field_validator, model_validator

from chartcast.core.codes import normalize_header
from chartcast.core.study.settings import Duration, InvalidKeyError, Settings, Texts, to_list
from chartcast.core.time import TimeUnit

type DateFormat = Literal["day-first", "month-first", "year-first", "excel", "unix"]
type DecimalMark = Literal[".", ","]
BACKSLASH_HINT = 'Write a path with forward slashes, as in "C:/exports/labs.csv".'

_PREREQUISITE_KEYS = {
    "value": "code",
    "code_version": "code",
    "code_separator": "code",
    "restore_zeros": "code",
    "dictionary": "code",
    "static": "code",
    "ignore": "code",
    "unit": "value",
    "value_optional": "value",
    "end": "time",
    "merge_gap": "end",
    "age_at": "age",
}
_MUTUALLY_EXCLUSIVE_KEYS = (
    ("time", "order"),
    ("birth", "age"),
    ("table", "query"),
    ("text", "code"),
    ("time_of_day", "time_unit"),
)


def is_database(path: Any) -> bool:
    """Return whether `path` is a PostgreSQL URL."""
    return isinstance(path, str) and path.startswith(("postgresql://", "postgres://"))


def validate_path(path: Any) -> Any:
    """Return `path`, with a `Path` converted to text.

    Raises:
        ValueError: `path` is not None, a local path, a PostgreSQL URL without a password, or a data frame. The
            message never quotes it, because a URL may hold credentials.
    """
    if is_database(path):
        if re.search(r"://[^/@]*:.*@|[?&](ssl)?password=", path):
            raise ValueError("must not contain a password. Set the environment variable PGPASSWORD instead")
    elif isinstance(path, str) and re.match(r"[\w+]{2,}://", path):
        raise ValueError("must be a local path, or a database URL that starts with postgresql://")
    elif isinstance(path, str) and re.search(r"[\0-\x1f]", path):  # TOML reads "exports\new.csv" with a newline
        raise ValueError(f"has a control character. {BACKSLASH_HINT}")
    elif not (path is None or isinstance(path, str | Path) or hasattr(path, "collect_schema") or hasattr(path, "iloc")):
        raise ValueError(f"must be a file path, or a Polars or pandas frame, got {type(path).__name__}")
    return str(path) if isinstance(path, Path) else path


def sanitize_path(path: Any) -> str | None:
    """Return the part of `path` that a model file may store: no data frame, database URL or local directory."""
    if not isinstance(path, str) or is_database(path):
        return None
    file = PurePath(path)
    return file.name if file.is_absolute() or ".." in file.parts or path.startswith("~") else file.as_posix()


class TableLocation(Settings):
    """Where the rows of a table are read from.

    Attributes:
        path: A file, a directory, a glob pattern, a PostgreSQL URL, or a Polars or pandas frame.
        sheet: Name of the worksheet, for a workbook.
        table: Name of the database table.
        query: A SELECT statement, instead of `table`.
        encoding: Text encoding. By default it is detected.
        separator: Field delimiter. By default it is detected.
    """

    path: Any = Field(default=None, repr=False)
    sheet: str | None = None
    table: str | None = None
    query: str | None = None
    encoding: str | None = None
    separator: Annotated[str, Field(pattern=r"^[\t -~]$")] | None = None

    _validate_path = field_validator("path")(validate_path)

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding. Use a name such as utf-8, cp1251 or gb18030") from None
        return name and codecs.lookup(name).name

    def sanitize(self) -> Self:
        """Return a copy that a model file may store, with a sanitized path and no query."""
        # Without its query the table is not in the database, so prediction looks it up by name.
        path = None if self.query else sanitize_path(self.path)
        return self.model_copy(update={"path": path, "query": None, "table": self.table if path else None})


class DictionaryConfig(TableLocation):
    """A lookup table of code descriptions. Without a `path`, they are read from the source table itself.

    Attributes:
        code: Column of codes.
        title: Columns that are joined to form the description.
    """

    code: str | None = None
    title: Annotated[Texts, Field(min_length=1)]


class TableConfig(TableLocation):
    """One source table. docs/data.md describes each key in full.

    Attributes:
        patient: Column of patient ids, or the columns that together identify a patient, such as a site and an id.
        ids_span_sites: True states that an id at two sites is one patient. By default, signs of reuse are an error.
        time: Column of event times.
        time_unit: Unit of time columns that hold offsets from time zero.
        time_of_day: Maps a date column to the column that holds its time of day.
        midnight: Whether 00:00 among timestamps stands for a whole date, or is a time. By default it is inferred.
        known_at: Column of the times at which rows became available, if later than `time`.
        known_at_visit_end: Whether rows become available only when their visit ends.
        order: Column that orders visits without dates, instead of `time`.
        visit: Column of visit ids.
        end: Column of visit end times.
        merge_gap: Visits that are at most this far apart are one visit. By default, only those that touch are.
        columns: Wide-format columns that are inputs.
        categories: Those of `columns` whose numbers are categories.
        known_at_start: Those of `columns` that are available at the start of a visit.
        birth: Column of dates or years of birth.
        age: Column of ages in years, instead of `birth`.
        age_at: Column of the times at which `age` applied.
        code: Long-format columns of codes or test names.
        code_separator: Delimiter between several codes in one cell.
        code_version: Column that distinguishes ICD-9 from ICD-10.
        restore_zeros: Whether to restore the leading zeros of ICD-9 codes.
        dictionary: Source of code descriptions.
        value: Column of results, for the test in `code`.
        value_optional: Whether to keep rows that have a code and no value.
        unit: Column of the units of `value`.
        static: Patterns of codes that are static facts.
        ignore: Patterns of codes that are not inputs.
        amounts: The codes or columns whose values are additive, such as doses, or true for all.
        text: Column of free text, instead of `code`.
        missing: Additional values that mean missing.
        where: Row filter, which maps a column to its accepted values.
        date_format: Order of the date fields, or a numeric date encoding. By default it is inferred.
        decimal: Decimal separator. By default it is inferred.
        max_unreadable: Largest tolerated fraction of unreadable values among a column's non-empty cells.
    """

    patient: str | tuple[str, ...]
    ids_span_sites: bool | None = None

    time: str | None = None
    time_unit: TimeUnit | None = None
    time_of_day: dict[str, str] = {}
    midnight: Literal["date", "time"] | None = None
    known_at: str | None = None
    known_at_visit_end: bool = False
    order: str | None = None
    visit: str | None = None
    end: str | None = None
    merge_gap: Duration | None = None

    columns: Texts = ()
    categories: Texts = ()
    known_at_start: Texts = ()
    birth: str | None = None
    age: str | None = None
    age_at: str | None = None

    code: Texts = ()
    code_separator: str | None = None
    code_version: str | None = None
    restore_zeros: bool = False
    dictionary: DictionaryConfig | None = None
    value: str | None = None
    value_optional: bool = False
    unit: str | None = None
    static: Texts = ()
    ignore: Texts = ()
    amounts: bool | Texts = False
    text: str | None = None

    missing: Texts = Field(default=(), repr=False)
    where: dict[str, Texts] = Field(default={}, repr=False)
    date_format: DateFormat | None = None
    decimal: DecimalMark | None = None
    max_unreadable: Annotated[float, Field(ge=0, le=1)] = 0.05

    @field_validator("patient", mode="before")
    @classmethod
    def _validate_patient(cls, value: Any) -> Any:
        """Convert a list of one column to that column, so that each key has one stored form."""
        columns = tuple(to_list(value))
        if not (columns and all(isinstance(column, str) and column for column in columns)):
            raise ValueError('must be a column name, or a list of column names such as ["site", "id"]')
        if len(set(map(normalize_header, columns))) < len(columns):
            raise ValueError("must not name a column more than once")
        return columns if len(columns) > 1 else columns[0]

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        for key, prerequisite in _PREREQUISITE_KEYS.items():
            if getattr(self, key) and not getattr(self, prerequisite):
                raise InvalidKeyError(prerequisite, f"'{key}' requires '{prerequisite}'")
        if self.known_at_visit_end and not (self.visit or self.time):
            raise InvalidKeyError("visit", "'known_at_visit_end' requires 'visit' or 'time'")
        for first, second in _MUTUALLY_EXCLUSIVE_KEYS:
            if getattr(self, first) and getattr(self, second):
                raise InvalidKeyError(second, f"set '{first}' or '{second}', not both")
        for key in ("categories", "known_at_start"):
            if unknown_columns := set(getattr(self, key)) - set(self.columns):
                raise InvalidKeyError(key, f"'{key}' names '{min(unknown_columns)}', which is not in 'columns'")
        if self.value and len(self.code) > 1:
            raise InvalidKeyError("code", f"'value' requires exactly one 'code' column, got {len(self.code)}")
        if len(set(self.columns)) < len(self.columns):
            duplicate = max(self.columns, key=self.columns.count)
            raise InvalidKeyError("columns", f"'columns' names '{duplicate}' more than once")
        return self

    @override
    def sanitize(self) -> Self:
        # Prediction needs no dictionary, because the read schema stores the descriptions that the model uses.
        return super().sanitize().model_copy(update={"dictionary": None})

    @property
    def patient_columns(self) -> tuple[str, ...]:
        """The columns that together identify a patient."""
        return (self.patient,) if isinstance(self.patient, str) else self.patient

    @property
    def is_static(self) -> bool:
        """Whether rows have no time, order or visit."""
        return not (self.time or self.order or self.visit)

    @property
    def code_columns(self) -> tuple[str, ...]:
        """The columns whose values name variables."""
        return (self.text,) if self.text else self.code

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns whose values are model inputs."""
        return (*self.columns, *self.code_columns, *filter(None, (self.value, self.birth, self.age)))

    @property
    def key_columns(self) -> tuple[str, ...]:
        """The columns of ids and times."""
        return (*self.patient_columns, *filter(None, (self.time, self.known_at, self.order, self.visit, self.end)))

    @property
    def required_columns(self) -> tuple[str, ...]:
        """Every column that this table's keys name."""
        auxiliary_columns = filter(None, (self.age_at, self.unit, self.code_version))
        return self.with_times_of_day([*self.key_columns, *self.input_columns, *auxiliary_columns, *self.where])

    def with_times_of_day(self, columns: Iterable[str]) -> tuple[str, ...]:
        """Return `columns`, each followed by its time-of-day column if it has one."""
        return tuple(name for column in columns for name in (column, self.time_of_day.get(column)) if name is not None)
