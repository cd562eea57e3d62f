"""The keys of the [task] section that all kinds of task share: who is eligible, and which records count."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

from pydantic import Discriminator, Field, Tag, model_validator

from chartcast.core.study.outcome import OutcomeConfig
from chartcast.core.study.settings import (
    ColumnRef,
    InvalidKeyError,
    PositiveDuration,
    RoleColumn,
    Settings,
    Text,
    Texts,
)
from chartcast.core.study.table import TableConfig

ColumnOrTime = Annotated[
    Annotated[ColumnRef, Tag("<column>")] | Annotated[Text, Tag("<time>")],
    Discriminator(lambda value: "<column>" if isinstance(value, dict | ColumnRef) else "<time>"),
]


class InclusionRule(Settings):
    """An eligibility criterion, on the latest value of a column or a test, or on the presence of codes.

    Attributes:
        name: Name of the rule in the attrition table.
        table: Table that holds `column` or `codes`.
        column: Column whose value is tested.
        codes: Code patterns, instead of `column`.
        present: Without a comparison, whether a value must be present or absent.
        at_least: Inclusive lower bound.
        at_most: Inclusive upper bound.
        above: Exclusive lower bound.
        below: Exclusive upper bound.
        one_of: Accepted text values.
        none_of: Rejected text values.
        window: Maximum age of the value at the prediction time.
        looks_ahead: Whether the rule may use records after the prediction time. Prediction skips such a rule.
    """

    name: str
    table: str
    column: str | None = None
    codes: Texts = ()
    present: bool = True
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None
    one_of: Texts = Field(default=(), repr=False)
    none_of: Texts = Field(default=(), repr=False)
    window: PositiveDuration | None = None
    looks_ahead: bool = False

    @model_validator(mode="after")
    def _check_criterion(self) -> Self:
        if bool(self.column) == bool(self.codes):
            raise ValueError(f"rule '{self.name}' must set exactly one of 'column' and 'codes'")
        if self.compares_numbers and (self.one_of or self.none_of):
            raise ValueError(f"rule '{self.name}' cannot combine a numeric bound with 'one_of' or 'none_of'")
        if not self.present and (self.compares_numbers or self.one_of or self.none_of):
            raise InvalidKeyError("present", f"rule '{self.name}' cannot combine present = false with a comparison")
        if self.looks_ahead and self.window:
            message = f"rule '{self.name}' cannot set 'window', because looks_ahead = true uses the whole record"
            raise InvalidKeyError("window", message)
        return self

    @property
    def compares_numbers(self) -> bool:
        """Whether the rule has a numeric bound."""
        return any(bound is not None for bound in (self.at_least, self.at_most, self.above, self.below))


class CodeDefinition(NamedTuple):
    """The code patterns that define an outcome, a label or the index date.

    Attributes:
        subject: How a message refers to what they define.
        path: The parts of their study key.
        table: Table whose codes they match.
        patterns: The patterns.
        is_required: Whether training is impossible without a match.
    """

    subject: str
    path: tuple[str, ...]
    table: str
    patterns: tuple[str, ...]
    is_required: bool = False


class TaskConfig(Settings):
    """The keys that all kinds of task share.

    Attributes:
        lookback: Maximum age of the timed records that are inputs. By default there is no limit.
        visits: Name of the visits table.
        min_visits: Minimum number of visits up to the prediction time.
        include: Eligibility criteria, applied in order.
        observed_from: Start of observation, as a column or as one time for all patients.
        washout: Minimum time under observation before the index date.
        weight: Column of sampling weights: the inverse of each row's probability of being in the data.
    """

    lookback: PositiveDuration | None = None
    visits: str | None = None
    min_visits: Annotated[int, Field(ge=0, le=10_000)] = 0
    include: tuple[InclusionRule, ...] = ()
    observed_from: ColumnOrTime | None = None
    washout: PositiveDuration | None = None
    weight: ColumnRef | None = None

    @model_validator(mode="after")
    def _check_washout(self) -> Self:
        if self.washout and not self.observed_from:
            message = "'washout' requires 'observed_from', the column or the time at which observation starts"
            raise InvalidKeyError("observed_from", message)
        return self

    @property
    def weight_column(self) -> RoleColumn | None:
        """The column of sampling weights, if there is one."""
        return self.weight.with_role("number") if self.weight else None

    @property
    def index_column(self) -> RoleColumn | None:
        """The column that holds the index date, if the task reads one."""
        return None

    @property
    def follow_up_column(self) -> RoleColumn | None:
        """The column that holds the end of follow-up, if the task reads one."""
        return None

    @property
    def follow_up_time(self) -> str | None:
        """The end of follow-up, if it is one date or offset for all patients."""
        return None

    @property
    def diagnoses_table(self) -> str | None:
        """The table of diagnoses, if they are what the task predicts."""
        return None

    @property
    def needs_visits(self) -> bool:
        """Whether the study must have a table of visits."""
        return bool(self.min_visits)

    @property
    def named_outcomes(self) -> dict[str, OutcomeConfig]:
        """The outcomes under [task.outcomes], by name."""
        return {}

    @property
    def ends_at_last_record(self) -> bool:
        """Whether each patient's last record ends follow-up."""
        return False

    @abstractmethod
    def list_code_definitions(self) -> list[CodeDefinition]:
        """Return the study's own patterns for outcomes, labels and the index date."""

    @abstractmethod
    def predicts_at_visit_end(self, tables: Mapping[str, TableConfig]) -> bool:
        """Return whether the index dates are ends of the visits in `tables`. Any other can be a visit's start."""

    def list_timed_tables(self) -> list[str]:
        """Return the tables whose rows must have times for this task."""
        next_row_tables = [outcome.table for outcome in self.list_outcomes() if outcome.next_row]
        return [*filter(None, [self.visits]), *self.list_coded_tables(), *next_row_tables]

    @abstractmethod
    def list_outcomes(self) -> list[OutcomeConfig]:
        """Return the events that end the time at risk, whether or not they are predicted."""

    @abstractmethod
    def list_fatal_outcomes(self) -> list[OutcomeConfig]:
        """Return the outcomes that are deaths."""

    @abstractmethod
    def list_coded_tables(self) -> list[str]:
        """Return the tables in which the task looks for codes."""

    @abstractmethod
    def predicts_during_visit(self, table_name: str, end_column: str | None) -> bool:
        """Return whether a row of `table_name`, which ends at `end_column`, is still open at its prediction time."""
