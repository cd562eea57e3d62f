"""Stable codes for diagnostics, rejected rows, parse notes and cohort exclusions. docs/diagnostics.md lists them."""

from enum import StrEnum
from typing import NamedTuple, Self


class Code(StrEnum):
    """Identifies the kind of a diagnostic. Values are public and never change meaning."""

    # Errors in the request
    INVALID_PARAMETER = "invalid-parameter"
    INVALID_REQUEST = "invalid-request"
    INVALID_STUDY = "invalid-study"
    STUDY_MISMATCH = "study-mismatch"
    BIASED_FOLLOW_UP = "biased-follow-up"
    AMBIGUOUS_STUDY = "ambiguous-study"
    UNMATCHED_PATTERN = "unmatched-pattern"
    ID_LIST_OMITTED = "id-list-omitted"
    # Errors in the data
    AMBIGUOUS_TIME = "ambiguous-time"
    AMBIGUOUS_ID = "ambiguous-id"
    INCOMPLETE_OUTCOME = "incomplete-outcome"
    FILE_CHANGED = "file-changed"
    MISSING_TABLE = "missing-table"
    MISSING_COLUMN = "missing-column"
    AMBIGUOUS_SOURCE = "ambiguous-source"
    UNREADABLE_FILE = "unreadable-file"
    INVALID_VALUE = "invalid-value"
    AMBIGUOUS_VALUE = "ambiguous-value"
    CONFLICTING_VALUES = "conflicting-values"
    ID_MISMATCH = "id-mismatch"
    TIME_AXIS_MISMATCH = "time-axis-mismatch"
    LIMIT_EXCEEDED = "limit-exceeded"
    INSUFFICIENT_COHORT = "insufficient-cohort"
    NO_INPUTS = "no-inputs"
    # Errors in a model
    INVALID_MODEL_FILE = "invalid-model-file"
    UNSUPPORTED_FORMAT = "unsupported-format"
    TRAINING_DIVERGED = "training-diverged"
    INVALID_PREDICTION = "invalid-prediction"
    # Errors in the environment
    OUTPUT_EXISTS = "output-exists"
    STORAGE_FAILURE = "storage-failure"
    MISSING_EXTRA = "missing-extra"
    INVALID_SETUP = "invalid-setup"
    CLUSTER_FAILURE = "cluster-failure"
    SERVER_FAILURE = "server-failure"
    # Findings about the data
    ROWS_REJECTED = "rows-rejected"
    ROWS_INTERPRETED = "rows-interpreted"
    LIKELY_LEAK = "likely-leak"
    COLLINEAR_INPUTS = "collinear-inputs"
    UNUSED_TABLE = "unused-table"
    UNUSED_INPUT = "unused-input"
    RECORDS_AFTER_DEATH = "records-after-death"
    # Findings about the cohort and the evaluation
    FEW_EVENTS = "few-events"
    LOOK_AHEAD_RULE = "look-ahead-rule"
    EVENTS_AFTER_FOLLOW_UP = "events-after-follow-up"
    MODEL_SKIPPED = "model-skipped"
    TRAINING_COHORT_REUSED = "training-cohort-reused"
    NO_EXTERNAL_VALIDATION = "no-external-validation"
    OVERLAP_UNKNOWN = "overlap-unknown"
    SHORT_FOLLOW_UP = "short-follow-up"
    SITE_HETEROGENEITY = "site-heterogeneity"
    SAMPLING_WEIGHTS = "sampling-weights"
    DELAYED_ENTRY = "delayed-entry"
    OUTCOME_ORDER = "outcome-order"
    IMPLAUSIBLE_AUROC = "implausible-auroc"
    MISCALIBRATION = "miscalibration"
    CENSORING_ASSUMPTION = "censoring-assumption"
    CODING_PATTERNS = "coding-patterns"
    # Findings about new data
    SCALE_MISMATCH = "scale-mismatch"
    MISSING_VARIABLES = "missing-variables"
    RENAMED_VARIABLES = "renamed-variables"
    UNKNOWN_INPUTS = "unknown-inputs"
    # Findings about the run
    UNKNOWN_OUTCOMES_OMITTED = "unknown-outcomes-omitted"
    NO_COMPILE_CACHE = "no-compile-cache"
    UNENCRYPTED_HTTP = "unencrypted-http"


