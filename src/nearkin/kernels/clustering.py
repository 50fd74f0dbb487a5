"""The steps of k-means (Lloyd, "Least Squares Quantization in PCM", 1982), on local 8-bit codes.

Cluster c has the rows `positions[offsets[c]:offsets[c + 1]]`. Centers and centroids are float64
arrays in the space of `local_codes`.
"""

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    fastmath_inline_function,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.kernels.local_codes import (
    BLOCK_SIZE,
    GROUP_SIZE,
    Codec,
    LocalScan,
)
from nearkin.utils.arrays import Array, Floats, Ints

CHUNK_ROWS = 1024
"""The number of rows that these kernels load at once. A `LocalScan` must have that capacity."""
_TRAINING_ROWS_PER_CENTROID = 32
_TRAINING_ITERATIONS = 4


@inline_function
def load_points(scan: LocalScan, positions: Array, start: int, count: int, center: Floats) -> None:
    """Fill `scan.points` from the rows `positions[start:start + count]`."""
    address = get_address(positions, start)
    call_microkernel(scan.center_rows, scan.params, address, count, center, scan.points)


@inline_function
def subtract_center(centroid: Floats, center: Floats, point: Array) -> None:
    for feature in range(len(center)):
        point[feature] = centroid[feature] - center[feature]


@inline_function
def encode_points(scan: LocalScan, codec: Codec, count: int, blocks: Array, margin: float) -> None:
    call_microkernel(codec.encode_blocks, scan.params, scan.points, count, blocks, margin)


@inline_function
def encode_queries(scan: LocalScan, codec: Codec, points: Array, blocks: Array) -> None:
    """Fill `scan.queries` from at most `GROUP_SIZE` points."""
    for index in range(len(points)):
        record = get_address(scan.queries, index)
        call_microkernel(
            codec.encode_query, scan.params, get_address(points, index), record, blocks
        )


@inline_function
def count_blocks(row_count: int) -> int:
    return (row_count + BLOCK_SIZE - 1) // BLOCK_SIZE


@inline_function
def scan_points(
    scan: LocalScan, codec: Codec, points: Array, blocks: Array, row_count: int
) -> None:
    """Fill `scan.distances` for at most `GROUP_SIZE` points. `codec` must have no events."""
    encode_queries(scan, codec, points, blocks)
    call_microkernel(codec.scan_blocks, scan.params, blocks, count_blocks(row_count), len(points))


@inline_function
def _find_nearest(scan: LocalScan, row_count: int, centroids: Array, labels: Array) -> None:
    """Label each row of `scan.blocks` with the index of the first nearest of the points."""
    minima = allocate_stack_array(CHUNK_ROWS, np.float32)
    for row in range(row_count):
        minima[row] = np.inf
        labels[row] = 0
    for start in range(0, len(centroids), GROUP_SIZE):
        group = centroids[start : start + GROUP_SIZE]
        scan_points(scan, scan.codec, group, scan.blocks, row_count)
        for index in range(len(group)):
            distances = scan.distances[index]
            label = np.int32(start + index)
            for row in range(row_count):
                distance = distances[row]
                minimum = minima[row]
                is_nearer = np.int32(distance < minimum)
                labels[row] = max(labels[row], label * is_nearer)
                minima[row] = min(minimum, distance)


@inline_function
def _move_to_means(points: Array, labels: Array, count: int, centroids: Array) -> None:
    """Move each centroid that has points to their mean."""
    sizes = allocate_stack_array(CHUNK_ROWS, np.int32)
    for label in range(len(centroids)):
        sizes[label] = 0
    for row in range(count):
        sizes[labels[row]] += 1
        weight = np.float32(1 / sizes[labels[row]])
        centroid = centroids[labels[row]]
        point = points[row]
        for feature in range(len(point)):
            centroid[feature] += weight * (point[feature] - centroid[feature])


