"""Turn a table's keys in the study into Polars expressions that give its parsed rows."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.diagnostics import Count
from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.records import INDEX_KEY, ReadSchema
from chartcast.core.study import RoleColumn, Study
from chartcast.core.time import DAY
from chartcast.readers.normalize.parsed_rows import (
    DAY_START_PREFIX,
    EARLIEST_PREFIX,
    HAS_INVALID_TIMES,
    HAS_UNREADABLE_TIME,
    LATEST_PREFIX,
    NOTE_PREFIX,
)
from chartcast.readers.normalize.task_usage import TaskUsage
from chartcast.readers.normalize.units import normalize_unit
from chartcast.readers.parsers.categorical import build_missing_tokens, parse_booleans, parse_categories, parse_texts
from chartcast.readers.parsers.codes import parse_code_versions, parse_codes
from chartcast.readers.parsers.identifiers import parse_ids, parse_ordinals
from chartcast.readers.parsers.numbers import ParsedColumn, parse_results
from chartcast.readers.parsers.time_axis import build_exact_times, get_column_purpose
from chartcast.readers.parsers.time_intervals import TimeIntervals, build_intervals
from chartcast.readers.parsers.times import ParsedTimes
from chartcast.readers.raw.batch_loader import CELL_PREFIX
from chartcast.readers.raw.column_selection import SelectedColumns
from chartcast.readers.raw.raw_column import RawColumn
from chartcast.readers.raw.raw_table import reject_rows

_MAX_TOLERATED_UNREADABLE = 3
"""So many unreadable cells may exceed a nonzero `max_unreadable`, if they are under half of the column."""
_UNREADABLE_TIME_REASONS = {
    "time": RejectReason.UNREADABLE_TIME,
    "known_at": RejectReason.UNREADABLE_KNOWN_AT,
    "end": RejectReason.UNREADABLE_END,
}


def build_table_parser(columns: SelectedColumns, study: Study, read_schema: ReadSchema) -> TableParser:
    """Parse the distinct values of a table. No row is converted yet.

    Args:
        columns: The opened table.
        study: Supplies the outcomes and the validation group.
        read_schema: Holds the time axis and the time zone.

    Returns:
        A parser with an expression for every output column.

    Raises:
        DataError: A value is invalid or ambiguous, or too many are unreadable.
    """
    parser = TableParser(columns, study, read_schema)
    parser.add_visit_columns()
    parser.add_input_columns()
    parser.add_time_columns()  # after the inputs, whose codes identify the outcomes
    parser.add_birth_columns()
    parser.add_role_columns()
    return parser


class TableParser:
    """Collects the expressions that convert the raw rows of one table. `build_table_parser` describes the arguments."""

    def __init__(self, columns: SelectedColumns, study: Study, read_schema: ReadSchema):
        self.columns, self.raw_table = columns, columns.raw_table
        self._study, self._read_schema, self._config = study, read_schema, columns.raw_table.config
        self.usage = TaskUsage.from_study(study, self.raw_table.name)
        self._missing_tokens = build_missing_tokens(self._config.missing)
        # Outputs refer only to raw columns. Notes and rejections may also refer to outputs.
        self._outputs: dict[str, pl.Expr] = {}
        self._notes: dict[str, pl.Expr] = {}
        self._rejections: dict[RejectReason, pl.Expr] = {}

    @property
    def has_units(self) -> bool:
        """Whether any result may have a unit."""
        return any(name.startswith("unit:") for name in self._outputs)

    def drain_parsed_parts(self, patient_index: pl.Expr) -> Iterator[pl.DataFrame]:
        """Empty the raw table, and yield its rows as in `ParsedRows.frame`, with `patient_index` as `patient`."""
        outputs = {"patient": patient_index} | self._outputs
        for part in self.raw_table.drain_parts():
            rows = part.with_columns(**outputs)
            rows = rows.with_columns(**self._notes) if self._notes else rows
            rows = self._reject_rows(rows)
            yield pl.DataFrame([column for column in rows if not column.name.startswith(CELL_PREFIX)])

    def add_visit_columns(self) -> None:
        """Add `visit` and `order`."""
        if self._config.visit:
            self._outputs["visit"] = _parse_id_rows(self.raw_table[self._config.visit], pl.Categorical())
        if self._config.order:
            self._outputs["order"] = parse_ordinals(self.raw_table[self._config.order])
            self._rejections[RejectReason.NO_ORDER] = pl.col("order").is_null()

    def add_input_columns(self) -> None:
        """Add the numbers, texts, codes and units that become events."""
        config, raw_table = self._config, self.raw_table
        for name in config.columns:
            if name in config.categories:
                self._outputs[f"text:{name}"] = parse_categories(raw_table[name], self._missing_tokens)
            else:
                self._add_results(name, with_booleans=True)
        for name in config.code_columns:
            self._outputs[f"code:{name}"] = parse_codes(raw_table[name])
        if config.code_version:
            self._outputs["version"] = parse_code_versions(raw_table[config.code_version])
        if config.value:
            self._add_results(config.value, with_booleans=False)
        if config.unit:
            self._add_units(raw_table[config.unit].to_text(), f"unit:{config.value}")

    def add_time_columns(self) -> None:
        """Add `time`, `known_at` and `end`. A `known_at` that equals `time` is omitted, to save memory."""
        times = self.columns.times
        for key, reason in _UNREADABLE_TIME_REASONS.items():
            if key in times and times[key].is_unreadable.any():
                if key == "time" and self.usage.has_outcomes:
                    self._outputs[HAS_UNREADABLE_TIME] = times[key].column.expand_to_rows(times[key].is_unreadable)
                    self._check_outcome_times(times[key])
                self._rejections[reason] = self._mark_unreadable_times(times[key])
        if "time" in times:
            intervals = self._build_intervals("time")
            self._outputs["time"] = intervals.start
            is_known_by_end = "end" in times and self._read_schema.has_discharge_at_day_end
            if intervals.is_date is not None and not is_known_by_end:
                self._outputs["known_at"] = intervals.end
            if not self._config.known_at_visit_end:
                self._rejections[RejectReason.NO_TIME] = pl.col("time").is_null()
        if "known_at" in times:
            self._add_known_at(self._build_intervals("known_at").end)
        if "end" in times:
            self._outputs["end"] = self._build_intervals("end").end
            self._rejections[RejectReason.END_BEFORE_START] = pl.col("end") < pl.col("time")

    def add_birth_columns(self) -> None:
        """Add `birth`, or `age` and `age_at`."""
        if self._config.age:
            self._outputs["age"] = self._parse_numbers(self._config.age)
        if times := self.columns.birth_times:
            if times.is_unreadable.any():
                self._add_note(ParseNote.UNREADABLE_AS_MISSING, self._mark_unreadable_times(times))
            self._outputs["birth" if self._config.birth else "age_at"] = build_exact_times(times, self._read_schema)

    def add_role_columns(self) -> None:
        """Add the columns that the task and the validation read, such as outcomes and index dates."""
        for role in self.columns.role_columns:
            self._outputs[f"role:{role.key}"] = self._parse_role_column(role)

    def _reject_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop the rejected rows, except those that can be outcomes: without its row, an outcome never occurred."""
        if not (self.usage.has_outcomes and self._rejections):
            return reject_rows(rows, self._rejections, self.raw_table.rejected)
        masks = rows.select(mask.fill_null(False).alias(reason.value) for reason, mask in self._rejections.items())
        is_kept = self.usage.mark_outcome_rows(rows, reduce(or_, masks))
        time_masks = [mask for mask in masks if mask.name != RejectReason.UNREADABLE_VALUE]
        note = NOTE_PREFIX + ParseNote.UNREADABLE_AS_MISSING
        has_invalid_times = is_kept & reduce(or_, time_masks, False)
        is_noted = is_kept | rows[note] if note in rows else is_kept
        rows = rows.drop(note, strict=False).hstack([has_invalid_times.alias(HAS_INVALID_TIMES), is_noted.alias(note)])
        rejections = {RejectReason(mask.name): pl.lit(mask & ~is_kept) for mask in masks if mask.any()}
        return reject_rows(rows, rejections, self.raw_table.rejected)

    def _build_intervals(self, key: str) -> TimeIntervals:
        """Return the intervals of the time column `key`, and add the notes and outputs that describe imprecise ones."""
        times, read_schema = self.columns.times[key], self._read_schema
        purpose = get_column_purpose(self._study, self.raw_table.name, key)
        precision = read_schema.time_precisions.get(f"{self.raw_table.name}.{purpose}")
        affects_inputs = purpose in (*_UNREADABLE_TIME_REASONS, INDEX_KEY)
        if precision == "date" and times.time_axis == "dates" and not affects_inputs:
            precision = None  # the model does not depend on the precision of an outcome or of the end of follow-up
        intervals = build_intervals(times, read_schema, precision, self._study.time_zone)
        for note, condition in intervals.notes.items():
            self._add_note(note, condition)
        if precision == "time" and affects_inputs and intervals.is_date is not None and self.columns.read_schema:
            self._outputs[DAY_START_PREFIX + purpose] = pl.when(intervals.is_date).then(intervals.start)
        if times.extra_days is not None and self.usage.has_outcomes:
            self._outputs[EARLIEST_PREFIX + key] = intervals.start - times.column.expand_to_rows(times.extra_days) * DAY
            self._outputs[LATEST_PREFIX + key] = intervals.end
        return intervals

    def _add_known_at(self, known_at: pl.Expr) -> None:
        if (time := self._outputs.get("time")) is not None:
            self._add_note(ParseNote.DEFAULT_KNOWN_AT, known_at.is_null())
            known_at = known_at.clip(lower_bound=time).fill_null(self._outputs.get("known_at", time))
        self._outputs["known_at"] = known_at
        if self._config.is_static:
            self._rejections[RejectReason.NO_KNOWN_AT] = pl.col("known_at").is_null()

    def _add_results(self, name: str, *, with_booleans: bool) -> None:
        config, results = self._config, self._parse_results(name, with_booleans=with_booleans)
        column = results.column
        self._outputs[f"number:{name}"] = column.expand_to_rows(results.number)
        if results.text is not None:
            self._outputs[f"text:{name}"] = column.expand_to_rows(results.text.cast(pl.Categorical))
            if results.number.count():
                self._add_note(ParseNote.TEXT_AMONG_NUMBERS, pl.col(f"text:{name}").is_not_null())
        if results.unit is not None:
            units = [unit and normalize_unit(unit) for unit in results.unit]
            self._outputs[f"unit:{name}"] = column.expand_to_rows(pl.Series(units, dtype=pl.Categorical))
        if results.is_unreadable is not None:
            is_unreadable_row = self._mark_unreadable_numbers(column, results.is_unreadable)
            if name == config.value and not (config.columns or config.value_optional):
                self._rejections[RejectReason.UNREADABLE_VALUE] = is_unreadable_row
            else:
                self._add_note(ParseNote.UNREADABLE_AS_MISSING, is_unreadable_row)

    def _add_units(self, column: RawColumn, output_name: str) -> None:
        """A unit that is written in the value's own cell takes precedence over the unit column."""
        units = pl.Series(column.parse_values(normalize_unit), dtype=pl.Categorical)
        column_unit, inline_unit = column.expand_to_rows(units), self._outputs.get(output_name)
        self._outputs[output_name] = column_unit if inline_unit is None else inline_unit.fill_null(column_unit)
        if units.count() or (inline_unit is not None and self.raw_table.count_rows(inline_unit.is_not_null())):
            is_number = pl.col(f"number:{self._config.value}").is_not_null()
            self._add_note(ParseNote.DEFAULT_UNIT, pl.col(output_name).is_null() & is_number)

    def _add_note(self, note: ParseNote, condition: pl.Expr) -> None:
        name, condition = NOTE_PREFIX + note, condition.fill_null(False)
        self._notes[name] = condition | self._notes[name] if name in self._notes else condition

    def _parse_role_column(self, role: RoleColumn) -> pl.Expr:
        column, group = self.raw_table[role.column], self._study.validation.group
        if role.kind == "flag":
            return parse_booleans(column, role, self._missing_tokens)
        if role.kind == "number":
            return self._parse_numbers(role.column)
        if role.kind == "text":
            is_id = group and role == group.with_role("text")
            return _parse_id_rows(column, pl.String()) if is_id else parse_texts(column, self._missing_tokens)
        times = self.columns.times[role.key]
        if times.is_unreadable.any():
            if role.kind == "end":  # a missing time would mean that the outcome never occurred
                problem, key = times.describe_unreadable()
                raise times.column.make_value_error(times.is_unreadable, problem, key=key)
            self._add_note(ParseNote.UNREADABLE_AS_MISSING, self._mark_unreadable_times(times))
        intervals = self._build_intervals(role.key)
        is_discharge = normalize_header(role.column) == normalize_header(self._config.end or "")
        is_end = role.kind == "end" or (is_discharge and self._read_schema.has_discharge_at_day_end)
        return intervals.end if is_end else intervals.start

    def _parse_results(self, name: str, *, with_booleans: bool) -> ParsedColumn:
        column, decimal_mark = self.raw_table[name], self.columns.decimal_mark
        results = parse_results(column, decimal_mark, self._config.missing, with_booleans=with_booleans)
        if results.is_annotated is not None:
            self._add_note(ParseNote.ANNOTATED_NUMBER, results.column.expand_to_rows(results.is_annotated))
        return results

    def _parse_numbers(self, name: str) -> pl.Expr:
        """Parse a column that must be numeric, so that text counts as unreadable."""
        results = self._parse_results(name, with_booleans=True)
        is_text = None if results.text is None else results.text.is_not_null()
        for mask in (is_text, results.is_unreadable):
            if mask is not None:
                self._add_note(ParseNote.UNREADABLE_AS_MISSING, self._mark_unreadable_numbers(results.column, mask))
        return results.column.expand_to_rows(results.number)

    def _mark_unreadable_times(self, times: ParsedTimes) -> pl.Expr:
        return self._mark_unreadable_rows(times.column, times.is_unreadable, *times.describe_unreadable())

    def _mark_unreadable_numbers(self, column: RawColumn, is_unreadable: pl.Series) -> pl.Expr:
        section = f"[tables.{self.raw_table.name}]"
        problem = f"is not a number. If it stands for a missing value, list it in 'missing' under {section}."
        return self._mark_unreadable_rows(column, is_unreadable, problem, self.raw_table.format_key("missing"))

    def _mark_unreadable_rows(self, column: RawColumn, is_unreadable: pl.Series, problem: str, key: str) -> pl.Expr:
        """Return a mask of the unreadable rows, or raise if they are many, which indicates a wrong format."""
        is_unreadable_row, max_fraction = column.expand_to_rows(is_unreadable), self._config.max_unreadable
        unreadable_count = self.raw_table.count_rows(is_unreadable_row)
        cell_count = self.raw_table.count_rows(column.cells.is_not_null())
        is_tolerated = (
            max_fraction and unreadable_count <= _MAX_TOLERATED_UNREADABLE and 2 * unreadable_count < cell_count
        )
        if unreadable_count > max_fraction * cell_count and not is_tolerated:
            counts = t"{Count('unreadable_cells', unreadable_count)} of {Count('cells', cell_count)} cells"
            message = t"{problem} {counts} are unreadable, and 'max_unreadable' allows {max_fraction:.0%}."
            raise column.make_value_error(is_unreadable, message, key=key)
        return is_unreadable_row

    def _check_outcome_times(self, times: ParsedTimes) -> None:
        """Raise, in training, if a coded or next-row outcome has an unreadable time."""
        usage = self.usage
        if self.columns.read_schema or self._study.task.diagnoses_table:
            return
        is_unreadable = self._outputs[HAS_UNREADABLE_TIME]
        outputs = {name: output for name, output in self._outputs.items() if name.startswith(("code:", "version"))}
        outputs[HAS_UNREADABLE_TIME] = is_unreadable
        rows = self.raw_table.select_columns(**{name: output.filter(is_unreadable) for name, output in outputs.items()})
        is_outcome = usage.mark_coded_rows(rows, rows[HAS_UNREADABLE_TIME], usage.outcome_patterns)
        if usage.has_next_row_outcome or is_outcome.any():
            problem, key = times.describe_unreadable()
            message = f"{problem} A row with an unreadable time is an outcome, so it cannot be omitted."
            raise times.column.make_value_error(times.is_unreadable, message, key=key)


def _parse_id_rows(column: RawColumn, dtype: pl.DataType) -> pl.Expr:
    column = column.to_text()
    return column.expand_to_rows(parse_ids(column).cast(dtype))
