"""The unparsed columns that a study uses from one source, stored so that each distinct value is parsed once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from chartcast.core.codes import normalize_header, normalize_name
from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.storage.spill_store import SpillStore
from chartcast.core.study import TableConfig
from chartcast.readers import limits
from chartcast.readers.raw.batch_loader import CELL_PREFIX, CellPredicate, ColumnRequest, load_table, to_categorical
from chartcast.readers.raw.raw_column import RawColumn
from chartcast.readers.raw.row_origin import RowOrigin
from chartcast.readers.sources.base import HIDDEN_PREFIX, REJECT_REASON_COLUMN, TableSource, translate_read_errors

_MAX_LISTED_HEADERS = 40
_MAX_HEADER_LENGTH = 40


class RawTable:
    """The loaded rows of one table. They may be on disk in several parts, so operations take Polars expressions.

    `raw_table[column]` is a `RawColumn`, and `column in raw_table` tells whether an optional column is present.

    Args:
        name: Name of the table in the study.
        config: The table's keys in the study.
        source: The rows to load.
        store: Receives the loaded parts.
        required_columns: Columns that the source must have.
        optional_columns: Columns that are loaded if the source has them.
        filters: For each column, the predicate that a row's text must satisfy for the row to be kept.
        timestamp_columns: Columns that are read as dates and as nothing else.
        should_inspect: Selects, by header, further columns to load for a check. They affect no parsed row.

    Attributes:
        inspected_columns: The headers that `should_inspect` selected.
        parts: The stored rows, in source order.
        origin: Maps row numbers to files.
        rejected: Number of rows dropped so far, by reason.

    Raises:
        DataError: The source is unreadable or malformed, or a column is missing, ambiguous or of an unsupported type.
    """

    def __init__(
        self,
        name: str,
        config: TableConfig,
        source: TableSource,
        store: SpillStore,
        required_columns: Sequence[str],
        optional_columns: Iterable[str] = (),
        filters: Mapping[str, CellPredicate] | None = None,
        timestamp_columns: Iterable[str] = (),
        should_inspect: Callable[[str], bool] | None = None,
    ):
        self.name, self.config, self.source = name, config, replace(source, frame=pl.DataFrame())
        filters = filters or {}
        with translate_read_errors(source.name, advice=source.advice):
            schema = source.frame.collect_schema()
            limits.check_column_count(len(schema), source.name)
            if not schema:  # an empty list of rows has no header to check
                schema = pl.Schema(dict.fromkeys(required_columns, pl.String()))
                source = replace(source, frame=schema.to_frame())
            self._headers = self._match_headers(required_columns, optional_columns, schema)
            self._check_dtypes(schema)
            self._timestamp_headers = {self._headers[column] for column in timestamp_columns}
            header_filters = {self._headers[column]: predicate for column, predicate in filters.items()}
            used_headers = set(self._headers.values())
            self.inspected_columns = [
                header for header in schema if should_inspect and should_inspect(header) and _is_scalar(schema[header])
            ]
            self._headers = {header: header for header in self.inspected_columns} | self._headers
            inspected_headers = set(self.inspected_columns) - used_headers
            request = ColumnRequest(used_headers, self._timestamp_headers, header_filters, inspected_headers)
            loaded = load_table(source, schema, request, store)
        self.parts, self._column_cache = loaded.parts, dict[str, RawColumn]()
        files = sorted((row, path) for path, row in loaded.first_rows.items())
        self.origin = RowOrigin(name, source.name, loaded.row_count, files)
        self.rejected = Counter({RejectReason.FILTERED: loaded.row_count - sum(part.height for part in self.parts)})
        if loaded.first_overlong_row is not None:
            raise DataError(
                t"{self.origin.describe_row(loaded.first_overlong_row)} has more cells than the header has columns. "
                t"A cell that contains the separator must be in double quotes.",
                location=self.origin.locate_row(loaded.first_overlong_row),
            )
        if filters:
            self._apply_filters(filters)
        if REJECT_REASON_COLUMN in schema:
            self._drop_rows_rejected_by_source()

    def __contains__(self, column: str) -> bool:
        return column in self._headers

    def __getitem__(self, column: str) -> RawColumn:
        if column not in self._column_cache:
            header = self._headers[column]
            is_timestamp = header in self._timestamp_headers
            self._column_cache[column] = RawColumn.from_table(self, column, header, is_timestamp=is_timestamp)
        return self._column_cache[column]

    def format_key(self, key: str) -> str:
        """Return the full study key for this table's `key`, such as `tables.labs.date_format`."""
        return f"tables.{self.name}.{key}"

    def select_columns(self, *expressions: pl.Expr, **named_expressions: pl.Expr) -> pl.DataFrame:
        """Evaluate `expressions` and `named_expressions` on each part, and return the results concatenated."""
        return pl.concat(part.select(*expressions, **named_expressions) for part in self.parts)

    def count_rows(self, condition: pl.Expr) -> int:
        """Return the number of rows that satisfy `condition`."""
        return sum(part.select(condition.sum()).item() for part in self.parts)

    def find_first(self, condition: pl.Expr, expression: pl.Expr) -> Any:
        """Return the value of `expression` in the first row that satisfies `condition`."""
        return self.select_columns(expression.filter(condition).head(1)).item(0, 0)

    def drop_rows(self, conditions: Mapping[RejectReason, pl.Expr]) -> None:
        """Drop the rows that satisfy any of `conditions`, and re-encode so that their values affect no inference."""
        if not (conditions and self.count_rows(pl.any_horizontal(conditions.values()))):
            return
        categorical_names = [name for name, dtype in self.parts[0].schema.items() if isinstance(dtype, pl.Categorical)]
        encodings = [to_categorical(pl.col(name)) for name in categorical_names]
        for index, part in enumerate(self.parts):
            kept_rows = reject_rows(part.load_frame(), conditions, self.rejected)
            self.parts[index] = part.store.store_frame(
                kept_rows.lazy().with_columns(encodings).collect(engine="streaming")
            )
        self._column_cache.clear()

    def drain_parts(self) -> Iterator[pl.DataFrame]:
        """Yield each part and release it, which leaves the table empty."""
        self._column_cache.clear()
        while self.parts:
            yield self.parts.pop(0).load_frame()

    def _apply_filters(self, filters: Mapping[str, CellPredicate]) -> None:
        matches = [
            self[column].parse_rows(predicate, pl.Boolean).fill_null(predicate(""))
            for column, predicate in filters.items()
        ]
        self.drop_rows({RejectReason.FILTERED: ~pl.all_horizontal(matches)})

    def _drop_rows_rejected_by_source(self) -> None:
        row_reason = pl.col(CELL_PREFIX + REJECT_REASON_COLUMN)
        reasons = self.select_columns(row_reason.drop_nulls().unique()).to_series().unique()
        self.drop_rows({RejectReason(reason): row_reason == reason for reason in reasons})

    def _match_headers(
        self, required_columns: Sequence[str], optional_columns: Iterable[str], schema: pl.Schema
    ) -> dict[str, str]:
        """Map each column to the one header that matches it best: exactly, by normalized name, or loosely."""
        headers = [header for header in schema if not header.startswith(HIDDEN_PREFIX)]
        headers_by_key: dict[str, list[str]] = {}
        for header in headers:
            headers_by_key.setdefault(normalize_header(header), []).append(header)
        present_optional = [column for column in optional_columns if normalize_header(column) in headers_by_key]
        matched_headers = {}
        for column in (*required_columns, *present_optional):
            candidates = headers_by_key.get(normalize_header(column), [])
            best_matches = (
                [header for header in candidates if header == column]
                or [header for header in candidates if normalize_name(header) == normalize_name(column)]
                or candidates
            )
            if len(best_matches) != 1:
                raise self._make_column_error(column, len(candidates), headers)
            matched_headers[column] = best_matches[0]
        return matched_headers

    def _check_dtypes(self, schema: pl.Schema) -> None:
        for column, header in self._headers.items():
            dtype = schema[header]
            if not _is_scalar(dtype):
                location = Location(self.name, self.source.name, column=column)
                # Only the base type is named: the field names of a struct come from the records.
                message = f"{location} has the type {dtype.base_type()}, expected text, numbers or dates."
                raise DataError(message, code=Code.INVALID_VALUE, location=location)

    def _make_column_error(self, column: str, match_count: int, headers: list[str]) -> DataError:
        source_name, location = self.source.name, Location(self.name, self.source.name, column=column)
        if match_count:
            message = f"{source_name} has {match_count} columns named '{column}'. Rename all but one."
            return DataError(message, code=Code.AMBIGUOUS_SOURCE, location=location)
        listed_headers = [
            header[:_MAX_HEADER_LENGTH] for header in headers[:_MAX_LISTED_HEADERS] if header.isprintable()
        ]
        ellipsis = ", ..." if len(headers) > _MAX_LISTED_HEADERS else ""
        # In a file without a header, the first row of data is read as the header.
        available = PatientValue(f" It has: {', '.join(listed_headers)}{ellipsis}.", placeholder="")
        key = _find_column_key(self.config, column)
        advice = f"Check '{key}' under [tables.{self.name}]." if key else "Check the column name in the study."
        return DataError(
            t"{source_name} has no column '{column}'.{available} {advice}",
            code=Code.MISSING_COLUMN,
            location=location,
            key=key and self.format_key(key),
        )


