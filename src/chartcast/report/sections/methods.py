"""The methods section, generated from what was run."""

from collections import Counter
from enum import Enum

from chartcast.core.privacy import ROUNDING_BASE
from chartcast.core.text import join_with_and
from chartcast.core.time import describe_duration, format_duration
from chartcast.core.versions import get_library_versions
from chartcast.predictor import ModelSpec
from chartcast.report.blocks import ReportParagraph, ReportSection, SectionId
from chartcast.report.context import ReportContext
from chartcast.report.suppression import format_count, format_row_count
from chartcast.workflow.model_config import AUTO, describe_model


class MethodsTopic(Enum):
    """Identifies a paragraph of the methods in cross-references. The value is its heading."""

    PARTICIPANTS = "Participants"
    OUTCOME = "Outcome"
    PREDICTORS = "Predictors"
    MODEL = "Model"
    VALIDATION = "Validation"
    SOFTWARE = "Software"


def build_methods_section(context: ReportContext) -> ReportSection:
    """Return one paragraph about `context` for each `MethodsTopic`."""
    libraries = ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    texts = {
        MethodsTopic.PARTICIPANTS: _describe_participants(context),
        MethodsTopic.OUTCOME: context.dataset.task.describe_outcomes(),
        MethodsTopic.PREDICTORS: _describe_predictors(context),
        MethodsTopic.MODEL: f"{_describe_models(context)} {_describe_class_balance(context)}",
        MethodsTopic.VALIDATION: _describe_validation(context),
        MethodsTopic.SOFTWARE: f"The analysis used {libraries}, with seed {context.evaluation.seed}.",
    }
    return ReportSection(SectionId.METHODS, [ReportParagraph(text, topic.value) for topic, text in texts.items()])


def _describe_participants(context: ReportContext) -> str:
    task, dataset = context.study.task, context.dataset
    criteria = [rule.name + (" (which looks ahead)" if rule.looks_ahead else "") for rule in task.include]
    if task.min_visits:
        criteria.append(f"at least {task.min_visits} visits so far")
    if task.washout:
        criteria.append(f"{describe_duration(task.washout)} of earlier observation")
    rows, persons = format_row_count(len(dataset.cohort), dataset.person_count), format_count(dataset.person_count)
    sentences = [
        f"The cohort had {rows} rows (prediction times) in {persons} patients.",
        f"The inclusion criteria were: {join_with_and(criteria)}." if criteria else "There were no inclusion criteria.",
        "The sample was all eligible patients in the export; no sample size was calculated in advance.",
        f"To protect patients, counts were rounded to {ROUNDING_BASE} patients, and rates follow the rounded counts.",
    ]
    return " ".join(sentences)


def _describe_predictors(context: ReportContext) -> str:
    static_columns, timed_tables, sentences = list[str](), [], []
    for name, table in context.study.tables.items():
        if table.is_static and not table.known_at:
            static_columns += table.input_columns
        elif table.input_columns:
            timed_tables.append(name)
    if static_columns:
        sentences.append(f"These static variables were treated as known at baseline: {join_with_and(static_columns)}.")
    if timed_tables:
        lookback = context.study.task.lookback
        window = f", and no older than {describe_duration(lookback)}" if lookback else ""
        sentences.append(
            f"Records from {join_with_and(timed_tables)} were used only if known by the prediction time{window}."
        )
    if context.predictor:
        featurizer = next(iter(context.predictor.ensemble.featurizers.values()))
        numeric_count, code_count = len(featurizer.vocabulary.numbers), len(featurizer.vocabulary.codes)
        sentences.append(f"The model uses {numeric_count} numeric variables and {code_count} codes or categories.")
        if featurizer.grid:
            bins = featurizer.time_bins
            sentences.append(f"Time series were averaged in {bins.bin_count} bins of {format_duration(bins.width)}.")
    sentences.append(
        "Numeric variables were centered on the median, scaled robustly and compressed in the tails. No patient was "
        "excluded for missing values. Tree models split on missingness, and the other kinds of model use median "
        "imputation with measurement counts or missing indicators."
    )
    return " ".join(sentences)


def _describe_models(context: ReportContext) -> str:
    if context.predictor:
        member_counts = Counter(member.spec for member in context.predictor.ensemble.members)
        # The members of a linear model are averaged into one, so their number is not stored.
        descriptions = [
            _describe_spec(spec) + (f", averaged over {count} members" if count > 1 else "")
            for spec, count in member_counts.items()
        ]
        text = f"The model was {'; '.join(descriptions)}."
        if context.predictor.name == AUTO:
            text += " The candidate models were weighted by stacking, on held-out training patients."
    else:
        descriptions = [
            f"{run.name}: {_describe_spec(run.config.spec)}" for run in context.evaluation.runs if run.config
        ]
        text = f"The models were {'; '.join(descriptions)}."
    return (
        f"{text} Each member held out a fifth of the training patients as a validation set, which was used for early "
        "stopping and for Platt scaling (logistic recalibration), shrunk towards the identity."
    )


def _describe_spec(spec: ModelSpec) -> str:
    overrides = ", ".join(f"{key} = {value}" for key, value in spec.settings.model_dump(exclude_defaults=True).items())
    return describe_model(spec.name) + (f" ({overrides})" if overrides else " with default hyperparameters")


def _describe_class_balance(context: ReportContext) -> str:
    weighting = "Rows had their sampling weights." if context.is_weighted else "Classes were not weighted."
    if (limit := context.evaluation.find_negative_limit()) is None:
        return f"{weighting} Classes were not resampled."
    return (
        f"{weighting} Where boosted trees had over {limit:,} rows without an event, those rows were "
        "randomly downsampled, and the odds were corrected for the sampling rate."
    )


def _describe_validation(context: ReportContext) -> str:
    if not context.evaluation.is_validated:
        return "The model was not validated."
    tables, sentences = context.tables, [f"{context.tables.design_description}."]
    if not context.is_saved_model:
        group = context.study.validation.group
        sentences.append(
            f"No person{f' (by {group.column})' if group else ''} was in both training and test data, and all "
            "preprocessing, model selection and fitting used training patients only."
        )
        training_count, test_count = tables.count_split_persons()
        if training_count < context.dataset.person_count:
            training_size, test_size = format_count(training_count), format_count(test_count)
            sentences.append(f"The training set had {training_size} patients, and the test set {test_size}.")
    if tables.uses_ipcw:
        sentences.append(
            "Metrics were adjusted for censoring by inverse probability of censoring weights (IPCW), from the "
            "Kaplan-Meier estimate within strata of the main model's predicted risk, so that censoring may depend on "
            "that risk. No estimate is given for a subset in which too few patients were followed to the horizon."
        )
    if context.dataset.cohort.entry.any():
        sentences.append("Patients with delayed entry (left truncation) were at risk only from their entry.")
    if context.is_weighted:
        sentences.append("Metrics and curves used the sampling weights. Counts describe the sample, without weights.")
    if tables.has_site_summary:
        sentences.append(
            "Metrics and paired differences were computed within each site, and summarized by random-effects "
            "meta-analysis (Paule-Mandel, with Hartung-Knapp intervals), on the logit scale for proportions and the "
            "log scale for observed/expected. Sites with few events were merged within each fold. Intervals within a "
            "site were computed as follows."
        )
    if tables.uses_delong:
        sentences.append(
            "Confidence intervals and tests used DeLong's method for the AUROC, and a bootstrap of patients for other "
            "metrics."
        )
    else:
        sentences.append(
            "Confidence intervals and paired tests used a cluster bootstrap, which resamples patients with all their "
            "rows."
        )
    return " ".join(sentences)
