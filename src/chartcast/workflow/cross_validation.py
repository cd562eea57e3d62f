"""Cross-validation of models. Out-of-fold predictions are only reported, never learned from."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.diagnostics import Diagnostic
from chartcast.core.features import Features, FeatureSet
from chartcast.core.parallel import is_local_executor, map_jobs
from chartcast.core.progress import log
from chartcast.core.reason_codes import Code
from chartcast.core.splits import spawn_seed
from chartcast.predictor import Predictor
from chartcast.workflow.checkpoints import Checkpoints, FoldResult
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions, RunConfig
from chartcast.workflow.fit import fit_predictor
from chartcast.workflow.model_config import ModelConfig
from chartcast.workflow.model_selection.auto import list_model_specs
from chartcast.workflow.permutation_importance import compute_permutation_importance
from chartcast.workflow.training_set import NoInputsError, TrainingSet
from chartcast.workflow.validation_splits import ValidationScheme

IMPORTANCE_SAMPLE_SIZE = 200
_MIN_IMPORTANCE_SAMPLE_SIZE = 20


def cross_validate(
    dataset: Dataset,
    scheme: ValidationScheme,
    run_configs: Sequence[RunConfig],
    seed: int,
    checkpoints: Checkpoints | None = None,
) -> tuple[Evaluation, Predictor | None]:
    """Fit every model on every fold, and predict the fold's test rows.

    Args:
        dataset: The data and the cohort.
        scheme: The folds.
        run_configs: The models. The first is the main model, whose permutation importance is computed. Any other
            that has no inputs in this study is skipped with a warning.
        seed: The seed of the fits.
        checkpoints: Where finished folds are loaded from and saved to, if anywhere.

    Returns:
        The evaluation, and the main model if a fold fitted it on exactly `scheme.training`.

    Raises:
        NoInputsError: The main model has no inputs.
    """
    configs, fold_count = [run_config.config for run_config in run_configs], len(scheme.folds)
    fold_results = [checkpoints.load(configs, index) if checkpoints else {} for index in range(fold_count)]
    jobs = []
    for index, fold in enumerate(scheme.folds):
        unfinished = [config for config in configs if config.name not in fold_results[index]]
        jobs += [
            _FoldJob(
                fold_index=index,
                configs=group,
                training_set=make_training_set(dataset, scheme, index, seed),
                test_cohort=dataset.cohort.take(fold.test),
                main_model_name=configs[0].name,
                importance_sample_size=IMPORTANCE_SAMPLE_SIZE // fold_count,
                is_final=fold.train is scheme.training,
                checkpoints=checkpoints if is_local_executor() else None,  # never on a worker's disk
            )
            for group in _group_by_feature_sets(unfinished, fold.train)
        ]
    pending_counts = Counter(job.fold_index for job in jobs)

    def record_result(job: _FoldJob, job_result: _FoldJobResult) -> None:
        fold_results[job.fold_index] |= job_result.results
        if checkpoints and not job.checkpoints:
            for config in job.configs:
                if config.name in job_result.results:
                    checkpoints.save(config, job.fold_index, job_result.results[config.name])
        pending_counts[job.fold_index] -= 1
        if not pending_counts[job.fold_index]:
            log.info("Validated fold %d of %d.", job.fold_index + 1, fold_count)

    job_results = map_jobs(_FoldJob.run, jobs, "Validating", parallel=scheme.training.is_small, on_finish=record_result)
    runs, diagnostics = [], []
    for run_config in run_configs:
        name = run_config.config.name
        if all(name in results for results in fold_results):
            runs.append(_merge_folds(dataset, scheme, run_config, [results[name] for results in fold_results]))
        else:
            message = f"{name} was skipped, because this study has none of its inputs."
            diagnostics.append(Diagnostic(Code.MODEL_SKIPPED, message))
    final_predictor = next((result.final_predictor for result in job_results if result.final_predictor), None)
    return Evaluation(dataset, scheme, runs, seed, diagnostics), final_predictor


def make_training_set(dataset: Dataset, scheme: ValidationScheme, fold_index: int | None, seed: int) -> TrainingSet:
    """Create the training set of one fold, or of the final model.

    The final model gets the same seed however it was validated, so that `folds=0` gives the same model.

    Args:
        dataset: The data and the cohort.
        scheme: The folds.
        fold_index: Index into `scheme.folds`, or None for the final model.
        seed: The seed from which the training set's own is derived.

    Returns:
        A training set with an empty feature cache.
    """
    cohort, seed_index = scheme.training, 0
    if fold_index is not None and scheme.folds[fold_index].train is not scheme.training:
        cohort, seed_index = scheme.folds[fold_index].train, fold_index + 1
    return TrainingSet(dataset.task, dataset.records.read_schema, cohort, spawn_seed(seed, 1, seed_index))


def estimate_importance(
    predictor: Predictor, cohort: Cohort, sample_size: int = IMPORTANCE_SAMPLE_SIZE
) -> dict[str, float]:
    """Return each variable's permutation importance to `predictor`, on `sample_size` random rows of `cohort`."""
    shuffled_rows = np.random.default_rng(0).permutation(len(cohort))
    sample = cohort.take(np.sort(shuffled_rows[: max(sample_size, _MIN_IMPORTANCE_SAMPLE_SIZE)]))
    return compute_permutation_importance(predictor, predictor.ensemble.build_features(sample), 0, sample.weight)


