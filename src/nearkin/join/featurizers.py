"""Map a table's rows to the points that a join searches, and choose the metric between them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl

from nearkin.auto.transforms import Scaler
from nearkin.tables.columns import ColumnSource
from nearkin.tables.encoding import EARTH_RADIUS_KM, MISSING_CODE, FeatureEncoder
from nearkin.tables.errors import TableError
from nearkin.tables.reading import TypedTable
from nearkin.tables.roles import infer_roles
from nearkin.utils.arrays import Array, Bools, Floats, Rows

_EMBEDDING_SIZE = 16
_DEGREE_LIMITS = {"latitude": 90, "longitude": 360}
# The other metrics measure angles, proportions or matches, which centering would distort.
_SCALED_METRICS = {
    *("euclidean", "l2", "sqeuclidean", "nan_euclidean"),
    *("manhattan", "cityblock", "l1"),
    *("chebyshev", "infinity", "minkowski", "p"),
}


@dataclass(frozen=True)
class JoinFeaturizer(ABC):
    """Turns the columns `names` into points, which are compared under `metric`."""

    names: Sequence[str]
    metric: str

    distance_column: ClassVar[str] = "distance"
    distance_scale: ClassVar[float] = 1.0

    @property
    def metric_params(self) -> dict[str, object]:
        return {}

    @abstractmethod
    def describe(self) -> str:
        """Return the end of the sentence "Comparing rows by ..."."""

    @abstractmethod
    def transform(self, table: TypedTable) -> tuple[Rows, Bools]:
        """Return each row's point, and whether the row has enough values to be compared."""


@dataclass(frozen=True)
class VectorFeaturizer(JoinFeaturizer):
    """One column of vectors, which are compared unscaled."""

    feature_count: int

    def describe(self) -> str:
        return f"{self.metric} distance between the vectors in {self.names[0]!r}"

    def transform(self, table: TypedTable) -> tuple[Array, Bools]:
        vectors = table.frame[self.names[0]]
        if isinstance(vectors.dtype, pl.List):
            invalid_rows = (vectors.list.len() != self.feature_count).arg_true()
            if len(invalid_rows):
                raise TableError(
                    f"The vector on {table.locate_row(invalid_rows[0])} has "
                    f"{len(vectors[invalid_rows[0]])} numbers; expected {self.feature_count}."
                )
            vectors = vectors.list.to_array(self.feature_count)
        elif not isinstance(vectors.dtype, pl.Array) or vectors.dtype.shape != (
            self.feature_count,
        ):
            raise TableError(
                f"Column {vectors.name!r} of {table.source} must hold vectors of "
                f"{self.feature_count} numbers."
            )
        return vectors.to_numpy(), vectors.is_not_null().to_numpy()


def _extract_coordinates(table: TypedTable, names: Sequence[str]) -> tuple[Floats, Bools]:
    for name in names:
        if not table.frame[name].dtype.is_float():
            raise TableError(
                f"Column {name!r} of {table.source} does not hold numeric coordinates."
            )
    coordinates = table.frame.select(names).to_numpy()
    return coordinates, ~np.isnan(coordinates).any(axis=1)


@dataclass(frozen=True)
class GeoFeaturizer(JoinFeaturizer):
    """A latitude and a longitude in degrees, which are compared by great-circle distance."""

    distance_column: ClassVar[str] = "distance_km"
    distance_scale: ClassVar[float] = EARTH_RADIUS_KM

    def describe(self) -> str:
        return f"great-circle distance in km, from {self.names[0]!r} and {self.names[1]!r}"

    def transform(self, table: TypedTable) -> tuple[Array, Bools]:
        coordinates, is_complete = _extract_coordinates(table, self.names)
        for name, degrees, role in zip(self.names, coordinates.T, _DEGREE_LIMITS, strict=True):
            invalid_rows = np.flatnonzero(np.abs(degrees) > _DEGREE_LIMITS[role])
            if len(invalid_rows):
                raise TableError(
                    f"Column {name!r} has {degrees[invalid_rows[0]]:g} on "
                    f"{table.locate_row(invalid_rows[0])}, which is not a {role} in degrees."
                )
        return np.radians(coordinates), is_complete


