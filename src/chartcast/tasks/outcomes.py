"""Event times, censoring times and competing events for the rows of a risk task.

A date-only time is an interval. Event and censoring times are its end, and `get_earliest_time` gives its start.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from chartcast.core.codes import match_code_patterns
from chartcast.core.cohort import Outcomes, Status
from chartcast.core.precision import get_earliest_time, get_latest_time
from chartcast.core.records import Records
from chartcast.core.study import RiskTaskConfig, RoleColumn, Study
from chartcast.core.time import DAY, HOUR, NEVER, parse_duration
from chartcast.tasks.death_times import find_death_times
from chartcast.tasks.joins import join_nearest, join_row_column
from chartcast.tasks.occurrences import denotes_discharge, is_visit_end, select_occurrences
from chartcast.tasks.same_day import mark_discharged, mark_present

DEATH_TIME_TOLERANCE = 12 * HOUR
"""How long after its discharge a death in hospital can be timed."""


@dataclass(frozen=True)
class EventTimes:
    """The follow-up of one outcome, before competing events are considered. Each series has one value per row.

    Attributes:
        has_prior_event: Whether an event at or before the prediction time is known to have ended the time at risk.
        event_time: Time of the first event strictly after the prediction time, or null.
        censoring_time: Time up to which an event would have been observed. Null where the outcome is unknown.
        has_event: Whether there is an event, dated or not. Null where the outcome is unknown whatever its times are.
        is_order_assumed: Whether an event was taken to precede the prediction time without evidence, or None if none.
    """

    has_prior_event: pl.Series
    event_time: pl.Series
    censoring_time: pl.Series
    has_event: pl.Series
    is_order_assumed: pl.Series | None = None


@dataclass(frozen=True)
class _SameDayOrder:
    """For each row, the end of the event's day if the event is after the prediction time on that day, or null."""

    event_time: pl.Series
    is_assumed: pl.Series


