"""The sections on performance by site, and by age, by sex and by the columns that the study names."""

import polars as pl

from chartcast.report.blocks import Block, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.charts import AxisSpec, draw_ranking_chart
from chartcast.report.context import ReportContext
from chartcast.report.formatting import drop_empty_notes, format_interval, format_number, get_row_output, to_slug
from chartcast.report.suppression import format_rounded_count, suppress_small_cells
from chartcast.report.tasks import TaskReport
from chartcast.workflow.metric_tables import MetricRow
from chartcast.workflow.subgroups import build_subgroup_metrics

_SUMMARY_NAME = "Random-effects summary"
_MAX_PLOTTED_SITES = 40


def build_subgroup_section(context: ReportContext, task_report: TaskReport) -> ReportSection:
    """Return one table of subgroup metrics for each summary output of `context`, titled by `task_report`."""
    blocks: list[Block] = []
    subgroup_metrics = build_subgroup_metrics(context.tables, context.main_run)
    for number, (output, metrics) in enumerate(subgroup_metrics.items(), start=1):
        rows = [
            {"Group": f"{row['grouping']}: {row['subgroup']}"} | _format_metrics(row)
            for row in suppress_small_cells(metrics).iter_rows(named=True)
        ]
        if rows:
            title = task_report.describe_subgroup_output(output)
            caption = f"{title.capitalize()}, by subgroup. The observed risk follows the rounded counts."
            table = drop_empty_notes(pl.DataFrame(rows))
            blocks.append(ReportTable(f"{number}-{to_slug(title)}-subgroups", caption, table))
    if not blocks:
        text = "No subgroups can be reported. To add some, list their columns in 'subgroups' under [validation]."
        blocks.append(ReportParagraph(text))
    return ReportSection(SectionId.SUBGROUPS, blocks)


def build_site_section(context: ReportContext, task_report: TaskReport) -> ReportSection | None:
    """Return a table and a forest plot of the sites for each summary output, or None if `context` has no sites."""
    if context.sites.is_empty():
        return None
    blocks: list[Block] = []
    main_rows = context.metrics.filter(model=context.main_run.name).to_dicts()
    summaries = {get_row_output(row): row for row in main_rows if context.tables.is_headline_row(row)}
    for number, sites in enumerate(context.sites.partition_by("outcome", "horizon"), start=1):
        rows = sites.to_dicts()
        output = get_row_output(rows[0])
        title, summary = task_report.describe_subgroup_output(output), summaries[output]
        if len(rows) > 1:
            rows.append(summary | {"site": _SUMMARY_NAME})
        name, caption = f"{number}-{to_slug(title)}-sites", f"{title.capitalize()}, by site."
        if summary.get("auroc_prediction_low") is not None:
            low, high = summary["auroc_prediction_low"], summary["auroc_prediction_high"]
            caption += f" The 95% prediction interval for the AUROC at a new site is {low:.3f} to {high:.3f}."
        table = pl.DataFrame([{"Site": row["site"]} | _format_metrics(row) for row in rows])
        blocks.append(ReportTable(name, caption, drop_empty_notes(table)))
        points = [
            {"name": row["site"], "x": row["auroc"], "low": row["auroc_low"], "high": row["auroc_high"]}
            for row in rows
            if row["auroc_low"] is not None
        ]
        if 1 < len(points) <= _MAX_PLOTTED_SITES:
            caption = f"AUROC for {title} by site, with 95% confidence intervals."
            blocks.append(draw_ranking_chart(name, caption, pl.DataFrame(points), AxisSpec("AUROC")))
    return ReportSection(SectionId.SITES, blocks)


def _format_metrics(row: MetricRow) -> dict[str, str]:
    cells = {"Patients": format_rounded_count(row["patients"]), "Events": format_rounded_count(row["events"])}
    if "macro_auroc" in row:
        cells |= {
            "Micro AUROC": format_interval(row, "auroc"),
            "Macro AUROC": format_interval(row, "macro_auroc"),
            "F1": format_interval(row, "f1"),
        }
    else:
        cells |= {
            "Observed risk": format_number(row["observed_risk"], ".1%"),
            "AUROC": format_interval(row, "auroc"),
            "Brier score": format_number(row["brier"], ".4f"),
            "Observed / expected": format_interval(row, "observed_to_expected", ".2f"),
            "Calibration slope": format_interval(row, "calibration_slope", ".2f"),
        }
    return cells | {"Note": row["note"] or ""}
