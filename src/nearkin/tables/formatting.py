"""Formatting of cells, numbers and lists for messages and reports."""

import math
from collections.abc import Sequence

_MAX_QUOTED_LENGTH = 60


def escape_control_characters(text: str) -> str:
    """Return `text` with escape sequences for the characters that a terminal would interpret."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, but keep its whole integer part."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def format_count(count: int, noun: str = "row") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_percent(fraction: float | None, decimals: int = 1) -> str:
    return "-" if fraction is None or math.isnan(fraction) else f"{fraction:.{decimals}%}"


def format_list(items: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` items, and count the others."""
    text = ", ".join(items[:max_count])
    return f"{text} and {len(items) - max_count:,} more" if len(items) > max_count else text


def truncate_cell(cell: object) -> str:
    text = str(cell)
    return text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "..."


def quote_cell(cell: object) -> str:
    return repr(truncate_cell(cell))
