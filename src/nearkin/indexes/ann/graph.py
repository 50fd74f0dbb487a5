"""The candidate generator of HNSW (see `kernels.ann.beam_search`)."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin.indexes.ann import graph_build
from nearkin.indexes.ann.config import check_boolean
from nearkin.indexes.ann.encoder import VectorEncoder
from nearkin.indexes.ann.generator import (
    NO_DUPLICATES,
    ANNSearchParams,
    CandidateGenerator,
    RerankParams,
    StructFields,
)
from nearkin.indexes.ann.quantized_vectors import QuantizedVectors
from nearkin.indexes.planner import cost_model
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.structs import StructBuffer
from nearkin.kernels.ann import beam_search, fast_scan, residual_encoding
from nearkin.kernels.ann.beam_search import (
    CODE_OFFSET,
    MIN_STOP_COUNT,
    NO_VERTEX,
    OOD_ENTRY_COUNT,
    TERMS_OFFSET,
    BeamState,
    GraphView,
)
from nearkin.kernels.ann.fast_scan import BLOCK_SIZE, LookupTables
from nearkin.kernels.ann.prefetch_queue import PrefetchQueue
from nearkin.kernels.ann.quantized import SCALE, compile_prefetch
from nearkin.kernels.ann.residual_encoding import ResidualEncoder
from nearkin.kernels.ann.search import MAX_HIDDEN_COUNT
from nearkin.kernels.ann.sorted_list import PADDING
from nearkin.utils.arrays import Array, Ints, allocate_aligned, compute_offsets
from nearkin.utils.parallel import run_tasks, split_range
from nearkin.utils.state import StateDict, check_state, get_checked_array
from nearkin.utils.validation import check_parameter, check_positive_int

_MAX_EF_CONSTRUCTION = 1000
_SMALL_GRAPH_SIZE = 10_000
_SMALL_GRAPH_EF_RATIO = 0.6  # gives a small graph the same recall
_LEAN_DEGREE = 23  # with the degree itself, a row of edges is 1.5 cache lines
_MAX_OOD_SCAN_BYTES = 2**19
_CHUNK_SIZE = 2048
# Full codes would double the memory of int8 rows, so a lean graph bounds their size.
_INT8_CODE_RATIO = 0.48
_INT8_CODE_EXTRA_BYTES = 90

# A search of fixed width stops early once its candidates are this far beyond the k-th distance,
# times sqrt(width / k).
_FIXED_STOP_MARGIN = 0.05
_WIDTH_PER_UPPER_CANDIDATE = 256

# An adaptive search stops at exp(contrast * _EFFORT_UNIT * (exp(effort) - 1)) times the k-th
# distance. A negative effort takes the place of exp(effort) - 1.
_EFFORT_UNIT = 0.4
_EXTRA_RERANK_CAPACITY = 256
_UPPER_BEAM_WIDTH = 4
_FILTER_MARGIN = 0.18  # per standard error of the re-ranking margin


def link_duplicates(first_equal: Ints) -> Array:
    """Return `next_duplicate`, given each row's first equal row."""
    order = np.argsort(first_equal, kind="stable")
    next_duplicate = np.full(len(order), -1, np.int32)
    has_next = first_equal[order[1:]] == first_equal[order[:-1]]
    next_duplicate[order[:-1][has_next]] = order[1:][has_next]
    return next_duplicate


def _gather_rows(rows: Array, positions: Ints, thread_count: int) -> Array:
    output = allocate_aligned((len(positions), rows.shape[1]), rows.dtype.type)

    def gather_chunk(chunk: slice) -> None:
        np.take(rows, positions[chunk], axis=0, out=output[chunk], mode="clip")  # needs no buffer

    run_tasks(gather_chunk, split_range(len(positions), _CHUNK_SIZE), thread_count)
    return output


def _apply_mobius_transform(quantized: QuantizedVectors) -> QuantizedVectors:
    """Return x / |x|^2 for each centered vector, without its residual norm.

    The outermost rows have the largest inner products, and this makes them neighbors: Zhou et al.,
    "Möbius transformation for fast inner product search on graph", NeurIPS 2019.
    """
    chunks = map(quantized.slice_rows, split_range(len(quantized), _CHUNK_SIZE))
    norms = np.concatenate([np.square(chunk.decode_values()).sum(axis=1) for chunk in chunks])
    median_norm = np.median(norms) + 1e-20
    factors = median_norm / np.maximum(norms, median_norm * 1e-4)
    terms = np.column_stack([quantized.terms[:, SCALE] * factors, norms * factors**2])
    return replace(quantized, terms=terms.astype(np.float32))


