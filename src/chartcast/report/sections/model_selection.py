"""The sections on model selection and on the ablations of temporal resolution."""

import polars as pl

from chartcast.report.blocks import Block, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.charts import AxisSpec, draw_ranking_chart
from chartcast.report.context import ReportContext
from chartcast.report.sections.performance import select_auroc_points
from chartcast.report.suppression import suppress_small_cells
from chartcast.workflow.evaluation import RunKind

_ABLATION_FIGURES = {
    RunKind.BIN_WIDTH_ABLATION: ("bin-width", "AUROC of {model} by bin width, with all measurements kept."),
    RunKind.DOWNSAMPLING_ABLATION: (
        "thinning",
        "AUROC of {model} with each variable downsampled to one measurement per interval.",
    ),
}


def build_selection_section(context: ReportContext) -> ReportSection | None:
    """Return the candidates that the model of `context` evaluated during training, or None if there were none."""
    if not (context.predictor and context.predictor.ensemble.selection_steps):
        return None
    rows = [
        {
            "Step": step.step,
            "Candidate": step.description,
            "Selected": "yes" if step.is_selected else "no",
            "Gain": f"{step.gain:+.2%}",
        }
        for step in context.predictor.ensemble.selection_steps
    ]
    caption = (
        "The candidates that the saved model evaluated. Gain is the relative reduction in log loss on the members' "
        "validation sets of training patients; for a model in the stack, it is relative to the best stack without "
        "that model. Selection used those patients, so the gains are optimistic. It was repeated within each fold, so "
        "the performance reported above is not."
    )
    return ReportSection(SectionId.MODEL_SELECTION, [ReportTable("choices", caption, pl.DataFrame(rows))])


def build_resolution_section(context: ReportContext) -> ReportSection | None:
    """Return the AUROC by bin width and by downsampling interval, or None if `context` has no such runs."""
    runs = [run for run in context.evaluation.runs if run.kind in _ABLATION_FIGURES]
    if not runs:
        return None
    comparison = suppress_small_cells(context.tables.build_comparison(runs[0], runs))
    first_output_metrics = comparison.unique("model", keep="first", maintain_order=True)
    axis = AxisSpec(f"AUROC for {context.tables.summary_outputs[0]}")
    caveat = (
        "This is observational. Tests were ordered because of the patients' condition, and their results guided care. "
        "It shows what the model would lose with fewer results, not what patients would lose with fewer tests."
    )
    blocks: list[Block] = [ReportParagraph(caveat)]
    for kind, (name, caption) in _ABLATION_FIGURES.items():
        configs = {run.name: run.config for run in runs if run.kind is kind and run.config}
        points = select_auroc_points(first_output_metrics.filter(pl.col("model").is_in(list(configs))))
        if points.height:
            model = configs[points["name"][0]].spec.name
            blocks.append(draw_ranking_chart(name, caption.format(model=model), points, axis))
    return ReportSection(SectionId.RESOLUTION, blocks)
