"""The exceptions and warnings about tables."""

from typing import Any

from nearkin.tables.messages import Message, Text


class TableError(ValueError):
    """A table cannot be read, used or written. The message gives the location and the remedy."""

    def __init__(self, message: Text) -> None:
        super().__init__(Message(message))


class CellError(TableError):
    """One cell is invalid.

    Attributes
    ----------
    row_index : int
        The row's position in the input, from 0.
    column : str or int
        The column's name, or its position in a table without names.
    reason : str
        The rest of the message, such as "holds 'x', which is not a finite number."
    """

    def __init__(self, row_index: int, column: str | int, reason: Text) -> None:
        self.row_index = int(row_index)
        self.column = column
        self.reason = Message(reason)
        super().__init__(t"Row {row_index} of column {column!r} {self.reason}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.row_index, self.column, self.reason)


class TableWarning(UserWarning):
    """Part of a table was skipped, or was read under an assumption that is worth checking."""

    def __init__(self, message: Text) -> None:
        super().__init__(Message(message))


class LeakageWarning(TableWarning):
    """A feature alone determines the target."""
