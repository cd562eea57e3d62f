"""What a study's task reads from a table apart from inputs. Such rows are kept even where they are not inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from chartcast.core.codes import match_code_patterns
from chartcast.core.study import Study, TableConfig
from chartcast.readers.parsers.codes import build_versioned_code

_ALL_CODES = ("*",)


@dataclass(frozen=True)
class TaskUsage:
    """How the task uses one table.

    Attributes:
        table: Name of the table in the study.
        config: The table's keys.
        outcome_patterns: Patterns of the codes that are outcomes or labels.
        read_patterns: Patterns of all codes that the task reads: also for index dates, rules and follow-up.
        has_next_row_outcome: Whether the table's next row is an outcome.
        outcome_keys: Keys of the role columns that hold outcomes.
    """

    table: str
    config: TableConfig
    outcome_patterns: tuple[str, ...]
    read_patterns: tuple[str, ...]
    has_next_row_outcome: bool
    outcome_keys: tuple[str, ...]

    @classmethod
    def from_study(cls, study: Study, table: str) -> Self:
        """Return the usage of `table` by the task of `study`."""
        task = study.task
        outcomes = [outcome for outcome in task.list_outcomes() if outcome.table == table]
        outcome_patterns = [pattern for outcome in outcomes for pattern in outcome.codes]
        outcome_patterns += _ALL_CODES if table == task.diagnoses_table else ()
        patterns = [pattern for rule in task.include if rule.table == table for pattern in rule.codes]
        patterns += [
            pattern for item in task.list_code_definitions() if item.table == table for pattern in item.patterns
        ]
        patterns += _ALL_CODES if task.ends_at_last_record else ()
        roles = [role for outcome in outcomes for role in (outcome.event_column, outcome.time_column) if role]
        return cls(
            table,
            study.tables[table],
            tuple(outcome_patterns),
            (*outcome_patterns, *patterns),
            any(outcome.next_row for outcome in outcomes),
            tuple(role.key for role in roles),
        )

    @property
    def has_outcomes(self) -> bool:
        """Whether any row of the table can be an outcome."""
        return bool(self.outcome_patterns or self.has_next_row_outcome or self.outcome_keys)

    def mark_outcome_rows(self, frame: pl.DataFrame, is_candidate: pl.Series) -> pl.Series:
        """Return which of the rows of `frame` that `is_candidate` marks can be outcomes."""
        if self.has_next_row_outcome or self.outcome_keys:
            return is_candidate.fill_null(False)
        return self.mark_coded_rows(frame, is_candidate, self.outcome_patterns)

    def mark_coded_rows(self, frame: pl.DataFrame, is_candidate: pl.Series, patterns: Sequence[str]) -> pl.Series:
        """Return which of the rows of `frame` that `is_candidate` marks have a code that matches `patterns`."""
        is_match = pl.Series([False]).new_from_index(0, frame.height)
        if not (patterns and is_candidate.any()):
            return is_match
        codes = self.select_codes(frame.with_row_index("index").filter(is_candidate), "index")
        return is_match.scatter(codes.filter(match_code_patterns(codes["code"], self.table, patterns))["index"], True)

    def select_codes(self, frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
        """Return one row for each code in the parsed rows `frame`, with its variable name as `code`, and `columns`."""
        config, parts = self.config, []
        for name in config.code_columns:
            codes = frame.select(*columns, *(["version"] if config.code_version else []), code=f"code:{name}")
            codes = codes.explode("code") if config.code_separator or config.text else codes
            parts.append(codes.select(*columns, build_versioned_code(self.table) if config.code_version else "code"))
        return pl.concat(parts).drop_nulls("code")
