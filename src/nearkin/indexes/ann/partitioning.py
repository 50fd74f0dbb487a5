"""Assigns rows to inverted lists: by k-means for IVFPQ, and by hashing for LSH."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin.indexes.ann.config import check_optional_count
from nearkin.indexes.ann.encoder import VectorEncoder
from nearkin.indexes.ann.inverted_lists import (
    InvertedLists,
    ProductQuantizer,
    map_encoded_chunks,
    select_holdout_positions,
)
from nearkin.indexes.ann.quantized_vectors import QuantizedVectors
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.ann.fast_scan import CODEWORD_COUNT
from nearkin.kernels.ann.quantized import SQUARED_NORM
from nearkin.metrics.minkowski import Minkowski
from nearkin.utils.arrays import Array
from nearkin.utils.parallel import split_range
from nearkin.utils.state import StateDict
from nearkin.utils.validation import check_parameter

_LIST_COUNT_FACTOR = 2  # times the square root of the row count
_TRAINING_ROWS_PER_LIST = 48
_KMEANS_ITERATIONS = 8
_SAMPLE_SIZE = 2048
_MAX_TRAINING_SUBVECTORS = 2**15
_CODEBOOK_ITERATIONS = 20

_MAX_HASH_COUNT = 16
_ROWS_PER_BUCKET = 200
_BUCKET_WIDTH = 1.6  # in standard deviations of a projection
_BITS_PER_GRID_HASH = 1.7


def _sum_by_cluster(values: Array, labels: Array, cluster_count: int) -> Array:
    ones = np.ones(len(labels), np.float32)
    shape = cluster_count, len(labels)
    return sparse.csc_array((ones, labels, np.arange(len(labels) + 1)), shape) @ values


def _compute_centroids(
    sample: QuantizedVectors, labels: Array, previous: QuantizedVectors, is_inner_product: bool
) -> QuantizedVectors:
    """Return the mean of each cluster that is not empty, with its `previous` centroid's origin."""
    cluster_count = len(previous)
    origins = sample.origins
    origin_indices = previous.get_origin_indices()
    sums = np.zeros((cluster_count, sample.dimension + 2), np.float32)
    for row_slice in split_range(len(sample), 8192):
        chunk = sample.slice_rows(row_slice)
        offsets = chunk.decode_offsets()
        norms = chunk.terms[:, SQUARED_NORM]
        residual_norms = norms - np.square(offsets).sum(axis=1)
        if len(origins) > 1:
            offsets += (
                origins[chunk.get_origin_indices()] - origins[origin_indices[labels[row_slice]]]
            )
        columns = np.column_stack([offsets, residual_norms, norms])
        sums += _sum_by_cluster(columns, labels[row_slice], cluster_count)
    sizes = np.bincount(labels, minlength=cluster_count)
    means = sums[sizes > 0] / sizes[sizes > 0, None].astype(np.float32)
    centroids = QuantizedVectors.from_offsets(means[:, :-2], origins, origin_indices[sizes > 0])
    if is_inner_product:  # the mean norm makes a centroid's distance the mean of its rows'
        centroids.terms[:, SQUARED_NORM] = means[:, -1]
    else:
        centroids.terms[:, SQUARED_NORM] += means[:, -2]
    return centroids


def _drop_residual_norms(centroids: QuantizedVectors) -> QuantizedVectors:
    """Rows are clustered by their coordinates alone, whatever the metric."""
    return QuantizedVectors.from_offsets(
        centroids.decode_offsets(), centroids.origins, centroids.get_origin_indices()
    )


def _train_quantizer(
    residuals: Array, subvector_size: int, anisotropy: float, rng: np.random.Generator
) -> ProductQuantizer:
    """Train one codebook, since the rotation gives all coordinates the same distribution."""
    magnitudes = np.sqrt(np.square(residuals).mean(axis=1, keepdims=True))
    subvectors = (residuals / np.maximum(magnitudes, 1e-30)).reshape(-1, subvector_size)
    # Gaussian samples keep the codewords distinct if the residuals are few or all zero.
    gaussian = rng.standard_normal((256, subvector_size), np.float32)
    subvectors = np.vstack([gaussian, subvectors[:_MAX_TRAINING_SUBVECTORS]])
    codewords = subvectors[:CODEWORD_COUNT].copy()
    for _ in range(_CODEBOOK_ITERATIONS):
        distances = sum(
            np.square(subvectors[:, i, None] - codewords[:, i]) for i in range(subvector_size)
        )
        labels = np.argmin(distances, axis=1)
        counts = np.bincount(labels, minlength=CODEWORD_COUNT)[:, None]
        sums = _sum_by_cluster(subvectors, labels, CODEWORD_COUNT)
        np.divide(sums, counts, out=codewords, where=counts > 0)
    squared_error = float(np.min(distances, axis=1).mean() / subvector_size)
    # Cluster means are shorter than the residuals, which the anisotropic loss would penalize.
    scale = 1 / (1 - squared_error) if anisotropy > 1 else 1
    codebook = np.ascontiguousarray(codewords.T * np.float32(scale))
    return ProductQuantizer(codebook, anisotropy, (squared_error * scale) ** 0.5)


