"""Rank statistics that the leakage checks share."""

import numpy as np
import polars as pl


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values` from 1, with tied values sharing their mean rank. NaN stays NaN."""
    return pl.Series(values, nan_to_null=True).rank().to_numpy()


def compute_two_sided_auroc(ranks: np.ndarray, is_event: np.ndarray) -> float:
    """Compute the AUROC from the Mann-Whitney U statistic, in whichever direction gives the higher value.

    Args:
        ranks: Ranks of the scores from 1, shape (row_count,).
        is_event: True for the rows with the outcome, shape (row_count,). Both classes must occur.

    Returns:
        A value between 0.5 and 1.
    """
    event_count = int(is_event.sum())
    u_statistic = ranks[is_event].sum() - event_count * (event_count + 1) / 2
    auroc = float(u_statistic / (event_count * (len(is_event) - event_count)))
    return max(auroc, 1 - auroc)
