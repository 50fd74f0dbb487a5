"""The types of a table's columns, which a model keeps in order to read later tables alike."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self, get_args

from nearkin.utils.introspection import hide_members
from nearkin.utils.state import StateDict, check_state

type Kind = Literal["number", "date", "time", "text", "other"]
"""A "time" is a time of day. Lists, structs and binary values are "other", and stay unconverted."""
type PreservedMarkers = Literal["nothing", "NA", "all"]

DATE_ORDERS = ("dmy", "mdy", "ymd")
MAX_YEAR_RANGE = range(1000, 10_000)
FRAME_DIALECT = "frame"
WORKBOOK_DIALECT = "workbook"

_MAX_CODE_LENGTH = 64


@dataclass(frozen=True)
class ColumnType:
    kind: Kind
    unit: str = ""
    """The unit or currency that each number carried, such as "kg" or "$"."""
    date_order: str = ""
    max_year: int | None = None
    """The latest year that two digits can mean, if the user gave one."""
    preserved_markers: PreservedMarkers = "nothing"
    """The missing-value markers that are ordinary values in this text column."""
    code_length: int = 0
    """The length to which digit strings are zero-padded, or 0."""

    @property
    def is_literal(self) -> bool:
        """Whether the cells are taken as written, with their letter case."""
        return self.preserved_markers == "all"

    def get_state(self) -> StateDict:
        return {
            "kind": self.kind,
            "unit": self.unit,
            "date_order": self.date_order,
            "max_year": self.max_year,
            "keeps": self.preserved_markers,
            "digits": self.code_length,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        column_type = cls(
            kind=state["kind"],
            unit=state["unit"],
            date_order=state["date_order"],
            max_year=state.get("max_year"),
            preserved_markers=state["keeps"],
            code_length=state["digits"],
        )
        is_valid = (
            column_type.kind in get_args(Kind.__value__)
            and isinstance(column_type.unit, str)
            and column_type.date_order in ("", *DATE_ORDERS)
            and (column_type.max_year is None or column_type.max_year in MAX_YEAR_RANGE)
            and column_type.preserved_markers in get_args(PreservedMarkers.__value__)
            and isinstance(column_type.code_length, int)
            and 0 <= column_type.code_length <= _MAX_CODE_LENGTH
        )
        check_state(is_valid, "a column has an unknown type")
        return column_type


LITERAL_TEXT = ColumnType("text", preserved_markers="all")


@hide_members("from_state", "get_state", "select")
@dataclass(frozen=True)
class Schema:
    """Each column's type, and the conventions of the file that they were inferred from.

    A schema holds no cell. Its conventions resolve only what a later file leaves ambiguous.

    Attributes
    ----------
    names : list of str
    kinds : dict
        Each column's kind: "number", "date", "time", "text" or "other".
    """

    columns: dict[str, ColumnType]
    dialect: str = FRAME_DIALECT
    """A text file's delimiter, "workbook" or "frame". One dialect tends to mean one locale."""
    decimal_mark: str = ""
    na: tuple[str, ...] = ()
    encoding: str = ""
    """The encoding that the user gave, if any."""

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: column_type.kind for name, column_type in self.columns.items()}

    def select(self, names: Iterable[str]) -> Self:
        return dataclasses.replace(self, columns={name: self.columns[name] for name in names})

    def get_state(self) -> StateDict:
        return {
            "columns": [
                {"name": name, **column_type.get_state()}
                for name, column_type in self.columns.items()
            ],
            "form": self.dialect,
            "decimal": self.decimal_mark,
            "na": list(self.na),
            "encoding": self.encoding,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        columns = {column["name"]: ColumnType.from_state(column) for column in state["columns"]}
        encoding = state.get("encoding", "")
        strings = [*columns, *state["na"], state["form"], encoding]
        check_state(all(isinstance(text, str) for text in strings), "a schema name is not a string")
        check_state(len(columns) == len(state["columns"]), "the schema repeats a column")
        check_state(state["decimal"] in ("", ".", ","), "the schema has an unknown decimal mark")
        return cls(columns, state["form"], state["decimal"], tuple(state["na"]), encoding)
