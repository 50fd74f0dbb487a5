"""Fit the automatic model to a table."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from nearkin.auto.estimators import AutoKNN, AutoKNNClassifier, AutoKNNRegressor, fit_auto_model
from nearkin.auto.model import AutoModel
from nearkin.exceptions import ParameterError
from nearkin.table_model.column_roles import ColumnRoles
from nearkin.table_model.reporting import ExcludedColumnWarning, warn_about_table
from nearkin.table_model.row_ids import (
    create_row_numbers,
    describe_invalid_ids,
    find_largest_integer,
)
from nearkin.table_model.source_rows import format_source_cells
from nearkin.table_model.split_keys import encode_groups, extract_timestamps
from nearkin.table_model.state import TableModelState, extract_source_rows
from nearkin.table_model.targets import TASKS, Task, extract_targets, infer_task
from nearkin.tables.errors import LeakageWarning, TableError
from nearkin.tables.messages import Message, Option, join_texts
from nearkin.tables.names import match_names
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.reading import TypedTable, read_table
from nearkin.tables.roles import MODEL_ROLES, PARTNER_ROLES, drop_resolved_notes
from nearkin.tables.schema import ColumnType, Schema
from nearkin.tables.sources import Source
from nearkin.tables.vectors import holds_vectors
from nearkin.utils.arrays import Array, Ints
from nearkin.utils.validation import check_choice

_ASSIGNABLE_ROLES = (*MODEL_ROLES, "ignore")
_NON_FEATURE_ROLES = ("target", "id", "group", "ignore", "show")
_MIN_ROW_COUNT = 3  # two to tune on and one to score


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `TableModel.fit`. Column names are as the user spelled them."""

    target: str
    task: Task | None
    id: str | None
    group: str | None
    time: str | None
    latitude: str | None
    longitude: str | None
    easting: str | None
    northing: str | None
    ignore: Sequence[str]
    show: Sequence[str]
    roles: Mapping[str, str]
    k: int | None
    metric: str | None
    balanced: bool
    seed: int | None
    progress: bool

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, TASKS)
        for role in self.roles.values():
            check_choice("role", role, _ASSIGNABLE_ROLES)
        for first, second in PARTNER_ROLES.items():
            if (self.coordinate_names[first] is None) != (self.coordinate_names[second] is None):
                raise TableError(t"{Option(first)} and {Option(second)} must both be given.")

    @property
    def coordinate_names(self) -> dict[str, str | None]:
        return {
            "latitude": self.latitude,
            "longitude": self.longitude,
            "easting": self.easting,
            "northing": self.northing,
        }

    @property
    def named_columns(self) -> list[str]:
        names = [self.target, self.time, *self.coordinate_names.values(), *self.roles]
        return [name for name in (*names, *self.ignore, *self.show) if name]

    @property
    def text_columns(self) -> list[str]:
        """The columns to read as text, so that none of their cells is an invalid number."""
        names = [self.id, self.group]
        if self.task == "classification":
            names.insert(0, self.target)
        names += [name for name in (*self.ignore, *self.show) if name != self.time]
        names += [
            name for name, role in self.roles.items() if role in ("category", "text", "ignore")
        ]
        return [name for name in names if name]


def _resolve_given_roles(table: TypedTable, id: str | None, options: FitOptions) -> dict[str, str]:
    """Return the role of each column that `options` names, by the table's name for it."""
    assignments = [
        (options.target, "target"),
        (id, "id"),
        (options.group, "group"),
        *((name, role) for role, name in options.coordinate_names.items()),
        *options.roles.items(),
        *((name, "ignore") for name in options.ignore),
        *((name, "show") for name in options.show),
    ]
    roles: dict[str, str] = {}
    for given_name, role in assignments:
        if given_name is not None:
            name = table.find_column(given_name)
            if roles.setdefault(name, role) != role:
                raise TableError(
                    f"Column {name!r} is given two roles, {roles[name]} and {role}. Choose one."
                )
    return roles


def _check_split_column(table: TypedTable, name: str, row_indices: Ints, role: str) -> None:
    values = table.frame[name].gather(row_indices)
    missing_positions = values.is_null().arg_true()
    if len(missing_positions):
        location = table.locate_row(row_indices[missing_positions[0]])
        raise TableError(
            f"The {role} column {name!r} has a missing value on {location}. Fill it in, or delete "
            "the row."
        )
    if values.n_unique() < 2:
        raise TableError(
            t"{Option(role, name)} needs at least two different values in that column."
        )


def _check_targets(y: Array, name: str, task: Task, options: FitOptions) -> None:
    if options.balanced and task == "regression":
        raise TableError(
            t"{Option('balanced', True)} is for classification, but {name!r} is read as a number."
        )
    if len(y) < _MIN_ROW_COUNT:
        raise TableError(
            f"{len(y)} rows have a value for {name!r}; a model needs at least {_MIN_ROW_COUNT}."
        )
    if isinstance(options.k, int) and options.k > len(y):
        raise ParameterError(
            Message(t"{Option('k')} must be at most the {len(y):,} rows; got {options.k}.")
        )
    if task == "classification" and (y == y[0]).all():
        raise TableError(f"{name!r} is {y[0]!r} in every row; a model needs at least two classes.")


def _describe_invalid_id_cells(
    table: TypedTable, cells: pl.Series, row_indices: Ints
) -> str | None:
    return describe_invalid_ids(table, format_source_cells(cells.gather(row_indices)), row_indices)


def _detect_id_column(table: TypedTable, roles: Mapping[str, str], row_indices: Ints) -> str | None:
    """Return the first column with the role "id" whose values are unique and not missing."""
    if table.index is not None and table.index.name != "index":
        return None  # a named pandas index has priority
    for name, role in roles.items():
        if role == "id" and not _describe_invalid_id_cells(table, table.cells[name], row_indices):
            return name
    return None


