"""The threshold and the rounding of small-cell suppression."""

MIN_PATIENTS = 11
"""Minimum number of patients behind any statistic that is stored or displayed."""
ROUNDING_BASE = 10
"""A published number of patients is a multiple of this."""


def round_count(count: int, rows_per_patient: int = 1) -> int | None:
    """Round a count for publication, so that the result stands for at least `ROUNDING_BASE` numbers of patients.

    The range of a sum or difference of results therefore never lies within 1 to `MIN_PATIENTS - 1`.

    Args:
        count: A number of patients, events or rows.
        rows_per_patient: How much one patient adds to `count`. It scales the threshold and the rounding base.

    Returns:
        0 for 0, None below `MIN_PATIENTS`, and otherwise the nearest multiple of the base that is not below that.
    """
    base = ROUNDING_BASE * rows_per_patient
    if count < MIN_PATIENTS * rows_per_patient:
        return None if count else 0
    return max((count + base // 2) // base, 2) * base
