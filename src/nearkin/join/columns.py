"""Choose the columns that a join compares, and the featurizer for them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nearkin.join.featurizers import (
    GeoFeaturizer,
    JoinFeaturizer,
    MixedFeaturizer,
    PlanarFeaturizer,
    VectorFeaturizer,
)
from nearkin.join.text import TextFeaturizer, holds_matchable_text
from nearkin.tables.columns import Column, ColumnName, ColumnSource
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_list
from nearkin.tables.messages import Message, Option, join_texts
from nearkin.tables.names import describe_absent_column, match_names
from nearkin.tables.reading import TableReader, TypedTable
from nearkin.tables.roles import (
    PARTNER_ROLES,
    USED_ROLES,
    describe_exclusion,
    drop_resolved_notes,
    find_geo_pairs,
    infer_roles,
)
from nearkin.tables.vectors import has_vector_dtype
from nearkin.utils.validation import check_choice

_COMPARED_ROLES = (*USED_ROLES, "text")
_MAX_LISTED_NAMES = 100
_MAX_OTHER_COLUMNS_PER_TEXT = 3


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The arguments of `nearest_rows` that select columns, as the user spelled them."""

    id_names: Sequence[str]
    ignore: Sequence[str]
    roles: Mapping[str, str]
    coordinate_names: Mapping[str, str]
    """The column for each of the roles latitude and longitude, or easting and northing."""
    metric: str | None
    scale: bool | None

    def __post_init__(self) -> None:
        for role in self.roles.values():
            check_choice("role", role, (*_COMPARED_ROLES, "ignore"))
        for first, second in PARTNER_ROLES.items():
            if (first in self.coordinate_names) != (second in self.coordinate_names):
                raise TableError(t"{Option(first)} and {Option(second)} must both be given.")
        if len(self.coordinate_names) > 2:
            raise TableError(t"Pass either {Option('latitude')} or {Option('easting')}, not both.")


class ColumnSelection(NamedTuple):
    table: TypedTable
    """The searched rows, with at least the compared columns converted."""
    featurizer: JoinFeaturizer
    notes: list[str]
    """Why each other column is not compared."""


def _describe_unused(names: Sequence[str], reason: Message | str) -> list[str]:
    if not names:
        return []
    listing = format_list(list(map(repr, names)), _MAX_LISTED_NAMES)
    subject = f"Column {listing} is" if len(names) == 1 else f"Columns {listing} are"
    return [Message(t"{subject} left out, since {reason}")]


def _find_reason_to_omit_text(
    roles: Mapping[str, str], given_roles: Mapping[str, str], options: ColumnOptions
) -> Message | str | None:
    """Text outweighs other columns, so it is left out where those are evidently the subject."""
    other_roles = {name: role for name, role in roles.items() if role != "text"}
    text_count = len(roles) - len(other_roles)
    if not (text_count and other_roles) or "text" in given_roles.values():
        return None
    if _detect_point_featurizer(other_roles, options):
        return "it holds text, and the other columns are coordinates"
    if options.metric or options.scale is not None:
        option = (
            Option("metric", options.metric) if options.metric else Option("scale", options.scale)
        )
        return Message(t"it holds text, and {option} applies to the other columns")
    if len(other_roles) > _MAX_OTHER_COLUMNS_PER_TEXT * text_count:
        return "it holds text, and most columns do not"
    return None


def find_distinct_categories(
    columns: Mapping[ColumnName, Column],
    roles: Mapping[ColumnName, str],
    given_roles: Mapping[str, str],
) -> list[ColumnName]:
    """Return the inferred categories without a repeated level, unless no other column remains.

    Such a column, as a short list of codes, makes no two rows similar.
    """
    names = [
        name
        for name, column in columns.items()
        if roles[name] == "category"
        and name not in given_roles
        and not column.to_levels().drop_nulls().is_duplicated().any()
    ]
    return names if len(names) < len(columns) else []