@dataclass(frozen=True)
class IVFPQParams:
    list_count: int | None
    bits: float
    anisotropy: float

    restore_generator = staticmethod(InvertedLists.from_state)

    @classmethod
    def from_arguments(cls, n_lists: Any, bits: Any, anisotropy: Any) -> Self:
        check_parameter(bits in (0.5, 1, 2, 4), "bits", bits, "0.5, 1, 2 or 4")
        is_valid = isinstance(anisotropy, Real) and 1 <= float(anisotropy) <= 1e4
        check_parameter(is_valid, "anisotropy", anisotropy, "a number from 1 to 10,000")
        return cls(check_optional_count("n_lists", n_lists), float(bits), float(anisotropy))

    def get_state(self) -> StateDict:
        return {"n_lists": self.list_count, "bits": self.bits, "anisotropy": self.anisotropy}

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls.from_arguments(state["n_lists"], state["bits"], state["anisotropy"])

    def build_generator(
        self, vectors: VectorStore, rng: np.random.Generator, thread_count: int
    ) -> InvertedLists:
        encoder = VectorEncoder.fit(vectors, rng, allow_pca=True, thread_count=thread_count)
        row_count = vectors.row_count
        eligible = np.delete(np.arange(row_count), select_holdout_positions(row_count))
        default_count = round(_LIST_COUNT_FACTOR * math.sqrt(row_count))
        list_count = min(self.list_count or default_count, len(eligible))
        training_size = min(_TRAINING_ROWS_PER_LIST * list_count, len(eligible))
        training_positions = np.sort(rng.choice(eligible, training_size, replace=False))
        training = encoder.encode_rows(vectors, training_positions, thread_count)
        centroids = training.take_rows(rng.choice(training_size, list_count, replace=False))
        for _ in range(_KMEANS_ITERATIONS):
            labels = training.assign_centroids(_drop_residual_norms(centroids), thread_count)
            centroids = _compute_centroids(training, labels, centroids, encoder.query_norm > 0)
        centers = _drop_residual_norms(centroids)

        sample = training.take_rows(rng.permutation(training_size)[:_SAMPLE_SIZE])
        sample_centers = centers.take_rows(sample.assign_centroids(centers, thread_count))
        residuals = sample.decode_values() - sample_centers.decode_values()
        quantizer = _train_quantizer(residuals, round(4 / self.bits), self.anisotropy, rng)

        def assign_chunk(_: slice, chunk: QuantizedVectors) -> Array:
            return chunk.assign_centroids(centers, thread_count=1)

        list_ids = np.concatenate(map_encoded_chunks(assign_chunk, vectors, encoder, thread_count))
        return InvertedLists(vectors, encoder, centroids, list_ids, quantizer, thread_count)


@dataclass(frozen=True)
class LSHParams:
    """A bucket is a cell of a grid over the first rotated coordinates: random projections.

    Its centroid is the center of that cell, so a query probes the nearest buckets first.
    """

    hash_count: int | None

    restore_generator = staticmethod(InvertedLists.from_state)

    @classmethod
    def from_arguments(cls, n_hashes: Any) -> Self:
        hash_count = check_optional_count("n_hashes", n_hashes)
        is_valid = hash_count is None or hash_count <= _MAX_HASH_COUNT
        check_parameter(is_valid, "n_hashes", n_hashes, f"at most {_MAX_HASH_COUNT}")
        return cls(hash_count)

    def get_state(self) -> StateDict:
        return {"n_hashes": self.hash_count}

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls.from_arguments(state["n_hashes"])

    def build_generator(
        self, vectors: VectorStore, rng: np.random.Generator, thread_count: int
    ) -> InvertedLists:
        encoder = VectorEncoder.fit(vectors, rng, allow_pca=False)
        uses_signs = not isinstance(vectors.metric, Minkowski)
        bit_count = math.log2(max(vectors.row_count / _ROWS_PER_BUCKET, 2))
        default_count = round(bit_count if uses_signs else bit_count / _BITS_PER_GRID_HASH)
        hash_count = self.hash_count or max(default_count, 1)
        sample = encoder.encode_rows(vectors, vectors.sample_positions(_SAMPLE_SIZE), thread_count)
        # A standard deviation from the mean magnitude, which outliers distort less.
        deviations = 1.25 * np.abs(sample.decode_values()[:, :hash_count]).mean(axis=0) + 1e-30
        cell_widths = _BUCKET_WIDTH * deviations
        shifts = rng.random(hash_count)

        def hash_chunk(_: slice, chunk: QuantizedVectors) -> Array:
            projections = replace(chunk, codes=chunk.codes[:, :hash_count]).decode_offsets()
            if uses_signs:  # random hyperplanes
                return np.where(projections > 0, 1, -1).astype(np.int8)
            return np.floor(projections / cell_widths + shifts).clip(-2, 2).astype(np.int8)

        hashes = np.concatenate(map_encoded_chunks(hash_chunk, vectors, encoder, thread_count))
        _, first_rows, list_ids = np.unique(
            hashes.view(f"V{hash_count}")[:, 0], return_index=True, return_inverse=True
        )
        buckets = hashes[first_rows]
        centers = np.zeros((len(buckets), encoder.dimension), np.float32)
        if uses_signs:
            centers[:, :hash_count] = buckets * 0.8 * deviations  # the mean of a half-normal
        else:
            centers[:, :hash_count] = (buckets + 0.5 - shifts) * cell_widths
        return InvertedLists(
            vectors,
            encoder,
            QuantizedVectors.from_values(centers),
            list_ids.astype(np.int32),
            ProductQuantizer.for_signs(),
            thread_count,
        )
