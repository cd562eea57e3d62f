"""The training check for code patterns that match nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import polars as pl

from chartcast.core.codes import format_code_prefix, match_code_patterns, normalize_code, normalize_name
from chartcast.core.diagnostics import Diagnostic, Location, PatientValue, Severity
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.records import Records
from chartcast.core.study import Study
from chartcast.core.study.task import CodeDefinition
from chartcast.core.text import format_truncated_list
from chartcast.tasks.joins import select_shard_coded_events

_VERSION = r"^icd\d+:"
_CATEGORY = r"(?:[a-z]\d[0-9a-z]|e?\d{3})"
_FULL_CODE = rf"{_CATEGORY}\.?[0-9a-z]{{0,4}}"
_RANGE = re.compile(rf"({_FULL_CODE})\*? ?(?:[-\u2010-\u2015:]|\.\.|to) ?({_FULL_CODE}|\d\d)\*?")
_PLACEHOLDER_CODE = re.compile(rf"{_CATEGORY}\.?\d*[x-]+\d*")
_CATEGORY_CODE = re.compile(r"[a-z]\d\d\.?[0-9a-z]{0,3}|e?\d{3}\.?\d?")
_SYSTEM_PREFIX = re.compile(r"^icd[-_ ]?(?:9|10|11)?[-_ ]?(?:cm|gm|am|ca)?[:/_ -]+")
_REGEX_SYNTAX = re.compile(r"[\^$\[\]|()+?{}\\]|\.\*")


def diagnose_patterns(study: Study, records: Records, built_in_labels: Mapping[str, Sequence[str]]) -> list[Diagnostic]:
    """Find the code patterns that match nothing.

    Args:
        study: The study, whose outcomes, labels, index date and inclusion rules are checked.
        records: The parsed tables.
        built_in_labels: Patterns of the labels that the user did not write, by label.

    Returns:
        A warning for each list with an unmatched pattern, and a note on the built-in labels without a match.

    Raises:
        StudyError: A pattern would match further codes in another tool's syntax, or no pattern of an outcome matches.
    """
    task, rules = study.task, [rule for rule in study.task.include if rule.codes]
    definitions = task.list_code_definitions()
    definitions += [
        CodeDefinition(f"rule '{rule.name}'", ("task", "include"), rule.table, rule.codes) for rule in rules
    ]
    codes = {
        table: _list_codes(records, table) for table in {*task.list_coded_tables(), *(rule.table for rule in rules)}
    }
    diagnostics: list[Diagnostic] = []
    for definition in definitions:
        _check_code_lists(definition, codes[definition.table])
        diagnostics += filter(None, [_check_patterns(definition, codes[definition.table])])
    if table := task.diagnoses_table:
        absent_labels = [
            label
            for label, patterns in built_in_labels.items()
            if patterns and not match_code_patterns(codes[table], table, patterns).any()
        ]
        if absent_labels:
            message = f"Built-in labels that match no code in [tables.{table}]: {', '.join(absent_labels)}."
            diagnostics.append(
                Diagnostic(Code.UNMATCHED_PATTERN, message, Severity.INFO, location=Location(table), key="task.labels")
            )
    return diagnostics


def _list_codes(records: Records, table: str) -> pl.Series:
    """Return the distinct codes of `table` that a pattern can match, sorted."""
    shard_codes = (select_shard_coded_events(shard, table, ["*"])["code"].unique() for shard in records.shards)
    return pl.concat(codes.cast(pl.String) for codes in shard_codes).unique().sort()


def _check_code_lists(definition: CodeDefinition, codes: pl.Series) -> None:
    """Raise if a pattern misses a code because it is not the first of several in one cell."""
    table, prefix = definition.table, format_code_prefix(definition.table)
    cells = codes.filter(~match_code_patterns(codes, table, definition.patterns)).str.strip_prefix(prefix)
    cells = cells.filter(cells.str.contains(rf"^(?:icd\d+:)?{_FULL_CODE}(?:(?: ?[;,|/] ?| ){_FULL_CODE})+;?$"))
    parts = cells.str.replace(_VERSION, "").str.extract_all(_FULL_CODE).explode().drop_nulls()
    part_codes = pl.select(prefix + normalize_code(pl.lit(parts))).to_series()
    if match_code_patterns(part_codes, table, definition.patterns).any():
        raise StudyError(
            f"Cells of [tables.{table}] hold several codes, so the patterns of {definition.subject} miss some of "
            f'them. Set the separator under [tables.{table}], as in code_separator = ";".',
            code=Code.UNMATCHED_PATTERN,
            location=Location(table),
            key=f"tables.{table}.code_separator",
        )


def _check_patterns(definition: CodeDefinition, codes: pl.Series) -> Diagnostic | None:
    subject, path, table, patterns, is_required = definition
    key = ".".join(path)
    is_matched, location = match_code_patterns(codes, table, patterns), Location(table)
    matched_codes, other_codes = codes.filter(is_matched), codes.filter(~is_matched)
    unmatched_patterns = [
        pattern for pattern in patterns if not match_code_patterns(matched_codes, table, [pattern]).any()
    ]
    if not unmatched_patterns:
        return None
    spellings = _list_spellings(other_codes, table)
    for pattern in unmatched_patterns:
        if finding := _find_intended_codes(pattern, patterns, spellings):
            syntax, intended_codes = finding
            raise StudyError(
                t"The pattern '{pattern}' of {subject} matches no code in [tables.{table}]. As {syntax} it would match "
                t"{len(intended_codes):,} of its codes, such as {PatientValue(repr(intended_codes[0]))}. Write each "
                t'pattern as one exact code, a prefix such as "I21*", or a range of categories such as "I20-I25".',
                code=Code.UNMATCHED_PATTERN,
                location=location,
                key=key,
            )
    listed_patterns = format_truncated_list([f"'{pattern}'" for pattern in unmatched_patterns])
    if is_required and matched_codes.is_empty():
        raise StudyError(
            f"No pattern of {subject} matches any of the {len(codes):,} codes in [tables.{table}], so it has no "
            f"events. Check {listed_patterns}, and the 'code' and 'where' keys of that table.",
            code=Code.UNMATCHED_PATTERN,
            location=location,
            key=key,
        )
    message = (
        f"No code in [tables.{table}] matches {len(unmatched_patterns):,} of the {len(patterns):,} patterns of "
        f"{subject}: {listed_patterns}."
    )
    return Diagnostic(Code.UNMATCHED_PATTERN, message, location=location, key=key)


def _list_spellings(codes: pl.Series, table: str) -> pl.DataFrame:
    """Return each code's ICD `version` or null, and its `plain` and `dotted` spelling without that version."""
    code = pl.lit(codes).str.strip_prefix(format_code_prefix(table))
    plain = code.str.replace(_VERSION, "")
    dotted = plain.str.replace(rf"^({_CATEGORY})([0-9a-z]{{1,4}})$", "${1}.${2}")
    return pl.select(version=code.str.extract(_VERSION, 0), plain=plain, dotted=dotted)


