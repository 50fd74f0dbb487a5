"""Build the edges of a graph.

Vertices are inserted in batches. Each searches the graph as it was before its batch and connects to
a diverse subset of its results; the reverse edges are added afterwards. No step depends on the
order within a batch, so any number of threads builds the same graph.

A row of `edges` is a degree followed by that many vertices.
"""

from typing import NamedTuple, Self

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    kernel,
)
from nearkin.jit.simd import F32, F64, I32, I64, Lanes, Pointer, emit_for
from nearkin.kernels.ann import beam_search, quantized, sorted_list
from nearkin.kernels.ann.quantized import QuantizedQuery, QuantizedTable
from nearkin.kernels.ann.search import INTERLEAVED_QUERY_COUNT, QUERY_ADDRESS, STATE_ADDRESS
from nearkin.utils.arrays import Array, Ints

MAX_CHILD_COUNT = 8
MAX_CANDIDATE_COUNT = 512  # including the padding for one group of distances

# Special values of a candidate's occlusion ratio: see `_prune_candidates`.
_SELECTED = np.float32(np.inf)
_REQUIRED = np.float32(-1)
_MAX_OCCLUSION = np.float32(1e9)


def _compile_load_vector() -> int:
    def load_vector(table: Lanes, index: Lanes, query: Lanes) -> None:
        quantized.load_vector(QuantizedTable(table), index, QuantizedQuery(query))

    return compile_microkernel("load quantized vector", load_vector)


def _compile_compute_distances() -> int:
    def compute_listed_distances(
        table: Lanes, query: Lanes, vertices: Lanes, count: Lanes, output: Lanes
    ) -> None:
        quantized.compute_distances(
            QuantizedTable(table),
            QuantizedQuery(query),
            lambda slot: Pointer(vertices, I32).load(slot).astype(I64),
            count,
            Pointer(output, F32),
        )

    return compile_microkernel("compute quantized distances", compute_listed_distances)


def _compile_sort_candidates() -> int:
    def sort_candidates(vertex_address: Lanes, distance_address: Lanes, count: Lanes) -> None:
        vertices = Pointer(vertex_address, I32)
        distances = Pointer(distance_address, F32)
        entries = Pointer.allocate_on_stack(F64, MAX_CANDIDATE_COUNT + 2 * sorted_list.PADDING)
        sorted_list.initialize_entries(entries, count)

        def insert_candidate(slot: Lanes) -> None:
            entry = sorted_list.pack_entry(distances.load(slot), vertices.load(slot))
            sorted_list.insert_entry(entries, slot + 1, entry)

        def unpack_candidate(rank: Lanes) -> None:
            entry = entries.load(rank)
            distances.store(rank, sorted_list.get_distance(entry))
            vertices.store(rank, sorted_list.get_index(entry).astype(I32))

        emit_for(0, count, 1, [], insert_candidate)
        emit_for(0, count, 1, [], unpack_candidate)

    return compile_microkernel("sort candidates", sort_candidates)


class DistanceKernels(NamedTuple):
    """Computes distances between the vertices of `table`, in one thread's `query` buffer."""

    load_vector: int
    compute_distances: int
    prefetch: int
    table: int
    query: int

    @classmethod
    def compile(cls, table: int, query: int) -> Self:
        prefetch = quantized.compile_prefetch()
        return cls(_compile_load_vector(), _compile_compute_distances(), prefetch, table, query)


class BuildKernels(NamedTuple):
    distance: DistanceKernels
    sort_candidates: int
    begin: int
    advance: int
    alphas: Array
    """The pruning thresholds of successive passes: see `_prune_candidates`."""

    @classmethod
    def compile(cls, table: int, query: int, alphas: tuple[float, ...]) -> Self:
        return cls(
            DistanceKernels.compile(table, query),
            _compile_sort_candidates(),
            beam_search.compile_begin_at_vertex(),
            beam_search.compile_advance(has_neighbor_codes=False),
            np.array(alphas, np.float32),
        )


