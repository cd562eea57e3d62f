"""Parse results: numbers in any common notation, with optional bounds, flags and units, or else text."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.core.codes import normalize_name
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.study.table import DecimalMark
from chartcast.readers.parsers.categorical import NO_TOKENS, YES_TOKENS, build_missing_tokens, normalize_cell
from chartcast.readers.raw.raw_column import RawColumn
from chartcast.readers.sources.base import TYPED_SUFFIX

_NUMBER = re.compile(
    r"(?P<bound>[<>]=?|[≤≥=~])? ?(?P<sign>[-+\u2212])?"
    r"(?P<digits>\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?|[\d.,]*\d\.?)(?P<exponent>e[-+]?\d+)?"
    r"(?P<suffix>| ?[%°*(/][^\d].{0,20}| ?[%°*]| [^\W\d].{0,20}| ?[x\u00d7]? ?10[*^e]\d+/\w+"
    r"|[^\W\d]+/[\w./]+|[hl]|[kmµμu]?g|[cm]m|ml|mmhg|bpm)",
    re.IGNORECASE,
)
_ABNORMAL_FLAG = re.compile(r"(?:^| )[(\[]?(?:hh?|ll?|a|n|hi|lo|high|low|normal|abnormal|critical|[*!]+)[)\]]?$")
_AMBIGUOUS_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DIGITS_BY_MARK: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?"),
}
# This includes (5.2) and 5.2-, which are negative numbers in accounting and flagged results in a laboratory.
_UNREADABLE = re.compile(r"[-+]?inf(?:inity)?|#+|#(?:value!|div/0!|ref!|num!|name\?|null!)|\([\d.,]+\)|[\d.,]+-")
_FULL_WIDTH_TO_ASCII = {code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)}
_UNAMBIGUOUS_FLOAT = r"^-?(?:\d+|\d*\.\d{1,2}|\d*\.\d{4,}|(?:0|\d{4,})\.\d{3})$"


class ParsedValue(NamedTuple):
    """One parsed cell, with the fields of `ParsedColumn`. The defaults stand for a missing value."""

    number: float | None = None
    text: str | None = None
    unit: str | None = None
    is_annotated: bool = False
    is_unreadable: bool = False


@dataclass(frozen=True)
class ParsedColumn:
    """The parsed results of a column. Each series is aligned with `column.values`, or is None if no value has it.

    Attributes:
        column: The column that was parsed, converted to text where that was necessary.
        number: The finite number, or null.
        text: The normalized text of a value that is not a number.
        unit: The unit written after the number.
        is_annotated: The number has a bound, a flag or a unit.
        is_unreadable: The value is an error marker, is infinite, or has an ambiguous sign.
    """

    column: RawColumn
    number: pl.Series
    text: pl.Series | None = None
    unit: pl.Series | None = None
    is_annotated: pl.Series | None = None
    is_unreadable: pl.Series | None = None


def parse_results(
    column: RawColumn, decimal_mark: DecimalMark | None, declared_missing: Iterable[str], *, with_booleans: bool = False
) -> ParsedColumn:
    """Parse a column of numbers and text.

    Args:
        column: The column to parse.
        decimal_mark: Resolves ambiguous values such as `1,234` and `1.234`.
        declared_missing: Texts and sentinel numbers that stand for a missing value, besides the built-in ones.
        with_booleans: Read yes and no as 1 and 0, as a Boolean column would be read.

    Returns:
        The result for each value of the column.

    Raises:
        DataError: A value is ambiguous and `decimal_mark` is None.
    """
    missing_tokens = build_missing_tokens(declared_missing)
    if column.values.dtype == pl.Float32 or not (column.is_text or column.values.dtype.is_numeric()):
        column = column.to_text()  # through its shortest representation, a 32-bit 0.1 stays 0.1
    values = column.values
    number = values.cast(pl.Float64, strict=False)
    # Only the values that the vectorized cast fails on, or may misread, are parsed one at a time.
    is_irregular = pl.Series(~np.isfinite(number.to_numpy()))
    if column.is_text and decimal_mark != "." and not is_irregular.all():
        is_irregular |= ~values.str.contains(_UNAMBIGUOUS_FLOAT)
    if values.has_nulls():
        is_irregular &= values.is_not_null()
    optional_series: dict[str, pl.Series] = {}
    if is_irregular.any():
        indices = is_irregular.arg_true()
        results = [
            _parse_value(str(text), decimal_mark, missing_tokens, with_booleans) for text in values.gather(indices)
        ]
        if None in results:
            raise _make_decimal_mark_error(
                column, is_irregular.scatter(indices, [result is None for result in results])
            )
        numbers, *other_fields = zip(*filter(None, results), strict=True)
        number = number.clone().scatter(indices, pl.Series(numbers, dtype=pl.Float64))
        dtypes = (pl.String, pl.String, pl.Boolean, pl.Boolean)
        for name, dtype, items in zip(ParsedValue._fields[1:], dtypes, other_fields, strict=True):
            if any(items):
                default = pl.Series([ParsedValue._field_defaults[name]], dtype=dtype).new_from_index(0, len(values))
                optional_series[name] = default.scatter(indices, pl.Series(items, dtype=dtype))
    if sentinels := _list_sentinels(declared_missing):
        number = number.set(number.is_in(sentinels).fill_null(False), None)
    return ParsedColumn(column, number, **optional_series)


def infer_decimal_mark(columns: Sequence[RawColumn], trained_mark: DecimalMark | None) -> DecimalMark | None:
    """Infer the decimal mark of a table.

    Args:
        columns: The table's numeric columns. Values such as `5,2` and `1,234.5` determine the mark.
        trained_mark: The mark that training inferred, used if no value determines one.

    Returns:
        The mark, by default a point. None if the values contradict each other, or if that default would be unsafe.
    """
    text_values = [column.values.alias("") for column in columns if column.is_text]
    if not text_values:
        return trained_mark
    values = pl.concat(text_values)
    values = values.filter(~values.str.ends_with(TYPED_SUFFIX))
    with_points, with_commas = (values.filter(values.str.contains(mark, literal=True)) for mark in ".,")
    evident_marks = {mark for texts in (with_points, with_commas) if (mark := _find_evident_mark(texts))}
    if evident_marks:
        return evident_marks.pop() if len(evident_marks) == 1 else None
    is_ambiguous = columns[0].raw_table.source.has_semicolons or with_commas.str.contains(r"\d,\d{3}").any()
    return trained_mark or (None if is_ambiguous or with_points.is_empty() else ".")


def _make_decimal_mark_error(column: RawColumn, is_ambiguous: pl.Series) -> DataError:
    raw_table = column.raw_table
    advice = f'Set decimal = "." or "," under [tables.{raw_table.name}].'
    problem = f"could have a decimal mark or a thousands separator. {advice}"
    key = raw_table.format_key("decimal")
    return column.make_value_error(is_ambiguous, problem, code=Code.AMBIGUOUS_VALUE, key=key)


def _list_sentinels(declared_missing: Iterable[str]) -> list[float]:
    results = (_parse_value(text, ".", frozenset(), with_booleans=False) for text in declared_missing)
    return [result.number for result in results if result and result.number is not None]


def _parse_value(
    cell: str, decimal_mark: DecimalMark | None, missing_tokens: frozenset[str], with_booleans: bool
) -> ParsedValue | None:
    """Parse one cell, or return None if it could be either of two numbers."""
    decimal_mark = "." if cell.endswith(TYPED_SUFFIX) else decimal_mark
    text = normalize_cell(cell.translate(_FULL_WIDTH_TO_ASCII))
    if text in missing_tokens:
        return ParsedValue()
    if with_booleans and (text in YES_TOKENS or text in NO_TOKENS):
        return ParsedValue(float(text in YES_TOKENS))
    match = _NUMBER.fullmatch(text)
    if not match:
        return ParsedValue(is_unreadable=True) if _UNREADABLE.fullmatch(text) else ParsedValue(text=text)
    digits = _extract_digits(match)
    valid_marks = _list_valid_marks(digits)
    if not valid_marks:
        return ParsedValue(text=text)
    mark = decimal_mark if _AMBIGUOUS_DIGITS.fullmatch(digits) else valid_marks[0]
    if not mark:
        return None
    mantissa = digits.replace("," if mark == "." else ".", "").replace(",", ".")
    number = float(("-" if match["sign"] in ("-", "\u2212") else "") + mantissa + (match["exponent"] or ""))
    if not math.isfinite(number):
        return ParsedValue(is_unreadable=True)
    unit = _ABNORMAL_FLAG.sub("", match["suffix"].strip()).strip("() ")
    return ParsedValue(number, unit=unit or None, is_annotated=bool(match["bound"] or match["suffix"]))


def _extract_digits(match: re.Match[str]) -> str:
    return re.sub(r"[ '\u2019]", "", match["digits"])


def _list_valid_marks(digits: str) -> list[DecimalMark]:
    return [mark for mark, pattern in _DIGITS_BY_MARK.items() if pattern.fullmatch(digits)]


def _find_evident_mark(texts: pl.Series) -> DecimalMark | None:
    """Return the mark of the first number that is valid with only one."""
    for text in texts:
        match = _NUMBER.fullmatch(normalize_name(text))
        if match and len(valid_marks := _list_valid_marks(_extract_digits(match))) == 1:
            return valid_marks[0]
    return None
