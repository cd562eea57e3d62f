"""Feature selection: the bin width, and whether to use free text."""

from typing import Any

import numpy as np

from chartcast.core.history import VariableKind
from chartcast.predictor import ModelSpec, SelectionStep
from chartcast.workflow.training_set import NoInputsError, TrainingSet

MIN_Z_SCORE = 2
"""An optional component is selected only if its gain exceeds this many standard errors."""


def select_text_features(
    training_set: TrainingSet, probe_model: ModelSpec
) -> tuple[dict[str, Any], list[SelectionStep]]:
    """Test whether free text lowers the out-of-fold loss.

    Args:
        training_set: The training patients.
        probe_model: The model that is fitted with and without text.

    Returns:
        The `text` setting for all base models, and the selection step. Both are empty if the study sets `text` or the
        cohort has no free text.
    """
    variables = training_set.cohort.history.variables
    if probe_model.settings.text is not None or not any(variable.kind == VariableKind.WORD for variable in variables):
        return {}, []
    logits_without_text = _predict_out_of_fold(training_set, probe_model.with_settings(text=False))
    logits_with_text = _predict_out_of_fold(training_set, probe_model.with_settings(text=True))
    gain = training_set.compute_gain(logits_without_text, logits_with_text)
    is_selected = gain.z_score > MIN_Z_SCORE
    return {"text": is_selected}, [SelectionStep("Text", "words and word pairs", is_selected, gain.fraction)]


def select_bin_width(
    training_set: TrainingSet, probe_model: ModelSpec, widths: tuple[str, ...]
) -> tuple[dict[str, Any], list[SelectionStep]]:
    """Select the bin width with the lowest out-of-fold loss.

    Args:
        training_set: The training patients.
        probe_model: The model that is fitted with each width.
        widths: Candidate durations. Gains are relative to the first.

    Returns:
        The `bin` setting for all base models, and one selection step per width. Both are empty if `widths` is.
    """
    if not widths:
        return {}, []
    logits_by_width = [_predict_out_of_fold(training_set, probe_model.with_settings(bin=width)) for width in widths]
    gains = [training_set.compute_gain(logits_by_width[0], logits).fraction for logits in logits_by_width]
    best_width = widths[int(np.argmax(gains))]
    selection_steps = [
        SelectionStep("Bin width", width, width == best_width, gain) for width, gain in zip(widths, gains, strict=True)
    ]
    return {"bin": best_width}, selection_steps


def _predict_out_of_fold(training_set: TrainingSet, spec: ModelSpec) -> np.ndarray:
    """Return the out-of-fold logits of a candidate, and evict its features from the cache."""
    cached_feature_sets = set(training_set.feature_cache)
    try:
        return training_set.fit_members(spec).logits
    except NoInputsError:
        return np.tile(training_set.targets.compute_base_logits(), (len(training_set.cohort), 1))
    finally:
        for feature_set in set(training_set.feature_cache) - cached_feature_sets:
            del training_set.feature_cache[feature_set]
