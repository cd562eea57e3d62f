"""A trained model, with everything that it needs to score new patients."""

from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chartcast.core.cluster import use_cluster
from chartcast.core.cohort import Cohort
from chartcast.core.diagnostic_table import build_diagnostic_table
from chartcast.core.diagnostics import OWNER, Diagnostic, Location, Parameter, log_diagnostics
from chartcast.core.errors import ParameterError, StudyError
from chartcast.core.features import Features, FeatureSet
from chartcast.core.reason_codes import Code
from chartcast.core.records import ReadSchema, Records
from chartcast.core.study import Study
from chartcast.core.study.study import StudyInput, to_study
from chartcast.core.text import join_with_and
from chartcast.core.time import DAY, to_microseconds
from chartcast.features import CohortStatistics
from chartcast.models.attribution import BackgroundMeans
from chartcast.predictor.ensemble import Ensemble
from chartcast.predictor.explanations import DEFAULT_REASON_COUNT
from chartcast.predictor.explanations.feature_groups import FeatureGroups
from chartcast.predictor.load_validation import validate_loaded_predictor
from chartcast.predictor.omitted_lists import (
    PREDICTION_USES,
    check_omitted_lists,
    diagnose_dropped_filters,
    remove_omitted_filters,
)
from chartcast.predictor.scoring import ScoringRun, predict_risks
from chartcast.predictor.serialization import read_archive, translate_load_errors, write_archive
from chartcast.predictor.stored_fields import StoredFields, deserialize_fields, serialize_fields
from chartcast.readers import read_records
from chartcast.tasks import ScoringOptions, Selection, Task, create_task

type Time = str | float | date | datetime

_MAX_DISPLAYED_OUTPUTS = 4


