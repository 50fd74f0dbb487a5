"""Encode columns with roles as a feature matrix, without using any target."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from nearkin.tables.columns import Column, ColumnName, ColumnSource, to_spellings
from nearkin.tables.errors import TableError
from nearkin.tables.names import match_names, suggest_name
from nearkin.tables.ngrams import find_empty_texts
from nearkin.tables.parsing.text import format_cells, get_boolean_aliases, normalize_levels
from nearkin.tables.roles import (
    MODEL_ROLES,
    PARTNER_ROLES,
    check_latitudes,
    find_geo_pairs,
    find_point_pairs,
    infer_roles,
)
from nearkin.tables.schema import LITERAL_TEXT, ColumnType, Schema
from nearkin.tables.text_column import TextColumn
from nearkin.tables.vectors import count_dimensions, stack_vectors
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.state import FINITE_RANGE, StateDict, check_state, get_checked_array

NUMBER, INDICATOR, SPHERICAL, PLANAR = range(4)
"""Feature kinds. Spherical coordinates come in triples and planar ones in pairs."""
MISSING_CODE = -1
UNSEEN_CODE = -2

EARTH_RADIUS_KM = 6371.0088  # the mean

_MAX_INDICATORS = 24
_MAX_TOTAL_INDICATORS = 1000
_MIN_MISSING_FOR_INDICATOR = 5
_INTEGER_LEVEL = re.compile(r"(?P<integer>-?[0-9]+)(?P<suffix>\.0)?")
_SPECIAL_KINDS = {"text": {"text"}, "vector": {"text", "other"}}
_CYCLE_DAYS = (365.2425, 7.0, 1.0)


def get_coordinate_groups(kinds: Ints) -> list[Ints]:
    """Return the feature indices of each point. A point's coordinates must share one scale."""
    triples = np.flatnonzero(kinds == SPHERICAL).reshape(-1, 3)
    pairs = np.flatnonzero(kinds == PLANAR).reshape(-1, 2)
    return [*triples, *pairs]


