"""The sections that describe the cohort: participant flow, baseline characteristics and data drift."""

from math import isnan

import polars as pl

from chartcast.core.history import VariableKind
from chartcast.core.privacy import MIN_PATIENTS, ROUNDING_BASE
from chartcast.core.records import RowCounts
from chartcast.report.blocks import Block, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.charts import AxisSpec, draw_ranking_chart
from chartcast.report.context import ReportContext
from chartcast.report.formatting import format_number
from chartcast.report.suppression import (
    SUPPRESSED,
    format_attrition,
    format_count,
    format_share,
    round_share,
    suppress_drift,
)
from chartcast.report.tasks import TaskReport
from chartcast.workflow.cohort_tables import (
    BaselineCharacteristics,
    BinarySummary,
    Quartiles,
    compute_baseline_characteristics,
)

_MAX_DRIFT_VARIABLES = 40


def build_flow_section(context: ReportContext, task_report: TaskReport) -> ReportSection:
    """Return the attrition and row accounting of `context`, followed by the cohort figures of `task_report`."""
    attrition = context.dataset.attrition
    row_counts = [_format_row_counts(counts) for counts in context.dataset.records.row_counts]
    attrition_caption = "Cohort attrition. A row is one patient at one prediction time."
    row_counts_caption = "Rows read, used and rejected in each table. The check command gives exact counts."
    blocks: list[Block] = [
        ReportTable("cohort-flow", attrition_caption, format_attrition(attrition)),
        ReportTable("rows-read", row_counts_caption, pl.DataFrame(row_counts)),
        *task_report.draw_cohort_figures(),
    ]
    return ReportSection(SectionId.PARTICIPANT_FLOW, blocks)


def build_characteristics_section(context: ReportContext, task_report: TaskReport) -> ReportSection:
    """Return the baseline characteristics and missingness of `context`, stratified as `task_report` specifies."""
    characteristics = compute_baseline_characteristics(context.dataset, task_report.stratifying_output)
    headings = ["Variable", "All"]
    if characteristics.stratified_by:
        headings += [f"With {characteristics.stratified_by}", "Without, or censored"]
    rows = [["Patients", *map(format_count, characteristics.stratum_sizes)]]
    for summary in characteristics.summaries:
        label = context.describe_variable(summary.variable.name)
        if isinstance(summary, BinarySummary):
            rows.append([label, *map(format_share, summary.counts, characteristics.stratum_sizes, strict=True)])
        else:
            suffix = " (total)" if summary.variable.kind == VariableKind.AMOUNT else ""
            rows.append([label + suffix, *map(_format_quartiles, summary.quartiles)])
    caption = (
        "Patients at their last prediction time: median (interquartile range) of the latest value, or n (%), with n "
        f"rounded to {ROUNDING_BASE}."
    )
    if context.is_weighted:
        caption += " The table describes the sample, without sampling weights, and not the population."
    table = ReportTable("baseline", caption, pl.DataFrame(rows, headings, orient="row"))
    return ReportSection(SectionId.CHARACTERISTICS, [table, _build_missingness_block(context, characteristics)])


def build_drift_section(context: ReportContext) -> ReportSection | None:
    """Return the inputs that changed most since training, or None if `context` is not an external validation."""
    if context.drift is None:
        return None
    person_count, rows = context.dataset.person_count, []
    for exact_row in context.drift.head(_MAX_DRIFT_VARIABLES).iter_rows(named=True):
        row = suppress_drift(exact_row, person_count)
        coverage, is_suppressed = row["share_here"], row["share_here"] is None
        rows.append(
            {
                "Variable": context.describe_variable(row["variable"]),
                "Present, training": f"{row['share_in_training']:.0%}",
                "Present, validation": SUPPRESSED if is_suppressed else f"{coverage:.0%}",
                "Median, training": format_number(row["median_in_training"], "g"),
                "Median, validation": format_number(row["median_here"], "g"),
                "Standardized difference": SUPPRESSED if is_suppressed else format_number(row["shift"], ".2f"),
            }
        )
    caption = "The inputs that changed most. A standardized difference of 0.2 is small, and one of 0.8 is large."
    return ReportSection(SectionId.DATA_DRIFT, [ReportTable("shift", caption, pl.DataFrame(rows))])


def _format_row_counts(counts: RowCounts) -> dict[str, str]:
    rejected = [f"{reason.description}: {format_count(count)}" for reason, count in counts.rejected.items()]
    notes = [f"{note.description}: {format_count(count)}" for note, count in counts.parse_notes.items()]
    return {
        "Table": counts.table,
        "Read": format_count(counts.read),
        "Used": format_count(counts.used),
        "Rejected": "; ".join(rejected) or "none",
        "Notes": "; ".join(notes),
    }


def _format_quartiles(quartiles: Quartiles) -> str:
    if isnan(quartiles.median):
        return SUPPRESSED
    if quartiles.value_count < 4 * MIN_PATIENTS:  # the outer quartiles were moved inwards, to identify nobody
        return f"{quartiles.median:,g}"
    return f"{quartiles.median:,g} ({quartiles.low:,g} to {quartiles.high:,g})"


def _build_missingness_block(context: ReportContext, characteristics: BaselineCharacteristics) -> Block:
    rows = [
        {"name": context.describe_variable(variable.name), "x": share}
        for variable, count in characteristics.missing_counts
        if (share := round_share(count, characteristics.stratum_sizes[0]))
    ]
    if not rows:
        return ReportParagraph(f"No numeric variable is missing for {MIN_PATIENTS} or more patients.")
    points = pl.DataFrame(rows).sort("x", descending=True)
    axis = AxisSpec("Patients with no value", (0, 1), is_percent=True)
    return draw_ranking_chart("missingness", "Missingness at the prediction time.", points, axis)
