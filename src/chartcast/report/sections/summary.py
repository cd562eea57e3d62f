"""The start of the report: the main findings and the limitations."""

from chartcast.core.diagnostics import Severity
from chartcast.core.text import join_with_and
from chartcast.report.blocks import ReportParagraph, ReportSection, SectionId
from chartcast.report.context import ReportContext
from chartcast.report.formatting import format_interval
from chartcast.report.suppression import PUBLIC, format_count
from chartcast.report.tasks import TaskReport

_DISCLAIMER = "This is research software, not a medical device. A risk is an association, not a treatment effect."


def build_summary_section(context: ReportContext, task_report: TaskReport) -> ReportSection:
    """Return what the model of `context` predicts, and its performance as `task_report` describes it."""
    paragraphs = [_describe_objective(context)]
    if context.evaluation.is_validated:
        paragraphs += task_report.describe_performance(context.metrics.drop_nulls("auroc"))
        if context.tables.has_site_summary:
            paragraphs.append(
                "These metrics are random-effects summaries of the performance within each site, except for the "
                f"predicted and observed risks, which describe all sites together. See {SectionId.SITES.heading}."
            )
    else:
        paragraphs.append("It has not been validated: no patients were held out, so its performance is unknown.")
    if context.comparison is not None:
        candidates = context.comparison.unique("model", keep="first").drop_nulls("auroc")
        if candidates.height:
            best = candidates.sort("auroc").row(-1, named=True)
            auroc = format_interval(best, "auroc")
            paragraphs.append(f"Of the models compared, {best['model']} had the highest AUROC: {auroc}.")
    return ReportSection(SectionId.SUMMARY, [ReportParagraph(text) for text in paragraphs])


def list_limitation_messages(context: ReportContext) -> list[str]:
    """Return the messages of the warnings and limitations in `context`, followed by the disclaimer."""
    diagnostics = [diagnostic for diagnostic in context.diagnostics if diagnostic.severity is not Severity.INFO]
    return [*(diagnostic.render(PUBLIC) for diagnostic in diagnostics), _DISCLAIMER]


def _describe_objective(context: ReportContext) -> str:
    task, rule_names = context.dataset.task, [rule.name for rule in context.study.task.include]
    criteria = f" ({join_with_and(rule_names)})" if rule_names else ""
    return (
        f"This model ({context.main_run.name}) predicts {task.describe_target()}, {task.describe_prediction_time()}. "
        f"Its cohort had {format_count(context.dataset.person_count)} patients{criteria}."
    )
