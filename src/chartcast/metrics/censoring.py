"""Outcomes at a horizon under right censoring, delayed entry and sampling weights.

References:
    Kaplan and Meier (1958), "Nonparametric estimation from incomplete observations".
    Aalen and Johansen (1978), "An empirical transition matrix for non-homogeneous Markov chains based on censored
    observations".
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from chartcast.core.cohort import Status
from chartcast.metrics.ipcw import IpcwEstimator, assign_risk_strata

MIN_AT_RISK = 20
"""The persons that must remain at risk for censored rows to be estimated from them."""
MIN_ENTERED = 10
"""The persons that must be under observation for the time before the others' entry to be estimated from them."""
_MIN_STRATUM_FOLLOWED = 10
"""Fewer persons give narrower strata and less bias, but bootstrap samples in which a stratum has none of them."""
_MAX_UNSUPPORTED_WEIGHT = 0.01
_MAX_UNOBSERVED_HORIZON_FRACTION = 0.05
_EARLY_ENTRY_HORIZON_FRACTION = 0.01


class OutcomeCounts(NamedTuple):
    """The size of a sample, without weights.

    Attributes:
        persons: Distinct persons.
        rows: Predictions.
        events: Distinct events. One event can be within the horizon of several rows.
        event_rows: Rows with the event.
        persons_with_event: Persons who have any row with the event.
        persons_without_event: Persons who have no row with the event, and at least one uncensored row.
    """

    persons: int
    rows: int
    events: int
    event_rows: int
    persons_with_event: int
    persons_without_event: int


