"""Best-first beam search on a layered graph (Malkov and Yashunin, "HNSW", TPAMI 2020).

The top layer is small and is scanned. Each lower layer starts from the results of the one above.
One sorted list holds the nearest visited vertices, with the expanded ones flagged. A search runs in
rounds of two steps, and each step prefetches what the next one reads:

1. List the unvisited neighbors of the nearest few unexpanded vertices. A vertex's fast-scan block
   (Gou et al., "SymphonyQG", SIGMOD 2025) filters out the neighbors that are unlikely to be near.
2. Compute the distances of the listed neighbors from their byte codes, and insert them.

On the base layer it stops at a vertex beyond a multiple of the k-th distance (Al-Jazzazi et al.,
"Distance adaptive beam search", 2025). The multiple grows with the query's out-of-distribution
(OOD) score. That is its distance from its neighbors, divided by the length of the edges among them
(high off the data) and by its mean distance from all rows (low between clusters). That increase
decays as the search widens, or a query that is nearly equidistant from thousands of rows would
expand them all. A query with an extreme score is searched again from many entry points.
"""

import numpy as np

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    clear_lowest_bit,
    count_bits,
    count_trailing_zeros,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    maximum,
    minimum,
    shuffle_lanes,
    sqrt,
    sum_lanes,
    where,
)
from nearkin.jit.structs import Struct, float32_field, int64_field, pointer_field, struct_field
from nearkin.kernels.ann import sorted_list
from nearkin.kernels.ann.fast_scan import (
    BLOCK_SIZE,
    SIGNS_PER_NIBBLE,
    TABLE_ERROR,
    BlockScanner,
    LookupTables,
    fill_lookup_tables,
    match_origin,
)
from nearkin.kernels.ann.prefetch_queue import PrefetchQueue
from nearkin.kernels.ann.quantized import (
    GROUP_SIZE,
    QuantizedTable,
    compute_distances,
    move_to_origin,
    prefetch_vectors,
)
from nearkin.kernels.ann.search import (
    CONVERGED,
    GAVE_UP,
    OUT_OF_DISTRIBUTION,
    QueryState,
    compute_rerank_limit,
    estimate_rounding_error,
    has_overflowed,
)
from nearkin.kernels.ann.sorted_list import get_distance, get_index, is_occupied, pack_entry
from nearkin.utils.arrays import create_compress_table

# With neighbor codes, a vertex is one record: edges, terms, its code, and a fast-scan block.
TERMS_OFFSET = 4 * BLOCK_SIZE
CODE_OFFSET = TERMS_OFFSET + 64

NO_VERTEX = -1
MAX_DEGREE = 63
MAX_ROUND_SIZE = 3
"""The most vertices that one round expands."""
MIN_STOP_COUNT = 10
"""The stopping rule waits for this many results, or it would stop in the first local minimum."""
OOD_ENTRY_COUNT = 32
"""The beam width on upper layers for an OOD query."""

_PREFETCHES_PER_INSERTION = 4
_COMPRESS_LANE_COUNT = 8
COMPRESS_TABLE = create_compress_table(_COMPRESS_LANE_COUNT)


class GraphView(Struct):
    vectors: QuantizedTable = struct_field(QuantizedTable)
    # int32 rows: 32 vertices padded with NO_VERTEX or, in a lean graph, a degree and the vertices.
    edges: Pointer = pointer_field(U8)
    edge_stride: Lanes = int64_field()
    edge_lengths: Pointer = pointer_field(U8)  # float32, each base vertex's mean squared length
    length_stride: Lanes = int64_field()
    layer_offsets: Pointer = pointer_field(I64)  # vertex i of a layer is vertex i of the next
    top_layer: Lanes = int64_field()
    ood_top_layer: Lanes = int64_field()  # the layer that an OOD query scans


