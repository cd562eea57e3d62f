"""Estimates for each site, and their random-effects summary (internal-external cross-validation).

Each left-out site is scored by another model, whose intercept is that of the other sites. A site with many events thus
gets the lowest risks, so a metric of the pooled predictions describes no model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

from chartcast.core.privacy import MIN_PATIENTS
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.confidence_intervals import Difference, Estimate
from chartcast.metrics.meta_analysis import PooledEstimate, Scale, pool_estimates
from chartcast.workflow.evaluation import Evaluation

OTHER_SITES = "other sites"
_DESCRIPTIVE_METRICS = ("mean_risk", "observed_risk")
_ROW_AVERAGES = ("brier", "observed_to_expected", "calibration_intercept")
_MAX_OMITTED_FRACTION = 0.05
_SCALES: dict[str, Scale] = {
    "observed_to_expected": "log",
    "calibration_intercept": "identity",
    "calibration_slope": "identity",
}


class SiteGroup(NamedTuple):
    """One site, or the small sites of one fold.

    Attributes:
        name: The site's value in the `validation.site` column, or a name that starts with `OTHER_SITES`.
        site_count: The number of sites.
        indices: Indices into the sample that was partitioned.
        outcomes: The outcomes at `indices`.
    """

    name: str
    site_count: int
    indices: np.ndarray
    outcomes: ObservedOutcomes


@dataclass(frozen=True)
class SampleEstimates:
    """The metrics of one model on one sample.

    Attributes:
        summary: The headline. With several site groups, a metric that was meta-analyzed is a `PooledEstimate`.
        groups: The site groups. Empty without `validation.site`.
        by_site: The metrics in each of `groups`.
    """

    summary: dict[str, Estimate]
    groups: list[SiteGroup]
    by_site: list[dict[str, Estimate]]

    def subtract(self, other: SampleEstimates, metric: str) -> Difference:
        """Return the paired difference in `metric` from `other`, which is another model on the same sample."""
        if not isinstance(self.summary[metric], PooledEstimate):
            return Difference.from_estimates(self.summary[metric], other.summary[metric])
        pairs = zip(self.by_site, other.by_site, strict=True)
        return pool_differences([Difference.from_estimates(a[metric], b[metric]) for a, b in pairs], self.groups)


def partition_by_site(evaluation: Evaluation, rows: np.ndarray, outcomes: ObservedOutcomes) -> list[SiteGroup]:
    """Partition a sample by site.

    Sites with fewer than `MIN_PATIENTS` persons in an outcome class are merged within each fold, where one model
    scored them all.

    Args:
        evaluation: The sites and the folds.
        rows: The cohort row of each element of the sample.
        outcomes: The outcome of each element.

    Returns:
        The sites by name, followed by the merged groups. Empty without `validation.site`.
    """
    if evaluation.site is None or not len(rows):
        return []
    sample = pl.DataFrame(
        {
            "site": evaluation.site.gather(rows),
            "fold": evaluation.fold[rows],
            "person": outcomes.person,
            "event": outcomes.event,
            "non_event": ~outcomes.event & ~outcomes.is_censored,
        }
    ).with_row_index()
    class_sizes = (pl.col("person").filter(name).n_unique().over("site") for name in ("event", "non_event"))
    is_large = (pl.min_horizontal(class_sizes) >= MIN_PATIENTS) & pl.col("site").is_not_null()
    grouped = sample.group_by(large_site=pl.when(is_large).then("site"), merged_fold=pl.when(~is_large).then("fold"))
    table = grouped.agg("index", pl.col("site").unique())
    groups = []
    for _, fold, indices, sites in table.iter_rows():
        name = sites[0] if len(sites) == 1 and sites[0] is not None else f"{OTHER_SITES}, fold {fold + 1}"
        index = np.array(indices)
        groups.append(SiteGroup(name, len(sites), index, outcomes[index]))
    return sorted(groups, key=lambda group: (group.name.startswith(OTHER_SITES), group.name))


def summarize_sites(
    overall: dict[str, Estimate], groups: list[SiteGroup], compute_metrics: Callable[[SiteGroup], dict[str, Estimate]]
) -> SampleEstimates:
    """Compute the metrics in each site group, and summarize them by random-effects meta-analysis.

    Args:
        overall: The metrics of the whole sample. They are the summary if there are fewer than two groups. The mean
            predicted and observed risks always are, because they describe the sample.
        groups: The result of `partition_by_site`.
        compute_metrics: Returns the same metrics for one group.

    Returns:
        The summary and each group's metrics.
    """
    if len(groups) < 2:
        return SampleEstimates(overall, groups, [overall] * len(groups))
    by_site = [compute_metrics(group) for group in groups]
    summary = dict(overall)
    for metric in overall.keys() - _DESCRIPTIVE_METRICS:
        estimates = [site_estimates[metric] for site_estimates in by_site]
        # Omitting the sites without events would bias these metrics, which pooling does not distort.
        if metric in _ROW_AVERAGES and _compute_omitted_fraction(estimates, groups) > _MAX_OMITTED_FRACTION:
            continue
        summary[metric] = _pool_all(estimates, groups, _SCALES.get(metric, "logit"))
    return SampleEstimates(summary, groups, by_site)


def pool_differences(differences: Sequence[Difference], groups: list[SiteGroup]) -> Difference:
    """Return the random-effects summary of the paired `differences` in `groups`, with the p-value of its t-test."""
    pooled = _pool_all([Estimate(item.value, item.low, item.high) for item in differences], groups, "identity")
    if pooled.site_count < 2 or pooled.low == pooled.high:
        return next((item for item in differences if np.isfinite(item.value)), differences[0])
    degrees_of_freedom = pooled.site_count - 1
    standard_error = (pooled.high - pooled.value) / special.stdtrit(degrees_of_freedom, 0.975)
    p_value = 2 * special.stdtr(degrees_of_freedom, -abs(pooled.value) / standard_error)
    return Difference(pooled.value, pooled.low, pooled.high, float(p_value))


def _compute_omitted_fraction(estimates: list[Estimate], groups: list[SiteGroup]) -> float:
    """Return the fraction of rows that are in a group with sufficient follow-up, but too few events for an estimate."""
    is_omitted = [
        np.isnan(estimate.value) and group.outcomes.has_sufficient_follow_up
        for estimate, group in zip(estimates, groups, strict=True)
    ]
    return float(np.average(is_omitted, weights=[len(group.indices) for group in groups]))


def _pool_all(estimates: list[Estimate], groups: list[SiteGroup], scale: Scale) -> PooledEstimate:
    """Call `pool_estimates`, without losing a site whose interval is empty or reaches the end of `scale`."""
    pairs = [
        (estimate, group) for estimate, group in zip(estimates, groups, strict=True) if np.isfinite(estimate.value)
    ]
    pooled = pool_estimates([estimate for estimate, _ in pairs], scale)
    if pooled.site_count == len(pairs):
        return pooled
    value = pairs[0][0].value
    if all(estimate.low == estimate.high == value for estimate, _ in pairs):
        return PooledEstimate(value, value, value, site_count=len(pairs))
    widened = []
    for estimate, group in pairs:
        # The interval is at least as wide as the effect of one patient with the event.
        margin = np.fmax(
            (estimate.high - estimate.low) / 2, 1 / max(group.outcomes.count_persons(group.outcomes.event), 1)
        )
        widened.append(Estimate(estimate.value, estimate.value - margin, estimate.value + margin))
    pooled = pool_estimates(widened, "identity")
    bounds = {"logit": (0, 1), "log": (0, np.inf), "identity": (-np.inf, np.inf)}[scale]
    low, high = np.clip([pooled.low, pooled.high], *bounds).tolist()
    return PooledEstimate(pooled.value, low, high, site_count=pooled.site_count)
