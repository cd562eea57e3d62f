"""Protection of a command's inputs from its outputs."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import StorageError
from chartcast.core.reason_codes import Code

_FORCE = Parameter("force")
_NESTED_FILE_NAMES = {
    "private": ("predictions.csv", "fingerprints.safetensors"),
    "figures": ("figure.svg",),
    "tables": ("table.csv",),
    "data": ("0.parquet", "train/0.parquet"),
    "labels": ("labels.parquet",),
    "metadata": ("codes.parquet", "dataset.json"),
}
"""Examples of the files that are written to each subdirectory of an output."""

type _FileId = tuple[int, int]


@dataclass(frozen=True)
class InputPattern:
    """Files that a later run would read, whether or not they exist yet.

    Attributes:
        directory: Base directory of `pattern`.
        pattern: A glob pattern, as for `PurePath.full_match`.
        reader: What would read them, such as "[tables.labs]".
        is_case_sensitive: Whether letter case matters. None uses the platform's rule.
    """

    directory: Path
    pattern: str
    reader: str
    is_case_sensitive: bool | None = None

    def matches(self, path: Path) -> bool:
        """Return whether a file written to `path` would match, also through a link to its directory."""
        directory_pattern, _, name_pattern = self.pattern.rpartition("/")
        directories = [self.directory]
        if directory_pattern and "**" not in directory_pattern:
            directories = list(self.directory.glob(directory_pattern))
        patterns = [PurePath(glob.escape(os.path.realpath(self.directory)), self.pattern)]
        if "**" not in directory_pattern:
            patterns += [PurePath(glob.escape(os.path.realpath(item)), name_pattern) for item in directories]
        target = PurePath(os.path.realpath(path.parent), path.name)
        return any(target.full_match(pattern, case_sensitive=self.is_case_sensitive) for pattern in patterns)


@dataclass(frozen=True, repr=False)
class InputPaths:
    """What a command reads.

    Attributes:
        files: The files that it reads.
        patterns: The patterns by which it finds them.
    """

    files: tuple[Path, ...] = ()
    patterns: tuple[InputPattern, ...] = ()

    def check_output_file(self, path: Path) -> None:
        """Raise StorageError if writing the file `path` would replace an input or add to one."""
        self._check_replaced_paths([path])
        self._check_new_files([path])

    def check_output_directory(self, directory: Path, entry_names: Iterable[str]) -> None:
        """Raise StorageError if replacing `entry_names` in `directory` would delete an input or add to one."""
        entries = [directory / name for name in entry_names]
        self._check_replaced_paths(entries)
        self._check_new_files([entry / name for entry in entries for name in _NESTED_FILE_NAMES.get(entry.name, [""])])

    def _check_replaced_paths(self, paths: list[Path]) -> None:
        # Files are compared by identity, since links and letter case give one file many paths. Writing creates
        # missing directories, so `missing/../labs.csv` is resolved first.
        outputs = {file_id: path for path in paths if (file_id := _get_file_id(Path(os.path.realpath(path))))}
        if not outputs:
            return
        checked_paths = set[Path]()
        for file in self.files:
            for path in _iterate_dependencies(file.absolute(), checked_paths):
                if (file_id := _get_file_id(path)) in outputs:
                    raise StorageError(
                        t"Writing {outputs[file_id]} would destroy the input {file}. Choose another output path; "
                        t"{_FORCE} never replaces an input.",
                        code=Code.OUTPUT_EXISTS,
                    )

    def _check_new_files(self, paths: list[Path]) -> None:
        for pattern in self.patterns:
            for path in filter(pattern.matches, paths):
                raise StorageError(
                    f"A later run would read an output such as {path} as data of {pattern.reader}. Choose an output "
                    f"path outside {pattern.directory}.",
                    code=Code.OUTPUT_EXISTS,
                )


def _iterate_dependencies(path: Path, checked_paths: set[Path]) -> Iterator[Path]:
    """Yield `path`, its parents and the targets of any links among them, except those in `checked_paths`."""
    for dependency in (path, *path.parents):
        if dependency in checked_paths:
            return
        checked_paths.add(dependency)
        yield dependency
        if dependency.name == "..":  # the directory before it is only passed through
            yield from _iterate_dependencies(Path(os.path.realpath(dependency)), checked_paths)
            return
        if dependency.is_symlink():
            yield from _iterate_dependencies(dependency.parent / dependency.readlink(), checked_paths)


def _get_file_id(path: Path) -> _FileId | None:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino
