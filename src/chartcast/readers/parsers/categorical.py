"""Parse categories and booleans, and recognize missing values."""

import re
from collections.abc import Iterable

import polars as pl

from chartcast.core.codes import normalize_name
from chartcast.core.study import RoleColumn
from chartcast.readers.raw.batch_loader import CellPredicate
from chartcast.readers.raw.raw_column import InvalidCellError, RawColumn

MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "(null)", "\\n", "?", ".", "-", "--"}
)
"""Normalized texts that stand for a missing value in every table."""
YES_TOKENS = frozenset({"yes", "y", "true"})
NO_TOKENS = frozenset({"no", "n", "false"})

_DEFAULT_BOOLEANS = dict.fromkeys(YES_TOKENS | {"1", "t"}, True) | dict.fromkeys(NO_TOKENS | {"0", "f"}, False)
_BOOLEAN_CATEGORIES = {"true": "yes", "false": "no"}
_INTEGER_AS_FLOAT = re.compile(r"(-?\d+)[.,]0{1,2}|(-?\d+)\.0{4,}|(-?\d{4,})\.000")


def strip_zero_decimals(text: str) -> str:
    """Return `text` without the decimals that a float export adds to an integer: `7.0` gives `7`."""
    match = _INTEGER_AS_FLOAT.fullmatch(text)
    return match[match.lastindex or 0] if match else text


def normalize_cell(text: str) -> str:
    """Return the form of `text` in which cells are compared: a normalized name without zero decimals."""
    return strip_zero_decimals(normalize_name(text))


def build_missing_tokens(declared_tokens: Iterable[str]) -> frozenset[str]:
    """Return the normalized texts that mean a missing value: the built-in ones and a table's `declared_tokens`."""
    return MISSING_TOKENS | {normalize_cell(token) for token in declared_tokens}


def parse_texts(column: RawColumn, missing_tokens: frozenset[str]) -> pl.Expr:
    """Return each row's normalized text in `column`, as a String that is null for `missing_tokens`."""

    def parse_text(text: str) -> str | None:
        token = normalize_cell(text)
        return None if token in missing_tokens else token

    return column.parse_rows(parse_text, pl.String)


def parse_categories(column: RawColumn, missing_tokens: frozenset[str]) -> pl.Expr:
    """Return each row's category in `column`, null for `missing_tokens`. True and false become `yes` and `no`."""

    def parse_category(text: str) -> str | None:
        token = normalize_cell(text)
        return None if token in missing_tokens else _BOOLEAN_CATEGORIES.get(token, token)

    return column.parse_rows(parse_category, pl.Categorical)


def parse_booleans(column: RawColumn, role: RoleColumn, missing_tokens: frozenset[str]) -> pl.Expr:
    """Parse the event indicator of an outcome.

    Args:
        column: The outcome's `event` column.
        role: Holds the outcome's `yes` and `no` values. If only one list is given, any other value is its opposite.
        missing_tokens: Texts for an unknown outcome.

    Returns:
        A Boolean for each row. An empty cell is null, unless the outcome sets `empty = "no"`.

    Raises:
        DataError: A value is neither yes, no nor missing.
    """
    yes_tokens, no_tokens = _with_synonyms(role.yes), _with_synonyms(role.no)

    def parse_boolean(text: str) -> bool | None:
        token = normalize_cell(text)
        if token in yes_tokens or token in no_tokens:
            return token in yes_tokens
        if token in missing_tokens:
            return None
        if bool(yes_tokens) != bool(no_tokens):
            return bool(no_tokens)
        if token in _DEFAULT_BOOLEANS and not yes_tokens:
            return _DEFAULT_BOOLEANS[token]
        raise InvalidCellError(
            "is neither yes nor no. List the outcome's values in its 'yes' and 'no', "
            f"or in 'missing' under [tables.{role.table}].",
            key="task.outcomes",
        )

    flags = column.parse_rows(parse_boolean, pl.Boolean)
    return flags.fill_null(False) if role.is_empty_no else flags


def make_value_filter(accepted_values: Iterable[str]) -> CellPredicate:
    """Return a predicate for the cells that equal one of `accepted_values` after normalization."""
    accepted_tokens = _with_synonyms(accepted_values)
    return lambda text: normalize_cell(text.strip().strip("\0")) in accepted_tokens


def _with_synonyms(values: Iterable[str]) -> set[str]:
    """Add boolean synonyms, so that `yes = "Yes"` still matches after another program saves the column as TRUE."""
    tokens = set(map(normalize_cell, values))
    return tokens.union(*(synonyms for synonyms in (YES_TOKENS, NO_TOKENS) if tokens & synonyms))
