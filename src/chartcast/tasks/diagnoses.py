"""The diagnoses task: multi-label prediction of the diagnoses of each visit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import polars as pl

from chartcast.core.codes import build_code_matcher, format_code_prefix, format_column_variable, match_code_patterns
from chartcast.core.cohort import LABEL_PREFIX, Cohort, Outcomes, Status, Visits
from chartcast.core.diagnostics import Diagnostic, Parameter, Severity
from chartcast.core.errors import ParameterError
from chartcast.core.precision import get_latest_time
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.records import EVENT_SCHEMA, EventShard, Records
from chartcast.core.study import DiagnosesTaskConfig
from chartcast.core.targets import Targets
from chartcast.core.text import join_with_and
from chartcast.core.time import ALWAYS, NEVER, format_duration
from chartcast.tasks.attrition import Selection
from chartcast.tasks.base import Output, ScoringOptions, Task, build_label_targets
from chartcast.tasks.diagnosis_groups import get_label_patterns
from chartcast.tasks.joins import join_nearest
from chartcast.tasks.uncertain_times import check_undated_fraction, exclude_imprecise_rows


@dataclass(frozen=True)
class DiagnosesTask(Task):
    """Predicts which labels of `config` are recorded at each visit, conditional on that visit taking place."""

    config: DiagnosesTaskConfig

    requires_all_outputs = False  # one rare diagnosis does not invalidate the other labels
    time_override_note = "given a return at this time"

    @property
    @override
    def outcomes(self) -> list[str]:
        return list(get_label_patterns(self.config))

    @property
    @override
    def outputs(self) -> list[Output]:
        return [Output(label, None) for label in self.outcomes]

    @property
    @override
    def signature(self) -> tuple[object, ...]:
        return self.outputs, self.config.lookback, self.config.predict_at

    @property
    @override
    def built_in_labels(self) -> Mapping[str, Sequence[str]]:
        return get_label_patterns(self.config) if isinstance(self.config.labels, str) else {}

    @override
    def select_cohort(self, records: Records, scoring: ScoringOptions | None = None) -> tuple[Selection, Cohort]:
        at = records.read_schema.truncate_time(scoring.at) if scoring and scoring.at is not None else None
        if at is not None:
            records = self._add_hypothetical_visits(records, at)
        visits, positions = self._merge_visits(records)
        visits = visits.with_columns(predict_at=pl.col("start" if self.config.predict_at == "admission" else "end"))
        records, labels, has_diagnoses = self._extract_labels(records, visits, positions)

        selection = self._build_candidates(records, visits, at)
        if scoring and at is not None and scoring.max_gap is not None:
            exclusion = ExclusionReason.GAP_TOO_LONG.describe(max_gap=format_duration(scoring.max_gap))
            selection = selection.exclude(exclusion, pl.col("gap") > scoring.max_gap)
        if self.config.death and records.has_column(role := self.config.death.with_role("end")):
            deaths = records.tables[role.table].select("patient", death=pl.col(role.key))
            death_time = join_nearest(selection.frame, deaths, "death", "backward")
            selection = selection.exclude(ExclusionReason.DEAD.describe(), pl.lit(death_time) < pl.col("start"))
        # `as_of` does not apply to a hypothetical visit, whose purpose is a forecast beyond the export date.
        options = scoring if at is None else ScoringOptions(at)
        selection = self._apply_eligibility_rules(selection, records, visits, options)
        at_admission = self.config.predict_at == "admission"
        index_source = (self.config.visits, "time") if at_admission and at is None else None
        lookback = self.config.lookback
        selection = exclude_imprecise_rows(selection, records, index_source, lookback, hides_own_visit=at_admission)
        if scoring is None:
            selection = selection.exclude(ExclusionReason.NOT_DISCHARGED.describe(), pl.col("end").is_null())
            selection = self._exclude_undated_labels(selection, records, has_diagnoses)

        rows = selection.get_included()
        time_to_discharge = (rows["end"] - rows["predict_at"]).fill_null(0).to_numpy()
        status = labels[rows["position"].to_numpy()]
        outcomes = Outcomes(status, np.broadcast_to(time_to_discharge[:, None], status.shape))
        return selection, self._build_cohort(selection, records, outcomes, self._build_visit_arrays(visits, labels))

    @override
    def build_targets(self, cohort: Cohort) -> Targets:
        assert cohort.visits
        return replace(build_label_targets(cohort), visit_labels=cohort.visits.labels, visit_index=cohort["position"])

    @override
    def compute_risks(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    @override
    def create_blank_visits(self) -> Visits:
        zero, labels = np.zeros(1, np.int64), Outcomes.create_unknown(1, len(self.outcomes)).status
        return Visits(zero, zero, zero, zero, labels, at_discharge=self.config.predict_at == "discharge")

    @override
    def describe_prediction_time(self) -> str:
        return f"at each {self.config.predict_at}"

    @override
    def describe_target(self) -> str:
        return f"which of {len(self.outputs)} diagnoses a patient is given at a visit"

    @override
    def describe_outcomes(self) -> str:
        labels = "the built-in cardiovascular groups of ICD-9 and ICD-10 codes"
        if isinstance(self.config.labels, dict):
            labels = join_with_and(f"{name} ({', '.join(codes)})" for name, codes in self.config.labels.items())
        definition = (
            f"The labels were {labels}, as recorded at each visit. Overlapping visits were merged. Predictions were "
            f"made at {self.config.predict_at}, conditional on the visit, and without that visit's diagnoses."
        )
        return " ".join([definition, *self._list_design_sentences()])

    @override
    def list_limitations(self, cohort: Cohort) -> list[Diagnostic]:
        message = "A diagnosis that is coded only once, or at every visit, is predictable from coding practice alone."
        return [Diagnostic(Code.CODING_PATTERNS, message, Severity.LIMITATION), *self._list_design_limitations()]

    def _build_visit_arrays(self, visits: pl.DataFrame, labels: np.ndarray) -> Visits:
        columns = visits.select(pl.coalesce("predict_at", "start"), pl.coalesce("end", "start"), "gap", "number")
        prediction_time, end, gap, number = (column.to_numpy(writable=True) for column in columns)
        return Visits(prediction_time, end, gap, number, labels, at_discharge=self.config.predict_at == "discharge")

    def _add_hypothetical_visits(self, records: Records, at: int) -> Records:
        """Replace the visits after `at` with one open visit for each patient that starts at `at`."""
        if self.config.predict_at == "discharge":
            raise ParameterError(
                t'{Parameter("at")} requires a model that was trained with predict_at = "admission". This model uses '
                t"the results of the visit itself, so it cannot predict a future visit.",
                key="task.predict_at",
            )
        patients = pl.select(patient=pl.int_range(records.patients.height))
        past_visits = records.visits.filter(pl.col("start") <= at)
        is_last_visit = pl.col("start") == pl.col("start").max().over("patient")
        # Extending a visit that is still open to `at` merges it with the new one, which marks the patient as admitted.
        open_visits = past_visits.filter(pl.col("end").is_null() & is_last_visit).with_columns(end=pl.lit(at, pl.Int64))
        new_visits = patients.with_columns(start=at, end=None, visit=None).select(past_visits.columns)
        return replace(records, visits=pl.concat([past_visits, open_visits, new_visits.cast(past_visits.schema)]))

    def _build_candidates(self, records: Records, visits: pl.DataFrame, at: int | None) -> Selection:
        patients = pl.select(patient=pl.int_range(records.patients.height, dtype=pl.UInt32))
        rows = patients.join(visits, on="patient", how="left").with_columns(index_date="start", elapsed="gap")
        if at is None:
            return (
                Selection.from_candidates(rows)
                .exclude(ExclusionReason.NO_VISIT.describe(), pl.col("start").is_null())
                .exclude(ExclusionReason.NOT_DISCHARGED.describe(), pl.col("predict_at").is_null())
            )
        last_visits = rows.filter(pl.col("number") == pl.col("number").max().over("patient"))
        selection = Selection.from_candidates(last_visits.with_columns(predict_at=pl.lit(at, pl.Int64)))
        return selection.exclude(ExclusionReason.IN_HOSPITAL.describe(), pl.col("start") < at)

    def _exclude_undated_labels(self, selection: Selection, records: Records, has_diagnoses: np.ndarray) -> Selection:
        """Exclude the visits to which a label's code without a time or a known visit can belong."""
        table, label_patterns = self.config.diagnoses, get_label_patterns(self.config).values()
        undated = records.undated_outcomes.filter(table=table, earliest=ALWAYS)
        if undated.is_empty():
            return selection
        if all(label_patterns):  # otherwise one label takes all remaining codes
            patterns = [pattern for patterns in label_patterns for pattern in patterns]
            undated = undated.filter(match_code_patterns(undated["code"], table, patterns))
        # A code with an unknown visit id belongs to a visit that the export omits, or to one that has no diagnoses.
        rows = selection.get_included()
        rows = rows.select("candidate", "patient", has_diagnoses=has_diagnoses[rows["position"].to_numpy()])
        undated = undated.select("patient", "has_visit").unique()
        affected = rows.join(undated, on="patient").filter(~(pl.col("has_visit") & pl.col("has_diagnoses")))
        if affected.is_empty():
            return selection
        check_undated_fraction(
            records, table, "a visit's diagnosis", *(part["patient"].n_unique() for part in (affected, rows))
        )
        is_affected = pl.col("candidate").is_in(affected["candidate"].implode())
        return selection.exclude(ExclusionReason.UNKNOWN_EVENT_TIME.describe(outcome="a diagnosis"), is_affected)

    def _extract_labels(
        self, records: Records, visits: pl.DataFrame, positions: pl.DataFrame
    ) -> tuple[Records, np.ndarray, np.ndarray]:
        """Return the records without label leakage, each visit's label statuses, and whether it has any diagnosis."""
        labels, shards = np.zeros((visits.height, len(self.outcomes)), np.int8), []
        has_diagnoses, columns = np.zeros(visits.height, np.bool_), EVENT_SCHEMA.names()

        def add_labels(shard: EventShard, events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
            events, diagnoses = self._delay_visit_events(_assign_visits(shard, events, visits, positions), visits)
            visit_labels = self._map_codes_to_labels(diagnoses)
            labels[visit_labels["position"].to_numpy(), visit_labels["label"].to_numpy()] = Status.EVENT
            has_diagnoses[diagnoses["position"].to_numpy()] = True
            return events.select(columns), visit_labels

        for shard in records.shards:
            events, visit_labels = add_labels(shard, shard.events.load_frame())
            non_inputs = None if shard.non_inputs is None else add_labels(shard, shard.non_inputs.load_frame())[0]
            # The labels of codes that are inputs are also events, so that they are inputs for later visits.
            time = pl.lit(visits["end"].fill_null(visits["start"])).gather(pl.col("position"))
            label_events = visit_labels.with_columns(time=time, code="name", number=None, text=None, visit=None)
            events = pl.concat([events, label_events.select(columns).cast(EVENT_SCHEMA)])
            shards.append(shard.with_events(events, non_inputs))
        labels[visits["end"].is_null().to_numpy()] = Status.UNKNOWN
        return replace(records, shards=shards), labels, has_diagnoses

    def _delay_visit_events(self, events: pl.DataFrame, visits: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return `events`, which have a `position`, with delayed `known_at`, and those that are a visit's diagnoses."""
        codes = events["code"].unique()
        diagnosis_codes = codes.filter(codes.cast(pl.String).str.starts_with(format_code_prefix(self.config.diagnoses)))
        is_diagnosis = pl.col("code").is_in(diagnosis_codes.implode()) & pl.col("time").is_not_null()
        is_visit_diagnosis = pl.col("position").is_not_null() & is_diagnosis
        start, end = (pl.lit(visits[name]).gather(pl.col("position")) for name in ("start", "end"))

        # A visit's diagnoses become known just after it ends. For prediction at admission, its other events become
        # known no earlier than just after it starts.
        start_columns = self.study.tables[self.config.visits].known_at_start
        start_variables = [format_column_variable(self.config.visits, column) for column in start_columns]
        is_delayed = ~pl.col("code").is_in(start_variables) & (self.config.predict_at == "admission")
        min_known_at = pl.when(is_visit_diagnosis).then(end.fill_null(NEVER) + 1).when(is_delayed).then(start + 1)
        events = events.with_columns(known_at=pl.max_horizontal("known_at", min_known_at))
        return events, events.filter(is_visit_diagnosis)

    def _map_codes_to_labels(self, diagnoses: pl.DataFrame) -> pl.DataFrame:
        """Return one row for each visit and positive label, with the earliest `known_at` of its codes."""
        label_patterns, code = get_label_patterns(self.config), pl.col("code")
        matchers = {
            name: build_code_matcher(code, self.config.diagnoses, patterns)
            for name, patterns in label_patterns.items()
            if patterns
        }
        is_unmatched = ~pl.any_horizontal(pl.lit(False), *matchers.values())
        codes = diagnoses.select(code.unique())
        code_labels = pl.concat(
            codes.filter(matchers.get(name, is_unmatched)).with_columns(label=index, name=pl.lit(LABEL_PREFIX + name))
            for index, name in enumerate(label_patterns)
        )
        labelled_diagnoses = diagnoses.join(code_labels, on="code")
        return labelled_diagnoses.group_by("patient", "position", "label", "name").agg(pl.col("known_at").min())


def _assign_visits(
    shard: EventShard, events: pl.DataFrame, visits: pl.DataFrame, positions: pl.DataFrame
) -> pl.DataFrame:
    """Return the shard's `events` with the `position` of their visit, found by visit id or else by time."""
    positions = shard.slice_rows(positions).rename({"visit": "visit_id"})
    events = events.with_columns(visit_id=pl.col("visit").cast(pl.String))
    events = events.join(positions, on=["patient", "visit_id"], how="left")
    return events.with_columns(position=pl.coalesce("position", _find_visits_by_time(events, shard.slice_rows(visits))))


def _find_visits_by_time(events: pl.DataFrame, visits: pl.DataFrame) -> pl.Series:
    """Return the position of the visit that contains each event. A date-only event belongs to a visit on that day."""
    latest_times = events.select("patient", predict_at=get_latest_time().fill_null(ALWAYS))
    visit_index = join_nearest(latest_times, visits.with_row_index("visit_index"), "start", "backward", "visit_index")
    is_during_visit = events["time"] <= visits["end"].fill_null(NEVER).gather(visit_index)
    return pl.select(pl.when(is_during_visit).then(visits["position"].gather(visit_index))).to_series()
