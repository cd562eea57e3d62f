"""Parse the ids of patients, visits and groups, and the ordinals of visits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal

import polars as pl

from chartcast.readers.parsers.categorical import MISSING_TOKENS, strip_zero_decimals
from chartcast.readers.raw.batch_loader import MIN_ROWS_TO_ENCODE
from chartcast.readers.raw.raw_column import InvalidCellError, RawColumn

ID_SEPARATOR = "|"
"""Joins the parts of a compound patient id. Unlike `/` and `:`, a spreadsheet never reads it as a date or a time."""

_SCIENTIFIC_NOTATION = re.compile(r"-?\d(?:[.,](\d+))?[eE]\+(\d{1,3})")
_FOOTER = re.compile(r"(?:grand )?totals?:?|sum|\(\d+ rows?(?: affected)?\)|\W+", re.IGNORECASE)
_PLAIN_ID = r"^[A-Za-z_-]*[0-9][0-9A-Za-z_-]*$"  # never a missing token, a footer, or a number written as a float
_ORDINAL = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
_MAX_EXACT_DIGITS = 15  # the digits of an integer that a spreadsheet or a float preserves


def parse_id(text: str) -> str | None:
    """Return the id in `text`, or None if it is missing.

    An id keeps its letter case and its leading zeros, since `007` and `7` may be two people.

    Raises:
        InvalidCellError: The id is in scientific notation and has lost digits.
    """
    if text.isdigit():
        return text
    if text.lower() in MISSING_TOKENS:
        return None
    if match := _SCIENTIFIC_NOTATION.fullmatch(text):
        # R writes 100000 as 1e+05, which is exact. A spreadsheet writes 1.23457E+11, which drops digits.
        decimal_count, exponent = len(match[1] or ""), int(match[2])
        if exponent >= _MAX_EXACT_DIGITS or ("E" in text and decimal_count < exponent):
            raise InvalidCellError(
                "is an id that lost digits when it was saved as a number. Export the column as text."
            )
        return strip_zero_decimals(format(Decimal(text.replace(",", ".")), "f"))
    return strip_zero_decimals(text)


def parse_ids(column: RawColumn, parse: Callable[[str], str | None] = parse_id) -> pl.Series:
    """Return the id of each value of the text `column`. In a large column, only irregular values go through `parse`."""
    values = column.values
    if len(values) < MIN_ROWS_TO_ENCODE:
        return pl.Series(column.parse_values(parse), dtype=pl.String)
    is_plain = (values.str.contains(_PLAIN_ID) & (values.str.to_lowercase() != column.name.lower())).fill_null(False)
    irregular_column = replace(column, values=values.set(is_plain, None))
    return values.zip_with(is_plain, pl.Series(irregular_column.parse_values(parse), dtype=pl.String))


def parse_patient_ids(columns: Sequence[RawColumn]) -> RawColumn:
    """Parse the patient ids of a table.

    Args:
        columns: The id column, or the columns of a compound id.

    Returns:
        A column whose values are the ids, null for a footer, a repeated header or a missing part. The parts of a
        compound id are joined with ID_SEPARATOR. Within a part, that character and a backslash get a backslash.
    """
    ids, *other_parts = (_parse_id_part(column.to_text()) for column in columns)
    if other_parts:
        ids = replace(ids, values=_escape_id_part(ids.values))
    for part in other_parts:
        ids, part_values = ids.pair_with(part)
        ids = replace(ids, values=ids.values + ID_SEPARATOR + _escape_id_part(part_values))
    return ids


def _escape_id_part(values: pl.Series) -> pl.Series:
    return values.str.replace_many(["\\", ID_SEPARATOR], ["\\\\", "\\" + ID_SEPARATOR])


def _parse_id_part(column: RawColumn) -> RawColumn:
    header = column.name.lower()  # concatenated files repeat it

    def parse_patient_id(text: str) -> str | None:
        return None if text.lower() == header or _FOOTER.fullmatch(text) else parse_id(text)

    return replace(column, values=parse_ids(column, parse_patient_id))


def parse_ordinals(column: RawColumn) -> pl.Expr:
    """Return each row's number in a table's `order` `column`, as a Categorical so that long integers stay exact."""
    key = column.raw_table.format_key("order")

    def parse_ordinal(text: str) -> str | None:
        number = parse_id(text)
        if number and not _ORDINAL.fullmatch(number):
            raise InvalidCellError("is not a number, which 'order' requires. For dates, use 'time'.", key=key)
        return str(int(number)) if number and number.isdecimal() else number

    return column.parse_rows(parse_ordinal, pl.Categorical)
