"""The figures and the threshold table of a performance section, for any task."""

from collections.abc import Mapping, Sequence

import polars as pl

from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.time import UNITS
from chartcast.report.blocks import Block, ReportFigure, ReportParagraph, ReportTable
from chartcast.report.charts import MAX_SERIES, UNIT_LIMITS, AxisSpec, draw_bar_chart, draw_line_chart, stack_series
from chartcast.report.context import ReportContext
from chartcast.report.formatting import format_number
from chartcast.report.suppression import PublicCurveTables
from chartcast.tasks import Output
from chartcast.workflow.curve_tables import CurveTables
from chartcast.workflow.evaluation import OutOfFoldPredictions

_THRESHOLD_COLUMNS = {
    "Classified positive": "flagged",
    "Sensitivity": "sensitivity",
    "Specificity": "specificity",
    "Positive predictive value": "ppv",
    "Negative predictive value": "npv",
}

type _CurvesByModel = Mapping[str, CurveTables]


def build_curve_blocks(
    context: ReportContext, output: Output, prefix: str, calibration_runs: Sequence[OutOfFoldPredictions]
) -> list[Block]:
    """Draw the main model's curves. The ROC and precision-recall figures also show the other reported runs.

    Args:
        context: The results.
        output: One of `context.tables.summary_outputs`.
        prefix: The start of the names of the figures and tables.
        calibration_runs: Those of `context.reported_runs` that the calibration figure shows.

    Returns:
        The figures and the threshold table, or one paragraph if there are too few patients for curves.
    """
    curves = {run.name: PublicCurveTables.from_run(context.tables, run, output) for run in context.reported_runs}
    model = context.main_run.name
    main_curves = curves[model]
    if main_curves.operating_points.is_empty():
        text = f"Curves are omitted: no threshold has {MIN_PATIENTS} patients of each outcome class on each side."
        return [ReportParagraph(text)]
    roc_caption, roc_curves = "Receiver operating characteristic (ROC) curve.", curves
    blocks: list[Block] = []
    if context.tables.has_site_summary:
        if site_curves := _build_site_curves(context, output):
            roc_caption, roc_curves = (
                "Receiver operating characteristic (ROC) curves of the largest sites.",
                site_curves,
            )
        text = (
            "Curves that do not name a site, and the thresholds, pool the predictions of all sites. Where sites differ "
            "in their event rates, these can look better or worse than the performance within any site."
        )
        blocks.append(ReportParagraph(text))
    blocks += [
        draw_roc_curves(f"{prefix}-roc", roc_caption, roc_curves),
        _draw_precision_recall_curves(prefix, curves),
        _draw_calibration_curves(prefix, {run.name: curves[run.name] for run in calibration_runs}),
        _draw_risk_histogram(prefix, main_curves),
        _draw_decision_curve(prefix, model, main_curves),
    ]
    if main_curves.horizon:
        blocks.append(_draw_incidence_curves(prefix, main_curves, main_curves.horizon))
    return [*blocks, _build_threshold_block(prefix, main_curves, context.study.validation.thresholds)]


def draw_roc_curves(name: str, caption: str, curves: _CurvesByModel) -> ReportFigure:
    """Return the figure `name`, with `caption`, that has one ROC curve for each model in `curves`."""
    tables = {model: model_curves.build_roc_curve() for model, model_curves in curves.items()}
    points = stack_series(tables, x="false_positive_rate", y="sensitivity")
    x, y = AxisSpec("1 - specificity", UNIT_LIMITS), AxisSpec("Sensitivity", UNIT_LIMITS)
    return draw_line_chart(name, caption, points, x, y, has_diagonal=True)


def select_auroc_points(metrics: pl.DataFrame) -> pl.DataFrame:
    """Return the AUROCs in `metrics` that are not suppressed, as the points of a ranking chart."""
    return metrics.select(name="model", x="auroc", low="auroc_low", high="auroc_high").drop_nulls()


def _build_site_curves(context: ReportContext, output: Output) -> dict[str, CurveTables]:
    """Return the main model's curves at the largest sites that have enough events and follow-up."""
    sample = context.tables.get_summary_sample(context.main_run, output)
    groups = [group for group in context.tables.partition_sample(sample) if group.outcomes.has_sufficient_follow_up]
    largest = sorted(groups, key=lambda group: -len(group.indices))[:MAX_SERIES]
    curves: dict[str, CurveTables] = {
        group.name: PublicCurveTables(group.outcomes, sample.risks[group.indices]) for group in largest
    }
    return {name: curves[name] for name in sorted(curves) if curves[name].operating_points.height}