def _find_intended_codes(
    pattern: str, patterns: tuple[str, ...], spellings: pl.DataFrame
) -> tuple[str, list[str]] | None:
    """Return the first other syntax in which `pattern` matches any of `spellings`, and the codes that it matches."""
    if version := re.match(_VERSION, pattern := pattern.strip(), re.IGNORECASE):
        spellings = spellings.filter(pl.col("version").fill_null(version[0].lower()) == version[0].lower())
    # A list that spells out the subcodes of a category does not mean the category as a prefix.
    stem = normalize_name(pattern).replace(".", "")
    has_subcodes = any(
        other != pattern and normalize_name(other).replace(".", "").startswith(stem) for other in patterns
    )
    for syntax, is_match in _iterate_readings(pattern[version.end() :] if version else pattern, has_subcodes):
        with suppress(pl.exceptions.ComputeError):  # not a valid regular expression
            if codes := spellings.filter(is_match)["plain"].to_list():
                return syntax, codes
    return None


def _iterate_readings(pattern: str, has_subcodes: bool) -> Iterator[tuple[str, pl.Expr]]:
    """Yield each other syntax that `pattern` can be in, with the condition on the spellings that it then denotes."""
    text = normalize_name(pattern)
    if (bare_text := _SYSTEM_PREFIX.sub("", text)) != text:
        yield "a code after the name of its system", _match_wildcards(bare_text)
    if code_range := _RANGE.fullmatch(text):
        first, last = (bound.replace(".", "").rstrip("x") for bound in code_range.groups())
        last = first[0] + last if first[0].isalpha() and last[0].isdigit() else last
        # Other numeric identifiers, such as drug codes, also have hyphens.
        if len(last) > 2 and (first[0] == last[0] or len(first) == len(last) == 3 or "." in text):
            code = pl.col("plain")
            yield "a range", code.str.contains(f"^{_CATEGORY}") & (code >= first) & (code.str.head(len(last)) <= last)
    parts = [part for part in re.split(r" ?[,;] ?| or ", text) if part]
    if re.fullmatch(rf"{_FULL_CODE}[*%]?(?:[ /]{_FULL_CODE}[*%]?)+", text):
        parts = re.split("[ /]", text)
    if parts and parts != [text]:
        parts = [re.sub(_VERSION, "", part.strip("'\"")) for part in parts]
        conditions = [_match_wildcards(part) for part in parts]
        conditions += [condition for part in parts for _, condition in _iterate_readings(part, has_subcodes=False)]
        yield "a list", pl.any_horizontal(conditions)
    if re.search("[%_?]", text):
        yield "a pattern of SQL or of a shell", _match_wildcards(text)
    if _PLACEHOLDER_CODE.fullmatch(text):
        yield "a code with placeholders", _match_wildcards(re.sub("(?<=.)x", "?", re.sub(r"\.?[x-]+$", "*", text)))
    if _CATEGORY_CODE.fullmatch(text) and not has_subcodes:
        yield "a prefix", _match_wildcards(text.replace(".", "") + "*")
    if _REGEX_SYNTAX.search(text):
        yield "a regular expression", _match_regex(f"(?i){pattern}")


def _match_wildcards(text: str) -> pl.Expr:
    wildcards = {"%": ".*", "*": ".*", "_": ".", "?": "."}
    return _match_regex(f"^{''.join(wildcards.get(character) or pl.escape_regex(character) for character in text)}$")


def _match_regex(regex: str) -> pl.Expr:
    return pl.col("plain").str.contains(regex) | pl.col("dotted").str.contains(regex)
