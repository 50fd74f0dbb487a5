"""Workloads for approximate search."""

from itertools import cycle

import numpy as np

from nearkin.indexes.ann.index import ApproximateIndex
from nearkin.indexes.ann.named import HNSW, IVFPQ, LSH, LazyHNSW
from nearkin.precompilation.workloads.data import FLOAT_DTYPES, generate_clusters
from nearkin.utils.arrays import NATIVE_DTYPES, Array

_SHAPE = (1500, 32)
_SEARCH_WIDTH = 40  # a fixed width prevents a fallback to exact search
_METRICS = ("euclidean", "cosine", "inner_product")


def _search_and_update(index: ApproximateIndex, rows: Array) -> None:
    for k in (10, 50, 200):
        index.query(rows[:50], k)
    for dtype in NATIVE_DTYPES:
        index.query(np.abs(rows[:1]).astype(dtype), 10)
    index.query(rows[:50], 10, mask=np.arange(len(rows)) % 4 > 0)
    index.query(None, 10)
    index.remove([len(rows) - 1])
    index.get_state()  # repairs a graph
    index.add(rows[:1000] + 1)
    index.remove(np.arange(1000))
    index.query(rows[:50], 10)


def search_graphs() -> None:
    rows = generate_clusters(*_SHAPE)
    for metric in _METRICS:
        _search_and_update(HNSW(rows, metric, breadth=_SEARCH_WIDTH), rows)
    _search_and_update(HNSW(rows, lean=True, breadth=_SEARCH_WIDTH), rows)
    HNSW(generate_clusters(5000, 128)).query(None, 10)


def search_inverted_lists() -> None:
    rows = generate_clusters(*_SHAPE)
    for metric in _METRICS:
        _search_and_update(IVFPQ(rows, metric, breadth=_SEARCH_WIDTH), rows)
        for bits in (0.5, 1, 4):
            IVFPQ(rows, metric, bits=bits, rerank=False, breadth=_SEARCH_WIDTH).query(rows[:50])
    _search_and_update(LSH(rows, breadth=_SEARCH_WIDTH), rows)


def join_stored_rows() -> None:
    rows = generate_clusters(10_000, 32)
    for dtype, metric in zip(cycle(FLOAT_DTYPES), ("euclidean", "cosine", "manhattan")):
        LazyHNSW(rows.astype(dtype), metric, recall=0.9).query(None, 15)