@dataclass(frozen=True, repr=False)
class Predictor:
    """A trained model that reads raw exports and predicts risks. `train` and `load` create one.

    Attributes:
        name: Name of the model, such as "auto".
        study: The study that describes the tables and the task, without any data frames.
        read_schema: Parsing rules inferred in training, such as date formats and units. New data is read with them.
        ensemble: The fitted featurizers, members and calibration.
        statistics: Quantiles and coverage of the training cohort, for drift checks.
        max_gap: Longest time since the previous visit at which a next visit may be scored, in microseconds.
        has_real_dates: Whether the training dates were in the past. De-identification often shifts them to the future.
        backgrounds: Mean training features of each feature set, which explanations compare a patient with.
        validation: The validation `design` and the main `metrics`. Empty if the model was not validated.
        id_lists: Names of the study's lists that identify patients. They apply in memory, and `save` omits their
            values. None stands for the lists on key columns.
        is_prefiltered: Whether new data is stated to be filtered already by the lists that the model file omits.
        path: The file that the model was loaded from, if any.
    """

    name: str
    study: Study
    read_schema: ReadSchema
    ensemble: Ensemble
    statistics: CohortStatistics
    max_gap: int | None
    has_real_dates: bool
    backgrounds: dict[FeatureSet, BackgroundMeans]
    validation: dict[str, Any] = field(default_factory=dict)
    id_lists: frozenset[str] | None = None
    is_prefiltered: bool = False
    path: Path | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        outputs = join_with_and(map(str, self.task.outputs[:_MAX_DISPLAYED_OUTPUTS]))
        if (other_count := len(self.task.outputs) - _MAX_DISPLAYED_OUTPUTS) > 0:
            outputs += f" (and {other_count} more)"
        return f"Predictor(name={self.name!r}, predicts={outputs!r}, tables={list(self.study.tables)!r})"

    @cached_property
    def task(self) -> Task:
        """The prediction task of the study."""
        return create_task(self.study)

    @cached_property
    def feature_groups(self) -> FeatureGroups:
        """The grouping of the ensemble's features by source variable."""
        return FeatureGroups(self.ensemble.featurizers)

    def predict(
        self,
        data: Any,
        *,
        at: Time | None = None,
        as_of: Time | None = None,
        study: StudyInput | None = None,
        explain: bool = False,
        reasons: int = DEFAULT_REASON_COUNT,
        cluster: str | None = None,
        shared: str | Path | None = None,
    ) -> pl.DataFrame:
        """Predict the risks of every patient in an export. Warnings are sent to the `chartcast` logger.

        Args:
            data: A directory of files, or a mapping from table names to files or frames. May be None if `study` gives
                the paths.
            at: Prediction time, as a date or an offset. By default, the prediction times of the study.
            as_of: Date of the export. Later prediction times are not scored. By default, today.
            study: Another site's study, or its path, which describes how to read its tables. Its task must be the
                model's.
            explain: Whether to add feature attributions. They describe the model, and are not causal effects.
            reasons: Maximum number of variables that `explain` lists for each risk.
            cluster: Address of a Dask scheduler to run on.
            shared: Directory that all workers of `cluster` can access.

        Returns:
            One row for each patient, prediction time, outcome and horizon, with the columns `patient`, `predict_at`,
            `outcome`, `horizon`, `risk` and `note`. Where `risk` is null, `note` gives the reason. `explain` adds three
            columns that sum to the risk: `baseline`, the `reasons` with the largest contributions, and `others`.

        Raises:
            ChartcastError: If a parameter is invalid, `data` cannot be read, `study` does not match the model, or
                the model file omits a list of patients that `study` does not supply.
        """
        if reasons < 1:
            raise ParameterError(t"{Parameter('reasons')} must be at least 1, got {reasons}.")
        with use_cluster(cluster, shared):
            run = self.prepare_scoring(data, at=at, as_of=as_of, study=study)
            log_diagnostics(run.diagnostics)
            return run.build_scores(reasons if explain else 0)

    def diagnose(
        self, data: Any, *, at: Time | None = None, as_of: Time | None = None, study: StudyInput | None = None
    ) -> pl.DataFrame:
        """Return the diagnostics of `predict` for the same `data`, `at`, `as_of` and `study`, with record values."""
        return build_diagnostic_table(self.prepare_scoring(data, at=at, as_of=as_of, study=study).diagnostics, OWNER)

    def prepare_scoring(
        self, data: Any, *, at: Time | None = None, as_of: Time | None = None, study: StudyInput | None = None
    ) -> ScoringRun:
        """Read `data` and return its lazily evaluated scoring run. `at`, `as_of` and `study` are as for `predict`."""
        study = None if study is None else to_study(study)
        predictor = self.with_study(study, data)
        predictor.check_scoring_study()
        if study and as_of is None:
            as_of = study.as_of
        records = read_records(predictor.study, data, self.read_schema)
        selection, cohort = predictor._select_cohort(records, at, as_of)
        return ScoringRun(
            task=predictor.task,
            ensemble=self.ensemble,
            statistics=self.statistics,
            backgrounds=self.backgrounds,
            feature_groups=self.feature_groups,
            read_schema=self.read_schema,
            records=records,
            selection=selection,
            cohort=cohort,
            has_time_override=at is not None,
            study_diagnostics=self.diagnose_site_study(study) if study else [],
        )

    def check_scoring_study(self) -> None:
        """Raise StudyError if prediction needs a list that the model file omits."""
        if self._has_omitted_lists:
            check_omitted_lists(self.study, PREDICTION_USES)

    def diagnose_site_study(self, site_study: Study) -> list[Diagnostic]:
        """Return a warning if `site_study` lacks a filter on patient identifiers that the model was trained with."""
        id_lists = [item for item in self.study.value_lists if item.is_omitted or item.name in self._id_list_names]
        return [] if self.is_prefiltered else diagnose_dropped_filters(id_lists, site_study)

    def predict_risks(self, rows: Cohort | dict[FeatureSet, Features]) -> np.ndarray:
        """Return the risks of `rows`, a cohort or its prebuilt features, shape (row_count, output_count)."""
        return predict_risks(self.ensemble, self.task, rows)

    def with_study(self, site_study: Study | None, data: Any) -> Predictor:
        """Return the same model, configured to read the tables of another site.

        Args:
            site_study: The other site's study, or None to keep the training study.
            data: The data that will be read. It is required if `site_study` is None.

        Raises:
            ParameterError: If both parameters are None.
            StudyError: If `site_study` lacks a training table, or has a different task.
        """
        if site_study is None and data is None:
            raise ParameterError(t"{Parameter('data')} is required when {Parameter('study')} is not given.")
        if site_study is None:
            return self._prefiltered_predictor if self.is_prefiltered else self
        for table in self.study.tables:
            if table not in site_study.tables:
                message = f"The model was trained with [tables.{table}], which this study does not define."
                raise StudyError(message, code=Code.STUDY_MISMATCH, location=Location(table), key=f"tables.{table}")
        if create_task(site_study).signature != self.task.signature:
            raise StudyError(
                "The [task] of this study differs from the one that the model was trained for. The outcomes, horizons, "
                "lookback and prediction times must be the same; only their source tables and columns may differ.",
                code=Code.STUDY_MISMATCH,
                key="task",
            )
        id_lists = self._id_list_names | site_study.find_key_lists() | {item.name for item in self.study.omitted_lists}
        return replace(self, study=site_study, id_lists=id_lists)

    def save(self, path: str | Path) -> None:
        """Write the model file to `path` atomically, replacing any existing model file.

        Raises:
            StorageError: `path` is another kind of file, such as a table, or cannot be written.
        """
        fields = StoredFields(
            name=self.name,
            read_schema=self.read_schema,
            ensemble=self.ensemble,
            statistics=self.statistics,
            max_gap=self.max_gap,
            has_real_dates=self.has_real_dates,
            backgrounds=self.backgrounds,
            validation=self.validation,
        )
        write_archive(Path(path), self.study.to_sanitized_dict(self.id_lists), serialize_fields(fields))

    @classmethod
    def load(cls, path: str | Path, *, prefiltered: bool = False) -> Predictor:
        """Load a model file. No code from the file is run.

        Args:
            path: A file written by `save`.
            prefiltered: States that new data is already filtered by the lists of patients that the file omits.

        Returns:
            The stored predictor.

        Raises:
            ModelError: If the file is missing, damaged, inconsistent or of a newer format.
        """
        raw_study, state = read_archive(Path(path))
        with translate_load_errors(Path(path)):
            predictor = cls(
                **deserialize_fields(state),
                study=Study.model_validate(raw_study),
                id_lists=frozenset(),
                is_prefiltered=prefiltered,
                path=Path(path).absolute(),
            )
            validate_loaded_predictor(
                task=predictor.task,
                ensemble=predictor.ensemble,
                statistics=predictor.statistics,
                backgrounds=predictor.backgrounds,
                feature_groups=predictor.feature_groups,
                read_schema=predictor.read_schema,
                max_gap=predictor.max_gap,
            )
        return predictor

    @cached_property
    def _has_omitted_lists(self) -> bool:
        return bool(self.study.omitted_lists)

    @cached_property
    def _id_list_names(self) -> frozenset[str]:
        return self.study.find_key_lists() if self.id_lists is None else self.id_lists

    @cached_property
    def _prefiltered_predictor(self) -> Predictor:
        return replace(self, study=remove_omitted_filters(self.study), is_prefiltered=False)

    def _select_cohort(self, records: Records, at: Time | None, as_of: Time | None) -> tuple[Selection, Cohort]:
        # The extra day allows for data in a time zone ahead of UTC.
        default_as_of = to_microseconds(datetime.now(UTC)) + DAY if self.has_real_dates else None
        options = ScoringOptions(
            at=None if at is None else records.parse_time(str(at), Parameter("at")),
            as_of=default_as_of
            if as_of is None
            else records.parse_time(str(as_of), Parameter("as_of"), whole_day=True),
            max_gap=self.max_gap,
        )
        return self.task.select_cohort(records, options)
