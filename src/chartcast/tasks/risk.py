"""The risk task: outcomes within horizons of a prediction time, or binary labels."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import override

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort, Outcomes, Status
from chartcast.core.diagnostics import Diagnostic, Parameter
from chartcast.core.errors import ParameterError, StudyError
from chartcast.core.reason_codes import Code, Exclusion, ExclusionReason
from chartcast.core.records import Records
from chartcast.core.study import RiskTaskConfig
from chartcast.core.targets import Targets
from chartcast.core.text import join_with_and
from chartcast.core.time import parse_duration
from chartcast.tasks.attrition import Selection, format_not_at_risk_column
from chartcast.tasks.base import Output, ScoringOptions, Task, build_label_targets
from chartcast.tasks.delayed_entry import check_early_risk_set, get_max_entry_delay
from chartcast.tasks.fatality import check_fatal_defaults
from chartcast.tasks.follow_up_checks import check_last_record_censoring, diagnose_event_order, diagnose_late_events
from chartcast.tasks.hazards import build_hazard_targets, compute_cumulative_incidence, compute_interval_edges
from chartcast.tasks.missing_times import exclude_undated_events, handle_missing_times
from chartcast.tasks.occurrences import merge_index_rows
from chartcast.tasks.outcome_values import check_outcome_values
from chartcast.tasks.outcomes import OutcomeResolver
from chartcast.tasks.prediction_times import build_prediction_times
from chartcast.tasks.risk_descriptions import describe_prediction_time, iterate_limitations, iterate_method_sentences
from chartcast.tasks.sampling_weights import compute_prevalence_weights


@dataclass(frozen=True)
class RiskTask(Task):
    """Predicts cumulative incidence from discrete-time hazards or, if `config` has no horizons, binary labels."""

    config: RiskTaskConfig
    is_trained: bool = False
    """Whether a saved model defines the targets, so that the defaults of `fatal` are no longer in question."""

    @property
    @override
    def outcomes(self) -> list[str]:
        return self.config.predicted_outcomes

    @property
    @override
    def outputs(self) -> list[Output]:
        return [Output(name, horizon) for name in self.outcomes for horizon in self.config.horizons or [None]]

    @property
    @override
    def signature(self) -> tuple[object, ...]:
        has_competing_events = [bool(self.config.list_competing_events(name)) for name in self.outcomes]
        offsets = sorted(map(parse_duration, self.config.predict_at.after))
        return self.outputs, has_competing_events, self.config.intervals, self.config.lookback, offsets

    @cached_property
    @override
    def edges(self) -> np.ndarray:
        if not self.config.horizons:
            return super().edges
        return compute_interval_edges(list(map(parse_duration, self.config.horizons)), self.config.intervals)

    @override
    def select_cohort(self, records: Records, scoring: ScoringOptions | None = None) -> tuple[Selection, Cohort]:
        if self.config.horizons and records.read_schema.time_axis == "order":
            message = "'horizons' requires dates or offsets, but the visits have only an order."
            raise StudyError(message, code=Code.TIME_AXIS_MISMATCH, key="task.horizons")
        if scoring and self.config.predict_at.on and scoring.at is None:
            raise ParameterError(t"{Parameter('at')} is required, because the model was trained at a calendar date.")
        visits, _ = self._merge_visits(records)
        index_records = merge_index_rows(self.study, records, visits)
        selection = candidates = build_prediction_times(
            self.config, index_records, visits, scoring.at if scoring else None
        )
        resolver = OutcomeResolver(self.study, self.config, records, visits, selection.frame, is_training=not scoring)
        for name in self.config.fatal_outcomes if self.config.horizons else ():
            is_dead = resolver.event_times[name].has_prior_event
            selection = selection.exclude(ExclusionReason.DEAD.describe(), pl.lit(is_dead))
        selection = self._apply_eligibility_rules(selection, records, visits, scoring)
        selection = self._mark_not_at_risk(selection, resolver)
        if scoring:
            outcomes = Outcomes.create_unknown(selection.get_included().height, len(self.outcomes))
            return selection, self._build_cohort(selection, records, outcomes)
        selection, outcomes = self._resolve_outcomes(selection, resolver, candidates)
        cohort = self._build_cohort(selection, records, outcomes)
        check_early_risk_set(cohort, self.config)
        return selection, cohort

    @override
    def build_targets(self, cohort: Cohort) -> Targets:
        if not self.config.horizons:
            return build_label_targets(cohort)
        target_groups = []
        for name, status, time in zip(self.outcomes, cohort.outcomes.status.T, cohort.outcomes.time.T, strict=True):
            outcome_targets, competing_targets = build_hazard_targets(
                status, time, self.edges, cohort.entry, cohort.weight
            )
            target_groups.append(outcome_targets)
            if self.config.list_competing_events(name):
                target_groups.append(competing_targets)
        values, exposure = (np.hstack(arrays) for arrays in zip(*target_groups, strict=True))
        weight = exposure * cohort.weight.astype(np.float32)[:, None]
        return Targets(values, weight, np.repeat(np.arange(len(target_groups)), len(self.edges) - 1))

    @override
    def compute_risks(self, probabilities: np.ndarray) -> np.ndarray:
        if not self.config.horizons:
            return probabilities
        horizon_indices = np.searchsorted(self.edges, list(map(parse_duration, self.config.horizons))) - 1
        curves = self.compute_incidence_curves(probabilities).values()
        return np.concatenate([curve[..., horizon_indices] for curve in curves], axis=-1)

    @override
    def compute_incidence_curves(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        group_count = probabilities.shape[-1] // (len(self.edges) - 1)
        group_hazards, curves = iter(np.split(probabilities, group_count, axis=-1)), {}
        for name in self.outcomes:
            hazard = next(group_hazards)
            competing_hazard = next(group_hazards) if self.config.list_competing_events(name) else None
            curves[name] = compute_cumulative_incidence(hazard, competing_hazard)
        return curves

    @override
    def describe_prediction_time(self) -> str:
        return describe_prediction_time(self.config.predict_at)

    @override
    def describe_target(self) -> str:
        return f"the risk of {join_with_and(map(str, self.outputs))}"

    @override
    def describe_outcomes(self) -> str:
        sentences = iterate_method_sentences(
            self.config, has_delayed_entry=self._get_max_entry_delay(is_training=True) > 0
        )
        return " ".join([*sentences, *self._list_design_sentences()])

    @override
    def list_limitations(self, cohort: Cohort) -> list[Diagnostic]:
        return [*iterate_limitations(self.config, cohort), *self._list_design_limitations()]

    @override
    def _get_max_entry_delay(self, *, is_training: bool) -> int:
        return get_max_entry_delay(self.study, self.config, is_training=is_training)

    @override
    def _compute_sampling_weights(self, rows: pl.DataFrame, records: Records, outcomes: Outcomes) -> np.ndarray | None:
        for name, status in zip(self.outcomes, outcomes.status.T, strict=True):
            if prevalence := self.config.outcomes[name].prevalence:
                return compute_prevalence_weights(status, prevalence)
        weight = super()._compute_sampling_weights(rows, records, outcomes)
        if "weight" not in rows or rows.is_empty():
            return weight
        combined_weight: np.ndarray = rows["weight"].to_numpy() * (1 if weight is None else weight)
        return np.asarray(combined_weight / combined_weight.mean())

    def _mark_not_at_risk(self, selection: Selection, resolver: OutcomeResolver) -> Selection:
        """Record for each outcome which rows are no longer at risk, and exclude the rows that are at risk of none."""
        for name in self.outcomes:
            notes = (
                pl.when(condition).then(pl.lit(exclusion.description))
                for exclusion, condition in self._list_prior_events(name, resolver)
            )
            selection = selection.with_columns(pl.coalesce(notes).alias(format_not_at_risk_column(name)))
        if len(self.outcomes) > 1:
            exclusion = ExclusionReason.NOT_AT_RISK.describe(outcome="any outcome")
            return selection.exclude(exclusion, pl.all_horizontal(self._list_not_at_risk_masks()))
        for exclusion, condition in self._list_prior_events(self.outcomes[0], resolver):
            selection = selection.exclude(exclusion, pl.lit(condition))
        return selection

    def _list_prior_events(self, name: str, resolver: OutcomeResolver) -> list[tuple[Exclusion, pl.Series]]:
        """Return the exclusion and the row mask of each event that ends the time at risk of the outcome `name`."""
        reason = ExclusionReason.NOT_AT_RISK if self.config.outcomes[name].is_label else ExclusionReason.PRIOR_EVENT
        reasons = {name: reason} | dict.fromkeys(self.config.list_competing_events(name), ExclusionReason.PRIOR_EVENT)
        return [
            (reason.describe(outcome=event), resolver.event_times[event].has_prior_event)
            for event, reason in reasons.items()
        ]

    def _list_not_at_risk_masks(self) -> list[pl.Expr]:
        return [pl.col(format_not_at_risk_column(name)).is_not_null() for name in self.outcomes]

    def _resolve_outcomes(
        self, selection: Selection, resolver: OutcomeResolver, candidates: Selection
    ) -> tuple[Selection, Outcomes]:
        """Check the outcomes, exclude the rows without any known outcome, and return the outcomes of the others."""

        @cache
        def get_eligible() -> np.ndarray:
            # `selection` has only each row's first exclusion, so it does not show whether the dead were eligible.
            eligible = self._exclude_ineligible_rows(candidates, resolver.records, resolver.visits, None)
            return eligible.frame["exclusion_index"].is_null().to_numpy()

        check_outcome_values(resolver, get_eligible)
        check_last_record_censoring(resolver)
        if not self.is_trained:
            check_fatal_defaults(resolver, get_eligible)
        selection = selection.with_diagnostics(*diagnose_event_order(resolver, get_eligible))
        selection = handle_missing_times(selection, resolver, get_eligible)

        status, time = resolver.outcomes
        is_unknown = _mark_unknown_rows(status)
        reason = ExclusionReason.NO_FOLLOW_UP if self.config.horizons else ExclusionReason.UNKNOWN_OUTCOME
        selection = exclude_undated_events(selection, resolver, is_unknown).exclude(reason.describe(), is_unknown)
        if "entry" in selection.frame:
            status = status.copy()
            status[time <= selection.frame["entry"].to_numpy()[:, None]] = Status.UNKNOWN
            selection = selection.exclude(ExclusionReason.BEFORE_OBSERVATION.describe(), _mark_unknown_rows(status))
        included_rows = selection.get_included()["candidate"].to_numpy()
        selection = selection.with_diagnostics(*diagnose_late_events(resolver, included_rows))
        return selection, Outcomes(status[included_rows], time[included_rows])


def _mark_unknown_rows(status: np.ndarray) -> pl.Expr:
    return pl.lit(pl.Series((status == Status.UNKNOWN).all(axis=1)))
