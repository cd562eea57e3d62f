"""Detection of the lists in a study whose values identify patients, such as the record numbers of an opt-out list."""

import re
from collections.abc import Iterable, Iterator

import polars as pl

from chartcast.core.codes import format_code_prefix, match_code_patterns, normalize_text
from chartcast.core.diagnostics import Location
from chartcast.core.errors import StudyError
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.records import EventShard
from chartcast.core.study import RoleColumn
from chartcast.core.study.value_lists import ListSource, ListUse, ValueList, list_value_lists
from chartcast.readers.data_models.base import TextColumns
from chartcast.readers.parsers.categorical import MISSING_TOKENS, NO_TOKENS, YES_TOKENS, normalize_cell
from chartcast.readers.sources.base import HIDDEN_PREFIX, translate_read_errors
from chartcast.readers.table_resolver import DataInput, TableResolver
from chartcast.tasks.joins import select_shard_coded_events
from chartcast.workflow.dataset import Dataset

_SAMPLE_ROWS = 50_000
"""A source is scanned in full only if a column is near-unique among its first rows."""
_MIN_DISTINCT_FRACTION = 0.5
_MIN_DISTINCT_FRACTION_IF_MULTIVALUED = 0.9
"""Stricter where a person has several values, since many clinical codes are rare in a small cohort."""
_MAX_VALUES_PER_PERSON = 1.5
_BOOLEAN_TOKENS = YES_TOKENS | NO_TOKENS | {"0", "1", "t", "f"}
# A date, or a number such as -1, 999, 99.9 or 99998.
_SENTINEL = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ t].*)?|-.*|\d{1,4}|\d*[.,]\d+|\d?(\d)\2+\d?")


def find_id_lists(dataset: Dataset, data: DataInput) -> frozenset[str]:
    """Find the lists that a model file must omit.

    A list identifies patients if it is on a column of patient or person ids, or if it has a value that fewer than
    MIN_PATIENTS persons hold, in a key column or in a column that is near-unique per person.

    Args:
        dataset: The training data.
        data: What replaced the study's paths when it was read.

    Returns:
        The `ValueList.name` of each such list.

    Raises:
        StudyError: Such a list defines an outcome or the index date, without which the model has no meaning.
    """
    detector = _IdListDetector(dataset, TableResolver(dataset.study, data))
    id_lists = [value_list for value_list in list_value_lists(dataset.study) if detector.is_id_list(value_list)]
    for value_list in id_lists:
        if value_list.use is ListUse.DEFINITION:
            raise StudyError(
                f"{value_list.name} lists codes that identify patients, because nearly every patient has a different "
                f"code in [tables.{value_list.table}]. The model file and the report would disclose them. Record the "
                "event in a column of the data, or under a code that patients share.",
                location=Location(value_list.table),
                key=value_list.key,
            )
    return frozenset(value_list.name for value_list in id_lists)


