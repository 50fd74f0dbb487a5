"""The options of `read_table`, and helpers for the arguments that name tables and columns."""

import os
from collections.abc import Sequence
from typing import TypedDict, TypeIs


class ReadOptions(TypedDict, total=False):
    """The keywords that resolve what is ambiguous in a file. `read_table` describes them."""

    encoding: str | None
    separator: str | None
    quotes: str | None
    header_line: int | None
    sheet: str | None
    decimal: str | None
    dates: str | None
    max_year: int | None
    na: Sequence[str] | None
    invalid_as_na: bool
    text: Sequence[str] | None
    keep_totals: bool


def is_path(source: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def is_named_file(source: object) -> bool:
    """Return whether `source` is a path other than "-", which is standard input or output."""
    return is_path(source) and str(source) != "-"


def as_name_tuple(names: Sequence[str] | None) -> tuple[str, ...]:
    """Normalize an argument that may be None, one name or a sequence of names."""
    return (names,) if isinstance(names, str) else tuple(names or ())
