"""Sampling weights, from a column or from the population prevalence of a binary label."""

import numpy as np
import polars as pl

from chartcast.core.cohort import Status
from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.records import Records
from chartcast.core.study import RoleColumn
from chartcast.tasks.joins import join_row_column


def read_sampling_weights(rows: pl.DataFrame, records: Records, column: RoleColumn) -> np.ndarray:
    """Return the value of `column` in `records` for each of `rows`, scaled to a mean of 1.

    Raises:
        DataError: A weight is missing or not positive.
    """
    weight = join_row_column(rows, records, column).fill_null(0).to_numpy()
    if invalid_count := int((weight <= 0).sum()):
        source = records.get_source_name(column.table)
        raise DataError(
            t"{source}: the weight in column '{column.column}' is missing or not positive for "
            t"{Count('rows', invalid_count)} rows of the cohort. Give each a positive weight, or exclude them.",
            code=Code.INVALID_VALUE,
            location=Location(column.table, source, column=column.column),
            key="task.weight",
        )
    return weight / weight.mean() if len(weight) else weight


def compute_prevalence_weights(status: np.ndarray, prevalence: float) -> np.ndarray:
    """Return weights with a mean of 1 under which a label's frequency is `prevalence`. `status` is its `Status`."""
    weight, known_count = np.ones(len(status)), (status != Status.UNKNOWN).sum()
    for class_status, class_fraction in ((Status.EVENT, prevalence), (Status.CENSORED, 1 - prevalence)):
        is_in_class = status == class_status
        weight[is_in_class] = class_fraction * known_count / max(is_in_class.sum(), 1)
    return weight
