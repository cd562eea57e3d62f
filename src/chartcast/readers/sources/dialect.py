"""Detect the encoding, separator and quoting of delimited text."""

import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.readers.sources.compression import read_blocks
from chartcast.readers.sources.read_options import ReadOptions

# In order of preference. charset_normalizer ranks by resemblance to prose, which often misjudges numeric tables.
_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
_SEPARATORS = [",", ";", "\t", "|"]
_SAMPLE_BYTES = 1 << 13
_NON_ASCII = re.compile(rb"[\x80-\xff]")


@dataclass(frozen=True)
class Dialect:
    """The format of a delimited text file.

    Attributes:
        encoding: Name of the Python codec.
        separator: Character between cells.
        escape_character: Character that escapes a quote, if quotes are not escaped by doubling.
        has_quotes: Whether the sampled text contains a double quote.
        is_standard: Whether Polars can scan the file directly: UTF-8, line feeds, and quotes only around whole cells.
    """

    encoding: str
    separator: str
    escape_character: str | None
    has_quotes: bool
    is_standard: bool


def detect_dialect(paths: Sequence[Path], options: ReadOptions) -> Dialect:
    """Return the common dialect of the files `paths`. An encoding or separator in `options` overrides detection."""
    head, non_ascii_sample, quoted_sample = _read_samples(paths)
    encoding = options.location.encoding or _detect_encoding(non_ascii_sample or head, paths[0].name, options)
    sample = head + quoted_sample if encoding == "utf-8" else head
    text = sample.decode(encoding, errors="replace").replace("\0", "")
    has_quotes, configured_separator = '"' in text, options.location.separator
    if not has_quotes and (known_separator := configured_separator or _find_sole_separator(text)):
        detected, separator = None, known_separator
    else:
        import clevercsv

        candidates = [configured_separator] if configured_separator else _SEPARATORS
        detected = clevercsv.Detector().detect(text, delimiters=candidates) if text else None
        separator = configured_separator or (detected and detected.delimiter) or ","
    escape_character = "\\" if detected and detected.escapechar == "\\" and '\\"' in text else None
    has_nonstandard_quotes = has_quotes and (
        escape_character or not detected or detected.quotechar != '"' or f'{separator} "' in text
    )
    is_standard = encoding == "utf-8" and not has_nonstandard_quotes and not re.search("\r[^\n]", text)
    return Dialect(encoding, separator, escape_character, has_quotes, is_standard)


def _detect_encoding(sample: bytes, source_name: str, options: ReadOptions) -> str:
    if sample.isascii() and b"\0" not in sample:
        return "utf-8"
    import charset_normalizer

    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    for encoding in _ENCODINGS:
        if any(encoding in match.could_be_from_charset for match in matches):
            return codecs.lookup(encoding).name
    raise DataError(
        f"{source_name} is not UTF-8, UTF-16 or Windows-1252 text. {options.format_advice('encoding')}",
        location=Location(source=source_name),
        key=options.qualify_key("encoding"),
    )


def _find_sole_separator(text: str) -> str | None:
    """Return the only separator in `text` if every line has it equally often. Most files then need no CleverCSV."""
    present = [separator for separator in _SEPARATORS if separator in text]
    if len(present) != 1:
        return None
    counts_per_line = {line.count(present[0]) for line in text.splitlines()}
    return present[0] if len(counts_per_line) == 1 else None


def _read_samples(paths: Sequence[Path]) -> tuple[bytes, bytes, bytes]:
    """Return the first lines, and those at the first non-ASCII byte and the first quote, anywhere in the files."""
    head = non_ascii_sample = quoted_sample = b""
    for block in (block for path in paths for block in read_blocks(path)):
        if not head:
            head = _slice_lines(block, 0)
        if not non_ascii_sample and not block.isascii() and (match := _NON_ASCII.search(block)):
            non_ascii_sample = _slice_lines(block, match.start())
        if not quoted_sample and b'"' not in head and (quote_offset := block.find(b'"')) >= 0:
            quoted_sample = b"\n" + _slice_lines(block, quote_offset)
    return head, non_ascii_sample, quoted_sample


def _slice_lines(block: bytes, offset: int) -> bytes:
    """Return whole lines of `block` from the one at `offset` to about `_SAMPLE_BYTES` after it."""
    start = 0 if offset < _SAMPLE_BYTES else block.rfind(b"\n", 0, offset) + 1
    end = block.find(b"\n", offset + _SAMPLE_BYTES)
    # An even length keeps UTF-16 code units intact in either byte order.
    return block[start:] if end < 0 else block[start : end + (end - start) % 2]
