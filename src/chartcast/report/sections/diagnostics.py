"""Model diagnostics: permutation importance and learning curves."""

from itertools import islice

import polars as pl

from chartcast.report.blocks import ReportFigure, ReportSection, SectionId
from chartcast.report.charts import MAX_SERIES, AxisSpec, draw_line_chart, draw_ranking_chart, stack_series
from chartcast.report.context import ReportContext
from chartcast.workflow.curve_tables import build_learning_curves

_MAX_VARIABLES = 20


def build_model_diagnostics_section(context: ReportContext) -> ReportSection | None:
    """Return the variable importance and learning curves of the main model of `context`, or None if it has neither."""
    figures = [figure for figure in (_draw_importance(context), _draw_learning_curves(context)) if figure]
    return ReportSection(SectionId.MODEL_DIAGNOSTICS, figures) if figures else None


def _draw_importance(context: ReportContext) -> ReportFigure | None:
    if not (importance := context.main_run.importance):
        return None
    points = pl.DataFrame({"name": list(map(context.describe_variable, importance)), "x": list(importance.values())})
    caption = (
        "Permutation importance: the mean absolute change in a test patient's predicted risk when one variable is "
        "replaced by another patient's. It describes the model, not causal effects."
    )
    axis = AxisSpec("Mean absolute change in risk", is_percent=True)
    return draw_ranking_chart("importance", caption, points.sort("x", descending=True).head(_MAX_VARIABLES), axis)


def _draw_learning_curves(context: ReportContext) -> ReportFigure | None:
    predictor_curves = context.predictor.ensemble.members[0].model.curves if context.predictor else []
    if not (curves := build_learning_curves(context.main_run.curves or predictor_curves)):
        return None
    points = stack_series(dict(islice(curves.items(), MAX_SERIES)), x="iteration", y="loss")
    caption = (
        "Learning curves of the first ensemble member, on its validation set of training patients. Early stopping "
        "keeps the iteration with the lowest loss."
    )
    x, y = AxisSpec("Epoch or boosting round", is_integer=True), AxisSpec("Validation loss")
    return draw_line_chart("learning", caption, points, x, y)
