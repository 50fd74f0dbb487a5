"""Removes rows from the saved state of a graph, in a fraction of the time of a new build."""

import numpy as np
from scipy import sparse

from nearkin.indexes.ann.graph import Graph, link_duplicates
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.ann.graph_repair import bypass_removed_vertices
from nearkin.utils.arrays import Array, Bools, Ints, compute_offsets
from nearkin.utils.parallel import run_tasks, split_range
from nearkin.utils.state import StateDict

_MIN_LIVE_FRACTION = 0.6  # below it, too few short paths remain
_MAX_CONNECTION_ROUNDS = 8
_MAX_SCANS_PER_ROUND = 64
_TASK_VALUES = 2**17


def _get_edge_mask(edges: Array) -> Bools:
    is_edge: Bools = np.arange(edges.shape[1] - 1) < edges[:, :1]
    return is_edge


def _label_components(targets: Array, degrees: Array, connection: str) -> Array:
    """Return each vertex's component, given the concatenated lists of its neighbors."""
    from scipy.sparse.csgraph import connected_components  # slow to import, and seldom needed

    shape = len(degrees), len(degrees)
    matrix = sparse.csr_array((np.ones(len(targets)), targets, compute_offsets(degrees)), shape)
    labels: Array = connected_components(matrix, connection=connection)[1]
    return labels


def _remove_vertices(
    edges: Array, is_live: Bools, vectors: VectorStore, thread_count: int
) -> Array:
    """Return the edges of the live vertices, which are numbered consecutively."""
    has_removed_neighbor = (~is_live[edges[:, 1:]] & _get_edge_mask(edges)).any(axis=1)
    vertices = np.flatnonzero(has_removed_neighbor & is_live)
    repaired = edges.copy()
    computer = vectors.distance_computer
    microkernel = computer.compile_distance_microkernel(gather=True)

    def repair_vertices(task: slice) -> None:
        points = vectors.get_points(vertices[task])
        bypass_removed_vertices(
            microkernel, computer.layout, edges, is_live, vertices[task], points, repaired
        )

    tasks = split_range(len(vertices), 1 + _TASK_VALUES // vectors.feature_count)
    run_tasks(repair_vertices, tasks, thread_count)
    repaired = repaired[is_live]
    new_vertices = np.cumsum(is_live, dtype=np.int32) - 1
    repaired[:, 1:] = new_vertices[repaired[:, 1:]] * _get_edge_mask(repaired)
    return repaired


def _add_edge(edges: Array, in_degrees: Ints, source: int, target: int) -> None:
    """A full row gives up the neighbor that has the most other incoming edges."""
    edge_row = edges[source]
    neighbors = edge_row[1 : 1 + edge_row[0]]
    if target in neighbors:
        return
    if len(neighbors) + 1 < len(edge_row):
        edge_row[0] += 1
        edge_row[edge_row[0]] = target
    else:
        slot = in_degrees[neighbors].argmax()
        in_degrees[neighbors[slot]] -= 1
        neighbors[slot] = target
    in_degrees[target] += 1


def _connect_components(edges: Array, vectors: VectorStore) -> bool:
    """Link every component to the largest, and return whether the graph is strongly connected."""
    for _ in range(_MAX_CONNECTION_ROUNDS):
        targets = edges[:, 1:][_get_edge_mask(edges)]
        labels = _label_components(targets, edges[:, 0], "strong")
        if not labels.any():
            return True
        is_connected = labels == np.bincount(labels).argmax()
        in_degrees = np.bincount(targets, minlength=len(edges))
        scan_count = 0
        for vertex in np.unique(labels, return_index=True)[1].tolist():
            if is_connected[vertex]:
                continue
            neighbors = edges[vertex, 1 : 1 + edges[vertex, 0]]
            if is_connected[neighbors].any():
                nearest = int(neighbors[is_connected[neighbors].argmax()])
            elif scan_count < _MAX_SCANS_PER_ROUND:
                scan_count += 1
                point = vectors.get_points(slice(vertex, vertex + 1))[0]
                distances = vectors.distance_computer.compute_distances(point)[: len(edges)]
                nearest = int(np.flatnonzero(is_connected)[distances[is_connected].argmin()])
            else:
                continue
            _add_edge(edges, in_degrees, vertex, nearest)
            _add_edge(edges, in_degrees, nearest, vertex)
    return False


def _find_row_vertices(graph: Graph, vertex_count: int) -> Ints:
    """Return the vertex of each row. Rows with equal quantized vectors share one."""
    if not len(graph.next_duplicate):
        return np.arange(vertex_count)
    has_next = graph.next_duplicate >= 0
    labels = _label_components(graph.next_duplicate[has_next], has_next, "weak")
    return np.argsort(labels[:vertex_count])[labels]


def _take_live_rows(vectors: VectorStore, positions: Ints, live_mask: Bools) -> VectorStore:
    taken = vectors.take(positions)
    if not len(taken.duplicate_offsets):
        return taken
    is_live = live_mask[taken.ids]
    offsets = compute_offsets(is_live)[taken.duplicate_offsets]
    return VectorStore(taken.metric, taken.rows, taken.ids[is_live], taken.row_scales, offsets)


def repair_graph(
    graph: Graph, live_mask: Bools, thread_count: int
) -> tuple[VectorStore, StateDict] | None:
    """Return the live rows of `graph` and the state of their graph, or None if it needs a build."""
    vectors = graph.vectors
    state = graph.get_state()
    layers = [layer["links"] for layer in state["layers"]]
    row_vertices = _find_row_vertices(graph, len(layers[0]))
    is_live_row = np.zeros(vectors.row_count, np.bool_)
    is_live_row[vectors.get_id_positions()[live_mask[vectors.ids]]] = True
    live_positions = np.flatnonzero(is_live_row)
    # A vertex remains as long as one of its rows does.
    live_vertices, first_rows = np.unique(row_vertices[live_positions], return_index=True)
    is_live = np.zeros(len(layers[0]), np.bool_)
    is_live[live_vertices] = True
    if is_live.mean() < _MIN_LIVE_FRACTION or not is_live[: len(layers[-1])].any():
        return None
    positions = np.concatenate([live_positions[first_rows], np.delete(live_positions, first_rows)])
    live_vectors = _take_live_rows(vectors, positions, live_mask)
    layers = [
        _remove_vertices(edges, is_live[: len(edges)], vectors, thread_count) for edges in layers
    ]
    if not all(_connect_components(edges, live_vectors) for edges in layers[:-1]):
        return None  # the top layer has no edges
    next_duplicate = graph.next_duplicate[:0]
    if len(positions) > len(live_vertices):
        next_duplicate = link_duplicates(live_vertices.searchsorted(row_vertices[positions]))
    return live_vectors, state | {
        "layers": [{"links": edges} for edges in layers],
        "twins": next_duplicate,
    }