class BeamState(QueryState):
    graph: GraphView = struct_field(GraphView)
    tables: LookupTables = struct_field(LookupTables)
    beam_width: Lanes = int64_field()  # only results below this rank are expanded
    upper_beam_width: Lanes = int64_field()
    max_step_count: Lanes = int64_field()
    filter_margin: Lanes = float32_field()  # see `BlockScanner.estimate_distances`
    # The stopping rule. With a ratio of 0 for OOD queries, it gives up on them.
    stop_rank: Lanes = int64_field()  # of the result whose distance is multiplied
    stop_rounding_margin: Lanes = float32_field()
    ood_decay: Lanes = float32_field()  # the inverse of the width that halves `ood_gain`
    ood_gain: Lanes = float32_field()  # scales what the score adds to the ratio
    ood_reference: Lanes = float32_field()  # the score from which it adds anything
    ood_threshold: Lanes = float32_field()  # the score from which the query is OOD
    # Buffers.
    prefetch_queue: PrefetchQueue = struct_field(PrefetchQueue)  # shared by interleaved searches
    compress_table: Pointer = pointer_field(U8)
    visited_bits: Pointer = pointer_field(I64)
    visited: Pointer = pointer_field(I32)  # in order, with the hidden vertices first
    selected: Pointer = pointer_field(F64)  # the entries that this round expands
    distances: Pointer = pointer_field(F32)
    # Progress.
    is_ood: Lanes = int64_field()
    layer: Lanes = int64_field()
    layer_beam_width: Lanes = int64_field()
    step_count: Lanes = int64_field()
    visited_count: Lanes = int64_field()
    measured_count: Lanes = int64_field()  # the visited vertices whose distance is known
    selected_count: Lanes = int64_field()  # 0 if the next step computes distances
    edge_length_sum: Lanes = float32_field()  # over the expanded base vertices
    mean_distance: Lanes = float32_field()  # from the top layer
    stop_distance: Lanes = float32_field()
    filter_distance: Lanes = float32_field()
    cutoff: Lanes = float32_field()  # a farther vertex is neither expanded nor re-ranked


