"""Read code descriptions from dictionaries. The code remains the variable name, since two tests may share a title."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from chartcast.core.codes import format_code_prefix
from chartcast.core.errors import attribute_errors_to
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.records import EventShard
from chartcast.core.storage.spill_store import SpillStore
from chartcast.core.study import TableConfig
from chartcast.readers.data_models.base import TextColumns
from chartcast.readers.parsers.codes import build_versioned_code, parse_code_versions, parse_codes
from chartcast.readers.raw.raw_table import RawTable
from chartcast.readers.sources.base import TableSource
from chartcast.readers.table_resolver import TableResolver

_MAX_DESCRIPTION_LENGTH = 120


def read_code_descriptions(
    resolver: TableResolver, table_names: Iterable[str], shards: Sequence[EventShard]
) -> dict[str, str]:
    """Read the descriptions that a model file may store.

    Args:
        resolver: Locates each table's dictionary.
        table_names: The tables that were read.
        shards: All events. Only variables that at least MIN_PATIENTS patients have are described.

    Returns:
        The description of each variable, by name.
    """
    configs, dictionaries = resolver.study.tables, {}
    for name in table_names:
        with attribute_errors_to(name):
            if configs[name].code and (source := resolver.open_dictionary(name)):
                dictionaries[name] = source
    if not dictionaries:
        return {}
    common_variables = _find_common_variables(shards)
    descriptions: dict[str, str] = {}
    for name, source in dictionaries.items():
        with attribute_errors_to(name):
            descriptions |= _read_dictionary(name, configs[name], source, common_variables)
    return descriptions


def _read_dictionary(name: str, config: TableConfig, source: TableSource, variables: pl.DataFrame) -> dict[str, str]:
    dictionary, version_column = config.dictionary, config.code_version
    code_column = (dictionary.code or config.code[0]) if dictionary else "code"
    title_columns = dictionary.title if dictionary else ("title",)

    # A vocabulary has millions of codes, so most are filtered out by a coarse key before any is parsed.
    used_code = pl.col("code").cast(pl.String).str.strip_prefix(format_code_prefix(name)).str.replace(r"^icd\d+:", "")
    used_keys = variables.select(_to_coarse_key(used_code)).to_series()
    is_candidate = _to_coarse_key(TextColumns(source).get(code_column)).is_in(used_keys.implode())
    raw_table = RawTable(
        name,
        config.model_copy(update={"code": (), "code_separator": None}),  # these keys describe the table itself
        replace(source, frame=source.frame.lazy().filter(is_candidate)),
        SpillStore(),
        required_columns=[code_column, *title_columns],
        optional_columns=[version_column] if version_column else [],
    )
    titles = [raw_table[column].parse_rows(lambda text: text or None, pl.String) for column in title_columns]
    description = pl.concat_str(titles, separator=", ", ignore_nulls=True)
    columns = {"code": parse_codes(raw_table[code_column]), "description": description}
    if version_column and version_column in raw_table:
        entries = raw_table.select_columns(**columns, version=parse_code_versions(raw_table[version_column]))
        entries = entries.with_columns(build_versioned_code(name))
    else:
        entries = raw_table.select_columns(**columns)
    entries = entries.filter(pl.col("description") != "").join(variables, on="code", how="semi")
    # A description that was typed for one patient could disclose anything about them, so the mode is used.
    most_common = pl.col("description").mode().min().str.head(_MAX_DESCRIPTION_LENGTH)
    return dict(entries.group_by(pl.col("code").cast(pl.String)).agg(most_common).sort("code").iter_rows())


def _find_common_variables(shards: Sequence[EventShard]) -> pl.DataFrame:
    shard_counts = (shard.events.load_frame().select("code", "patient").group_by("code").n_unique() for shard in shards)
    patient_counts = pl.concat(shard_counts).group_by("code").sum()
    return patient_counts.filter(pl.col("patient") >= MIN_PATIENTS)


def _to_coarse_key(code: pl.Expr) -> pl.Expr:
    return code.str.to_lowercase().str.replace_all(r"[\W0]", "")
