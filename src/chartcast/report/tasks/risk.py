"""The report's parts for the risk task."""

from typing import override

import polars as pl

from chartcast.report.blocks import ReportSection, ReportTable, SectionId
from chartcast.report.formatting import (
    describe_difference,
    format_interval,
    format_number,
    format_p_value,
    get_row_output,
    to_slug,
)
from chartcast.report.sections.performance import build_curve_blocks
from chartcast.report.suppression import format_rounded_count
from chartcast.report.tasks.base import TaskReport
from chartcast.tasks import Output
from chartcast.workflow.evaluation import RunKind
from chartcast.workflow.metric_tables import MetricRow

_ROW_COUNT_LABELS = {
    "patients_with": "Patients with the event",
    "rows": "Rows (prediction times)",
    "event_rows": "Rows with the event",
}
_METRIC_FORMATS = {
    "auroc": ("AUROC (0.5 is chance, 1 is perfect)", ".3f"),
    "auprc": ("AUPRC (average precision)", ".3f"),
    "brier": ("Brier score (0 is perfect)", ".4f"),
    "mean_risk": ("Mean predicted risk", ".1%"),
    "observed_risk": ("Observed risk", ".1%"),
    "observed_to_expected": ("Observed / expected (1 is ideal)", ".2f"),
    "calibration_slope": ("Calibration slope (1 is ideal)", ".2f"),
    "calibration_intercept": ("Calibration intercept (0 is ideal)", ".2f"),
}


class RiskReport(TaskReport):
    """One performance section for each outcome and horizon, with the simple baseline beside the model."""

    @property
    @override
    def stratifying_output(self) -> Output:
        return self.context.tables.outputs[0]

    @override
    def describe_performance(self, metrics: pl.DataFrame) -> list[str]:
        tables, run = self.context.tables, self.context.main_run
        model_rows = metrics.filter(model=run.name)
        if model_rows.is_empty():
            return ["Too few patients had the outcome for performance to be reported."]
        row = model_rows.row(0, named=True)
        output = get_row_output(row)
        unit = "prediction time" if self._has_repeated_rows else "patient"
        paragraphs = [
            f"In {self.context.test_patients}, the AUROC for {output} was {format_interval(row, 'auroc')}: the model "
            f"ranks a {unit} with the event above a {unit} without it in {row['auroc']:.0%} of such pairs."
        ]
        if row["observed_risk"] is not None:
            paragraphs[0] += (
                f" The mean predicted risk was about {row['mean_risk']:.1%}, and the observed risk about "
                f"{row['observed_risk']:.1%}."
            )
        baseline = tables.find_run(RunKind.SIMPLE_BASELINE)
        if baseline and (baseline_rows := _filter_output(metrics, output).filter(model=baseline.name)).height:
            difference = describe_difference(tables.compute_difference(run, baseline, output))
            paragraphs.append(
                "A simple baseline, logistic regression on static facts, earlier codes and each test's mean, had an "
                f"AUROC of {baseline_rows['auroc'][0]:.3f}. The model is {difference}."
            )
        return paragraphs

    @override
    def build_performance_sections(self) -> list[ReportSection]:
        context, sections = self.context, []
        # An external validation shows the calibration before and after recalibration.
        calibration_runs = context.reported_runs if context.is_saved_model else [context.main_run]
        caption = f"Performance in {context.test_patients}, with 95% confidence intervals."
        for number, output in enumerate(context.tables.outputs, start=1):
            prefix = f"{number}-{to_slug(str(output))}"
            table = ReportTable(f"{prefix}-measures", caption, self._format_metrics(output))
            blocks = [table, *build_curve_blocks(context, output, prefix, calibration_runs)]
            sections.append(ReportSection(SectionId.PERFORMANCE, blocks, str(output), number))
        return sections

    @override
    def format_comparison_row(self, row: MetricRow) -> dict[str, str]:
        return {
            "Model": row["model"],
            "AUROC": format_interval(row, "auroc"),
            "Difference": self._format_auroc_difference(row),
            "p": "" if row["model"] == row["reference"] else format_p_value(row["auroc_p"]),
            "AUPRC": format_number(row["auprc"]),
            "Brier score": format_number(row["brier"], ".4f"),
            "Calibration slope": format_number(row["calibration_slope"], ".2f"),
            "Seconds": format_number(row["seconds"], ".0f"),
        }

    @property
    def _has_repeated_rows(self) -> bool:
        return len(self.context.dataset.cohort) > self.context.dataset.person_count

    def _format_metrics(self, output: Output) -> pl.DataFrame:
        metrics = _filter_output(self.context.metrics, output)
        count_labels = {"patients": "Patients", "events": "Events"}
        if self._has_repeated_rows:
            count_labels |= _ROW_COUNT_LABELS
        columns = {"Metric": [*count_labels.values(), *(label for label, _ in _METRIC_FORMATS.values())]}
        for row in metrics.iter_rows(named=True):
            estimates = [format_interval(row, metric, spec) for metric, (_, spec) in _METRIC_FORMATS.items()]
            columns[row["model"]] = [*(format_rounded_count(row[name]) for name in count_labels), *estimates]
        if any(metrics["note"]):
            for cells, note in zip(columns.values(), ["Note", *metrics["note"]], strict=True):
                cells.append(note or "")
        return pl.DataFrame(columns)


def _filter_output(metrics: pl.DataFrame, output: Output) -> pl.DataFrame:
    return metrics.filter(pl.col("horizon").eq_missing(output.horizon), outcome=output.outcome)
