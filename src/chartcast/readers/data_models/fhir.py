"""FHIR R4 as bundles, single resources or bulk NDJSON. Only the extension of a file name matters."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.progress import log
from chartcast.core.reason_codes import Code
from chartcast.readers import limits
from chartcast.readers.data_models.base import DataModel, TextColumns
from chartcast.readers.data_models.fhir_resources import (
    COMMON_UNREAD_TYPES,
    FLATTENERS,
    TABLE_COLUMNS,
    ReferenceResolver,
    Resource,
    flatten_concept,
)
from chartcast.readers.sources.base import FILE_COLUMN, TableSource
from chartcast.readers.sources.compression import read_blocks, split_name
from chartcast.readers.sources.dataframes import build_series, concatenate_frames
from chartcast.readers.sources.files import is_hidden

type _LocatedResource = tuple[str, Resource, ReferenceResolver]
"""A resource, preceded by its position for messages, such as "export.ndjson, line 2"."""

_ROW_BATCH_SIZE = 50_000
_DETECTION_SAMPLE_SIZE = 20
_EXTENSIONS = (".json", ".ndjson", ".jsonl")
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[]{}"))
_MALFORMED_RESOURCE_ERRORS = (AttributeError, TypeError, KeyError, IndexError, ValueError)


class Fhir(DataModel):
    """Reads all resources in one pass, and flattens them into tables."""

    @override
    def matches_root(self) -> bool:
        paths = self._list_files()[:_DETECTION_SAMPLE_SIZE]
        return any(b'"resourceType"' in next(read_blocks(path, limit_line_length=False), b"") for path in paths)

    @override
    def open_table(self, name: str) -> TableSource:
        if self._tables["patients"].is_empty():
            raise self._make_absent_error("FHIR Patient resources")
        return TableSource(f"FHIR {name}", self._tables[name])

    @override
    def derive_columns(self, name: str, source: TableSource) -> TableSource:
        # Rows passed in memory may omit a column, as a resource may omit an element.
        columns = TextColumns(source)
        omitted = [column for column in ("visit", "version", "unit", "issued") if column not in columns.schema]
        return columns.with_columns(**{column: columns.get(column) for column in omitted})

    @override
    def open_dictionary(self, name: str) -> TableSource | None:
        return self.open_table(name)

    def _list_files(self) -> list[Path]:
        root = Path(self.root)
        paths = [root] if root.is_file() else sorted(root.rglob("*"))
        return [path for path in paths if split_name(path)[1] in _EXTENSIONS and not is_hidden(path)]

    @cached_property
    def _tables(self) -> dict[str, pl.DataFrame]:
        builders = {name: _FrameBuilder(columns) for name, columns in TABLE_COLUMNS.items()}
        medications = _FrameBuilder(("code",))
        unread_counts = Counter[str]()
        for path in self._list_files():
            for position, resource, resolver in _read_resources(path):
                resource_type = str(resource.get("resourceType"))
                try:
                    if resource_type == "Medication":
                        reference = f"Medication/{resolver.get_id(resource)}"
                        medications.add_row(flatten_concept(resource.get("code")) | {"id": reference})
                    elif resource_type in FLATTENERS:
                        for name, row in FLATTENERS[resource_type](resource, resolver):
                            builders[name].add_row(row | {"id": resource.get("id"), FILE_COLUMN: path.name})
                    else:
                        # `resourceType` may hold any text, so only known names reach the log.
                        unread_counts[resource_type if resource_type in COMMON_UNREAD_TYPES else "of other types"] += 1
                except _MALFORMED_RESOURCE_ERRORS:
                    raise _make_malformed_error(position, resource_type) from None
        if unread_counts:
            summary = ", ".join(f"{count:,} {name}" for name, count in unread_counts.most_common())
            log.info("FHIR resources that are not read: %s.", summary)
        tables = {name: builder.build_frame() for name, builder in builders.items()}
        tables["drugs"] = tables["drugs"].with_columns(_resolve_medication_codes(medications.build_frame()))
        return tables


def _resolve_medication_codes(medications: pl.DataFrame) -> pl.Expr:
    """Replace each `Medication/id` in the column `code` with the code of that Medication."""
    code = pl.col("code").cast(pl.String)
    codes_by_reference = dict(medications.select("id", "code").cast(pl.String).rows())
    resolved = None
    if codes_by_reference:
        resolved = code.replace_strict(codes_by_reference, default=None, return_dtype=pl.String)
    return pl.when(code.str.starts_with("Medication/")).then(resolved).otherwise(code).alias("code")


class _FrameBuilder:
    """Converts rows to frames in batches, since Python values take many times the memory of a frame."""

    def __init__(self, columns: tuple[str, ...]):
        self._columns = ("id", FILE_COLUMN, *columns)
        self._rows: list[dict[str, Any]] = []
        self._frames: list[pl.DataFrame] = []

    def add_row(self, row: dict[str, Any]) -> None:
        if not {list, dict}.isdisjoint(map(type, row.values())):
            raise TypeError("expected a primitive value, got an array or an object")
        self._rows.append(row)
        if len(self._rows) == _ROW_BATCH_SIZE:
            self._flush_rows()

    def build_frame(self) -> pl.DataFrame:
        self._flush_rows()
        return concatenate_frames(self._frames)

    def _flush_rows(self) -> None:
        columns = [build_series(name, [row.get(name) for row in self._rows]) for name in self._columns]
        self._frames.append(pl.DataFrame(columns))
        self._rows = []


def _read_resources(path: Path) -> Iterator[_LocatedResource]:
    blocks, resolver = read_blocks(path, limit_line_length=False), ReferenceResolver({}, None)
    if split_name(path)[1] == ".json":
        yield from _expand_bundles(_parse_json(b"".join(blocks), path.name), path.name, resolver)
        return
    lines = (line for block in blocks for line in block.splitlines())
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            position = f"{path.name}, line {line_number}"
            yield from _expand_bundles(_parse_json(line, position), position, resolver)


def _expand_bundles(resource: Any, position: str, resolver: ReferenceResolver) -> Iterator[_LocatedResource]:
    if not isinstance(resource, dict) or "resourceType" not in resource:
        return  # such as the manifest of a bulk export
    if resource["resourceType"] != "Bundle":
        yield position, resource, resolver
        return
    try:
        entries = [(entry.get("fullUrl"), entry.get("resource") or {}) for entry in resource.get("entry") or ()]
        targets = {
            url: f"{member.get('resourceType')}/{ReferenceResolver({}, url).get_id(member)}"
            for url, member in entries
            if url
        }
    except _MALFORMED_RESOURCE_ERRORS:
        raise _make_malformed_error(position, "Bundle") from None
    for entry_number, (url, member) in enumerate(entries, start=1):
        yield from _expand_bundles(member, f"{position}, entry {entry_number}", ReferenceResolver(targets, url))


def _make_malformed_error(position: str, resource_type: str) -> DataError:
    """`resource_type` is not redacted, so it must be a type that chartcast reads."""
    message = f"{position}: this {resource_type} is not a valid FHIR R4 resource."
    return DataError(message, code=Code.INVALID_VALUE, location=Location(source=position))


def _parse_json(text: bytes, position: str) -> Any:
    if text.count(b"{") + text.count(b"[") > limits.MAX_JSON_DEPTH:
        advice = "Check that it is a FHIR export."
        limits.check_limit(_measure_json_depth(text), limits.MAX_JSON_DEPTH, position, "levels of nesting", advice)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = PatientValue(f": {error}", placeholder="")  # a decoding error quotes bytes of the file
        message = t"{position} is not valid JSON{cause}. A file with one resource per line must end in .ndjson."
        raise DataError(message, location=Location(source=position)) from None


def _measure_json_depth(text: bytes) -> int:
    brackets = np.frombuffer(_JSON_STRING.sub(b"", text).translate(None, _NON_BRACKET_BYTES), dtype=np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))