@inline_function
def _compute_vertex_distances(
    kernels: DistanceKernels, vertex: int, others_address: int, count: int, output: Array
) -> None:
    call_microkernel(kernels.load_vector, kernels.table, vertex, kernels.query)
    call_microkernel(
        kernels.compute_distances, kernels.table, kernels.query, others_address, count, output
    )


@inline_function
def _prune_candidates(
    kernels: BuildKernels,
    candidates: Array,
    distances: Array,
    occlusions: Array,
    count: int,
    edge_row: Array,
    max_degree: int,
) -> None:
    """Write at most `max_degree` of the `candidates`, which are sorted by distance, to `edge_row`.

    A candidate's occlusion ratio is its distance from the vertex over its least distance from a
    nearer selected candidate. Each pass selects those with a ratio of at most the next alpha
    (Subramanya et al., "DiskANN", NeurIPS 2019).
    """
    pair_distances = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    degree = 0
    free_count = max_degree
    for rank in range(count):
        if occlusions[rank] == _REQUIRED:
            free_count -= 1
    for alpha in kernels.alphas:
        for rank in range(count):
            is_required = occlusions[rank] == _REQUIRED
            if not (is_required or (free_count > 0 and occlusions[rank] <= alpha)):
                continue
            degree += 1
            free_count -= not is_required
            edge_row[degree] = candidates[rank]
            occlusions[rank] = _SELECTED
            if alpha > _MAX_OCCLUSION:  # every candidate passes, so the ratios no longer matter
                continue
            farther = get_address(candidates, rank + 1)
            _compute_vertex_distances(
                kernels.distance, candidates[rank], farther, count - rank - 1, pair_distances
            )
            start = np.uint64(rank + 1)
            for other in range(start, np.uint64(count)):
                pair_distance = max(pair_distances[other - start], np.float32(1e-30))
                ratio = min(distances[other] / pair_distance, _MAX_OCCLUSION)
                previous = occlusions[other]
                occlusions[other] = _REQUIRED if previous < 0 else max(previous, ratio)
    edge_row[0] = degree


@kernel
def insert_vertices(
    kernels: BuildKernels,
    addresses: Ints,
    results: Ints,
    entry_points: Array,
    edges: Array,
    start: int,
    stop: int,
    max_degree: int,
) -> None:
    """Write the edges of vertices `start:stop`. Row i of `results` belongs to search state i."""
    candidates = allocate_stack_array(MAX_CANDIDATE_COUNT, np.int32)
    distances = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    occlusions = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    vertices = allocate_stack_array(INTERLEAVED_QUERY_COUNT, np.int64)
    vertices[:] = beam_search.NO_VERTEX
    next_vertex = start
    remaining_count = stop - start
    while remaining_count:
        for slot in range(INTERLEAVED_QUERY_COUNT):
            state = addresses[slot, STATE_ADDRESS]
            if vertices[slot] < 0 and next_vertex < stop:
                query = addresses[slot, QUERY_ADDRESS]
                table = kernels.distance.table
                call_microkernel(kernels.distance.load_vector, table, next_vertex, query)
                call_microkernel(kernels.begin, state, entry_points[next_vertex])
                vertices[slot] = next_vertex
                next_vertex += 1
            elif vertices[slot] >= 0 and not call_microkernel(kernels.advance, state):
                count = 0
                while count < MAX_CANDIDATE_COUNT:
                    entry = results[slot, count]
                    if entry == sorted_list.EMPTY_ENTRY:
                        break
                    candidates[count] = (entry & 0xFFFFFFFF) >> 1
                    distances[count] = np.int32(entry >> 32).view(np.float32)
                    occlusions[count] = 0
                    count += 1
                edge_row = edges[vertices[slot]]
                _prune_candidates(
                    kernels, candidates, distances, occlusions, count, edge_row, max_degree
                )
                vertices[slot] = beam_search.NO_VERTEX
                remaining_count -= 1