def reject_rows(
    frame: pl.DataFrame, conditions: Mapping[RejectReason, pl.Expr], rejected_counts: Counter[RejectReason]
) -> pl.DataFrame:
    """Drop rows, and count each under the first reason whose condition it satisfies.

    Args:
        frame: Rows to filter.
        conditions: For each reason, in order of precedence, the rows that it rejects. Null counts as false.
        rejected_counts: Updated in place.

    Returns:
        The rows that satisfy no condition.
    """
    if not conditions:
        return frame
    is_rejected = None
    for mask in frame.select(condition.alias(reason.value) for reason, condition in conditions.items()):
        if mask.any():
            is_new = mask.fill_null(False) if is_rejected is None else mask.fill_null(False) & ~is_rejected
            rejected_counts[RejectReason(mask.name)] += int(is_new.sum())
            is_rejected = is_new if is_rejected is None else is_rejected | is_new
    return frame if is_rejected is None else frame.filter(~is_rejected)


def _is_scalar(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype in (pl.Object, pl.Binary))


def _find_column_key(config: TableConfig, column: str) -> str | None:
    """Return the table's key that names `column`, or None if only the task or the validation names it."""
    single_column_keys = "time known_at order visit end birth age age_at code_version value unit text"
    columns_by_key: dict[str, Iterable[str | None]] = {"patient": config.patient_columns}
    columns_by_key |= {key: [getattr(config, key)] for key in single_column_keys.split()}
    columns_by_key |= {"columns": config.columns, "code": config.code, "where": config.where}
    columns_by_key["time_of_day"] = config.time_of_day.values()
    if config.dictionary:
        columns_by_key["dictionary"] = [config.dictionary.code, *config.dictionary.title]
    return next((key for key, columns in columns_by_key.items() if column in columns), None)
