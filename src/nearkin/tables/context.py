"""The state of one read: its validated options, and the notes and errors that it reports."""

from collections.abc import Collection, Sequence

from nearkin.tables.errors import TableError
from nearkin.tables.formatting import quote_cell
from nearkin.tables.messages import Message, Option, Text
from nearkin.tables.names import escape_name
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.schema import DATE_ORDERS, FRAME_DIALECT, MAX_YEAR_RANGE

MAX_COLUMNS = 16_384

_DECIMAL_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_MAX_NOTES = 50


def _create_option_error(keyword: str, value: object, expected: str) -> TableError:
    return TableError(t"{Option(keyword)} must be {expected}; got {value!r}.")


def _check_choice(keyword: str, value: str | None, choices: Collection[str]) -> str:
    if value and value not in choices:
        raise _create_option_error(keyword, value, " or ".join(map(repr, choices)))
    return value or ""


def _check_delimiter(separator: str | None) -> str:
    delimiter = _DELIMITERS.get(separator or "", separator or "")
    if delimiter and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
        raise _create_option_error("separator", separator, "one ASCII character or 'tab'")
    return delimiter


def is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except LookupError, ValueError:
        return False
    return True


class ReaderContext:
    """What the stages of one read share. An option that was not given is empty or None."""

    def __init__(self, source_name: str, options: ReadOptions) -> None:
        for keyword in options.keys() - ReadOptions.__optional_keys__:
            raise TypeError(f"Got an unexpected keyword argument {keyword!r}.")
        self.source_name = source_name
        self.encoding = options.get("encoding") or ""
        self.delimiter = _check_delimiter(options.get("separator"))
        self.quotes = _check_choice("quotes", options.get("quotes"), ("literal", "multiline"))
        self.header_line = options.get("header_line")
        self.sheet = options.get("sheet")
        decimal = _check_choice("decimal", options.get("decimal"), _DECIMAL_MARKS)
        self.decimal_mark = _DECIMAL_MARKS.get(decimal, "")
        self.date_order = _check_choice("dates", options.get("dates"), DATE_ORDERS)
        self.max_year = options.get("max_year")
        self.na = tuple(map(str, as_name_tuple(options.get("na"))))
        self.invalid_as_na = options.get("invalid_as_na", False)
        self.literal_names = as_name_tuple(options.get("text"))
        self.keep_totals = options.get("keep_totals", False)
        if self.encoding and not is_text_encoding(self.encoding):
            raise _create_option_error("encoding", self.encoding, "the name of a text encoding")
        if self.header_line is not None and self.header_line < 0:
            expected = "a line number from 1, or 0 for no header"
            raise _create_option_error("header_line", self.header_line, expected)
        if self.max_year is not None and self.max_year not in MAX_YEAR_RANGE:
            raise _create_option_error("max_year", self.max_year, "a year of four digits")

        self.expected_names: Sequence[str] = ()
        """Column names that identify the sheet and the header."""
        self.fallback_encoding = ""
        """The encoding of a file that is not Unicode, if an earlier read was given one."""
        self.dialect = FRAME_DIALECT
        """As in `Schema`. The format's reader sets it."""
        self.row_term = "row"
        """What a row's number counts: "row", or "line" in a text file."""
        self._pending_notes: list[str] = []
        self._note_keys: set[str] = set()

    def locate_line(self, line: int) -> str:
        return f"{self.row_term} {line} of {self.source_name}"

    def describe_line(self, line: int, predicate: Text) -> Message:
        return Message(t"{self.row_term.capitalize()} {line} of {self.source_name} {predicate}")

    def create_line_error(self, line: int, predicate: Text) -> TableError:
        return TableError(self.describe_line(line, predicate))

    def create_cell_error(self, line: int, name: str, cell: object, reason: Text) -> TableError:
        """Return an error for one cell. `reason` continues the sentence, as in "which is ..."."""
        return self.create_line_error(line, t"has {quote_cell(cell)} in column {name!r}, {reason}")

    def add_note(self, text: Text, *, key: str | None = None, is_essential: bool = False) -> None:
        """Record a note, once for each `key`. Beyond a limit, only essential notes are kept."""
        note = Message(text)
        key = key or note
        if key not in self._note_keys and (is_essential or len(self._note_keys) < _MAX_NOTES):
            self._note_keys.add(key)
            self._pending_notes.append(note)

    def pop_notes(self) -> list[str]:
        notes = self._pending_notes
        self._pending_notes = []
        return notes

    def check_column_count(self, column_count: int) -> None:
        if column_count > MAX_COLUMNS:
            raise TableError(
                f"{self.source_name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}. "
                "Use a NumPy array for data this wide."
            )

    def check_names(self, labels: Collection[object]) -> list[str]:
        """Return the column names for a source that declares its columns, such as a frame."""
        self.check_column_count(len(labels))
        names = [escape_name(str(label), index) for index, label in enumerate(labels)]
        if len(set(names)) < len(names):
            raise TableError(f"The column names of {self.source_name} must differ.")
        return names
