"""Single rows of a text file or sheet, for the rules that separate data from titles and totals."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nearkin.tables.context import ReaderContext
from nearkin.tables.formatting import quote_cell
from nearkin.tables.messages import Text
from nearkin.tables.parsing.text import MISSING_MARKERS

MAX_INSPECTED_COLUMNS = 100
"""The leading columns of a wide table suffice to classify a row."""
SAMPLE_ROWS = 20

_VALUE = re.compile(r"[-+\u2212(\s$€£.]*\d[\d\s.,:/'%$€£)eETZ+-]*")
_MAX_VALUE_LENGTH = 50


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def nonempty_cells(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def select_cells(self, column_indices: Sequence[int]) -> list[str]:
        """Return the nonempty cells in these columns."""
        cells = (self.cells[index] for index in column_indices if index < len(self.cells))
        return [cell for cell in cells if cell]


def is_value(cell: str) -> bool:
    """Return whether a cell resembles a number, date or time, as opposed to a word."""
    return len(cell) < _MAX_VALUE_LENGTH and bool(_VALUE.fullmatch(cell))


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKERS and not is_value(cell)


def find_value_columns(rows: Sequence[Row]) -> list[int]:
    """Return the columns in which the last rows hold more values than words."""
    balances: Counter[int] = Counter()
    for row in rows[-SAMPLE_ROWS:]:
        for index, cell in enumerate(row.cells[:MAX_INSPECTED_COLUMNS]):
            if cell.lower() not in MISSING_MARKERS:
                balances[index] += 1 if is_value(cell) else -1
    return [index for index, balance in balances.items() if balance > 0]


def report_skipped_row(context: ReaderContext, row: Row, reason: Text) -> None:
    content = quote_cell(" ".join(row.nonempty_cells))
    context.add_note(
        t"Skipped {context.locate_line(row.line)}, {reason}: {content}.", is_essential=True
    )
