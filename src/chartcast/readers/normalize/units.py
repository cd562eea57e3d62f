"""Normalize units. Results of one test in different units become separate variables, and are never converted."""

import re
from collections.abc import Sequence

import polars as pl

from chartcast.core.codes import normalize_name
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.records import EventShard
from chartcast.readers.parsers.categorical import MISSING_TOKENS

_NO_DEFAULT_UNIT = ""
"""Stored for a common variable none of whose units is common enough to store. Every unit then differs from it."""


def normalize_unit(text: str) -> str | None:
    """Return the canonical form of the unit in `text`, or None if it is missing."""
    unit = re.sub(r"[ \[\]]", "", normalize_name(text))  # mm[Hg] is mmHg
    return None if unit in MISSING_TOKENS else re.sub("µ|μ|mc(?=g)", "u", unit)


def infer_default_units(shards: Sequence[EventShard]) -> tuple[dict[str, str], dict[str, str]]:
    """Find each variable's default unit, which is the one that most patients in `shards` have.

    Returns:
        The default unit of every variable, and the subset that a model file may store because it rests on at least
        MIN_PATIENTS patients.
    """
    unit_counts, variable_counts = [], []
    for shard in shards:
        measurements = shard.load_all_events().select("patient", "code", "number", "unit").drop_nulls()
        measurements = measurements.select("patient", "code", "unit").unique()
        unit_counts.append(measurements.group_by("code", "unit").len("unit_patients"))
        variable_counts.append(measurements.group_by("code").agg(variable_patients=pl.col("patient").n_unique()))
    variable_totals = pl.concat(variable_counts).group_by("code").sum()
    counts = pl.concat(unit_counts).group_by("code", "unit").sum().join(variable_totals, on="code")
    counts = counts.cast({"code": pl.String, "unit": pl.String})
    counts = counts.sort("code", "unit_patients", "unit", descending=[False, True, False])
    rare_units, stored_units = {}, {}
    for row in counts.unique("code", keep="first", maintain_order=True).iter_rows(named=True):
        if row["unit_patients"] >= MIN_PATIENTS:
            stored_units[row["code"]] = row["unit"]
        elif row["variable_patients"] >= MIN_PATIENTS:
            stored_units[row["code"]] = _NO_DEFAULT_UNIT
        else:
            rare_units[row["code"]] = row["unit"]
    return rare_units | stored_units, stored_units


def separate_other_units(events: pl.DataFrame, default_units: dict[str, str]) -> tuple[pl.DataFrame, dict[str, int]]:
    """Rename the variable of each result that is not in its default unit, as in `labs/urea [mg/dl]`.

    Args:
        events: Events with `unit`, `table` and `row` columns. A result without a unit is in the default one.
        default_units: The default unit of each variable.

    Returns:
        The events, and the number of affected source rows in each table.
    """
    if not default_units:
        return events, {}
    indices = events.select(_has_other_unit(default_units).arg_true()).to_series()
    if indices.is_empty():
        return events, {}
    affected_events = events[indices]
    new_codes = affected_events.select(pl.format("{} [{}]", "code", "unit").cast(pl.Categorical)).to_series()
    codes = events["code"].to_physical().scatter(indices, new_codes.to_physical()).cat.to(new_codes.dtype)
    row_counts = affected_events.group_by("table").agg(pl.col("row").n_unique())
    return events.with_columns(code=codes), dict(row_counts.iter_rows())


def _has_other_unit(default_units: dict[str, str]) -> pl.Expr:
    variables = pl.Series(list(default_units), dtype=pl.Categorical)
    units = pl.Series(list(default_units.values()), dtype=pl.Categorical)
    expected_unit = pl.col("code").replace_strict(variables, units, default=None)
    return ((pl.col("unit") != expected_unit) & pl.col("number").is_not_null()).fill_null(False)
