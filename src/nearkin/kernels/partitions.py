"""A quantized scan that skips partitions of the rows, and encodes each relative to its centroid.

The *score* of a point x for a centroid c is s_c(x) = |c|^2 / 2 - x.c, and the point's *label* names
the centroid with the least score. For a query q with the label h, and a row x of the partition p,

    |q - x| |p - h| >= (x - q).(p - h) = (s_h(x) - s_p(x)) + (s_p(q) - s_h(q)).

The *margin* of p from h is the least s_h(x) - s_p(x) of its rows, so the right side bounds the
distance to all of them. That holds however rows were assigned. See Ramaswamy and Rose, "Adaptive
Cluster Distance Bounding for High-Dimensional Indexing" (2011).

Scores are float32. One is within `score_error` (|x|^2 + |c|^2) of its true value.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F32,
    I32,
    Lanes,
    Pointer,
    State,
    emit_for,
    make_constant,
    minimum,
    reduce_lanes,
    where,
)
from nearkin.kernels.int8_codes import Int8Encoder, encode_query
from nearkin.kernels.linear_algebra import MatrixView, add_matrix_product
from nearkin.kernels.points import MAX_ROW_NORM, PointSource, load_rounded_point
from nearkin.kernels.quantized_scan import CandidateBuffer, ScanParams, scan_block_range
from nearkin.kernels.result_handler import (
    STAT_DISTANCES,
    STAT_NODES,
    ResultHandler,
    VectorView,
    compute_pruning_radius,
)
from nearkin.kernels.scalar_quantizer import (
    QueryEncoder,
    compute_projected_radius,
    encode_dot_query,
)
from nearkin.utils.arrays import Array, Floats, Ints

_LANE_COUNT = 16  # a `MatrixView` of float32 is padded to a multiple of this many columns
_UNDERFLOW_ERROR = 1e-30
_MAX_UNGROUPED_QUERIES = 2


class CentroidView(NamedTuple):
    negated_centroids: MatrixView
    """float32, with one column for each centroid."""
    half_squared_norms: Array
    """float32, and infinite for padding columns."""
    score_error: float
    argmin_microkernel: int


class ScoreBuffer(NamedTuple):
    """Scratch space for a chunk of points."""

    points: Floats
    """Padded with zeros."""
    squared_norms: Floats
    rounded_points: Array
    scores: Array
    errors: Floats
    """The part of the error in a difference of two scores that is due to the point."""
    labels: Ints

    @classmethod
    def allocate(
        cls, point_count: int, padded_feature_count: int, centroids: CentroidView
    ) -> ScoreBuffer:
        return cls(
            np.zeros((point_count, padded_feature_count)),
            np.empty(point_count),
            np.empty((point_count, centroids.negated_centroids.shape[0]), np.float32),
            np.empty((point_count, len(centroids.half_squared_norms)), np.float32),
            np.empty(point_count),
            np.empty(point_count, np.int64),
        )


class PartitionView(NamedTuple):
    """The matrices are indexed by a query's label, then by a partition."""

    centroids: Floats
    """Padded with zeros."""
    block_offsets: Ints
    """Partition p has the code blocks `block_offsets[p]:block_offsets[p + 1]`."""
    margins: Floats
    """Lowered by the errors that are due to the two centroids."""
    separations: Floats
    """Upper bounds on the distances between centroids."""
    visit_order: Array
    """The partitions, by ascending separation."""


def _find_first_minimum(address: Lanes, count: Lanes) -> Lanes:
    def compare_values(start: Lanes, minima: Lanes, starts: Lanes) -> State:
        values = Pointer(address, F32).load(start, _LANE_COUNT)
        return minimum(values, minima), where(values < minima, start.astype(I32), starts)

    initial = [make_constant([np.inf] * _LANE_COUNT, F32), make_constant([0] * _LANE_COUNT, I32)]
    minima, starts = emit_for(0, count, _LANE_COUNT, initial, compare_values)
    indices = starts + make_constant(range(_LANE_COUNT), I32)
    return reduce_lanes(minimum, where(minima == reduce_lanes(minimum, minima), indices, 2**30))


def compile_argmin() -> int:
    """Compile `argmin(values, count)`, for float32 values without NaN."""
    return compile_microkernel("find_first_minimum", _find_first_minimum)


@inline_function
def _score_points(
    source: PointSource, start: int, count: int, centroids: CentroidView, buffer: ScoreBuffer
) -> None:
    """Fill `buffer` for the points `start:start + count`."""
    for row in range(count):
        rounded = buffer.rounded_points[row]
        squared_norm = load_rounded_point(source, start + row, buffer.points[row], rounded)
        buffer.squared_norms[row] = squared_norm
        error = 2 * centroids.score_error * squared_norm + _UNDERFLOW_ERROR
        buffer.errors[row] = error if squared_norm <= MAX_ROW_NORM**2 else np.inf
        scores = buffer.scores[row]
        for column in range(len(scores)):
            scores[column] = centroids.half_squared_norms[column]
    add_matrix_product(centroids.negated_centroids, buffer.rounded_points[:count], buffer.scores)
    for row in range(count):
        scores = buffer.scores[row]
        buffer.labels[row] = call_microkernel(centroids.argmin_microkernel, scores, len(scores))


