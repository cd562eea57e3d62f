"""The Medical Event Data Standard (MEDS): event shards under data/, and their metadata."""

from dataclasses import replace
from pathlib import Path
from typing import override

import polars as pl

from chartcast.core.reason_codes import RejectReason
from chartcast.core.study.table import TableLocation
from chartcast.readers.data_models.base import UNDATED_DEATH, DataModel, TextColumns
from chartcast.readers.sources import open_source
from chartcast.readers.sources.base import REJECT_REASON_COLUMN, TableSource

BIRTH_CODE = "MEDS_BIRTH"
DEATH_CODE = "MEDS_DEATH"
SPLITS_PATH = "metadata/subject_splits.parquet"
CODES_PATH = "metadata/codes.parquet"
_SHARD_PATTERN = "data/**/*.parquet"


class Meds(DataModel):
    """Partitions the MEDS event stream into the tables `patients`, `deaths` and `events`."""

    @override
    def matches_root(self) -> bool:
        shard = next(Path(self.root).glob(_SHARD_PATTERN), None)
        if shard is None:
            return False
        return {"subject_id", "time", "code"} <= set(TextColumns(self._open_path(shard.absolute())).schema)

    @override
    def open_table(self, name: str) -> TableSource:
        if not any(Path(self.root).glob(_SHARD_PATTERN)):
            raise self._make_absent_error(f"MEDS shards ({_SHARD_PATTERN})")
        shards = replace(self._open_path(_SHARD_PATTERN), name="data/")
        if name != "splits":
            return shards
        splits = self._open_path(SPLITS_PATH)
        subject_ids = shards.frame.lazy().select(TextColumns(shards)["subject_id"].unique()).collect().to_series()
        has_no_events = ~TextColumns(splits)["subject_id"].is_in(subject_ids.implode())
        reason = pl.when(has_no_events).then(pl.lit(RejectReason.SUBJECT_WITHOUT_EVENTS.value))
        return replace(splits, frame=splits.frame.lazy().with_columns(reason.alias(REJECT_REASON_COLUMN)))

    @override
    def derive_columns(self, name: str, source: TableSource) -> TableSource:
        columns = TextColumns(source)
        if name == "splits" or not columns.schema:
            return columns.with_columns(patient=columns["subject_id"])
        code_prefix = columns["code"].str.split("//").list.first()
        is_birth, is_death = code_prefix.eq_missing(BIRTH_CODE), code_prefix.eq_missing(DEATH_CODE)
        is_static = columns["time"].is_null() & ~is_death
        # Each row passes exactly one filter.
        filters = {"patients": is_static | is_birth, "deaths": is_death, "events": ~(is_static | is_birth | is_death)}
        columns = TextColumns(replace(source, frame=source.frame.lazy().filter(filters[name])))
        if name == "deaths":
            return columns.with_columns(patient=columns["subject_id"], time=columns["time"].fill_null(UNDATED_DEATH))
        return columns.with_columns(
            patient=columns["subject_id"],
            code=pl.when(~is_birth).then("code"),
            value=pl.coalesce(columns.get("numeric_value"), columns.get("text_value")),
            unit=columns.get("unit"),
            **({"birth": pl.when(is_birth).then("time")} if name == "patients" else {}),
        )

    @override
    def open_dictionary(self, name: str) -> TableSource | None:
        if not (Path(self.root) / CODES_PATH).exists():
            return None
        columns = TextColumns(self._open_path(CODES_PATH))
        return columns.with_columns(title=columns.get("description"))

    def _open_path(self, path: str | Path) -> TableSource:
        return open_source(path, Path(self.root), "events", TableLocation(), is_data_model_table=True)