class _BeamEmitter:
    """Emits the code for the steps of a search."""

    def __init__(self, address: Lanes, has_neighbor_codes: bool) -> None:
        self.state = state = BeamState(address)
        self._has_neighbor_codes = has_neighbor_codes
        self._graph = state.graph
        self._vectors = self._graph.vectors
        self._query = state.query
        # A lean search reads too many lines per step for the queue to make it faster.
        self._queue = state.prefetch_queue if has_neighbor_codes else None
        self._results = state.results.entries
        self._capacity = state.results.capacity
        self._visited = state.visited
        self._visited_bits = state.visited_bits
        self._edges = self._graph.edges
        self._edge_stride = self._graph.edge_stride
        self._dimension = self._vectors.dimension

    def _get_edges(self, vertex: Lanes) -> Pointer:
        return (self._edges + vertex * self._edge_stride).view(I32)

    def _get_block(self, vertex: Lanes) -> Pointer:
        return self._get_edges(vertex).view(U8) + CODE_OFFSET + self._dimension

    def _get_edge_length(self, vertex: Lanes) -> Pointer:
        return (self._graph.edge_lengths + vertex * self._graph.length_stride).view(F32)

    def _get_distance_at(self, rank: Lanes | int) -> Lanes:
        return get_distance(self._results.load(rank))

    def _visit_vertex(self, vertex: Lanes, visited_count: Lanes) -> Lanes:
        """Append `vertex` to `visited` unless it is there, and return the new count."""
        vertex = vertex.astype(I64)
        word = self._visited_bits.load(vertex >> 6)
        self._visited_bits.store(vertex >> 6, word | make_constant(1, I64) << (vertex & 63))
        self._visited.store(visited_count, vertex.astype(I32))
        return visited_count + (~word >> (vertex & 63) & 1)

    def reset_state(self) -> None:
        state = self.state
        zero = make_constant(0, I64)

        def clear_word(slot: Lanes) -> None:
            self._visited_bits.store(self._visited.load(slot) >> 6, zero)

        emit_for(0, state.visited_count, 1, [], clear_word)
        sorted_list.clear_entries(self._results)
        state.visited_count = state.step_count = state.width = zero
        state.edge_length_sum = make_constant(0, F32)
        state.status = make_constant(CONVERGED, I64)

    def _hide_vertices(self, positions: Pointer, count: Lanes) -> None:
        """Mark rows as visited on every layer, and discard their distances from the top scan."""
        state = self.state
        top_layer = state.layer

        def hide_position(slot: Lanes) -> None:
            position = positions.load(slot).astype(I64)

            def hide_on_layer(layer: Lanes) -> None:
                offsets = self._graph.layer_offsets.load(layer, 2)

                def hide_vertex() -> None:
                    vertex = offsets[0] + position
                    state.visited_count = self._visit_vertex(vertex, state.visited_count)
                    infinity = make_constant(np.inf, F32)
                    emit_if(layer == top_layer, lambda: state.distances.store(position, infinity))

                emit_if((position >= 0) & (position < offsets[1] - offsets[0]), hide_vertex)

            emit_for(0, top_layer + 1, 1, [], hide_on_layer)

        emit_for(0, count, 1, [], hide_position)

    def _get_upper_width(self) -> Lanes:
        return where(self.state.is_ood != 0, OOD_ENTRY_COUNT, self.state.upper_beam_width)

    def scan_top_layer(self, hidden_positions: Pointer, hidden_count: Lanes) -> None:
        state = self.state
        state.layer = where(state.is_ood != 0, self._graph.ood_top_layer, self._graph.top_layer)
        offsets = self._graph.layer_offsets.load(state.layer, 2)
        count = offsets[1] - offsets[0]

        def get_vertex(index: Lanes) -> Lanes:
            return offsets[0] + index

        compute_distances(self._vectors, self._query, get_vertex, count, state.distances)

        def add_distances(start: Lanes, sums: Lanes) -> State:
            in_range = make_constant(range(GROUP_SIZE), I32) < (count - start).astype(I32)
            return [sums + where(in_range, state.distances.load(start, GROUP_SIZE), 0.0)]

        zeros = make_constant([0] * GROUP_SIZE, F32)
        (sums,) = emit_for(0, count, GROUP_SIZE, [zeros], add_distances)
        state.mean_distance = sum_lanes(sums) / count.astype(F32)
        self._hide_vertices(hidden_positions, hidden_count)
        width = self._get_upper_width()
        sorted_list.insert_nearest(self._results, width, state.distances, count, get_vertex)

    def descend_layer(self) -> None:
        """Replace each result by the same row's unexpanded vertex on the layer below."""
        state = self.state
        layer = state.layer - 1
        offsets = self._graph.layer_offsets.load(layer, 2)

        def convert_entry(rank: Lanes, visited_count: Lanes) -> State:
            entry = self._results.load(rank)
            vertex = get_index(entry) - offsets[1] + offsets[0]
            self._results.store(rank, pack_entry(get_distance(entry), vertex))
            return rank + 1, self._visit_vertex(vertex, visited_count)

        _, state.visited_count = emit_while(
            [make_constant(0, I64), state.visited_count],
            lambda rank, _: is_occupied(self._results.load(rank)),
            convert_entry,
        )
        state.layer_beam_width = where(layer > 0, self._get_upper_width(), state.beam_width)
        state.layer = layer

    def enter_base_layer(self, vertex: Lanes) -> None:
        state = self.state
        compute_distances(
            self._vectors, self._query, lambda _: vertex, make_constant(1, I64), state.distances
        )
        self._results.store(0, pack_entry(state.distances.load(), vertex))
        state.visited_count = self._visit_vertex(vertex, state.visited_count)
        state.layer_beam_width = state.beam_width

    def _compute_inverse_score(self) -> Lanes:
        state = self.state
        neighbor_distance = self._get_distance_at(MIN_STOP_COUNT - 1)
        edge_ratio = state.edge_length_sum / (state.width.astype(F32) * neighbor_distance)
        return edge_ratio * state.mean_distance

    def _must_retry(self, inverse_score: Lanes) -> Lanes:
        state = self.state
        is_extreme = inverse_score * state.ood_threshold < 1.0
        return is_extreme & (state.is_ood == 0) & (state.is_adaptive != 0)

    def _update_limits(self) -> None:
        state = self.state
        beam_distance = self._get_distance_at(state.layer_beam_width - 1)

        def apply_stopping_rule() -> State:
            inverse_score = self._compute_inverse_score()
            ramp = 1 - state.ood_reference * maximum(inverse_score, 1 / state.ood_threshold)
            ratio = state.stop_ratios.load(state.is_ood)
            decay = 1 + state.ood_decay * state.width.astype(F32)
            ratio += state.ood_gain * maximum(ramp, 0.0) / decay
            kth_distance = self._get_distance_at(state.stop_rank)
            margin = state.stop_rounding_margin * estimate_rounding_error(state, kth_distance)
            margin = maximum(margin, 0.0)  # 0 times infinity is NaN
            # A distant query's neighbors differ so little that a ratio below 1 would exclude all.
            min_distance = self._get_distance_at((state.stop_rank * 5) >> 3)  # 5/8 of k
            stop_distance = maximum(kth_distance * ratio + margin, min_distance)
            stop_distance = minimum(stop_distance, beam_distance)
            filter_distance = maximum(kth_distance * (1 + state.metric_margin), stop_distance)
            # A search that will be repeated goes only far enough to confirm its score.
            local_distance = self._get_distance_at(MIN_STOP_COUNT - 1)
            stop_distance = where(self._must_retry(inverse_score), local_distance, stop_distance)
            rerank_limit = compute_rerank_limit(state)
            stop_distance = where(has_overflowed(state, rerank_limit), 0.0, stop_distance)
            return stop_distance, filter_distance, maximum(rerank_limit, filter_distance)

        state.stop_distance, state.filter_distance, state.cutoff = emit_if(
            (state.layer == 0) & (state.k > 0), apply_stopping_rule, lambda: [beam_distance] * 3
        )

    def _select_vertices(self, max_count: Lanes | int) -> Lanes:
        """Flag the nearest unexpanded results within the stop distance, and return their count."""
        state = self.state
        self._update_limits()
        selected = state.selected
        beam_width = state.layer_beam_width
        stop_distance = state.stop_distance
        max_count = minimum(state.max_step_count - state.step_count, max_count)

        def find_next(count: Lanes, start: Lanes, mask: Lanes) -> State:
            start, mask = sorted_list.find_unflagged(self._results, beam_width, start, mask)
            return count, start, mask, start + count_trailing_zeros(mask | 1 << 32)

        def is_selected(count: Lanes, _start: Lanes, _mask: Lanes, rank: Lanes) -> Lanes:
            is_near = (rank < beam_width) & (self._get_distance_at(rank) <= stop_distance)
            return is_near & (count < max_count)

        def select_vertex(count: Lanes, start: Lanes, mask: Lanes, rank: Lanes) -> State:
            entry = self._results.load(rank)
            self._results.view(I64).store(rank, entry.view(I64) | 1)
            selected.store(count, entry)
            self._prefetch_edges(get_index(entry))
            return find_next(count + 1, start, clear_lowest_bit(mask))

        zero = make_constant(0, I64)
        return emit_while(find_next(zero, zero - 32, zero), is_selected, select_vertex)[0]

    def _prefetch_edges(self, vertex: Lanes) -> None:
        if self._queue is not None:
            block_bytes = self._edge_stride - CODE_OFFSET - self._dimension
            self._queue.push_bytes(self._get_edges(vertex), make_constant(TERMS_OFFSET, I64))
            self._queue.push_bytes(self._get_block(vertex), block_bytes)
        else:
            self._get_edges(vertex).prefetch_bytes(self._edge_stride + 32)
            self._get_edge_length(vertex).prefetch()

    def _prefetch_vectors(self, vertices: Pointer, count: Lanes) -> None:
        queue = self._queue
        if queue is None:
            prefetch_vectors(self._vectors, vertices, count)
            return

        def push_vector(slot: Lanes) -> None:
            terms = self._vectors.get_terms(vertices.load(slot).astype(I64))
            queue.push_bytes(terms, self._dimension + (CODE_OFFSET - TERMS_OFFSET))

        queue.begin_push()
        emit_for(0, count, 1, [], push_vector)
        queue.end_push()

    def _set_final_status(self) -> None:
        state = self.state
        inverse_score = self._compute_inverse_score()
        state.ood_score = 1 / inverse_score
        is_truncated = state.step_count >= state.max_step_count
        must_retry = self._must_retry(inverse_score)
        gives_up = is_truncated | (must_retry & (state.stop_ratios.load(1) == 0.0))
        status = where(must_retry, make_constant(OUT_OF_DISTRIBUTION, I64), CONVERGED)
        state.status = where(gives_up, GAVE_UP, status)

    def start_round(self, max_count: Lanes | int) -> Lanes:
        """Select the next vertices on this or a lower layer, and return whether there are any."""
        state = self.state

        def select_on_lower_layer(_: Lanes) -> State:
            self.descend_layer()
            return [self._select_vertices(1)]

        if self._queue is not None:
            self._queue.begin_push()
        (count,) = emit_while(
            [self._select_vertices(max_count)],
            lambda count: (count == 0) & (state.layer > 0),
            select_on_lower_layer,
        )
        if self._queue is not None:
            self._queue.end_push()
        state.selected_count = count
        state.step_count += count
        state.measured_count = state.visited_count
        emit_if((count == 0) & (state.is_adaptive != 0), self._set_final_status)
        return count > 0

    def _visit_filtered_neighbors(self) -> Lanes:
        state = self.state
        scanner = BlockScanner(state.tables)
        compress_table = state.compress_table
        neighbors = Pointer.allocate_on_stack(I32, (MAX_ROUND_SIZE + 1) * BLOCK_SIZE)
        filter_distance = state.filter_distance
        filter_margin = state.filter_margin

        def filter_neighbors(slot: Lanes, count: Lanes) -> State:
            entry = state.selected.load(slot)
            vertex = get_index(entry)
            distance = get_distance(entry)
            match_origin(state.tables, self._query, self._vectors, vertex, SIGNS_PER_NIBBLE)
            margin = filter_margin * sqrt(distance + TABLE_ERROR * self._query.squared_norm)
            estimates = scanner.estimate_distances(
                self._get_block(vertex), distance, margin, queue=self._queue
            )
            edges = self._get_edges(vertex)
            for start in range(0, BLOCK_SIZE, _COMPRESS_LANE_COUNT):
                is_near = estimates[start : start + _COMPRESS_LANE_COUNT] < filter_distance
                mask = is_near.to_bitmask()
                order = compress_table.load(mask * _COMPRESS_LANE_COUNT, _COMPRESS_LANE_COUNT)
                vertices = edges.load(start, _COMPRESS_LANE_COUNT)
                neighbors.store(count, shuffle_lanes(vertices, order.astype(I32)))
                count += count_bits(mask)
            return [count]

        (count,) = emit_for(0, state.selected_count, 1, [make_constant(0, I64)], filter_neighbors)
        return self._visit_vertices(neighbors, count, state.visited_count)

    def _visit_all_neighbors(self) -> Lanes:
        state = self.state

        def visit_neighbors(slot: Lanes, visited_count: Lanes) -> State:
            edges = self._get_edges(get_index(state.selected.load(slot)))
            return [self._visit_vertices(edges + 1, edges.load().astype(I64), visited_count)]

        origin_index = self._vectors.get_origin_index(get_index(state.selected.load()))
        emit_if(
            origin_index != self._query.origin_index,
            lambda: move_to_origin(self._query, self._vectors, origin_index),
        )
        return emit_for(0, state.selected_count, 1, [state.visited_count], visit_neighbors)[0]

    def _visit_vertices(self, vertices: Pointer, count: Lanes, visited_count: Lanes) -> Lanes:
        def visit_vertex(slot: Lanes, visited_count: Lanes) -> State:
            return [self._visit_vertex(vertices.load(slot), visited_count)]

        return emit_for(0, count, 1, [visited_count], visit_vertex)[0]

    def expand_vertices(self) -> None:
        """Run the first step of a round."""
        state = self.state
        if self._has_neighbor_codes:
            state.visited_count = self._visit_filtered_neighbors()
        else:
            state.visited_count = self._visit_all_neighbors()
        start = state.measured_count
        self._prefetch_vectors(self._visited + start, state.visited_count - start)

        def add_edge_length(slot: Lanes, length_sum: Lanes) -> State:
            vertex = get_index(state.selected.load(slot))
            return [length_sum + self._get_edge_length(vertex).load()]

        base_count = where(state.layer == 0, state.selected_count, 0)
        (state.edge_length_sum,) = emit_for(
            0, base_count, 1, [state.edge_length_sum], add_edge_length
        )
        state.width += base_count
        state.selected_count = make_constant(0, I64)

    def measure_neighbors(self) -> Lanes:
        """Run the second step of a round, and return the size of the next round."""
        state = self.state
        neighbors = self._visited + state.measured_count
        count = state.visited_count - state.measured_count
        nearest_distance = self._get_distance_at(0)

        def load_neighbor(slot: Lanes) -> Lanes:
            return neighbors.load(slot).astype(I64)

        compute_distances(
            self._vectors, self._query, load_neighbor, count, state.distances, queue=self._queue
        )

        def load_inserted(slot: Lanes) -> Lanes:
            if self._queue is not None:
                self._queue.prefetch_lines(_PREFETCHES_PER_INSERTION)
            return load_neighbor(slot)

        sorted_list.insert_nearest(
            self._results, self._capacity, state.distances, count, load_inserted, state.cutoff
        )
        # While the search still approaches the query, only the nearest vertex is worth expanding.
        return where(
            self._get_distance_at(0) < nearest_distance, make_constant(1, I64), MAX_ROUND_SIZE
        )


