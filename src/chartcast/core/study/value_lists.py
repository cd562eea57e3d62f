"""The lists of cell values in a study. Any of them could name patients, and must then stay out of a model file."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from chartcast.core.study.study import Study

OMITTED = "(list omitted from the model file)"
"""The only value of a list whose values identify patients. Model files store it."""


class ListUse(Enum):
    """What a list does."""

    FILTER = auto()  # `where`, or an inclusion rule
    LOOK_AHEAD_FILTER = auto()  # an inclusion rule that prediction skips
    PARSING = auto()  # changes how cells or codes are read
    DEFINITION = auto()  # codes that define an outcome or the index date, which the report prints
    SPLIT = auto()  # only training reads it


class ListSource(Enum):
    """What the values of a list are compared with."""

    TEXT_ROLE = auto()  # a column that `Records.tables` keeps as text
    RAW_COLUMN = auto()  # a column whose text reading discards
    ANY_COLUMN = auto()
    CODES = auto()
    CODED_VALUES = auto()  # the results of the codes in `ValueList.codes`


class ValueList(NamedTuple):
    """One list of a study.

    Attributes:
        path: Its keys and indices in the study as JSON data.
        values: The listed values or code patterns.
        use: What it does.
        source: What the values are compared with.
        table: Name of the table that holds them.
        column: Name of their column, for TEXT_ROLE and RAW_COLUMN.
        codes: Code patterns, for CODED_VALUES.
        rule_name: Name of its inclusion rule, if it is in one.
    """

    path: tuple[str | int, ...]
    values: tuple[str, ...]
    use: ListUse
    source: ListSource
    table: str
    column: str | None = None
    codes: tuple[str, ...] = ()
    rule_name: str | None = None

    @property
    def key(self) -> str:
        """The study key, such as `tables.labs.where.mrn`. All inclusion rules have the key `task.include`."""
        return "task.include" if self.rule_name is not None else ".".join(map(str, self.path))

    @property
    def name(self) -> str:
        """How a message refers to the list. It does not depend on the order of the rules."""
        return f"'{self.key}'" if self.rule_name is None else f"'{self.path[-1]}' of the rule '{self.rule_name}'"

    @property
    def is_omitted(self) -> bool:
        """Whether the values were replaced when a model file was written."""
        return OMITTED in self.values

    def __repr__(self) -> str:
        return f"ValueList({self.name})"


def list_value_lists(study: Study) -> list[ValueList]:
    """Return the lists in `study` that are not empty."""
    return [item for item in (*_iterate_table_lists(study), *_iterate_task_lists(study)) if item.values]


def _iterate_table_lists(study: Study) -> Iterator[ValueList]:
    for name, table in study.tables.items():
        for column, values in table.where.items():
            path = "tables", name, "where", column
            yield ValueList(path, values, ListUse.FILTER, ListSource.RAW_COLUMN, name, column)
        yield ValueList(("tables", name, "missing"), table.missing, ListUse.PARSING, ListSource.ANY_COLUMN, name)
        for key in ("static", "ignore", "amounts"):
            if table.code and isinstance(patterns := getattr(table, key), tuple):
                yield ValueList(("tables", name, key), patterns, ListUse.PARSING, ListSource.CODES, name)
    if split := study.validation.split:
        test_values = study.validation.test
        yield ValueList(
            ("validation", "test"), test_values, ListUse.SPLIT, ListSource.TEXT_ROLE, split.table, split.column
        )


def _iterate_task_lists(study: Study) -> Iterator[ValueList]:
    task = study.task
    for index, rule in enumerate(task.include):
        use = ListUse.LOOK_AHEAD_FILTER if rule.looks_ahead else ListUse.FILTER
        value_source = ListSource.CODED_VALUES if rule.codes else ListSource.TEXT_ROLE
        for key, source in (("codes", ListSource.CODES), ("one_of", value_source), ("none_of", value_source)):
            rule_path, values = ("task", "include", index, key), getattr(rule, key)
            yield ValueList(rule_path, values, use, source, rule.table, rule.column, rule.codes, rule.name)
    for definition in task.list_code_definitions():
        yield ValueList(definition.path, definition.patterns, ListUse.DEFINITION, ListSource.CODES, definition.table)
    for name, outcome in task.named_outcomes.items():
        path = "task", "outcomes", name
        for key, values in (("yes", outcome.yes), ("no", outcome.no)):
            yield ValueList((*path, key), values, ListUse.PARSING, ListSource.RAW_COLUMN, outcome.table, outcome.event)
