"""The check command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

import chartcast
from chartcast.cli.options import DataOption, StudyArgument
from chartcast.cli.terminal import format_diagnostic, print_text
from chartcast.core.reason_codes import Code

if TYPE_CHECKING:
    from chartcast.workflow.audit import Audit

_DEFAULT_VARIABLE_COUNT = 40
_MAX_OUTLIER_EXAMPLES = 3


def run_check(
    study: StudyArgument,
    data: DataOption = None,
    show_all: Annotated[bool, Option("--all", help="List all variables, not only the most frequent.")] = False,
) -> None:
    """Audit the data and the cohort without training.

    The output can contain patient ids.
    """
    from chartcast.workflow.validation_splits import make_validation_scheme

    audit = chartcast.check(study, data)
    max_variables = None if show_all else _DEFAULT_VARIABLE_COUNT
    sections = {
        "Rows": _format_row_counts(audit),
        "Variables": _format_variables(audit, max_variables),
        "Outliers": _format_outliers(audit, max_variables),
        "Cohort": _format_cohort(audit),
        "Diagnostics": _format_diagnostics(audit),
    }
    for title, lines in sections.items():
        # A quoted cell can contain a newline, which would look like another line of the section.
        single_lines = [line.replace("\n", " ") for line in lines]
        print_text("\n  ".join([title, *(single_lines or ["none"])]) + "\n")
    print_text(f"Ready to train. Validation: {make_validation_scheme(audit.dataset, None, 0).description}.")


def _format_row_counts(audit: Audit) -> Iterator[str]:
    records = audit.dataset.records
    for counts in records.row_counts:
        yield f"{counts.table} ({counts.source}): {counts.read:,} read, {counts.used:,} used"
        for reason, row_count in counts.rejected.items():
            yield f"{row_count:>12,} rejected: {reason.description} [{Code.ROWS_REJECTED}]"
        for note, row_count in counts.parse_notes.items():
            yield f"{row_count:>12,} used: {note.description} [{Code.ROWS_INTERPRETED}]"
    yield from (f"{table}: not in this export" for table in records.read_schema.absent_tables)


def _format_variables(audit: Audit, max_variables: int | None) -> Iterator[str]:
    records, variables = audit.dataset.records, audit.variables
    yield f"{'patients':>9} {'':>5} {'records':>11} {'text':>9} {'min':>10} {'median':>10} {'max':>10}  variable"
    for row in variables[:max_variables].iter_rows(named=True):
        coverage = row["patients"] / records.patients.height
        counts = f"{row['patients']:>9,} {coverage:>5.0%} {row['records']:>11,} {row['words'] or '':>9}"
        values = " ".join(f"{row[name]:>10.5g}" if row["numbers"] else " " * 10 for name in ("min", "median", "max"))
        unit = f", in {row['unit']}" if row["unit"] else ""
        yield f"{counts} {values}  {records.read_schema.describe_variable(row['variable'])}{unit}"
    if max_variables and len(variables) > max_variables:
        yield f"and {len(variables) - max_variables:,} more, which --all lists"


def _format_outliers(audit: Audit, max_variables: int | None) -> Iterator[str]:
    outliers_by_variable = audit.outliers.partition_by("variable")
    for outliers in outliers_by_variable[:max_variables]:
        name = audit.dataset.records.read_schema.describe_variable(outliers["variable"][0])
        example_rows = outliers.head(_MAX_OUTLIER_EXAMPLES).iter_rows()
        examples = ", ".join(f"{number:g} (patient {patient})" for _, patient, number in example_rows)
        yield f"{name}: {len(outliers):,}, such as {examples}"
    if max_variables and len(outliers_by_variable) > max_variables:
        yield f"and in {len(outliers_by_variable) - max_variables:,} more variables, which --all lists"


def _format_cohort(audit: Audit) -> Iterator[str]:
    dataset = audit.dataset
    yield from (step.format_line() for step in dataset.attrition)
    for output in dataset.task.outputs:
        outcomes = dataset.get_outcomes(output)
        counts = outcomes.count_sample()
        censoring = f"; censored in {outcomes.is_censored.sum():,} rows" if outcomes.is_censored.any() else ""
        yield (
            f"{output}: in {counts.event_rows:,} rows ({counts.events:,} events in {counts.persons_with_event:,} of "
            f"{counts.persons:,} patients){censoring}"
        )


def _format_diagnostics(audit: Audit) -> Iterator[str]:
    for diagnostic in [*audit.diagnose_inputs(), *audit.dataset.list_diagnostics()]:
        if diagnostic.reason is None:  # row counts have their own section
            yield format_diagnostic(diagnostic)
