"""A study's records, and the cohort that is selected from them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from chartcast.core.cohort import AttritionStep, Cohort, Status
from chartcast.core.diagnostics import Diagnostic, Severity
from chartcast.core.errors import CohortError
from chartcast.core.reason_codes import Code
from chartcast.core.records import ReadSchema, Records
from chartcast.core.study import RoleColumn, Study
from chartcast.core.time import DAY, parse_duration
from chartcast.metrics.censoring import MIN_AT_RISK, MIN_ENTERED, ObservedOutcomes
from chartcast.readers import read_records
from chartcast.readers.table_resolver import DataInput
from chartcast.tasks import Output, Selection, Task, create_task
from chartcast.tasks.inclusion import describe_rule_exclusion
from chartcast.tasks.joins import get_join_keys, join_row_column
from chartcast.workflow.data_checks import check_ambiguities

MIN_RELIABLE_EVENTS = 100


@dataclass(frozen=True, repr=False)
class Dataset:
    """The data of one study.

    Attributes:
        task: What is predicted.
        records: The tables as they were read.
        selection: Every candidate row, with the reason for its exclusion, if any.
        cohort: The included rows and their outcomes.
    """

    task: Task
    records: Records
    selection: Selection
    cohort: Cohort

    @classmethod
    def load(cls, study: Study, data: DataInput = None, read_schema: ReadSchema | None = None) -> Dataset:
        """Read the tables and select the cohort.

        Args:
            study: The study.
            data: A directory, or a mapping from table names to files or frames, that replaces the study's paths.
            read_schema: A saved model's schema, to read the data as that model does. By default it is inferred.

        Returns:
            The dataset. Its cohort may be empty.
        """
        task = create_task(study, is_trained=read_schema is not None)
        records = (
            read_records(study, data, read_schema, with_outcomes=True) if read_schema else read_records(study, data)
        )
        selection, cohort = task.select_cohort(records)
        check_ambiguities(study, records, cohort)
        return cls(task, records, selection, cohort)

    @property
    def study(self) -> Study:
        """The study."""
        return self.task.study

    @cached_property
    def attrition(self) -> list[AttritionStep]:
        """The rows and patients that remain after each exclusion."""
        return self.selection.compute_attrition(tuple(map(describe_rule_exclusion, self.study.task.include)))

    @property
    def person_count(self) -> int:
        """The number of persons. Lower than that of patient ids where `validation.group` links several ids."""
        return self.cohort.rows["group"].n_unique()

    def get_column(self, column: RoleColumn) -> pl.Series:
        """Return the value of `column`, which is not a model input, for each row of the cohort."""
        return join_row_column(self.cohort.rows, self.records, column)

    def get_outcomes(self, output: Output) -> ObservedOutcomes:
        """Return the outcomes of `output` for every row of the cohort, including rows whose status is unknown."""
        index, outcomes = self.task.outcomes.index(output.outcome), self.cohort.outcomes
        horizon = parse_duration(output.horizon) if output.horizon else None
        weight, entry = (self.cohort[name] if name in self.cohort.rows else None for name in ("weight", "entry"))
        status, time = outcomes.status[:, index], outcomes.time[:, index]
        event_key = self._build_event_keys(output, time)
        observed = ObservedOutcomes(status, time, self.cohort["group"], horizon, weight, entry, event_key)
        if (config := self.study.task.named_outcomes.get(output.outcome)) and config.prevalence:
            counts = observed.count_sample()
            return replace(observed, case_control_sizes=(counts.persons_with_event, counts.persons_without_event))
        return observed

    def make_cohort_error(self, message: str, key: str | None = None) -> CohortError:
        """Return an error with `message` followed by the attrition table. `key` is the study key that resolves it."""
        lines = [message, "Cohort attrition:", *(step.format_line() for step in self.attrition)]
        return CohortError("\n".join(lines), key=key)

    def check_sample_size(self, fold_count: int, partition: str | None = None) -> None:
        """Check that the cohort is large enough to fit and to evaluate a model.

        Args:
            fold_count: Each outcome class needs a person for each fold, and at least two.
            partition: "training" or "test" if the cohort is one side of a split, for the message.

        Raises:
            CohortError: The cohort is empty, or has too few events, non-events or patients at risk at a horizon.
        """
        if not len(self.cohort):
            message = "The cohort is empty. Check 'predict_at' and 'include' under [task]."
            raise self.make_cohort_error(message, "task")
        problems = [self._find_sample_size_problem(output, max(fold_count, 2)) for output in self.task.outputs]
        if all(problems) or (any(problems) and self.task.requires_all_outputs):
            message, key = next(filter(None, problems))
            if partition:
                message += f" These counts are among the {partition} patients of [validation]."
            raise self.make_cohort_error(message, key)

    def list_diagnostics(self, data_loss_severity: Severity = Severity.INFO) -> list[Diagnostic]:
        """Return the row accounting, with `data_loss_severity` where rows lose data, and the cohort's warnings."""
        diagnostics = self.records.list_diagnostics(data_loss_severity)
        if not len(self.cohort):
            return diagnostics
        rare_outputs = [str(output) for output in self.task.outputs if self._is_rare(output)]
        if rare_outputs:
            estimand = "those risks" if len(rare_outputs) < len(self.task.outputs) else "a model"
            message = (
                f"The cohort is too small to estimate {estimand} reliably: fewer than {MIN_RELIABLE_EVENTS} patients "
                f"had {', '.join(rare_outputs)}."
            )
            diagnostics.append(Diagnostic(Code.FEW_EVENTS, message))
        for rule in self.study.task.include:
            if rule.looks_ahead:
                message = (
                    f"The inclusion rule '{rule.name}' looks ahead of the prediction time. It cannot be applied to "
                    "new patients, so their risks may differ."
                )
                diagnostics.append(Diagnostic(Code.LOOK_AHEAD_RULE, message, key="task.include"))
        return [*diagnostics, *self.selection.diagnostics]

    def _build_event_keys(self, output: Output, time: np.ndarray) -> np.ndarray | None:
        """Return whose event each row has and when, shape (row_count, 2), or None if no rows share an event."""
        if not (config := self.study.task.named_outcomes.get(output.outcome)):
            return None
        cohort = self.cohort
        if config.is_label:
            # A label has no time. It belongs to a patient, or else to the table row at the index date.
            is_per_patient = get_join_keys(cohort.rows, self.records, config.table) == ["patient"]
            index_date = np.where(is_per_patient, 0, cohort["predict_at"] - cohort["elapsed"])
            return np.column_stack([cohort["patient"], index_date])
        # Offsets are not comparable between the patient ids of one person.
        subject = cohort["group" if cohort.time_axis == "dates" else "patient"]
        return np.column_stack([subject, cohort["predict_at"] + time])

    def _is_rare(self, output: Output) -> bool:
        outcomes = self.get_outcomes(output)
        return outcomes.count_persons(outcomes.event) < MIN_RELIABLE_EVENTS

    def _find_sample_size_problem(self, output: Output, min_class_size: int) -> tuple[str, str] | None:
        """Return a message and the study key that resolves it, or None if there are enough patients."""
        outcomes = self.get_outcomes(output)
        outcomes = outcomes[outcomes.status != Status.UNKNOWN]
        if not outcomes.has_sufficient_follow_up:
            return _describe_follow_up_problem(outcomes, output)
        counts = outcomes.count_sample()
        # A person who has the event can also have earlier rows without it, and those suffice for fitting.
        event_count = counts.persons_with_event
        non_event_count = outcomes.count_persons(~outcomes.event & ~outcomes.is_censored)
        if min(event_count, non_event_count) >= min_class_size:
            return None
        if not (event_count and non_event_count):
            message = (
                f"{'Every' if event_count else 'No'} patient had {output}, so there is only one outcome class. Check "
                "its definition under [task]."
            )
            return message, "task"
        message = (
            f"{event_count:,} patients had {output} and {counts.persons_without_event:,} did not. At least "
            f"{min_class_size} of each are required, one for each fold."
        )
        return message, "validation.folds"


def _describe_follow_up_problem(outcomes: ObservedOutcomes, output: Output) -> tuple[str, str]:
    """Return a message and the study key for `outcomes` that do not have sufficient follow-up."""
    assert outcomes.horizon
    if outcomes.is_followed_to_horizon:
        assert outcomes.entry is not None
        message = (
            f"Only {outcomes.count_persons(outcomes.entry <= 0)} patients were under observation at the prediction "
            f"time, and delayed entry leaves fewer than {MIN_ENTERED} at risk for part of the {output.horizon} "
            "horizon. Under [task], set 'predict_at' to a later time, by which more patients have entered."
        )
        return message, "task.predict_at"
    at_risk_count = outcomes.count_persons((outcomes.time >= outcomes.horizon) & ~outcomes.is_censored)
    max_days = (outcomes.find_follow_up_limit() or outcomes.time.min()) / DAY
    message = (
        f"Only {at_risk_count} patients were still followed at {output.horizon}, and {MIN_AT_RISK} are required. "
        f"Under [task], set 'horizons' to at most {np.floor(max_days * 10) / 10:g}d."
    )
    return message, "task.horizons"
