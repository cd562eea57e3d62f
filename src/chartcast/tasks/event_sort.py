"""Sorting events into the total order of a `History`."""

from collections.abc import Callable

import numpy as np
import polars as pl

from chartcast.core.history import (
    EventArrays,
    EventFile,
    History,
    Variable,
    VariableKind,
    get_birth_times,
    sort_variables,
)
from chartcast.core.records import EventShard, Records
from chartcast.core.time import ALWAYS

type KindRefiner = Callable[[list[Variable]], list[Variable]]

_ROW_BATCH_SIZE = 1 << 16
_NULL_CATEGORY = 2**31 - 1  # higher than the index of any real category
# Indexed by the two lowest bits of a variable key: 2 * is_static + has_no_number.
_BASIC_KINDS = (VariableKind.MEASUREMENT, VariableKind.CODE, VariableKind.FACT, VariableKind.CATEGORY)


def build_history(records: Records, refine_kinds: KindRefiner) -> History:
    """Sort the events of all patients.

    Args:
        records: The parsed tables.
        refine_kinds: Assigns the kinds of variable that the events alone do not determine.

    Returns:
        The history, in memory for one shard and on disk for several.
    """
    birth_times = get_birth_times(records.patients)
    if len(records.shards) == 1:
        return History(*_sort_shard(records.shards[0], refine_kinds), birth_times)
    return History(*EventFile.write(_sort_shard(shard, refine_kinds) for shard in records.shards), birth_times)


def _sort_shard(shard: EventShard, refine_kinds: KindRefiner) -> tuple[list[Variable], EventArrays]:
    events = shard.events.load_frame()
    variables, variable = _encode_variables(events, refine_kinds)
    segment, time, known_at, number = _map_batches(_extract_columns, events)
    segment -= 2 * shard.patients.start
    bounds = np.append(0, np.cumsum(np.bincount(segment, minlength=2 * len(shard.patients))))
    order = _compute_stable_order(segment, known_at, variable, time, number)
    del segment
    for column in (time, known_at, variable, number):
        column[:] = column[order]  # in place, so that only one column at a time exists twice
    return variables, EventArrays(bounds, time, known_at, variable, number)


def _compute_stable_order(*sort_keys: np.ndarray) -> np.ndarray:
    """Return the stable lexicographic order of the rows. NaN values are equal to each other."""
    frame = pl.DataFrame({str(index): sort_key for index, sort_key in enumerate(sort_keys)})
    return frame.select(pl.arg_sort_by(frame.columns, maintain_order=True)).to_series().to_numpy()


def _extract_columns(events: pl.DataFrame) -> list[np.ndarray]:
    """Return the segment, time, known_at and number. Patient p has segments 2p (static) and 2p + 1 (timed)."""
    segment = 2 * events["patient"].to_numpy() + events["time"].is_not_null().to_numpy()
    time = _to_filled_array(events["time"], ALWAYS)
    # A result that was stored before it was taken reflects a clock error.
    known_at = np.maximum(time, _to_filled_array(events["known_at"], ALWAYS))
    return [segment, time, known_at, events["number"].to_numpy()]


def _encode_variables(events: pl.DataFrame, refine_kinds: KindRefiner) -> tuple[list[Variable], np.ndarray]:
    """Return the sorted distinct variables, and each event's index into them."""
    (keys,) = _map_batches(_pack_variable_keys, events)
    first_rows = pl.Series(keys).arg_unique().to_numpy()
    first_rows = first_rows[np.argsort(keys[first_rows])]
    distinct_keys = keys[first_rows]
    codes, texts = (events[name].gather(first_rows).to_list() for name in ("code", "text"))
    basic_variables = [
        Variable(code or "", text or "", _BASIC_KINDS[key & 3])
        for code, text, key in zip(codes, texts, distinct_keys.tolist(), strict=True)
    ]
    variables, variable_indices = sort_variables(refine_kinds(basic_variables))
    return variables, variable_indices[np.searchsorted(distinct_keys, keys)]


def _pack_variable_keys(events: pl.DataFrame) -> list[np.ndarray]:
    """Pack each event's code, text and basic kind into one integer."""
    code, text = (
        _to_filled_array(events[name].to_physical(), _NULL_CATEGORY).astype(np.int64) for name in ("code", "text")
    )
    is_static, has_no_number = (events[name].is_null().to_numpy().view(np.uint8) for name in ("time", "number"))
    return [code << 33 | text << 2 | (2 * is_static + has_no_number)]


def _to_filled_array(column: pl.Series, fill_value: int) -> np.ndarray:
    return (column.fill_null(fill_value) if column.has_nulls() else column).to_numpy()


def _map_batches(compute_arrays: Callable[[pl.DataFrame], list[np.ndarray]], events: pl.DataFrame) -> list[np.ndarray]:
    """Apply `compute_arrays` in batches, so that its temporary arrays are small and stay in the CPU cache."""
    arrays: list[np.ndarray] = []
    for start in range(0, max(len(events), 1), _ROW_BATCH_SIZE):
        batches = compute_arrays(events.slice(start, _ROW_BATCH_SIZE))
        arrays = arrays or [np.empty(len(events), batch.dtype) for batch in batches]
        for array, batch in zip(arrays, batches, strict=True):
            array[start : start + len(batch)] = batch
    return arrays
