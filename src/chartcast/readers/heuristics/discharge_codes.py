"""Evidence that codes which are assigned at discharge carry the time of the admission."""

import re
from dataclasses import astuple, dataclass

import polars as pl

from chartcast.core.time import DAY

MAX_ASSUMED_VISIT_LENGTH = 14 * DAY
"""The length of a visit whose end is not in the data."""

_CARE_EVENT_NAME = re.compile(
    r"drug|medicat|medicine|prescri|symptom|complaint|triage|history|allerg|vaccin|immuni|vital"
    r"|(?<![a-z])(meds?|rx|atc|orders?|labs?|tests?)(?![a-z])",
    re.IGNORECASE,
)
_BILLING_NAME = re.compile(r"icd|diag|drg|(?<![a-z])dx", re.IGNORECASE)
_MIN_VISITS = 10
_MIN_FRACTION_AT_BOUNDARY = 0.8
_MIN_FRACTION_AT_EXACT_START = 0.25


@dataclass(frozen=True)
class CodeTiming:
    """Counts of the codes that are dated within visits. Counts of disjoint sets of patients can be added.

    Attributes:
        code_count: Codes dated within a visit.
        start_count: Those dated at its start, to the precision of the two times.
        exact_start_count: Those that equal a start which has a time of day.
        end_count: Those dated on the day of its end. In a same-day visit, that is also its start.
        leaked_visit_count: Visits with a code that is dated at the start and known at the prediction time.
    """

    code_count: int = 0
    start_count: int = 0
    exact_start_count: int = 0
    end_count: int = 0
    leaked_visit_count: int = 0

    def __add__(self, other: CodeTiming) -> CodeTiming:
        return CodeTiming(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def is_backdated(self) -> bool:
        """Whether too many codes are at the start or the end of their visit for that to be when they were recorded."""
        return self.leaked_visit_count >= _MIN_VISITS and (
            max(self.start_count, self.end_count) >= _MIN_FRACTION_AT_BOUNDARY * self.code_count
            or self.exact_start_count >= _MIN_FRACTION_AT_EXACT_START * self.code_count
        )


def may_hold_discharge_codes(table_name: str, code_columns: tuple[str, ...]) -> bool:
    """Return False if `table_name` or `code_columns` denote care that is recorded as it is given, such as drugs."""
    names = " ".join([table_name, *code_columns])
    return bool(_BILLING_NAME.search(names)) or not _CARE_EVENT_NAME.search(names)


def measure_code_timing(codes: pl.DataFrame, visits: pl.DataFrame, *, has_dates: bool) -> CodeTiming:
    """Compare the times of codes with the starts of their visits. All times are in microseconds.

    Args:
        codes: `patient`, the bounds `time` and `latest_time` of each code's time, and `known_at`.
        visits: `patient`, `start`, `end` and `predict_at`, the latest prediction time before the discharge.
        has_dates: Whether times are calendar times, as opposed to offsets.
    """
    time, start = pl.col("time"), pl.col("start")
    codes = codes.sort("latest_time").join_asof(
        visits.sort("start"), left_on="latest_time", right_on="start", by="patient", check_sortedness=False
    )
    is_at_start, is_at_exact_start = time <= start, pl.lit(False)
    if has_dates:
        is_at_start |= (start % DAY == 0) & (time < start + DAY)
        is_at_exact_start = (time == start) & (start % DAY != 0)
    is_leaked = is_at_start & (pl.col("known_at") <= pl.col("predict_at"))
    counts = codes.filter(time <= pl.col("end")).select(
        code_count=pl.len(),
        start_count=is_at_start.sum(),
        exact_start_count=is_at_exact_start.sum(),
        end_count=((time // DAY == pl.col("end") // DAY) & (time % DAY == 0)).sum(),
        leaked_visit_count=pl.struct("patient", "start").filter(is_leaked).n_unique(),
    )
    return CodeTiming(**counts.row(0, named=True))