class _IdListDetector:
    """Tests lists against pairs: frames with the distinct combinations of `person` and normalized `value`."""

    def __init__(self, dataset: Dataset, resolver: TableResolver):
        self._dataset, self._resolver = dataset, resolver
        self._has_id_codes: dict[str, bool] = {}

    def is_id_list(self, value_list: ValueList) -> bool:
        study, records, table = self._dataset.study, self._dataset.records, value_list.table
        if study.is_person_column(table, value_list.column):
            return True
        if table not in (counts.table for counts in records.row_counts):
            return study.is_key_column(table, value_list.column)
        match value_list.source:
            case ListSource.TEXT_ROLE:
                role = RoleColumn(table, value_list.column or "", "text")
                pairs = records.tables[table].select(person="patient", value=pl.col(role.key))
                return self._has_identifying_value(value_list, _normalize_pairs(pairs.lazy()))
            case ListSource.CODED_VALUES:
                pairs = pl.concat(_select_coded_pairs(shard, value_list) for shard in records.shards)
                return self._has_identifying_value(value_list, pairs)
            case ListSource.CODES:
                return self._has_identifying_code(value_list)
            case ListSource.RAW_COLUMN:
                if set(map(normalize_cell, value_list.values)) <= _BOOLEAN_TOKENS:  # saves reading the source again
                    return False
                return any(self._has_identifying_value(value_list, pairs) for pairs in self._read_pairs(value_list))
            case ListSource.ANY_COLUMN:
                # A token applies to every column, so one that is rare in a column of ids is not necessarily an id.
                tokens = [token for token in map(normalize_cell, value_list.values) if _resembles_id(token)]
                return bool(tokens) and any(
                    0 < (pairs["value"] == token).sum() < MIN_PATIENTS
                    for pairs in self._read_pairs(value_list)
                    for token in tokens
                )

    def _has_identifying_value(self, value_list: ValueList, pairs: pl.DataFrame) -> bool:
        if not (self._dataset.study.is_key_column(value_list.table, value_list.column) or self._is_near_unique(pairs)):
            return False
        common_values = pairs.group_by("value").len().filter(pl.col("len") >= MIN_PATIENTS)["value"]
        return bool(set(map(normalize_cell, value_list.values)) - MISSING_TOKENS - set(common_values))

    def _has_identifying_code(self, value_list: ValueList) -> bool:
        table, shards = value_list.table, self._dataset.records.shards
        patterns = [pattern for pattern in value_list.values if "*" not in pattern]
        if not patterns:
            return False
        if table not in self._has_id_codes:
            pairs = _select_code_pairs(shards[0], table)
            # In a table of rare events, such as causes of death, clinical codes may all differ too.
            min_code_count = min(len(shards[0].patients), self._dataset.person_count) / 2
            self._has_id_codes[table] = pairs["value"].n_unique() >= min_code_count and self._is_near_unique(
                pairs, _MIN_DISTINCT_FRACTION_IF_MULTIVALUED
            )
        if not self._has_id_codes[table]:
            return False
        counts = pl.concat(_select_code_pairs(shard, table) for shard in shards).group_by("value").len()
        common_codes = counts.filter(pl.col("len") >= MIN_PATIENTS)["value"]
        return not all(match_code_patterns(common_codes, table, [pattern]).any() for pattern in patterns)

    def _is_near_unique(self, pairs: pl.DataFrame, min_fraction: float = _MIN_DISTINCT_FRACTION) -> bool:
        holder_counts = pairs.group_by("value").len()["len"].sort()[:-1]  # the most common may be a placeholder
        if len(holder_counts) < MIN_PATIENTS - 1:
            return False
        if pairs.height > _MAX_VALUES_PER_PERSON * pairs["person"].n_unique():
            min_fraction = _MIN_DISTINCT_FRACTION_IF_MULTIVALUED
        ids_per_person = self._dataset.cohort.rows["patient"].n_unique() / max(self._dataset.person_count, 1)
        return len(holder_counts) * max(ids_per_person, 1) >= min_fraction * int(holder_counts.sum())

    def _read_pairs(self, value_list: ValueList) -> Iterator[pl.DataFrame]:
        """Yield the pairs of the list's column, or of every column, before `where`, if it may identify patients."""
        study, table = self._dataset.study, value_list.table
        config = study.tables[table]
        source = self._resolver.open_table(table, config.required_columns)
        columns = TextColumns(source)
        person = pl.concat_str(map(columns.get, config.patient_columns), separator="\0")
        for name in [value_list.column] if value_list.column else _list_flat_columns(columns.schema.items()):
            rows = source.frame.lazy().select(person=person, value=columns.get(name))
            with translate_read_errors(source.name):
                is_key_column = study.is_key_column(table, name)
                if is_key_column or self._is_near_unique(_normalize_pairs(rows.head(_SAMPLE_ROWS))):
                    pairs = _normalize_pairs(rows)
                    if is_key_column or self._is_near_unique(pairs):
                        yield pairs


def _resembles_id(token: str) -> bool:
    return sum(map(str.isdigit, token)) >= 3 and not _SENTINEL.fullmatch(token)


def _list_flat_columns(schema: Iterable[tuple[str, pl.DataType]]) -> list[str]:
    return [
        name
        for name, dtype in schema
        if not (name.startswith(HIDDEN_PREFIX) or dtype.is_nested() or dtype in (pl.Object, pl.Binary))
    ]


def _normalize_pairs(rows: pl.LazyFrame) -> pl.DataFrame:
    value = normalize_text(pl.col("value").cast(pl.String)).str.strip_suffix(".0")
    return rows.drop_nulls().unique().with_columns(value=value).unique().collect(engine="streaming")


def _select_coded_pairs(shard: EventShard, value_list: ValueList) -> pl.DataFrame:
    events = select_shard_coded_events(shard, value_list.table, value_list.codes)
    value = pl.coalesce(pl.col("text").cast(pl.String), pl.col("number").cast(pl.String))
    return _normalize_pairs(events.lazy().select(person="patient", value=value))


def _select_code_pairs(shard: EventShard, table: str) -> pl.DataFrame:
    pairs = shard.events.load_frame().select(person="patient", value="code").unique()
    pairs = pairs.with_columns(pl.col("value").cast(pl.String))
    return pairs.filter(pl.col("value").str.starts_with(format_code_prefix(table)))
