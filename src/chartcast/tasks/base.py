"""The `Task` interface, and the cohort construction that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl

from chartcast.core.codes import build_code_matcher, format_code_prefix, format_column_variable
from chartcast.core.cohort import Cohort, Outcomes, Status, Visits
from chartcast.core.diagnostics import Diagnostic, Severity
from chartcast.core.history import Variable, VariableKind
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.records import Records
from chartcast.core.study import Study
from chartcast.core.targets import Targets
from chartcast.core.time import describe_duration, parse_duration
from chartcast.tasks.attrition import Selection
from chartcast.tasks.event_sort import build_history
from chartcast.tasks.inclusion import apply_rules
from chartcast.tasks.joins import join_patient_column
from chartcast.tasks.pattern_checks import diagnose_patterns
from chartcast.tasks.sampling_weights import read_sampling_weights
from chartcast.tasks.visit_merging import merge_visits


class Output(NamedTuple):
    """One predicted risk: that of `outcome` within `horizon`, which is None for a binary label."""

    outcome: str
    horizon: str | None

    def __str__(self) -> str:
        return f"{self.outcome} within {describe_duration(self.horizon)}" if self.horizon else self.outcome


@dataclass(frozen=True)
class ScoringOptions:
    """Options of cohort selection for prediction. Times and durations are in microseconds.

    Attributes:
        at: Prediction time that overrides the study's.
        as_of: Time of the export. Later prediction times are excluded.
        max_gap: Longest time since the previous visit for which a diagnoses model is valid.
    """

    at: int | None = None
    as_of: int | None = None
    max_gap: int | None = None


@dataclass(frozen=True)
class Task(ABC):
    """What is predicted, for whom and when. All behaviour that depends on the kind of task is behind this class."""

    study: Study

    requires_all_outputs: ClassVar[bool] = True
    """Whether one output with too few events makes the whole cohort insufficient."""
    time_override_note: ClassVar[str | None] = None
    """The note on each prediction that is made at a time of the caller's choice."""

    @property
    @abstractmethod
    def outcomes(self) -> list[str]:
        """The names of the predicted outcomes."""

    @property
    @abstractmethod
    def outputs(self) -> list[Output]:
        """The predicted risks, in the order of the last axis of `compute_risks`."""

    @property
    @abstractmethod
    def signature(self) -> tuple[object, ...]:
        """What a model's outputs mean, apart from where the data is read. Equal for studies that can share a model."""

    @abstractmethod
    def select_cohort(self, records: Records, scoring: ScoringOptions | None = None) -> tuple[Selection, Cohort]:
        """Build the candidate rows, apply the exclusions, and determine the outcomes.

        Args:
            records: The parsed tables.
            scoring: Options for prediction, which requires no outcomes. None selects a cohort for training.

        Returns:
            All candidate rows with their exclusion reasons, and the cohort of the included rows.
        """

    @abstractmethod
    def build_targets(self, cohort: Cohort) -> Targets:
        """Return the binary training targets of `cohort`."""

    @abstractmethod
    def compute_risks(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert target `probabilities` of shape (..., target_count) to risks of shape (..., output_count)."""

    @property
    def edges(self) -> np.ndarray:
        """The edges of the hazard intervals in microseconds after the prediction time. Empty without horizons."""
        return np.empty(0, np.int64)

    def compute_incidence_curves(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        """Compute each outcome's cumulative incidence function.

        Args:
            probabilities: Predicted hazards, shape (..., target_count).

        Returns:
            By outcome name, the risk at `edges[1:]`, shape (..., interval_count). Empty for a task without hazards.
        """
        return {}

    @property
    def built_in_labels(self) -> Mapping[str, Sequence[str]]:
        """The code patterns of the labels that the study selects by the name of a built-in set."""
        return {}

    def create_blank_visits(self) -> Visits | None:
        """Return the visits of one patient without records, or None if the task does not predict at visits."""
        return None

    @abstractmethod
    def describe_prediction_time(self) -> str:
        """Return when predictions are made, as a phrase such as "30 days after time zero"."""

    @abstractmethod
    def describe_target(self) -> str:
        """Return what is predicted, as a phrase such as "the risk of death within 5 years"."""

    @abstractmethod
    def describe_outcomes(self) -> str:
        """Return the definition of the outcomes, as a paragraph for the methods section of a report."""

    @abstractmethod
    def list_limitations(self, cohort: Cohort) -> list[Diagnostic]:
        """Return the assumptions that metrics of this task on `cohort` rest on."""

    def _get_max_entry_delay(self, *, is_training: bool) -> int:
        """Return how many microseconds after its prediction time a row may come under observation."""
        return 0

    def _merge_visits(self, records: Records) -> tuple[pl.DataFrame, pl.DataFrame]:
        return merge_visits(records, parse_duration(self._merge_gap) if self._merge_gap else 0)

    @cached_property
    def _merge_gap(self) -> str | None:
        return self.study.tables[name].merge_gap if (name := self.study.visits_table) else None

    def _list_design_sentences(self) -> list[str]:
        """Return the methods sentences for the keys that all tasks share."""
        sentences = []
        if self._merge_gap:
            sentences.append(f"Visits at most {describe_duration(self._merge_gap)} apart were merged.")
        if weight := self.study.task.weight:
            sentences.append(f"Rows were weighted by the sampling weights in column '{weight.column}'.")
        return sentences

    def _list_design_limitations(self) -> list[Diagnostic]:
        """Return the limitations of the keys that all tasks share."""
        if not (weight := self.study.task.weight):
            return []
        message = (
            f"Risks and metrics are weighted by column '{weight.column}', and apply to the population that those "
            "weights represent. Counts of patients and events are not weighted."
        )
        return [Diagnostic(Code.SAMPLING_WEIGHTS, message, Severity.LIMITATION, key="task.weight")]

    def _apply_eligibility_rules(
        self, selection: Selection, records: Records, visits: pl.DataFrame, scoring: ScoringOptions | None
    ) -> Selection:
        """Exclude the ineligible rows. In training, first check that the study's code patterns match the records."""
        if scoring is None:
            selection = selection.with_diagnostics(*diagnose_patterns(self.study, records, self.built_in_labels))
        return self._exclude_ineligible_rows(selection, records, visits, scoring)

    def _exclude_ineligible_rows(
        self, selection: Selection, records: Records, visits: pl.DataFrame, scoring: ScoringOptions | None
    ) -> Selection:
        study_as_of = records.parse_time(self.study.as_of, "as_of", whole_day=True) if self.study.as_of else None
        as_of = scoring.as_of if scoring else study_as_of
        if as_of is not None:
            selection = selection.exclude(ExclusionReason.AFTER_EXPORT.describe(), pl.col("predict_at") > as_of)
        is_listed = records.patients["listed"].gather(selection.frame["patient"])
        selection = selection.exclude(ExclusionReason.NOT_LISTED.describe(), ~pl.lit(is_listed))
        max_entry_delay = self._get_max_entry_delay(is_training=scoring is None)
        return apply_rules(selection, self.study, records, visits, max_entry_delay, is_training=scoring is None)

    def _build_cohort(
        self, selection: Selection, records: Records, outcomes: Outcomes, visits: Visits | None = None
    ) -> Cohort:
        config, rows = self.study.task, selection.get_included()
        patient_ids = records.patients["id"].gather(rows["patient"])
        rows = rows.with_columns(id=patient_ids, group=self._assign_person_indices(rows, records))
        if (weight := self._compute_sampling_weights(rows, records, outcomes)) is not None:
            rows = rows.with_columns(weight=weight)
        history = build_history(records, self._refine_variable_kinds)
        lookback = parse_duration(config.lookback) if config.lookback else None
        return Cohort(rows, history, records.read_schema.time_axis, lookback, outcomes, visits, config.diagnoses_table)

    def _compute_sampling_weights(self, rows: pl.DataFrame, records: Records, outcomes: Outcomes) -> np.ndarray | None:
        """Return the weight of each row, or None if all rows count equally."""
        column = self.study.task.weight_column
        return read_sampling_weights(rows, records, column) if column and records.has_column(column) else None

    def _assign_person_indices(self, rows: pl.DataFrame, records: Records) -> pl.Series:
        """Return each row's person index. A patient id without a `validation.group` value is a separate person."""
        group, patient_index = self.study.validation.group, rows["patient"].cast(pl.Int64)
        if not group or not records.has_column(role := group.with_role("text")):
            return patient_index
        group_rank = join_patient_column(rows, records, role).rank("dense").cast(pl.Int64)
        return (group_rank + records.patients.height).fill_null(patient_index)

    def _refine_variable_kinds(self, variables: list[Variable]) -> list[Variable]:
        """Distinguish amounts from measurements and free-text terms from codes, which only the study can do."""
        text_prefixes = tuple(format_code_prefix(name) for name, table in self.study.tables.items() if table.text)
        amount_codes = set[str]()
        if self._is_amount is not None:
            codes = pl.Series("code", [variable.code for variable in variables], pl.String).to_frame()
            amount_codes.update(codes.filter(self._is_amount)["code"])

        def refine_kind(variable: Variable) -> Variable:
            if variable.kind == VariableKind.MEASUREMENT and variable.code in amount_codes:
                return variable._replace(kind=VariableKind.AMOUNT)
            if variable.kind == VariableKind.CODE and variable.code.startswith(text_prefixes):
                return variable._replace(kind=VariableKind.WORD)
            return variable

        return list(map(refine_kind, variables))

    @cached_property
    def _is_amount(self) -> pl.Expr | None:
        """Whether the column `code` names an amount, or None if no table declares amounts."""
        code, conditions = pl.col("code"), []
        for name, table in self.study.tables.items():
            if table.amounts is True:
                prefixes = format_code_prefix(name), format_column_variable(name, "")
                conditions += [code.str.starts_with(prefix) for prefix in prefixes]
            elif table.amounts:
                column_variables = [format_column_variable(name, column) for column in table.amounts]
                conditions += [code.is_in(column_variables), build_code_matcher(code, name, table.amounts)]
        return pl.any_horizontal(conditions) if conditions else None


def build_label_targets(cohort: Cohort) -> Targets:
    """Return one binary target for each outcome of `cohort`, each in its own target group."""
    status = cohort.outcomes.status
    weight = (status != Status.UNKNOWN) * cohort.weight.astype(np.float32)[:, None]
    return Targets(status == Status.EVENT, weight, np.arange(status.shape[1]))