def compile_begin(has_neighbor_codes: bool) -> int:
    """Compile `SearchKernels.begin`."""

    def begin_beam_search(
        address: Lanes, hidden: Lanes, hidden_count: Lanes, is_ood: Lanes
    ) -> None:
        emitter = _BeamEmitter(address, has_neighbor_codes)
        state = emitter.state
        state.is_ood = is_ood
        emitter.reset_state()
        emitter.scan_top_layer(Pointer(hidden, I32), hidden_count)
        emitter.descend_layer()
        emitter.start_round(1)
        if has_neighbor_codes:
            values = state.query.values
            emit_if(is_ood == 0, lambda: fill_lookup_tables(state.tables, values, SIGNS_PER_NIBBLE))

    return compile_microkernel(("begin beam search", has_neighbor_codes), begin_beam_search)


def compile_begin_at_vertex() -> int:
    """Compile `begin(state, vertex)`, which starts on the base layer of a lean graph."""

    def begin_at_vertex(address: Lanes, vertex: Lanes) -> None:
        emitter = _BeamEmitter(address, has_neighbor_codes=False)
        emitter.reset_state()
        emitter.enter_base_layer(vertex)
        emitter.start_round(1)

    return compile_microkernel("begin beam search at vertex", begin_at_vertex)


def compile_advance(has_neighbor_codes: bool) -> int:
    """Compile `SearchKernels.advance`."""

    def advance_beam_search(address: Lanes) -> Lanes:
        emitter = _BeamEmitter(address, has_neighbor_codes)

        def expand_vertices() -> State:
            emitter.expand_vertices()
            return [make_constant(True, BOOL)]

        def measure_neighbors() -> State:
            return [emitter.start_round(emitter.measure_neighbors())]

        return emit_if(emitter.state.selected_count > 0, expand_vertices, measure_neighbors)[0]

    return compile_microkernel(("advance beam search", has_neighbor_codes), advance_beam_search)
