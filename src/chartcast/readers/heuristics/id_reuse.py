"""Evidence that sites number their patients independently, so that one id stands for several people."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.time import DAY, YEAR

type IdentityKind = Literal["site", "sex", "birth", "age"]

FACT_PREFIX = "fact:"
"""Precedes the name of a column in which a patient can have only one value."""
MIN_REUSED_IDS = 5

_HEADER_PATTERNS: dict[IdentityKind, str] = {
    "site": r"((study|care|treating|recruiting|source|data|admitting|health|gp) ?)?"
    r"(site|hosp(ital)?|cent(er|re|ro)|facility|clinic|institution|inst|practice|prac|trust|provider|campus|location"
    r"|org(ani[sz]ation)?|source|origin|system|database|db|data ?set|cohort|registry|study|region|country)"
    r" ?(id|code|name|no|nbr|num|number|key)?",
    "sex": r"(patient ?)?(sex|gender|(is ?)?(fe)?male)",
    "birth": r"(patient ?)?(dob|yob|born|birth ?(date|year|date ?time|day)?|(date|year) ?of ?birth)",
    "age": r"(patient ?)?age( ?years| at \w+)?",
}
_MIN_FACT_CONFLICT_RATE = 0.25  # two people differ in sex half of the time; recording errors are far rarer
_MIN_REVIVAL_RATE = 0.02
_MIN_CROSS_SITE_RATIO = 5
_MAX_AGE_ERROR_YEARS = 2
_MIN_EXPECTED_SINGLE_SITE_IDS = 8
_MAX_SINGLE_SITE_FRACTION = 0.1
_MIN_ORDERED_FRACTION = 0.9


class IdReuse(NamedTuple):
    """Evidence of reused ids.

    Attributes:
        shared_count: Number of ids that occur at several sites.
        evidence_count: Number of those that `evidence` applies to.
        evidence: A predicate for a message, such as "have another sex at each site".
    """

    shared_count: int
    evidence_count: int
    evidence: str


@lru_cache(maxsize=4096)
def classify_identity_column(header: str) -> IdentityKind | None:
    """Return what the column `header` tells about the identity of a patient, judged by its name, or None."""
    name = normalize_header(header)
    return next((kind for kind, pattern in _HEADER_PATTERNS.items() if re.fullmatch(pattern, name)), None)


def is_identity_column(header: str) -> bool:
    """Return whether the column `header` may hold a site, a sex, a birth or an age."""
    return classify_identity_column(header) is not None


def find_id_reuse(rows: pl.DataFrame, *, has_dates: bool, has_patient_list: bool) -> IdReuse | None:
    """Decide whether the ids that occur at several sites are different people.

    They are if their rows contradict each other between sites, and not within sites. If the rows can neither confirm
    nor contradict that, they are if two sites use the same run of ids.

    Args:
        rows: The rows of one table: the texts `id` and `site`, and any of the texts `visit`, `sex`, `birth` and `age`,
            texts named with FACT_PREFIX, `start` in microseconds, and the Boolean `died`.
        has_dates: Whether `start` is a calendar time, as opposed to an offset from each patient's time zero.
        has_patient_list: Whether another table has exactly one row for each id, which shows that ids are unique.

    Returns:
        The evidence, or None if there is too little.
    """
    rows = rows.drop_nulls(["id", "site"])
    shared_rows = rows.filter(pl.col("site").n_unique().over("id") > 1)
    shared_count = shared_rows["id"].n_unique()
    if shared_count < MIN_REUSED_IDS:
        return None
    rows = rows.sort("id", *(["start"] if "start" in rows else []), maintain_order=True)
    is_confirmed = has_patient_list
    for evidence, (is_conflict, min_rate) in _list_conflicts(rows).items():
        pairs = rows.select("id", is_conflict=is_conflict, is_cross_site=pl.col("site") != pl.col("site").shift())
        pairs = pairs.filter(pl.col("id") == pl.col("id").shift()).drop_nulls()
        cross_site, same_site = pairs.filter("is_cross_site"), pairs.filter(~pl.col("is_cross_site"))
        cross_site_rate, same_site_rate = (
            part["is_conflict"].sum() / max(len(part), 1) for part in (cross_site, same_site)
        )
        conflict_count = cross_site.filter("is_conflict")["id"].n_unique()
        if conflict_count >= MIN_REUSED_IDS and cross_site_rate >= max(
            min_rate, _MIN_CROSS_SITE_RATIO * same_site_rate
        ):
            return IdReuse(shared_count, conflict_count, evidence)
        # Without deaths, the absence of rows after a death confirms nothing.
        sample_size = int(shared_rows["died"].sum()) if min_rate == _MIN_REVIVAL_RATE else len(cross_site)
        is_confirmed |= sample_size >= 2 * MIN_REUSED_IDS and cross_site_rate < min_rate / 2
    if not is_confirmed and (run_length := _measure_shared_run(rows, has_dates=has_dates)):
        return IdReuse(shared_count, run_length, "form a run of ids that two sites both use")
    return None


def _list_conflicts(rows: pl.DataFrame) -> dict[str, tuple[pl.Expr, float]]:
    """Return each way in which a row can contradict the previous row, with the rate that is too high for errors."""
    facts = {}
    if "birth" in rows:
        facts["year of birth"] = pl.col("birth").str.extract(r"((?:18|19|20)\d\d)")
    if "sex" in rows:  # a spelling that only one site uses is not comparable
        facts["sex"] = pl.when(pl.col("site").n_unique().over("sex") > 1).then("sex")
    facts |= {
        f"'{name.removeprefix(FACT_PREFIX)}'": pl.col(name) for name in rows.columns if name.startswith(FACT_PREFIX)
    }
    conflicts = {
        f"have another {name} at each site": (fact != fact.shift(), _MIN_FACT_CONFLICT_RATE)
        for name, fact in facts.items()
    }
    if "start" not in rows:
        return conflicts
    elapsed = pl.col("start").diff()
    if "age" in rows:
        age_change = pl.col("age").cast(pl.Float64, strict=False).diff()
        is_impossible = ~age_change.is_between(-_MAX_AGE_ERROR_YEARS, elapsed / YEAR + _MAX_AGE_ERROR_YEARS)
        conflicts["have ages at two sites that one person cannot have"] = is_impossible, _MIN_FACT_CONFLICT_RATE
    if "died" in rows:
        is_revived = pl.col("died").shift() & ~pl.col("died") & (elapsed > DAY)
        conflicts["die at one site and later appear alive at another"] = is_revived, _MIN_REVIVAL_RATE
    return conflicts


def _measure_shared_run(rows: pl.DataFrame, *, has_dates: bool) -> int:
    """Return how many ids the two largest sites share, if that is nearly all ids in their common range, or else 0.

    Real patients tend to return to the same site, so at least as many have only one site as if each visit chose its
    site at random. Independent numbering leaves far fewer.
    """
    site_sizes = rows.group_by("site").agg(size=pl.col("id").n_unique()).sort("size", "site", descending=True)
    first_site, second_site = site_sizes["site"][:2]
    rows = rows.filter(pl.col("site").is_in([first_site, second_site]))
    row_number, is_first = pl.int_range(pl.len()), pl.col("site") == first_site
    start = pl.col("start") if "start" in rows else pl.lit(None, pl.Int64)
    visit = pl.col("visit") if "visit" in rows else start // DAY if "start" in rows else row_number
    visits = rows.select("id", is_first=is_first, visit=visit, start=start).unique(
        ["id", "is_first", "visit"], keep="first", maintain_order=True
    )
    ids = visits.group_by("id").agg(
        first_count=pl.col("is_first").sum(),
        visit_count=pl.len(),
        delay=pl.col("start").filter(~pl.col("is_first")).min() - pl.col("start").filter("is_first").min(),
    )
    has_first, has_second = pl.col("first_count") > 0, pl.col("first_count") < pl.col("visit_count")
    is_in_range = pl.all_horizontal(
        has_site.cum_max(reverse=reverse) for has_site in (has_first, has_second) for reverse in (False, True)
    )
    ids = ids.sort(pl.col("id").str.len_bytes(), "id").filter(is_in_range)
    first_fraction = pl.col("first_count").sum() / pl.col("visit_count").sum()
    expected_count, observed_count = ids.select(
        expected=(first_fraction ** pl.col("visit_count") + (1 - first_fraction) ** pl.col("visit_count")).sum(),
        observed=(has_first ^ has_second).sum(),
    ).row(0)
    if expected_count < _MIN_EXPECTED_SINGLE_SITE_IDS:
        return 0
    if observed_count > min(expected_count / 4, _MAX_SINGLE_SITE_FRACTION * len(ids)):
        return 0
    # One site that nearly always precedes the other is a referral. Equal dates are two records of one visit.
    delays = ids["delay"].drop_nulls()
    ordered_count = max((delays >= 0).sum(), (delays <= 0).sum()) if has_dates else 0
    return 0 if ordered_count >= _MIN_ORDERED_FRACTION * max(len(delays), 1) else len(ids) - int(observed_count)
