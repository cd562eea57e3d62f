"""The text that describes a risk task in a report: methods sentences and limitations."""

from collections.abc import Iterator

from chartcast.core.cohort import Cohort, Status
from chartcast.core.diagnostics import Count, Diagnostic, Severity
from chartcast.core.reason_codes import Code
from chartcast.core.study import PredictionTimeConfig, RiskTaskConfig
from chartcast.core.text import join_with_and
from chartcast.core.time import describe_duration, parse_duration


def describe_prediction_time(config: PredictionTimeConfig) -> str:
    """Return the prediction times of `config` as a phrase such as "30 days after time zero"."""
    index_date = "time zero"
    if config.column:
        index_date = f"the time in '{config.column}'"
    elif config.first:
        index_date = f"the first record of {', '.join(config.first)}"
    elif config.each_visit:
        index_date = "the end of each visit"
    elif config.on:
        index_date = f"a calendar date ({join_with_and(config.on)} in training)"
    if not any(map(parse_duration, config.after)):
        return f"at {index_date}"
    return f"{join_with_and(map(describe_duration, config.after))} after {index_date}"


def iterate_method_sentences(config: RiskTaskConfig, *, has_delayed_entry: bool) -> Iterator[str]:
    """Yield the sentences that define the outcomes of `config` and how their follow-up is handled."""
    yield f"Predictions were made {describe_prediction_time(config.predict_at)}."
    for name in config.predicted_outcomes:
        yield _describe_outcome(config, name)
        if prevalence := config.outcomes[name].prevalence:
            yield f"Cases and controls were weighted to a population prevalence of {prevalence * 100:g}%."
    if config.horizons:
        yield (
            "Outcomes were counted strictly after the prediction time, within "
            f"{join_with_and(map(describe_duration, config.horizons))}. Censoring was handled by modelling "
            "discrete-time hazards; a partly observed interval was weighted by its exposure."
        )
    if has_delayed_entry:
        yield "A patient whose observation started after the prediction time was at risk from then (delayed entry)."
    if config.missing_times == "weight":
        yield (
            "Patients with a missing time were excluded, and the others were weighted by the inverse probability of "
            "complete times among patients with the same outcomes."
        )


def iterate_limitations(config: RiskTaskConfig, cohort: Cohort) -> Iterator[Diagnostic]:
    """Yield the assumptions about censoring, entry and sampling that the estimates on `cohort` rest on."""
    status, time = cohort.outcomes
    if config.horizons and (time[status == Status.CENSORED] < max(map(parse_duration, config.horizons))).any():
        message = (
            "Some patients were censored before the horizon. The metrics assume that censoring is independent of the "
            "outcome given the predicted risk."
        )
        yield Diagnostic(Code.CENSORING_ASSUMPTION, message, Severity.LIMITATION)
    if (is_late := cohort.entry > 0).any():
        patient_count = Count("patients", cohort.rows["group"].filter(is_late).n_unique())
        yield Diagnostic(
            Code.DELAYED_ENTRY,
            t"{patient_count} patients came under observation after the prediction time, and count from their entry. "
            t"The estimates assume that the time of entry is independent of the outcome.",
            Severity.LIMITATION,
            key="task.delayed_entry",
        )
    for name, outcome in config.outcomes.items():
        if outcome.prevalence:
            message = (
                f"Risks and metrics are weighted to a stated prevalence of {outcome.prevalence * 100:g}% for {name}. "
                "They assume that it is correct, and that cases and controls are each a random sample, without "
                "matching. Counts of patients and events are not weighted."
            )
            yield Diagnostic(
                Code.SAMPLING_WEIGHTS, message, Severity.LIMITATION, key=f"task.outcomes.{name}.prevalence"
            )
    if config.missing_times == "weight" and "weight" in cohort.rows:
        message = (
            "Patients with a missing time are represented by weighting those with the same outcomes. The estimates "
            "assume that, given the outcomes, times are missing at random."
        )
        yield Diagnostic(Code.SAMPLING_WEIGHTS, message, Severity.LIMITATION, key="task.missing_times")


def _describe_outcome(config: RiskTaskConfig, name: str) -> str:
    outcome, competing_events = config.outcomes[name], config.list_competing_events(name)
    source = f"column '{outcome.event or outcome.time}' of"
    if outcome.codes or outcome.next_row:
        source = f"the codes {', '.join(outcome.codes)} in" if outcome.codes else "the next row of"
    competing = f", with {join_with_and(competing_events)} as a competing risk" if competing_events else ""
    return f"The outcome '{name}' came from {source} the {outcome.table} table{competing}."
