"""The baselines that a model is compared with."""

import numpy as np

from chartcast.core.cohort import Status
from chartcast.core.study import Study
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions, RunConfig, RunKind
from chartcast.workflow.model_config import disable_search, make_model_config

SIMPLE_BASELINE_NAME = "simple baseline"
PREVALENCE_NAME = "prevalence"
CARRIED_FORWARD_NAME = "carried forward"


def make_simple_baseline(study: Study) -> RunConfig:
    """Return a logistic regression for `study` on static facts, earlier codes and the mean of each measurement."""
    config = make_model_config(
        study, "logistic", label=SIMPLE_BASELINE_NAME, inputs="II", members=2, flexible=False, text=False
    )
    return RunConfig(disable_search(config), RunKind.SIMPLE_BASELINE)


def build_naive_baselines(evaluation: Evaluation) -> list[OutOfFoldPredictions]:
    """Predict diagnoses without a model.

    Args:
        evaluation: An evaluation of the diagnoses task, whose folds the baselines share.

    Returns:
        Two runs: each label's prevalence among the training patients, and the previous visit's labels carried forward.
    """
    cohort = evaluation.dataset.cohort
    assert cohort.visits
    prevalence = np.full(cohort.outcomes.status.shape, np.nan)
    for fold in evaluation.scheme.folds:
        prevalence[fold.test] = np.average(
            fold.train.outcomes.status == Status.EVENT, axis=0, weights=fold.train.weight
        )
    position = cohort["position"]
    has_previous_visit = cohort.visits.number[position] > 0
    previous_labels = (cohort.visits.labels[position - 1] == Status.EVENT) & has_previous_visit[:, None]
    # Prevalence breaks ties, which top-k metrics require.
    carried_forward = 0.99 * previous_labels + 0.01 * prevalence
    return [
        OutOfFoldPredictions(PREVALENCE_NAME, prevalence, RunKind.PREVALENCE),
        OutOfFoldPredictions(CARRIED_FORWARD_NAME, carried_forward, RunKind.CARRIED_FORWARD),
    ]