@inline_function
def _prune_edges(
    kernels: BuildKernels,
    edges: Array,
    parents: Array,
    vertex: int,
    output_row: Array,
    max_degree: int,
) -> None:
    """Write at most `max_degree` neighbors of `vertex`, always with its parent and children."""
    candidates = allocate_stack_array(MAX_CANDIDATE_COUNT, np.int32)
    distances = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    occlusions = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    count = edges[vertex, 0]
    for slot in range(count):
        candidates[slot] = edges[vertex, slot + 1]
    call_microkernel(kernels.distance.prefetch, kernels.distance.table, candidates, count)
    _compute_vertex_distances(
        kernels.distance, vertex, get_address(candidates, 0), count, distances
    )
    call_microkernel(kernels.sort_candidates, candidates, distances, count)
    for rank in range(count):
        is_tree_edge = parents[candidates[rank]] == vertex or parents[vertex] == candidates[rank]
        occlusions[rank] = _REQUIRED if is_tree_edge else 0
    _prune_candidates(kernels, candidates, distances, occlusions, count, output_row, max_degree)


@kernel
def assign_parents(
    edges: Array, parents: Array, child_counts: Array, start: int, stop: int
) -> None:
    """Give each new vertex a parent: its nearest neighbor with fewer than `MAX_CHILD_COUNT`.

    Edges of this spanning tree are never pruned, so the graph is strongly connected.
    """
    for vertex in range(start, stop):
        edge_row = edges[vertex]
        parent = vertex - 1  # which cannot have a child yet
        for slot in range(edge_row[0], 0, -1):
            if child_counts[edge_row[slot]] < MAX_CHILD_COUNT:
                parent = edge_row[slot]
        has_edge = False
        for slot in range(edge_row[0]):
            has_edge |= edge_row[slot + 1] == parent
        if not has_edge:
            edge_row[0] += 1
            edge_row[edge_row[0]] = parent
        parents[vertex] = parent
        child_counts[parent] += 1


@kernel
def add_reverse_edges(
    kernels: BuildKernels,
    edges: Array,
    parents: Array,
    sources: Array,
    targets: Array,
    part: int,
    part_count: int,
    max_degree: int,
) -> None:
    """Connect each target in this `part` to its source. A full row is pruned to `max_degree`."""
    capacity = edges.shape[1] - 1
    for edge in range(len(sources)):
        target = targets[edge]
        if target % part_count != part:
            continue
        edge_row = edges[target]
        edge_row[0] += 1
        edge_row[edge_row[0]] = sources[edge]
        if edge_row[0] == capacity:
            _prune_edges(kernels, edges, parents, target, edge_row, max_degree)


@kernel
def prune_neighbors(
    kernels: BuildKernels, edges: Array, parents: Array, start: int, stop: int, output: Array
) -> None:
    """Prune the edges of vertices `start:stop` to the width of `output`."""
    for vertex in range(start, stop):
        _prune_edges(kernels, edges, parents, vertex, output[vertex], output.shape[1] - 1)


@kernel
def compute_edge_lengths(kernels: DistanceKernels, edges: Array, start: int, output: Array) -> None:
    """Write each vertex's mean squared edge length. Row 0 of both arrays is vertex `start`."""
    distances = allocate_stack_array(MAX_CANDIDATE_COUNT, np.float32)
    for row in range(len(output)):
        vertex = start + row
        degree = edges[row, 0]
        neighbors = get_address(edges, row) + edges.itemsize
        call_microkernel(kernels.prefetch, kernels.table, neighbors, degree)
        _compute_vertex_distances(kernels, vertex, neighbors, degree, distances)
        total = 0.0
        for slot in range(degree):
            total += distances[slot]
        output[row] = max(total / max(degree, 1), 1e-30)