@dataclass(frozen=True, repr=False)
class OutcomeResolver:
    """Derives each candidate row's outcomes from the records.

    Attributes:
        study: The study.
        config: Its task.
        records: The parsed tables.
        visits: The visits from `merge_visits`.
        rows: The candidate rows, including the excluded ones.
        is_training: False for prediction, which needs only prior events and applies no censoring.
    """

    study: Study
    config: RiskTaskConfig
    records: Records
    visits: pl.DataFrame
    rows: pl.DataFrame
    is_training: bool

    @cached_property
    def event_times(self) -> dict[str, EventTimes]:
        """The follow-up of each outcome, by name."""
        event_times: dict[str, EventTimes] = {}
        # Deaths come first, because they order the events that compete with them.
        for name in dict.fromkeys([*self.config.fatal_outcomes, *self.config.outcomes]):
            death_times = [
                times.event_time
                for other, times in event_times.items()
                if name in self.config.outcomes[other].competing
            ]
            event_times[name] = self._backdate_discharge_deaths(name, self._find_event_times(name, death_times))
        return event_times

    @cached_property
    def outcomes(self) -> Outcomes:
        """The predicted outcomes of all rows. The status is UNKNOWN where a row is not at risk."""
        statuses, times = zip(*map(self._compute_status, self.config.predicted_outcomes), strict=True)
        return Outcomes(np.column_stack(statuses), np.column_stack(times))

    @cached_property
    def last_record_times(self) -> pl.DataFrame:
        """`patient` and `last_record`. A death code does not count: it is no evidence that survivors were observed."""
        coded_deaths = [outcome for outcome in self.config.list_fatal_outcomes() if outcome.codes]
        record_times = [self.visits.select("patient", time="end")]
        for shard in self.records.shards:
            events = shard.load_all_events()
            for death in coded_deaths:
                events = events.filter(~match_code_patterns(events["code"], death.table, death.codes))
            record_times.append(events.select("patient", time=get_latest_time()).group_by("patient").max())
        return pl.concat(record_times).group_by("patient").agg(last_record=pl.col("time").max())

    @cached_property
    def is_at_visit_end(self) -> pl.Series:
        """Whether each row's prediction time is the end of a visit."""
        return (self.rows["elapsed"] == 0).fill_null(False) & self.config.predicts_at_visit_end(self.study.tables)

    def is_discharge(self, name: str) -> bool:
        """Return whether the outcome `name` is any discharge, without an indicator of being alive."""
        return denotes_discharge(self.study, name) and not self.config.outcomes[name].event

    def select_occurrences(self, name: str) -> pl.DataFrame:
        """Return the occurrences of the outcome `name`, as `select_occurrences` does."""
        return select_occurrences(self.study, self.records, self.visits, self.config.outcomes[name])

    def _compute_status(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's `Status` for the outcome `name`, and the time from the prediction time to that status."""
        outcome, primary, prediction_time = self.config.outcomes[name], self.event_times[name], self.rows["predict_at"]
        competing = [self.event_times[other] for other in self.config.list_competing_events(name)]
        if outcome.is_label:
            assert outcome.event_column
            status, exit_time = pl.lit(self._join_column(outcome.event_column)), pl.lit(primary.censoring_time)
        else:
            status, exit_time = self._order_events(name, primary, competing)
        has_prior_event = pl.any_horizontal(times.has_prior_event for times in (primary, *competing))
        result = pl.select(
            status=pl.when(~has_prior_event).then(status).cast(pl.Int8).fill_null(Status.UNKNOWN.value),
            time=(exit_time - prediction_time).fill_null(0),
        )
        return result["status"].to_numpy(), result["time"].to_numpy()

    def _order_events(self, name: str, primary: EventTimes, competing: list[EventTimes]) -> tuple[pl.Expr, pl.Expr]:
        """Return the status, which is null if unknown, and the time at which follow-up ends.

        Where intervals overlap, an event precedes censoring, and the outcome precedes a competing event. The exception
        is a discharge, which follows the other events of its visit.
        """
        outcome, competing_names = self.config.outcomes[name], self.config.list_competing_events(name)
        tolerance = DEATH_TIME_TOLERANCE if outcome.ties == "outcome" and name in self.config.fatal_outcomes else 0
        event_time, prediction_time = pl.lit(primary.event_time), pl.lit(self.rows["predict_at"])
        competing_times = [pl.lit(times.event_time) for times in competing]
        censoring_times = [pl.lit(times.censoring_time) for times in (primary, *competing)]
        censoring_time, earliest_time = pl.min_horizontal(censoring_times), get_earliest_time(event_time)
        is_discharge = is_visit_end(self.study, outcome) and not outcome.event
        wins_ties = outcome.ties == "outcome" if outcome.ties else not is_discharge
        is_event = earliest_time <= censoring_time + tolerance * bool(self.config.follow_up_column)
        is_competing_event = pl.lit(False)
        for other, time in zip(competing_names, competing_times, strict=True):
            is_not_later = earliest_time <= time + tolerance * self.is_discharge(other)
            is_event &= time.is_null() | (is_not_later if wins_ties else event_time < get_earliest_time(time))
            is_competing_event |= get_earliest_time(time) <= censoring_time
        status = (
            pl.when(pl.any_horizontal(time.is_null() for time in censoring_times))
            .then(None)
            .when(is_event)
            .then(Status.EVENT.value)
            .when(is_competing_event)
            .then(Status.COMPETING_EVENT.value)
            .when(censoring_time > prediction_time)
            .then(Status.CENSORED.value)
        )
        first_time = pl.min_horizontal(event_time, *competing_times)
        if self.records.read_schema.has_timestamps:
            first_time = pl.lit(self._round_to_horizons(pl.select(first_time).to_series()))
        return status, pl.when(is_event | is_competing_event).then(first_time).otherwise(censoring_time)

    def _round_to_horizons(self, time: pl.Series) -> pl.Series:
        """Move a date-only `time` back to a horizon in the second half of its day. Otherwise all those are missed."""
        prediction_time = self.rows["predict_at"]
        day_start = pl.max_horizontal(get_earliest_time(pl.lit(time)), prediction_time)
        # From the start of a day, a later date is a whole number of days away, as it is in data without timestamps.
        is_whole_days = ((day_start - prediction_time) % DAY == 0) & (day_start > prediction_time)
        midpoint = pl.when(is_whole_days).then(day_start).otherwise((day_start + time) // 2)
        horizons = (prediction_time + parse_duration(horizon) for horizon in self.config.horizons)
        reached_horizons = (pl.when(midpoint <= horizon).then(horizon) for horizon in horizons)
        return pl.select(pl.when(time.is_not_null()).then(pl.min_horizontal(time, *reached_horizons))).to_series()

    def _backdate_discharge_deaths(self, name: str, times: EventTimes) -> EventTimes:
        """With `same_day = "before"`, a death timed just after the discharge of a prediction precedes it."""
        if self.config.outcomes[name].same_day != "before" or name not in self.config.fatal_outcomes:
            return times
        delay = get_earliest_time(pl.lit(times.event_time)) - self.rows["predict_at"]
        is_prior = pl.select((delay <= DEATH_TIME_TOLERANCE).fill_null(False) & self.is_at_visit_end).to_series()
        event_time = times.event_time.set(is_prior, None)
        return replace(times, has_prior_event=times.has_prior_event | is_prior, event_time=event_time)

    def _find_event_times(self, name: str, death_times: list[pl.Series]) -> EventTimes:
        outcome, null_times = self.config.outcomes[name], pl.Series(dtype=pl.Int64).clear(self.rows.height)
        null_flags = null_times.cast(pl.Boolean)
        required_columns = [outcome.time_column] if outcome.is_label else [outcome.event_column, outcome.time_column]
        if not all(self.records.has_column(role) for role in required_columns if role):
            return EventTimes(null_times.is_not_null(), null_times, null_times, null_flags)  # optional in prediction
        if outcome.is_label:
            at_risk_until = self._join_column(outcome.time_column) if outcome.time_column else null_times
            is_past, order = self._is_possibly_past(at_risk_until), self._order_same_day(name, at_risk_until, [])
            if order:
                return EventTimes(
                    is_past & order.event_time.is_null(), null_times, at_risk_until, null_flags, order.is_assumed
                )
            return EventTimes(is_past, null_times, at_risk_until, null_flags)
        if outcome.event_column:
            return self._read_indicator_and_time(name, death_times)
        return self._find_next_occurrence(name, death_times)

    def _find_next_occurrence(self, name: str, death_times: list[pl.Series]) -> EventTimes:
        """Resolve an outcome that is defined by codes, a date column or the next row of a table."""
        outcome, is_fatal = self.config.outcomes[name], name in self.config.fatal_outcomes
        rows, occurrences = self.rows, self.select_occurrences(name)
        event_time = join_nearest(rows, occurrences, "earliest_time", "forward", "time")
        if outcome.next_row and not is_fatal:
            is_false = pl.repeat(False, len(event_time), eager=True)
            return EventTimes(is_false, event_time, self._follow_up_end, event_time.is_not_null())
        previous_time = join_nearest(rows, occurrences, "earliest_time", "backward", "time")
        has_occurred, is_order_assumed = previous_time.is_not_null(), None
        if order := self._order_same_day(name, previous_time, death_times):
            previous_day = rows.with_columns(predict_at=get_earliest_time(pl.lit(previous_time)) - 1)
            has_earlier_event = join_nearest(previous_day, occurrences, "earliest_time", "backward").is_not_null()
            is_after = order.event_time.is_not_null()
            rows = rows.with_columns(previous_day["predict_at"].zip_with(is_after, rows["predict_at"]))
            event_time, has_occurred = (
                order.event_time.fill_null(event_time),
                has_earlier_event | has_occurred & ~is_after,
            )
            is_order_assumed = order.is_assumed & (~has_earlier_event | (outcome.earlier == "allow"))
        if outcome.earlier == "allow" and not is_fatal:
            has_prior_event = has_occurred = pl.repeat(False, len(event_time), eager=True)
        elif is_fatal:
            has_prior_event = has_occurred
        else:
            # After a first event that is not yet recorded, a row still gets a prediction but has no outcome.
            has_prior_event = join_nearest(rows, occurrences, "known_at", "backward").is_not_null()
        censoring_time, has_event = pl.select(
            censoring_time=pl.when(~has_occurred).then(self._follow_up_end),
            has_event=pl.when(~has_occurred).then(event_time.is_not_null()),
        )
        return EventTimes(has_prior_event, event_time, censoring_time, has_event, is_order_assumed)

    def _read_indicator_and_time(self, name: str, death_times: list[pl.Series]) -> EventTimes:
        """Resolve an outcome that is defined by an event indicator and the time of the event or of censoring."""
        outcome = self.config.outcomes[name]
        assert outcome.event_column and outcome.time_column
        has_event, time = self._join_column(outcome.event_column), self._join_column(outcome.time_column)
        # A patient who died at an unknown time has no outcome to train on, and must not get a prediction.
        is_undated_death = time.is_null() & (name in self.config.fatal_outcomes and not self.is_training)
        is_past, event_time = self._is_possibly_past(time) | is_undated_death, time
        if order := self._order_same_day(name, time.set(~has_event.fill_null(False), None), death_times):
            is_past, event_time = is_past & order.event_time.is_null(), order.event_time.fill_null(time)
        follow_up_end = pl.lit(self._follow_up_end)
        censoring_time = (
            pl.when(time.is_not_null())
            .then(pl.min_horizontal(time, follow_up_end))
            .when(~has_event & bool(self.config.follow_up))
            .then(follow_up_end)
        )
        has_prior_event, event_time, censoring_times = pl.select(
            has_prior_event=(has_event & is_past).fill_null(False),
            event_time=pl.when(has_event & ~is_past).then(event_time),
            censoring_time=pl.when(has_event.is_not_null()).then(censoring_time),
        )
        return EventTimes(has_prior_event, event_time, censoring_times, has_event, order.is_assumed if order else None)

    def _order_same_day(self, name: str, time: pl.Series, death_times: list[pl.Series]) -> _SameDayOrder | None:
        """Order the events at `time` whose interval contains the prediction time. Return None if there are none."""
        outcome, read_schema = self.config.outcomes[name], self.records.read_schema
        if read_schema.time_axis != "dates" or time.null_count() == len(time):
            return None
        day_start = get_earliest_time(pl.lit(time))
        day_end = pl.lit(time) if read_schema.has_timestamps else day_start + DAY - 1
        rows = self.rows.select("patient", "predict_at", "elapsed", day_start=day_start, day_end=day_end)
        is_same_day = ((rows["day_start"] <= rows["predict_at"]) & (rows["predict_at"] < rows["day_end"])).fill_null(
            False
        )
        if not is_same_day.any():
            return None
        indices, rows = is_same_day.arg_true(), rows.filter(is_same_day)
        is_after = self._find_evidence(name, rows)
        for death_time in death_times:
            is_after |= (
                pl.select(get_earliest_time(pl.lit(death_time[indices]))).to_series() <= rows["day_end"]
            ).fill_null(False)
        # A prediction at the start of a day has a date-only index, and only later dates count as after it.
        is_open = ~is_after & (rows["predict_at"] > rows["day_start"]) & read_schema.has_timestamps
        is_open &= ~mark_discharged(self.study, self.config, self.visits, rows)
        is_after |= is_open & (outcome.same_day == "after")
        return _SameDayOrder(
            event_time=time.clear(len(time)).scatter(indices, rows["day_end"].set(~is_after, None)),
            is_assumed=is_same_day.scatter(indices, is_open & (outcome.same_day is None)),
        )

    def _find_evidence(self, name: str, rows: pl.DataFrame) -> pl.Series:
        """Return whether the records show that the event of `name` is after the prediction time on the same day."""
        outcome, fatal_outcomes = self.config.outcomes[name], self.config.fatal_outcomes
        if not (name in fatal_outcomes or outcome.is_label or is_visit_end(self.study, outcome)):
            return pl.repeat(False, rows.height, eager=True)  # only death and discharge end a patient's records
        other_events = [
            self.select_occurrences(other_name)
            for other_name, other in self.config.outcomes.items()
            if name in fatal_outcomes and other_name not in fatal_outcomes and other.time_column
            if all(self.records.has_column(role) for role in (other.event_column, other.time_column) if role)
            if self.config.horizons
        ]
        return mark_present(self.study, self.config, self.records, self.visits, rows, other_events)

    def _join_column(self, role: RoleColumn) -> pl.Series:
        return join_row_column(self.rows, self.records, role)

    def _join_by_patient(self, patient_values: pl.DataFrame) -> pl.DataFrame:
        return self.rows.join(patient_values, on="patient", how="left", maintain_order="left")

    def _is_possibly_past(self, time: pl.Series) -> pl.Series:
        """Return whether `time` can be at or before the prediction time, given that it may be date-only."""
        return pl.select((get_earliest_time(pl.lit(time)) <= self.rows["predict_at"]).fill_null(False)).to_series()

    @cached_property
    def _follow_up_end(self) -> pl.Series:
        """The censoring time from `task.follow_up`, administratively censored at `as_of`."""
        follow_up, end = self.config.follow_up, pl.Series(np.full(self.rows.height, NEVER))
        if not self.is_training:
            return end
        if role := self.config.follow_up_column:
            # Exports often have no last contact for patients who died, and dropping those would bias all risks down.
            death_time = self._join_by_patient(find_death_times(self.study, self.records))["death"]
            end = self._join_column(role).fill_null(death_time)
        elif self.config.ends_at_last_record:
            end = self._join_by_patient(self.last_record_times)["last_record"]
        elif isinstance(follow_up, str):
            end = end.clip(upper_bound=self.records.parse_time(follow_up, "task.follow_up", whole_day=True))
        if self.study.as_of:
            end = end.clip(upper_bound=self.records.parse_time(self.study.as_of, "as_of", whole_day=True))
        return end
