"""Feature transforms: fixed maps from encoded rows to the vectors that an index searches."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from nearkin.auto.embedding import Embedding
from nearkin.auto.text_model import NGRAM_VECTOR_SIZE, TextModel, append_ngram_vectors
from nearkin.kernels.interpolation import interpolate_columns
from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.tables.encoding import NUMBER, EncodedRows, get_coordinate_groups
from nearkin.utils.arrays import Bools, Floats, Ints, Rows, SparseRows

type ScalingMethod = Literal["raw", "standard", "rank", "rank_and_standard", "spline"]
"""The last two append the standardized numbers to the ranks, or to a spline basis of the ranks."""

SCALING_METHODS = ("raw", "standard", "rank", "rank_and_standard", "spline")

_KNOT_COUNT = 65
_MAX_LINEAR_Z_SCORE = 6.0  # larger ones are compressed logarithmically
_HINGE_POSITIONS = (-0.9, 0.0, 0.9)  # about the quartiles, in ranks of unit variance
_ADDED_LEVEL_ANGLES = np.array([2.399963, 1.540323])  # their multiples stay far apart
_ADDED_LEVEL_DIMENSIONS = 2 * len(_ADDED_LEVEL_ANGLES)
_KNOT_GRID_OFFSET = 0.37  # avoids round numbers, which a standardized 0 or 1 often is


def _quantize_knots(knots: Floats, center: float, scale: float) -> Floats:
    """Move each knot by up to an eighth of the distance to the nearest other knot.

    A quantile is the value of some row, and must not stay in the model after that row is removed.
    """
    unique_knots, inverse = np.unique(knots, return_inverse=True)
    if len(unique_knots) < 2 or scale == np.inf:
        return np.zeros_like(knots)
    z_scores = (unique_knots - center) / scale
    spacings = np.pad(np.diff(z_scores), 1, constant_values=np.inf)
    max_steps = np.maximum(np.minimum(spacings[1:], spacings[:-1]) / 4, 1e-200)
    steps = 2.0 ** np.floor(np.log2(max_steps))
    quantized = (np.round(z_scores / steps - _KNOT_GRID_OFFSET) + _KNOT_GRID_OFFSET) * steps
    return np.maximum.accumulate(center + scale * quantized)[inverse]


def _compute_quantiles(columns: Floats) -> tuple[Floats, Floats]:
    """Return evenly spaced quantiles of each column, and their mid-ranks at unit variance."""
    row_count = len(columns)
    sorted_columns = np.sort(columns.T, axis=1)
    knots = sorted_columns[:, np.linspace(0, row_count - 1, _KNOT_COUNT).round().astype(int)]
    rank_sums = [
        np.searchsorted(values, quantiles, "left") + np.searchsorted(values, quantiles, "right")
        for values, quantiles in zip(sorted_columns, knots, strict=True)
    ]
    return knots, (np.reshape(rank_sums, knots.shape) / (2 * row_count) - 0.5) * np.sqrt(12)


@dataclass(frozen=True, eq=False)
class Scaler:
    """Unsupervised feature scaling. An indicator stays 0 or 1, like one standardized number."""

    numeric_indices: Ints
    """The features of kind `NUMBER`."""
    center: Floats
    scale: Floats
    """Infinite for a constant feature."""
    knots: Floats
    """For each numeric feature, values near its quantiles."""
    ranks: Floats
    """The rank at each knot, scaled to unit variance."""

    @classmethod
    def fit(cls, features: Floats, kinds: Ints) -> Self:
        numeric_indices = np.flatnonzero(kinds == NUMBER)
        center = np.where(kinds == NUMBER, features.mean(axis=0), 0)
        magnitudes = np.abs(features - center).max(axis=0) + 1e-300  # squares must not overflow
        deviations = ((features - center) / magnitudes).std(axis=0) * magnitudes
        scale = np.ones(len(kinds))
        scale[numeric_indices] = deviations[numeric_indices]

        # A point's coordinates share one scale, and together weigh like two numbers.
        for indices in get_coordinate_groups(kinds):
            center[indices] = features[:, indices].mean(axis=0)
            scale[indices] = np.sqrt((deviations[indices] ** 2).sum() / 2)
        scale = np.where(scale > 1e-12 * np.abs(center), scale, np.inf)

        knots, ranks = _compute_quantiles(features[:, numeric_indices])
        for feature_knots, index in zip(knots, numeric_indices, strict=True):
            feature_knots[:] = _quantize_knots(feature_knots, center[index], scale[index])
        return cls(numeric_indices, center, scale, knots, ranks)

    def clear_features(self, feature_mask: Bools) -> Self:
        """Return a copy without the statistics of these features, which it scales to 0."""
        knot_mask = feature_mask[self.numeric_indices, None]
        return replace(
            self,
            center=np.where(feature_mask, 0, self.center),
            scale=np.where(feature_mask, np.inf, self.scale),
            knots=np.where(knot_mask, 0, self.knots),
            ranks=np.where(knot_mask, 0, self.ranks),
        )

    def get_source_features(self, method: ScalingMethod) -> Ints:
        """Return the input feature of each column that `apply` returns."""
        indices = np.arange(len(self.scale))
        if method == "rank_and_standard":
            return np.concatenate([indices, self.numeric_indices])
        if method != "spline":
            return indices
        return np.concatenate([indices, np.tile(self.numeric_indices, len(_HINGE_POSITIONS) + 1)])

    def _standardize(self, features: Floats) -> Floats:
        scaled = np.subtract(features, self.center, order="C")
        scaled /= self.scale
        limit = _MAX_LINEAR_Z_SCORE
        if scaled.max(initial=0) > limit or scaled.min(initial=0) < -limit:
            is_extreme = np.abs(scaled) > limit
            extremes = scaled[is_extreme]
            scaled[is_extreme] = np.copysign(limit + np.log1p(np.abs(extremes) - limit), extremes)
        return scaled

    def apply(self, features: Floats, method: ScalingMethod) -> Floats:
        if method == "raw":
            return features
        scaled = self._standardize(features)
        if method == "standard":
            return scaled
        z_scores = scaled[:, self.numeric_indices]
        # A read-only or strided array would compile another specialization of the kernel.
        features, knots, ranks = (
            np.require(array, requirements=["C", "W"])
            for array in (features, self.knots, self.ranks)
        )
        interpolate_columns(features, self.numeric_indices, knots, ranks, scaled)
        if method == "rank":
            return scaled
        if method == "rank_and_standard":
            return np.column_stack([scaled, z_scores])
        numeric_ranks = scaled[:, self.numeric_indices]
        hinges = [np.maximum(numeric_ranks - position, 0) for position in _HINGE_POSITIONS]
        return np.column_stack([scaled, *hinges, z_scores])


def _embed_added_levels(levels: Ints, fitted_level_count: int) -> Floats:
    """Return coordinates that separate added levels about as indicators would; 0 for the rest."""
    angles = np.outer(levels, _ADDED_LEVEL_ANGLES)
    is_added = levels >= fitted_level_count
    return np.column_stack([np.cos(angles), np.sin(angles)]) * is_added[:, None]


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """Scaling, target encoding and a learned map, in that order, and a metric on the result."""

    name: str
    metric: str
    scaler: Scaler | None = None
    """None for sparse rows."""
    scaling: ScalingMethod = "raw"
    level_embeddings: tuple[Floats, ...] = ()
    """For each high-cardinality category: a row per level, then one for unseen and for missing."""
    coefficients: Floats | None = None
    """A weight for each scaled column, or a projection matrix."""
    fitted_level_counts: tuple[int, ...] = ()
    """If given, the level count of each category at fit time. Later levels get coordinates."""
    text_models: tuple[TextModel, ...] = ()
    """One for each text column, whose scores follow the level embeddings."""
    has_ngrams: bool = False
    """Whether the texts' TF-IDF vectors follow the weighted columns, in sparse rows."""
    embedding: Embedding | None = None
    """A nonlinear map, which takes the place of `coefficients`."""

    @property
    def projection(self) -> Floats | Embedding | None:
        """The matrix or nonlinear map that combines the columns, if any."""
        if self.coefficients is not None and self.coefficients.ndim == 2:
            return self.coefficients
        return self.embedding

    @property
    def _column_weights(self) -> Floats | None:
        return self.coefficients if self.projection is None else None

    def apply_columnwise(self, rows: EncodedRows, scaled: Floats | None = None) -> Rows:
        """Return the coordinates before `projection`, each of which comes from one column."""
        weights = self._column_weights
        if self.scaler is None:
            features: SparseRows = rows.features
            return features if weights is None else (features * weights).tocsr()
        if scaled is None:
            scaled = self.scaler.apply(rows.features, self.scaling)
        embedded = [
            embedding[rows.codes[:, index]] for index, embedding in enumerate(self.level_embeddings)
        ]
        embedded += map(TextModel.compute_scores, self.text_models, rows.texts, strict=True)
        embedded += [
            _embed_added_levels(rows.levels[:, index], level_count)
            for index, level_count in enumerate(self.fitted_level_counts)
        ]
        if embedded:
            scaled = np.column_stack([scaled, *embedded])
        if weights is not None:
            used_indices = np.flatnonzero(weights)
            scaled = scaled.take(used_indices, axis=1) * weights[used_indices]
        return append_ngram_vectors(scaled, self.text_models, rows) if self.has_ngrams else scaled

    def apply(self, rows: EncodedRows, scaled: Floats | None = None) -> Rows:
        """Return the vectors of `rows`. `scaled` is the scaler's output, if already computed."""
        vectors = self.apply_columnwise(rows, scaled)
        if isinstance(self.projection, Embedding):
            return self.projection.apply(np.asarray(vectors))
        if self.projection is None:
            return vectors
        return np.ascontiguousarray(PackedMatrix(self.projection).apply(vectors))

    def get_source_columns(self, source_columns: Ints, category_columns: list[int]) -> Ints:
        """Return the column encoder behind each coordinate of `apply_columnwise`.

        `source_columns` is that of the `FeatureLayout`, and `category_columns` lists the column
        encoders of the categories.
        """
        assert self.scaler
        coded_columns = source_columns[len(self.scaler.scale) :][: len(self.level_embeddings)]
        dimensions = np.array([embedding.shape[1] for embedding in self.level_embeddings], np.int64)
        added_level_columns = category_columns[: len(self.fitted_level_counts)]
        columns = np.concatenate(
            [
                source_columns[self.scaler.get_source_features(self.scaling)],
                np.repeat(coded_columns, dimensions),
                *(np.full(model.score_count, model.column_index) for model in self.text_models),
                np.repeat(added_level_columns, _ADDED_LEVEL_DIMENSIONS),
            ]
        ).astype(np.int64)
        weights = self._column_weights
        if weights is not None:
            columns = columns[np.flatnonzero(weights)]
        if self.has_ngrams:
            text_columns = [model.column_index for model in self.text_models]
            columns = np.append(columns, np.repeat(text_columns, NGRAM_VECTOR_SIZE))
        return columns

    def clear_levels(self, embedding_index: int, level_mask: Bools) -> Self:
        """Return a copy in which these levels of one embedding have zero coordinates."""
        embeddings = list(self.level_embeddings)
        embeddings[embedding_index] = embeddings[embedding_index].copy()
        embeddings[embedding_index][:-2][level_mask] = 0
        return replace(self, level_embeddings=tuple(embeddings))