@monomorphic_kernel
def assign_labels(
    source: PointSource, centroids: CentroidView, buffer: ScoreBuffer, labels: Array, margins: Array
) -> None:
    """Find each point's label.

    Parameters
    ----------
    labels : uint16 array of shape (point_count,)
        Output.
    margins : float32 array of shape (centroid_count, padded_centroid_count), or empty
        Row p is lowered to the margins of the points whose label is p, less their errors.
    """
    for start in range(0, len(labels), len(buffer.labels)):
        count = min(len(buffer.labels), len(labels) - start)
        _score_points(source, start, count, centroids, buffer)
        for row in range(count):
            label = buffer.labels[row]
            labels[start + row] = label
            if len(margins):
                scores = buffer.scores[row]
                offset = np.float32(scores[label] + buffer.errors[row])
                partition_margins = margins[label]
                for column in range(len(scores)):
                    margin = scores[column] - offset
                    current = partition_margins[column]
                    partition_margins[column] = margin if margin < current else current


def _scan_partitions(
    encoder: QueryEncoder,
    int8_encoder: Int8Encoder | None,
    group_params: ScanParams,
    single_params: ScanParams,
    vectors: VectorView,
    centroids: CentroidView,
    partitions: PartitionView,
    queries: Floats,
    source: PointSource,
    buffer: ScoreBuffer,
    radii: Floats,
    query_codes: Array,
    coefficients: Floats,
    candidates: CandidateBuffer,
    handler: ResultHandler,
) -> None:
    """Search every partition that may have a neighbor, nearest first.

    Consecutive queries with the same label form a run, which shares each pass over a partition.

    Parameters
    ----------
    int8_encoder : Int8Encoder or None
        Encodes the queries for rows that are read in place. `encoder` then only scales radii.
    group_params, single_params : ScanParams
        For a group of queries, and for one query.
    source : PointSource
        The points of `queries`.
    buffer, radii, query_codes, coefficients, candidates
        Scratch space for the longest run.
    """
    for chunk_start in range(0, len(queries), len(radii)):
        chunk_size = min(len(radii), len(queries) - chunk_start)
        _score_points(source, chunk_start, chunk_size, centroids, buffer)
        for row in range(chunk_size):
            radii[row] = np.inf
        run_stop = 0
        while run_stop < chunk_size:
            run_start = run_stop
            label = buffer.labels[run_start]
            while run_stop < chunk_size and buffer.labels[run_stop] == label:
                run_stop += 1
            for partition in partitions.visit_order[label]:
                start = partitions.block_offsets[partition]
                stop = partitions.block_offsets[partition + 1]
                if start == stop:
                    continue
                margin = partitions.margins[label, partition]
                separation = partitions.separations[label, partition]
                count = 0
                for row in range(np.uint64(run_start), np.uint64(run_stop)):
                    gap = np.float64(buffer.scores[row, partition]) - buffer.scores[row, label]
                    if margin + gap - buffer.errors[row] > separation * radii[row]:
                        continue
                    candidates.query_indices[count] = chunk_start + np.int64(row)
                    if int8_encoder is None:
                        encode_dot_query(
                            encoder,
                            buffer.points[row],
                            buffer.squared_norms[row],
                            partitions.centroids[partition],
                            get_address(query_codes, count),
                            coefficients[count],
                        )
                    else:
                        encode_query(
                            int8_encoder,
                            queries[candidates.query_indices[count]],
                            int(partition),
                            query_codes[count],
                            coefficients[count],
                        )
                    count += 1
                if count == 0:
                    continue
                is_grouped = count > _MAX_UNGROUPED_QUERIES
                params = group_params if is_grouped else single_params
                scan_block_range(
                    params,
                    vectors,
                    queries,
                    count,
                    query_codes,
                    coefficients,
                    start,
                    stop,
                    candidates,
                    handler,
                )
                # A query that shares no loads of codes takes about twice as long.
                pass_count = count if is_grouped else 2 * count
                handler.search_stats[STAT_DISTANCES] += pass_count * (stop - start)
                handler.search_stats[STAT_NODES] += count
                for query_index in candidates.query_indices[:count]:
                    row = query_index - chunk_start
                    radius = compute_pruning_radius(vectors, handler.thresholds[query_index])
                    radii[row] = compute_projected_radius(
                        encoder, radius * params.distance_scale, buffer.squared_norms[row]
                    )


# One kernel for each type of `int8_encoder`.
scan_partitions = monomorphic_kernel(_scan_partitions)
scan_int8_partitions = monomorphic_kernel(_scan_partitions)
