"""Render the sections of a draft study as commented TOML."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

_MAX_COMMENT_WIDTH = 116
_MAX_ARRAY_WIDTH = 96


@dataclass
class TomlSection:
    """One TOML table of a draft.

    Attributes:
        title: Dotted name of the table, such as `tables.labs`.
        is_suggestion: Whether the table is commented out, so that it has no effect until the user uncomments it.
        entries: Value of each key.
        comments: End-of-line comment of each key.
        notes: Comment paragraphs above the table.
    """

    title: str
    is_suggestion: bool = False
    entries: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_entry(self, key: str, value: Any, comment: str = "") -> None:
        """Set `key` to `value` with an end-of-line `comment`, unless `value` is None, False or empty."""
        if value:
            self.set_entry(key, value, comment)

    def set_entry(self, key: str, value: Any, comment: str = "") -> None:
        """Set `key` to `value`, which may be False, with an end-of-line `comment`."""
        self.entries[key], self.comments[key] = value, comment


def render_document(header: Sequence[str], sections: Iterable[TomlSection]) -> str:
    """Return TOML text with the comment lines `header`, followed by `sections`."""
    return "\n".join([_comment_out(map(_to_printable, header)), *map(_render_section, sections)])


def _render_section(section: TomlSection) -> str:
    import tomlkit  # deferred because the leakage audit imports this package in every training run

    table = tomlkit.table()
    for key, value in section.entries.items():
        item = _to_toml_item(value)
        if comment := section.comments[key]:
            item.comment(_to_printable(comment))
            item.trivia.comment_ws = "  "
        table.add(key, item)
    document: Any = table
    for name in reversed(section.title.split(".")):
        document = {name: document}
    text = tomlkit.dumps(document)
    notes = (line for note in section.notes for line in textwrap.wrap(_to_printable(note), _MAX_COMMENT_WIDTH))
    # Not `splitlines`, which also splits at characters such as U+2028 that a TOML string may contain.
    return _comment_out(notes) + (_comment_out(text.removesuffix("\n").split("\n")) if section.is_suggestion else text)


def _to_toml_item(value: Any) -> Any:
    """Make a dictionary an inline table, and wrap a long list over several lines."""
    import tomlkit

    if isinstance(value, dict):
        inline_table = tomlkit.inline_table()
        inline_table.update(value)
        return inline_table
    item = tomlkit.item(value)
    if not isinstance(value, list) or len(item.as_string()) <= _MAX_ARRAY_WIDTH:
        return item
    array, line = tomlkit.array(), list[Any]()
    for element in value:
        if line and len(tomlkit.item([*line, element]).as_string()) > _MAX_ARRAY_WIDTH:
            array.add_line(*line)
            line = []
        line.append(element)
    array.add_line(*line)
    array.add_line(indent="")
    return array


def _comment_out(lines: Iterable[str]) -> str:
    return "".join(f"# {line}\n" for line in lines)


def _to_printable(text: str) -> str:
    """Replace line breaks and control characters, which would end or invalidate a comment."""
    return "".join(character if character.isprintable() else " " for character in text)


def to_table_name(text: str) -> str:
    """Return `text` as a valid table name: lower-case letters, digits and underscores, starting with a letter."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_") or "table"
    return name if name[0].isalpha() else f"table_{name}"