class _FoldJobResult(NamedTuple):
    results: dict[str, FoldResult]
    """By model name. A model that has no inputs is absent."""
    final_predictor: Predictor | None


@dataclass(frozen=True)
class _FoldJob:
    """The models that share feature sets, on one fold."""

    fold_index: int
    configs: list[ModelConfig]
    training_set: TrainingSet
    test_cohort: Cohort
    main_model_name: str
    importance_sample_size: int
    is_final: bool
    checkpoints: Checkpoints | None

    def run(self) -> _FoldJobResult:
        training_set = replace(self.training_set, feature_cache={})  # a copy, so that features are freed with the job
        # Features are built before timing starts, or their cost would be charged to the first model that uses them.
        feature_sets = _collect_feature_sets(self.configs, training_set.cohort)
        featurizers = [training_set.get_features(feature_set)[0] for feature_set in feature_sets]
        test_features = {}
        if self.test_cohort.is_small:
            test_features = {
                featurizer.feature_set: featurizer.transform(self.test_cohort) for featurizer in featurizers
            }
        results, final_predictor = {}, None
        for config in self.configs:
            is_main = config.name == self.main_model_name
            try:
                results[config.name], predictor = self._evaluate_model(config, training_set, test_features)
            except NoInputsError:
                if is_main:
                    raise
                continue
            if self.is_final and is_main:
                final_predictor = predictor
            if self.checkpoints:
                self.checkpoints.save(config, self.fold_index, results[config.name])
        return _FoldJobResult(results, final_predictor)

    def _evaluate_model(
        self, config: ModelConfig, training_set: TrainingSet, test_features: dict[FeatureSet, Features]
    ) -> tuple[FoldResult, Predictor]:
        start = time.perf_counter()
        predictor = fit_predictor(training_set, config)
        has_features = predictor.ensemble.featurizers.keys() <= test_features.keys()
        risks = predictor.predict_risks(test_features if has_features else self.test_cohort)
        seconds = time.perf_counter() - start
        importance = {}
        if config.name == self.main_model_name:
            importance = estimate_importance(predictor, self.test_cohort, self.importance_sample_size)
        return FoldResult(risks, seconds, predictor.ensemble.members[0].model.curves, importance), predictor


def _group_by_feature_sets(configs: list[ModelConfig], cohort: Cohort) -> list[list[ModelConfig]]:
    """Group `configs` so that no feature set is used in two groups, and each is therefore built once."""
    groups: list[list[ModelConfig]] = []
    for config in reversed(configs):
        feature_sets = _collect_feature_sets([config], cohort)
        overlapping = [group for group in groups if _collect_feature_sets(group, cohort) & feature_sets]
        groups = [[config, *chain(*overlapping)], *(group for group in groups if group not in overlapping)]
    return groups


def _collect_feature_sets(configs: Sequence[ModelConfig], cohort: Cohort) -> set[FeatureSet]:
    return {spec.settings.get_feature_set() for config in configs for spec in list_model_specs(config, cohort)}


def _merge_folds(
    dataset: Dataset, scheme: ValidationScheme, run_config: RunConfig, results: list[FoldResult]
) -> OutOfFoldPredictions:
    risks = np.full((len(dataset.cohort), len(dataset.task.outputs)), np.nan)
    importance: dict[str, float] = {}
    for fold, result in zip(scheme.folds, results, strict=True):
        risks[fold.test] = result.risks
        for variable, risk_change in result.importance.items():
            importance[variable] = importance.get(variable, 0) + risk_change / len(results)
    return OutOfFoldPredictions(
        run_config.config.name,
        risks,
        run_config.kind,
        seconds=sum(result.seconds for result in results),
        config=run_config.config,
        curves=results[0].curves if results else [],
        importance=importance,
    )
