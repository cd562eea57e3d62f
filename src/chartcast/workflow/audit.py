"""Data quality checks that run before any model is fitted. Counts and values here are exact."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import polars as pl

from chartcast.core.codes import format_column_variable
from chartcast.core.diagnostic_table import build_diagnostic_table
from chartcast.core.diagnostics import Count, Diagnostic, Location, Severity
from chartcast.core.errors import CohortError
from chartcast.core.features import FeatureOptions
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY
from chartcast.features.cohort_statistics import AGE, Snapshot, compute_safe_quantiles, take_snapshot
from chartcast.features.vocabulary import Vocabulary
from chartcast.tasks.death_times import find_death_times
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.leakage import (
    CollinearPair,
    Leak,
    find_collinear_pairs,
    find_leaks_by_name,
    find_leaks_by_outcome,
)
from chartcast.workflow.validation_splits import make_validation_scheme

_MAX_SAMPLE_ROWS = 20_000
_FEATURE_OPTIONS = FeatureOptions(max_numbers=500, max_codes=5000, earlier_diagnoses=False)
_MIN_OUTLIER_DISTANCE = 10  # in widths of the range from a variable's 5th to its 95th percentile


@dataclass(frozen=True)
class Audit:
    """The data quality checks of one dataset. Each is computed on first use.

    Attributes:
        dataset: The data and the cohort.
    """

    dataset: Dataset

    def __repr__(self) -> str:
        return f"Audit(tables={list(self.dataset.study.tables)}, rows={len(self.dataset.cohort)})"

    @cached_property
    def variables(self) -> pl.DataFrame:
        """One row for each variable in the whole export, the most common first.

        The columns are `variable`, `title` (its description), `unit`, the counts of `patients` and `records`, the
        counts of records with a number (`numbers`) and with text (`words`), `min`, `median`, `max`, and the count of
        outliers (`odd`).
        """
        schema = self.dataset.records.read_schema
        shard_counts = (
            events.group_by("code").agg(
                patients=pl.col("patient").n_unique(),
                records=pl.len(),
                numbers=pl.col("number").count(),
                words=pl.col("text").count(),
            )
            for events in self._iterate_events("text", "number")
        )
        table = pl.concat(shard_counts).group_by("code").sum()
        table = table.join(self._quantiles.select("code", "min", "median", "max"), on="code", how="left")
        table = table.select(pl.col("code").cast(pl.String).alias("variable"), pl.exclude("code"))
        table = table.with_columns(
            title=pl.Series([schema.descriptions.get(name) or None for name in table["variable"]], dtype=pl.String),
            unit=pl.Series([schema.units.get(name) or None for name in table["variable"]], dtype=pl.String),
        )
        outlier_counts = self.outliers.group_by("variable").len("odd")
        table = table.join(outlier_counts, on="variable", how="left").with_columns(pl.col("odd").fill_null(0))
        return table.sort("patients", "variable", descending=[True, False])

    @cached_property
    def outliers(self) -> pl.DataFrame:
        """Outliers that are likely errors: `variable`, `patient` and `number`, each variable's most extreme first.

        They are not removed from the data.
        """
        number, low, high = pl.col("number"), pl.col("low"), pl.col("high")
        ranges = self._quantiles.select("code", "low", "high").filter(high > low).lazy()
        distance = pl.max_horizontal(number - high, low - number) / (high - low)
        outliers = pl.concat(
            events.lazy().join(ranges, on="code").filter(distance > _MIN_OUTLIER_DISTANCE).collect(engine="streaming")
            for events in self._iterate_events("number")
        )
        outliers = outliers.with_columns(variable=pl.col("code").cast(pl.String)).sort("variable", -distance, "patient")
        patient_ids = self.dataset.records.patients["id"].gather(outliers["patient"])
        return outliers.select("variable", patient_ids.alias("patient"), "number")

    @cached_property
    def outlier_patient_counts(self) -> dict[str, int]:
        """The number of patients with an outlier, for each variable that has one."""
        return dict(self.outliers.group_by("variable").agg(pl.col("patient").n_unique()).iter_rows())

    @cached_property
    def central_ranges(self) -> dict[str, tuple[float, float]]:
        """The 2nd and 98th percentiles of each variable's latest values. Unlike extremes, these identify nobody."""
        vocabulary, snapshot, rows = self._input_sample
        is_last = self.dataset.cohort.rows[rows]["group"].is_last_distinct().to_numpy()
        ranges = {}
        for variable, values in zip(vocabulary.numbers, snapshot.numbers.T, strict=False):
            quantiles = compute_safe_quantiles(values[is_last])
            if np.isfinite(quantiles).all():
                ranges[variable.name] = quantiles[0], quantiles[-1]
        return ranges

    @cached_property
    def post_death_counts(self) -> tuple[int, int]:
        """The number of records dated over a day after the patient's death, and the number of such patients."""
        records = self.dataset.records
        deaths = find_death_times(self.dataset.study, records)
        if not deaths.height:
            return 0, 0
        death_times = pl.Series(dtype=pl.Int64).extend_constant(None, records.patients.height)
        death_times = death_times.scatter(deaths["patient"], deaths["death"])
        is_after_death = pl.col("time") > pl.lit(death_times).gather(pl.col("patient")) + DAY
        patients = pl.concat(events.filter(is_after_death)["patient"] for events in self._iterate_events("time"))
        return len(patients), patients.n_unique()

    @cached_property
    def leaks(self) -> list[Leak]:
        """The inputs whose name, or whose association with an outcome, suggests target leakage."""
        vocabulary, snapshot, rows = self._input_sample
        leaks = list(find_leaks_by_name([*vocabulary.numbers, *vocabulary.codes]))
        for output in self.dataset.task.outputs:
            outcomes = self.dataset.get_outcomes(output)[rows]
            leaks += find_leaks_by_outcome(
                [*vocabulary.numbers, AGE], vocabulary.codes, snapshot, outcomes, str(output)
            )
        return list({leak.variable: leak for leak in leaks}.values())

    @cached_property
    def unused_tables(self) -> list[str]:
        """The tables that declare inputs, but of which too little is known by the prediction times to provide any."""
        dataset, (vocabulary, _, _) = self.dataset, self._input_sample
        has_max_numbers = len(vocabulary.numbers) >= _FEATURE_OPTIONS.max_numbers
        if has_max_numbers or len(vocabulary.codes) >= _FEATURE_OPTIONS.max_codes:
            return []  # the vocabulary is truncated, and may have dropped the variables of a small table
        used_tables = {_get_table_name(variable.code) for variable in (*vocabulary.numbers, *vocabulary.codes)}
        used_tables |= {*dataset.records.read_schema.absent_tables, dataset.cohort.diagnoses_table or ""}
        input_tables = [name for name, table in dataset.study.tables.items() if table.columns or table.code_columns]
        return [name for name in input_tables if name not in used_tables]

    @cached_property
    def unused_columns(self) -> dict[str, list[str]]:
        """The entries of `columns` that provide no input, by table. The tables in `unused_tables` are left out."""
        vocabulary, _, rows = self._input_sample
        unused_columns = self._find_unused_columns(vocabulary)
        if unused_columns and len(rows) < len(self.dataset.cohort):  # a rare value can be absent from the sample
            vocabulary = Vocabulary.fit(self.dataset.cohort, _FEATURE_OPTIONS, keep_named_columns=True)
            return self._find_unused_columns(vocabulary)
        return unused_columns

    @cached_property
    def collinear_pairs(self) -> list[CollinearPair]:
        """The pairs of numeric inputs that are nearly collinear."""
        vocabulary, snapshot, _ = self._input_sample
        return find_collinear_pairs([*vocabulary.numbers, AGE], snapshot.numbers) if len(snapshot.numbers) else []

    @cached_property
    def diagnostics(self) -> pl.DataFrame:
        """One row for each finding about the rows, the cohort and the inputs. Counts are exact."""
        diagnostics = [*self.dataset.list_diagnostics(), *self.diagnose_inputs()]
        try:
            make_validation_scheme(self.dataset, None, 0)
        except CohortError as error:
            diagnostics.insert(0, error.diagnostic)
        return build_diagnostic_table(diagnostics)

    def diagnose_inputs(self) -> list[Diagnostic]:
        """Return the likely leaks, unused tables and columns, collinear inputs and records after death."""
        if not len(self.dataset.cohort):
            return []
        diagnostics = []
        for leak in self.leaks:
            message = f"Likely leak: {leak.variable}, since {leak.evidence}. Remove it, or state when it is known."
            table = _get_table_name(leak.variable)
            location, key = (Location(table), f"tables.{table}") if table in self.dataset.study.tables else (None, None)
            diagnostics.append(Diagnostic(Code.LIKELY_LEAK, message, location=location, key=key))
        for name in self.unused_tables:
            message = f"[tables.{name}] provides no inputs: too little of it is known by the prediction time."
            diagnostics.append(Diagnostic(Code.UNUSED_TABLE, message, location=Location(name), key="task.predict_at"))
        for name, columns in self.unused_columns.items():
            message = (
                f"No model uses these columns of [tables.{name}]: {', '.join(columns)}. Fewer than {MIN_PATIENTS} "
                "patients have a number, or any one category, that is known by the prediction time."
            )
            diagnostics.append(
                Diagnostic(Code.UNUSED_INPUT, message, location=Location(name), key=f"tables.{name}.columns")
            )
        for pair in self.collinear_pairs:
            message = f"{pair.first} and {pair.second} are nearly identical (rank correlation {pair.correlation:g})."
            diagnostics.append(Diagnostic(Code.COLLINEAR_INPUTS, message, Severity.INFO))
        if patient_count := self.post_death_counts[1]:
            patients = Count("patients", patient_count)
            note = t"Patients with records over a day after their death: {patients}. No prediction uses those records."
            diagnostics.append(Diagnostic(Code.RECORDS_AFTER_DEATH, note, Severity.INFO))
        return diagnostics

    def _find_unused_columns(self, vocabulary: Vocabulary) -> dict[str, list[str]]:
        used_codes = {variable.code for variable in (*vocabulary.numbers, *vocabulary.codes)}
        skipped_tables = {*self.unused_tables, *self.dataset.records.read_schema.absent_tables}
        unused_columns = {
            name: [column for column in table.columns if format_column_variable(name, column) not in used_codes]
            for name, table in self.dataset.study.tables.items()
            if name not in skipped_tables
        }
        return {name: columns for name, columns in unused_columns.items() if columns}

    def _iterate_events(self, *columns: str) -> Iterator[pl.DataFrame]:
        """Yield `patient`, `code` and `columns` of each shard's events. No patient is in two shards."""
        return (shard.events.select(pl.col("patient", "code", *columns)) for shard in self.dataset.records.shards)

    @cached_property
    def _quantiles(self) -> pl.DataFrame:
        """Each code's exact `min`, 5th percentile (`low`), `median`, 95th percentile (`high`) and `max`."""
        # Value counts take far less memory than the values do.
        shard_counts = (
            events.drop_nulls("number").group_by("code", "number").len() for events in self._iterate_events("number")
        )
        counts = reduce(lambda total, shard: pl.concat([total, shard]).group_by("code", "number").sum(), shard_counts)
        number, last_rank = pl.col("number"), pl.col("len").sum() - 1

        def select_order_statistic(rank: pl.Expr) -> pl.Expr:
            return number.filter(pl.col("len").cum_sum() > rank).first()

        return (
            counts.sort("number")
            .group_by("code")
            .agg(
                min=number.first(),
                low=select_order_statistic((last_rank * 0.05).ceil()),
                median=select_order_statistic(last_rank // 2) / 2 + select_order_statistic((last_rank + 1) // 2) / 2,
                high=select_order_statistic((last_rank * 0.95).floor()),
                max=number.last(),
            )
        )

    @cached_property
    def _input_sample(self) -> tuple[Vocabulary, Snapshot, np.ndarray]:
        """The inputs at the prediction times of a systematic sample of the cohort, and the sample's row indices."""
        row_count = len(self.dataset.cohort)
        rows = np.unique(np.linspace(0, row_count - 1, min(row_count, _MAX_SAMPLE_ROWS)).astype(np.int64))
        cohort = self.dataset.cohort.take(rows)
        vocabulary = Vocabulary.fit(cohort, _FEATURE_OPTIONS, keep_named_columns=True)
        return vocabulary, take_snapshot(cohort, vocabulary), rows


def _get_table_name(variable_name: str) -> str:
    return re.split("[./]", variable_name)[0]
