"""Whole approximate jobs through the estimators: other k, small tables and degenerate rows."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import nearkin as nk
from benchmarks import data
from benchmarks.approximate import select_contenders
from benchmarks.approximate_contenders import CONTENDERS
from benchmarks.report import format_seconds, format_speedup, format_table
from benchmarks.timing import time_call, time_interleaved
from nearkin.utils.parallel import get_thread_count

RECALL = 0.95
QUERY_COUNT = 2000
CHECKED_QUERY_COUNT = 200
PEERS = ("faiss_hnsw", "hnswlib")
MAX_EF_SEARCH = 1500  # a peer that needs more than this, and more than 2 k, is slower than a scan


def _generate_jobs():
    """Yield a name, the rows, queries that are not among them, the metric, and the values of k."""

    def split_vectors(vectors, row_count):
        return vectors[:row_count].copy(), vectors[-QUERY_COUNT:].copy()

    pixels = data.load_fashion_mnist()[:, :784]
    mixture = data.load_mixture()
    wordnet = data.load_wordnet_embeddings()
    yield "WordNet", *split_vectors(wordnet, 15_000), "cosine", (1, 100, 1000)
    yield "Mixture", *split_vectors(mixture, 2000), "euclidean", (10,)
    yield "Fashion-MNIST as uint8", *split_vectors(pixels, 6000), "euclidean", (10,)
    yield "Mixture, cut", *split_vectors(mixture[:, :37], 20_000), "euclidean", (10,)
    rows, queries = split_vectors(mixture, 2000)
    duplicates = np.random.default_rng(0).permutation(np.repeat(rows, 8, axis=0))
    yield "Mixture, each row 8 times", duplicates, queries, "euclidean", (10,)
    yield "Fashion-MNIST, inner product", *split_vectors(pixels, 15_000), "inner_product", (10,)


def _create_recall_function(rows, queries, metric, k):
    """Return a function from the first queries' ids to their recall. Ties with the k-th count."""
    exact = nk.BruteForce(rows, metric=metric)
    neighbors = exact.search(queries[:CHECKED_QUERY_COUNT], k, keep_ties=True)
    true_ids = neighbors.split(neighbors.ids)
    return lambda ids: np.mean(list(map(np.isin, ids, true_ids, strict=False)))


def _time_peer(peer, rows, queries, metric, ks):
    """Return, by k, the build and query seconds at the least sufficient `ef_search`, or None."""
    rows = rows.astype(np.float32)
    queries = queries.astype(np.float32)
    build_index = CONTENDERS[peer].prepare(rows, metric, get_thread_count(None))
    build_seconds, get_search = time_call(build_index)

    def time_queries(k):
        compute_recall = _create_recall_function(rows, queries, metric, k)
        ef_search = max(k // 2, 4)
        while (
            compute_recall(get_search(ef_search / k, None, k)(queries[:CHECKED_QUERY_COUNT]))
            < RECALL
        ):
            ef_search += 1 + ef_search // (4 if ef_search < 100 + 2 * k else 1)
            if ef_search > max(MAX_EF_SEARCH, 2 * k):
                return None
        search = functools.partial(get_search(ef_search / k, None, k), queries)
        return build_seconds, min(time_call(search)[0] for _ in range(2))

    return {k: time_queries(k) for k in ks}


def _format_comparison(seconds, seconds_by_peer):
    if not seconds_by_peer:
        return [format_seconds(seconds), "no peer reaches it"]
    peer = min(seconds_by_peer, key=seconds_by_peer.get)
    speedup = format_speedup(seconds_by_peer[peer] / seconds, 1)
    return [format_seconds(seconds), f"{speedup} {CONTENDERS[peer].label}"]


def _measure_job(rows, queries, metric, k, peer_timings):
    def fit_model(**options):
        return nk.NearestNeighbors(n_neighbors=k, metric=metric, **options).fit(rows)

    def fit_and_query():
        model = fit_model(algorithm="hnsw", recall=RECALL)
        return model, model.kneighbors(queries)[1]

    fit_and_query()  # compiles the kernels
    total_seconds, (model, ids) = time_call(fit_and_query)
    query_seconds, auto_seconds, exact_seconds = time_interleaved(
        lambda: model.kneighbors(queries),
        lambda: fit_model(recall=RECALL).kneighbors(queries),
        lambda: fit_model().kneighbors(queries),
        repeats=3,
    )
    return [
        f"{_create_recall_function(rows, queries, metric, k)(ids):.3f}",
        *_format_comparison(total_seconds, {peer: sum(t) for peer, t in peer_timings.items()}),
        *_format_comparison(query_seconds, {peer: t[1] for peer, t in peer_timings.items()}),
        format_speedup(exact_seconds / auto_seconds, 0.8),
    ]


def benchmark_jobs():
    """`NearestNeighbors` at a recall of 0.95, calibration included. The peers' tuning is free."""
    context = multiprocessing.get_context("spawn")
    table_rows = []
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        for name, rows, queries, metric, ks in _generate_jobs():
            timings = {
                peer: executor.submit(_time_peer, peer, rows, queries, metric, ks).result()
                for peer, executor in zip(PEERS, (first, second), strict=True)
                if peer in select_contenders()
            }
            for k in ks:
                peer_timings = {peer: by_k[k] for peer, by_k in timings.items() if by_k[k]}
                cells = _measure_job(rows, queries, metric, k, peer_timings)
                table_rows.append([name, "{:,} x {}".format(*rows.shape), f"{k:,}", *cells])
    header = ["Data", "Rows", "k", "Recall", "Fit and query", "Over best peer", "Query"]
    return format_table([*header, "Over best peer", '`"auto"` over our exact search'], table_rows)
