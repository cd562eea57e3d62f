"""The errors that users can correct. Each carries a `Diagnostic`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import ClassVar

from chartcast.core.diagnostics import LOG, Diagnostic, Location, Message, Severity
from chartcast.core.reason_codes import Code


class ChartcastError(Exception):
    """Base class of the errors that a user can correct.

    Args:
        message: What is wrong and how to correct it. Values from records must be wrapped in `PatientValue`.
        code: Stable identifier of the cause. Each subclass has a default.
        location: Table, row and column at fault, if any.
        key: Study key that resolves the error, such as `tables.labs.date_format`.

    Attributes:
        diagnostic: The same fields as data.
    """

    default_code: ClassVar[Code] = Code.INVALID_PARAMETER

    def __init__(
        self, message: Message, *, code: Code | None = None, location: Location | None = None, key: str | None = None
    ) -> None:
        self.diagnostic = Diagnostic(code or self.default_code, message, Severity.ERROR, location=location, key=key)
        super().__init__(self.diagnostic.render(LOG))

    def __str__(self) -> str:
        """Return the message with the faulty values, which `repr` and `args` withhold."""
        return self.diagnostic.render()


class ParameterError(ChartcastError):
    """An argument, flag or request field is invalid. Its message names it with `Parameter`."""


class StudyError(ChartcastError):
    """The study is invalid, or does not fit the data or the model."""

    default_code = Code.INVALID_STUDY


class DataError(ChartcastError):
    """A table is missing, unreadable or ambiguous."""

    default_code = Code.UNREADABLE_FILE


class CohortError(ChartcastError):
    """The cohort has too few patients, events or inputs."""

    default_code = Code.INSUFFICIENT_COHORT


class ModelError(ChartcastError):
    """A model cannot be loaded, trained or applied."""

    default_code = Code.INVALID_MODEL_FILE


class StorageError(ChartcastError):
    """An output or a temporary file cannot be written or read back."""

    default_code = Code.STORAGE_FAILURE


class SetupError(ChartcastError):
    """An optional dependency, a device, a cluster or the server is not available as requested."""

    default_code = Code.INVALID_SETUP


@contextmanager
def attribute_errors_to(table: str) -> Iterator[None]:
    """Add `table` to the location of errors from code that knows a file but not the table that it belongs to."""
    try:
        yield
    except ChartcastError as error:
        error.diagnostic = error.diagnostic.with_table(table)
        raise


def suggest_closest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the item of `known` closest to `word`, or all items if none is close."""
    choices = list(known)
    closest = get_close_matches(word, choices, n=1)
    return f"Did you mean '{closest[0]}'?" if closest else f"Choose from: {', '.join(choices)}."


def make_missing_extra_error(purpose: str, extra: str) -> SetupError:
    """Return the error for `purpose`, such as "Tuning", when the optional dependency group `extra` is missing."""
    return SetupError(
        f"{purpose} needs the '{extra}' extra. In the chartcast directory, run: pip install \".[{extra}]\"",
        code=Code.MISSING_EXTRA,
    )
