"""Replace the edges that lead to removed vertices.

A row of `edges` is a degree followed by that many vertices.
"""

import numpy as np

from nearkin.jit.compiler import allocate_stack_array, call_microkernel, get_address, kernel
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.utils.arrays import Array, Bools, Floats, Ints


@kernel
def bypass_removed_vertices(
    gather_microkernel: int,
    layout: Ints,
    edges: Array,
    is_live: Bools,
    vertices: Ints,
    points: Floats,
    output: Array,
) -> None:
    """Redirect each edge to a removed vertex to the nearest of that vertex's live neighbors.

    The new edge has about the direction of the old one, so the edges stay diverse without pruning
    (compare Xu et al., "In-Place Updates of a Graph Index for Streaming Approximate Nearest
    Neighbor Search", 2025).

    Parameters
    ----------
    vertices : int64 array of shape (vertex_count,)
    points : float64 array of shape (vertex_count, feature_count)
        Their rows, as queries.
    output : int32 array of the shape of `edges`
        Receives the rows of `vertices`.
    """
    candidates = allocate_stack_array(BLOCK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    for index in range(len(vertices)):
        vertex = vertices[index]
        neighbors = edges[vertex, 1 : 1 + edges[vertex, 0]]
        new_neighbors = output[vertex, 1:]
        degree = 0
        for neighbor in neighbors:
            if is_live[neighbor]:
                new_neighbors[degree] = neighbor
                degree += 1
        for neighbor in neighbors:
            if is_live[neighbor]:
                continue
            count = 0
            for candidate in edges[neighbor, 1 : 1 + min(edges[neighbor, 0], BLOCK_ROWS)]:
                is_excluded = candidate == vertex or not is_live[candidate]
                for slot in range(degree):
                    is_excluded |= new_neighbors[slot] == candidate
                candidates[count] = candidate
                count += not is_excluded
            if not count:
                continue
            point = get_address(points, index)
            call_microkernel(
                gather_microkernel, layout, point, candidates, count, np.inf, distances
            )
            nearest = 0
            for slot in range(1, count):
                if distances[slot] < distances[nearest]:
                    nearest = slot
            new_neighbors[degree] = candidates[nearest]
            degree += 1
        output[vertex, 0] = degree
