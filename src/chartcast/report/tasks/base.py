"""The interface of the task-specific parts of the report."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import polars as pl

from chartcast.report.blocks import ReportFigure, ReportSection
from chartcast.report.context import ReportContext
from chartcast.report.formatting import format_interval
from chartcast.tasks import Output
from chartcast.workflow.metric_tables import MetricRow


@dataclass(frozen=True)
class TaskReport(ABC):
    """Formats the results of one kind of task. An `output` parameter is one of `context.tables.summary_outputs`.

    Attributes:
        context: The results.
    """

    context: ReportContext

    comparison_note: ClassVar[str] = ""
    """A sentence for the caption of each comparison table."""

    @property
    def stratifying_output(self) -> Output | None:
        """The outcome by which the baseline characteristics are stratified, if any."""
        return None

    def draw_cohort_figures(self) -> list[ReportFigure]:
        """Return the figures of the participant flow section."""
        return []

    @abstractmethod
    def describe_performance(self, metrics: pl.DataFrame) -> list[str]:
        """Return the summary's paragraphs on performance, from the rows of `metrics` that have an AUROC."""

    @abstractmethod
    def build_performance_sections(self) -> list[ReportSection]:
        """Return the sections on the main model's performance."""

    @abstractmethod
    def format_comparison_row(self, row: MetricRow) -> dict[str, str]:
        """Return the cells of the comparison table for one model's `row`, by column heading."""

    def describe_compared_output(self, output: Output) -> str:
        """Return what paired differences for `output` measure. The file name of the comparison table contains it."""
        return str(output)

    def describe_subgroup_output(self, output: Output) -> str:
        """Return what subgroup metrics for `output` measure. The file name of the subgroup table contains it."""
        return str(output)

    def describe_roc_curves(self, output: Output) -> str:
        """Return what the ROC curves for `output` show, for the captions of a comparison."""
        return f"ROC curves for {output}"

    def _format_auroc_difference(self, row: MetricRow) -> str:
        return "reference" if row["model"] == row["reference"] else format_interval(row, "auroc_difference", "+.3f")