def compute_median(values: Floats) -> Floats:
    """Return the mean of two values around each column's median.

    The median itself can be one row's value, which would remain after that row is removed.
    """
    rank = max(len(values) // 2 - 1, 0)
    lower, upper = np.partition(values, [rank, len(values) - 1 - rank], axis=0)[[rank, -1 - rank]]
    return lower / 2 + upper / 2


def _project_to_circle(days: Floats, period: float) -> list[Floats]:
    angles = days % period * (2 * np.pi / period)
    return [np.sin(angles), np.cos(angles)]


class EncodedRows(NamedTuple):
    features: Rows
    """Shape (n_rows, n_features), with unknown values imputed."""
    codes: Ints
    """Shape (n_rows, n_high_cardinality_categories): a fitted level's code, or a negative one."""
    unknown: Bools
    """Shape (n_rows, n_column_encoders): whether the value is missing or an unseen level."""
    levels: Ints
    """Shape (n_rows, n_categories): like `codes`, but including levels added after fitting."""
    texts: tuple[TextColumn, ...] = ()
    """A text column's only entry in `features` is its missing indicator."""

    @property
    def text_hashes(self) -> list[Ints]:
        """For each text column, an array of shape (n_rows, 1) that identifies its texts."""
        return [column.hashes[:, None] for column in self.texts]

    def take(self, row_indices: Array | slice) -> EncodedRows:
        features, codes, unknown, levels, texts = self
        return EncodedRows(
            features[row_indices],
            codes[row_indices],
            unknown[row_indices],
            levels[row_indices],
            tuple(column.take(row_indices) for column in texts),
        )


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Encodes one column, or the two coordinates of a point."""

    names: tuple[ColumnName, ...]
    role: str
    """The role of the first column."""
    schema: Schema | None = None
    """How to convert the columns. None in models from version 0.3.0 and earlier."""
    levels: tuple[str | None, ...] = ()
    """A category's levels by descending frequency, or an ordinal's in order. None was dropped."""
    fitted_level_count: int = 0
    """How many of the levels date from fitting. Later ones have no indicator."""
    cycle_days: tuple[float, ...] = ()
    """The periods of a date's cyclic features."""
    has_linear_time: bool = False
    """Whether a time of day also has a linear feature, for a target that jumps at midnight."""
    has_missing_indicator: bool = False
    keeps_case: bool = False
    is_compact: bool = False
    """Whether only a category's most frequent level has an indicator, in a very wide table."""
    fill: Floats = field(default_factory=lambda: np.empty(0))
    """The features of an unknown value."""
    vector_length: int = 0

    @classmethod
    def fit(cls, role: str, columns: Sequence[Column], is_supervised: bool) -> Self:
        first = columns[0]
        levels: tuple[str | None, ...] = ()
        cycle_days: tuple[float, ...] = ()
        if role == "category":
            counts = first.to_levels().drop_nulls().rename("level").value_counts()
            levels = tuple(counts.sort("count", "level", descending=[True, False])["level"])
            levels = levels or (None,)  # every column has at least one feature
        elif role == "ordinal":
            if first.level_order is None:
                raise TableError(
                    f"Column {first.name!r} has no order. Make it an ordered pandas categorical."
                )
            order = normalize_levels(format_cells(first.level_order)).drop_nulls()
            levels = tuple(dict.fromkeys(order if first.keeps_case else order.str.to_lowercase()))
        elif role == "date":
            days = first.to_numbers()
            days = days[~np.isnan(days)]
            cycle_days = tuple(
                period
                for period in _CYCLE_DAYS
                if len(days) and np.ptp(days) > 1.5 * period and np.ptp(days % period)
            )
        types = {str(column.name): column.type for column in columns}
        encoder = cls(
            names=tuple(column.name for column in columns),
            role=role,
            schema=dataclasses.replace(first.conventions, columns=types),
            levels=levels,
            fitted_level_count=len(levels),
            cycle_days=cycle_days,
            has_linear_time=is_supervised and role == "time_of_day",
            keeps_case=first.keeps_case,
            vector_length=count_dimensions(first.values) if role == "vector" else 0,
        )
        if role == "text":
            return dataclasses.replace(encoder, fill=np.ones(1))
        features, _, is_unknown = encoder._compute_features(columns)
        known_features = np.zeros_like(features) if is_unknown.all() else features[~is_unknown]
        fill = known_features.mean(axis=0) if role == "category" else compute_median(known_features)
        has_indicator = _MIN_MISSING_FOR_INDICATOR <= int(is_unknown.sum()) < len(is_unknown)
        return dataclasses.replace(encoder, has_missing_indicator=has_indicator, fill=fill)

    def get_state(self) -> StateDict:
        return {
            "names": list(self.names),
            "role": self.role,
            "schema": self.schema.get_state() if self.schema else None,
            "levels": list(self.levels),
            "learnt_levels": self.fitted_level_count,
            "cycle_days": list(self.cycle_days),
            "linear_time": self.has_linear_time,
            "flags_blanks": self.has_missing_indicator,
            "keeps_case": self.keeps_case,
            "compact": self.is_compact,
            "fill": self.fill,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        encoder = cls(
            names=tuple(state["names"]),
            role=state["role"],
            schema=Schema.from_state(state["schema"]) if state.get("schema") else None,
            levels=tuple(state["levels"]),
            fitted_level_count=state["learnt_levels"],
            cycle_days=tuple(state["cycle_days"]),
            has_linear_time=state["role"] == "time_of_day" and bool(state["linear_time"]),
            has_missing_indicator=bool(state["flags_blanks"]),
            keeps_case=bool(state.get("keeps_case", False)),
            vector_length=len(state["fill"]) if state["role"] == "vector" else 0,
            is_compact=bool(state.get("compact", False)),
        )
        encoder._check_state()
        shape = (len(encoder._value_kinds),)
        fill = get_checked_array(state, "fill", np.float64, shape, FINITE_RANGE)
        return dataclasses.replace(encoder, fill=fill)

    def _check_state(self) -> None:
        is_known_role = self.role in MODEL_ROLES and self.role not in PARTNER_ROLES.values()
        name_count = 2 if self.role in PARTNER_ROLES else 1
        check_state(is_known_role and len(self.names) == name_count, "a column has no role")
        if self.schema:
            is_categorical = self.role in ("category", "ordinal")
            kinds = {"number", "date", "time", "text" if is_categorical else "number"}
            kinds = _SPECIAL_KINDS.get(self.role, kinds)
            has_types = self.schema.names == list(map(str, self.names))
            check_state(
                has_types and kinds >= set(self.schema.kinds.values()), "a column has no type"
            )
        levels = [level for level in self.levels if level is not None]
        check_state(
            all(isinstance(level, str) for level in levels) and len(set(levels)) == len(levels),
            "a column's levels are not distinct strings",
        )
        count = self.fitted_level_count
        check_state(type(count) is int and 0 <= count <= len(self.levels), "a column lacks levels")
        known_cycles = _CYCLE_DAYS if self.role == "date" else ()
        check_state(set(self.cycle_days).issubset(known_cycles), "a cycle is unknown")

    @property
    def label(self) -> str:
        return " and ".join(name if isinstance(name, str) else f"x{name}" for name in self.names)

    @property
    def is_high_cardinality(self) -> bool:
        """Whether only the most frequent levels have indicators, so that codes are kept too."""
        has_many_levels = self.fitted_level_count > _MAX_INDICATORS
        return self.role == "category" and (has_many_levels or self.is_compact)

    @property
    def _value_kinds(self) -> list[int]:
        """The kind of each feature but the missing indicator."""
        match self.role:
            case "category" if self.is_compact:
                return [INDICATOR]
            case "category":
                count = (
                    _MAX_INDICATORS // 2 if self.is_high_cardinality else self.fitted_level_count
                )
                return [INDICATOR] * count
            case "text":
                return [INDICATOR]
            case "vector":
                return [NUMBER] * self.vector_length
            case "latitude":
                return [SPHERICAL] * 3
            case "easting" | "time_of_day":
                return [PLANAR, PLANAR, NUMBER] if self.has_linear_time else [PLANAR, PLANAR]
        return [NUMBER] * (1 + 2 * len(self.cycle_days))

    @property
    def feature_kinds(self) -> list[int]:
        return [*self._value_kinds, INDICATOR] if self.has_missing_indicator else self._value_kinds

    def get_default_type(self, dtype: pl.DataType) -> ColumnType:
        """Return the type that version 0.3.0, which saved no schema, gave a column of `dtype`."""
        if dtype.is_numeric() or dtype == pl.Duration:
            return ColumnType("number")
        if dtype in (pl.Date, pl.Datetime) or self.role == "date":
            return ColumnType("date")
        return LITERAL_TEXT if self.role in ("category", "ordinal") else ColumnType("number")

    @cached_property
    def _level_dtype(self) -> pl.Enum:
        # Cells are trimmed, so none matches a placeholder that starts with a space.
        return pl.Enum(
            [f" {code}" if level is None else level for code, level in enumerate(self.levels)]
        )

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """Other spellings of the levels: 1 for true, and 2.0 for 2 or the reverse."""
        aliases = get_boolean_aliases(self.levels)
        for level in self.levels:
            if level is not None and (match := _INTEGER_LEVEL.fullmatch(level)):
                aliases[match["integer"] if match["suffix"] else f"{level}.0"] = level
        levels = set(self.levels)
        return {alias: level for alias, level in aliases.items() if alias not in levels}

    def _get_levels(self, values: pl.Series) -> pl.Series:
        spellings = to_spellings(values)
        levels = spellings if self.keeps_case else spellings.str.to_lowercase()
        if self._aliases and levels.cast(self._level_dtype, strict=False).count() < levels.count():
            return levels.replace(self._aliases)
        return levels

    def compute_codes(self, values: pl.Series) -> Ints:
        """Return each converted value's index in `levels`, `MISSING_CODE` or `UNSEEN_CODE`."""
        levels = self._get_levels(values)
        codes = levels.cast(self._level_dtype, strict=False).to_physical().cast(pl.Int64)
        return np.where(
            levels.is_null().to_numpy(), MISSING_CODE, codes.fill_null(UNSEEN_CODE).to_numpy()
        )

    def add_levels(self, column: Column) -> Self:
        """Return a copy that also has the column's unseen levels."""
        if self.role != "category":
            return self
        is_unseen = self.compute_codes(column.values) == UNSEEN_CODE
        unseen = self._get_levels(column.values).filter(is_unseen).unique(maintain_order=True)
        return dataclasses.replace(self, levels=self.levels + tuple(unseen))

    def drop_levels(self, is_unused: Bools) -> Self:
        """Return a copy without the names of the unused levels. No level's code changes."""
        pairs = zip(self.levels, is_unused.tolist(), strict=True)
        levels = tuple(None if is_dropped else level for level, is_dropped in pairs)
        return dataclasses.replace(self, levels=levels)

    def _compute_features(self, columns: Sequence[Column]) -> tuple[Floats, Ints | None, Bools]:
        """Return the features before imputation, any level codes, and which values are unknown."""
        if self.role in ("category", "ordinal"):
            codes = self.compute_codes(columns[0].values)
            features = codes[:, None]
            if self.role == "category":
                features = features == np.arange(len(self._value_kinds))
            return features.astype(np.float64), codes, codes < 0
        if self.role == "text":
            is_empty = find_empty_texts(columns[0].values)
            return is_empty[:, None].astype(np.float64), None, is_empty
        if self.role == "vector":
            vectors = stack_vectors(columns[0].values.alias(self.label), self.vector_length)
            return vectors, None, np.isnan(vectors).any(axis=1)
        values = [column.to_numbers() for column in columns]
        is_unknown = np.isnan(values[0])
        if len(values) > 1:
            is_unknown |= np.isnan(values[1])
        if self.role == "latitude":
            latitude, longitude = np.radians(values)
            radius = np.cos(latitude)
            values = [radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)]
        elif self.role == "time_of_day":
            circle = _project_to_circle(values[0], 1.0)
            values = circle + values if self.has_linear_time else circle
        for period in self.cycle_days:
            values += _project_to_circle(values[0], period)
        return np.column_stack(values), None, is_unknown

    def encode(self, columns: Sequence[Column]) -> tuple[Floats, Ints | None, Bools]:
        """Return the features, a category's codes, and which values are unknown."""
        features, codes, is_unknown = self._compute_features(columns)
        if codes is None:
            needs_fill = is_missing = is_unknown
        else:
            needs_fill = is_unknown | (codes >= self.fitted_level_count)
            is_missing = codes == MISSING_CODE
        features[needs_fill] = self.fill
        if self.has_missing_indicator:
            features = np.column_stack([features, is_missing])
        return features, codes if self.role == "category" else None, is_unknown


def _limit_indicators(encoders: list[ColumnEncoder]) -> list[ColumnEncoder]:
    """Make the categories with the most indicators compact, until the total is in budget.

    A supervised model then tells their levels apart by target encoding.
    """
    counts = np.array(
        [len(encoder.fill) if encoder.role == "category" else 0 for encoder in encoders]
    )
    max_count = int(counts.max(initial=0))
    while max_count > 2 and counts[counts <= max_count].sum() > _MAX_TOTAL_INDICATORS:
        max_count -= 1
    return [
        dataclasses.replace(encoder, is_compact=True, fill=encoder.fill[:1])
        if count > max_count
        else encoder
        for encoder, count in zip(encoders, counts, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """Encodes all the used columns of a table."""

    column_encoders: list[ColumnEncoder]
    names: list[ColumnName]
    """All of the training table's columns."""

    @classmethod
    def fit(
        cls,
        roles: Mapping[ColumnName, str],
        columns: Mapping[ColumnName, Column],
        *,
        is_supervised: bool = False,
    ) -> Self:
        """Fit to the result of `infer_roles`. `is_supervised` adds features that need weighting."""
        pairs = {pair[0]: pair for pair in find_point_pairs(roles)}
        column_encoders = [
            ColumnEncoder.fit(
                roles[name], [columns[member] for member in pairs.get(name, [name])], is_supervised
            )
            for name in columns
            if roles[name] not in PARTNER_ROLES.values()
        ]
        if is_supervised:
            column_encoders = _limit_indicators(column_encoders)
        return cls(column_encoders, list(roles))

    @property
    def category_encoders(self) -> list[ColumnEncoder]:
        """The encoder of each column of `EncodedRows.levels`."""
        return [encoder for encoder in self.column_encoders if encoder.role == "category"]

    @property
    def coded_level_counts(self) -> list[int]:
        """The number of fitted levels for each column of `EncodedRows.codes`."""
        encoders = self.category_encoders
        return [encoder.fitted_level_count for encoder in encoders if encoder.is_high_cardinality]

    @property
    def text_column_indices(self) -> list[int]:
        """The encoder index of each of `EncodedRows.texts`."""
        encoders = enumerate(self.column_encoders)
        return [index for index, encoder in encoders if encoder.role == "text"]

    def add_levels(self, columns: Mapping[ColumnName, Column]) -> Self:
        """Return a copy that also has the unseen levels in `columns`."""
        encoders = [
            encoder.add_levels(columns[encoder.names[0]]) for encoder in self.column_encoders
        ]
        return type(self)(encoders, self.names)

    def select_fitted_codes(self, levels: Ints) -> Ints:
        """Return `EncodedRows.codes`, in which a level added after fitting counts as unseen."""
        encoders = enumerate(self.category_encoders)
        codes = levels[:, [index for index, encoder in encoders if encoder.is_high_cardinality]]
        return np.where(codes < self.coded_level_counts, codes, UNSEEN_CODE)

    def get_feature_layout(self) -> tuple[Ints, Ints]:
        """Return each feature's kind, and the encoder index of each feature and column of codes."""
        kinds = [encoder.feature_kinds for encoder in self.column_encoders]
        feature_sources = np.repeat(np.arange(len(kinds)), list(map(len, kinds)))
        code_sources = np.flatnonzero(
            [encoder.is_high_cardinality for encoder in self.column_encoders]
        )
        return np.concatenate(kinds).astype(np.int64), np.concatenate(
            [feature_sources, code_sources]
        )

    def _find_positions(self, source: ColumnSource) -> dict[ColumnName, int]:
        """Locate the used columns: by name if both tables have names, and else by position."""
        used_names = [name for encoder in self.column_encoders for name in encoder.names]
        if not (source.has_names and isinstance(self.names[0], str)):
            positions = {name: position for position, name in enumerate(self.names)}
            return {name: positions[name] for name in used_names}
        positions = {name: position for position, name in enumerate(source.names)}
        # A spelling may differ, unless it would then match another of the model's columns.
        expected_names = map(str, dict.fromkeys([*used_names, *self.names]))
        matches = match_names(expected_names, list(map(str, source.names)))
        for name in used_names:
            if name not in matches:
                suggestion = suggest_name(name, set(source.names) - set(matches.values()))
                raise TableError(f"The table lacks the column {name!r}.{suggestion}")
        return {name: positions[matches[str(name)]] for name in used_names}

    def read_columns(self, source: ColumnSource) -> dict[ColumnName, Column]:
        """Return a later table's used columns, converted as those of the training table were."""
        positions = self._find_positions(source)
        conventions = Schema({})
        types: dict[str, ColumnType] = {}
        for encoder in self.column_encoders:
            if encoder.schema:
                conventions = encoder.schema
                types |= encoder.schema.columns
            else:
                for name in encoder.names:
                    types[str(name)] = encoder.get_default_type(source.get_dtype(positions[name]))
        columns = source.convert_columns(positions, dataclasses.replace(conventions, columns=types))
        for encoder in self.column_encoders:
            if encoder.role == "latitude":
                check_latitudes(source, columns[encoder.names[0]])
        return columns

    def encode(self, columns: Mapping[ColumnName, Column]) -> EncodedRows:
        results = (
            encoder.encode([columns[name] for name in encoder.names])
            for encoder in self.column_encoders
        )
        features, codes, unknown = zip(*results, strict=True)
        category_codes = np.array([column for column in codes if column is not None], np.int64)
        levels = category_codes.reshape(-1, len(unknown[0])).T
        return EncodedRows(
            np.concatenate(features, axis=1),
            self.select_fitted_codes(levels),
            np.column_stack(unknown),
            levels,
            tuple(
                TextColumn.from_values(index, columns[self.column_encoders[index].names[0]].values)
                for index in self.text_column_indices
            ),
        )

    def transform(self, source: ColumnSource) -> EncodedRows:
        return self.encode(self.read_columns(source))


def fit_encoder(
    source: ColumnSource, roles: Mapping[ColumnName, str] | None, *, geo_point_only: bool = False
) -> tuple[dict[ColumnName, str], FeatureEncoder, EncodedRows]:
    """Return every column's role, an encoder fitted to the table, and its encoded rows.

    `roles` overrides the inferred roles. `geo_point_only` ignores every column but the table's one
    latitude and longitude.
    """
    all_roles, columns = infer_roles(source, roles, MODEL_ROLES)
    if geo_point_only:
        if len(pairs := find_geo_pairs(all_roles)) != 1:
            raise TableError(
                "The haversine metric needs one latitude and one longitude column, but the table "
                f"has {len(pairs)} such pairs. Give two columns those roles."
            )
        all_roles |= dict.fromkeys(columns.keys() - pairs[0], "ignore")
        columns = {name: columns[name] for name in pairs[0]}
    encoder = FeatureEncoder.fit(all_roles, columns, is_supervised=True)
    return all_roles, encoder, encoder.encode(columns)
