"""The data quality section. It shows no small count and no extreme value."""

import polars as pl

from chartcast.core.diagnostics import Diagnostic
from chartcast.report.blocks import Block, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.formatting import MISSING
from chartcast.report.suppression import PUBLIC, format_count
from chartcast.workflow.audit import Audit

_MAX_VARIABLES = 40


def build_audit_section(audit: Audit, diagnostics: list[Diagnostic]) -> ReportSection:
    """Return the section that lists all `diagnostics` in their order, and the most common measurements of `audit`."""
    blocks: list[Block] = []
    if not (audit.leaks or audit.collinear_pairs):
        text = "No input alone nearly determines the outcome (leakage), and no two inputs are nearly collinear."
        blocks.append(ReportParagraph(text))
    diagnostic_rows = [
        {"Severity": diagnostic.severity.value, "Code": diagnostic.code.value, "Message": diagnostic.render(PUBLIC)}
        for diagnostic in diagnostics
    ]
    if diagnostic_rows:
        caption = "All diagnostics, as in metrics.json. Their counts are rounded."
        blocks.append(ReportTable("diagnostics", caption, pl.DataFrame(diagnostic_rows)))
    if measurement_rows := _format_measurements(audit):
        caption = (
            "The most common measurements. The central range is about the 2nd to the 98th percentile. The check "
            "command lists every variable and its outliers."
        )
        blocks.append(ReportTable("audit", caption, pl.DataFrame(measurement_rows)))
    return ReportSection(SectionId.DATA_QUALITY, blocks)


def _format_measurements(audit: Audit) -> list[dict[str, str]]:
    ranges = audit.central_ranges
    variables = audit.variables.filter(pl.col("variable").is_in(list(ranges))).head(_MAX_VARIABLES)
    return [
        {
            "Variable": audit.dataset.records.read_schema.describe_variable(row["variable"]),
            "Unit": row["unit"] or MISSING,
            "Patients with any record": format_count(row["patients"]),
            "Central range": "{:,g} to {:,g}".format(*ranges[row["variable"]]),
            "Patients with an outlier": format_count(audit.outlier_patient_counts.get(row["variable"], 0)),
        }
        for row in variables.iter_rows(named=True)
    ]
