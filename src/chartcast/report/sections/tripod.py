"""The TRIPOD+AI checklist (Collins et al., BMJ 2024). The topics are paraphrased."""

from collections.abc import Container

import polars as pl

from chartcast.report.blocks import ReportSection, ReportTable, SectionId
from chartcast.report.context import ReportContext
from chartcast.report.sections.methods import MethodsTopic

_PLACEHOLDER = "[for the authors to complete]"

# The item number, its topic, and the part of the report that answers it.
_ITEMS: list[tuple[str, str, SectionId | MethodsTopic | None]] = [
    ("1", "Title", None),
    ("2", "Abstract", None),
    ("3a", "Clinical context and rationale", None),
    ("3b", "Target population, intended use and users", None),
    ("3c", "Known health inequalities", None),
    ("4", "Objectives", SectionId.SUMMARY),
    ("5a", "Sources of data, and why they were chosen", None),
    ("5b", "Dates of accrual and follow-up", None),
    ("6a", "Setting and centres", None),
    ("6b", "Eligibility", MethodsTopic.PARTICIPANTS),
    ("6c", "Treatments received", None),
    ("7", "Data preparation and quality checks", SectionId.DATA_QUALITY),
    ("8a", "Definition and timing of the outcome", MethodsTopic.OUTCOME),
    ("8b", "Who assessed the outcome", None),
    ("8c", "Blinding of outcome assessment", None),
    ("9a", "Choice of predictors", MethodsTopic.PREDICTORS),
    ("9b", "Definition and timing of predictors", MethodsTopic.PREDICTORS),
    ("9c", "Who assessed the predictors", None),
    ("10", "Sample size", MethodsTopic.PARTICIPANTS),
    ("11", "Missing data", MethodsTopic.PREDICTORS),
    ("12a", "Data partitioning", MethodsTopic.VALIDATION),
    ("12b", "How predictors were handled", MethodsTopic.PREDICTORS),
    ("12c", "Type of model, building and internal validation", MethodsTopic.MODEL),
    ("12d", "Heterogeneity between clusters", None),
    ("12e", "Measures and plots of performance", MethodsTopic.VALIDATION),
    ("12f", "Model updating", None),
    ("12g", "How predictions were calculated", MethodsTopic.SOFTWARE),
    ("13", "Class imbalance", MethodsTopic.MODEL),
    ("14", "Fairness", SectionId.SUBGROUPS),
    ("15", "Model output", SectionId.SUMMARY),
    ("16", "Differences between training and evaluation data", SectionId.DATA_DRIFT),
    ("17", "Ethical approval and consent", None),
    ("18a", "Funding", None),
    ("18b", "Conflicts of interest", None),
    ("18c", "Protocol", None),
    ("18d", "Registration", None),
    ("18e", "Data sharing", None),
    ("18f", "Code sharing", None),
    ("19", "Patient and public involvement", None),
    ("20a", "Flow of participants", SectionId.PARTICIPANT_FLOW),
    ("20b", "Characteristics of participants", SectionId.CHARACTERISTICS),
    ("20c", "Comparison with the development data", SectionId.DATA_DRIFT),
    ("21", "Participants and events in each analysis", SectionId.PERFORMANCE),
    ("22", "Full specification of the model", MethodsTopic.MODEL),
    ("23a", "Performance with intervals, also in subgroups", SectionId.PERFORMANCE),
    ("23b", "Heterogeneity of performance between clusters", None),
    ("24", "Results of model updating", None),
    ("25", "Interpretation", None),
    ("26", "Limitations", None),
    ("27a", "Handling of poor-quality or missing inputs in use", None),
    ("27b", "What users must do and know", None),
    ("27c", "Next steps", None),
]


def build_checklist_section(context: ReportContext, section_ids: Container[SectionId]) -> ReportSection:
    """Return the checklist for `context`. An item refers to its section only if that is among `section_ids`."""
    study = context.study
    if context.is_saved_model and len(context.evaluation.runs) > 1:
        updating = f"Logistic recalibration (Platt scaling), cross-validated. See {SectionId.PERFORMANCE.heading}."
    else:
        updating = "The model was not updated."
    answers = {
        "1": study.title,
        "3b": study.intended_use,
        "12f": updating,
        "24": updating,
        "26": f"See {SectionId.LIMITATIONS.heading}, which is incomplete. {_PLACEHOLDER}",
    }
    if SectionId.SITES in section_ids:
        answers |= dict.fromkeys(("12d", "23b"), f"See {SectionId.SITES.heading}.")
    rows = [
        (item, topic, answers.get(item) or _format_reference(target, section_ids)) for item, topic, target in _ITEMS
    ]
    caption = "The items of TRIPOD+AI. Software can answer only some of them."
    table = ReportTable("tripod-ai", caption, pl.DataFrame(rows, ["Item", "Topic", "Answer"], orient="row"))
    return ReportSection(SectionId.CHECKLIST, [table])


def _format_reference(target: SectionId | MethodsTopic | None, section_ids: Container[SectionId]) -> str:
    if isinstance(target, MethodsTopic):
        return f"See {SectionId.METHODS.heading}: {target.value}."
    return f"See {target.heading}." if target and target in section_ids else _PLACEHOLDER
