"""Resolve each table of a study to a file, a database or a frame."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from chartcast.core.codes import normalize_header
from chartcast.core.diagnostics import Location, Parameter
from chartcast.core.errors import ParameterError, StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.storage.spill_store import SpillStore
from chartcast.core.study import Study
from chartcast.core.study.table import is_database, sanitize_path
from chartcast.readers.data_models import DataModel, open_data_model
from chartcast.readers.sources import open_source
from chartcast.readers.sources.base import MissingTableError, TableSource
from chartcast.readers.sources.compression import split_name
from chartcast.readers.sources.files import find_files, find_table_file

type DataInput = str | Path | Mapping[str, Any] | None


class TableResolver:
    """Locates and opens the tables of a study for one read.

    Args:
        study: Study that describes the tables.
        data: A directory, a workbook, a database, or a mapping from each table name to a path, a frame or a list of
            rows. None uses the paths in the study.

    Attributes:
        store: Holds the rows of all tables between the steps of this read.

    Raises:
        ParameterError: `data` has an unsupported type or does not exist.
        StudyError: The tables' patient ids do not have the same parts.
    """

    def __init__(self, study: Study, data: DataInput):
        if not isinstance(data, str | Path | Mapping | None):
            raise ParameterError(
                t"{Parameter('data')} must be a directory or a mapping from each table name to its rows, "
                t"got {type(data).__name__}."
            )
        if isinstance(data, str | Path) and not is_database(data) and not Path(data).exists():
            raise ParameterError(t"{Parameter('data')} must be an existing directory, got '{data}'.")
        _check_id_parts(study)
        self.study, self.data, self.store = study, data, SpillStore()

    def open_table(self, name: str, columns: Sequence[str]) -> TableSource:
        """Return the source of the table `name`. The expected `columns` help to locate its header."""
        config, data_model = self.study.tables[name], self.get_data_model(name)
        if data_model and config.path is None and not isinstance(self.data, Mapping):
            return data_model.derive_columns(name, data_model.open_table(name))
        path_or_rows, directory = self._locate_table(name)
        if data_model:
            return data_model.derive_columns(name, open_source(path_or_rows, directory, name, config))
        return open_source(path_or_rows, directory, name, config, columns)

    def open_dictionary(self, name: str) -> TableSource | None:
        """Return the code dictionary of the table `name`, or None if it has none.

        Its columns are those that the study names or, for a data model's own dictionary, `code` and `title`.
        """
        dictionary, data_model = self.study.tables[name].dictionary, self.get_data_model(name)
        if not dictionary:
            return data_model.open_dictionary(name) if data_model and not isinstance(self.data, Mapping) else None
        if dictionary.path is None:
            return self.open_table(name, dictionary.title)
        if isinstance(self.data, str | Path) and (pattern := _find_pattern(Path(self.data), dictionary.path, None)):
            return open_source(pattern, Path(self.data), name, dictionary, dictionary.title)
        return open_source(dictionary.path, self.study.directory, name, dictionary, dictionary.title)

    def get_data_model(self, name: str) -> DataModel | None:
        """Return the data model, such as OMOP, that supplies the table `name`, or None if none does."""
        return self._data_model if self.study.data and self.study.data.has_table(name) else None

    @cached_property
    def _data_model(self) -> DataModel:
        config = self.study.data
        assert config
        if isinstance(self.data, str | Path):
            return open_data_model(config, self.data if is_database(self.data) else Path(self.data))
        if config.path is None and self.data is None:
            raise StudyError(t"[data] needs a 'path' when {Parameter('data')} is not given.", key="data.path")
        path = config.path or ""
        return open_data_model(config, path if is_database(path) else self.study.directory / Path(path).expanduser())

    def _locate_table(self, name: str) -> tuple[Any, Path]:
        """Return the path, database or rows to open, and the base directory of a relative path."""
        path, location, path_key = self.study.tables[name].path, Location(name), f"tables.{name}.path"
        if isinstance(self.data, Mapping):
            if self.data.get(name) is None:
                message = f"The data has no table '{name}'. It is required, even if it has no rows."
                raise MissingTableError(message, location=location)
            return self.data[name], Path()
        if self.data is None:
            if path is None:
                raise MissingTableError(f"[tables.{name}] needs a 'path'.", location=location, key=path_key)
            return path, self.study.directory
        if is_database(self.data) or Path(self.data).is_file():
            return self.data, Path()  # a database or a workbook holds all the tables
        if pattern := _find_pattern(Path(self.data), path, name):
            return pattern, Path(self.data)
        expected_file = sanitize_path(path) or f"{name}.csv"
        message = f"{self.data} has no {Path(expected_file).name}. Table '{name}' is required, even if it has no rows."
        raise MissingTableError(message, location=location, key=path_key)


def _check_id_parts(study: Study) -> None:
    """Raise unless each table's `patient` can give the same ids as that of the first table."""
    (first_name, first), *other_tables = study.tables.items()
    for name, config in other_tables:
        expected, actual = (list(map(normalize_header, table.patient_columns)) for table in (first, config))
        if len(actual) != len(expected) or (actual != expected and set(actual) == set(expected)):
            raise StudyError(
                f"'patient' is {list(first.patient_columns)} under [tables.{first_name}], but "
                f"{list(config.patient_columns)} under [tables.{name}]. Each table must name the same number of "
                "columns, in the same order.",
                code=Code.ID_MISMATCH,
                location=Location(name),
                key=f"tables.{first_name if len(expected) < len(actual) else name}.patient",
            )


def _find_pattern(directory: Path, study_path: Any, table_name: str | None) -> str | None:
    """Search by the study's path, then by its file name alone, then in another format, then by table name."""
    relative_path = sanitize_path(study_path)
    for pattern in (relative_path, PurePath(relative_path).name) if relative_path else ():
        if find_files(directory, pattern):
            return pattern
    for stem in filter(None, (relative_path and split_name(PurePath(relative_path))[0], table_name)):
        if file := find_table_file(directory, stem):
            return file.name
    return None
