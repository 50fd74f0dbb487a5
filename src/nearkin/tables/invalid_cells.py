"""Collection of a table's invalid cells, so that one error reports them all."""

from dataclasses import dataclass, field

import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import quote_cell
from nearkin.tables.messages import Message, Option, Text, join_texts
from nearkin.tables.parsing.text import trim_cells
from nearkin.utils.arrays import Ints

_MAX_EXAMPLES = 8  # distinct values for each column
_MAX_SUGGESTED_LENGTH = 30


@dataclass
class _InvalidCells:
    """The cells of one column that are invalid for one reason."""

    name: str
    reason: Message
    may_be_marker: bool
    count: int = 0
    first_lines: dict[str, int] = field(default_factory=dict)
    """The first line of each distinct value, for at most one more than `_MAX_EXAMPLES` values."""

    def format_examples(self, row_term: str) -> str:
        examples = [
            f"{quote_cell(cell)} ({row_term} {line})" for cell, line in self.first_lines.items()
        ]
        if len(examples) > _MAX_EXAMPLES:
            examples[_MAX_EXAMPLES:] = ["..."]
        return ", ".join(examples)

    def describe(self, row_term: str) -> Message:
        count = "1 cell is" if self.count == 1 else f"{self.count:,} cells are"
        return Message(t"In {self.name!r}, {count} {self.reason}: {self.format_examples(row_term)}")


class InvalidCellLog:
    """The invalid cells of all batches so far, in memory that does not grow with the rows."""

    def __init__(self, context: ReaderContext) -> None:
        self._context = context
        self._entries: dict[tuple[str, str], _InvalidCells] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(
        self, name: str, cells: pl.Series, lines: Ints, reason: Text, *, may_be_marker: bool = True
    ) -> None:
        """Record cells of text. `reason` follows "which is", as in "not a date"."""
        reason = Message(reason)
        entry = self._entries.setdefault((name, reason), _InvalidCells(name, reason, may_be_marker))
        entry.count += len(cells)
        cells = trim_cells(cells)
        for row_index in cells.arg_unique().head(_MAX_EXAMPLES + 1):
            if len(entry.first_lines) <= _MAX_EXAMPLES:
                entry.first_lines.setdefault(cells[row_index], int(lines[row_index]))

    def flush_as_notes(self) -> None:
        for entry in self._entries.values():
            self._context.add_note(
                t"In column {entry.name!r}, each cell that is {entry.reason} is read as missing, "
                t"such as {entry.format_examples(self._context.row_term)}.",
                key=f"invalid cells in {entry.name}",
                is_essential=True,
            )
        self._entries.clear()

    def create_error(self, *, suggests_text: bool, later_error: TableError | None) -> TableError:
        """Return the error that lists every column, its invalid values and the remedies."""
        entries = sorted(self._entries.values(), key=lambda entry: min(entry.first_lines.values()))
        first = entries[0]
        cell, line = next(iter(first.first_lines.items()))
        lines: list[Text] = [t"which is {first.reason}."]
        if (count := sum(entry.count for entry in entries)) > 1:
            lines = [t"{lines[0]} In all, {count:,} cells are invalid:"]
            lines += [t"  {entry.describe(self._context.row_term)}" for entry in entries]
        lines.append(self._describe_remedies(entries, suggests_text))
        if later_error is not None:
            lines.append(later_error.args[0])
        reason = join_texts("\n" if count > 1 else " ", lines)
        return self._context.create_cell_error(line, first.name, cell, reason)

    @staticmethod
    def _describe_remedies(entries: list[_InvalidCells], suggests_text: bool) -> Message:
        options = [Option("invalid_as_na", True)]
        markers = list(dict.fromkeys(cell for entry in entries for cell in entry.first_lines))
        if (
            all(entry.may_be_marker for entry in entries)
            and len(markers) <= _MAX_EXAMPLES
            and max(map(len, markers)) <= _MAX_SUGGESTED_LENGTH
        ):
            options.insert(0, Option("na", markers))
        remedy = t"Correct such cells, or read them as missing with {join_texts(' or ', options)}"
        if not suggests_text:
            return Message(remedy, ".")
        names = list(dict.fromkeys(entry.name for entry in entries))
        return Message(t"{remedy}, or as text with {Option('text', names)}.")
