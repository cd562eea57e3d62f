"""The [task.outcomes.NAME] sections of a study."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from chartcast.core.study.settings import InvalidKeyError, RoleColumn, Settings, Texts
from chartcast.core.time import TimeUnit


class OutcomeConfig(Settings):
    """One outcome, defined by a binary column, a date column, code patterns, or the next row of a table.

    Attributes:
        table: Table that records the outcome.
        event: Column of event indicators. Without `time`, the outcome is a binary label.
        yes: Values of `event` that mean an event.
        no: Values of `event` that mean no event.
        empty: Whether an empty `event` cell means no event, or an unknown outcome. By default it is unknown, and
            training requires the key if many cells are empty.
        time: Column of event times. With `event`, it holds the censoring time where there was no event.
        time_unit: Unit of the time column, if it holds offsets.
        at_risk_until: For a binary label, the column of times at which patients stop being at risk.
        codes: Code patterns that mark an event.
        earlier: Whether patients with a prior code are excluded, or remain at risk of a recurrence.
        next_row: Whether the event is the table's next row, such as a readmission.
        competing: Names of the outcomes that are competing events.
        fatal: Whether the outcome is a death. By default this is inferred from its name, and training requires the key
            where that is doubtful and changes a label.
        same_day: Whether a date-only event on the day of a timed prediction is before or after it, where the other
            records do not show the order.
        ties: Whether the outcome or a competing event comes first, where their times do not show the order.
        predict: False for an outcome that is only a competing event.
        prevalence: For a binary label in a case-control sample, its frequency in the population.
    """

    table: str
    event: str | None = None
    yes: Texts = Field(default=(), repr=False)
    no: Texts = Field(default=(), repr=False)
    empty: Literal["no", "unknown"] | None = None
    time: str | None = None
    time_unit: TimeUnit | None = None
    at_risk_until: str | None = None
    codes: Texts = ()
    earlier: Literal["exclude", "allow"] | None = None
    next_row: bool = False
    competing: Texts = ()
    fatal: bool | None = None
    same_day: Literal["before", "after"] | None = None
    ties: Literal["outcome", "competing"] | None = None
    predict: bool = True
    prevalence: Annotated[float, Field(gt=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        if bool(self.event or self.time) + bool(self.codes) + self.next_row != 1:
            raise ValueError("set one of: 'event' (with 'time' for a horizon), 'time', 'codes', or next_row = true")
        if bool(self.codes) != bool(self.earlier):
            raise InvalidKeyError(
                "earlier",
                "'codes' and 'earlier' must be set together, because codes can recur: "
                'earlier = "exclude" predicts first events only, and earlier = "allow" predicts the next event',
            )
        if (self.yes or self.no or self.empty) and not self.event:
            raise InvalidKeyError("event", "'yes', 'no' and 'empty' require 'event'")
        if self.at_risk_until and not self.is_label:
            raise InvalidKeyError("at_risk_until", "'at_risk_until' requires a binary label: 'event' without 'time'")
        if self.prevalence and not (self.is_label and self.predict):
            raise InvalidKeyError(
                "prevalence",
                "'prevalence' requires a predicted binary label: 'event' without 'time'. For an outcome with times, "
                "set 'weight' under [task] to a column of sampling weights",
            )
        return self

    @property
    def is_label(self) -> bool:
        """Whether the outcome is a binary label without an event time."""
        return bool(self.event) and not self.time

    @property
    def event_column(self) -> RoleColumn | None:
        """The column of event indicators, if there is one."""
        if not self.event:
            return None
        return RoleColumn(self.table, self.event, "flag", yes=self.yes, no=self.no, is_empty_no=self.empty == "no")

    @property
    def time_column(self) -> RoleColumn | None:
        """The column of times at which the time at risk ends, if there is one."""
        column = self.time or self.at_risk_until
        return RoleColumn(self.table, column, "end", self.time_unit) if column else None
