"""Comparisons: between models, with existing scores, and with a paper's claims."""

import polars as pl

from chartcast.core.text import join_with_and
from chartcast.report.blocks import Block, ReportFigure, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.charts import AxisSpec, draw_line_chart, draw_ranking_chart, stack_series
from chartcast.report.context import ReportContext
from chartcast.report.formatting import drop_empty_notes, format_interval, format_p_value, get_row_output, to_slug
from chartcast.report.sections.performance import draw_roc_curves, select_auroc_points
from chartcast.report.suppression import PublicCurveTables, format_rounded_count
from chartcast.report.tasks import TaskReport
from chartcast.workflow.metric_tables import MetricRow
from chartcast.workflow.paper_experiments import RocPanel, Suite, build_alignment_example

_MAX_PANEL_CURVES = 6


def build_comparison_sections(context: ReportContext, task_report: TaskReport) -> list[ReportSection]:
    """Return the comparison in `context`, if any, and its suite's claims, with the columns of `task_report`."""
    if context.comparison is None:
        return []
    introduction = (
        f"All models used the same folds. Differences are from {context.main_run.name}, paired on the same patients, "
        "and p-values are not adjusted for multiple comparisons. Times cover fitting and prediction in all folds, "
        "without feature extraction. The best model was selected on these patients, so its performance is optimistic "
        "until it is validated on others."
    )
    blocks: list[Block] = [ReportParagraph(introduction)]
    if context.suite:
        blocks.append(ReportParagraph(context.suite.note))
    output_tables = context.comparison.partition_by("outcome", "horizon")
    for number, metrics in enumerate(output_tables, start=1):
        title = task_report.describe_compared_output(get_row_output(metrics.row(0, named=True)))
        rows = pl.DataFrame([task_report.format_comparison_row(row) for row in metrics.iter_rows(named=True)])
        caption = f"{title.capitalize()}, with 95% confidence intervals. {task_report.comparison_note}".rstrip()
        blocks.append(ReportTable(f"comparison-{number}-{to_slug(title)}", caption, rows))
        if number == 1 and (points := select_auroc_points(metrics)).height:
            blocks.append(draw_ranking_chart("comparison", f"AUROC for {title}.", points, AxisSpec("AUROC")))
    sections = [ReportSection(SectionId.COMPARISON, [*blocks, *_draw_roc_panels(context, task_report)])]
    if context.suite:
        sections.append(_build_claims_section(context, task_report, context.suite))
    return sections


def build_benchmark_section(context: ReportContext) -> ReportSection | None:
    """Return the comparison with existing scores, or None if `context` has none."""
    if context.benchmarks.is_empty():
        return None
    rows = [
        {
            "Outcome": str(get_row_output(row)),
            "Score": row["benchmark"],
            "Model": row["model"],
            "Patients (rounded)": format_rounded_count(row["patients"]),
            "AUROC of the score": format_interval(row, "benchmark_auroc"),
            "AUROC of the model": format_interval(row, "auroc"),
            "Difference": format_interval(row, "auroc_difference", "+.3f"),
            "p": format_p_value(row["auroc_p"]),
            "Note": row["note"] or "",
        }
        for row in context.benchmarks.iter_rows(named=True)
    ]
    score_names = join_with_and(context.benchmarks["benchmark"].unique(maintain_order=True))
    caption = f"Paired comparison with {score_names}, in {context.test_patients}, where the score is known."
    return ReportSection(
        SectionId.BENCHMARKS, [ReportTable("benchmarks", caption, drop_empty_notes(pl.DataFrame(rows)))]
    )


def _draw_roc_panels(context: ReportContext, task_report: TaskReport) -> list[ReportFigure]:
    tables, figures = context.tables, []
    runs, output = {run.name: run for run in tables.runs}, tables.summary_outputs[0]
    default_panel = RocPanel("the-models", "Compared models", list(runs)[:_MAX_PANEL_CURVES])
    for panel in context.suite.panels if context.suite else [default_panel]:
        curves = {
            name: PublicCurveTables.from_run(tables, runs[name], output) for name in panel.run_names if name in runs
        }
        if curves:
            caption = f"{panel.title}: {task_report.describe_roc_curves(output)}."
            if tables.has_site_summary:
                caption += " They pool all sites, so their areas can differ from the summary over sites."
            figures.append(draw_roc_curves(f"roc-{panel.id}", caption, curves))
    return figures


def _build_claims_section(context: ReportContext, task_report: TaskReport, suite: Suite) -> ReportSection:
    rows = [
        [
            row["claim"],
            f"{row['first']} against {row['second']}",
            format_interval(row, "auroc_difference", "+.3f"),
            format_p_value(row["auroc_p"]),
            _format_verdict(row),
        ]
        for row in suite.evaluate_claims(context.tables)
    ]
    caption = (
        f"Paired differences in AUROC for {task_report.describe_compared_output(context.tables.summary_outputs[0])}. "
        "A claim held if the whole 95% confidence interval is above zero."
    )
    table = pl.DataFrame(rows, ["Claim", "Comparison", "Difference", "p", "Verdict"], orient="row")
    blocks: list[Block] = [ReportTable("claims", caption, table)]
    if suite.uses_alignment:
        blocks.append(_draw_alignment_example())
    return ReportSection(SectionId.CLAIMS, blocks)


def _format_verdict(row: MetricRow) -> str:
    if row["auroc_difference_low"] > 0:
        return "held"
    return "reversed" if row["auroc_difference_high"] < 0 else "not shown"


def _draw_alignment_example() -> ReportFigure:
    points = stack_series(build_alignment_example(), x="bin", y="value")
    caption = (
        "Dynamic time warping (DTW) of a synthetic series. Its nine measured bins are warped onto the template's "
        "twenty, so that the minima coincide."
    )
    return draw_line_chart("alignment", caption, points, AxisSpec("Bin", is_integer=True), AxisSpec("Scaled value"))