@dataclass(frozen=True)
class HNSWParams:
    ef_construction: int
    store_neighbor_codes: bool

    @classmethod
    def from_arguments(cls, build_breadth: Any, lean: Any) -> Self:
        ef_construction = check_positive_int("build_breadth", build_breadth)
        is_valid = ef_construction <= _MAX_EF_CONSTRUCTION
        check_parameter(is_valid, "build_breadth", build_breadth, f"at most {_MAX_EF_CONSTRUCTION}")
        return cls(ef_construction, not check_boolean("lean", lean))

    def get_state(self) -> StateDict:
        return {"build_breadth": self.ef_construction, "lean": not self.store_neighbor_codes}

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls.from_arguments(state["build_breadth"], state["lean"])

    @property
    def max_degree(self) -> int:
        return BLOCK_SIZE if self.store_neighbor_codes else _LEAN_DEGREE

    def build_generator(
        self, vectors: VectorStore, rng: np.random.Generator, thread_count: int
    ) -> Graph:
        max_dimension = np.inf
        if not self.store_neighbor_codes and vectors.rows.dtype == np.int8:
            max_dimension = _INT8_CODE_RATIO * vectors.feature_count + _INT8_CODE_EXTRA_BYTES
        encoder = VectorEncoder.fit(
            vectors, rng, allow_pca=True, max_dimension=max_dimension, thread_count=thread_count
        )
        quantized = encoder.encode_rows(vectors, range(vectors.row_count), thread_count)
        # Rows with equal quantized vectors share a vertex, or they would link only to each other.
        first_equal = quantized.find_first_equal()
        is_vertex = first_equal == np.arange(vectors.row_count)
        vertex_positions = np.flatnonzero(is_vertex)
        has_duplicates = len(vertex_positions) < vectors.row_count
        if has_duplicates:
            quantized = quantized.take_rows(vertex_positions)
        order, entry_points = graph_build.compute_insertion_order(quantized, rng, thread_count)
        quantized = quantized.take_rows(order)
        positions = np.concatenate([vertex_positions[order], np.flatnonzero(~is_vertex)])
        ef_ratio = _SMALL_GRAPH_EF_RATIO if len(quantized) < _SMALL_GRAPH_SIZE else 1
        layers = graph_build.build_layers(
            _apply_mobius_transform(quantized) if encoder.query_norm else quantized,
            entry_points,
            self.max_degree,
            math.ceil(ef_ratio * self.ef_construction),
            thread_count,
        )
        next_duplicate = NO_DUPLICATES
        if has_duplicates:
            next_duplicate = link_duplicates(np.argsort(positions)[first_equal[positions]])
        reordered = vectors.take(positions, _gather_rows(vectors.rows, positions, thread_count))
        return Graph(reordered, encoder, layers, next_duplicate, quantized, thread_count)

    def restore_generator(self, vectors: VectorStore, state: StateDict, thread_count: int) -> Graph:
        encoder = VectorEncoder.from_state(state["placer"], vectors.feature_count)
        layers = []
        max_size = vectors.row_count
        for layer_state in state["layers"]:
            layer = get_checked_array(layer_state, "links", np.int32, (None, 1 + self.max_degree))
            check_state(0 < len(layer) <= max_size, "a layer is larger than the one below")
            degrees = layer[:, 0]
            targets = layer[:, 1:]
            check_state(0 <= degrees.min() <= degrees.max() <= self.max_degree, "a degree is wrong")
            check_state(0 <= targets.min() <= targets.max() < len(layer), "an edge has no target")
            layers.append(layer)
            max_size = len(layer)
        check_state(len(layers) >= 2, "the graph has no top layer")
        shape = (vectors.row_count if len(state["twins"]) else 0,)
        position_range = -1, vectors.row_count - 1
        next_duplicate = get_checked_array(state, "twins", np.int32, shape, position_range)
        sources = np.flatnonzero(next_duplicate >= 0)
        check_state((next_duplicate[sources] > sources).all(), "a list of duplicates has a cycle")
        non_vertices = np.arange(len(layers[0]), vectors.row_count)
        are_all_linked = np.array_equal(np.sort(next_duplicate[sources]), non_vertices)
        check_state(are_all_linked, "a row has no vertex")
        quantized = encoder.encode_rows(vectors, range(len(layers[0])), thread_count)
        return Graph(vectors, encoder, layers, next_duplicate, quantized, thread_count)


