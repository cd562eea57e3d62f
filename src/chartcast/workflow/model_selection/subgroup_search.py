"""Subgroup search: finding patients in whom the inputs have different effects, and fitting a correction for them."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from chartcast.core.diagnostics import PatientValue
from chartcast.core.errors import StudyError, suggest_closest
from chartcast.core.features import ColumnStatistic, Examples, FeatureColumn, Matrix
from chartcast.core.parallel import limit_blas_threads
from chartcast.core.reason_codes import Code
from chartcast.features import AGE_FEATURE, Featurizer, get_display_name
from chartcast.models.base import INNER_FOLD_COUNT
from chartcast.models.logistic import Logistic
from chartcast.models.subgroup_correction import Subgroup, SubgroupCorrection
from chartcast.predictor import Member, ModelSpec, SelectionStep
from chartcast.workflow.training_set import TrainingSet

MIN_Z_SCORE = 2.5
"""Stricter than for other selection steps, because the tested subgroup is the best of many candidates."""
MIN_SUBGROUP_PERSONS = 200
MIN_SUBGROUP_EVENTS = 30
"""The minimum number of persons with an event."""
MAX_SUBGROUP_FRACTION = 0.7
MAX_CANDIDATE_COLUMNS = 100
MAX_TESTED_SUBGROUPS = 3
SEARCH_SAMPLE_SIZE = 40_000
L2_PENALTIES = (3000.0, 300.0, 30.0)

_SPLIT_STATISTICS = frozenset({ColumnStatistic.LAST, ColumnStatistic.VALUE, ColumnStatistic.IS_PRESENT})


def fit_subgroup_corrections(
    training_set: TrainingSet, base_spec: ModelSpec, logits: np.ndarray, subgroups: bool | tuple[str, ...]
) -> tuple[list[Member], np.ndarray, list[SelectionStep]]:
    """Select subgroup corrections greedily, in order of score statistic, until one gives no significant gain.

    Args:
        training_set: The training patients.
        base_spec: The model whose feature options the corrections use.
        logits: Out-of-fold logits of the ensemble, NaN where there are none, shape (row_count, target_count).
        subgroups: Names of the variables that define the candidates, or True for age, static facts and frequent codes.

    Returns:
        The selected corrections as ensemble members, the corrected out-of-fold logits, and one selection step for each
        tested subgroup.

    Raises:
        StudyError: If a name in `subgroups` is not an input variable.
    """
    spec = ModelSpec.from_settings("specialist", base_spec.get_feature_options() | {"flexible": True})
    featurizer, dataset = training_set.get_features(spec.settings.get_feature_set())
    predicted_rows = np.flatnonzero(np.isfinite(logits[:, 0]))
    sample_indices, examples = dataset[predicted_rows].load_sample(SEARCH_SAMPLE_SIZE)
    rows, candidates = predicted_rows[sample_indices], dict(_generate_candidates(featurizer, examples, subgroups))
    unsampled_rows = np.setdiff1d(predicted_rows, rows, assume_unique=True)
    members, selection_steps = list[Member](), list[SelectionStep]()
    while candidates and len(selection_steps) < MAX_TESTED_SUBGROUPS:
        with limit_blas_threads():
            scores = _compute_score_statistics(examples, training_set.fit_calibration(logits)(logits[rows]), candidates)
            description = max(scores, key=scores.__getitem__)
            subgroup = candidates.pop(description)
            subgroup_indices = np.flatnonzero(subgroup.select_rows(examples.features.table))
            subgroup_rows, subgroup_examples = rows[subgroup_indices], examples[subgroup_indices]
            baseline_logits = logits.copy()
            baseline_logits[unsampled_rows] = np.nan
            corrected_logits = baseline_logits.copy()
            corrected_logits[subgroup_rows], penalty = _cross_fit_correction(subgroup_examples, logits[subgroup_rows])
            gain = training_set.compute_gain(baseline_logits, corrected_logits)
            is_selected = gain.z_score > MIN_Z_SCORE
            selection_steps.append(SelectionStep("Subgroup", description, is_selected, gain.fraction))
            if not is_selected:
                break
            model = Logistic.fit_correction(logits[subgroup_rows], subgroup_examples, penalty)
        correction = SubgroupCorrection(model.weights, model.intercepts, model.group_index, subgroup)
        members.append(Member(spec, correction, 1))
        # The correction was not fitted on these rows, so its output for them is out of sample without cross-fitting.
        corrected_logits[unsampled_rows] = logits[unsampled_rows] + dataset[unsampled_rows].predict(correction.predict)
        logits = corrected_logits
    return members, logits, selection_steps


def _generate_candidates(
    featurizer: Featurizer, examples: Examples, subgroups: bool | tuple[str, ...]
) -> Iterator[tuple[str, Subgroup]]:
    """Yield each distinct subgroup of admissible size, with its description."""
    table, columns = examples.features.table, featurizer.columns.table
    split_columns = {
        index: column
        for index, column in enumerate(columns)
        if column.statistic in _SPLIT_STATISTICS and not column.window and not column.is_hinge
    }
    if isinstance(subgroups, tuple):
        column_indices = _select_named_columns(split_columns, subgroups)
    else:
        column_indices = _select_default_columns(split_columns, featurizer, table)

    packed_masks, has_event = set(), examples.targets.has_event
    _, person_index = np.unique(examples.person, return_inverse=True)

    def count_persons(row_mask: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(person_index[row_mask])))

    for index, side, is_complement in product(column_indices[:MAX_CANDIDATE_COLUMNS], (1, -1), (False, True)):
        subgroup = Subgroup(index, side, is_complement)
        mask = subgroup.select_rows(table)
        has_valid_size = count_persons(mask) >= MIN_SUBGROUP_PERSONS and mask.mean() <= MAX_SUBGROUP_FRACTION
        is_admissible = has_valid_size and count_persons(mask & has_event) >= MIN_SUBGROUP_EVENTS
        if is_admissible and (packed_mask := np.packbits(mask).tobytes()) not in packed_masks:
            packed_masks.add(packed_mask)
            yield _describe_subgroup(columns[index], subgroup), subgroup


def _select_named_columns(columns: dict[int, FeatureColumn], names: tuple[str, ...]) -> list[int]:
    input_variables = [column.source_variable for column in columns.values()]
    for name in names:
        if name.lower() not in input_variables:
            suggestion = PatientValue(f" {suggest_closest(name, input_variables)}", placeholder="")
            raise StudyError(
                t"'subgroups' under [model] contains '{name}', which is not an input variable.{suggestion}",
                code=Code.STUDY_MISMATCH,
                key="model.subgroups",
            )
    requested_variables = {name.lower() for name in names}
    return [index for index, column in columns.items() if column.source_variable in requested_variables]


def _select_default_columns(columns: dict[int, FeatureColumn], featurizer: Featurizer, table: Matrix) -> list[int]:
    """Return the columns of age and static facts, followed by those of codes in descending order of frequency."""
    static_names = {variable.name for variable in featurizer.vocabulary.numbers if variable.kind.is_static}
    static_names.add(AGE_FEATURE)
    static_indices = [index for index, column in columns.items() if column.variable in static_names]
    code_indices = [index for index, column in columns.items() if column.statistic is ColumnStatistic.IS_PRESENT]
    code_counts = table.codes.count_nonzero(axis=0)[np.array(code_indices, int) - table.numbers.shape[1]]
    return static_indices + [code_indices[position] for position in np.argsort(-code_counts, kind="stable")]


def _describe_subgroup(column: FeatureColumn, subgroup: Subgroup) -> str:
    name = get_display_name(column.variable)
    if column.statistic is ColumnStatistic.IS_PRESENT:
        return f"{'without' if subgroup.is_complement else 'with'} {name}"
    return f"{name} {'not ' * subgroup.is_complement}{'above' if subgroup.sign > 0 else 'below'} its median"


def _compute_score_statistics(
    examples: Examples, logits: np.ndarray, candidates: dict[str, Subgroup]
) -> dict[str, float]:
    """Return each subgroup's mean squared score statistic over the numeric columns, which is about 1 under the null."""
    table, targets = examples.features.table, examples.targets
    residuals = targets.sum_residuals(logits).astype(np.float32)
    design = np.column_stack([np.nan_to_num(table.numbers), np.ones(len(residuals), np.float32)])
    squared_design, statistics = np.square(design), {}
    for description, subgroup in candidates.items():
        subgroup_residuals = residuals * subgroup.select_rows(table)[:, None]
        scores, variances = design.T @ subgroup_residuals, squared_design.T @ np.square(subgroup_residuals)
        statistics[description] = float(np.mean(np.square(scores) / (variances + 1)))
    return statistics


def _cross_fit_correction(examples: Examples, logits: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the cross-fitted corrected logits and their L2 penalty, which is lowered until the loss increases."""
    fold = np.unique(examples.person, return_inverse=True)[1] % INNER_FOLD_COUNT
    best_logits, best_penalty, best_loss = logits, L2_PENALTIES[0], np.inf
    for penalty in L2_PENALTIES:
        corrected_logits = logits.copy()
        for fold_index in range(INNER_FOLD_COUNT):
            train_rows, held_out_rows = np.flatnonzero(fold != fold_index), np.flatnonzero(fold == fold_index)
            correction = Logistic.fit_correction(logits[train_rows], examples[train_rows], penalty)
            corrected_logits[held_out_rows] += correction.predict(examples.features[held_out_rows])
        if (loss := examples.targets.compute_mean_loss(corrected_logits)) > best_loss:
            break
        best_logits, best_penalty, best_loss = corrected_logits, penalty, loss
    return best_logits, best_penalty