@dataclass(frozen=True)
class PlanarFeaturizer(JoinFeaturizer):
    """Projected coordinates, which are compared in their own unit."""

    def describe(self) -> str:
        return f"{self.metric} distance in the unit of {self.names[0]!r} and {self.names[1]!r}"

    def transform(self, table: TypedTable) -> tuple[Array, Bools]:
        return _extract_coordinates(table, self.names)


def _find_nonempty_rows(table: TypedTable, names: Sequence[str]) -> Bools:
    has_value = pl.any_horizontal(pl.all().is_not_null())
    return table.frame.select(names).select(has_value).to_series().to_numpy()


@dataclass(frozen=True)
class GowerFeaturizer(JoinFeaturizer):
    """Columns of any type, as numbers or category codes with NaN for missing values."""

    encoder: FeatureEncoder

    @property
    def metric_params(self) -> dict[str, object]:
        encoders = self.encoder.column_encoders
        is_category = [encoder.role == "category" for encoder in encoders for _ in encoder.names]
        return {"categorical": is_category}

    def describe(self) -> str:
        return f"gower distance over {', '.join(self.names)}"

    def transform(self, table: TypedTable) -> tuple[Array, Bools]:
        columns = self.encoder.read_columns(ColumnSource(table.select(self.names)))
        features = []
        for encoder in self.encoder.column_encoders:
            for name in encoder.names:
                if encoder.role == "category":
                    codes = encoder.compute_codes(columns[name].values)
                    features.append(np.where(codes == MISSING_CODE, np.nan, codes))
                else:
                    features.append(columns[name].to_numbers())
        return np.column_stack(features), _find_nonempty_rows(table, self.names)


def _create_level_embedding(level_count: int, indicator_count: int) -> Floats:
    """Return a vector for each level, and then for unseen and for missing values.

    Levels without an indicator feature get random unit vectors, which are about as far apart as
    indicators but need fewer dimensions. The other vectors are zero.
    """
    vectors = np.random.default_rng(0).normal(size=(level_count + 2, _EMBEDDING_SIZE))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[:indicator_count] = 0
    vectors[level_count:] = 0
    return vectors


@dataclass(frozen=True)
class MixedFeaturizer(JoinFeaturizer):
    """Numbers, dates, coordinates and categories, encoded as for the automatic model."""

    encoder: FeatureEncoder
    scaler: Scaler | None
    embeddings: list[Floats]
    """One for each high-cardinality category."""

    @classmethod
    def fit(
        cls, table: TypedTable, roles: Mapping[str, str], metric: str, scale: bool | None
    ) -> Self | GowerFeaturizer:
        source = ColumnSource(table.select(list(roles)))
        used_roles, columns = infer_roles(source, dict(roles.items()))
        encoder = FeatureEncoder.fit(used_roles, columns)
        names = list(map(str, columns))
        if metric == "gower":
            return GowerFeaturizer(names, metric, encoder)
        if scale is None:
            are_all_numbers = all(column.role == "number" for column in encoder.column_encoders)
            scale = metric in _SCALED_METRICS or not are_all_numbers
        scaler = None
        if scale:
            scaler = Scaler.fit(encoder.encode(columns).features, encoder.get_feature_layout()[0])
        embeddings = [
            _create_level_embedding(len(column.levels), len(column.fill))
            for column in encoder.column_encoders
            if column.is_high_cardinality
        ]
        return cls(names, metric, encoder, scaler, embeddings)

    def describe(self) -> str:
        description = f"{self.metric} distance over {', '.join(self.names)}"
        return f"{description}, each standardized" if self.scaler else description

    def transform(self, table: TypedTable) -> tuple[Array, Bools]:
        rows = self.encoder.transform(ColumnSource(table.select(self.names)))
        features = rows.features
        if self.scaler:
            features = (features - self.scaler.center) / self.scaler.scale
        embedded_levels = [
            embedding[codes] for embedding, codes in zip(self.embeddings, rows.codes.T, strict=True)
        ]
        return np.column_stack([features, *embedded_levels]), _find_nonempty_rows(table, self.names)
