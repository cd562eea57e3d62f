"""The report's parts for the diagnoses task."""

from typing import cast, override

import polars as pl

from chartcast.core.privacy import round_count
from chartcast.report.blocks import Block, ReportFigure, ReportParagraph, ReportSection, ReportTable, SectionId
from chartcast.report.charts import AxisSpec, draw_bar_chart
from chartcast.report.formatting import (
    SIGNIFICANCE_LEGEND,
    describe_difference,
    format_interval,
    format_number,
    format_significance,
)
from chartcast.report.sections.performance import build_curve_blocks
from chartcast.report.suppression import SUPPRESSED
from chartcast.report.tasks.base import TaskReport
from chartcast.tasks import Output
from chartcast.workflow.cohort_tables import build_visit_histogram
from chartcast.workflow.evaluation import RunKind
from chartcast.workflow.metric_tables import ALL_LABELS, DiagnosesMetricTables, MetricRow
from chartcast.workflow.metric_tables.diagnoses import DIAGNOSIS_SUBSETS

_VISIT_TITLES = {"all": "All visits", "last": "Each patient's last visit"}
_AREA_COLUMNS = {
    "Micro AUROC": "auroc",
    "Macro AUROC": "macro_auroc",
    "Micro AUPRC": "auprc",
    "Macro AUPRC": "macro_auprc",
}
_TOP_K_COLUMNS = {"Precision": "precision", "Recall": "recall", "F1": "f1"}
_INTRODUCTION = (
    "The model is compared with two naive baselines: each label's prevalence, and the previous visit's labels carried "
    "forward. A new diagnosis is one that the patient had at no earlier visit; these are harder and more useful to "
    "predict. The micro average pools all labels, and so rewards knowing their prevalence; the macro average does not. "
    "Last visits are shown because published studies use them. A visit is not known to be the last at prediction "
    "time, so all visits better reflect performance in use."
)


