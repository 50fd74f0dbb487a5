"""Infer each typed column's role in a model. No rule depends on the order of the rows."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping

import numpy as np

from nearkin.tables.columns import Column, ColumnName, ColumnSource
from nearkin.tables.errors import TableError, TableWarning
from nearkin.tables.messages import Message, Option
from nearkin.tables.names import split_words, suggest_name
from nearkin.tables.parsing.text import format_cells, is_case_significant, normalize_levels
from nearkin.tables.schema import ColumnType, Kind
from nearkin.tables.text_detection import compute_text_profile
from nearkin.tables.vectors import holds_vectors
from nearkin.utils.arrays import Floats

USED_ROLES = (
    *("number", "category", "ordinal", "date", "time_of_day"),
    *("latitude", "longitude", "easting", "northing"),
)
MODEL_ROLES = (*USED_ROLES, "text", "vector")
"""The roles that the automatic model uses."""
UNUSED_ROLES = ("id", "constant", "ignore")
CASED = "cased"
"""A role that users can give: a category whose levels are case-sensitive."""
PARTNER_ROLES = {"latitude": "longitude", "easting": "northing"}
"""The roles that form a point together."""

_DEFAULT_ROLES: dict[Kind, str] = {
    "number": "number",
    "date": "date",
    "time": "time_of_day",
    "text": "category",
}
_EXCLUSION_REASONS = {
    "id": "looks like an id",
    "text": "holds free text",
    "vector": "holds vectors",
    "constant": "has only one value",
}
_COORDINATE_WORDS = {
    "latitude": {"lat", "latitude"},
    "longitude": {"lon", "lng", "long", "longitude"},
    "easting": {"easting", "eastings"},
    "northing": {"northing", "northings"},
}
_MAX_DEGREES = {"latitude": 90, "longitude": 360}
_ID_WORDS = {"id", "uuid", "guid", "idx", "rowid", "rownames", "unnamed"}
_ID_NAMES = (["index"], ["key"], ["unnamed", "0"], ["index", "level", "0"])
# These name an id only if the values are consecutive.
_SERIAL_WORDS = {"index", "key", "no", "nr", "num", "number", "row", "serial", "code", "ref"}
_POSTCODE_WORDS = {"zip", "zipcode", "postcode", "postal"}
_TIME_WORDS = {"year", "day", "time", "age"}
_MIN_ROWS_FOR_UNIQUENESS = 20  # with fewer rows, values are often all distinct by chance
_MIN_TEXT_WORDS = 2.5  # a person's name has fewer, and is an id
_MIN_SENTENCE_WORDS = 4
_MIN_SINGLETON_FRACTION = 0.1  # about the rate at which new rows have an unseen value
_MIN_PACKED_DATE = 10_000_000  # as in 20240131


def _is_row_counter(distinct: Floats, row_count: int, words: list[str]) -> bool:
    """Return whether integers number the rows, of which a random split may have kept only some."""
    density = len(distinct) / (np.ptp(distinct) + 1)
    is_sequence = len(distinct) == row_count >= _MIN_ROWS_FOR_UNIQUENESS and density >= 0.5
    if not is_sequence or _TIME_WORDS.intersection(words):
        return False
    if words[-1] in _SERIAL_WORDS or words[-1].endswith("id") or words[0] in _ID_WORDS:
        return True
    # The second test is the probability that the split dropped every number from 1 to the first.
    return bool(distinct[0] >= 0 and (1 - density) ** max(distinct[0] - 1, 0) > 0.001)


def _infer_number_role(
    words: list[str], distinct: Floats, present_count: int, row_count: int
) -> str:
    for role, role_words in _COORDINATE_WORDS.items():
        max_value = _MAX_DEGREES.get(role, np.inf)
        if role_words.intersection(words) and np.abs(distinct).max() <= max_value:
            return role
    if (distinct != np.round(distinct)).any():
        return "number"
    if words[-1] in _ID_WORDS or words in _ID_NAMES:
        return "id" if len(distinct) > 0.8 * present_count else "category"
    if _is_row_counter(distinct, row_count, words):
        return "id"
    return "category" if _POSTCODE_WORDS.intersection(words) else "number"


def _holds_free_text(column: Column, distinct_count: int, present_count: int) -> bool:
    """Return whether a string column has phrases that vary too much to be a category."""
    if distinct_count <= _MIN_SINGLETON_FRACTION * present_count:
        return False
    profile = compute_text_profile(column.name, column.to_levels())
    if not profile.is_language:
        return False
    if 2 * distinct_count > present_count:
        return profile.mean_word_count >= _MIN_TEXT_WORDS
    min_singleton_count = max(_MIN_SINGLETON_FRACTION * present_count, _MIN_ROWS_FOR_UNIQUENESS)
    has_new_values = profile.singleton_count > min_singleton_count
    return has_new_values and profile.mean_word_count >= _MIN_SENTENCE_WORDS


def _infer_role(column: Column) -> str:
    words = split_words(column.name) or [""]
    row_count = len(column.values)
    if column.kind == "text":
        levels = column.to_levels().drop_nulls()
        present_count = len(levels)
        distinct_count = levels.n_unique()
    else:
        numbers = column.to_numbers()
        numbers = numbers[~np.isnan(numbers)]
        distinct = np.unique(numbers)
        present_count = len(numbers)
        distinct_count = len(distinct)
    if distinct_count <= 1 and present_count in (0, row_count):
        return "constant"
    if column.is_index:
        return "id"
    if column.level_order is not None:
        return "ordinal"
    if column.kind == "number":
        return _infer_number_role(words, distinct, present_count, row_count)
    if column.kind != "text":
        return _DEFAULT_ROLES[column.kind]
    if holds_vectors(column.values):
        return "vector"
    if _holds_free_text(column, distinct_count, present_count):
        return "text"
    has_id_name = words[-1] in _ID_WORDS | {"index", "key"} or words in _ID_NAMES
    has_evidence = present_count >= _MIN_ROWS_FOR_UNIQUENESS or has_id_name
    return "id" if has_evidence and distinct_count > 0.9 * present_count else "category"


def _decide_case_sensitivity(column: Column, is_requested: bool) -> Column:
    if column.kind != "text":
        return column
    if column.level_order is not None:
        levels = normalize_levels(format_cells(column.level_order))
        is_significant = levels.n_unique() > levels.str.to_lowercase().n_unique()
    else:
        is_significant = is_case_significant(column.spellings)
    if is_requested or is_significant or column.type.is_literal:
        return dataclasses.replace(column, keeps_case=True)
    return column


def _choose_kind(role: str, column: Column) -> Kind:
    """Return the kind in which a column must be read in order to have this role."""
    kind = column.kind
    if role in ("category", "ordinal"):
        return kind if kind in ("date", "time") else "text"
    if role == "text":
        return "text"
    if role == "vector":
        return kind if kind == "text" else "other"
    if role == "time_of_day":
        return "time"
    if role == "date":
        is_day_count = kind == "number" and not (column.to_numbers() >= _MIN_PACKED_DATE).any()
        return "number" if is_day_count else "date"
    return kind if kind in ("date", "time") else "number"


def _find_pairs(
    roles: Mapping[ColumnName, str], first_role: str
) -> list[tuple[ColumnName, ColumnName]]:
    """Pair columns by the rest of their names, or else in order."""
    pair_roles = (first_role, PARTNER_ROLES[first_role])
    role_words = set().union(*(_COORDINATE_WORDS[role] for role in pair_roles))

    def get_stem(name: ColumnName) -> list[str]:
        return [word for word in split_words(name) if word not in role_words]

    firsts, seconds = ([name for name in roles if roles[name] == role] for role in pair_roles)
    if sorted(map(get_stem, firsts)) == sorted(map(get_stem, seconds)):
        firsts.sort(key=get_stem)
        seconds.sort(key=get_stem)
    return list(zip(firsts, seconds, strict=False))


def find_geo_pairs(roles: Mapping[ColumnName, str]) -> list[tuple[ColumnName, ColumnName]]:
    """Return each latitude with its longitude."""
    return _find_pairs(roles, "latitude")


def find_point_pairs(roles: Mapping[ColumnName, str]) -> list[tuple[ColumnName, ColumnName]]:
    """Return each latitude with its longitude, and then each easting with its northing."""
    return [pair for role in PARTNER_ROLES for pair in _find_pairs(roles, role)]


def check_latitudes(source: ColumnSource, column: Column) -> None:
    if (is_invalid := np.abs(column.to_numbers()) > _MAX_DEGREES["latitude"]).any():
        reason = "which is not a latitude in degrees."
        raise source.create_cell_error(column, int(is_invalid.argmax()), reason)


def describe_exclusion(name: ColumnName, role: str, kind: Kind) -> Message:
    """Return why a column with an unused role is left out, and the option that includes it."""
    if kind == "other":
        return Message(f"Column {name!r} is left out, since it holds nested or binary values.")
    reason = _EXCLUSION_REASONS.get(role, "is ignored")
    option = Option("roles", {name: _DEFAULT_ROLES[kind]})
    return Message(t"Column {name!r} is left out, since it {reason}; {option} includes it.")


def drop_resolved_notes(notes: list[str], given_roles: Mapping[str, str]) -> list[str]:
    """Return the reader's `notes`, without those that suggest one of `given_roles`."""
    options = [Option("roles", {name: role}) for name, role in given_roles.items()]
    return [note for note in notes if not any(part in options for part in Message(note).parts)]