class Graph(CandidateGenerator):
    """A layered graph whose vertices are the first rows of `vectors`, in insertion order."""

    calibration_ks = (1, 2, 5, 10, 25, 100)  # the effort that midpoints need peaks at k = 2
    rule_version = 4
    initial_effort = -0.2
    effort_range = -2.5, 3.0
    has_ood_score = True

    def __init__(
        self,
        vectors: VectorStore,
        encoder: VectorEncoder,
        layers: list[Array],
        next_duplicate: Array,
        quantized: QuantizedVectors,
        thread_count: int,
    ) -> None:
        self.vectors = vectors
        self.encoder = encoder
        self.next_duplicate = next_duplicate
        self._layer_offsets = compute_offsets(np.array([len(layer) for layer in layers]))
        self._has_neighbor_codes = layers[0].shape[1] == 1 + BLOCK_SIZE
        total_count = int(self._layer_offsets[-1])
        dimension = encoder.dimension
        scan_sizes = [len(layer) * (dimension + 64) for layer in layers[1:-1]]
        self._ood_top_layer = 1 + sum(size > _MAX_OOD_SCAN_BYTES for size in scan_sizes)
        if self._has_neighbor_codes:
            record_bytes = CODE_OFFSET + dimension + fast_scan.compute_block_bytes(dimension // 8)
            records = allocate_aligned((total_count, record_bytes), np.uint8)
            self._edges = records[:, :TERMS_OFFSET].view(np.int32)
            floats = records[:, TERMS_OFFSET:CODE_OFFSET].view(np.float32)
            codes = records[:, CODE_OFFSET : CODE_OFFSET + dimension]
            stored = replace(quantized, codes=codes, terms=floats[:, :2])
            edge_lengths = floats[:, 2]
        else:
            self._edges = allocate_aligned((total_count, layers[0].shape[1]), np.int32)
            stored = QuantizedVectors.allocate(total_count, quantized.origins)
            edge_lengths = np.empty(total_count, np.float32)

        def copy_chunk(task: tuple[int, slice]) -> None:
            layer_index, chunk = task
            offset = int(self._layer_offsets[layer_index])
            vertices = slice(offset + chunk.start, offset + chunk.stop)
            stored.codes[vertices] = quantized.codes[chunk]
            stored.terms[vertices] = quantized.terms[chunk]
            self._copy_edges(layers[layer_index][chunk], offset, self._edges[vertices])

        tasks = [
            (layer_index, chunk)
            for layer_index, layer in enumerate(layers)
            for chunk in split_range(len(layer), _CHUNK_SIZE)
        ]
        run_tasks(copy_chunk, tasks, thread_count)
        base_lengths = graph_build.compute_edge_lengths(quantized, layers[0], thread_count)
        edge_lengths[: len(base_lengths)] = base_lengths
        table = stored.create_table()
        self._view = GraphView.pack(
            vectors=table,
            edges=self._edges,
            edge_stride=self._edges.strides[0],
            edge_lengths=edge_lengths,
            length_stride=edge_lengths.strides[0],
            layer_offsets=self._layer_offsets,
            top_layer=len(layers) - 1,
            ood_top_layer=self._ood_top_layer,
        )
        if self._has_neighbor_codes:
            self._encode_neighbors(table, thread_count)

    def _copy_edges(self, layer: Array, offset: int, output: Array) -> None:
        if self._has_neighbor_codes:
            is_edge = np.arange(BLOCK_SIZE) < layer[:, :1]
            output[:] = np.where(is_edge, layer[:, 1:] + offset, NO_VERTEX)
        else:
            output[:, 0] = layer[:, 0]
            output[:, 1:] = layer[:, 1:] + offset

    def _encode_neighbors(self, table: StructBuffer, thread_count: int) -> None:
        encode = residual_encoding.compile_encode_residual(None)
        prefetch = compile_prefetch()

        def encode_chunk(vertices: slice) -> None:
            encoder = ResidualEncoder.allocate(table, table, fast_scan.create_sign_codebook())
            residual_encoding.encode_graph_neighbors(
                encode,
                prefetch,
                encoder.address,
                table.address,
                self._edges[vertices],
                vertices.start,
                CODE_OFFSET + self.encoder.dimension,
            )

        run_tasks(encode_chunk, split_range(len(self._edges), _CHUNK_SIZE), thread_count)

    @property
    def nbytes(self) -> int:
        separate_bytes = 0 if self._has_neighbor_codes else self.encoder.dimension + 12
        return len(self._edges) * (self._edges.strides[0] + separate_bytes)

    def compile_microkernels(self, k: int) -> tuple[int, int]:
        has_codes = self._has_neighbor_codes
        return beam_search.compile_begin(has_codes), beam_search.compile_advance(has_codes)

    def get_rerank_params(self, params: ANNSearchParams) -> RerankParams:
        if params.rule:
            capacity = 2 * params.k + _EXTRA_RERANK_CAPACITY
            # With a small k, a larger fraction of the true neighbors lies next to the limit.
            small_k_factor = 1 + min(2 / params.k, 0.8)
            return RerankParams(capacity, params.rule.rerank_deviations * small_k_factor)
        capacity = params.k + MIN_STOP_COUNT + params.width // 2
        return RerankParams(capacity, math.sqrt(params.width / params.k))

    def get_list_capacity(self, params: ANNSearchParams, rerank: RerankParams) -> int:
        return max(rerank.capacity, params.width, OOD_ENTRY_COUNT)

    def compute_stop_ratios(self, params: ANNSearchParams) -> tuple[float, float]:
        rule = params.rule
        if rule is None:
            relative_width = params.width / max(params.k, MIN_STOP_COUNT)
            return 1 + _FIXED_STOP_MARGIN * math.sqrt(relative_width), 0.0

        def compute_ratio(effort: float) -> float:
            unit_count = math.expm1(effort) if effort > 0 else effort
            return math.exp(rule.profile.contrast * _EFFORT_UNIT * unit_count)

        ood_ratio = 0.0 if rule.ood_effort is None else compute_ratio(rule.ood_effort)
        return compute_ratio(rule.effort), ood_ratio

    def create_states(
        self, params: ANNSearchParams, common_fields: list[StructFields]
    ) -> list[StructBuffer]:
        stop_count = max(params.k, MIN_STOP_COUNT)
        shared_fields: StructFields = {
            "graph": self._view,
            "prefetch_queue": PrefetchQueue.allocate(len(common_fields)),
            "beam_width": params.width,
            "stop_rank": stop_count - 1,
        }
        if rule := params.rule:
            step_limit = params.width
            shared_fields |= {
                "ood_decay": 1 / (rule.ood_decay_width * math.sqrt(stop_count / MIN_STOP_COUNT)),
                "ood_gain": rule.profile.ood_gain,
                "ood_reference": rule.profile.ood_reference,
                "ood_threshold": rule.profile.ood_threshold,
                "upper_beam_width": _UPPER_BEAM_WIDTH,
                "filter_margin": _FILTER_MARGIN * rule.rerank_deviations,
                "stop_rounding_margin": common_fields[0]["rounding_margin"],
            }
        else:
            step_limit = graph_build.get_step_limit(params.width)
            extra_width = params.width // _WIDTH_PER_UPPER_CANDIDATE
            shared_fields["upper_beam_width"] = _UPPER_BEAM_WIDTH + extra_width
        layer_sizes = np.diff(self._layer_offsets).tolist()
        capacity = self.get_list_capacity(params, self.get_rerank_params(params))
        entry_count = (MAX_HIDDEN_COUNT + capacity + PADDING) * len(layer_sizes)

        def create_state(fields: StructFields) -> StructBuffer:
            buffers = graph_build.allocate_beam_buffers(
                len(self._edges), step_limit, entry_count, layer_sizes[self._ood_top_layer]
            )
            if self._has_neighbor_codes:
                codebook = fast_scan.create_sign_codebook()
                buffers["tables"] = LookupTables.allocate(codebook, self.encoder.dimension)
            return BeamState.pack(**fields, **shared_fields, **buffers)

        return [create_state(fields) for fields in common_fields]

    def get_width_range(self, k: int) -> range:
        return range(k, max(k, int(self._layer_offsets[1])) + 1)

    def estimate_cost(self, k: int, width: float) -> float:
        return cost_model.estimate_graph_search_cost(
            self.encoder.dimension, self._has_neighbor_codes, self.vectors.row_cost, k, width
        )

    def estimate_exact_cost(self, k: int) -> float:
        vectors = self.vectors
        return cost_model.estimate_portable_scan_cost(vectors.row_count, vectors.feature_count, k)

    def get_holdout_positions(self) -> Ints:
        vertex_count = self._layer_offsets[1]
        return np.arange(vertex_count * 3 // 4, vertex_count)

    def get_state(self) -> StateDict:
        layers = []
        for start, stop in itertools.pairwise(self._layer_offsets):
            edges = self._edges[start:stop]
            if self._has_neighbor_codes:
                edges = np.column_stack([(edges >= 0).sum(axis=1), edges])
            layer = np.maximum(edges - start, 0).astype(np.int32)
            layer[:, 0] = edges[:, 0]
            layers.append({"links": layer})
        return {"placer": self.encoder.get_state(), "layers": layers, "twins": self.next_duplicate}