class DiagnosesReport(TaskReport):
    """Performance over all labels and for each label, always beside the two naive baselines."""

    comparison_note = SIGNIFICANCE_LEGEND

    @override
    def draw_cohort_figures(self) -> list[ReportFigure]:
        histogram = build_visit_histogram(self.context.dataset.cohort)
        *exact_counts, last_count = histogram["visits"]
        labels = [*map(str, exact_counts), f"{last_count}+"]
        patient_counts = [round_count(count) or 0 for count in histogram["patients"]]
        points = pl.DataFrame({"series": "patients", "x": labels, "y": patient_counts})
        caption = "Distribution of the number of visits per patient, with rounded counts."
        return [draw_bar_chart("visits", caption, points, AxisSpec("Visits"), AxisSpec("Patients"))]

    @override
    def describe_performance(self, metrics: pl.DataFrame) -> list[str]:
        pooled_rows = metrics.filter(outcome=ALL_LABELS.outcome).to_dicts()
        rows_by_key = {(row["model"], row["visits"], row["diagnoses"]): row for row in pooled_rows}

        def format_auroc(model: str, visits: str = "all", diagnoses: str = "all") -> str:
            return format_interval(rows_by_key.get((model, visits, diagnoses), {}), "auroc")

        model = self.context.main_run.name
        if (model, "all", "all") not in rows_by_key:
            return ["Too few patients had these diagnoses for performance to be reported."]
        prevalence, carried_forward = map(self._get_run_name, (RunKind.PREVALENCE, RunKind.CARRIED_FORWARD))
        difference = describe_difference(self._tables.compute_baseline_difference(self.context.main_run))
        return [
            f"Over all visits of {self.context.test_patients}, the micro-averaged AUROC was {format_auroc(model)}. "
            "That is the probability that a recorded diagnosis ranks above one that was not recorded. For diagnoses "
            f"new to the patient it was {format_auroc(model, diagnoses='new')}, and at each patient's last visit "
            f"{format_auroc(model, 'last')}.",
            f"Predicting each diagnosis's prevalence gives {format_auroc(prevalence)}, and carrying the previous "
            f"visit's diagnoses forward gives {format_auroc(carried_forward)}. Compared with the better of these "
            f"baselines, the model is {difference}.",
        ]

    @override
    def build_performance_sections(self) -> list[ReportSection]:
        context, metrics = self.context, self.context.metrics
        subset_order = pl.col("diagnoses").cast(pl.Enum(DIAGNOSIS_SUBSETS))
        pooled_blocks: list[Block] = [ReportParagraph(_INTRODUCTION)]
        label_blocks = []
        for visits, title in _VISIT_TITLES.items():
            pooled = metrics.filter(outcome=ALL_LABELS.outcome, visits=visits).sort(subset_order, maintain_order=True)
            area_caption = f"{title}: AUROC and AUPRC, with 95% confidence intervals."
            top_k_caption = f"{title}: precision, recall and F1 of the top {self._tables.top_k} labels."
            pooled_blocks += [
                ReportTable(f"areas-{visits}-visits", area_caption, _format_pooled_metrics(pooled, _AREA_COLUMNS)),
                ReportTable(f"top-{visits}-visits", top_k_caption, _format_pooled_metrics(pooled, _TOP_K_COLUMNS)),
            ]
            label_rows = self._format_label_metrics(metrics.filter(visits=visits))
            label_blocks.append(ReportTable(f"labels-{visits}-visits", f"{title}: performance by label.", label_rows))
        pooled_blocks.append(ReportParagraph("The curves and thresholds pool all labels over all visits."))
        pooled_blocks += build_curve_blocks(context, ALL_LABELS, "pooled", [context.main_run])
        return [
            ReportSection(SectionId.PERFORMANCE, pooled_blocks, "all labels", 1),
            ReportSection(SectionId.PERFORMANCE, label_blocks, "each label", 2),
        ]

    @override
    def format_comparison_row(self, row: MetricRow) -> dict[str, str]:
        top_k_cells = {
            heading: format_number(row[metric]) + format_significance(row[f"{metric}_p"])
            for heading, metric in _TOP_K_COLUMNS.items()
        }
        return {
            "Model": row["model"],
            **top_k_cells,
            "Micro AUROC": format_interval(row, "auroc") + format_significance(row["auroc_p"]),
            "Macro AUROC": format_number(row["macro_auroc"]),
            "Difference": self._format_auroc_difference(row),
            "Seconds": format_number(row["seconds"], ".0f"),
        }

    @override
    def describe_compared_output(self, output: Output) -> str:
        return f"{output}, at each patient's last visit"

    @override
    def describe_subgroup_output(self, output: Output) -> str:
        return f"{output}, pooled"

    @override
    def describe_roc_curves(self, output: Output) -> str:
        return "micro-averaged ROC curves over all visits"

    @property
    def _tables(self) -> DiagnosesMetricTables:
        return cast(DiagnosesMetricTables, self.context.tables)

    def _get_run_name(self, kind: RunKind) -> str:
        return next(run.name for run in self._tables.runs if run.kind is kind)

    def _format_label_metrics(self, metrics: pl.DataFrame) -> pl.DataFrame:
        label_metrics = metrics.filter(pl.col("outcome") != ALL_LABELS.outcome)
        baseline_metrics = label_metrics.filter(model=self._get_run_name(RunKind.CARRIED_FORWARD))
        baseline_aurocs = dict(baseline_metrics.select("outcome", "auroc").iter_rows())
        rows = [
            {
                "Label": row["outcome"],
                "Prevalence": SUPPRESSED
                if row["observed_risk"] is None
                else format_number(row["observed_risk"], ".1%"),
                "AUROC": format_interval(row, "auroc"),
                "AUROC, carried forward": format_number(baseline_aurocs[row["outcome"]]),
                "AUPRC": format_interval(row, "auprc"),
                "Observed / expected": format_number(row["observed_to_expected"], ".2f"),
                "Calibration slope": format_number(row["calibration_slope"], ".2f"),
            }
            for row in label_metrics.filter(model=self.context.main_run.name).iter_rows(named=True)
        ]
        return pl.DataFrame(rows)


def _format_pooled_metrics(metrics: pl.DataFrame, columns: dict[str, str]) -> pl.DataFrame:
    rows = [
        {"Diagnoses": row["diagnoses"], "Model": row["model"]}
        | {heading: format_interval(row, metric) for heading, metric in columns.items()}
        for row in metrics.iter_rows(named=True)
    ]
    return pl.DataFrame(rows)