def _check_given_roles(
    given_roles: Mapping[ColumnName, str], names: Mapping[ColumnName, int]
) -> None:
    for name, role in given_roles.items():
        if name not in names:
            raise TableError(
                t"{Option('roles')} names the column {name!r}, which the table lacks."
                t"{suggest_name(name, names)}"
            )
        if role not in (*MODEL_ROLES, *UNUSED_ROLES, CASED):
            raise TableError(
                f"Column {name!r} has the role {role!r}; "
                f"choose from {', '.join(MODEL_ROLES)}, {CASED} or ignore."
            )


def _demote_unpaired(roles: dict[ColumnName, str], given_roles: Mapping[ColumnName, str]) -> None:
    """Make each coordinate without a partner a number, unless the user gave its role."""
    paired_names = {name for pair in find_point_pairs(roles) for name in pair}
    for name, role in roles.items():
        if role in _COORDINATE_WORDS and name not in paired_names:
            if name in given_roles:
                raise TableError(
                    f"Column {name!r} has the role {role!r}, but no partner. A point needs a "
                    "latitude and a longitude, or an easting and a northing."
                )
            roles[name] = "number"


def infer_roles(
    source: ColumnSource,
    given_roles: Mapping[ColumnName, str] | None,
    used_roles: Collection[str] = USED_ROLES,
) -> tuple[dict[ColumnName, str], dict[ColumnName, Column]]:
    """Return every column's role, and the columns in `used_roles`. `given_roles` take priority."""
    given_roles = dict(given_roles or {})
    positions = {name: position for position, name in enumerate(source.names)}
    _check_given_roles(given_roles, positions)
    positions = {
        name: positions[name] for name in positions if given_roles.get(name) not in UNUSED_ROLES
    }
    text_names = [
        name for name in positions if given_roles.get(name) in ("category", CASED, "text")
    ]
    columns = source.infer_columns(positions, text_names)

    roles = {name: given_roles.get(name, "") for name in source.names}
    for name, column in columns.items():
        columns[name] = _decide_case_sensitivity(column, roles[name] == CASED)
        if roles[name] == CASED:
            roles[name] = "category"
        elif not roles[name] and column.kind == "other":
            if "vector" in used_roles and holds_vectors(column.values):
                roles[name] = "vector"
                continue
            roles[name] = "ignore"
            warnings.warn(TableWarning(describe_exclusion(name, "ignore", "other")), stacklevel=2)
        elif not roles[name]:
            roles[name] = _infer_role(columns[name])
    _demote_unpaired(roles, given_roles)
    if not any(role in used_roles for role in roles.values()):
        # A lone counter, such as x = 0, 1, 2, ..., or a lone list of names, is the feature.
        for name, column in columns.items():
            has_id_name = (_ID_WORDS | {"index", "key"}).intersection(split_words(name))
            if roles[name] == "id" and column.kind == "number" and not has_id_name:
                roles[name] = "number"
            elif roles[name] == "id" and column.kind == "text" and "text" in used_roles:
                is_language = compute_text_profile(name, column.values).is_language
                roles[name] = "text" if is_language else "id"

    used_columns = {name: columns[name] for name in columns if roles[name] in used_roles}
    if not used_columns:
        listing = ", ".join(f"{name!r} ({role})" for name, role in list(roles.items())[:10])
        raise TableError(
            t"No column can serve as a feature (n_samples={source.row_count}): {listing}. "
            t"To use one anyway, name it in {Option('roles')}."
        )
    for name, column in used_columns.items():
        if (kind := _choose_kind(roles[name], column)) != column.kind:
            schema = dataclasses.replace(column.conventions, columns={str(name): ColumnType(kind)})
            used_columns[name] = source.convert_columns({name: positions[name]}, schema)[name]
        if roles[name] == "latitude":
            check_latitudes(source, used_columns[name])
    return roles, used_columns
