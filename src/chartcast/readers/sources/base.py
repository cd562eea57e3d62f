"""A table as stored, before its cells are parsed, and the errors common to all formats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code

HIDDEN_PREFIX = "\0"
"""Prefix of the metadata columns that a source may add. No header can start with it."""
FILE_COLUMN = "\0file"
"""Column with each row's file, in a table of several files."""
SURPLUS_COLUMN = "\0surplus"
"""Column with any cell beyond the last column of the header."""
REJECT_REASON_COLUMN = "\0reject_reason"
"""Column with the `RejectReason` of each row that the data model rejects."""

TYPED_SUFFIX = "\x1f"
"""Suffix of a float that was converted to text in a column of mixed types.

Its decimal point is no evidence of the decimal mark in the column's text cells. Python treats the character as
whitespace, so `str.strip` removes it wherever a cell is used as text.
"""

_MAX_CAUSE_LENGTH = 200


class MissingTableError(DataError):
    """A table does not exist. Callers catch this for optional tables."""

    default_code = Code.MISSING_TABLE


@dataclass(frozen=True, repr=False)
class BatchedFrame:
    """A lazy frame with its own batch reader, which uses less memory than Polars' streaming engine.

    Attributes:
        frame: All rows.
        batches: Returns an iterator over the same rows in batches.
    """

    frame: pl.LazyFrame
    iterate_batches: Callable[[], Iterator[pl.DataFrame]]

    def lazy(self) -> pl.LazyFrame:
        """Return all rows, as `pl.DataFrame.lazy` does."""
        return self.frame

    def collect_schema(self) -> pl.Schema:
        """Return the column names and types."""
        return self.frame.collect_schema()


@dataclass(frozen=True, repr=False)
class TableSource:
    """The unparsed rows of one table.

    Attributes:
        name: Name of the source in messages, such as a file name. It never includes a directory.
        frame: The rows.
        first_row: Row number of the first data row, as a spreadsheet or text editor shows it.
        has_semicolons: Whether the separator is a semicolon. That is usual in locales with a decimal comma, where
            `1.234` may mean 1234.
        advice: Sentence appended to the error if the rows cannot be read.
    """

    name: str
    frame: pl.DataFrame | pl.LazyFrame | BatchedFrame
    first_row: int = 1
    has_semicolons: bool = False
    advice: str = ""


@contextmanager
def translate_read_errors(
    source_name: str, *error_types: type[BaseException], advice: str = "", key: str | None = None
) -> Iterator[None]:
    """Convert a library's failure to read a source into a `DataError`.

    Args:
        source_name: Name of the source in the message.
        *error_types: Exceptions to convert, in addition to those of the operating system and Polars.
        advice: Sentence appended to the message.
        key: Study key that resolves the error.
    """
    expected: tuple[type[BaseException], ...] = (OSError, EOFError, pl.exceptions.PolarsError, *error_types)
    try:
        yield
    except expected as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        # A library's message may quote a cell.
        cause = PatientValue(f": {reason[:_MAX_CAUSE_LENGTH].rstrip('.')}", placeholder="")
        message = t"Cannot read {source_name}{cause}.{advice and ' '}{advice}"
        raise DataError(message, location=Location(source=source_name), key=key) from None


def make_empty_source_error(source_name: str) -> DataError:
    """Return the error for a file or sheet, named `source_name`, that has no header."""
    message = f"{source_name} is empty. A header row is required, even if the table has no rows."
    return DataError(message, location=Location(source=source_name))
