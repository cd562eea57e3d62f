"""Parse clinical codes and their ICD versions into variable names."""

import re

import polars as pl

from chartcast.core.codes import format_code_prefix, normalize_code, normalize_name
from chartcast.core.study import TableConfig
from chartcast.readers import limits
from chartcast.readers.parsers.categorical import build_missing_tokens, strip_zero_decimals
from chartcast.readers.parsers.free_text import extract_terms
from chartcast.readers.raw.raw_column import InvalidCellError, RawColumn

_ICD_VERSION = re.compile(r"(?:icd)?[-_ ]?0?(9|10|11)(?:[-_ ]?[a-z]{2,3})?")
_DOTTED_CODE = re.compile(r"\d{1,3}\.\d+")
_SHORT_CATEGORY = re.compile(r"^\d{1,2}(?=\.|$)")


def parse_codes(column: RawColumn) -> pl.Expr:
    """Return the variable name for each row of `column`, or a list of names where a cell holds several codes or text.

    Raises:
        DataError: The column has more than `limits.MAX_CODES` distinct codes.
    """
    column = column.to_text()
    table_name, config = column.raw_table.name, column.raw_table.config
    missing_tokens = build_missing_tokens(config.missing) - ({"na"} if config.value else set())  # test NA is sodium

    def parse_code(text: str) -> str | None:
        code = _clean_code(text, config)
        return None if code in missing_tokens else code

    def parse_code_list(text: str) -> list[str] | None:
        if config.text:
            return (extract_terms(text) or None) if parse_code(text) else None
        return list(dict.fromkeys(filter(None, map(parse_code, text.split(config.code_separator))))) or None

    if config.text or config.code_separator:
        codes = pl.DataFrame({"code": column.parse_values(parse_code_list)}, schema={"code": pl.List(pl.String)})
        variable = pl.col("code").list.eval(_to_variable(pl.element(), table_name, config))
        return column.expand_to_rows(codes.select(variable.cast(pl.List(pl.Categorical))).to_series())
    _check_code_count(column)
    codes = pl.DataFrame({"code": column.parse_values(parse_code)}, schema={"code": pl.String})
    variable = _to_variable(pl.col("code"), table_name, config)
    return column.expand_to_rows(codes.select(variable.cast(pl.Categorical)).to_series())


def parse_code_versions(column: RawColumn) -> pl.Expr:
    """Return the code prefix for each row of `column`, such as `icd9:`, or an empty string if no version is given.

    Raises:
        DataError: A value is not an ICD version.
    """
    raw_table = column.raw_table
    missing_tokens = build_missing_tokens(raw_table.config.missing)

    def parse_version(text: str) -> str:
        version = strip_zero_decimals(normalize_name(text))
        if match := _ICD_VERSION.fullmatch(version):
            return f"icd{match[1]}:"
        if version in missing_tokens:
            return ""
        raise InvalidCellError(
            f"is not an ICD version such as 9 or 10. Check 'code_version' under [tables.{raw_table.name}].",
            key=raw_table.format_key("code_version"),
        )

    return column.parse_rows(parse_version, pl.Categorical)


def build_versioned_code(table_name: str) -> pl.Expr:
    """Return the `code` column with the `version` column inserted after the prefix of `table_name`."""
    prefix = format_code_prefix(table_name)
    code = pl.col("code").cast(pl.String).str.strip_prefix(prefix)
    return (prefix + pl.col("version").cast(pl.String).fill_null("") + code).cast(pl.Categorical).alias("code")


def _check_code_count(column: RawColumn) -> None:
    raw_table = column.raw_table
    limits.check_limit(
        column.values.n_unique(),
        limits.MAX_CODES,
        raw_table.source.name,
        f"codes in '{column.name}'",
        f"Check that 'code' under [tables.{raw_table.name}] does not name an id column.",
        location=raw_table.origin.locate_column(column.name),
        key=raw_table.format_key("code"),
    )


def _has_test_codes(config: TableConfig) -> bool:
    """Return whether the table's codes name tests, each with a result, and not diagnoses or procedures."""
    return bool(config.value) and not config.value_optional


def _clean_code(text: str, config: TableConfig) -> str:
    code = normalize_name(text)
    if _has_test_codes(config) or not _DOTTED_CODE.fullmatch(code):  # 428.0 is an ICD code, and 50912.0 a float export
        code = strip_zero_decimals(code)
    return _SHORT_CATEGORY.sub(lambda match: match[0].zfill(3), code) if config.restore_zeros else code


def _to_variable(code: pl.Expr, table_name: str, config: TableConfig) -> pl.Expr:
    return format_code_prefix(table_name) + (code if config.text or _has_test_codes(config) else normalize_code(code))
