"""Format simulated values as the ids, dates and tables of an export."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

type SimulatedTables = tuple[dict[str, pl.DataFrame], pl.DataFrame]
"""The tables of the export by name, and the table of true risks."""


class PatientBatch(NamedTuple):
    """Consecutive patients that are simulated together.

    Attributes:
        offset: Index of the first patient in the cohort.
        size: Number of patients.
        is_large_cohort: Whether the cohort has several batches. It then serves to test chartcast at hospital scale.
    """

    offset: int
    size: int
    is_large_cohort: bool

    def format_ids(self, patient_index: np.ndarray) -> pl.Series:
        """Return ids such as "P000001" for `patient_index`, which counts from the start of the batch."""
        return "P" + pl.Series(self.offset + patient_index + 1).cast(pl.String).str.zfill(6)


def to_dates(days_since_2000: np.ndarray) -> pl.Series:
    """Return `days_since_2000`, rounded down, as dates."""
    return pl.Series(np.datetime64("2000-01-01") + np.floor(days_since_2000).astype("timedelta64[D]"))


def build_true_risk_table(
    ids: pl.Series, prediction_day: np.ndarray, risks: Mapping[tuple[str, str | None], np.ndarray]
) -> pl.DataFrame:
    """Build the table of true risks, with the same key columns as a table of predictions.

    Args:
        ids: Patient id of each prediction, shape (row_count,).
        prediction_day: Prediction times in days since 2000, shape (row_count,).
        risks: True risks of shape (row_count,), by outcome and horizon.

    Returns:
        Columns `patient`, `predict_at`, `outcome`, `horizon` and `true_risk`.
    """
    keys = pl.DataFrame({"patient": ids, "predict_at": to_dates(prediction_day).dt.to_string("%FT00:00:00")})
    return pl.concat(
        keys.with_columns(outcome=pl.lit(outcome), horizon=pl.lit(horizon, pl.String), true_risk=risk)
        for (outcome, horizon), risk in risks.items()
    )
