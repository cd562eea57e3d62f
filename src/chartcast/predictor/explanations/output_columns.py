"""The `baseline`, `reasons` and `others` columns of the score table."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from chartcast.core.errors import ModelError
from chartcast.core.progress import track_progress
from chartcast.core.reason_codes import Code
from chartcast.models.attribution import Attribution
from chartcast.predictor.explanations.value_formatting import ValueFormatter

CAVEAT = "Reasons describe the model. They are not causes: changing a value in a patient need not change their risk."
DEFAULT_REASON_COUNT = 5

_REASON = pl.Struct({"variable": pl.String, "values": pl.String, "direction": pl.String, "contribution": pl.Float64})
_SCHEMA = pl.Schema({"baseline": pl.Float64(), "reasons": pl.List(_REASON), "others": pl.Float64()})
_ROW_BATCH_SIZE = 64
_MIN_CONTRIBUTION = 1e-12
_ADDITIVITY_TOLERANCE = 1e-6


def build_reason_columns(
    attribute_rows: Callable[[np.ndarray], Attribution], risks: np.ndarray, formatter: ValueFormatter, reason_count: int
) -> pl.DataFrame:
    """Explain the risks of a cohort, in batches of rows.

    Args:
        attribute_rows: Returns the base risks and the contributions of the cohort rows with the given indices.
        risks: Predicted risks of the cohort, shape (row_count, output_count).
        formatter: Describes the recorded values of the same cohort.
        reason_count: Maximum number of variables to list for each risk.

    Returns:
        One row for each element of `risks`, in row-major order: the `baseline` risk, the `reasons` with the largest
        absolute contributions, and the sum of the `others`.

    Raises:
        ModelError: If the base risk and the contributions do not sum to a risk.
    """
    row_count = len(risks)
    starts = range(0, row_count, _ROW_BATCH_SIZE)
    frames = [_SCHEMA.to_frame()]
    for start in track_progress(starts, "Explaining", len(starts)):
        rows = np.arange(start, min(start + _ROW_BATCH_SIZE, row_count))
        attribution = attribute_rows(rows)
        _check_additivity(attribution, risks[rows])
        frames.append(pl.DataFrame(list(_format_explanations(rows, attribution, formatter, reason_count)), _SCHEMA))
    return pl.concat(frames)


def flatten_reasons(scores: pl.DataFrame) -> pl.DataFrame:
    """Return `scores` with the nested `reasons` replaced by `reason_N` and `contribution_N` columns, for CSV."""
    columns = []
    for index in range(scores.select(pl.col("reasons").list.len().max()).item() or 0):
        field = pl.col("reasons").list.get(index, null_on_oob=True).struct.field
        sentence = pl.format("{} {} the risk: {}", field("variable"), field("direction"), field("values"))
        columns += [sentence.alias(f"reason_{index + 1}"), field("contribution").alias(f"contribution_{index + 1}")]
    return scores.select(pl.exclude("reasons", "others"), *columns, "others")


def _check_additivity(attribution: Attribution, risks: np.ndarray) -> None:
    base_risks, contributions = attribution
    if not np.allclose(base_risks + contributions.sum(axis=0), risks, rtol=0, atol=_ADDITIVITY_TOLERANCE):
        message = "The contributions of this model's reasons do not sum to its risks. Predict without explanations."
        raise ModelError(message, code=Code.INVALID_PREDICTION)


def _format_explanations(
    rows: np.ndarray, attribution: Attribution, formatter: ValueFormatter, reason_count: int
) -> Iterator[dict[str, Any]]:
    """Yield the values of the three columns for each of `rows` and each output."""
    names, (base_risks, contributions) = formatter.feature_groups.names, attribution
    for row, row_bases, row_contributions in zip(
        rows.tolist(), base_risks, contributions.transpose(1, 2, 0), strict=True
    ):
        top_groups = [_select_top_groups(by_group, reason_count) for by_group in row_contributions]
        values = formatter.describe_values(row, {names[group] for groups in top_groups for group in groups})
        for base_risk, by_group, groups in zip(row_bases, row_contributions, top_groups, strict=True):
            reasons = [
                {
                    "variable": formatter.read_schema.describe_variable(names[group]),
                    "values": values[names[group]],
                    "direction": "raises" if by_group[group] > 0 else "lowers",
                    "contribution": by_group[group],
                }
                for group in groups
            ]
            yield {"baseline": base_risk, "reasons": reasons, "others": np.delete(by_group, groups).sum()}


def _select_top_groups(contributions: np.ndarray, max_count: int) -> np.ndarray:
    order = np.argsort(-np.abs(contributions), kind="stable")[:max_count]
    return order[np.abs(contributions[order]) > _MIN_CONTRIBUTION]
