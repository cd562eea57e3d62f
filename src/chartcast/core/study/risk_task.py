"""The [task] section of a study that predicts outcomes within horizons, or binary labels."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, override

from pydantic import BeforeValidator, Field, field_validator, model_validator

from chartcast.core.codes import normalize_header
from chartcast.core.errors import suggest_closest
from chartcast.core.study.outcome import OutcomeConfig
from chartcast.core.study.settings import (
    ColumnRef,
    Duration,
    InvalidKeyError,
    PositiveDuration,
    RoleColumn,
    Settings,
    Texts,
    to_list,
)
from chartcast.core.study.table import TableConfig
from chartcast.core.study.task import CodeDefinition, ColumnOrTime, TaskConfig
from chartcast.core.time import TimeUnit, parse_duration

EACH_VISIT = "each-visit"
LAST_RECORD = "last-record"
_FATAL_OUTCOME_NAME = re.compile(r"(?<![a-z])(death|dead|died|mortality)", re.IGNORECASE)


class PredictionTimeConfig(Settings):
    """The index date, and the prediction times relative to it. By default the index date is time zero.

    Attributes:
        table: Table that holds `column`, or the codes in `first`.
        column: Column of index dates.
        time_unit: Unit of `column`, if it holds offsets.
        first: Code patterns. The index date is when the first matching code becomes known.
        each_visit: Whether the end of each visit is an index date.
        on: Calendar dates that are index dates for all patients.
        after: Offsets of the prediction times from the index date.
    """

    table: str | None = None
    column: str | None = None
    time_unit: TimeUnit | None = None
    first: Texts = ()
    each_visit: bool = False
    on: Texts = ()
    after: Annotated[tuple[Duration, ...], BeforeValidator(to_list), Field(min_length=1)] = ("0d",)

    @model_validator(mode="after")
    def _check_index_date(self) -> Self:
        if bool(self.column) + bool(self.first) != bool(self.table):
            raise ValueError("set 'table' together with exactly one of 'column' and 'first'")
        if bool(self.table) + self.each_visit + bool(self.on) > 1:
            raise ValueError("set only one of 'table', 'each_visit' and 'on'")
        min_offset = min(self.after, key=parse_duration)
        if (self.first or self.each_visit) and parse_duration(min_offset) < 0:
            message = f"'after' must not be negative, got '{min_offset}': a code or a visit is not known in advance"
            raise InvalidKeyError("after", message)
        return self

    @property
    def index_column(self) -> RoleColumn | None:
        """The column of index dates, if there is one."""
        return RoleColumn(self.table, self.column, "start", self.time_unit) if self.table and self.column else None


class RiskTaskConfig(TaskConfig):
    """A task that predicts time-to-event outcomes within horizons, or binary labels.

    Attributes:
        predict_at: The index date and the prediction times.
        horizons: Prediction horizons, measured from the prediction time. Empty for binary labels.
        intervals: Approximate number of discrete-time hazard intervals up to the longest horizon.
        follow_up: Censoring time, as a column, one time for all patients, or "last-record".
        delayed_entry: Whether a row counts from `observed_from` if that is after its prediction time, instead of
            being excluded. By default it does in training, if the study needs no records from before entry.
        missing_times: Whether rows with a missing time are represented by weighting the rows with the same outcomes,
            or only excluded. By default they are excluded, and it is an error if that biases the risk.
        outcomes: The outcomes and competing events, by name.
    """

    kind: Literal["risk"] = "risk"
    predict_at: PredictionTimeConfig
    horizons: Annotated[tuple[PositiveDuration, ...], BeforeValidator(to_list)] = ()
    intervals: Annotated[int, Field(ge=1, le=100)] = 8
    follow_up: ColumnOrTime | None = None
    delayed_entry: bool | None = None
    missing_times: Literal["weight", "exclude"] | None = None
    outcomes: Annotated[dict[str, OutcomeConfig], Field(min_length=1)]

    @field_validator("predict_at", mode="before")
    @classmethod
    def _expand_predict_at(cls, value: Any) -> Any:
        """Convert each shorthand of `predict_at` to the keys of `PredictionTimeConfig`."""
        if value == EACH_VISIT:
            return {"each_visit": True}
        if isinstance(value, dict | PredictionTimeConfig):
            return value
        times = to_list(value)
        if times and all(re.match(r"\d{4}-\d\d-\d\d", str(time)) for time in times):
            return {"on": times}
        if not any(isinstance(time, dict) for time in times):
            return {"after": times}
        index_dates: list[Any] = [time | {"after": []} if isinstance(time, dict) else None for time in times]
        if any(index_date != index_dates[0] for index_date in index_dates):
            raise ValueError('all prediction times must share one index date: { table = .., after = ["30d", "1y"] }')
        return times[0] | {"after": [offset for time in times for offset in to_list(time.get("after", "0d"))]}

    @model_validator(mode="after")
    def _check_outcomes(self) -> Self:
        if len(set(map(parse_duration, self.horizons))) < len(self.horizons):
            raise InvalidKeyError("horizons", f"'horizons' must have distinct lengths, got {list(self.horizons)}")
        if not self.predicted_outcomes:
            raise InvalidKeyError("outcomes", "at least one outcome must be predicted, but all have predict = false")
        for name, outcome in self.outcomes.items():
            self._check_outcome(name, outcome)
        return self

    @model_validator(mode="after")
    def _check_sampling_design(self) -> Self:
        names = [name for name, outcome in self.outcomes.items() if outcome.prevalence]
        if len(names) > 1:
            message = f"only one outcome can set 'prevalence', the one by which patients were sampled, got {names}"
            raise InvalidKeyError(f"outcomes.{names[1]}.prevalence", message)
        if names and self.weight:
            raise InvalidKeyError("weight", f"set 'weight' or the 'prevalence' of outcome '{names[0]}', not both")
        if self.delayed_entry and not (self.observed_from and self.horizons):
            raise InvalidKeyError("delayed_entry", "'delayed_entry' requires 'observed_from' and 'horizons'")
        if self.delayed_entry and self.washout:
            raise InvalidKeyError("delayed_entry", "set 'delayed_entry' or 'washout', which excludes late entrants")
        return self

    def _check_outcome(self, name: str, outcome: OutcomeConfig) -> None:
        if outcome.is_label and self.horizons:
            message = f"outcome '{name}' requires 'time', because the task has 'horizons'"
            raise InvalidKeyError(f"outcomes.{name}.time", message)
        if not outcome.is_label and not self.horizons:
            message = f"outcome '{name}' has an event time, so the task requires 'horizons', such as [\"1y\"]"
            raise InvalidKeyError("horizons", message)
        if outcome.is_label and outcome.competing:
            message = f"outcome '{name}' is a binary label, so it cannot have 'competing' events"
            raise InvalidKeyError(f"outcomes.{name}.competing", message)
        if not outcome.event and not self.follow_up:
            raise InvalidKeyError(
                "follow_up",
                f"outcome '{name}' gives no censoring time for patients without an event. Set 'follow_up' under "
                "[task] to { table = .., column = .. }, or to the date up to which outcomes are complete",
            )
        other_names = [other for other in self.outcomes if other != name]
        if unknown_names := set(outcome.competing) - set(other_names):
            unknown_name = min(unknown_names)
            suggestion = suggest_closest(unknown_name, other_names)
            message = f"'competing' names '{unknown_name}', which is not another outcome. {suggestion}"
            raise InvalidKeyError(f"outcomes.{name}.competing", message)

    @property
    def predicted_outcomes(self) -> list[str]:
        """The names of the outcomes that the model predicts."""
        return [name for name, outcome in self.outcomes.items() if outcome.predict]

    @property
    def fatal_outcomes(self) -> list[str]:
        """The names of the outcomes that are deaths.

        The default must not change, because it determines the targets of saved models.
        """
        return [
            name
            for name, outcome in self.outcomes.items()
            if (_FATAL_OUTCOME_NAME.search(name) if outcome.fatal is None else outcome.fatal)
        ]

    def list_competing_events(self, name: str) -> list[str]:
        """Return the names of the competing events of the outcome `name`."""
        # Death competes with every other outcome: treating it as censoring would overestimate their incidence.
        candidates = dict.fromkeys([*self.outcomes[name].competing, *(self.fatal_outcomes if self.horizons else [])])
        return [other for other in candidates if other != name]

    @property
    @override
    def index_column(self) -> RoleColumn | None:
        return self.predict_at.index_column

    @property
    @override
    def follow_up_column(self) -> RoleColumn | None:
        return self.follow_up.with_role("end") if isinstance(self.follow_up, ColumnRef) else None

    @property
    @override
    def follow_up_time(self) -> str | None:
        return self.follow_up if isinstance(self.follow_up, str) and self.follow_up != LAST_RECORD else None

    @property
    @override
    def needs_visits(self) -> bool:
        return bool(self.min_visits) or self.predict_at.each_visit

    @property
    @override
    def named_outcomes(self) -> dict[str, OutcomeConfig]:
        return self.outcomes

    @property
    @override
    def ends_at_last_record(self) -> bool:
        return self.follow_up == LAST_RECORD

    @override
    def list_code_definitions(self) -> list[CodeDefinition]:
        definitions = [
            CodeDefinition(f"outcome '{name}'", ("task", "outcomes", name, "codes"), outcome.table, outcome.codes, True)
            for name, outcome in self.outcomes.items()
            if outcome.codes
        ]
        if (patterns := self.predict_at.first) and (table := self.predict_at.table):
            definitions.insert(0, CodeDefinition("the index date", ("task", "predict_at", "first"), table, patterns))
        return definitions

    @override
    def predicts_at_visit_end(self, tables: Mapping[str, TableConfig]) -> bool:
        config = self.predict_at
        if config.table and config.first:
            table = tables[config.table]
            return bool(table.end or table.known_at_visit_end or (table.visit and not table.time))
        end_columns = [normalize_header(table.end) for table in tables.values() if table.end]
        return config.each_visit or normalize_header(config.column or "") in end_columns

    @override
    def list_outcomes(self) -> list[OutcomeConfig]:
        return list(self.outcomes.values())

    @override
    def list_fatal_outcomes(self) -> list[OutcomeConfig]:
        return [self.outcomes[name] for name in self.fatal_outcomes]

    @override
    def list_coded_tables(self) -> list[str]:
        index_tables = [self.predict_at.table] if self.predict_at.first and self.predict_at.table else []
        return [outcome.table for outcome in self.outcomes.values() if outcome.codes] + index_tables

    @override
    def predicts_during_visit(self, table_name: str, end_column: str | None) -> bool:
        return self.predict_at.table == table_name and end_column not in (None, self.predict_at.column)
