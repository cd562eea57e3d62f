"""The public functions. Each runs a workflow and returns a result that can be saved with its report."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from chartcast.core.cluster import use_cluster
from chartcast.core.diagnostics import Diagnostic, Parameter, Severity, log_diagnostics
from chartcast.core.errors import ParameterError
from chartcast.core.progress import log
from chartcast.core.study import Study
from chartcast.core.study.study import to_study
from chartcast.predictor import Predictor
from chartcast.predictor.omitted_lists import VALIDATION_USES, check_omitted_lists
from chartcast.readers.table_resolver import DataInput
from chartcast.results import ComparisonResult, ExternalValidationResult, TrainResult
from chartcast.workflow.audit import Audit
from chartcast.workflow.checkpoints import Checkpoints
from chartcast.workflow.cross_validation import cross_validate, make_training_set
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.evaluation import RunConfig
from chartcast.workflow.external_sampling import check_sampling_design, remove_sampling_design
from chartcast.workflow.external_validation import adapt_study, validate_externally
from chartcast.workflow.fingerprints import (
    CohortFingerprints,
    Fingerprints,
    find_fingerprints,
    locate_fingerprints,
    register_fingerprints,
)
from chartcast.workflow.fit import fit_predictor
from chartcast.workflow.id_lists import find_id_lists
from chartcast.workflow.input_discovery import find_input_paths
from chartcast.workflow.metric_tables import get_metric_tables_class
from chartcast.workflow.model_config import make_model_config
from chartcast.workflow.paper_experiments import get_paper_fold_count, make_suite
from chartcast.workflow.resolution_ablation import list_resolution_configs
from chartcast.workflow.training_overlap import exclude_training_patients
from chartcast.workflow.validation_splits import make_validation_scheme


def train(
    study: Study | str | Path,
    model: str | None = None,
    *,
    data: DataInput = None,
    folds: int | None = None,
    seed: int = 0,
    cluster: str | None = None,
    shared: str | Path | None = None,
) -> TrainResult:
    """Validate a model on held-out patients, then fit it on all training patients.

    Args:
        study: A study, or the path of its TOML file.
        model: The name of the model, such as "trees". Defaults to `name` under the study's `[model]`, or else "auto".
            If `[model]` names another model, only the settings that all models share apply.
        data: Replaces the study's paths: a directory, or a mapping from table names to files or to Polars or pandas
            frames.
        folds: The number of cross-validation folds, or 0 to fit without validating. Defaults to the study's
            `[validation]`. If that has `test` or `cut`, only its training patients are cross-validated.
        seed: A non-negative seed for the splits and the fits.
        cluster: The address of a Dask scheduler whose workers do the fitting. By default it is done in this process.
        shared: With `cluster`, a directory that all workers see at the same path, for data that exceeds memory.

    Returns:
        The fitted model, and its metrics and predictions for held-out patients. No result file is written until `save`.

    Raises:
        ChartcastError: A parameter, the study or the data is invalid, or the cohort is too small.
    """
    _validate_split_parameters(folds, seed)
    study_path, study = study, to_study(study)
    if model:  # a [model] section without a name configures whichever model is requested
        make_model_config(study.model_copy(update={"model": {}}), model)  # an unknown name is not the study's fault
        study = study.model_copy(update={"model": {"name": model} | study.model})
    config, tables_class = make_model_config(study, model), get_metric_tables_class(study)
    with use_cluster(cluster, shared):
        dataset, id_lists = _load_training_dataset(study, data)
        diagnostics = _log_dataset(dataset, Severity.INFO)
        scheme = make_validation_scheme(dataset, folds, seed)
        baselines = tables_class.list_baseline_configs(study) if scheme.folds else []
        run_configs = [RunConfig(config), *baselines, *list_resolution_configs(study, config)]
        evaluation, predictor = cross_validate(dataset, scheme, run_configs, seed)
        if predictor is None:
            log.info("Fitting on all %s training patients.", f"{scheme.training.rows['patient'].n_unique():,}")
            predictor = fit_predictor(make_training_set(dataset, scheme, None, seed), config)
        predictor = replace(predictor, id_lists=id_lists)
        register_fingerprints(predictor, Fingerprints((CohortFingerprints.compute(dataset, scheme.training),)))
    log_diagnostics(evaluation.diagnostics)
    inputs = find_input_paths(study, data, study_path)
    return TrainResult(tables_class(evaluation), diagnostics, predictor, _inputs=inputs)


def compare(
    study: Study | str | Path,
    models: Sequence[str] = (),
    *,
    suite: str | None = None,
    data: DataInput = None,
    folds: int | None = None,
    seed: int = 0,
    checkpoint_directory: str | Path | None = None,
    cluster: str | None = None,
    shared: str | Path | None = None,
) -> ComparisonResult:
    """Evaluate several models on the same folds, with paired tests. No final model is fitted.

    Args:
        study: A study, or the path of its TOML file.
        models: The names of the models. The first is the reference of the paired differences.
        suite: Instead of `models`, a paper's experiment: "hybrid" or "time-lstm". It uses the paper's number of folds,
            unless `folds` is given or the study splits by a column, a date or a site.
        data: Replaces the study's paths: a directory, or a mapping from table names to files or to Polars or pandas
            frames.
        folds: The number of cross-validation folds, at least 2. Defaults to the study's `[validation]`.
        seed: A non-negative seed for the splits and the fits.
        checkpoint_directory: A directory for checkpoints of finished folds, from which the same call resumes after an
            interruption. Saving the result deletes the checkpoints, and no other file.
        cluster: The address of a Dask scheduler whose workers do the fitting. By default it is done in this process.
        shared: With `cluster`, a directory that all workers see at the same path, for data that exceeds memory.

    Returns:
        Each model's metrics, paired differences and predictions for held-out patients.

    Raises:
        ChartcastError: Both or neither of `models` and `suite` are given, no patients are held out, another parameter,
            the study or the data is invalid, or the cohort is too small.
    """
    _validate_split_parameters(folds, seed)
    study_path, study = study, to_study(study)
    if isinstance(models, str):
        models = [name.strip() for name in models.split(",")]
    if bool(models) == bool(suite):
        raise ParameterError(
            t"Exactly one of {Parameter('models')} and {Parameter('suite')} is required, got "
            t"{'both' if suite else 'neither'}."
        )
    configs = [make_model_config(study, model) for model in dict.fromkeys(models)]
    if suite:
        study = _with_paper_folds(study, get_paper_fold_count(suite))
    with use_cluster(cluster, shared):
        dataset, _ = _load_training_dataset(study, data)
        diagnostics = _log_dataset(dataset, Severity.INFO)
        scheme = make_validation_scheme(dataset, folds, seed)
        if not scheme.folds:
            message = t"A comparison requires held-out patients, so {Parameter('folds')} must be 2 or more, got 0."
            raise ParameterError(message, key="validation.folds" if folds is None else None)
        experiment = make_suite(suite, study, scheme.training) if suite else None
        configs = experiment.configs if experiment else configs
        checkpoints = (
            Checkpoints.create(Path(checkpoint_directory), dataset, scheme, configs[0], seed)
            if checkpoint_directory
            else None
        )
        evaluation, _ = cross_validate(dataset, scheme, [RunConfig(config) for config in configs], seed, checkpoints)
    log_diagnostics(evaluation.diagnostics)
    tables, inputs = get_metric_tables_class(study)(evaluation), find_input_paths(study, data, study_path)
    return ComparisonResult(tables, diagnostics, experiment, checkpoints, _inputs=inputs)


def validate(
    model: Predictor | str | Path,
    data: DataInput = None,
    *,
    study: Study | str | Path | None = None,
    as_of: str | date | None = None,
    recalibrate: bool = False,
    fingerprints: str | Path | None = None,
    full_cohort: bool = False,
    cluster: str | None = None,
    shared: str | Path | None = None,
) -> ExternalValidationResult:
    """Validate a trained model externally, on data from another site or period.

    Patients that the model learned from are excluded. They are recognized by the fingerprints that `train` keeps.
    Without these, the result states that the overlap is unknown.

    Args:
        model: A trained model, or the path of its file.
        data: The external tables: a directory, or a mapping from table names to files or to Polars or pandas frames.
            Required unless `study` gives their paths.
        study: A study, or its path, that describes the external tables if they differ from the training tables. Its
            outcomes, horizons, look-back and prediction times must be the model's.
        as_of: The date up to which the external outcomes are complete. Required if follow-up ended on a fixed date in
            training and `study` is not given.
        recalibrate: Whether to also fit and cross-validate a logistic recalibration (Platt scaling) on this data.
        fingerprints: The private/fingerprints.safetensors that was saved with the model. By default it is looked for
            beside the model file. A model that was trained in this process needs none.
        full_cohort: States that the data is not a sample, so that the study's `prevalence` and `weight` do not apply.
        cluster: The address of a Dask scheduler whose workers do the work. By default it is done in this process.
        shared: With `cluster`, a directory that all workers see at the same path, for data that exceeds memory.

    Returns:
        The metrics and predictions on the external data, the data drift, and the recalibrated model if requested.

    Raises:
        ChartcastError: A parameter, the model file, the study or the data is invalid, or the cohort is too small.
    """
    predictor = model if isinstance(model, Predictor) else load(model)
    site_study = predictor.with_study(to_study(study) if study else None, data).study
    check_omitted_lists(site_study, VALIDATION_USES)
    training_fingerprints = find_fingerprints(predictor, fingerprints)
    training_prevalences = {} if study or full_cohort else site_study.prevalences
    if full_cohort or not study:
        site_study = remove_sampling_design(site_study, keep_weight=not full_cohort)
    with use_cluster(cluster, shared):
        site_study = adapt_study(site_study, predictor.read_schema, as_of, is_site_study=bool(study))
        dataset = Dataset.load(site_study, data, predictor.read_schema)
        external = exclude_training_patients(dataset, training_fingerprints)
        check_sampling_design(external.dataset, training_prevalences)
        # A saved model did not learn how rows are lost in this data, so here a loss is a warning.
        study_diagnostics = predictor.diagnose_site_study(site_study) if study else []
        log_diagnostics(study_diagnostics)
        diagnostics = [*study_diagnostics, *_log_dataset(external.dataset, Severity.WARNING)]
        validation = validate_externally(predictor, external, recalibrate=recalibrate)
    log_diagnostics(validation.evaluation.diagnostics)
    tables = get_metric_tables_class(site_study)(validation.evaluation)
    inputs = find_input_paths(site_study, data, study, predictor.path, locate_fingerprints(predictor, fingerprints))
    return ExternalValidationResult(
        tables, diagnostics, predictor, validation.drift, validation.recalibrated, _inputs=inputs
    )


def check(study: Study | str | Path, data: DataInput = None) -> Audit:
    """Read the data and select the cohort, without training a model.

    Args:
        study: A study, or the path of its TOML file.
        data: Replaces the study's paths: a directory, or a mapping from table names to files or to Polars or pandas
            frames.

    Returns:
        The data quality checks, such as `diagnostics`, `variables` and `leaks`. Their counts are exact, and they can
        contain patient ids.

    Raises:
        ChartcastError: The study or the data is invalid.
    """
    study = to_study(study)
    make_model_config(study)  # validates the [model] section
    return Audit(_load_training_dataset(study, data)[0])


def load(path: str | Path, *, prefiltered: bool = False) -> Predictor:
    """Load a trained model.

    Args:
        path: A model file, such as the model.chartcast of a saved result.
        prefiltered: States that new data is already filtered by the lists of patients, such as an opt-out list, that
            the file omits. Otherwise such a model requires a `study` with those lists.

    Returns:
        The model, ready to `predict`.

    Raises:
        ChartcastError: The file is missing, damaged or of an unsupported format version.
    """
    return Predictor.load(path, prefiltered=prefiltered)


def _validate_split_parameters(folds: int | None, seed: int) -> None:
    if folds is not None and (folds < 0 or folds == 1):
        raise ParameterError(t"{Parameter('folds')} must be 2 or more, or 0 to fit without validating, got {folds}.")
    if seed < 0:
        raise ParameterError(t"{Parameter('seed')} must not be negative, got {seed}.")


def _load_training_dataset(study: Study, data: DataInput) -> tuple[Dataset, frozenset[str]]:
    """Return the data, and the names of the study's lists that identify patients."""
    check_omitted_lists(study)
    dataset = Dataset.load(study, data)
    return dataset, find_id_lists(dataset, data)


def _log_dataset(dataset: Dataset, data_loss_severity: Severity) -> list[Diagnostic]:
    """Log and return the diagnostics of the data, before any training starts."""
    for counts in dataset.records.row_counts:
        log.info("%s: used %s of %s rows.", counts.source, f"{counts.used:,}", f"{counts.read:,}")
    last_step = dataset.attrition[-1]
    log.info("The cohort has %s rows of %s patients.", f"{last_step.rows_left:,}", f"{last_step.patients_left:,}")
    diagnostics = dataset.list_diagnostics(data_loss_severity)
    log_diagnostics(diagnostics)
    return diagnostics


def _with_paper_folds(study: Study, fold_count: int) -> Study:
    """Replace a random split by the paper's cross-validation. A split by a column, a date or a site is kept."""
    validation = study.validation.model_copy(update={"folds": fold_count, "holdout": None})
    return study.model_copy(update={"validation": validation})
