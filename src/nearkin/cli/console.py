"""Output primitives: lines, notes, aligned grids, JSON and result tables."""

import contextlib
import json
import shlex
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nearkin.tables.errors import LeakageWarning
from nearkin.tables.formatting import escape_control_characters, format_count, format_number
from nearkin.tables.messages import Option, render_message
from nearkin.tables.options import is_named_file

if TYPE_CHECKING:
    import polars as pl

_FLAG_NAMES = {"roles": "role", "n_neighbors": "k", "random_state": "seed", "ids": "row"}
"""The keywords whose flag has another name."""
_PIPE_WIDTH = 1000


def format_flag(option: Option) -> str:
    """Return the shell arguments that are equivalent to a keyword argument."""
    name = _FLAG_NAMES.get(option.keyword, option.keyword).replace("_", "-")
    match option.value:
        case None | True:
            return f"--{name}"
        case False:
            return f"--no-{name}"
        case dict(items):
            values = [f"{key}={value}" for key, value in items.items()]
        case list(items) | tuple(items):
            values = list(map(str, items))
        case value:
            values = [str(value)]
    return " ".join(f"--{name} {shlex.quote(value)}" for value in values)


def format_message(source: str | BaseException) -> str:
    """Return the text of a note, warning or error, with flags in place of keywords."""
    return render_message(source, format_flag)


def format_value(value: str | float | None, digits: int = 4) -> str:
    """Return a label unchanged, or a number rounded to `digits` significant digits."""
    if value is None:
        return "-"
    return value if isinstance(value, str) else format_number(value, digits)


def print_line(text: str = "") -> None:
    """Print to standard output, escaping any control characters from a user's table."""
    print(escape_control_characters(text))


def print_status(text: str) -> None:
    """Like `print_line`, on standard error."""
    print(escape_control_characters(text), file=sys.stderr)


def print_message(label: str, message: str) -> None:
    """Print a message of one or more lines to standard error."""
    for line in f"{label}: {message}".split("\n"):
        print_status(line)


def print_note(note: str | Warning) -> None:
    print_message("Note", format_message(note))


def print_warning(warning: str | Warning) -> None:
    """Print a library warning: as a note, unless it puts the results in doubt."""
    label = "Warning" if isinstance(warning, LeakageWarning) else "Note"
    print_message(label, format_message(warning))


def print_grid(
    header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[int] = ()
) -> None:
    """Print aligned columns. Cells are plain text, never markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=bool(header), padding=(0, 0, 0, 2))
    for index, name in enumerate(header):
        table.add_column(
            Text(escape_control_characters(name)),
            justify="right" if index in right_aligned else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    # Rich would exit with its own code on a closed pipe, so it only renders.
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def stream_json_list(items: Iterable[object]) -> None:
    """Print dataclass instances as one JSON list, a line for each as soon as it is computed."""
    prefix = "["
    for item in items:
        print(prefix, json.dumps(item, default=vars), sep="\n", end="")
        prefix = ","
    print("[]" if prefix == "[" else "\n]")


def can_show_progress(output: Path | None) -> bool:
    """Return whether a progress bar would not be drawn over the result."""
    return is_named_file(output) or not sys.stdout.isatty()


def show_activity(label: str) -> contextlib.AbstractContextManager[object]:
    """Show an indeterminate progress bar."""
    from nearkin.utils.progress import show_progress

    return show_progress(label)


def write_output(
    frames: pl.DataFrame | Iterable[pl.DataFrame],
    output: Path | None,
    progress_label: str | None = None,
    json_lines: bool = False,
    source_dialect: str | None = None,
) -> None:
    """Write a result table to `output`, or to standard output."""
    from nearkin.tables.writing import write_table

    with contextlib.ExitStack() as stack:
        if progress_label and can_show_progress(output):
            stack.enter_context(show_activity(progress_label))
        row_count = write_table(
            frames, output, json_lines=json_lines, source_dialect=source_dialect
        )
    if is_named_file(output):
        print_status(f"Wrote {format_count(row_count)} to {output}")
