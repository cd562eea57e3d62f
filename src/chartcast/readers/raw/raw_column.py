"""One column of a raw table, as its distinct values and each row's index into them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from chartcast.core.diagnostics import Message, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers.raw import timestamp_encoding
from chartcast.readers.raw.batch_loader import CELL_PREFIX, MIN_ROWS_TO_ENCODE, RESIDUAL_PREFIX, ROW_NUMBER

if TYPE_CHECKING:
    from chartcast.readers.raw.raw_table import RawTable

_MAX_QUOTED_LENGTH = 60


class InvalidCellError(Exception):
    """Raised by a function that parses one value. `RawColumn` adds the location and the value.

    Args:
        problem: Text that follows the quoted value in the message. It must not contain the value.
        key: Study key that resolves the error.
    """

    def __init__(self, problem: str, *, key: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.key = problem, key


@dataclass(frozen=True, repr=False)
class RawColumn:
    """An unparsed column. Parsers work on its `values`, and `expand_to_rows` maps their results back to the rows.

    The values are those of the whole table, however it is partitioned, so every part is parsed by the same decisions.

    Attributes:
        raw_table: The table that the column belongs to.
        name: Column name as the study gives it.
        cells: Selects the stored column in a part of `raw_table`.
        values: The distinct values or, if `value_index` is None, the value of each row.
        value_index: Each row's index into `values`.
        residual: Microseconds from each row's value to its exact time, where `values` are hour buckets.
    """

    raw_table: RawTable
    name: str
    cells: pl.Expr
    values: pl.Series
    value_index: pl.Expr | None
    residual: pl.Expr | None = None

    @classmethod
    def from_table(cls, raw_table: RawTable, name: str, header: str, *, is_timestamp: bool) -> Self:
        """Return one column of a table.

        Args:
            raw_table: The table that holds the column.
            name: Column name as the study gives it.
            header: Column name in the source.
            is_timestamp: Whether the column is read only as dates, and so may be encoded as hour buckets.
        """
        stored_name, first_part = CELL_PREFIX + header, raw_table.parts[0]
        cells, dtype = pl.col(stored_name), first_part.schema[stored_name]
        if isinstance(dtype, pl.Categorical):
            residual_name = CELL_PREFIX + RESIDUAL_PREFIX + header
            residual = pl.col(residual_name) if residual_name in first_part.schema else None
            return cls(raw_table, name, cells, dtype.categories.to_series(), cells.to_physical(), residual)
        if len(raw_table.parts) == 1:
            return cls(raw_table, name, cells, first_part.load_frame()[stored_name], None)
        if is_timestamp and dtype == pl.Datetime:
            hour_bucket, residual = timestamp_encoding.encode_datetime(cells)
            return cls(raw_table, name, cells, *_index_distinct_values(raw_table, hour_bucket), residual)
        return cls(raw_table, name, cells, *_index_distinct_values(raw_table, cells))

    @property
    def has_nulls(self) -> bool:
        """Whether any row's cell is null."""
        return any(self.cells.meta.output_name() in part.columns_with_nulls for part in self.raw_table.parts)

    @property
    def is_text(self) -> bool:
        """Whether `values` are strings."""
        return self.values.dtype == pl.String

    def to_text(self) -> RawColumn:
        """Return the column with its values as strings. A whole float loses its `.0`."""
        if self.is_text:
            return self
        values, value_index = self.values, self.value_index
        if value_index is None and len(values) >= MIN_ROWS_TO_ENCODE:
            values, value_index = _index_distinct_values(self.raw_table, self.cells)
        texts = values.dt.to_string() if values.dtype == pl.Duration else values.cast(pl.String)
        if values.dtype.is_float():
            texts = texts.str.strip_suffix(".0")
        return replace(self, values=texts, value_index=value_index)

    def pair_with(self, other: RawColumn) -> tuple[RawColumn, pl.Series]:
        """Return this column with one value per distinct pair with `other`, and the value of `other` in each pair."""
        left_index, right_index = (
            pl.int_range(pl.len()) if column.value_index is None else column.value_index.cast(pl.Int64)
            for column in (self, other)
        )
        null_index = len(other.values)
        stride = null_index + 1
        pair_key = left_index * stride + right_index.fill_null(null_index)
        pair_keys, value_index = _index_distinct_values(self.raw_table, pair_key)
        paired_column = replace(self, values=self.values.gather(pair_keys // stride), value_index=value_index)
        return paired_column, other.values.extend_constant(None, 1).gather(pair_keys % stride)

    def expand_to_rows(self, results: pl.Series) -> pl.Expr:
        """Return an expression that gives each row its item of `results`, which is aligned with `values`."""
        return pl.lit(results) if self.value_index is None else pl.lit(results).gather(self.value_index)

    def parse_values[Result](self, parse: Callable[[str], Result]) -> list[Result | None]:
        """Return the result of `parse` for each of the text `values`, stripped. A null value gives None.

        Raises:
            DataError: `parse` raised InvalidCellError. The error names the first row with such a value.
        """
        results: list[Result | None] = []
        problems: dict[int, tuple[str, str | None]] = {}
        for index, text in enumerate(self.values.to_list()):
            try:
                results.append(None if text is None else parse(text.strip().strip("\0")))
            except InvalidCellError as error:
                problems[index] = error.problem, error.key
        if problems:
            indices = pl.int_range(len(self.values), eager=True)
            is_invalid = indices.is_in(list(problems))
            first_index = self.raw_table.find_first(self.expand_to_rows(is_invalid), self.expand_to_rows(indices))
            problem, key = problems[first_index]
            raise self.make_value_error(is_invalid, problem, key=key)
        return results

    def parse_rows(self, parse: Callable[[str], Any], dtype: Any) -> pl.Expr:
        """Return an expression of type `dtype` that gives each row the result of `parse` for its text."""
        column = self.to_text()
        return column.expand_to_rows(pl.Series(column.parse_values(parse), dtype=dtype))

    def make_value_error(
        self, is_invalid: pl.Series, problem: Message, *, code: Code = Code.INVALID_VALUE, key: str | None = None
    ) -> DataError:
        """Return the error for the first row that has an invalid value.

        Args:
            is_invalid: Mask aligned with `values`. At least one row must have a marked value.
            problem: Text that follows the quoted value in the message.
            code: Stable identifier of the cause.
            key: Study key that resolves the error.
        """
        raw_table, is_invalid_row = self.raw_table, self.expand_to_rows(is_invalid)
        row = raw_table.find_first(is_invalid_row, pl.col(ROW_NUMBER))
        text = str(raw_table.find_first(is_invalid_row, self.expand_to_rows(self.values)))
        if self.residual is not None and (residual := raw_table.find_first(is_invalid_row, self.residual)) is not None:
            text = timestamp_encoding.decode_text(text, residual)
        printable_text = "".join(char if char.isprintable() else " " for char in text.strip()[:_MAX_QUOTED_LENGTH])
        value = PatientValue(f"'{printable_text}'")
        return raw_table.origin.make_cell_error(row, self.name, t"{value} {problem}", code=code, key=key)


def _index_distinct_values(raw_table: RawTable, cells: pl.Expr) -> tuple[pl.Series, pl.Expr]:
    """Return the sorted distinct values of a non-text column, and each row's index into them."""
    values = raw_table.parts[0].select(cells.unique()).to_series()
    for part in raw_table.parts[1:]:
        values = values.append(part.select(cells.unique()).to_series()).unique()
    values = values.sort()
    return values, pl.lit(values).search_sorted(cells)
