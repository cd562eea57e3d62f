"""Normalization of variable names and clinical codes, and matching of a study's code patterns."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import polars as pl

# Only a dot after a complete ICD category is dropped: "41.0" is code 041.0, and must not become 410.
_ICD_DOT_PATTERN = r"^((?:icd\d+:)?(?:[a-z]\d[0-9a-z]|e?\d{3}))\.([0-9a-z]{0,4}\*?)$"
_ICD_VERSION_PATTERN = r"icd\d+:"
_CODE_RANGE_PATTERN = re.compile(r"([a-z]?)(\d{2,3})-\1(\d{2,3})")
_MIN_ROWS_TO_DEDUPLICATE = 500


def normalize_text(text: pl.Expr) -> pl.Expr:
    """Return an expression for `text` in lower case and Unicode NFC, with whitespace trimmed and collapsed."""
    return text.str.normalize("NFC").str.strip_chars().str.replace_all(r"\s+", " ").str.to_lowercase()


def normalize_name(name: str) -> str:
    """Return `name` normalized as `normalize_text` normalizes a column."""
    return " ".join(unicodedata.normalize("NFC", name).split()).lower()


def normalize_header(name: str) -> str:
    """Return the column `name` normalized with underscores as spaces, so that `Patient ID` equals `patient_id`."""
    return normalize_name(name.replace("_", " "))


def normalize_code(code: pl.Expr) -> pl.Expr:
    """Return an expression for `code` normalized and without its ICD dot, so that `I21.4` equals `i214`."""
    return normalize_text(code).str.replace(_ICD_DOT_PATTERN, "${1}${2}")


def format_column_variable(table: str, column: str) -> str:
    """Return the variable name for `column` of the wide `table`, such as `patients.age`."""
    return f"{table}.{normalize_name(column)}"


def format_code_prefix(table: str) -> str:
    """Return the prefix of the long `table`'s variable names, as in `labs/creatinine` or `diagnoses/icd9:41071`."""
    return f"{table}/"


def build_code_matcher(code: pl.Expr, table: str, patterns: Iterable[str]) -> pl.Expr:
    """Build an expression that tests codes against a study's patterns.

    Args:
        code: Variable names, with their table prefix.
        table: Name of the table whose codes can match.
        patterns: Exact codes (`K250`), wildcards (`K25*`) or ranges of categories (`I10-I15`), each with an optional
            ICD version (`icd9:410*`).

    Returns:
        A Boolean expression that is true where `code` matches any pattern.
    """
    return code.cast(pl.String).str.contains(_build_table_regex(table, tuple(patterns)))


def match_code_patterns(codes: pl.Series, table: str, patterns: Iterable[str]) -> pl.Series:
    """Test a column of codes against a study's patterns. In a long column, each distinct code is tested once.

    Args:
        codes: Variable names, with their table prefix.
        table: Name of the table whose codes can match.
        patterns: Code patterns, as in `build_code_matcher`.

    Returns:
        A Boolean series of the same length as `codes`.
    """
    is_match = build_code_matcher(pl.col("code"), table, patterns)
    if len(codes) < _MIN_ROWS_TO_DEDUPLICATE:
        return codes.alias("code").to_frame().select(is_match).to_series()
    distinct_codes = codes.unique().alias("code").to_frame()
    return codes.is_in(distinct_codes.filter(is_match)["code"].implode())


@lru_cache(maxsize=1024)
def _build_table_regex(table: str, patterns: tuple[str, ...]) -> str:
    normalized_patterns = pl.select(normalize_code(pl.lit(pl.Series(patterns, dtype=pl.String)))).to_series()
    alternatives = "|".join(map(_translate_pattern, normalized_patterns))
    return f"^{pl.escape_regex(format_code_prefix(table))}(?:{alternatives})$"


def _translate_pattern(pattern: str) -> str:
    # The version is optional in the regex, since a version on only the pattern or only the code is no conflict.
    prefix = re.match(_ICD_VERSION_PATTERN, pattern)
    version, code = (prefix[0], pattern[prefix.end() :]) if prefix else (_ICD_VERSION_PATTERN, pattern)
    if code_range := _CODE_RANGE_PATTERN.fullmatch(code):
        letter, first, last = code_range.groups()
        categories = (f"{letter}{number:0{len(first)}d}" for number in range(int(first), int(last) + 1))
        return f"(?:{version})?(?:{'|'.join([*categories, pl.escape_regex(code)])}).*"
    return f"(?:{version})?" + ".*".join(pl.escape_regex(part) for part in code.split("*"))
