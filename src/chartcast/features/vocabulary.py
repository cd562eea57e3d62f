"""Selection of the variables that become model inputs."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chartcast.core.codes import format_code_prefix
from chartcast.core.cohort import LABEL_PREFIX, Cohort
from chartcast.core.features import FeatureOptions
from chartcast.core.history import EventArrays, History, Variable, VariableKind
from chartcast.core.jit import compile_kernel
from chartcast.core.parallel import map_jobs
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.features.downsampling import downsample_measurements

MIN_KEPT_LEVELS = 20
"""Levels of a named categorical column that are kept even beyond `max_codes`."""

_COLUMN_VARIABLE_PATTERN = re.compile(r"[\w-]+\.")
_ICD_PATTERN = re.compile(r"([^/]+/(?:icd\d+:)?)(?:([a-z]\d\d)[0-9a-z]{0,4}|(\d{3})\d{0,2})")


def get_icd_category(variable: Variable) -> Variable | None:
    """Return the three-character ICD category of `variable`, or None if it does not have the form of an ICD code.

    A code that is too rare to be an input still contributes through its category.
    """
    if variable.kind not in (VariableKind.CODE, VariableKind.CATEGORY) or variable.text:
        return None
    match = _ICD_PATTERN.fullmatch(variable.code)
    return variable._replace(code=f"{match[1]}{match[2] or match[3]}*") if match else None


@dataclass(frozen=True)
class Vocabulary:
    """The most frequent variables. Each occurs in at least `MIN_PATIENTS` training persons, so that it may be stored.

    Attributes:
        numbers: Numeric variables, sorted.
        codes: Codes, ICD categories, category levels and words, sorted.
    """

    numbers: list[Variable]
    codes: list[Variable]

    @classmethod
    def fit(cls, cohort: Cohort, options: FeatureOptions, *, keep_named_columns: bool = False) -> Vocabulary:
        """Select the variables that are visible for the most persons.

        Args:
            cohort: The training rows.
            options: The maximum numbers of variables of each kind.
            keep_named_columns: Whether to keep, beyond those maximums, every column that the study names in `columns`.

        Returns:
            The selected variables.
        """
        variables = [variable for variable in cohort.history.variables if _is_allowed(variable, cohort, options)]
        candidates = sorted({*variables, *filter(None, map(get_icd_category, variables))})
        candidate_indices = _map_to_codes_and_categories(cohort.history, _index_variables(candidates))

        def count_shard_persons(rows: np.ndarray) -> np.ndarray:
            shard = downsample_measurements(cohort.load_shard(rows), options.thin)
            order = np.argsort(shard["group"], kind="stable")
            cutoffs, person = get_cutoffs(shard).take(order), shard["group"][order]
            return _count_persons(shard.history.events, cutoffs, person, candidate_indices, len(candidates))

        shard_counts = map_jobs(count_shard_persons, cohort.split_shards(), "Counting variables", parallel=True)
        person_counts = np.sum(shard_counts, axis=0)

        # A category with the same persons as one of its codes would duplicate that code.
        code_index, category_index = candidate_indices[(candidate_indices >= 0).all(axis=1)].T
        person_counts[category_index[person_counts[code_index] == person_counts[category_index]]] = 0
        ranked_indices = sorted(
            np.flatnonzero(person_counts >= MIN_PATIENTS),
            key=lambda index: (not _has_priority(candidates[index]), -person_counts[index]),
        )
        ranked = [candidates[index] for index in ranked_indices]
        numbers = [variable for variable in ranked if variable.kind < VariableKind.CODE]
        codes = [variable for variable in ranked if VariableKind.CODE <= variable.kind < VariableKind.WORD]
        words = [variable for variable in ranked if variable.kind == VariableKind.WORD and options.text is not False]
        selected_numbers = set(numbers[: options.max_numbers])
        selected_codes = {*codes[: options.max_codes], *words[: options.max_words]}
        if keep_named_columns:
            selected_numbers.update(_select_named_columns(numbers))
            selected_codes.update(_select_named_columns(codes))
        return cls(sorted(selected_numbers), sorted(selected_codes))

    def to_stored(self) -> dict[str, Any]:
        """Return the JSON values that are stored in a model file."""
        return {"numbers": self.numbers, "codes": self.codes}

    @classmethod
    def restore(cls, values: dict[str, Any]) -> Vocabulary:
        """Return the vocabulary that was stored as `values`."""
        numbers, codes = (
            [Variable(str(code), str(text), VariableKind(kind)) for code, text, kind in values[key]]
            for key in ("numbers", "codes")
        )
        return cls(numbers, codes)

    @cached_property
    def _number_indices(self) -> dict[Variable, int]:
        return _index_variables(self.numbers)

    @cached_property
    def _code_indices(self) -> dict[Variable, int]:
        return _index_variables(self.codes)

    def map_number_indices(self, history: History) -> np.ndarray:
        """Return the index in `numbers` of each variable of `history`, or -1, shape (variable_count,)."""
        return np.array([self._number_indices.get(variable, -1) for variable in history.variables], np.int64)

    def map_code_indices(self, history: History) -> np.ndarray:
        """Return the indices in `codes` of each variable of `history` and of its ICD category.

        The result has shape (variable_count, 2), with -1 where either is not in the vocabulary.
        """
        return _map_to_codes_and_categories(history, self._code_indices)


def _index_variables(variables: list[Variable]) -> dict[Variable, int]:
    return {variable: index for index, variable in enumerate(variables)}


def _map_to_codes_and_categories(history: History, indices: dict[Variable, int]) -> np.ndarray:
    pairs = [
        (indices.get(variable, -1), indices.get(category, -1) if (category := get_icd_category(variable)) else -1)
        for variable in history.variables
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _is_allowed(variable: Variable, cohort: Cohort, options: FeatureOptions) -> bool:
    if variable.code.startswith(LABEL_PREFIX):
        return bool(options.earlier_diagnoses)
    is_diagnosis = cohort.diagnoses_table and variable.code.startswith(format_code_prefix(cohort.diagnoses_table))
    return not is_diagnosis or options.earlier_diagnoses is True


def _select_named_columns(ranked: list[Variable]) -> Iterator[Variable]:
    """Yield the variables of named columns, with only the most frequent levels of a categorical one."""
    level_counts = Counter[str]()
    for variable in ranked:
        level_counts[variable.code] += 1
        if _COLUMN_VARIABLE_PATTERN.match(variable.code) and level_counts[variable.code] <= MIN_KEPT_LEVELS:
            yield variable


def _has_priority(variable: Variable) -> bool:
    """Static facts and earlier labels are few and chosen by the user, so frequent codes must not displace them."""
    return variable.kind.is_static or variable.code.startswith(LABEL_PREFIX)


@compile_kernel
def _count_persons(
    events: EventArrays,
    cutoffs: Cutoffs,
    sorted_person: np.ndarray,
    candidate_indices: np.ndarray,
    candidate_count: int,
) -> np.ndarray:
    person_counts, last_person = np.zeros(candidate_count, np.int64), np.full(candidate_count, -1, np.int64)
    event_buffer = allocate_event_buffer(events, cutoffs)
    for row in range(len(sorted_person)):
        for event in select_visible_events(events, cutoffs, row, event_buffer):
            for level in range(2):
                candidate = candidate_indices[events.variable[event], level]
                if candidate >= 0 and last_person[candidate] != sorted_person[row]:
                    last_person[candidate] = sorted_person[row]
                    person_counts[candidate] += 1
    return person_counts
