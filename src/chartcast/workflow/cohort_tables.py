"""Descriptive statistics of a cohort. Counts are exact: the report applies small-cell suppression."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort
from chartcast.core.features import FeatureOptions
from chartcast.core.history import Variable, VariableKind
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.features.cohort_statistics import AGE, compute_safe_quantiles, take_snapshot
from chartcast.features.vocabulary import Vocabulary
from chartcast.tasks import Output
from chartcast.workflow.dataset import Dataset

MAX_CODES = 40
"""The number of codes, category levels and free-text terms that are described, in total."""
_FEATURE_OPTIONS = FeatureOptions(max_codes=MAX_CODES, max_words=MAX_CODES, max_numbers=40)
_MAX_VISIT_COUNT = 12


class Quartiles(NamedTuple):
    """The `low` quartile, `median` and `high` quartile of `value_count` values. NaN if there are too few values."""

    low: float
    median: float
    high: float
    value_count: int


class ContinuousSummary(NamedTuple):
    """A continuous `variable`, and its `quartiles` in each stratum."""

    variable: Variable
    quartiles: list[Quartiles]


class BinarySummary(NamedTuple):
    """A code, a level of a categorical variable, or a 0/1 variable.

    Attributes:
        variable: The variable.
        counts: The number of persons who have it, in each stratum.
    """

    variable: Variable
    counts: list[int]


@dataclass(frozen=True)
class BaselineCharacteristics:
    """The most common inputs at each person's last prediction time. They describe the sample, without weights.

    Attributes:
        stratified_by: If set, the strata are all persons, those with this outcome in any row, and the others.
            Otherwise the only stratum is all persons.
        stratum_sizes: The number of persons in each stratum.
        summaries: Static numeric variables, other numeric variables, and then codes.
        missing_counts: Each numeric variable, with the number of persons who have no value.
    """

    stratified_by: Output | None
    stratum_sizes: list[int]
    summaries: list[ContinuousSummary | BinarySummary]
    missing_counts: list[tuple[Variable, int]]


def compute_baseline_characteristics(dataset: Dataset, stratify_by: Output | None) -> BaselineCharacteristics:
    """Summarize the inputs, using one row for each person so that every count is of persons.

    Args:
        dataset: The data and the cohort.
        stratify_by: An outcome to stratify by. Ignored if either class has fewer than `MIN_PATIENTS` persons.

    Returns:
        The summaries. Variables for which no person has a value are omitted.
    """
    last_rows = dataset.cohort.find_last_rows()
    cohort = dataset.cohort.take(last_rows)
    strata, stratified_by = [np.ones(len(cohort), bool)], None
    if stratify_by:
        outcomes = dataset.get_outcomes(stratify_by)
        is_event = np.isin(outcomes.person[last_rows], outcomes.person[outcomes.event])
        if min(is_event.sum(), (~is_event).sum()) >= MIN_PATIENTS:
            strata, stratified_by = [*strata, is_event, ~is_event], stratify_by

    def count_by_stratum(mask: np.ndarray) -> list[int]:
        return [int((mask & stratum).sum()) for stratum in strata]

    vocabulary = Vocabulary.fit(cohort, _FEATURE_OPTIONS)
    snapshot = take_snapshot(cohort, vocabulary)
    summaries: list[ContinuousSummary | BinarySummary] = []
    missing_counts = []
    columns = zip([*vocabulary.numbers, AGE], snapshot.numbers.T, strict=True)
    for variable, values in sorted(columns, key=lambda column: column[0].kind != VariableKind.FACT):
        if not (is_present := np.isfinite(values)).any():
            continue
        if np.isin(values[is_present], (0, 1)).all():
            summaries.append(BinarySummary(variable, count_by_stratum(values == 1)))
        else:
            summaries.append(ContinuousSummary(variable, [_compute_quartiles(values[stratum]) for stratum in strata]))
        missing_counts.append((variable, int((~is_present).sum())))

    has_codes = (snapshot.codes > 0).toarray().T
    # Static facts come first, as in the vocabulary. Codes and terms compete for the remaining rows by frequency.
    priorities = [
        (not variable.kind.is_static, -has_code.sum())
        for variable, has_code in zip(vocabulary.codes, has_codes, strict=True)
    ]
    for index in sorted(sorted(range(len(priorities)), key=priorities.__getitem__)[:MAX_CODES]):
        summaries.append(BinarySummary(vocabulary.codes[index], count_by_stratum(has_codes[index])))
    return BaselineCharacteristics(stratified_by, count_by_stratum(strata[0]), summaries, missing_counts)


def build_visit_histogram(cohort: Cohort) -> pl.DataFrame:
    """Count persons by their number of visits.

    Args:
        cohort: A cohort of the diagnoses task.

    Returns:
        `visits` and `patients`. The last row is open-ended, and starts at the first number that too few persons have.
    """
    assert cohort.visits
    visit_counts = cohort.visits.number[cohort["position"][cohort.find_last_rows()]] + 1
    last_bin = visit_counts.min()
    while last_bin < _MAX_VISIT_COUNT:
        if min((visit_counts == last_bin).sum(), (visit_counts > last_bin).sum()) < MIN_PATIENTS:
            break
        last_bin += 1
    bins = np.arange(visit_counts.min(), last_bin + 1)
    return pl.DataFrame({"visits": bins, "patients": np.bincount(np.minimum(visit_counts, last_bin))[bins]})


def _compute_quartiles(values: np.ndarray) -> Quartiles:
    _, low, median, high, _ = compute_safe_quantiles(values)
    return Quartiles(low, median, high, int(np.isfinite(values).sum()))
