"""Builds the layers of a graph over quantized vectors (see `kernels.ann.graph_build`)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.indexes.ann.generator import StructFields
from nearkin.indexes.ann.quantized_vectors import QuantizedVectors
from nearkin.jit.structs import StructBuffer
from nearkin.kernels.ann import graph_build
from nearkin.kernels.ann.beam_search import (
    COMPRESS_TABLE,
    MAX_DEGREE,
    MAX_ROUND_SIZE,
    NO_VERTEX,
    BeamState,
    GraphView,
)
from nearkin.kernels.ann.graph_build import BuildKernels, DistanceKernels
from nearkin.kernels.ann.quantized import GROUP_SIZE, allocate_query
from nearkin.kernels.ann.search import INTERLEAVED_QUERY_COUNT
from nearkin.kernels.ann.sorted_list import READ_AHEAD, SortedList, allocate_entries
from nearkin.utils.arrays import Array, Ints, allocate_aligned, divide_round_up
from nearkin.utils.parallel import acquire_scratch, run_tasks, split_range

_LAYER_SIZE_RATIO = 32
_MAX_TOP_LAYER_SIZE = 256
_INSERTION_DEGREE = 32
_PRUNED_DEGREE = 40  # of a vertex that reached MAX_DEGREE
_BATCH_SIZE_RATIO = 16  # of the graph's size to that of the next batch
_MIN_TASK_VERTICES = 48
_MAX_TASK_VERTICES = 512
_MIN_TASK_EDGES = 4096
# Squared distance ratios. The last of _FILLING_ALPHAS fills the free slots with the nearest.
_PRUNING_ALPHAS = (1.0, 1.1, 1.2)
_FILLING_ALPHAS = (*_PRUNING_ALPHAS, 1.44, 2e9)


def _compute_layer_sizes(vertex_count: int) -> list[int]:
    """Each layer has the first vertices of the one below. The top layer has no edges."""
    sizes = [vertex_count, divide_round_up(vertex_count, _LAYER_SIZE_RATIO)]
    while sizes[-1] > _MAX_TOP_LAYER_SIZE:
        sizes.append(divide_round_up(sizes[-1], _LAYER_SIZE_RATIO))
    return sizes


def _compute_batch_stops(vertex_count: int) -> list[int]:
    stops = [1]
    while stops[-1] < vertex_count:
        stops.append(min(vertex_count, stops[-1] + 1 + stops[-1] // _BATCH_SIZE_RATIO))
    return sorted({*stops, *_compute_layer_sizes(vertex_count)})


def get_step_limit(beam_width: int) -> int:
    """Return the most steps that a search of fixed width takes."""
    return 4 * beam_width + 63


def allocate_beam_buffers(
    vertex_count: int, step_limit: int, entry_count: int = 1, top_size: int = 0
) -> StructFields:
    """Return the buffers of a `BeamState` that visits `entry_count` vertices by no edge."""
    visited_count = min(vertex_count, entry_count + MAX_DEGREE * step_limit)
    distance_count = max(MAX_ROUND_SIZE * MAX_DEGREE, top_size)
    return {
        "max_step_count": step_limit,
        "compress_table": COMPRESS_TABLE,
        "visited_bits": np.zeros(divide_round_up(vertex_count, 64), np.int64),
        "visited": np.empty(visited_count + 1, np.int32),
        "selected": np.zeros(MAX_ROUND_SIZE),
        "distances": np.zeros(distance_count + READ_AHEAD + GROUP_SIZE, np.float32),
    }


def compute_insertion_order(
    quantized: QuantizedVectors, rng: np.random.Generator, thread_count: int
) -> tuple[Ints, Array]:
    """Return a random order of the vectors and, in that order, a near and earlier entry point.

    Within a batch, vertices with one entry point are adjacent, so their searches share the cache.
    """
    order = rng.permutation(len(quantized))
    batch_stops = _compute_batch_stops(len(quantized))
    seed_count = next(stop for stop in batch_stops if stop >= math.isqrt(len(order)))
    seeds = quantized.take_rows(order[:seed_count])
    entry_points = quantized.assign_centroids(seeds, thread_count)[order]
    entry_points[:seed_count] = 0
    batches = np.searchsorted(batch_stops, np.arange(len(order)), side="right")
    grouping = np.argsort(batches * seed_count + entry_points, kind="stable")
    return order[grouping], entry_points[grouping]


class _BuildContext(NamedTuple):
    """The buffers of one thread."""

    filling_kernels: BuildKernels
    pruning_kernels: BuildKernels
    addresses: Ints
    results: Ints
    buffers: list[StructBuffer]  # keeps the addresses valid


class _GraphBuilder:
    def __init__(
        self,
        quantized: QuantizedVectors,
        entry_points: Array,
        ef_construction: int,
        thread_count: int,
    ) -> None:
        self._table = quantized.create_table()
        self._dimension = quantized.dimension
        self._entry_points = entry_points
        self._ef_construction = ef_construction
        self._thread_count = thread_count
        self._edges = allocate_aligned((len(quantized), 1 + MAX_DEGREE), np.int32)
        self._edges[:, 0] = 0
        self._parents = np.full(len(quantized), NO_VERTEX, np.int32)
        self._child_counts = np.zeros(len(quantized), np.int32)
        self._idle_contexts: list[_BuildContext] = []
        self._graph = GraphView.pack(
            vectors=self._table,
            edges=self._edges,
            edge_stride=self._edges.strides[0],
            edge_lengths=np.ones(1, np.float32),  # unused, with a stride of 0
        )

    def _create_context(self) -> _BuildContext:
        capacity = min(self._ef_construction, graph_build.MAX_CANDIDATE_COUNT - 2 * GROUP_SIZE)
        results = np.stack([allocate_entries(capacity)] * INTERLEAVED_QUERY_COUNT)
        states = [
            BeamState.pack(
                query=allocate_query(self._dimension),
                results=SortedList.pack(entries=entries, capacity=capacity),
                graph=self._graph,
                beam_width=capacity,
                **allocate_beam_buffers(len(self._edges), get_step_limit(capacity)),
            )
            for entries in results
        ]
        addresses = np.array([[state.address, state.values["query"].address] for state in states])
        query = allocate_query(self._dimension)
        return _BuildContext(
            BuildKernels.compile(self._table.address, query.address, _FILLING_ALPHAS),
            BuildKernels.compile(self._table.address, query.address, _PRUNING_ALPHAS),
            addresses,
            results.view(np.int64),
            [query, *states],
        )

    def _run_tasks[Task](
        self, function: Callable[[_BuildContext, Task], None], tasks: Sequence[Task]
    ) -> None:
        def run_task(task: Task) -> None:
            with acquire_scratch(self._idle_contexts, self._create_context) as context:
                function(context, task)

        run_tasks(run_task, tasks, self._thread_count)

    def _split_vertices(self, start: int, stop: int) -> list[range]:
        task_size = min(
            _MAX_TASK_VERTICES, max(_MIN_TASK_VERTICES, (stop - start) // (2 * self._thread_count))
        )
        return [range(start, stop)[task] for task in split_range(stop - start, task_size)]

    def insert_batch(self, start: int, stop: int) -> None:
        def insert_vertices(context: _BuildContext, vertices: range) -> None:
            graph_build.insert_vertices(
                context.filling_kernels,
                context.addresses,
                context.results,
                self._entry_points,
                self._edges,
                vertices.start,
                vertices.stop,
                _INSERTION_DEGREE,
            )

        self._run_tasks(insert_vertices, self._split_vertices(start, stop))
        graph_build.assign_parents(self._edges, self._parents, self._child_counts, start, stop)
        degrees = self._edges[start:stop, 0]
        targets = self._edges[start:stop, 1:][np.arange(MAX_DEGREE) < degrees[:, None]]
        sources = np.repeat(np.arange(start, stop, dtype=np.int32), degrees)
        part_count = min(1 + len(targets) // _MIN_TASK_EDGES, self._thread_count)

        def add_reverse_edges(context: _BuildContext, part: int) -> None:
            graph_build.add_reverse_edges(
                context.pruning_kernels,
                self._edges,
                self._parents,
                sources,
                targets,
                part,
                part_count,
                _PRUNED_DEGREE,
            )

        self._run_tasks(add_reverse_edges, range(part_count))

    def extract_layer(self, vertex_count: int, max_degree: int) -> Array:
        """Return the current edges, pruned to `max_degree`."""
        layer = np.zeros((vertex_count, 1 + max_degree), np.int32)

        def prune_vertices(context: _BuildContext, vertices: range) -> None:
            graph_build.prune_neighbors(
                context.filling_kernels,
                self._edges,
                self._parents,
                vertices.start,
                vertices.stop,
                layer,
            )

        self._run_tasks(prune_vertices, self._split_vertices(0, vertex_count))
        return layer


def build_layers(
    quantized: QuantizedVectors,
    entry_points: Array,
    max_degree: int,
    ef_construction: int,
    thread_count: int,
) -> list[Array]:
    """Return the edges of each layer, base first. A layer is the graph as it was at that size."""
    builder = _GraphBuilder(quantized, entry_points, ef_construction, thread_count)
    *layer_sizes, top_size = _compute_layer_sizes(len(quantized))
    layers = [np.zeros((top_size, 1 + max_degree), np.int32)]
    start = 1
    for stop in _compute_batch_stops(len(quantized)):
        if stop > start:
            builder.insert_batch(start, stop)
        if stop in layer_sizes:
            layers.append(builder.extract_layer(stop, max_degree))
        start = stop
    return layers[::-1]


def compute_edge_lengths(quantized: QuantizedVectors, layer: Array, thread_count: int) -> Array:
    """Return the mean squared length of each vertex's edges."""
    lengths = np.empty(len(layer), np.float32)
    table = quantized.create_table()

    def compute_chunk(vertices: slice) -> None:
        query = allocate_query(quantized.dimension)
        kernels = DistanceKernels.compile(table.address, query.address)
        edges = np.array(layer[vertices], order="C")  # a mapped array would compile again
        graph_build.compute_edge_lengths(kernels, edges, vertices.start, lengths[vertices])

    run_tasks(compute_chunk, split_range(len(layer), 4096), thread_count)
    return lengths
