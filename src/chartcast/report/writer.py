"""Assembles the report, and saves its figures and tables beside it."""

from pathlib import Path

import polars as pl

from chartcast.core.privacy import MIN_PATIENTS, ROUNDING_BASE
from chartcast.core.storage.atomic_write import write_table
from chartcast.report.blocks import Block, ReportFigure, ReportSection, ReportTable, SectionId
from chartcast.report.context import ReportContext
from chartcast.report.sections.audit import build_audit_section
from chartcast.report.sections.cohort import build_characteristics_section, build_drift_section, build_flow_section
from chartcast.report.sections.comparison import build_benchmark_section, build_comparison_sections
from chartcast.report.sections.diagnostics import build_model_diagnostics_section
from chartcast.report.sections.methods import build_methods_section
from chartcast.report.sections.model_selection import build_resolution_section, build_selection_section
from chartcast.report.sections.subgroups import build_site_section, build_subgroup_section
from chartcast.report.sections.summary import build_summary_section, list_limitation_messages
from chartcast.report.sections.tripod import build_checklist_section
from chartcast.report.tasks import TaskReport, create_task_report
from chartcast.report.templates import render_template


def write_report(context: ReportContext, directory: Path) -> None:
    """Write the report of `context` to `directory`, as report.html and the files under tables/ and figures/."""
    task_report = create_task_report(context)
    summary, sections = build_summary_section(context, task_report), _build_body_sections(context, task_report)
    sections.append(build_checklist_section(context, {section.id for section in (summary, *sections)}))
    page = render_template(
        "report.html",
        title=context.study.title or "Model report",
        validation=context.tables.design_description,
        summary=summary,
        limitations_id=SectionId.LIMITATIONS,
        limitations=list_limitation_messages(context),
        sections=sections,
        min_patients=MIN_PATIENTS,
        rounding_base=ROUNDING_BASE,
    )
    for section in sections:
        for block in section.blocks:
            _save_block(block, directory)
    (directory / "report.html").write_text(page, encoding="utf-8")


def _build_body_sections(context: ReportContext, task_report: TaskReport) -> list[ReportSection]:
    sections = [
        build_flow_section(context, task_report),
        *build_comparison_sections(context, task_report),
        build_characteristics_section(context, task_report),
        build_audit_section(context.audit, context.diagnostics),
        build_drift_section(context),
    ]
    if context.evaluation.is_validated:
        sections += [
            *task_report.build_performance_sections(),
            build_benchmark_section(context),
            build_site_section(context, task_report),
            build_subgroup_section(context, task_report),
            build_resolution_section(context),
            build_model_diagnostics_section(context),
        ]
    sections += [build_selection_section(context), build_methods_section(context)]
    return [section for section in sections if section]


def _save_block(block: Block, directory: Path) -> None:
    match block:
        case ReportTable():
            write_table(block.rows, directory / "tables" / f"{block.name}.csv")
        case ReportFigure():
            rounded_points = block.points.with_columns(pl.selectors.float().round_sig_figs(3))
            write_table(rounded_points, directory / "figures" / f"{block.name}.csv")
            (directory / "figures" / f"{block.name}.svg").write_text(block.svg, encoding="utf-8")