@monomorphic_kernel
def train_children(
    scan: LocalScan,
    positions: Array,
    offsets: Ints,
    parents: Ints,
    child_offsets: Ints,
    jitter: Floats,
    centers: Floats,
    child_centroids: Floats,
    local_centroids: Array,
) -> None:
    """Run k-means on a stratified sample of each cluster in `parents`.

    `jitter` has `CHUNK_ROWS` random numbers in [0, 1). Each parent's center becomes one of its
    rows, since an outlier could drag a mean too far for the codes to resolve the other rows.
    """
    sample = allocate_stack_array(CHUNK_ROWS, np.int32)
    labels = allocate_stack_array(CHUNK_ROWS, np.int32)
    for parent in parents:
        size = offsets[parent + 1] - offsets[parent]
        children = child_centroids[child_offsets[parent] : child_offsets[parent + 1]]
        centroids = local_centroids[: len(children)]
        count = min(size, _TRAINING_ROWS_PER_CENTROID * len(children), CHUNK_ROWS)
        for index in range(count):
            stratum = index * size // count
            stratum_size = (index + 1) * size // count - stratum
            sample[index] = positions[offsets[parent] + stratum + int(jitter[index] * stratum_size)]
        center = centers[parent]
        load_points(scan, sample, count // 2, 1, center)
        for feature in range(len(center)):
            center[feature] += scan.points[0, feature]
        load_points(scan, sample, 0, count, center)
        encode_points(scan, scan.codec, count, scan.blocks, 0.0)
        for child in range(len(children)):
            seed_point = scan.points[child * count // len(children)]
            for feature in range(len(center)):
                centroids[child, feature] = seed_point[feature]
        for _ in range(_TRAINING_ITERATIONS):
            _find_nearest(scan, count, centroids, labels)
            _move_to_means(scan.points, labels, count, centroids)
        for child in range(len(children)):
            for feature in range(len(center)):
                children[child, feature] = center[feature] + centroids[child, feature]


@monomorphic_kernel
def assign_rows(
    scan: LocalScan,
    positions: Array,
    chunks: Ints,
    centers: Floats,
    candidates: Ints,
    centroids: Floats,
    local_centroids: Array,
    labels: Array,
) -> None:
    """Set `labels[i]` to the nearest of the centroids `candidates[c]` to the row `positions[i]`.

    Each row of `chunks` is a cluster c, a start and a stop of i. Candidates are padded with -1.
    """
    for chunk in range(len(chunks)):
        cluster = chunks[chunk, 0]
        start = chunks[chunk, 1]
        count = chunks[chunk, 2] - start
        center = centers[cluster]
        candidate_count = 0
        for candidate in candidates[cluster]:
            if candidate >= 0:
                subtract_center(centroids[candidate], center, local_centroids[candidate_count])
                candidate_count += 1
        load_points(scan, positions, start, count, center)
        encode_points(scan, scan.codec, count, scan.blocks, 0.0)
        chunk_labels = labels[start : start + count]
        _find_nearest(scan, count, local_centroids[:candidate_count], chunk_labels)
        for row in range(count):
            chunk_labels[row] = candidates[cluster, chunk_labels[row]]


@monomorphic_kernel
def update_centroids(scan: LocalScan, positions: Array, offsets: Ints, centroids: Floats) -> None:
    """Move each centroid, which serves as the center of its rows, to their mean."""
    totals = scan.totals
    for cluster in range(len(centroids)):
        centroid = centroids[cluster]
        for feature in range(len(centroid)):
            totals[feature] = 0
        stop = offsets[cluster + 1]
        for start in range(offsets[cluster], stop, CHUNK_ROWS // 16):  # so that it stays in cache
            count = min(CHUNK_ROWS // 16, stop - start)
            load_points(scan, positions, start, count, centroid)
            for row in range(count):
                point = scan.points[row]
                for feature in range(len(centroid)):
                    totals[feature] += point[feature]
        for feature in range(len(centroid)):
            centroid[feature] += totals[feature] / (stop - offsets[cluster])


@monomorphic_kernel
def group_by_label(positions: Array, labels: Array, offsets: Ints, grouped: Array) -> None:
    """Do a stable counting sort. `offsets` must be zeros, two more than there are labels.

    On return, the rows with label c start at `offsets[c]`.
    """
    for label in labels:
        offsets[label + 2] += 1
    for label in range(2, len(offsets)):
        offsets[label] += offsets[label - 1]
    for index in range(len(labels)):
        cursor = labels[index] + 1
        grouped[offsets[cursor]] = positions[index]
        offsets[cursor] += 1


@fastmath_inline_function
def _compute_squared_distance(left: Floats, right: Floats) -> float:
    total = 0.0
    for feature in range(len(left)):
        total += (left[feature] - right[feature]) ** 2
    return total


@monomorphic_kernel
def compute_centroid_distances(centroids: Floats, indices: Ints, distances: Floats) -> None:
    """Fill row i of `distances` with the squared distances from centroid `indices[i]`."""
    for other in range(len(centroids)):
        for index in range(len(distances)):
            distance = _compute_squared_distance(centroids[indices[index]], centroids[other])
            distances[index, other] = distance
