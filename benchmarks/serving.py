"""Serving: the latency of single upserts among queries, and of queries within one tenant."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import nearkin as nk
from benchmarks import data
from benchmarks.report import format_seconds, format_table, highlight_miss
from benchmarks.timing import CORE_COUNT, time_call, time_interleaved

K = 10
_RECALL = 0.95
_QUERY_COUNT = 500
_UPSERTS_PER_QUERY = 4
_MAX_QUERY_SECONDS = 0.01
_MAX_UPSERT_SECONDS = 0.05
_SEARCH_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256)
_FLAT_UPSERT_COUNT = 200  # FAISS moves every later row on a removal


def _compute_recall(keys, true_keys):
    return np.mean([np.isin(*pair).mean() for pair in zip(true_keys, keys, strict=True)])


def _find_true_keys(rows, queries):
    return nk.BruteForce(rows).query(queries, K)[1]


def _select_search_width(set_width, query, rows, queries):
    """Leave a peer at the least width that has the recall."""
    true_keys = _find_true_keys(rows, queries)
    for width in _SEARCH_WIDTHS:
        set_width(width)
        if _compute_recall([query(row) for row in queries], true_keys) >= _RECALL:
            return


def _create_nearkin(rows, queries, recall):
    index = nk.KeyedIndex(recall=recall)
    index.upsert(np.arange(len(rows)), rows)
    return index.upsert, lambda row: index.query(row, K)[1]


def _create_hnswlib(rows, queries):
    import hnswlib

    index = hnswlib.Index("l2", rows.shape[1])
    index.init_index(len(rows), M=16, ef_construction=100)
    index.add_items(rows, num_threads=CORE_COUNT)

    def query(row):
        return index.knn_query(row, K, num_threads=1)[0][0]

    _select_search_width(index.set_ef, query, rows, queries)
    return lambda key, row: index.add_items(row, key, num_threads=1), query


def _create_usearch(rows, queries):
    from usearch.index import Index

    index = Index(ndim=rows.shape[1], metric="l2sq", dtype="f32")
    index.add(np.arange(len(rows)), rows, threads=CORE_COUNT)

    def upsert(key, row):
        index.remove(key)
        index.add(key, row, threads=1)

    def query(row):
        return index.search(row, K, threads=1).keys

    _select_search_width(partial(setattr, index, "expansion_search"), query, rows, queries)
    return upsert, query


def _create_faiss_flat(rows, queries):
    import faiss

    index = faiss.IndexIDMap(faiss.IndexFlatL2(rows.shape[1]))
    index.add_with_ids(rows, np.arange(len(rows)))

    def upsert(key, row):
        index.remove_ids(np.array([key]))
        index.add_with_ids(row[None], np.array([key]))

    return upsert, lambda row: index.search(row[None], K)[1][0]


def _run_upserts(upsert, query, stored, new_rows, queries, clock):
    """Upsert `new_rows` into `stored` too, and return the cells of one table row."""
    upsert_seconds = np.empty(len(new_rows))
    query_seconds = np.empty(len(new_rows) // _UPSERTS_PER_QUERY)
    for step, row in enumerate(new_rows):
        key = step % len(stored)
        start = clock()
        upsert(key, row)
        upsert_seconds[step] = clock() - start
        stored[key] = row
        if (step + 1) % _UPSERTS_PER_QUERY == 0:
            start = clock()
            query(queries[step // _UPSERTS_PER_QUERY % len(queries)])
            query_seconds[step // _UPSERTS_PER_QUERY] = clock() - start
    recall = _compute_recall([query(row) for row in queries], _find_true_keys(stored, queries))
    cells = []
    for seconds, limit in (
        (upsert_seconds, _MAX_UPSERT_SECONDS),
        (query_seconds, _MAX_QUERY_SECONDS),
    ):
        cells.append(format_seconds(np.median(seconds)))
        cells.append(highlight_miss(format_seconds(seconds.max()), seconds.max() <= limit))
    return [*cells, highlight_miss(f"{recall:.3f}", recall >= _RECALL)]


def _warm_up(rows, queries):
    """Load every kernel that the measured calls use."""
    for recall in (None, _RECALL):
        stored = rows[:20_000].copy()
        upsert, query = _create_nearkin(stored, queries, recall)
        _run_upserts(upsert, query, stored, rows[-3000:], queries, time.perf_counter)


def benchmark_serving(row_count=100_000, upsert_count=20_000, clock=time.perf_counter, peers=True):
    contenders = {
        "nearkin, recall 0.95": partial(_create_nearkin, recall=_RECALL),
        "hnswlib": _create_hnswlib,
        "usearch": _create_usearch,
        "nearkin, exact": partial(_create_nearkin, recall=None),
        "FAISS, exact": _create_faiss_flat,
    }
    table_rows = []
    for name, vectors, skipped_labels in [
        ("Mixture", data.load_mixture(), ()),
        ("WordNet", data.load_wordnet_embeddings(), ("usearch",)),  # its build takes a minute
    ]:
        queries = np.array(vectors[-_QUERY_COUNT:], np.float32)
        pool = np.array(vectors[:-_QUERY_COUNT][: row_count + upsert_count], np.float32)
        # Where the pool runs out, vectors that have been replaced are used again.
        new_rows = pool.take(row_count + np.arange(upsert_count), axis=0, mode="wrap")
        _warm_up(pool, queries)
        work = f"{name}, {row_count:,} x {pool.shape[1]}"
        for label, create_index in contenders.items():
            if label in skipped_labels or not (peers or label.startswith("nearkin")):
                continue
            stored = pool[:row_count].copy()
            upsert, query = create_index(stored, queries)
            count = _FLAT_UPSERT_COUNT if create_index is _create_faiss_flat else upsert_count
            cells = _run_upserts(upsert, query, stored, new_rows[:count], queries, clock)
            table_rows.append([work, label, *cells])
        if not skipped_labels:
            for label, recall in (("nearkin, recall 0.95", _RECALL), ("nearkin, exact", None)):
                index = nk.KeyedIndex(recall=recall)
                stored = np.empty_like(new_rows)

                def query(row, index=index):
                    return index.query(row, K)[1]

                cells = _run_upserts(index.upsert, query, stored, new_rows, queries, clock)
                table_rows.append([f"{name}, from empty", label, *cells])
    header = ["Work", "Index", "Upsert", "Slowest", "Query", "Slowest", "Recall"]
    return format_table(header, table_rows)


def _search_faiss_tenants(index, ids_by_tenant, queries, tenants):
    import faiss

    for row, tenant in zip(queries, tenants, strict=True):
        selector = faiss.IDSelectorArray(ids_by_tenant[tenant])
        index.search(row[None], K, params=faiss.SearchParameters(sel=selector))


def _search_tenants(index, queries, tenants):
    for row, tenant in zip(queries, tenants, strict=True):
        index.query(row, K, only_groups=tenant)


def benchmark_tenants(row_count=100_000):
    import faiss

    vectors = data.load_mixture()
    rows = np.array(vectors[:row_count], np.float32)
    queries = np.array(vectors[-_QUERY_COUNT:], np.float32)
    peer = faiss.IndexFlatL2(rows.shape[1])
    peer.add(rows)
    rng = np.random.default_rng(0)
    table_rows = []
    for tenant_count in (row_count // 20, 50, 4):
        groups = rng.permutation(row_count) % tenant_count
        tenants = rng.integers(tenant_count, size=_QUERY_COUNT).tolist()
        ids_by_tenant = np.argsort(groups, kind="stable").reshape(tenant_count, -1)
        search_peer = partial(_search_faiss_tenants, peer, ids_by_tenant, queries, tenants)
        true_keys = None
        for recall in (None, _RECALL):
            index = nk.KeyedIndex(recall=recall)
            index.upsert(np.arange(row_count), rows, groups)
            keys = index.query(queries, K, tenants)[1]
            true_keys = keys if true_keys is None else true_keys
            times = time_interleaved(
                partial(_search_tenants, index, queries, tenants),
                partial(index.query, queries, K, tenants),
                search_peer,
                repeats=3,
            )
            table_rows.append(
                [
                    f"{tenant_count:,} of {row_count // tenant_count:,} rows",
                    "exact" if recall is None else f"recall {recall}",
                    *(format_seconds(seconds / _QUERY_COUNT) for seconds in times),
                    f"{_compute_recall(keys, true_keys):.3f}",
                ]
            )
    header = ["Tenants", "Index", "One query", "In a batch", "FAISS, exact", "Recall"]
    return format_table(header, table_rows)


def benchmark_save_after_remove(row_count=100_000):
    vectors = data.load_mixture()
    rows = np.array(vectors[:row_count], np.float32)
    queries = np.array(vectors[-_QUERY_COUNT:], np.float32)
    nk.HNSW(rows[:15_000])  # loads the kernels
    build_seconds, built = time_call(partial(nk.HNSW, rows))
    built.query(queries, K)
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "index.nearkin")
        for removed_count in (0, 1, row_count // 6):
            index = built.snapshot()
            index.remove(np.arange(removed_count))
            (save_seconds,) = time_interleaved(partial(nk.save, index, path), repeats=3)
            true_keys = removed_count + _find_true_keys(rows[removed_count:], queries)
            recall = _compute_recall(nk.load(path).query(queries, K)[1], true_keys)
            times = map(format_seconds, (save_seconds, build_seconds))
            table_rows.append([f"{removed_count:,} of {row_count:,}", *times, f"{recall:.3f}"])
    return format_table(["Rows removed", "save", "Build", "Recall after load"], table_rows)
