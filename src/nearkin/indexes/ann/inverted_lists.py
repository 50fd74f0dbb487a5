"""The candidate generator of IVFPQ and LSH (see `kernels.ann.list_scan`)."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from nearkin.indexes.ann.encoder import VectorEncoder
from nearkin.indexes.ann.generator import (
    ANNSearchParams,
    CandidateGenerator,
    RerankParams,
    StructFields,
)
from nearkin.indexes.ann.quantized_vectors import QuantizedVectors
from nearkin.indexes.planner import cost_model
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.structs import StructBuffer
from nearkin.kernels.ann import fast_scan, list_scan, residual_encoding
from nearkin.kernels.ann.fast_scan import BLOCK_SIZE, CODEWORD_COUNT, LookupTables
from nearkin.kernels.ann.list_scan import BLOCK_OFFSET, ListScanState, ListsView
from nearkin.kernels.ann.quantized import GROUP_SIZE
from nearkin.kernels.ann.residual_encoding import ResidualEncoder
from nearkin.kernels.ann.sorted_list import allocate_entries
from nearkin.utils.arrays import Array, Ints, allocate_aligned, compute_offsets
from nearkin.utils.parallel import run_tasks, split_range
from nearkin.utils.state import StateDict, check_state, get_checked_array

_CHUNK_BYTES = 2**19  # of quantized vectors at a time, so that rows on disk need little memory
_MAX_HOLDOUT_COUNT = 4096
_PROBE_RATIO_UNIT = 0.4  # at an effort of 0
_HASHING_INITIAL_EFFORT = -1.5  # bucket centroids differ in only a few coordinates
_ROUND_SIZE = 128


def select_holdout_positions(row_count: int) -> Ints:
    """Return the rows that nothing is trained on."""
    return np.arange(0, row_count, max(4, row_count // _MAX_HOLDOUT_COUNT))


def map_encoded_chunks[Result](
    function: Callable[[slice, QuantizedVectors], Result],
    vectors: VectorStore,
    encoder: VectorEncoder,
    thread_count: int,
) -> list[Result]:
    """Return `function(row_slice, quantized)` for each chunk of the rows."""

    def process_chunk(row_slice: slice) -> Result:
        positions = range(row_slice.start, row_slice.stop)
        return function(row_slice, encoder.encode_rows(vectors, positions, thread_count=1))

    chunks = split_range(vectors.row_count, 1 + _CHUNK_BYTES // encoder.dimension)
    return run_tasks(process_chunk, chunks, thread_count)


class ProductQuantizer(NamedTuple):
    """Maps the residual of a row from its centroid to 4-bit codes."""

    codebook: Array
    """Of shape (subvector_size, 16)."""
    anisotropy: float
    """The weight of errors parallel to the residual. With 0, the codes are sign bits."""
    relative_error: float

    @classmethod
    def for_signs(cls) -> Self:
        return cls(fast_scan.create_sign_codebook(), 0.0, math.sqrt(math.pi / 2 - 1))

    def get_state(self) -> StateDict:
        return {
            "codebook": self.codebook,
            "anisotropy": self.anisotropy,
            "error": self.relative_error,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        shape = None, CODEWORD_COUNT
        codebook = get_checked_array(state, "codebook", np.float32, shape, (-1e3, 1e3))
        anisotropy = float(state["anisotropy"])
        relative_error = float(state["error"])
        valid_sizes = (1, 2, 4, 8) if anisotropy else (fast_scan.SIGNS_PER_NIBBLE,)
        check_state(len(codebook) in valid_sizes, "the codebook has the wrong shape")
        is_in_range = 0 <= anisotropy < 1e6 and 0 <= relative_error < 1e3
        check_state(is_in_range, "a parameter of the quantizer is out of range")
        return cls(np.array(codebook), anisotropy, relative_error)


class InvertedLists(CandidateGenerator):
    effort_range = -7.0, 5.0

    def __init__(
        self,
        vectors: VectorStore,
        encoder: VectorEncoder,
        centroids: QuantizedVectors,
        list_ids: Array,
        quantizer: ProductQuantizer,
        thread_count: int,
    ) -> None:
        """`list_ids` has the index of each row's centroid."""
        self.vectors = vectors
        self.encoder = encoder
        self._centroids = centroids
        self._quantizer = quantizer
        self.is_data_independent = not quantizer.anisotropy  # only LSH has sign codes
        if self.is_data_independent:
            self.initial_effort = _HASHING_INITIAL_EFFORT
        list_sizes = np.bincount(list_ids, minlength=len(centroids))
        record_counts = (list_sizes + BLOCK_SIZE - 1) // BLOCK_SIZE
        self._list_offsets = compute_offsets(record_counts)
        self._max_record_counts = np.cumsum(np.sort(record_counts)[::-1])  # by list count - 1
        self._mean_record_count = float(record_counts @ list_sizes / vectors.row_count)
        code_bytes = encoder.dimension // len(quantizer.codebook) // 2
        record_bytes = BLOCK_OFFSET + fast_scan.compute_block_bytes(code_bytes)
        self._records = allocate_aligned((self._list_offsets[-1], record_bytes), np.uint8)
        self._fill_records(list_ids, list_sizes, thread_count)
        self._view = ListsView.pack(
            centroids=centroids.create_table(),
            list_count=len(centroids),
            list_offsets=self._list_offsets,
            records=self._records,
            record_bytes=record_bytes,
        )

    @property
    def _positions(self) -> Array:
        return self._records[:, :BLOCK_OFFSET].view(np.int32)

    def _fill_records(self, list_ids: Array, list_sizes: Ints, thread_count: int) -> None:
        padding_before = self._list_offsets[:-1] * BLOCK_SIZE - compute_offsets(list_sizes)[:-1]
        sorted_slots = np.arange(len(list_ids)) + np.repeat(padding_before, list_sizes)
        slots = np.empty(len(list_ids), np.int64)
        slots[np.argsort(list_ids, kind="stable")] = sorted_slots
        self._records[:] = 0
        self._positions[:] = -1
        blocks = self._records[:, BLOCK_OFFSET:]
        blocks[:, : fast_scan.GAINS_OFFSET].view(np.float32)[:] = np.inf  # the biases of padding
        codebook, anisotropy, _ = self._quantizer
        encode = residual_encoding.compile_encode_residual(len(codebook) if anisotropy else None)
        centroid_table = self._centroids.create_table()

        def encode_chunk(row_slice: slice, quantized: QuantizedVectors) -> None:
            table = quantized.create_table()
            encoder = ResidualEncoder.allocate(table, centroid_table, codebook, anisotropy)
            residual_encoding.encode_list_rows(
                encode, encoder.address, list_ids[row_slice], slots[row_slice], blocks
            )
            positions = np.arange(row_slice.start, row_slice.stop)
            self._positions[np.divmod(slots[row_slice], BLOCK_SIZE)] = positions

        map_encoded_chunks(encode_chunk, self.vectors, self.encoder, thread_count)

    @classmethod
    def from_state(cls, vectors: VectorStore, state: StateDict, thread_count: int) -> Self:
        encoder = VectorEncoder.from_state(state["placer"], vectors.feature_count)
        centroids = QuantizedVectors.from_state(state["centres"], encoder.encoded_origins)
        id_range = 0, len(centroids) - 1
        list_ids = get_checked_array(state, "cells", np.int32, (vectors.row_count,), id_range)
        quantizer = ProductQuantizer.from_state(state["quantiser"])
        return cls(vectors, encoder, centroids, list_ids, quantizer, thread_count)

    def get_state(self) -> StateDict:
        all_lists = np.arange(len(self._centroids), dtype=np.int32)
        record_list_ids = np.repeat(all_lists, np.diff(self._list_offsets))
        list_ids = np.empty(self.vectors.row_count + 1, np.int32)  # padding writes to the last
        list_ids[self._positions] = record_list_ids[:, None]
        return {
            "placer": self.encoder.get_state(),
            "centres": self._centroids.get_state(),
            "cells": list_ids[:-1],
            "quantiser": self._quantizer.get_state(),
        }

    @property
    def nbytes(self) -> int:
        return self._records.nbytes + self._centroids.codes.nbytes

    def compile_microkernels(self, k: int) -> tuple[int, int]:
        subvector_size = len(self._quantizer.codebook)
        return list_scan.compile_begin(subvector_size), list_scan.compile_advance(subvector_size)

    def get_rerank_params(self, params: ANNSearchParams) -> RerankParams:
        error = 2 * self._quantizer.relative_error / math.sqrt(self.encoder.dimension)
        if params.rule is None:
            capacity = 6 * params.k + 2 * params.width + 16
            return RerankParams(capacity, 1.2 + 0.25 * math.log2(1 + params.width), error)
        deviations = params.rule.rerank_deviations
        capacity = 6 * params.k + 64 + 2 * math.isqrt(self.vectors.row_count)
        if self.is_data_independent:
            # Buckets are coarse, so far more rows with noisy estimates compete for the k-th rank.
            # The least of them is the most biased, so a small k needs a wider margin.
            deviations *= 1.3 + 0.3 / params.k
            return RerankParams(
                2 * capacity, deviations, sign_code_error=error, min_margin_fraction=0.9
            )
        return RerankParams(capacity, deviations, centroid_error=error)

    def compute_stop_ratios(self, params: ANNSearchParams) -> tuple[float, float]:
        return _PROBE_RATIO_UNIT * math.exp(params.rule.effort) if params.rule else math.inf, 0.0

    def create_states(
        self, params: ANNSearchParams, common_fields: list[StructFields]
    ) -> list[StructBuffer]:
        list_count = len(self._centroids)
        if params.rule:
            # The first round only has to find a k-th distance that bounds the next one.
            round_size = min(_ROUND_SIZE, list_count)
            first_round_size = min(4 + params.k // 25, round_size)
        else:
            round_size = first_round_size = min(params.width, list_count)
        queue_size = self._max_record_counts[round_size - 1] + 1
        return [
            ListScanState.pack(
                lists=self._view,
                tables=LookupTables.allocate(self._quantizer.codebook, self.encoder.dimension),
                first_round_size=first_round_size,
                round_size=round_size,
                centroid_distances=np.zeros(list_count + BLOCK_SIZE + GROUP_SIZE, np.float32),
                nearest_lists=allocate_entries(round_size),
                queued_records=np.zeros(queue_size, np.int64),
                queued_distances=np.zeros(queue_size, np.float32),
                queued_ranks=np.zeros(queue_size, np.int32),
                **fields,
            )
            for fields in common_fields
        ]

    def get_width_range(self, k: int) -> range:
        return range(1, len(self._centroids) + 1)

    def estimate_cost(self, k: int, width: float) -> float:
        record_count, record_bytes = self._records.shape
        scanned_bytes = min(width * self._mean_record_count, record_count) * record_bytes
        return cost_model.estimate_list_search_cost(
            self._centroids.codes.size, scanned_bytes, self.vectors.row_cost, k
        )

    def get_holdout_positions(self) -> Ints:
        return select_holdout_positions(self.vectors.row_count)
