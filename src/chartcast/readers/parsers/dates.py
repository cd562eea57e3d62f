"""Parse calendar dates in common formats, and detect the order of day, month and year."""

import re
from collections.abc import Iterable
from datetime import date
from functools import lru_cache

from chartcast.core.study.table import DateFormat

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, len(name))
}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? *")
_COMPONENT = re.compile(r"(\d+)(?:st|nd|rd|th)?|([a-z]+)")
_DATE_SHAPE = re.compile(r"[a-z\d]+(?:[-/., ]+[a-z\d]+){0,2}\.?")
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_COMPONENT_ORDERS: dict[DateFormat | None, str] = {"day-first": "dmy", "month-first": "mdy", "year-first": "ymd"}


@lru_cache(maxsize=1 << 16)
def list_date_candidates(text: str) -> dict[DateFormat | None, int]:
    """Return the dates that `text` could mean, as days since 1970.

    A text whose order is evident has its one date under the key None. Any other has a date under each format in which
    it is valid. The result is empty if `text` is not a date.
    """
    components = _split_components(text)
    if len(components) != 3:
        return {}
    month_name_indices = [index for index, component in enumerate(components) if component.isalpha()]
    orders = _COMPONENT_ORDERS
    if len(components[0]) == 4 and components[0].isdigit():
        orders = {None: "ymd"}
    elif month_name_indices:
        orders = {None: "mdy" if month_name_indices == [0] else "dmy"}
    epoch_days = {date_format: _to_epoch_day(components, order) for date_format, order in orders.items()}
    return {date_format: epoch_day for date_format, epoch_day in epoch_days.items() if epoch_day is not None}


def has_two_digit_year(text: str) -> bool:
    """Return whether `text` is a date whose year has two digits."""
    return bool(list_date_candidates(text)) and not re.search(r"\d{4}", text)


def find_order_evidence(texts: Iterable[str]) -> dict[DateFormat, str]:
    """Return, for day-first and for month-first, the first of `texts` that is valid in that order but not the other."""
    evidence: dict[DateFormat, str] = {}
    for text in texts:
        valid_orders = [order for order in list_date_candidates(text) if order and order != "year-first"]
        if len(valid_orders) == 1:
            evidence.setdefault(valid_orders[0], text)
    return evidence


def is_likely_year_first(texts: Iterable[str]) -> bool:
    """Return whether `texts` seem to start with a two-digit year.

    `20-03-04` is also valid as 20 March, but a column has more distinct days than distinct years.
    """
    candidates = [
        _split_components(text)
        for text in texts
        if has_two_digit_year(text) and "year-first" in list_date_candidates(text)
    ]
    distinct_first, distinct_last = ({components[index] for components in candidates} for index in (0, 2))
    return len(distinct_last) >= 10 and len(distinct_last) > 2 * len(distinct_first)


def is_partially_converted(texts: Iterable[str]) -> bool:
    """Return whether a spreadsheet seems to have swapped day and month in some of `texts`.

    A spreadsheet set to the other order converts the dates up to the 12th, wrongly, and leaves the rest as text.
    """
    all_candidates = [candidates for candidates in map(list_date_candidates, texts) if candidates]
    converted_dates = [
        date.fromordinal(candidates[None] + _EPOCH_ORDINAL) for candidates in all_candidates if None in candidates
    ]
    has_ambiguous_text = any("day-first" in candidates and "month-first" in candidates for candidates in all_candidates)
    return len(converted_dates) >= 5 and not has_ambiguous_text and all(value.day <= 12 for value in converted_dates)


def _split_components(text: str) -> list[str]:
    text = _WEEKDAY.sub("", text.lower())
    if len(text) == len("20200304") and text.isdigit():
        return [text[:4], text[4:6], text[6:]]
    return [number or name for number, name in _COMPONENT.findall(text)] if _DATE_SHAPE.fullmatch(text) else []


def _to_epoch_day(components: list[str], order: str) -> int | None:
    """Return the days since 1970 for `components` in an `order` such as "dmy", or None if they are no valid date."""
    year, month, day = components[order.index("y")], components[order.index("m")], components[order.index("d")]
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        full_year = int(year) if len(year) == 4 else int(year) + (1900 if int(year) >= 69 else 2000)  # the POSIX pivot
        return date(full_year, _MONTH_NUMBERS.get(month) or int(month), int(day)).toordinal() - _EPOCH_ORDINAL
    except ValueError, OverflowError:
        return None
