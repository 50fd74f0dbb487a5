"""Scans of bit-packed codes, for the Hamming distances and the boolean metrics."""

import functools

import numpy as np

from nearkin.indexes.planner import cost_model
from nearkin.indexes.searchers.base import PlanCandidate
from nearkin.indexes.searchers.in_place import InPlaceScan
from nearkin.indexes.searchers.quantized_scan import (
    PackedScan,
    create_plan_candidate,
    estimate_query_cost,
    estimate_search_stats,
)
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.compiler import has_host_feature
from nearkin.kernels.difference_microkernels import BitCount, NibbleCount
from nearkin.kernels.quantized_scan import LIMIT_LINEAR, QUERY_WEIGHT
from nearkin.kernels.row_major_microkernels import RowMajorBitCount
from nearkin.metrics.boolean import BooleanMetric
from nearkin.metrics.counts import BitHamming, Hamming
from nearkin.utils.arrays import Array, Floats, Ints

_MAX_BITS = 2**16 - 1  # the microkernel counts in 16 bits
_NIBBLES = np.arange(16, dtype=np.uint8)
_NIBBLE_DISTANCES = np.bitwise_count(_NIBBLES ^ _NIBBLES[:, None])
# For each byte, the tables of its low and its high nibble.
_BYTE_DISTANCES = np.hstack([np.tile(_NIBBLE_DISTANCES, (16, 1)), _NIBBLE_DISTANCES.repeat(16, 0)])


def _count_code_bits(vectors: VectorStore) -> int:
    return vectors.feature_count * (8 if isinstance(vectors.metric, BitHamming) else 1)


def _select_microkernel(vectors: VectorStore) -> BitCount:
    formula = type(vectors.metric) if isinstance(vectors.metric, BooleanMetric) else None
    if has_host_feature("avx512vpopcntdq"):
        return BitCount(formula)
    chunk_size = NibbleCount.steps_per_chunk * NibbleCount.features_per_step
    return NibbleCount(formula, is_chunked=_count_code_bits(vectors) > chunk_size)


class BinaryScan(PackedScan):
    """Encodes each value as one bit: whether it differs from a reference row.

    Values with different bits are different, so the codes bound the Hamming distance of any data
    from below. The bound is exact for features with two values.
    """

    name = "binary"

    def __init__(self, vectors: VectorStore, thread_count: int) -> None:
        self._is_hamming = isinstance(vectors.metric, Hamming)
        first_row = vectors.rows[0]
        self._reference = first_row.copy() if self._is_hamming else np.zeros_like(first_row)
        super().__init__(vectors, _select_microkernel(vectors), vectors.feature_count, thread_count)

    def _encode_bits(self, rows: Array, codes: Array) -> Array:
        """Fill `codes`. Return each row's population count, unless the metric is Hamming."""
        packed = np.packbits(rows != self._reference, axis=1)
        if isinstance(self.microkernel, NibbleCount):  # one nibble in each byte
            widened = packed.astype(np.uint16)
            np.bitwise_and(widened | (widened << 4), 0x0F0F, out=codes.view(np.uint16))
        else:
            codes[:, : packed.shape[1]] = packed
        return np.zeros(1) if self._is_hamming else np.bitwise_count(packed).sum(axis=1)

    def encode_rows(self, positions: Ints, codes: Array, row_terms: Array) -> Floats:
        row_terms[0] = self._encode_bits(self.vectors.rows[positions], codes)
        row_terms[1] = self.vectors.feature_count
        return np.zeros(1)

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        bits = np.zeros((len(queries), self.row_code_size), np.uint8)
        coefficients[:, QUERY_WEIGHT] = self._encode_bits(queries, bits)
        coefficients[:, LIMIT_LINEAR] = self.vectors.feature_count if self._is_hamming else 1 + 1e-5
        if isinstance(self.microkernel, NibbleCount):
            codes[:] = _NIBBLE_DISTANCES[bits].reshape(codes.shape)
        else:
            codes[:] = bits


def _encode_packed_queries(queries: Floats, codes: Array, coefficients: Floats) -> None:
    coefficients[:, LIMIT_LINEAR] = 1
    codes[:, : queries.shape[1]] = queries.astype(np.int16)  # negative values wrap


class PackedBitScan(InPlaceScan):
    """For `BitHamming`, whose rows of bytes are exact codes."""

    name = "packed"

    def __init__(self, vectors: VectorStore) -> None:
        super().__init__(vectors, _select_microkernel(vectors), _count_code_bits(vectors))
        row_major = RowMajorBitCount(vectors.feature_count)
        self._enable_row_major_scan(row_major, _encode_packed_queries)

    def encode_queries(self, points: Floats, codes: Array, coefficients: Floats) -> None:
        coefficients[:, LIMIT_LINEAR] = 1
        packed = points.astype(np.int16).astype(np.uint8)
        if isinstance(self.microkernel, NibbleCount):
            codes[:] = _BYTE_DISTANCES.take(packed, axis=0).reshape(codes.shape)
        else:
            codes[:, : packed.shape[1]] = packed


def plan_binary_scan(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return a candidate for `BinaryScan` or `PackedBitScan`, if one supports `vectors`."""
    bit_count = _count_code_bits(vectors)
    if vectors.is_sparse or bit_count > _MAX_BITS:
        return []
    search_stats = estimate_search_stats(vectors, k, pass_ratio=1.5)
    if type(vectors.metric) is BitHamming and vectors.rows.itemsize == 1:
        candidate = PlanCandidate(
            PackedBitScan.name,
            cost_model.QUANTIZED_BUILD_NS,
            estimate_query_cost(vectors, _select_microkernel(vectors), bit_count, search_stats),
            lambda _thread_count: PackedBitScan(vectors),
        )
        return [candidate]
    if not isinstance(vectors.metric, Hamming | BooleanMetric):
        return []
    candidate = create_plan_candidate(
        BinaryScan.name,
        vectors,
        _select_microkernel(vectors),
        vectors.feature_count,
        search_stats,
        functools.partial(BinaryScan, vectors),
    )
    return [candidate]
