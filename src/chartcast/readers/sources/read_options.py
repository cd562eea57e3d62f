"""Options for opening a source, and header detection."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from chartcast.core.codes import normalize_header
from chartcast.core.study.table import DictionaryConfig, TableLocation
from chartcast.readers import limits
from chartcast.readers.sources.base import HIDDEN_PREFIX

MAX_HEADER_SEARCH_ROWS = 50


@dataclass(frozen=True)
class ReadOptions:
    """What a format reader needs to know about a table.

    Attributes:
        table_name: Name of the table in the study, or in the export of a data model.
        location: Study keys that select and decode the rows.
        requested_columns: Columns that the study names. Empty while a study is being drafted.
        is_data_model_table: Whether a data model chose the location. The user then controls only `data.path`.
    """

    table_name: str
    location: TableLocation
    requested_columns: Sequence[str] = ()
    is_data_model_table: bool = False

    @property
    def _section(self) -> str:
        return f"tables.{self.table_name}" + (".dictionary" if isinstance(self.location, DictionaryConfig) else "")

    def qualify_key(self, key: str) -> str:
        """Return the full study key that controls the location's `key`, such as `tables.labs.sheet`."""
        return "data.path" if self.is_data_model_table else f"{self._section}.{key}"

    def format_advice(self, *keys: str, verb: str = "Set") -> str:
        """Return a sentence that starts with `verb` and names the section of the study in which to edit `keys`."""
        if self.is_data_model_table:
            return "Check 'path' under [data]."
        return f"{verb} {' or '.join(map(repr, keys))} under [{self._section}]."

    def count_requested_columns(self, row: Sequence[Any]) -> int:
        """Return how many of the requested column names are cells of `row`."""
        return len(set(map(normalize_header, self.requested_columns)) & {normalize_header(str(cell)) for cell in row})

    def find_header_index(self, rows: Sequence[Sequence[Any]]) -> int:
        """Return the index of the header in `rows`, which may start with title rows.

        The header is the row with the most requested column names. If no row has one, it is the first nearly full row.
        """
        rows = rows[:MAX_HEADER_SEARCH_ROWS]
        match_counts = [self.count_requested_columns(row) for row in rows]
        if any(match_counts):
            return match_counts.index(max(match_counts))
        cell_counts = [sum(bool(str(cell).strip()) for cell in row) for row in rows]
        if not any(cell_counts):
            return 0
        modal_count = Counter(filter(None, cell_counts)).most_common(1)[0][0]
        min_count = min(modal_count, max(max(cell_counts) - 1, 3))
        return next(index for index, count in enumerate(cell_counts) if count >= min_count)


def make_column_names(header: Sequence[Any], source_name: str) -> list[str]:
    """Make the unique column names that a frame requires.

    Args:
        header: Cells of the header row.
        source_name: Name of the source in the error for too many columns.

    Returns:
        One name for each cell. An empty cell gets a hidden name. Duplicates differ only in trailing spaces, so a
        study that requests one is still reported as ambiguous.
    """
    limits.check_column_count(len(header), source_name)
    names = [str(cell).strip() or f"{HIDDEN_PREFIX}{index}" for index, cell in enumerate(header)]
    total_counts, running_counts = Counter(names), Counter[str]()
    for index, name in enumerate(names):
        if total_counts[name] > 1:
            running_counts[name] += 1
            names[index] = name + " " * running_counts[name]
    return names
