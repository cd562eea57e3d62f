"""Map the row numbers of a table back to its files, for error messages."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import PurePath

from chartcast.core.diagnostics import Location, Message, MessagePart, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code


@dataclass(frozen=True)
class RowOrigin:
    """Where the rows of a table were read from.

    Attributes:
        table_name: Name of the table in the study.
        source_name: How messages refer to the source.
        row_count: Number of rows in the source.
        files: For a table of several files, the number of each file's first row in the table and its path, in order.
    """

    table_name: str
    source_name: str
    row_count: int
    files: Sequence[tuple[int, str]] = ()

    def locate_row(self, row: int, column: str | None = None) -> Location:
        """Return the location of the table's `row`, and optionally `column`, within its own file."""
        if not self.files:
            return Location(self.table_name, self.source_name, row, column)
        first_row, path = self.files[bisect_right(self.files, row, key=itemgetter(0)) - 1]
        return Location(self.table_name, PurePath(path).name, row - first_row + self.files[0][0], column)

    def locate_column(self, column: str) -> Location:
        """Return the location of `column` as a whole."""
        return Location(self.table_name, self.source_name, column=column)

    def describe_row(self, row: int, column: str | None = None) -> MessagePart:
        """Return the location of `row`, and optionally `column`, as part of a message."""
        description = str(self.locate_row(row, column))
        if not self.files:
            return description
        # An export with one file per patient names the files by patient id.
        return PatientValue(description, placeholder=str(Location(source=self.source_name, column=column)))

    def make_cell_error(
        self, row: int, column: str, problem: Message, *, code: Code = Code.INVALID_VALUE, key: str | None = None
    ) -> DataError:
        """Return the error for one cell.

        Args:
            row: Row number in the table.
            column: Column name as the study gives it.
            problem: Text that follows the location in the message.
            code: Stable identifier of the cause.
            key: Study key that resolves the error.
        """
        message = t"{self.describe_row(row, column)}: {problem}"
        return DataError(message, code=code, location=self.locate_row(row, column), key=key)