def _draw_precision_recall_curves(prefix: str, curves: _CurvesByModel) -> ReportFigure:
    tables = {model: model_curves.operating_points for model, model_curves in curves.items()}
    points = stack_series(tables, x="sensitivity", y="ppv")
    x, y = AxisSpec("Sensitivity", UNIT_LIMITS), AxisSpec("Positive predictive value", UNIT_LIMITS)
    return draw_line_chart(f"{prefix}-precision-recall", "Precision-recall curve.", points, x, y)


def _draw_calibration_curves(prefix: str, curves: _CurvesByModel) -> ReportFigure:
    tables = {model: model_curves.build_calibration_curve() for model, model_curves in curves.items()}
    points = stack_series(tables, low="low", high="high", x="predicted", y="observed")
    limits = (0, min(1.05 * float(points.select("x", "y").to_numpy().max()), 1))
    caption = "Calibration curve (restricted cubic spline) with a 95% confidence band. The diagonal is ideal."
    x, y = AxisSpec("Predicted risk", limits, is_percent=True), AxisSpec("Observed risk", limits, is_percent=True)
    return draw_line_chart(f"{prefix}-calibration", caption, points, x, y, has_diagonal=True)


def _draw_risk_histogram(prefix: str, curves: CurveTables) -> ReportFigure:
    histogram = curves.build_risk_histogram()
    bins = [f"{100 * low:.0f}\N{EN DASH}{high:.0%}" for low, high in histogram.select("low", "high").iter_rows()]
    columns = {"with the event": "events", "without the event": "non_events"}
    points = pl.concat(
        pl.DataFrame({"series": series, "x": bins, "y": histogram[column]}) for series, column in columns.items()
    )
    x, y = AxisSpec("Predicted risk"), AxisSpec("Proportion of the group", is_percent=True)
    return draw_bar_chart(f"{prefix}-risks", "Distribution of predicted risk, by observed outcome.", points, x, y)


def _draw_decision_curve(prefix: str, model: str, curves: CurveTables) -> ReportFigure:
    net_benefits = {model: pl.col("net_benefit"), "Treat all": pl.col("net_benefit_of_all"), "Treat none": pl.lit(0.0)}
    points = pl.concat(
        curves.operating_points.select(series=pl.lit(strategy), x="threshold", y=net_benefit)
        for strategy, net_benefit in net_benefits.items()
    )
    max_benefit = max(float(points["y"].to_numpy().max()), 1e-3)
    caption = "Decision curve. The model is useful at thresholds where its net benefit exceeds that of both others."
    x = AxisSpec("Threshold probability", is_percent=True)
    y = AxisSpec("Net benefit", (-0.15 * max_benefit, 1.1 * max_benefit))
    return draw_line_chart(f"{prefix}-decision-curve", caption, points, x, y)


def _draw_incidence_curves(prefix: str, curves: CurveTables, horizon: int) -> ReportFigure:
    unit = next((unit for unit in ("years", "days", "hours") if horizon >= 2 * UNITS[unit]), "minutes")
    tables = {
        f"predicted {low:.1%} to {high:.1%}": table
        for (low, high), table in reversed(curves.build_incidence_curves().items())
    }
    points = stack_series(tables, x=pl.col("time") / UNITS[unit], y="incidence")
    x, y = AxisSpec(f"{unit.capitalize()} after the prediction"), AxisSpec("Cumulative incidence", is_percent=True)
    return draw_line_chart(f"{prefix}-incidence", "Cumulative incidence by risk group (Aalen-Johansen).", points, x, y)


def _build_threshold_block(prefix: str, curves: CurveTables, thresholds: Sequence[float]) -> Block:
    metrics = curves.build_threshold_metrics(thresholds)
    if metrics.is_empty():
        return ReportParagraph("No threshold has enough patients on each side to be reported.")
    rows = [
        {"Threshold probability": f"{100 * row['threshold']:g}%"}
        | {heading: format_number(row[column], ".1%") for heading, column in _THRESHOLD_COLUMNS.items()}
        for row in metrics.iter_rows(named=True)
    ]
    caption = (
        "Classification of rows at each threshold, from rounded counts. A threshold with too few patients between it "
        "and the next is omitted."
    )
    return ReportTable(f"{prefix}-thresholds", caption, pl.DataFrame(rows))
