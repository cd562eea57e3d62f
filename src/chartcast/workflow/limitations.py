"""Diagnostics that follow from the validation design and the measured performance."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Diagnostic, Severity
from chartcast.core.reason_codes import Code
from chartcast.tasks import Output
from chartcast.workflow.metric_tables import MetricTables
from chartcast.workflow.metric_tables.rows import SHORT_FOLLOW_UP_NOTE

MAX_PLAUSIBLE_AUROC = 0.98
MAX_CALIBRATION_ERROR = 0.1
_CALIBRATION_METRICS = {"observed_to_expected": "observed/expected", "calibration_slope": "the calibration slope"}
_HETEROGENEITY_METRICS = {"auroc": ("the AUROC", 0.05), "observed_to_expected": ("observed/expected", 0.2)}
"""The name of each metric, and the smallest range over sites that is reported."""


def list_limitations(tables: MetricTables, metrics: pl.DataFrame, sites: pl.DataFrame) -> list[Diagnostic]:
    """List the warnings and limitations of an evaluation.

    Args:
        tables: The evaluation.
        metrics: The main model's metrics after small-cell suppression, because the messages quote them.
        sites: Its metrics at each site, after suppression too.

    Returns:
        Warnings about implausible discrimination and miscalibration, then the limitations of the design.
    """
    diagnostics = [*_diagnose_metrics(tables, metrics), *_diagnose_sites(sites)]
    if not tables.evaluation.scheme.is_external:
        message = "The model has no external validation. Validate it at another site or in a later period before use."
        diagnostics.append(Diagnostic(Code.NO_EXTERNAL_VALIDATION, message, Severity.LIMITATION))
    return diagnostics + tables.evaluation.dataset.task.list_limitations(tables.evaluation.dataset.cohort)


def _diagnose_metrics(tables: MetricTables, metrics: pl.DataFrame) -> Iterator[Diagnostic]:
    for description, row in tables.iterate_checked_rows(metrics):
        if row["auroc"] is None:
            continue
        if row["auroc"] > MAX_PLAUSIBLE_AUROC:
            message = f"The AUROC for {description} is above {MAX_PLAUSIBLE_AUROC}. Check the inputs for leakage."
            yield Diagnostic(Code.IMPLAUSIBLE_AUROC, message)
        for metric, name in _CALIBRATION_METRICS.items():
            value, low, high = row[metric], row[f"{metric}_low"], row[f"{metric}_high"]
            if low is not None and not low <= 1 <= high and abs(value - 1) > MAX_CALIBRATION_ERROR:
                estimate = f"{value:.2f} ({low:.2f} to {high:.2f})"
                message = f"The risks of {description} are miscalibrated: {name} is {estimate}."
                yield Diagnostic(Code.MISCALIBRATION, message)


def _diagnose_sites(sites: pl.DataFrame) -> Iterator[Diagnostic]:
    for rows in sites.partition_by("outcome", "horizon") if sites.height else []:
        output = Output(rows["outcome"][0], rows["horizon"][0])
        if omitted_count := rows.filter(note=SHORT_FOLLOW_UP_NOTE)["site_count"].sum():
            message = (
                f"Performance for {output} is unknown at {omitted_count} of {rows['site_count'].sum()} sites, where "
                f"{SHORT_FOLLOW_UP_NOTE}. The summary over sites omits them."
            )
            yield Diagnostic(Code.SHORT_FOLLOW_UP, message, Severity.LIMITATION, key="task.horizons")
        for metric, (name, min_range) in _HETEROGENEITY_METRICS.items():
            estimates = rows.select(pl.selectors.matches(f"^{metric}(_low|_high)?$")).drop_nulls().to_numpy()
            if len(estimates) < 2:
                continue
            values, low, high = estimates.T
            if low.max() > high.min() and np.ptp(values) > min_range:
                message = (
                    f"Performance for {output} differs between sites: {name} ranges from {values.min():.2f} to "
                    f"{values.max():.2f}. The summary over sites is an average, and may not hold at a new site."
                )
                yield Diagnostic(Code.SITE_HETEROGENEITY, message)
