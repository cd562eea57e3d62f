"""What a model does about the lists of patient identifiers that its file omits."""

from collections.abc import Collection

from chartcast.core.diagnostics import Diagnostic, Location, Parameter
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.core.study.value_lists import ListUse, ValueList
from chartcast.core.text import join_with_and

PREDICTION_USES = (ListUse.FILTER, ListUse.PARSING, ListUse.DEFINITION)
VALIDATION_USES = (*PREDICTION_USES, ListUse.LOOK_AHEAD_FILTER)
_FILTER_USES = (ListUse.FILTER, ListUse.LOOK_AHEAD_FILTER)


def check_omitted_lists(study: Study, uses: Collection[ListUse] = tuple(ListUse)) -> None:
    """Raise StudyError if `study` lacks the values of a list that has one of `uses`."""
    omitted_lists = [value_list for value_list in study.omitted_lists if value_list.use in uses]
    if not omitted_lists:
        return
    alternative = t""
    if all(value_list.use in _FILTER_USES for value_list in omitted_lists):
        alternative = t", or load the model with {Parameter('prefiltered')} if the data is already filtered"
    raise StudyError(
        t"The model file omits {_join_names(omitted_lists)}, because the values identify patients. Give a "
        t"{Parameter('study')} with the values that apply to this data{alternative}.",
        code=Code.ID_LIST_OMITTED,
        location=Location(omitted_lists[0].table),
        key=omitted_lists[0].key,
    )


def remove_omitted_filters(study: Study) -> Study:
    """Return `study` without the `where` entries and the inclusion rules whose values are omitted."""
    paths = {value_list.path for value_list in study.omitted_lists}
    tables = {}
    for name, table in study.tables.items():
        where = {key: values for key, values in table.where.items() if ("tables", name, "where", key) not in paths}
        tables[name] = table.model_copy(update={"where": where})
    prefixes = {path[:3] for path in paths}
    rules = tuple(rule for index, rule in enumerate(study.task.include) if ("task", "include", index) not in prefixes)
    return study.model_copy(update={"tables": tables, "task": study.task.model_copy(update={"include": rules})})


def diagnose_dropped_filters(id_lists: Collection[ValueList], site_study: Study) -> list[Diagnostic]:
    """Return a warning if `site_study` has no counterpart of a filter among the model's `id_lists`."""
    names = {value_list.name for value_list in site_study.value_lists}
    dropped_lists = [item for item in id_lists if item.use is ListUse.FILTER and item.name not in names]
    if not dropped_lists:
        return []
    message = f"In training, {_join_names(dropped_lists)} selected patients by an identifier. This study does not."
    return [Diagnostic(Code.ID_LIST_OMITTED, message, key=dropped_lists[0].key)]


def _join_names(value_lists: list[ValueList]) -> str:
    return join_with_and([value_list.name for value_list in value_lists])
