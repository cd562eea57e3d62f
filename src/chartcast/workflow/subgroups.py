"""Performance in subgroups: by age, by sex, and by the columns that the study names."""

import re
from itertools import pairwise

import numpy as np
import polars as pl

from chartcast.core.history import Variable, VariableKind
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.features.cohort_statistics import take_snapshot
from chartcast.features.vocabulary import Vocabulary
from chartcast.tasks import Output
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.evaluation import OutOfFoldPredictions
from chartcast.workflow.metric_tables import MetricTables
from chartcast.workflow.metric_tables.rows import (
    count_outcomes,
    explain_missing_estimate,
    flatten_estimates,
    to_metric_frame,
)

REMAINDER_NAME = "all others"
MAX_SUBGROUPS = 12
_REPLICATE_COUNT = 200
_MAX_NUMERIC_LEVELS = 10
_SEX_PATTERN = re.compile(r".*[./](sex|gender|male|female|is_male|is_female)")
_AGE_PATTERN = re.compile(r".*[./](age|age_years|anchor_age)")
_AGE_EDGES = (18, 50, 65, 80)


def build_subgroup_metrics(tables: MetricTables, run: OutOfFoldPredictions) -> dict[Output, pl.DataFrame]:
    """Compute binary metrics with bootstrap intervals in every subgroup.

    Args:
        tables: The evaluation.
        run: The predictions.

    Returns:
        A table for each of `tables.summary_outputs`, with `grouping` (such as "sex"), `subgroup` (such as "f"),
        the counts of `count_outcomes`, the metrics, and a `note` where there are none. Empty without subgroups.
    """
    groupings, metrics = assign_subgroups(tables.evaluation.dataset), {}
    for output in tables.summary_outputs:
        sample, rows = tables.get_summary_sample(run, output), []
        for grouping, values in groupings.items():
            for subgroup, mask in select_subgroups(values.gather(sample.rows), sample.outcomes.person).items():
                subset = sample.take(mask)
                estimates = tables.estimate_binary_metrics(subset, _REPLICATE_COUNT).summary
                row = {"grouping": grouping, "subgroup": subgroup} | count_outcomes(subset.outcomes)
                note = explain_missing_estimate(subset.outcomes, estimates["auroc"])
                rows.append(row | flatten_estimates(estimates) | note)
        metrics[output] = to_metric_frame(rows)
    return metrics


def assign_subgroups(dataset: Dataset) -> dict[str, pl.Series]:
    """Return the subgroup, or null, of each cohort row of `dataset`, for each grouping that has any value."""
    groupings = {"age": _assign_age_bands(dataset), "sex": _get_categories(dataset, _SEX_PATTERN)}
    for column in dataset.study.validation.subgroups:
        if dataset.records.has_column(column.with_role("text")):
            groupings[column.column] = dataset.get_column(column.with_role("text"))
    return {name: values.alias("group") for name, values in groupings.items() if values.is_not_null().any()}


def select_subgroups(values: pl.Series, person: np.ndarray) -> dict[str, np.ndarray]:
    """Partition rows into the most common subgroups of at least `MIN_PATIENTS` persons, and a remainder.

    Args:
        values: Each row's subgroup, or null.
        person: Each row's person index.

    Returns:
        A row mask for each subgroup, sorted by name, with the remainder last. Empty if there are fewer than two.
    """
    sizes = pl.DataFrame({"value": values, "person": person}).drop_nulls().group_by("value").n_unique()
    sizes = sizes.filter(pl.col("person") >= MIN_PATIENTS).sort("person", "value", descending=True)
    common_values = sizes["value"].head(MAX_SUBGROUPS).sort()
    masks = {value: (values == value).fill_null(False).to_numpy() for value in common_values}
    if masks and (remainder := ~np.any(list(masks.values()), axis=0)).any():
        masks[REMAINDER_NAME] = remainder
    return masks if len(masks) > 1 else {}


def _match_variables(dataset: Dataset, pattern: re.Pattern[str]) -> Vocabulary:
    variables = [variable for variable in dataset.cohort.history.variables if pattern.fullmatch(variable.code)]
    return Vocabulary(
        [variable for variable in variables if variable.kind < VariableKind.CODE],
        [variable for variable in variables if variable.kind >= VariableKind.CODE],
    )


def _get_categories(dataset: Dataset, pattern: re.Pattern[str]) -> pl.Series:
    """Return each row's value, as text, of the variables whose code matches `pattern`."""
    vocabulary = _match_variables(dataset, pattern)
    snapshot, categories = take_snapshot(dataset.cohort, vocabulary), np.full(len(dataset.cohort), None, object)
    for variable, has_code in zip(vocabulary.codes, snapshot.codes.toarray().T > 0, strict=True):
        categories[has_code] = _format_category(variable, variable.text)
    for variable, numbers in zip(vocabulary.numbers, snapshot.numbers.T, strict=False):
        for number in np.unique(numbers[np.isfinite(numbers)])[:_MAX_NUMERIC_LEVELS]:
            categories[numbers == number] = _format_category(variable, f"{number:g}")
    return pl.Series(categories.tolist(), dtype=pl.String)


def _format_category(variable: Variable, value: str) -> str:
    """Prefix the value of a binary column such as `male` with its name, without which it has no meaning."""
    column = re.split(r"[./]", variable.code)[-1]
    return f"{column} = {value}" if "male" in column else value


def _assign_age_bands(dataset: Dataset) -> pl.Series:
    ages = np.fmax.reduce(take_snapshot(dataset.cohort, _match_variables(dataset, _AGE_PATTERN)).numbers, axis=1)
    if np.isnan(ages).all():
        return _get_categories(dataset, _AGE_PATTERN)  # the export has age bands already
    names = [*(f"{low} to {high - 1}" for low, high in pairwise((0, *_AGE_EDGES))), f"{_AGE_EDGES[-1]} or over"]
    bands = pl.Series(names).gather(np.searchsorted(_AGE_EDGES, np.nan_to_num(ages), side="right"))
    return bands.scatter(np.flatnonzero(np.isnan(ages)), None)