def _infer_compared_roles(
    table: TypedTable,
    given_roles: Mapping[str, str],
    options: ColumnOptions,
    absent_names: Collection[str] = (),
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the roles of the columns that can be compared, and a note on each of the others."""
    kinds = table.schema.kinds
    known_roles: dict[ColumnName, str] = {
        name: given_roles.get(name, "ignore")
        for name, kind in kinds.items()
        if name in given_roles or kind == "other"
    }
    text_names = [
        name
        for name, kind in kinds.items()
        if given_roles.get(name) == "text"
        or (
            kind == "text"
            and name not in (*given_roles, *absent_names)
            and holds_matchable_text(table.frame[name], is_only_column=len(kinds) == 1)
        )
    ]
    known_roles |= dict.fromkeys(text_names, "text")
    try:
        roles, columns = infer_roles(ColumnSource(table), known_roles, _COMPARED_ROLES)
    except TableError as error:
        # The reader's notes, such as which sheet it chose, may be the cause.
        error.args = (join_texts("\n", [error.args[0], *table.notes]),)
        raise
    roles |= {name: "ignore" for name in absent_names if roles[name] == "text"}
    text_names = [name for name in kinds if roles[name] == "text"]
    roles |= dict.fromkeys(find_distinct_categories(columns, roles, given_roles), "id")
    notes: dict[str, str] = {
        name: describe_exclusion(name, roles[name], kind)
        for name, kind in kinds.items()
        if roles[name] not in _COMPARED_ROLES
    }
    for name in notes:
        if roles[name] == "vector":
            notes[name] = (
                f"Column {name!r} is left out, since it holds vectors as text. To compare rows by "
                "them, store them as lists, as in a Parquet file."
            )
    compared_roles = {name: roles[name] for name in kinds if roles[name] in _COMPARED_ROLES}
    if reason := _find_reason_to_omit_text(compared_roles, given_roles, options):
        for name in text_names:
            option = Option("roles", {name: "text"})
            [notes[name]] = _describe_unused([name], Message(t"{reason}; {option} includes it."))
            del compared_roles[name]
    return compared_roles, notes


def _create_point_featurizer(
    names_by_role: Mapping[str, str], metric: str | None
) -> JoinFeaturizer:
    if "latitude" not in names_by_role:
        if metric == "haversine":
            raise TableError(t"{Option('metric', metric)} needs a latitude and a longitude.")
        names = [names_by_role["easting"], names_by_role["northing"]]
        return PlanarFeaturizer(names, metric or "euclidean")
    if metric not in (None, "haversine"):
        raise TableError(
            t"Latitudes and longitudes are compared by great-circle distance, not with "
            t"{Option('metric', metric)}."
        )
    return GeoFeaturizer([names_by_role["latitude"], names_by_role["longitude"]], "haversine")


def _detect_point_featurizer(
    roles: Mapping[str, str], options: ColumnOptions
) -> JoinFeaturizer | None:
    """Return a featurizer if `roles` are one pair of coordinates, and `options` allow it."""
    names_by_role = {role: name for name, role in roles.items()}
    if len(roles) != 2:
        return None
    is_geo = "latitude" in names_by_role and options.metric in (None, "haversine")
    is_planar = "easting" in names_by_role and not options.scale
    return _create_point_featurizer(names_by_role, options.metric) if is_geo or is_planar else None


def _create_table_featurizer(
    table: TypedTable, roles: Mapping[str, str], options: ColumnOptions
) -> JoinFeaturizer:
    if "text" in roles.values():
        return TextFeaturizer.fit(table, roles, options.metric, options.scale)
    if featurizer := _detect_point_featurizer(roles, options):
        return featurizer
    return MixedFeaturizer.fit(table, roles, options.metric or "euclidean", options.scale)


def _create_vector_featurizer(
    table: TypedTable, names: Sequence[str], metric: str
) -> JoinFeaturizer:
    name, *other_names = names
    if other_names:
        raise TableError(
            t"Columns {name!r} and {other_names[0]!r} both hold vectors. Keep one, as with "
            t"{Option('ignore', other_names)}."
        )
    vectors = table.frame[name].drop_nulls()
    return VectorFeaturizer([name], metric, len(vectors[0]) if len(vectors) else 1)


def _select_usable_columns(
    table: TypedTable,
    given_roles: Mapping[str, str],
    options: ColumnOptions,
    absent_names: Collection[str] = (),
) -> ColumnSelection:
    """Select a column of vectors if there is one, or else all that can be compared.

    `absent_names` get no note, since no option can include a column that the queries lack.
    """
    metric = options.metric or "euclidean"
    names = [name for name in table.schema.names if name not in absent_names]
    vector_names = [column.name for column in table.frame if has_vector_dtype(column)]
    if vector_names:
        featurizer = _create_vector_featurizer(table, vector_names, metric)
        option = Option("ignore", vector_names)
        reason = Message(t"a column of vectors is compared alone; {option} prevents that.")
    else:
        roles, notes = _infer_compared_roles(table, given_roles, options, absent_names)
        if metric != "haversine":
            featurizer = _create_table_featurizer(table, roles, options)
            return ColumnSelection(
                table, featurizer, [notes[name] for name in names if name in notes]
            )
        pairs = find_geo_pairs(dict(roles.items()))
        if len(pairs) != 1:
            raise TableError(
                t"Name the columns with {Option('latitude')} and {Option('longitude')}."
            )
        featurizer = GeoFeaturizer(list(map(str, pairs[0])), metric)
        reason = Message(t"{Option('metric', metric)} uses only coordinates.")
    unused_names = [name for name in names if name not in featurizer.names]
    return ColumnSelection(table, featurizer, _describe_unused(unused_names, reason))


def _select_named_coordinates(
    searched: TableReader, candidate_names: Sequence[str], options: ColumnOptions
) -> ColumnSelection:
    names_by_role = {
        role: searched.find_column(name) for role, name in options.coordinate_names.items()
    }
    roles = {name: role for role, name in names_by_role.items()}
    first, second = map(Option, names_by_role)
    if len(roles) != 2:
        raise TableError(t"{first} and {second} must name two columns.")
    notes = _describe_unused(
        [name for name in candidate_names if name not in roles],
        Message(
            t"{first} and {second} name the only compared columns; {Option('roles', roles)} in "
            t"their place compares the others too."
        ),
    )
    featurizer = _create_point_featurizer(names_by_role, options.metric)
    return ColumnSelection(searched.infer_columns(list(roles)), featurizer, notes)


def _list_candidates(reader: TableReader, options: ColumnOptions) -> list[str]:
    """Return the columns that no option excludes. A lone column can be the id too."""
    names = reader.column_names
    excluded_names = set(match_names(options.id_names if len(names) > 1 else (), names).values())
    excluded_names -= set(match_names(options.roles, names).values())
    excluded_names |= set(match_names(options.ignore, names).values())
    return [name for name in names if name not in excluded_names]


def _check_query_columns(names: Sequence[str], queries: TableReader) -> None:
    matches = match_names(names, queries.column_names)
    if absent_names := [name for name in names if name not in matches]:
        unmatched_names = [name for name in queries.column_names if name not in matches.values()]
        problem = describe_absent_column(
            absent_names[0], queries.column_names, queries.source_name, unmatched_names
        )
        remedy = t" To compare only the shared columns, pass {Option('ignore', absent_names)}."
        raise TableError(Message(problem, remedy if matches else ""))


def select_columns(
    searched: TableReader, queries: TableReader | None, options: ColumnOptions
) -> ColumnSelection:
    """Choose the columns of `searched` to compare.

    `queries` must have them all, unless the tables share nothing usable but a pair of coordinates.
    """
    query_names = queries.column_names if queries else searched.column_names
    for name in options.ignore:
        if not match_names([name], query_names):
            searched.find_column(name)  # raises if neither table has it
    candidate_names = _list_candidates(searched, options)
    if options.coordinate_names:
        return _select_named_coordinates(searched, candidate_names, options)
    if not candidate_names:
        raise TableError(f"{searched.source_name} has no column left to compare rows by.")
    given_roles = {searched.find_column(name): role for name, role in options.roles.items()}

    def infer_columns(names: Sequence[str]) -> TypedTable:
        labels = [name for name in names if given_roles.get(name) in ("category", "text")]
        table = searched.infer_columns(names, labels)
        return replace(table, notes=drop_resolved_notes(table.notes, given_roles))

    if queries is None:
        return _select_usable_columns(infer_columns(candidate_names), given_roles, options)

    matches = match_names(candidate_names, query_names)
    absent_names = [name for name in candidate_names if name not in matches]
    absence_notes = _describe_unused(absent_names, "the query table has no such column.")
    absence_notes += _describe_unused(
        [name for name in _list_candidates(queries, options) if name not in matches.values()],
        "the searched table has no such column.",
    )
    reader_notes = []
    if absent_names and len(matches) >= 2:
        # The absent columns are not converted, so that none of their cells can be an error.
        shared = infer_columns(list(matches))
        if "number" in shared.schema.kinds.values():
            roles, notes = _infer_compared_roles(shared, given_roles, options)
            if featurizer := _detect_point_featurizer(roles, options):
                return ColumnSelection(shared, featurizer, [*notes.values(), *absence_notes])
        reader_notes = shared.notes
    table = infer_columns(candidate_names)
    selection = _select_usable_columns(table, given_roles, options, set(absent_names))
    _check_query_columns(selection.featurizer.names, queries)
    return selection._replace(notes=reader_notes + selection.notes + absence_notes)
