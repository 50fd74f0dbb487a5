"""Whole k-NN graphs against PyNNDescent and pipnn, at the faster peer's recall."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

import nearkin
from benchmarks import data
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_call

TARGET_SPEEDUP = 3
SAMPLE_SIZE = 2000
MAX_RECALL = 0.999  # a sample of this size cannot tell higher recalls apart
PAUSE_SECONDS = 0.2  # lets the previous library's threads stop spinning


class Case(NamedTuple):
    data_name: str
    row_count: int
    k: int
    runs_pipnn: bool = False
    """pipnn is the slower peer, and would take minutes on the other cases."""


LOADERS = {
    "WordNet embeddings": lambda row_count: data.load_wordnet_embeddings()[:row_count],
    "Single-cell-like": data.generate_single_cell_like,
    "Uneven density": data.generate_uneven_density,
}
CASES = [
    Case("WordNet embeddings", 117_659, 15, runs_pipnn=True),
    Case("WordNet embeddings", 117_659, 50),
    Case("Single-cell-like", 100_000, 50, runs_pipnn=True),
    Case("Single-cell-like", 1_000_000, 15),
    Case("Uneven density", 100_000, 15, runs_pipnn=True),
    Case("Uneven density", 300_000, 50),
]


def build_with_nearkin(X, k, recall):
    graph = nearkin.KNeighborsTransformer(n_neighbors=k, recall=recall).fit_transform(X)
    return graph.indices.reshape(len(X), k + 1)


def build_with_pynndescent(X, k):
    from pynndescent import NNDescent

    return NNDescent(X, n_neighbors=k + 1, random_state=0, n_jobs=-1).neighbor_graph[0]


def build_with_pipnn(X, k):
    from pipnn import self_knn_graph

    return self_knn_graph(X, k)[0]


def create_recall_measure(X, k):
    """Return a function of a graph with k + 1 columns, one of which may be the row itself."""
    sample = np.random.default_rng(1).choice(len(X), SAMPLE_SIZE, replace=False)
    limits = nearkin.BruteForce(X).query(X[sample], k + 1)[0][:, -1:] * (1 + 1e-12)

    def measure_recall(ids):
        sample_ids = ids[sample]
        distances = np.linalg.norm(X[sample_ids] - X[sample, None].astype(float), axis=2)
        is_correct = (distances <= limits) & (sample_ids != sample[:, None]) & (sample_ids >= 0)
        return np.minimum(is_correct.sum(axis=1), k).mean() / k

    return measure_recall


def _run_case(case):
    X = LOADERS[case.data_name](case.row_count)
    measure_recall = create_recall_measure(X, case.k)
    peers = [build_with_pynndescent]
    if case.runs_pipnn:
        peers.append(build_with_pipnn)
    results = []
    for build in peers:
        build(X[:5000], case.k)  # compiles it
        seconds, ids = time_call(partial(build, X, case.k))
        results.append((seconds, measure_recall(ids)))
        time.sleep(PAUSE_SECONDS)
    peer_seconds, peer_recall = min(results)
    target_recall = min(peer_recall, MAX_RECALL)
    build = partial(build_with_nearkin, X, case.k, target_recall)
    recall = measure_recall(build())
    seconds = np.mean([time_call(build)[0] for _ in range(2)])
    peer_cells = [f"{format_seconds(duration)} ({value:.3f})" for duration, value in results]
    return [
        f"{case.data_name}, {len(X):,} x {X.shape[1]}",
        case.k,
        f"{format_seconds(seconds)} ({highlight_miss(f'{recall:.3f}', recall >= target_recall)})",
        peer_cells[0],
        peer_cells[1] if case.runs_pipnn else "not run",
        format_speedup(peer_seconds / seconds, TARGET_SPEEDUP),
    ]


def benchmark_graphs(cases=CASES):
    header = ["Rows", "k", "nearkin (recall)", "PyNNDescent", "pipnn", "Speed-up"]
    return format_table(header, [_run_case(case) for case in cases])
