"""Fits the transform that turns a segment's rows into quantized vectors."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin.indexes.ann.quantized_vectors import QuantizedVectors, create_default_origins
from nearkin.indexes.ann.sample_statistics import (
    MAX_ORIGIN_COUNT,
    PROBE_COUNT,
    Sample,
    estimate_manhattan_error,
    get_group_size,
    has_dense_regions,
    select_origins,
)
from nearkin.indexes.searchers.dot_product import AffineTransform
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.structs import StructBuffer
from nearkin.kernels.ann.encoding import EncoderParams, encode_points
from nearkin.kernels.ann.quantized import SQUARED_NORM
from nearkin.kernels.integer_simd import VECTOR_BYTES
from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.metrics import Metric
from nearkin.metrics.angular import InnerProduct, compute_euclidean_norms
from nearkin.metrics.minkowski import Manhattan
from nearkin.utils.arrays import Array, Floats, Ints, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range
from nearkin.utils.state import FINITE_RANGE, StateDict, check_state, get_checked_array

_PCA_DIMENSIONS = (64, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
_MAX_PCA_FEATURES = 4096  # the eigendecomposition takes cubic time
_MIN_ROWS_PER_FEATURE = 16  # with fewer, PCA would dominate the build
_SAMPLE_SIZE = 8192
_PCA_TEST_K = 10
_MAX_PCA_ERROR = 0.2  # relative to the standard deviation of the distances of near rows
_MAX_SCALED_VALUE = 1e12
_TASK_VALUES = 2**17


def _pad_dimension(feature_count: int) -> int:
    return divide_round_up(feature_count, VECTOR_BYTES) * VECTOR_BYTES


@dataclass(frozen=True, eq=False)
class VectorEncoder:
    """The parameters of `kernels.ann.encoding`."""

    center: Floats
    scales: Floats
    unit: float
    """The encoded length of a distance of 1 under the metric."""
    rotation_signs: Array
    """By stage of the rotation, which butterflies negate an input."""
    query_norm: float
    """Under the inner product, queries are scaled to this norm, and each row gets a residual norm
    that brings it to this norm too. The nearest row then has the largest product. Otherwise 0."""
    axes: QuantizedVectors
    origins: Floats
    """Rows are encoded relative to the nearest of these points and `center`. There are none under
    the inner product, and they rule out PCA."""
    metric_error: float = 0.0
    """The relative standard error of an encoded distance, for a metric that is not Euclidean."""
    residual_error: float = 0.0
    """The standard error that PCA adds to a distance, relative to the query's residual norm."""

    @classmethod
    def fit(
        cls,
        vectors: VectorStore,
        rng: np.random.Generator,
        allow_pca: bool,
        max_dimension: float = np.inf,
        thread_count: int = 1,
    ) -> Self:
        """Without `allow_pca`, the encoder learns no origins either.

        Wherever PCA applies, it keeps at most `max_dimension` axes, whatever their error.
        """
        transform = AffineTransform(vectors)
        padded_count = _pad_dimension(vectors.feature_count)
        stage_count = (padded_count.bit_length() + 4) // 2 * 2
        rotation_signs = rng.random((stage_count, padded_count // 2)) < 0.5
        positions = np.random.default_rng(0).permutation(vectors.sample_positions(_SAMPLE_SIZE))
        query_norm = 0.0
        if isinstance(vectors.metric, InnerProduct):
            norms = compute_euclidean_norms(vectors.get_points(positions))
            query_norm = float(np.quantile(norms, 0.999, method="lower")) or 1.0
        no_axes = QuantizedVectors.allocate(0, create_default_origins(padded_count))
        encoder = cls(
            transform.center,
            transform.scales,
            transform.unit,
            rotation_signs,
            query_norm,
            no_axes,
            np.empty((0, vectors.feature_count)),
        )
        if isinstance(vectors.metric, Manhattan):
            sample = encoder._load_sample(vectors, positions, thread_count)
            encoder = replace(encoder, metric_error=estimate_manhattan_error(sample))
        if not allow_pca:
            return encoder
        return encoder._fit_codes(vectors, positions, rng, max_dimension, thread_count)

    def _load_sample(self, vectors: VectorStore, positions: Ints, thread_count: int) -> Sample:
        with np.errstate(all="ignore"):
            points = np.nan_to_num((vectors.get_points(positions) - self.center) * self.scales)
        return Sample(np.clip(points, -_MAX_SCALED_VALUE, _MAX_SCALED_VALUE), thread_count)

    def _fit_codes(
        self,
        vectors: VectorStore,
        positions: Ints,
        rng: np.random.Generator,
        max_dimension: float,
        thread_count: int,
    ) -> Self:
        """Add origins if the rows at `positions` have dense regions, or else principal axes."""
        values = np.empty((len(positions), self.dimension), np.float32)

        def decode_chunk(chunk: slice) -> None:
            values[chunk] = self.encode_points(vectors.get_points(positions[chunk])).decode_values()

        run_tasks(
            decode_chunk, split_range(len(values), 1 + _TASK_VALUES // self.dimension), thread_count
        )
        sample = Sample(values, thread_count)
        group_size = min(get_group_size(len(values), vectors.row_count), len(values))
        k = min(max(group_size, 1 + 3 * _PCA_TEST_K), len(values))
        distances, neighbors = sample.find_neighbors(slice(PROBE_COUNT), k)
        max_pca_features = min(_MAX_PCA_FEATURES, vectors.row_count // _MIN_ROWS_PER_FEATURE)
        can_project = VECTOR_BYTES < self.dimension <= max_pca_features
        allows_origins = not (self.query_norm or (can_project and self.dimension > max_dimension))
        if allows_origins and has_dense_regions(
            distances[:, group_size - 1], sample.norms[:PROBE_COUNT]
        ):
            origins = select_origins(
                self._load_sample(vectors, positions, thread_count), group_size
            )
            if len(origins):
                np.divide(origins, self.scales, out=origins, where=self.scales != 0)
                return replace(self, origins=origins + self.center)
        if not can_project:
            return self
        ranks = slice(1, 1 + 3 * _PCA_TEST_K)
        deviations = distances[:, ranks][:, _PCA_TEST_K // 2 :].std(axis=1)
        return self._fit_axes(sample, neighbors[:, ranks], deviations, rng, max_dimension)

    def _fit_axes(
        self,
        sample: Sample,
        neighbors: Ints,
        deviations: Array,
        rng: np.random.Generator,
        max_dimension: float,
    ) -> Self:
        """Keep the fewest principal axes that preserve the order of the probes' `neighbors`.

        `deviations` has the standard deviation of each probe's distances from them.
        """
        values = sample.points
        scatter = sample.compute_scatter(start=PROBE_COUNT)
        axes = np.linalg.eigh(scatter).eigenvectors[:, ::-1].astype(np.float32)
        projected = PackedMatrix(axes).apply(values[:PROBE_COUNT])
        neighbor_values = values[neighbors]
        dimensions = [size for size in _PCA_DIMENSIONS if size <= max_dimension]
        for dimension in dimensions:
            if dimension >= values.shape[1]:
                break
            residuals = PackedMatrix(axes[:, dimension:].T).apply(projected[:, dimension:])
            products = np.einsum("qf,qnf->qn", residuals, neighbor_values)
            errors = 2 * products.std(axis=1)
            is_required = dimension == dimensions[-1] and values.shape[1] > max_dimension
            if is_required or np.median(errors / (deviations + 1e-30)) <= _MAX_PCA_ERROR:
                # A second rotation gives the coordinates similar magnitudes again.
                rotation = np.linalg.qr(rng.standard_normal((dimension, dimension))).Q
                rotated = PackedMatrix(axes[:, :dimension].T).apply(rotation.astype(np.float32))
                kept_axes = QuantizedVectors.from_values(rotated)
                kept_axes.terms[:] *= [-0.5, 0]  # turns norm - 2 * product into the product
                residual_error = np.median(errors / (np.square(residuals).sum(axis=1) + 1e-30))
                return replace(self, axes=kept_axes, residual_error=float(residual_error))
        return self

    @property
    def dimension(self) -> int:
        """The number of coordinates in a quantized vector."""
        return len(self.axes) or _pad_dimension(len(self.center))

    @functools.cached_property
    def kernel_params(self) -> StructBuffer:
        feature_count = len(self.center)
        padded_count = _pad_dimension(feature_count)
        padding = 0, padded_count - feature_count
        factors = np.where(self.rotation_signs, -(0.5**0.5), 0.5**0.5)
        return EncoderParams.pack(
            feature_count=feature_count,
            padded_count=padded_count,
            center=np.pad(self.center, padding),
            scales=np.pad(self.scales, padding),
            zeros=np.zeros(padded_count),
            rotation_factors=factors.astype(np.float32),
            stage_count=len(self.rotation_signs),
            axes=self.axes.create_table(),
            axis_count=len(self.axes),
            query_norm=self.query_norm,
        )

    @functools.cached_property
    def encoded_origins(self) -> Array:
        """`QuantizedVectors.origins`, padded with zeros."""
        origins = np.zeros((1 << len(self.origins).bit_length(), self.dimension), np.float32)
        table = QuantizedVectors.allocate(1, origins[:1]).create_table()
        for index, point in enumerate(self.origins, 1):
            origins[index] = encode_points(self.kernel_params, point[None].copy(), table)
        return origins

    def encode_points(
        self, points: Floats, output: QuantizedVectors | None = None
    ) -> QuantizedVectors:
        if output is None:
            output = QuantizedVectors.allocate(len(points), self.encoded_origins)
        encode_points(self.kernel_params, np.ascontiguousarray(points), output.create_table())
        if self.query_norm:
            with np.errstate(over="ignore"):
                norms = np.minimum(compute_euclidean_norms(points) * self.unit, 1e15)
            output.terms[:, SQUARED_NORM] += (self.query_norm * self.unit) ** 2 - norms**2
        return output

    def encode_rows(
        self, vectors: VectorStore, positions: Ints | range, thread_count: int
    ) -> QuantizedVectors:
        output = QuantizedVectors.allocate(len(positions), self.encoded_origins)

        def encode_chunk(row_slice: slice) -> None:
            chunk = positions[row_slice]
            selection = slice(chunk.start, chunk.stop) if isinstance(chunk, range) else chunk
            self.encode_points(vectors.get_points(selection), output.slice_rows(row_slice))

        chunk_size = 1 + _TASK_VALUES // vectors.feature_count
        run_tasks(encode_chunk, split_range(len(positions), chunk_size), thread_count)
        return output

    def convert_to_metric(self, metric: Metric, encoded: Floats, queries: Array) -> Floats:
        """Convert squared encoded distances, one row per query, to distances under `metric`."""
        squared = encoded / self.unit / self.unit
        if self.query_norm:
            norms = compute_euclidean_norms(np.array(queries, np.float64, order="C"))
            return (squared / (2 * self.query_norm) - self.query_norm) * norms[:, None]
        divisor = metric.lower_bound.squared_norm_divisor if metric.lower_bound else 0.0
        return squared / divisor if divisor else np.sqrt(encoded) / self.unit

    def convert_from_metric(self, metric: Metric, distances: Floats, queries: Floats) -> Floats:
        """Invert `convert_to_metric`."""
        if self.query_norm:
            products = distances / compute_euclidean_norms(queries)[:, None]
            return (products + self.query_norm) * self.unit * (2 * self.query_norm * self.unit)
        divisor = metric.lower_bound.squared_norm_divisor if metric.lower_bound else 0.0
        if divisor:
            return distances * self.unit * self.unit * divisor
        return np.square(distances * self.unit)

    def get_state(self) -> StateDict:
        return {
            "centre": self.center,
            "scales": self.scales,
            "unit": self.unit,
            "flips": self.rotation_signs,
            "radius": self.query_norm,
            "axes": self.axes.get_state(),
            "tail_noise": self.residual_error,
            "origins": self.origins,
            "metric_error": self.metric_error,
        }

    @classmethod
    def from_state(cls, state: StateDict, feature_count: int) -> Self:
        padded_count = _pad_dimension(feature_count)
        center = get_checked_array(state, "centre", np.float64, (feature_count,))
        scales = get_checked_array(state, "scales", np.float64, (feature_count,))
        rotation_signs = get_checked_array(state, "flips", np.bool_, (None, padded_count // 2))
        check_state(len(rotation_signs) % 2 == 0, "the rotation has an odd number of stages")
        axes = QuantizedVectors.from_state(state["axes"], create_default_origins(padded_count))
        has_valid_axes = len(axes) % VECTOR_BYTES == 0 and len(axes) <= padded_count
        check_state(has_valid_axes, "the number of principal axes is invalid")
        unit = float(state["unit"])
        query_norm = float(state["radius"])
        residual_error = float(state["tail_noise"])
        metric_error = float(state.get("metric_error", 0))
        are_valid = all(
            0 <= value < np.inf for value in (unit, query_norm, residual_error, metric_error)
        )
        check_state(are_valid and unit > 0, "a scale of the encoder is out of range")
        origins = np.empty((0, feature_count))
        if "origins" in state:
            origins = get_checked_array(
                state, "origins", np.float64, (None, feature_count), FINITE_RANGE
            )
            max_count = 1 if len(axes) or query_norm else MAX_ORIGIN_COUNT
            check_state(len(origins) < max_count, "the encoder has too many origins")
        return cls(
            center,
            scales,
            unit,
            rotation_signs,
            query_norm,
            axes,
            origins,
            metric_error,
            residual_error,
        )
