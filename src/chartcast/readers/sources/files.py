"""Find the files that a path or pattern matches, and choose the reader of each by its extension."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers.sources.base import (
    FILE_COLUMN,
    HIDDEN_PREFIX,
    MissingTableError,
    TableSource,
    translate_read_errors,
)
from chartcast.readers.sources.compression import is_compressed, open_bytes, split_name
from chartcast.readers.sources.dataframes import concatenate_frames
from chartcast.readers.sources.delimited import open_delimited
from chartcast.readers.sources.excel import open_excel
from chartcast.readers.sources.file_changes import watch_file
from chartcast.readers.sources.read_options import ReadOptions
from chartcast.readers.sources.readstat import READSTAT_FORMATS, open_readstat
from chartcast.readers.sources.sql import open_sqlite

type FileMatches = dict[Path, dict[str, str]]
"""For each file, the text that each `{column}` placeholder of the pattern matched in its path."""


def _open_parquet(path: Path, _options: ReadOptions) -> TableSource:
    return TableSource(path.name, pl.scan_parquet(path, glob=False))


FORMAT_READERS: dict[str, Callable[[Path, ReadOptions], TableSource]] = {
    **dict.fromkeys((".parquet", ".pq"), _open_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), open_excel),
    **dict.fromkeys((".sqlite", ".sqlite3", ".db"), open_sqlite),
    **dict.fromkeys(READSTAT_FORMATS, open_readstat),
}
"""The reader for each extension. A file with any other extension is read as delimited text."""

_TEXT_EXTENSIONS = (".csv", ".tsv", ".txt", ".psv", ".tab", ".dat")
_WILDCARD = re.compile(r"(\*\*/|\*|\{[^{}/]+\})")
_GLOB_REGEXES = {"**/": "(?:.*/)?", "*": "[^/]*"}
_PLACEHOLDER_REGEX = "([^/]+?)"
_MAX_FIRST_LINE_BYTES = 1 << 20


def is_table_file(path: Path) -> bool:
    """Return whether `path` is a visible file with the extension of a table format."""
    extension = split_name(path)[1]
    is_known = extension in FORMAT_READERS or extension in _TEXT_EXTENSIONS or (not extension and is_compressed(path))
    return is_known and not is_hidden(path) and path.is_file()


def is_hidden(path: Path) -> bool:
    """Return whether `path` is a dotfile, such as macOS writes on shared drives, or the lock file of a workbook."""
    return path.name.startswith((".", "~$"))


def find_table_file(directory: Path, stem: str) -> Path | None:
    """Find a table by name, in any format and letter case.

    Args:
        directory: Directory to search.
        stem: File name without extensions.

    Returns:
        The matching file, else the matching subdirectory, else None.

    Raises:
        DataError: If several match.
    """
    candidates = sorted(path for path in directory.glob("*") if split_name(path)[0].lower() == stem.lower())
    matches = [path for path in candidates if is_table_file(path)] or [path for path in candidates if path.is_dir()]
    if len(matches) > 1:
        raise DataError(
            f"Both {matches[0].name} and {matches[1].name} match the table '{stem}'. Remove or rename one.",
            code=Code.AMBIGUOUS_SOURCE,
            location=Location(source=matches[0].name),
        )
    return matches[0] if matches else None


def find_files(directory: Path, pattern: str) -> FileMatches:
    """Find the files of one table.

    Args:
        directory: Base directory of a relative pattern.
        pattern: A file, a directory, or a pattern with `*`, `**/` and `{column}` placeholders.

    Returns:
        The files in sorted order, each with the values of the placeholders.
    """
    literal_path = directory / pattern
    if literal_path.is_dir():
        return {path: {} for path in sorted(literal_path.rglob("*")) if is_table_file(path)}
    if literal_path.exists():
        return {literal_path: {}}
    return _match_pattern(directory, pattern) if _WILDCARD.search(pattern) else {}


def _match_pattern(directory: Path, pattern: str) -> FileMatches:
    parts = PurePath(pattern).parts
    literal_count = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    root, variable_parts = directory.joinpath(*parts[:literal_count]), parts[literal_count:]
    tokens = _WILDCARD.split("/".join(variable_parts))  # literals at even indices, wildcards at odd ones
    columns = [token[1:-1] for token in tokens[1::2] if token.startswith("{")]
    token_regexes = (
        _GLOB_REGEXES.get(token, _PLACEHOLDER_REGEX) if index % 2 else re.escape(token)
        for index, token in enumerate(tokens)
    )
    regex, root_depth = re.compile("".join(token_regexes)), len(root.parts)
    candidates = root.glob("**/*" if "**/" in tokens else "/".join("*" * len(variable_parts)))
    matches = {path: match for path in candidates if (match := regex.fullmatch("/".join(path.parts[root_depth:])))}
    files = sorted((path for path in matches if not is_hidden(path) and path.is_file()), key=str)
    return {path: dict(zip(columns, matches[path].groups(), strict=True)) for path in files}


def open_files(directory: Path, pattern: str, options: ReadOptions) -> TableSource:
    """Return the files that `pattern` matches in `directory`, read with `options`, as one table."""
    source_name = PurePath(pattern).name
    with translate_read_errors(source_name, key=options.qualify_key("path")):
        files = find_files(directory, pattern)
    if not files:
        raise MissingTableError(
            f"No file matches {directory / pattern}. {options.format_advice('path', verb='Check')}",
            location=Location(source=source_name),
            key=options.qualify_key("path"),
        )
    for path in files:
        watch_file(path, source_name)
    sources = _open_by_format(list(files), options)
    _, first_source = sources[0]
    if list(files) == [directory / pattern]:
        return first_source
    with translate_read_errors(source_name):
        frame = _add_placeholder_columns(concatenate_frames(_align_columns(sources, options)), files)
    return replace(first_source, name=source_name, frame=frame)


def _open_by_format(paths: Sequence[Path], options: ReadOptions) -> list[tuple[Path, TableSource]]:
    sources, text_files_by_first_line = [], dict[bytes, list[Path]]()
    for path in paths:
        if open_format := FORMAT_READERS.get(split_name(path)[1]):
            if is_compressed(path):
                message = f"{path.name} is compressed, which is supported only for text files. Decompress it first."
                raise DataError(message, location=Location(source=path.name), key=options.qualify_key("path"))
            sources.append((path, open_format(path, options)))
            continue
        with open_bytes(path) as stream:
            text_files_by_first_line.setdefault(stream.readline(_MAX_FIRST_LINE_BYTES), []).append(path)
    for group in text_files_by_first_line.values():
        sources += zip(group, open_delimited(group, options), strict=False)
    return sources


def _align_columns(sources: Sequence[tuple[Path, TableSource]], options: ReadOptions) -> list[pl.LazyFrame]:
    """Rename each column as in the first file that has it, and add `FILE_COLUMN`."""
    first_names: dict[str, str] = {}
    frames, headers = [], {}
    for path, source in sources:
        names = [name for name in source.frame.collect_schema() if not name.startswith(HIDDEN_PREFIX)]
        headers[path] = set(map(normalize_header, names))
        renames = {name: first_names.setdefault(normalize_header(name), name) for name in names}
        frame = source.frame.lazy().rename(renames)
        frames.append(
            frame if FILE_COLUMN in frame.collect_schema() else frame.with_columns(pl.lit(str(path)).alias(FILE_COLUMN))
        )
    # Concatenation would fill a column that one file lacks with nulls, which look like missing values.
    for column in options.requested_columns:
        incomplete_files = [path for path, header in headers.items() if normalize_header(column) not in header]
        if incomplete_files and normalize_header(column) in first_names:
            file_name = incomplete_files[0].name
            raise DataError(
                f"{file_name} has no column '{column}', but other files of the same table have it.",
                code=Code.MISSING_COLUMN,
                location=Location(source=file_name, column=column),
            )
    return frames


def _add_placeholder_columns(frame: pl.LazyFrame, files: FileMatches) -> pl.LazyFrame:
    paths = list(map(str, files))
    columns = {name: [values[name] for values in files.values()] for name in next(iter(files.values()))}
    return frame.with_columns(
        **{name: pl.col(FILE_COLUMN).replace_strict(paths, values) for name, values in columns.items()}
    )
