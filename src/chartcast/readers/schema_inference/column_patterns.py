"""Regular expressions for common column names, by role.

Patterns are searched in the output of `normalize_column_name`. Within a role, earlier patterns take precedence.
"""

import re
from collections.abc import Iterable, Sequence

from chartcast.core.time import TimeUnit

EXPLICIT_PATIENT = (
    r"^(patient|subject|person|participant|pat|pt|study) ?(id|no|nbr|num|number|key)?$|^(mrn|usubjid|pid|nhs number)$",
)
PATIENT = (*EXPLICIT_PATIENT, r"^(record ?)?id$", r"^(patient|subject|person).*id$")
PERSON = (r"pid$|person|^(patient|subject) ?(id|no|nbr)$",)
VISIT = (r"^(hadm|visit|encounter|admission|stay|episode|spell) ?(id|no|nbr|num|number|key)?$",)
ID = (r"(^| )(id|no|nbr|key|uuid|mrn|seq num|row ?names?|unnamed.*)$|^index$",)
IDENTIFYING = (r"(^| )((first|last|sur|full|patient) ?name|address|phone|email|post ?code|zip|ssn)( |$)|^name$",)

BIRTH = (r"birth|born|^dob$",)
KNOWN_AT = (r"store|report|entered|verified|resulted|issued|released|recorded",)
END = (r"disch|(^| )(end|stop|out|to|until)( |$)|(end|stop|out)time",)
TIME = (r"chart|collect|taken|sampl|drawn", r"admi|start|onset", r"^(date|time|days?|datetime)$", r"")
OFFSET = (
    r"^(time|t)$|offset$|^(days?|hours?|minutes?|weeks?|months?)( (since|from|after|before) .*)?$|^(study|rel).* day$",
)
INDEX_DATE = (r"index|baseline|predict|landmark", r"enrol|entry|admi|start|diagnos|surg")

ICD_CODE = (r"icd|^(diag|dx)( ?\d+)?$",)
EXPLICIT_CODE = (*ICD_CODE, r"(^| )code$|loinc|item ?id")
CODE = (*EXPLICIT_CODE, r"test|param|analyte|variable|diagnos|drug|medic|event|name")
VERSION = (r"version",)
AMOUNT = (r"dose|amount|quantity",)
EXPLICIT_VALUE = (r"value ?num", r"^(value|result)$")
VALUE = (*EXPLICIT_VALUE, *AMOUNT, r"value|result")
UNIT = (r"(^| )units?$|uom$",)
CATEGORY = (r"(type|source|class|group|category|code)( id)?$",)

DEATH = (r"death|dead|died|deceased|mortality|expire|^dod$",)
OUTCOME = (r"^(outcome|label|target|y|event|status)$", *DEATH, r"discharge ?status|readmi|outcome")
FOLLOW_UP = (r"^fu ?(time|days)|follow|surviv|last (seen|contact|known|alive)|censor|time to|^time$|^tte$|end of",)
SPLIT = (r"^(split|fold|set|partition|train|test)$",)
LEAK = (
    *OUTCOME,
    *FOLLOW_UP,
    r"disch|length of stay|(^| |unit|icu|hosp|hospital)los$|(time|days) in hospital|^actual|cause",
)

_TIME_UNITS: dict[TimeUnit, str] = {
    "days": r"days?",
    "hours": r"hours?|hrs?",
    "minutes": r"minutes?|mins?",
    "weeks": r"weeks?",
    "months": r"months?",
    "years": r"years?|yrs?",
}


def normalize_column_name(name: str) -> str:
    """Return `name` as lower-case words separated by spaces, split at punctuation and camel case."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Return whether any of `patterns` occurs in the normalized `name`."""
    return any(re.search(pattern, normalize_column_name(name)) for pattern in patterns)


def find_best_match(names: Iterable[str], patterns: Sequence[str]) -> str | None:
    """Return the first of `names` that matches the earliest possible of `patterns`, or None."""
    names = list(names)
    return next((name for pattern in patterns for name in names if matches_any(name, [pattern])), None)


def has_leak_name(variable: str) -> bool:
    """Return whether `variable`, such as `patients.length_of_stay`, suggests target leakage. Its table is ignored."""
    return matches_any(re.split("[./]", variable, maxsplit=1)[-1], LEAK)


def is_date_time_pair(date_column: str, time_column: str) -> bool:
    """Return whether `date_column` and `time_column` share a stem, as `Collection date` and `Collection time` do."""
    date_stem = re.sub(r"(^| )dt$|date|day", "", normalize_column_name(date_column))
    time_stem = re.sub(r"(^| )tm$|time|hour", "", normalize_column_name(time_column))
    return date_stem.strip() == time_stem.strip()


def infer_time_unit(name: str) -> TimeUnit | None:
    """Return the time unit that is a word of the column `name`, or None."""
    return next((unit for unit, pattern in _TIME_UNITS.items() if matches_any(name, [rf"(^| )({pattern})( |$)"])), None)
