import pickle

from nearkin.tables.errors import CellError, TableError
from nearkin.tables.formatting import escape_control_characters
from nearkin.tables.messages import Message, Option, join_texts, render_message


def format_flag(option):
    return f"--{option.keyword} {option.value}"


def test_nested_message_keeps_options_and_leaves_data_alone():
    choices = join_texts(" or ", [Option("dates", "dmy"), Option("dates", "mdy")])
    cell = "dates='dmy'"
    error = TableError(t"{cell} in {1234:,} rows: pass {choices}.")
    assert str(error) == "dates='dmy' in 1,234 rows: pass dates='dmy' or dates='mdy'."
    expected = "dates='dmy' in 1,234 rows: pass --dates dmy or --dates mdy."
    assert render_message(error, format_flag) == expected
    assert render_message(ValueError("plain"), format_flag) == "plain"


def test_errors_keep_their_fields_when_pickled():
    error = pickle.loads(pickle.dumps(CellError(3, "x", t"needs {Option('na', 'lost')}.")))
    assert (error.row_index, error.column) == (3, "x")
    assert render_message(error, format_flag) == "Row 3 of column 'x' needs --na lost."
    assert pickle.loads(pickle.dumps(Message(Option("k", 1)))).parts == (Option("k", 1),)


def test_control_characters_are_escaped():
    assert escape_control_characters("é\x1b[2J\u202e\n") == "é\\x1b[2J\\u202e\\n"
