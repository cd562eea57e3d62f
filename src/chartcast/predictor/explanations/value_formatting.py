"""The `values` text of a reason: a variable's recorded values and their times."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.history import Variable, VariableKind
from chartcast.core.records import ReadSchema
from chartcast.core.time import DAY, format_duration
from chartcast.features import AGE_FEATURE, TIME_SINCE_INDEX_FEATURE, CohortStatistics, get_display_name
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.features.tabular import compute_context
from chartcast.predictor.explanations.feature_groups import TIMING_GROUP, FeatureGroups

_MAX_LISTED_CODES = 3
_STATIC_KINDS = (VariableKind.FACT, VariableKind.CATEGORY)
_TIMED_KINDS = (VariableKind.MEASUREMENT, VariableKind.AMOUNT, VariableKind.CODE, VariableKind.WORD)


class RecordEntry(NamedTuple):
    """One event in a patient's record.

    Attributes:
        time: Event time in microseconds.
        variable: The recorded variable.
        number: Its numeric value, if it has one.
    """

    time: int
    variable: Variable
    number: float


@dataclass(frozen=True)
class ValueFormatter:
    """Describes the values that are visible at each prediction time, by feature group.

    Attributes:
        cohort: The rows to describe.
        feature_groups: The grouping of variables.
        statistics: Gives the training medians that values are compared with.
        read_schema: Gives the units, the time axis and the time zone.
    """

    cohort: Cohort
    feature_groups: FeatureGroups
    statistics: CohortStatistics
    read_schema: ReadSchema

    def get_entries(self, row: int) -> dict[str, list[RecordEntry]]:
        """Return the events that are visible at the cohort row `row`, by feature group and oldest first."""
        shard = self.cohort.load_shard(np.array([row]))
        events, cutoffs = shard.history.events, get_cutoffs(shard)
        entries_by_group = defaultdict(list)
        for index in select_visible_events(events, cutoffs, 0, allocate_event_buffer(events, cutoffs)).tolist():
            variable_index = events.variable[index]
            if group := self._variable_groups[variable_index]:
                variable = self.cohort.history.variables[variable_index]
                entry = RecordEntry(int(events.time[index]), variable, float(events.number[index]))
                entries_by_group[group].append(entry)
        return {group: sorted(entries, key=lambda entry: entry.time) for group, entries in entries_by_group.items()}

    def describe_values(self, row: int, groups: set[str]) -> dict[str, str]:
        """Return a description of the values of each of the feature `groups` at the cohort row `row`."""
        entries, context = self.get_entries(row), self._describe_context(row, groups)
        return {
            group: context.get(group) or self._describe_group(group, entries.get(group, []), row) for group in groups
        }

    @cached_property
    def _cutoffs(self) -> Cutoffs:
        return get_cutoffs(self.cohort)

    @cached_property
    def _variable_groups(self) -> list[str | None]:
        return self.feature_groups.map_to_groups(self.cohort.history.variables)

    @cached_property
    def _static_codes(self) -> set[str]:
        variables = [*self.statistics.numbers, *self.statistics.vocabulary.codes]
        return {variable.code for variable in variables if variable.kind not in _TIMED_KINDS}

    @cached_property
    def _boolean_variables(self) -> set[Variable]:
        """The static variables that are only 0 or 1, which is how the readers encode a yes/no column."""
        return {
            variable
            for variable, quantiles in zip(self.statistics.numbers, self.statistics.quantiles, strict=True)
            if variable.kind == VariableKind.FACT and set(quantiles) == {0, 1}
        }

    @cached_property
    def _medians(self) -> dict[str, float]:
        return {
            variable.name: median
            for variable, median in zip(self.statistics.numbers, self.statistics.medians, strict=True)
            if np.isfinite(median) and variable not in self._boolean_variables
        }

    def _describe_context(self, row: int, groups: set[str]) -> dict[str, str]:
        """Describe the features that are derived from the prediction time and not from one variable's events."""
        age = compute_context(self.cohort.history, self._cutoffs.take(np.array([row])))[AGE_FEATURE][0]
        context = {
            AGE_FEATURE: f"{int(age)}{self._format_median(AGE_FEATURE)}" if np.isfinite(age) else "not known",
            get_display_name(TIME_SINCE_INDEX_FEATURE): format_duration(self.cohort.rows["elapsed"][row]),
        }
        if TIMING_GROUP in groups:
            context[TIMING_GROUP] = self._describe_timing(row)
        return context

    def _describe_timing(self, row: int) -> str:
        if visits := self.cohort.visits:
            position = self.cohort.rows["position"][row]
            earlier_count, gap = visits.number[position], format_duration(int(visits.gap[position]))
            has_gap = earlier_count and self.read_schema.time_axis != "order"
            gap_text = f", the last of which ended {gap} before" if has_gap else ""
            return _format_count(earlier_count, "earlier visit") + gap_text
        entries = (entry for group_entries in self.get_entries(row).values() for entry in group_entries)
        times = {entry.time for entry in entries if entry.variable.kind in _TIMED_KINDS}
        last_time_text = f", last {self._format_time(max(times), row)}" if times else ""
        return f"records at {_format_count(len(times), 'time')}{last_time_text}"

    def _describe_group(self, group: str, entries: list[RecordEntry], row: int) -> str:
        descriptions = [
            self._describe_kind(group, kind, kind_entries, row)
            for kind in (*_STATIC_KINDS, *_TIMED_KINDS)
            if (kind_entries := [entry for entry in entries if entry.variable.kind == kind])
        ]
        if descriptions:
            return "; ".join(descriptions)
        if group in self._static_codes:
            return "not recorded"
        return f"none in the last {format_duration(self.cohort.lookback)}" if self.cohort.lookback else "none"

    def _describe_kind(self, group: str, kind: VariableKind, entries: list[RecordEntry], row: int) -> str:
        match kind:
            case VariableKind.FACT:
                return self._format_value(entries[-1]) + self._format_median(group)
            case VariableKind.CATEGORY:
                return ", ".join(dict.fromkeys(_get_level(entry, group) or "present" for entry in entries))
            case VariableKind.MEASUREMENT:
                return self._describe_measurements(entries, row) + self._format_median(group)
            case VariableKind.AMOUNT:
                return self._describe_amounts(entries, row) + self._format_median(group)
        return self._describe_codes(group, entries, row)

    def _describe_measurements(self, entries: list[RecordEntry], row: int) -> str:
        first, last = entries[0], entries[-1]
        latest_text = self._format_value(last) + self._format_time_suffix(last.time, row)
        if first.time == last.time:
            return latest_text
        trend = {1: "up from", -1: "down from", 0: "as against"}[int(np.sign(last.number - first.number))]
        text = f"{latest_text}, {trend} {_format_number(first.number)}{self._format_time_suffix(first.time, row)}"
        numbers = [entry.number for entry in entries]
        range_text = f"; {len(numbers)} results from {_format_number(min(numbers))} to {_format_number(max(numbers))}"
        return text + (range_text if len(numbers) > 2 else "")

    def _describe_amounts(self, entries: list[RecordEntry], row: int) -> str:
        total = self._format_value(entries[-1]._replace(number=sum(entry.number for entry in entries)))
        last_time = self._format_time(entries[-1].time, row)
        return f"{total} in all, in {_format_count(len(entries), 'record')}, last {last_time}"

    def _describe_codes(self, group: str, entries: list[RecordEntry], row: int) -> str:
        latest_first = list(dict.fromkeys(filter(None, (_get_level(entry, group) for entry in reversed(entries)))))
        codes = ", ".join(latest_first[:_MAX_LISTED_CODES]) + (
            " and others" if latest_first[_MAX_LISTED_CODES:] else ""
        )
        frequency = f" {len(entries)} times, last" if len(entries) > 1 else ""
        return f"{codes} recorded{frequency} {self._format_time(entries[-1].time, row)}".lstrip()

    def _format_value(self, entry: RecordEntry) -> str:
        if entry.number in (0, 1) and entry.variable in self._boolean_variables:
            return "yes" if entry.number else "no"
        return f"{_format_number(entry.number)} {self.read_schema.units.get(entry.variable.code, '')}".rstrip()

    def _format_median(self, group: str) -> str:
        return f" (typical: {_format_number(self._medians[group])})" if group in self._medians else ""

    def _format_time_suffix(self, time: int, row: int) -> str:
        # Without parentheses, "4 13y before" would put two numbers next to each other.
        text = self._format_time(time, row)
        return f" ({text})" if text[0].isdigit() else f" {text}"

    def _format_time(self, time: int, row: int) -> str:
        if self.read_schema.time_axis == "dates":
            return f"on {format_datetime(time, self.read_schema)}"
        elapsed = int(self._cutoffs.time[row]) - time
        if not elapsed:
            return "at the prediction time"
        if self.read_schema.time_axis == "order":
            return f"{_format_count(-(-elapsed // DAY), 'visit')} before"
        return f"{format_duration(elapsed)} before"


def format_datetime(time: int, read_schema: ReadSchema) -> str:
    """Format a time as a local date, with the time of day if the data has timestamps.

    Args:
        time: Microseconds since the Unix epoch.
        read_schema: Gives the time zone and whether the data has timestamps.

    Returns:
        Text such as "2024-03-31" or "2024-03-31 08:00".
    """
    utc_time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time)
    local_time = utc_time.astimezone(ZoneInfo(read_schema.time_zone)) if read_schema.time_zone else utc_time
    return local_time.isoformat(" ", "minutes")[
        : len("2000-01-01 00:00" if read_schema.has_timestamps else "2000-01-01")
    ]


def _get_level(entry: RecordEntry, group: str) -> str:
    """Return the level of a categorical variable, or the full code within an ICD category, or an empty string."""
    code = entry.variable.code
    return entry.variable.text or (code.partition("/")[2].upper() if code != group else "")


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:.5g}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