class _DescribedCode(StrEnum):
    """A stable value with a description for display. Code compares members, never descriptions."""

    description: str

    def __new__(cls, value: str, description: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.description = value, description
        return member


class RejectReason(_DescribedCode):
    """Why a row of a source table is not used."""

    FILTERED = "filtered", "filtered out by 'where'"
    IGNORED_CODE = "ignored-code", "code is listed in 'ignore'"
    EMPTY_ROW = "empty-row", "empty row"
    REPEATED_FACTS = "repeated-facts", "repeats the patient's static facts"
    DUPLICATE_ROW = "duplicate-row", "duplicate of an earlier row"
    NO_PATIENT_ID = "no-patient-id", "no patient id"
    NO_ORDER = "no-order", "no order"
    NO_TIME = "no-time", "no time"
    NO_KNOWN_AT = "no-known-at", "no 'known_at'"
    NO_CODE = "no-code", "no code"
    NO_TEXT = "no-text", "no text"
    NO_VALUE = "no-value", "no value"
    UNREADABLE_TIME = "unreadable-time", "unreadable 'time'"
    UNREADABLE_KNOWN_AT = "unreadable-known-at", "unreadable 'known_at'"
    UNREADABLE_END = "unreadable-end", "unreadable 'end'"
    UNREADABLE_VALUE = "unreadable-value", "unreadable value"
    END_BEFORE_START = "end-before-start", "ends before it starts"
    UNKNOWN_VISIT = "unknown-visit", "visit id is not in the visits table"
    OPEN_VISIT = "open-visit", "visit has not ended"
    NOT_PERFORMED = "not-performed", "status says that it did not happen"
    DO_NOT_PERFORM = "do-not-perform", "order not to give the drug"
    SUBJECT_WITHOUT_EVENTS = "subject-without-events", "subject has no events"
    LATER_OBSERVATION_PERIOD = "later-observation-period", "not the first observation period"

    @property
    def loses_data(self) -> bool:
        """False where the study asked for the rejection, or the row held nothing new."""
        return self not in {self.FILTERED, self.IGNORED_CODE, self.EMPTY_ROW, self.REPEATED_FACTS}


class ParseNote(_DescribedCode):
    """How a used row was interpreted."""

    UNREADABLE_AS_MISSING = "unreadable-as-missing", "unreadable value treated as missing"
    OTHER_UNIT = "other-unit", "value in another unit, treated as a separate variable"
    DEFAULT_UNIT = "default-unit", "no unit, so the test's most common unit is assumed"
    DEFAULT_KNOWN_AT = "default-known-at", "no 'known_at', so known at its time"
    ANNOTATED_NUMBER = "annotated-number", "number with a bound, a flag or a unit"
    MIDNIGHT_AS_DATE = "midnight-as-date", "00:00 is a placeholder, so read as a date"
    TIME_AS_DATE = "time-as-date", "time of day dropped, because the model was trained on dates"
    OUTCOME_ONLY = "outcome-only", "code is listed in 'ignore', so not an input"
    OPEN_VISIT_OUTCOME = "open-visit-outcome", "visit has not ended, so not an input"
    TEXT_AMONG_NUMBERS = "text-among-numbers", "text in a numeric column"
    UNMATCHED_VISIT = "unmatched-visit", "visit id is not in the visits table, so known at its time"

    @property
    def loses_data(self) -> bool:
        """True where the row's value does not reach its variable."""
        return self in {self.UNREADABLE_AS_MISSING, self.OTHER_UNIT}


class ExclusionReason(_DescribedCode):
    """Why a patient or a prediction time is not in the cohort. Descriptions appear in the `note` column."""

    NO_INDEX_DATE = "no-index-date", "no {index}"
    NO_VISIT = "no-visit", "no visit"
    NOT_DISCHARGED = "not-discharged", "not yet discharged"
    IN_HOSPITAL = "in-hospital", "in hospital at that time"
    OUTSIDE_TRAINED_RANGE = (
        "outside-trained-range",
        "too far from when the model was trained to predict ({offsets} after the index date)",
    )
    GAP_TOO_LONG = "gap-too-long", "too long after the last visit: the model was trained on gaps up to {max_gap}"
    AFTER_EXPORT = "after-export", "prediction time is after the export's date"
    NOT_LISTED = "not-listed", "not in the table of patients"
    UNKNOWN_OBSERVATION_START = "unknown-observation-start", "start of observation is unknown"
    BEFORE_OBSERVATION = "before-observation", "not yet under observation"
    WASHOUT = "washout", "observed for less than the washout of {washout}"
    TOO_FEW_VISITS = "too-few-visits", "fewer than {min_visits} visits so far"
    INELIGIBLE = "ineligible", "ineligible: {rule}"
    DEAD = "dead", "dead at the prediction time"
    PRIOR_EVENT = "prior-event", "already had {outcome}"
    NOT_AT_RISK = "not-at-risk", "no longer at risk of {outcome}"
    NO_FOLLOW_UP = "no-follow-up", "no follow-up after the prediction time"
    UNKNOWN_OUTCOME = "unknown-outcome", "outcome is unknown"
    UNKNOWN_EVENT_TIME = "unknown-event-time", "time of {outcome} is unknown"
    IMPRECISE_TIME = "imprecise-time", "times in {table} are less precise than in training"
    IN_TRAINING = "in-training", "among the training patients"
    PAGE_LIMIT = "page-limit", "the page scores the latest {count} times"

    def describe(self, **details: object) -> Exclusion:
        """Return this reason with its description, in which `details` fill the placeholders."""
        return Exclusion(self, self.description.format(**details))


class Exclusion(NamedTuple):
    """An exclusion reason with the details of one study, such as the name of the inclusion rule."""

    reason: ExclusionReason
    description: str
