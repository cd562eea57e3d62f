"""Formatting of numbers and names."""

import re
from math import isfinite
from typing import Protocol

import polars as pl

from chartcast.tasks import Output
from chartcast.workflow.metric_tables import ALL_LABELS, MetricRow

MISSING = "\N{EN DASH}"
_SIGNIFICANCE_LEVELS = (0.1, 0.05, 0.001)  # those of the T-LSTM paper
SIGNIFICANCE_LEGEND = "Asterisks mark a difference from the first row: * p < 0.1, ** p < 0.05, *** p < 0.001."
_MAX_SLUG_LENGTH = 80


class IntervalEstimate(Protocol):
    """A `value` with a 95% confidence interval from `low` to `high`."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Return `value` in `format_spec`, or a dash if it is None or not finite."""
    return format(value, format_spec) if value is not None and isfinite(value) else MISSING


def format_interval(row: MetricRow, metric: str, format_spec: str = ".3f") -> str:
    """Return `metric` of `row` in `format_spec`, followed by its confidence interval if it has one."""
    value, low, high = (format_number(row.get(metric + suffix), format_spec) for suffix in ("", "_low", "_high"))
    return value if MISSING in (value, low) else f"{value} ({low} to {high})"


def format_p_value(p_value: float | None) -> str:
    """Return `p_value` to three decimals, or as "<0.001"."""
    return "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value)


def format_significance(p_value: float | None) -> str:
    """Return the asterisks of `SIGNIFICANCE_LEGEND` for `p_value`."""
    return "" if p_value is None else "*" * sum(p_value < level for level in _SIGNIFICANCE_LEVELS)


def describe_difference(difference: IntervalEstimate) -> str:
    """Return a `difference` in AUROC as a phrase, such as "better (difference +0.020, 95% CI +0.010 to +0.030)"."""
    verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "not significantly different"
    return f"{verdict} (difference {difference.value:+.3f}, 95% CI {difference.low:+.3f} to {difference.high:+.3f})"


def format_auroc_lines(metrics: pl.DataFrame) -> list[str]:
    """Return a line with the AUROC of each row of `metrics` that has one, other than single labels and subsets."""
    lines = []
    for row in metrics.iter_rows(named=True):
        is_detail = row.get("diagnoses", "all") != "all" or ("visits" in row and row["outcome"] != ALL_LABELS.outcome)
        if is_detail or row["auroc"] is None:
            continue
        label = " ".join(filter(None, (row["outcome"], row["horizon"] and f"within {row['horizon']}")))
        label += f" at {row['visits']} visits" if "visits" in row else ""
        sites = f", random-effects summary of {row['sites']} sites" if (row.get("sites") or 0) > 1 else ""
        lines.append(f"{row['model']}, {label}: AUROC {format_interval(row, 'auroc')}{sites}")
    return lines


def drop_empty_notes(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` without its column "Note" if all notes are empty."""
    return table if any(table["Note"]) else table.drop("Note")


def get_row_output(row: MetricRow) -> Output:
    """Return the outcome and horizon of `row`."""
    return Output(row["outcome"], row["horizon"])


def to_slug(text: str) -> str:
    """Return `text` as lowercase ASCII words joined by hyphens, for a file name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:_MAX_SLUG_LENGTH]
