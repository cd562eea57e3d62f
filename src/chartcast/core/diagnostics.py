"""Errors, warnings and notes as data. Each interface renders the same `Diagnostic` for its own readers.

A message is a template string. Interpolations whose display depends on the reader are wrapped in `PatientValue`,
`Count` or `Parameter`, so they are redacted, suppressed or turned into flags without any parsing of text:

    Diagnostic(Code.INVALID_VALUE, t"{PatientValue(cell)} is not a date.", location=Location("labs", row=7))
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from enum import StrEnum
from string.templatelib import Template, convert
from typing import Any

from chartcast.core.progress import log
from chartcast.core.reason_codes import Code, ParseNote, RejectReason

WITHHELD = "(value withheld)"


class Severity(StrEnum):
    """How a diagnostic affects the result."""

    ERROR = "error"  # there is no result
    WARNING = "warning"  # the result may be wrong or misleading
    LIMITATION = "limitation"  # an assumption or a limit of the study design
    INFO = "info"


@dataclass(frozen=True)
class PatientValue:
    """Text that comes, or may come, from a patient's record.

    Attributes:
        text: What the message shows to a reader who may see the data.
        placeholder: What it shows to any other reader.
    """

    text: str
    placeholder: str = WITHHELD


@dataclass(frozen=True)
class Count:
    """A number of rows or patients, subject to small-cell suppression in files that may be shared."""

    name: str
    value: int


@dataclass(frozen=True)
class Parameter:
    """The name of a Python parameter, such as `as_of`. The command line shows it as a flag."""

    name: str


type MessagePart = str | PatientValue | Count | Parameter
type Message = str | Template


@dataclass(frozen=True)
class Location:
    """Where in the data a diagnostic applies.

    Attributes:
        table: Name of the table in the study.
        source: File name, sheet or other description of where the rows were read from.
        row: Row number as the user's own program shows it, from 1.
        column: Column name as the study gives it.
    """

    table: str | None = None
    source: str | None = None
    row: int | None = None
    column: str | None = None

    def __str__(self) -> str:
        parts = self.source, self.row and f"row {self.row}", self.column and f"column '{self.column}'"
        return ", ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Audience:
    """How an interface shows the parts of a message. The defaults are those of Python: exact and complete."""

    shows_patient_values: bool = True
    round_count: Callable[[int], int | None] = int
    format_count: Callable[[int], str] = "{:,}".format
    format_parameter: Callable[[str], str] = str


OWNER = Audience()
"""For a caller who holds the data."""
LOG = Audience(shows_patient_values=False)
"""For a log, which may be kept or forwarded."""


@dataclass(frozen=True, init=False, repr=False)
class Diagnostic:
    """One error, warning or note.

    Args:
        code: Stable identifier of the kind of finding.
        message: Plain text, or a template string that may hold `PatientValue`, `Count` and `Parameter`.
        severity: How the finding affects the result.
        location: Table, row and column that it applies to, if any.
        key: Study key that resolves it, such as `tables.labs.date_format`.
        reason: For row counts, why the rows were rejected or how they were interpreted.
    """

    code: Code
    parts: tuple[MessagePart, ...]
    severity: Severity
    location: Location
    key: str | None
    reason: RejectReason | ParseNote | None

    def __init__(
        self,
        code: Code,
        message: Message,
        severity: Severity = Severity.WARNING,
        *,
        location: Location | None = None,
        key: str | None = None,
        reason: RejectReason | ParseNote | None = None,
    ) -> None:
        parts, location = tuple(_split_message(message)), location or Location()
        vars(self).update(code=code, parts=parts, severity=severity, location=location, key=key, reason=reason)

    @property
    def counts(self) -> dict[str, int]:
        """The exact counts in the message, by name."""
        return {part.name: part.value for part in self.parts if isinstance(part, Count)}

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that the message refers to."""
        return [part.name for part in self.parts if isinstance(part, Parameter)]

    def with_table(self, table: str) -> Diagnostic:
        """Return a copy whose location names `table`, unless it already names one."""
        located = copy(self)
        vars(located).update(location=replace(self.location, table=self.location.table or table))
        return located

    def render(self, audience: Audience = OWNER) -> str:
        """Return the message as text for `audience`."""
        return "".join(_render_part(part, audience) for part in self.parts)

    def to_dict(self, audience: Audience = OWNER) -> dict[str, Any]:
        """Return the JSON form for `audience`, with the keys that docs/diagnostics.md lists."""
        return {
            "code": self.code.value,
            "severity": self.severity.value,
            "message": self.render(audience),
            "table": self.location.table,
            "column": self.location.column,
            "row": self.location.row,
            "key": self.key,
            "reason": self.reason and self.reason.value,
            "counts": {name: audience.round_count(count) for name, count in self.counts.items()},
        }

    def __str__(self) -> str:
        return self.render(LOG)

    def __repr__(self) -> str:
        return f"Diagnostic({self.code.value!r}, {self.render(LOG)!r}, {self.severity.value!r})"


def log_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Log `diagnostics` to the `chartcast` logger without patient values. Each record has a `diagnostic` field."""
    for diagnostic in diagnostics:
        level = logging.WARNING if diagnostic.severity is Severity.WARNING else logging.INFO
        log.log(level, "%s", diagnostic.render(LOG), extra={"diagnostic": diagnostic})


def _split_message(message: Message) -> Iterator[MessagePart]:
    for item in [message] if isinstance(message, str) else message:
        if isinstance(item, str):
            yield item
        elif isinstance(item.value, Template):
            yield from _split_message(item.value)
        elif isinstance(item.value, PatientValue | Count | Parameter):
            yield item.value
        else:
            yield format(convert(item.value, item.conversion), item.format_spec)


def _render_part(part: MessagePart, audience: Audience) -> str:
    match part:
        case PatientValue():
            return part.text if audience.shows_patient_values else part.placeholder
        case Count():
            return audience.format_count(part.value)
        case Parameter():
            return audience.format_parameter(part.name)
    return part
