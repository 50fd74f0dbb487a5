"""From the bytes of a text file to its lines."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, TextIO

from nearkin.tables.context import ReaderContext, is_text_encoding
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import quote_cell
from nearkin.tables.messages import Option

MAX_LINE_LENGTH = 1 << 24

_SAMPLE_BYTES = 1 << 16
# A few accented letters cannot distinguish the legacy code pages, so only the commonest is tried.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def _detect_encoding(file: IO[bytes], context: ReaderContext) -> str:
    chunks = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES), b"")
    sample = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), None)
    file.seek(0)
    if sample is None:
        return "utf-8"
    import chardet  # slow to import

    encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or ""
    if encoding.lower().startswith("utf"):
        return encoding
    fallback = context.fallback_encoding
    if is_text_encoding(fallback) and not fallback.lower().startswith("utf"):
        return fallback
    if not encoding:
        return "utf-8"
    words = re.findall(r'[^\s,;|"]+', sample.decode(encoding, "replace"))
    example = max(words, key=lambda word: len(word.encode()) - len(word), default="")
    context.add_note(
        t"{context.source_name} is not UTF-8, and is read as {encoding}. If {quote_cell(example)} "
        t"looks garbled, set the {Option('encoding')} option, as to cp1250 or cp1251."
    )
    return encoding


@contextlib.contextmanager
def open_text(file: IO[bytes], context: ReaderContext) -> Iterator[TextIO]:
    """Decode a seekable file, and translate decoding errors."""
    encoding = context.encoding or _detect_encoding(file, context)
    try:
        with io.TextIOWrapper(file, encoding) as text:
            yield text
    except UnicodeError as error:
        raise TableError(
            t"{context.source_name} is not all {encoding} text ({error}). "
            t"Set the {Option('encoding')} option, or save it as UTF-8."
        ) from None


def iterate_lines(text: TextIO, context: ReaderContext) -> Iterator[str]:
    while line := text.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise TableError(
                f"{context.source_name} has a line of over {MAX_LINE_LENGTH:,} characters."
            )
        yield line