def _select_schema(
    table: TypedTable, roles: Mapping[str, str], target: str, time: str | None, task: Task
) -> Schema:
    names = [
        name
        for name, role in roles.items()
        if role in MODEL_ROLES or (name == time and role in ("time", "show"))
    ]
    schema = table.schema.select([*names, target])
    if task == "classification" and schema.columns[target] == ColumnType("number"):
        # Classes that are added later may be words.
        return dataclasses.replace(schema, columns=schema.columns | {target: ColumnType("text")})
    return schema


def _create_estimator(task: Task, roles: Mapping[str | int, str], options: FitOptions) -> AutoKNN:
    estimator = AutoKNNClassifier() if task == "classification" else AutoKNNRegressor()
    if options.balanced:
        estimator.set_params(class_weight="balanced")
    return estimator.set_params(
        roles=roles,
        n_neighbors=options.k,
        metric=options.metric,
        random_state=options.seed,
        progress=options.progress,
    )


def _fit_model(
    table: TypedTable,
    y: Array,
    row_indices: Ints,
    task: Task,
    given_roles: Mapping[str, str],
    options: FitOptions,
) -> AutoModel:
    groups = None
    if options.group is not None:
        group = table.find_column(options.group)
        group_names = format_source_cells(table.cells[group].gather(row_indices))
        _check_split_column(table, group, row_indices, "group")
        groups = encode_groups(group_names, table.is_literal(group))
    timestamps = None
    if options.time is not None:
        time = table.find_column(options.time)
        _check_split_column(table, time, row_indices, "time")
        timestamps = extract_timestamps(table, time, row_indices)

    feature_names = [
        name
        for name, kind in table.schema.kinds.items()
        if given_roles.get(name) not in _NON_FEATURE_ROLES
        and (kind != "other" or name in given_roles or holds_vectors(table.frame[name]))
    ]
    if not feature_names:
        raise TableError(f"{table.source} has no other column to predict {options.target!r} from.")
    estimator = _create_estimator(
        task, {name: given_roles[name] for name in feature_names if name in given_roles}, options
    )
    X = table.select(feature_names).take(row_indices)
    model = fit_auto_model(estimator, X, y, groups, timestamps)
    model.get_held_out()
    return model


def _warn_about_exclusions(columns: ColumnRoles) -> None:
    messages = [
        message
        for name, message in columns.describe_exclusions().items()
        if name in columns.excluded_kinds and name not in (columns.id, columns.time)
    ]
    if messages and not columns.is_geo_only:
        warn_about_table(join_texts("\n", messages), ExcludedColumnWarning)


def fit_table(source: Source, options: FitOptions, read_options: ReadOptions) -> TableModelState:
    """Read a table, tune a model of its target, and cross-validate that model."""
    table = read_table(
        source,
        labels=options.text_columns,
        required=options.named_columns,
        optional=as_name_tuple(options.id),  # it may name a pandas index
        **read_options,
    )
    matches = match_names(options.roles, table.cells.columns)
    matched_roles = {header: options.roles[name] for name, header in matches.items()}
    for note in drop_resolved_notes(table.notes, matched_roles):
        warn_about_table(note)
    id_cells = None if options.id is None else table.require_ids(options.id)
    id = id_cells.name if id_cells is not None and id_cells.name in table.schema.columns else None
    given_roles = _resolve_given_roles(table, id, options)
    target = table.find_column(options.target)
    group = None if options.group is None else table.find_column(options.group)
    time = None if options.time is None else table.find_column(options.time)
    if time == target:
        raise TableError(f"Column {time!r} is given two roles, target and time. Choose one.")
    for name in filter(None, (target, time)):
        if table.schema.columns[name].kind == "other":
            raise TableError(
                f"Column {name!r} holds nested or binary values, so it can only be ignored."
            )

    task = options.task or infer_task(table.frame[target])
    y, row_indices = extract_targets(table, target, [] if task == "classification" else None)
    _check_targets(y, target, task, options)
    if id and (problem := _describe_invalid_id_cells(table, table.cells[id], row_indices)):
        raise TableError(
            t"The id column {id!r} {problem}. Ids must be unique; for related rows, pass "
            t"{Option('group', id)}."
        )
    model = _fit_model(table, y, row_indices, task, given_roles, options)

    roles = {
        name: model.roles.get(name) or given_roles.get(name, "ignore")
        for name in table.schema.names
        if name != target
    }
    if time and time not in given_roles and roles[time] not in MODEL_ROLES:
        roles[time] = "time"
    if options.id is None:
        id = _detect_id_column(table, roles, row_indices)
    id_cells = table.find_ids(id)
    columns = ColumnRoles(
        target=target,
        id=id,
        group=group,
        time=time,
        roles=roles,
        schema=_select_schema(table, roles, target, time, task),
        is_group_literal=group is not None and table.is_literal(group),
        is_geo_only=options.metric == "haversine",
        index_name=id_cells.name if id is None and id_cells is not None else None,
        excluded_kinds={
            name: table.schema.columns[name].kind
            for name, role in roles.items()
            if role not in MODEL_ROLES and given_roles.get(name) != role
        },
    )
    _warn_about_exclusions(columns)
    for message in model.describe_leaks(lambda names: Option("ignore", names)):
        warn_about_table(message, LeakageWarning)
    if id_cells is None:
        id_cells = create_row_numbers(1, len(table))
    ids = format_source_cells(id_cells.gather(row_indices))
    rows = extract_source_rows(table, columns, row_indices, model.ids, ids)
    last_row_number = max(len(table), find_largest_integer(ids) if columns.index_name else 0)
    return TableModelState(model, columns, rows, last_row_number)
