"""The `Study` class, which joins the sections of a study file and lists the columns that they refer to."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self, override
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from chartcast.core.codes import normalize_header
from chartcast.core.study.consistency import check_consistency
from chartcast.core.study.data_models import DataConfig
from chartcast.core.study.diagnoses_task import DiagnosesTaskConfig
from chartcast.core.study.risk_task import RiskTaskConfig
from chartcast.core.study.settings import (
    ColumnRef,
    InvalidKeyError,
    RoleColumn,
    Settings,
    Text,
    parse_settings,
    to_list,
)
from chartcast.core.study.table import TableConfig
from chartcast.core.study.task import InclusionRule
from chartcast.core.study.toml_file import read_study_file
from chartcast.core.study.validation import ValidationConfig
from chartcast.core.study.value_lists import OMITTED, ValueList, list_value_lists


def _get_task_tag(task: Any) -> str:
    kind = task.get("kind", "risk") if isinstance(task, dict) else getattr(task, "kind", "")
    return f"<{kind}>"


def _validate_time_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError, ValueError, OSError:
        raise ValueError(f"'{name}' is not a time zone. Use an IANA name, such as Europe/Paris") from None


class Study(Settings):
    """Where the data is, what to predict and how to validate. docs/study.md describes each key.

    Build one with `Study.load` or `Study.from_dict`.

    Attributes:
        title: Title of the report.
        intended_use: Statement of intended use, shown in the report and stored in the model file.
        as_of: Date of the export. Later prediction times are excluded, and follow-up ends no later.
        time_zone: IANA time zone of timestamps that have none.
        data: An export in a common data model, which supplies entries of `tables`.
        tables: The source tables, by name.
        task: What is predicted, when, and for whom.
        model: Model name and hyperparameters. They are validated when the model is configured.
        validation: How patients are held out for testing.
        benchmarks: Columns with existing scores to compare the model with, by name.
        directory: Directory against which relative paths are resolved. It is not serialized.
    """

    title: str | None = None
    intended_use: str | None = None
    as_of: Text | None = None
    time_zone: Annotated[str, AfterValidator(_validate_time_zone)] | None = None
    data: DataConfig | None = None
    tables: Annotated[dict[str, TableConfig], Field(min_length=1)]
    task: Annotated[
        Annotated[RiskTaskConfig, Tag("<risk>")] | Annotated[DiagnosesTaskConfig, Tag("<diagnoses>")],
        Discriminator(
            _get_task_tag, custom_error_type="kind", custom_error_message="'kind' must be 'risk' or 'diagnoses'"
        ),
    ]
    model: dict[str, Any] = {}
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    benchmarks: dict[str, ColumnRef] = {}
    directory: Path = Field(default=Path(), exclude=True)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return the study in the TOML file at `path`. Paths in the file are relative to its directory.

        Raises:
            StudyError: The file cannot be read, or the study is invalid.
        """
        path = Path(path)
        raw_config = read_study_file(path) | {"directory": path.absolute().parent}
        return parse_settings(cls, raw_config, path.name, section="")

    @classmethod
    def from_dict(cls, raw_config: dict[str, Any]) -> Self:
        """Return the study that `raw_config` describes with the keys of a study file. A `path` may be a data frame.

        Raises:
            StudyError: The study is invalid.
        """
        return parse_settings(cls, raw_config, "The study", section="")

    def to_sanitized_dict(self, id_lists: Collection[str] | None = None) -> dict[str, Any]:
        """Return the study as JSON data without data frames, local directories, lists of ids or the export date.

        Args:
            id_lists: The `ValueList.name` of each list whose values are replaced by a marker of their omission. By
                default, those of the lists on key columns.
        """
        tables = {name: table.sanitize() for name, table in self.tables.items()}
        data = self.data and self.data.model_copy(update={"path": None, "labels": None})
        sanitized = self.model_copy(update={"tables": tables, "data": data, "as_of": None})
        raw_config = sanitized.model_dump(mode="json", exclude_none=True)
        id_lists = self.find_key_lists() if id_lists is None else id_lists
        for value_list in self.value_lists:
            if value_list.name in id_lists:
                section: Any = raw_config
                for key in value_list.path[:-1]:
                    section = section[key]
                section[value_list.path[-1]] = [OMITTED]
        return raw_config

    def remove_frames(self) -> Self:
        """Return a copy in which each `path` that is a data frame is None."""
        tables = {}
        for name, table in self.tables.items():
            dictionary = table.dictionary and _remove_frame(table.dictionary, "path")
            tables[name] = _remove_frame(table, "path").model_copy(update={"dictionary": dictionary})
        return self.model_copy(update={"tables": tables, "data": self.data and _remove_frame(self.data, "labels")})

    @property
    def value_lists(self) -> list[ValueList]:
        """The lists of cell values and codes in all sections."""
        return list_value_lists(self)

    @property
    def omitted_lists(self) -> list[ValueList]:
        """The lists whose values a model file omitted, because they identify patients."""
        return [value_list for value_list in self.value_lists if value_list.is_omitted]

    @property
    def prevalences(self) -> dict[str, float]:
        """The stated population prevalences, by outcome."""
        return {name: outcome.prevalence for name, outcome in self.task.named_outcomes.items() if outcome.prevalence}

    @property
    def visits_table(self) -> str | None:
        """The name of the visits table: `task.visits`, or else the only table with `end`, or else with `order`."""
        tables_with_end = [name for name, table in self.tables.items() if table.end]
        tables_with_order = [name for name, table in self.tables.items() if table.order]
        candidates = tables_with_end or tables_with_order
        return self.task.visits or (candidates[0] if len(candidates) == 1 else None)

    def get_rule_column(self, rule: InclusionRule) -> RoleColumn | None:
        """Return the column that `rule` compares, or None for codes and for age, which is computed for each row."""
        table = self.tables[rule.table]
        if not rule.column or (rule.compares_numbers and rule.column in (table.age, table.birth)):
            return None
        return RoleColumn(rule.table, rule.column, "number" if rule.compares_numbers else "text")

    def list_prediction_columns(self) -> list[RoleColumn]:
        """Return the columns, other than inputs, that prediction requires."""
        columns = [self.get_rule_column(rule) for rule in self.task.include if not rule.looks_ahead]
        if isinstance(self.task.observed_from, ColumnRef):
            columns.append(self.task.observed_from.with_role("start"))
        return _deduplicate_columns([*columns, self.task.index_column])

    def list_outcome_columns(self) -> list[RoleColumn]:
        """Return the outcome columns. Training requires them; prediction uses any that exist to exclude the dead."""
        return _deduplicate_columns(
            column for outcome in self.task.list_outcomes() for column in (outcome.event_column, outcome.time_column)
        )

    def list_validation_columns(self) -> list[RoleColumn]:
        """Return the columns that only training and validation read."""
        groupings = (self.validation.split, self.validation.site, self.validation.group, *self.validation.subgroups)
        columns = [self.get_rule_column(rule) for rule in self.task.include if rule.looks_ahead]
        columns += [grouping.with_role("text") for grouping in groupings if grouping]
        columns += [score.with_role("number") for score in self.benchmarks.values()]
        return _deduplicate_columns([*columns, self.task.follow_up_column, self.task.weight_column])

    def list_role_columns(self) -> list[RoleColumn]:
        """Return the prediction, outcome and validation columns, in that order."""
        return [*self.list_prediction_columns(), *self.list_outcome_columns(), *self.list_validation_columns()]

    def list_referenced_tables(self) -> Iterator[str]:
        """Yield the names of the tables that the task, the validation scheme or a benchmark refers to."""
        # Rules come first, so that a caller can reject an unknown name before `list_role_columns` looks it up.
        yield from (rule.table for rule in self.task.include)
        yield from self.task.list_timed_tables()
        yield from (column.table for column in self.list_role_columns())

    def find_key_lists(self) -> frozenset[str]:
        """Return the `ValueList.name` of each list on a key column."""
        return frozenset(item.name for item in self.value_lists if self.is_key_column(item.table, item.column))

    def is_person_column(self, table_name: str, column: str | None) -> bool:
        """Return whether `column` of the table `table_name` identifies a patient or a person by itself."""
        patient_columns, group = self.tables[table_name].patient_columns, self.validation.group
        id_column = patient_columns[0] if len(patient_columns) == 1 else None
        return _is_among(column, [id_column, group.column if group else None])

    def is_key_column(self, table_name: str, column: str | None) -> bool:
        """Return whether `column` of the table `table_name` is, or is part of, a patient, person or visit id."""
        table = self.tables[table_name]
        key_columns = [*table.patient_columns, table.visit, table.order]
        return self.is_person_column(table_name, column) or _is_among(column, key_columns)

    @override
    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Yield a summary, because the fields may hold data frames and lists of patient ids."""
        yield from {"title": self.title, "tables": list(self.tables), "task": self.task.kind}.items()
        if outcomes := list(self.task.named_outcomes):
            yield "outcomes", outcomes

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, raw_config: Any) -> Any:
        if not isinstance(raw_config, dict):
            return raw_config
        raw_config = _expand_data_model(raw_config)
        task = raw_config.get("task")
        if isinstance(task, dict) and task.get("kind", "risk") == "risk" and "outcomes" not in task:
            raise InvalidKeyError(
                "task.outcomes",
                "the task has no outcome to predict. Define one under [task.outcomes.NAME]. In a draft, confirm the "
                "suggested outcome by removing the # from the start of each of its lines",
            )
        return _qualify_validation_columns(raw_config)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        check_consistency(self)
        return self


type StudyInput = Study | str | Path | dict[str, Any]


def to_study(study: StudyInput) -> Study:
    """Return `study`, loaded from its path or built from its keys if necessary."""
    if isinstance(study, dict):
        return Study.from_dict(study)
    return study if isinstance(study, Study) else Study.load(study)


def _is_among(column: str | None, columns: Iterable[str | None]) -> bool:
    return normalize_header(column or "") in map(normalize_header, filter(None, columns))


def _remove_frame[S: Settings](settings: S, key: str) -> S:
    return settings if isinstance(getattr(settings, key), str | None) else settings.model_copy(update={key: None})


def _expand_data_model(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Add the tables of the data model in [data] to [tables]."""
    raw_tables = raw_config.get("tables", {})
    if not (raw_config.get("data") and isinstance(raw_tables, dict)):
        return raw_config
    data = parse_settings(DataConfig, raw_config["data"], "[data]", section="data")
    return raw_config | {"data": data, "tables": data.expand_tables(raw_tables)}


def _qualify_validation_columns(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Read an unqualified column name under [validation] as a column of the first table."""
    tables, validation = raw_config.get("tables"), raw_config.get("validation")
    if not (isinstance(tables, dict) and tables and isinstance(validation, dict)):
        return raw_config

    def qualify_column(column: Any) -> Any:
        return {"table": next(iter(tables)), "column": column} if isinstance(column, str) else column

    columns = {key: qualify_column(validation[key]) for key in ("split", "site", "group") if key in validation}
    columns["subgroups"] = [qualify_column(column) for column in to_list(validation.get("subgroups", []))]
    return raw_config | {"validation": validation | columns}


def _deduplicate_columns(columns: Iterable[RoleColumn | None]) -> list[RoleColumn]:
    """Return the distinct columns in their order, without None."""
    return list(dict.fromkeys(filter(None, columns)))
