"""Discovery of the files that reading a study would open, without reading them."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import polars as pl

from chartcast.core.storage.atomic_write import RESULT_ENTRIES
from chartcast.core.storage.input_paths import InputPaths, InputPattern
from chartcast.core.study import Study
from chartcast.core.study.table import is_database, sanitize_path
from chartcast.readers.sources.compression import split_name
from chartcast.readers.sources.files import find_files, is_table_file
from chartcast.readers.table_resolver import DataInput

_WILDCARD = re.compile(r"(\*+|\{[^{}/]+\})")
_TABLE_OUTPUT_PATTERNS = ("**/*.csv", "**/*.parquet")
_DATA_MODEL_PATTERNS = {
    "fhir": ("**/*.json", "**/*.json.*", "**/*.ndjson*", "**/*.jsonl*"),
    "meds": ("data/**/*.parquet", "metadata/codes.parquet", "metadata/subject_splits.parquet"),
}
_SCORE_COLUMNS = b"patient,predict_at,outcome,horizon,risk"

type _Input = Path | InputPattern


def find_input_paths(study: Study, data: DataInput, *other_inputs: object) -> InputPaths:
    """Find what a command reads.

    Args:
        study: The study that describes the tables.
        data: What replaces the study's paths, if anything.
        *other_inputs: Further inputs, such as the study file and the model file. Those that are not paths are ignored.

    Returns:
        The files and patterns of every table and dictionary, whether or not the command needs that table.
    """
    inputs: list[_Input] = [Path(path) for path in other_inputs if isinstance(path, str | Path)]
    with suppress(OSError, ValueError):  # reading reports an invalid path, before anything is written
        inputs.extend(_iterate_table_inputs(study, data))
    files = (item.absolute() for item in inputs if isinstance(item, Path))
    return InputPaths(tuple(files), tuple(item for item in inputs if isinstance(item, InputPattern)))


def find_export_paths(directory: Path) -> InputPaths:
    """Return the files in `directory` that `init` may read."""
    paths = directory.rglob("*")
    return InputPaths(tuple(path for path in paths if is_table_file(path) or "json" in split_name(path)[1]))


def _iterate_table_inputs(study: Study, data: DataInput) -> Iterator[_Input]:
    root = _to_local_path(data)
    for name, table in study.tables.items():
        reader, is_from_data_model = (
            f"[tables.{name}]",
            study.data and study.data.has_table(name) and table.path is None,
        )
        if isinstance(data, Mapping):
            yield from _iterate_source(Path(), data.get(name), reader)
        elif root and not is_from_data_model:
            yield from _iterate_search(root, table.path, name, reader)
        elif data is None:
            yield from _iterate_source(study.directory, table.path, reader)
        if table.dictionary:
            yield from _iterate_source(study.directory, table.dictionary.path, reader)
            yield from _iterate_search(root, table.dictionary.path, None, reader) if root else ()
    if study.data and data is None and (path := _to_local_path(study.data.path)):
        root = study.directory / path.expanduser()
    if root and root.is_file():
        yield root
    elif root and study.data:
        yield from _iterate_data_model(root, study.data.layout)


def _iterate_source(directory: Path, source: Any, reader: str) -> Iterator[_Input]:
    """Yield the files and patterns of `source`: a file, a directory or a pattern. Other sources have none."""
    if not (path := _to_local_path(source)):
        return
    directory, path = directory.absolute(), path.expanduser()
    yield from find_files(directory, str(path))
    if (directory / path).is_dir():
        yield from (InputPattern(directory / path, pattern, reader, False) for pattern in _TABLE_OUTPUT_PATTERNS)
        return
    literal_count = next((index for index, part in enumerate(path.parts) if _WILDCARD.search(part)), -1)
    tokens = _WILDCARD.split("/".join(path.parts[literal_count:]))  # literals at even indices, wildcards at odd ones
    pattern = "".join(
        glob.escape(token) if index % 2 == 0 else "*" if token.startswith("{") else token
        for index, token in enumerate(tokens)
    )
    yield InputPattern(directory.joinpath(*path.parts[:literal_count]), pattern, reader)


def _iterate_search(root: Path, study_path: Any, table_name: str | None, reader: str) -> Iterator[_Input]:
    """Yield the locations in the data directory `root` that are searched for a table, up to the first that has it."""
    relative_path = sanitize_path(study_path)
    for pattern in (relative_path, PurePath(relative_path).name) if relative_path else ():
        yield from (inputs := list(_iterate_source(root, pattern, reader)))
        if any(isinstance(item, Path) for item in inputs):
            return
    for stem in filter(None, (relative_path and split_name(PurePath(relative_path))[0], table_name)):
        yield InputPattern(root.absolute(), f"{glob.escape(stem)}.*", reader, False)
        for path in root.glob("*"):
            if split_name(path)[0].lower() == stem.lower():
                yield from _iterate_source(root, path.name, reader)


def _iterate_data_model(root: Path, layout: str) -> Iterator[_Input]:
    """Yield the files of an export in a common data model."""
    root = root.absolute()
    if patterns := _DATA_MODEL_PATTERNS.get(layout):
        for pattern in patterns:
            yield InputPattern(root, pattern, "[data]")
            yield from root.glob(pattern)
        return
    # A table is a file or a directory of files, in the root or one level below. Any of them may be read.
    directories = [root, *root.glob("*/"), *root.glob("*/*/")]
    result_directories = {path for path in directories if (path / RESULT_ENTRIES[-1]).exists()}
    for directory in directories:
        if result_directories.isdisjoint([directory, directory.parent]) or directory.name not in RESULT_ENTRIES:
            is_result = directory in result_directories
            paths = (path for path in directory.glob("*") if not (is_result and path.name in RESULT_ENTRIES))
            files = [path for path in paths if is_table_file(path) and not _is_score_file(path)]
            yield from files
            if files and directory != root:
                yield from (InputPattern(directory, pattern, "[data]", False) for pattern in _TABLE_OUTPUT_PATTERNS)


def _is_score_file(path: Path) -> bool:
    """Return whether `path` is an earlier output of `predict`."""
    if path.suffix.lower() == ".parquet":
        with suppress(OSError, pl.exceptions.PolarsError):
            return ",".join(pl.read_parquet_schema(path)).encode().startswith(_SCORE_COLUMNS)
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_SCORE_COLUMNS)) == _SCORE_COLUMNS
    return False


def _to_local_path(source: Any) -> Path | None:
    return Path(source) if isinstance(source, str | Path) and not is_database(source) else None
