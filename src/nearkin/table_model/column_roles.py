"""The role of each column of a `TableModel`'s table."""

from dataclasses import dataclass
from typing import Self, get_args

import polars as pl

from nearkin.tables.messages import Message, Option
from nearkin.tables.reading import TypedTable
from nearkin.tables.roles import MODEL_ROLES, describe_exclusion
from nearkin.tables.schema import Kind, Schema
from nearkin.utils.state import StateDict, check_state

_INFERRED_EXCLUDED_ROLES = ("id", "constant", "text", "time")


@dataclass(frozen=True)
class ColumnRoles:
    """What `fit` decided about the columns. Updates never change it.

    Attributes
    ----------
    target : str
    id : str or None
        None if the ids are row numbers or come from a pandas index.
    group, time : str or None
    roles : dict
        The role of every column but the target, in the table's order.
    schema : Schema
        The types of the features, the time and the target.
    is_group_literal : bool
        Whether group names are compared exactly as written.
    is_geo_only : bool
        Whether the haversine metric excludes all but a latitude and a longitude.
    index_name : str or None
        The name of the pandas index that gave the ids, if one did.
    excluded_kinds : dict
        The kind of each column that is not a feature although no option names it.
    """

    target: str
    id: str | None
    group: str | None
    time: str | None
    roles: dict[str, str]
    schema: Schema
    is_group_literal: bool
    is_geo_only: bool
    index_name: str | None
    excluded_kinds: dict[str, Kind]

    def _select_names(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def feature_names(self) -> list[str]:
        # Models of version 0.3.0 exclude the columns with the role "text".
        return [
            name for name in self._select_names(*MODEL_ROLES) if name not in self.excluded_kinds
        ]

    @property
    def stored_names(self) -> list[str]:
        """The columns whose cells the model stores, in addition to the ids."""
        stored_names = {*self.feature_names, *self._select_names("group", "time", "show")}
        return [name for name in self.roles if name in stored_names]

    @property
    def shown_names(self) -> list[str]:
        """The columns that explanations list and the distance ignores."""
        return self._select_names("show")

    @property
    def optional_names(self) -> list[str]:
        """The columns of `schema` that added rows may lack."""
        return [name for name in self._select_names("time", "show") if name == self.time]

    @property
    def query_schema(self) -> Schema:
        return self.schema.select(self.feature_names)

    def find_ids(self, table: TypedTable) -> pl.Series | None:
        """Return the id column of a later table, or else its pandas index, if it has either."""
        is_other_column = self.index_name == self.target or self.index_name in self.roles
        return table.find_ids(self.id or (None if is_other_column else self.index_name))

    def _describe_exclusion(self, name: str, role: str) -> Message:
        kind = self.excluded_kinds.get(name)
        prefix = f"Column {name!r} is left out, since"
        if role == "show":
            return Message(t"Column {name!r} is only displayed, since {Option(role)} names it.")
        if kind is None:
            return Message(t"{prefix} {Option(role)} names it.")
        if self.is_geo_only:
            return Message(t"{prefix} {Option('metric', 'haversine')} uses only coordinates.")
        return describe_exclusion(name, "id" if role == "time" else role, kind)

    def describe_exclusions(self) -> dict[str, Message]:
        """Return, for each column that is not a feature, the reason and the remedy."""
        return {
            name: self._describe_exclusion(name, role)
            for name, role in self.roles.items()
            if role not in MODEL_ROLES or name in self.excluded_kinds
        }

    def get_state(self) -> StateDict:
        return {
            "target": self.target,
            "id": self.id,
            "group": self.group,
            "time": self.time,
            "roles": dict(self.roles),
            "schema": self.schema.get_state(),
            "literal_group": self.is_group_literal,
            "geo_only": self.is_geo_only,
            "index_name": self.index_name,
            "excluded_kinds": dict(self.excluded_kinds),
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        # Files of 0.3.0 do not have the kinds. Any column can be a category, as text can.
        default_kinds = {
            name: "text"
            for name, role in state["roles"].items()
            if role in _INFERRED_EXCLUDED_ROLES
        }
        columns = cls(
            target=state["target"],
            id=state["id"],
            group=state["group"],
            time=state["time"],
            roles=dict(state["roles"]),
            schema=Schema.from_state(state["schema"]),
            is_group_literal=bool(state.get("literal_group")),
            is_geo_only=bool(state.get("geo_only")),
            index_name=state.get("index_name"),
            excluded_kinds=dict(state.get("excluded_kinds", default_kinds)),
        )
        texts = [columns.target, columns.index_name or "", *columns.roles, *columns.roles.values()]
        check_state(
            all(isinstance(text, str) for text in texts), "a column name or role is not text"
        )
        for name in (columns.id, columns.group, columns.time):
            check_state(name is None or name in columns.roles, "a column is unknown")
        for kind in columns.excluded_kinds.values():
            check_state(kind in get_args(Kind.__value__), "a column has an unknown type")
        typed_names = {columns.target, *columns.feature_names}
        check_state(typed_names <= set(columns.schema.names), "a column has no type")
        return columns