@dataclass(frozen=True)
class ObservedOutcomes:
    """One outcome of each row, evaluated at a horizon.

    Attributes:
        status: `Status` at the end of follow-up, shape (row_count,).
        time: Time from the prediction time to the event or to censoring, shape (row_count,).
        person: Non-negative person index, shape (row_count,).
        horizon: Evaluation time in the unit of `time`, or None for a binary label without censoring.
        weight: Positive sampling weight, shape (row_count,), or None if all rows count equally.
        entry: Time from the prediction time to the start of observation, shape (row_count,), or None if all are 0.
        event_key: Integers that are equal for rows with the same event, shape (row_count, key_length), or None if
            each row has its own event.
        censoring_score: The risk score on which censoring and entry may depend, shape (row_count,). See `condition_on`.
        case_control_sizes: The numbers of persons with and without the event in the whole sample, if its design fixed
            them. The bootstrap then keeps them fixed.
    """

    status: np.ndarray
    time: np.ndarray
    person: np.ndarray
    horizon: int | None = None
    weight: np.ndarray | None = None
    entry: np.ndarray | None = None
    event_key: np.ndarray | None = None
    censoring_score: np.ndarray | None = None
    case_control_sizes: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, rows: np.ndarray) -> ObservedOutcomes:
        names = "status", "time", "person", "weight", "entry", "event_key", "censoring_score"
        arrays: dict[str, Any] = {name: array[rows] for name in names if (array := getattr(self, name)) is not None}
        return replace(self, **arrays)

    @cached_property
    def event(self) -> np.ndarray:
        """True where the event occurred by the horizon."""
        is_event = self.status == Status.EVENT
        return is_event if self.horizon is None else is_event & (self.time <= self.horizon) & self._is_at_risk

    @cached_property
    def is_censored(self) -> np.ndarray:
        """True where follow-up ended before the horizon or began after it. A competing event counts as no event."""
        if self.horizon is None:
            return np.zeros(len(self), bool)
        return ((self.status == Status.CENSORED) & (self.time < self.horizon)) | ~self._is_at_risk

    @cached_property
    def sampling_weight(self) -> np.ndarray:
        """`weight`, or ones if it is None."""
        return np.ones(len(self)) if self.weight is None else self.weight.astype(np.float64, copy=False)

    @cached_property
    def has_delayed_entry(self) -> bool:
        """Whether any row's observation began after its prediction time."""
        return self.horizon is not None and self.entry is not None and bool((self.entry > 0).any())

    @property
    def requires_ipcw(self) -> bool:
        """Whether any row is censored or has delayed entry."""
        return self.has_delayed_entry or bool(self.is_censored.any())

    @property
    def supports_delong(self) -> bool:
        """Whether each person has one row and all rows have the same weight, as DeLong's method requires."""
        return self.weight is None and not self.requires_ipcw and count_persons(self.person) == len(self)

    @cached_property
    def has_sufficient_follow_up(self) -> bool:
        """Whether the rows support an estimate at the horizon: both `is_followed_to_horizon` and `is_entry_covered`."""
        known = self[is_known] if not (is_known := self.status != Status.UNKNOWN).all() else self
        return known.is_followed_to_horizon and known.is_entry_covered

    @property
    def is_followed_to_horizon(self) -> bool:
        """Whether at most 1% of the population is censored once fewer than `MIN_AT_RISK` persons remain at risk.

        A risk set that is emptied by events, including competing events, leaves nothing to extrapolate.
        """
        if not self.is_censored.any() or (limit := self.find_follow_up_limit()) >= (self.horizon or 0):
            return True
        weight, is_remaining = self.sampling_weight, self._is_at_risk & (self.time >= limit)
        if not is_remaining.any():
            return False
        survival = 1 - replace(self, censoring_score=None).compute_ipcw()[~is_remaining].sum() / weight.sum()
        censored_fraction = np.average(self.is_censored[is_remaining], weights=weight[is_remaining])
        return bool(survival * censored_fraction <= _MAX_UNSUPPORTED_WEIGHT)

    @property
    def is_entry_covered(self) -> bool:
        """Whether delayed entry leaves fewer than `MIN_ENTERED` persons at risk for at most 5% of the horizon.

        The time after the risk set has last had that size is the subject of `is_followed_to_horizon`.
        """
        if self.horizon is None or not self.has_delayed_entry:
            return True
        spans = pl.DataFrame({"person": self.person, "entry": self._entry, "time": np.minimum(self.time, self.horizon)})
        spans = spans.filter(self._is_at_risk).group_by("person").agg(pl.min("entry"), pl.max("time"))
        times = np.append(spans["entry"], spans["time"])
        order = np.argsort(times, kind="stable")
        is_large = np.repeat([1, -1], spans.height)[order].cumsum()[:-1] >= MIN_ENTERED
        if not is_large.any():
            return False
        unobserved_time = times[order][1:][is_large][-1] - np.diff(times[order])[is_large].sum()
        return bool(unobserved_time <= _MAX_UNOBSERVED_HORIZON_FRACTION * self.horizon)

    def find_follow_up_limit(self) -> int:
        """Return the longest time for which `MIN_AT_RISK` persons were followed, or 0 if there are fewer persons."""
        person_times = np.zeros(max(self.person.max(initial=0) + 1, MIN_AT_RISK), self.time.dtype)
        np.maximum.at(person_times, self.person, self.time * self._is_at_risk)
        return int(np.partition(person_times, -MIN_AT_RISK)[-MIN_AT_RISK])

    def condition_on(self, score: np.ndarray) -> ObservedOutcomes:
        """Return these outcomes with IPCW that is estimated within strata of `score`, shape (row_count,).

        Censoring and entry may then depend on risk. Each stratum needs enough persons at risk at the start and at the
        horizon, so a small cohort has few strata. An earlier score is kept: to give several models the same weights,
        call this before computing their metrics.
        """
        return replace(self, censoring_score=score) if self.censoring_score is None and self.requires_ipcw else self

    def compute_ipcw(self, bootstrap_weights: np.ndarray | None = None) -> np.ndarray:
        """Compute the sampling weights divided by the Kaplan-Meier probability that the outcome is observed (IPCW).

        The weighted fraction of events equals the Aalen-Johansen estimate of the cumulative incidence, averaged over
        the strata of `censoring_score`.

        Args:
            bootstrap_weights: Multiplicity of each row in a bootstrap sample, shape (row_count,). The default is 1.

        Returns:
            Weights of shape (row_count,) that include `bootstrap_weights`, zero for censored rows.
        """
        weights = self._apply_sampling_weight(bootstrap_weights)
        return weights if self._estimator is None else self._estimator.compute_weights(weights)

    def get_population_weights(self, ipcw: np.ndarray, bootstrap_weights: np.ndarray | None = None) -> np.ndarray:
        """Return the weights for statistics of the predictions alone, given `compute_ipcw(bootstrap_weights)`.

        Censored rows count, except with delayed entry: that selects rows by survival, which only `ipcw` corrects.
        """
        return ipcw if self.has_delayed_entry else self._apply_sampling_weight(bootstrap_weights)

    def estimate_risk(self) -> float:
        """Return the Aalen-Johansen estimate of the cumulative incidence at the horizon, or NaN if there are no rows.

        Without competing events, it equals 1 minus the Kaplan-Meier estimate of survival.
        """
        return float(self.compute_ipcw()[self.event].sum() / self.sampling_weight.sum()) if len(self) else np.nan

    def count_persons(self, rows: np.ndarray) -> int:
        """Return the number of distinct persons in `rows`, a mask or an array of indices."""
        return count_persons(self.person[rows])

    def count_sample(self) -> OutcomeCounts:
        """Count the persons, rows and distinct events. Rows whose status is unknown are not counted."""
        is_known, event_row_count = self.status != Status.UNKNOWN, int(self.event.sum())
        event_person_count, event_count = self.count_persons(self.event), event_row_count
        if self.event_key is not None and event_row_count:
            event_count = pl.DataFrame(self.event_key[self.event], orient="row").n_unique()
        return OutcomeCounts(
            persons=self.count_persons(is_known),
            rows=int(is_known.sum()),
            events=event_count,
            event_rows=event_row_count,
            persons_with_event=event_person_count,
            persons_without_event=self.count_persons(is_known & ~self.is_censored) - event_person_count,
        )

    def _apply_sampling_weight(self, bootstrap_weights: np.ndarray | None) -> np.ndarray:
        if bootstrap_weights is None:
            return self.sampling_weight
        return bootstrap_weights if self.weight is None else bootstrap_weights * self.weight

    @cached_property
    def _entry(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.entry is None else self.entry

    @cached_property
    def _is_at_risk(self) -> np.ndarray:
        """False where a delayed entry is at or after the horizon or the end of follow-up."""
        if self.horizon is None or self.entry is None:
            return np.ones(len(self), bool)
        return (self.entry <= 0) | (self.entry < np.minimum(self.time, self.horizon))

    @cached_property
    def _estimator(self) -> IpcwEstimator | None:
        if self.horizon is None or not self.requires_ipcw:
            return None
        stratum = np.zeros(len(self), np.uint8)
        if self.censoring_score is not None:
            is_early = self._entry <= _EARLY_ENTRY_HORIZON_FRACTION * self.horizon
            is_followed = self._is_at_risk & (self.time >= self.horizon)
            minimums = [(is_early, MIN_AT_RISK), (is_followed, _MIN_STRATUM_FOLLOWED)]
            stratum = assign_risk_strata(self.censoring_score, self.person, minimums)
        return IpcwEstimator.from_follow_up(self._entry, self.time, self.is_censored, self._is_at_risk, stratum)


def count_persons(person: np.ndarray) -> int:
    """Return the number of distinct values in `person`. They are small non-negative integers, so no sort is needed."""
    return int(np.count_nonzero(np.bincount(person)))
