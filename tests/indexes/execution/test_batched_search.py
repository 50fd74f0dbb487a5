"""Splitting a search into batches changes no result."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index
from nearkin.indexes.execution.batched_search import DEFAULT_BATCH_BYTES
from nearkin.indexes.params import SearchParams
from tests import oracle, samples


@pytest.mark.parametrize("index_class", [Index, nk.BruteForce, nk.KDTree, nk.BallTree])
@pytest.mark.parametrize("batch_bytes", [DEFAULT_BATCH_BYTES, 20_000])
@pytest.mark.parametrize("mode", ["top_k", "ties", "radius"])
def test_result_does_not_depend_on_batch_size(rng, index_class, batch_bytes, mode):
    rows = samples.DISTRIBUTIONS["ties"](rng, 500, 5)
    queries = rng.integers(0, 5, (300, 5)) / 2
    distances = oracle.compute_distances(queries, rows, "sqeuclidean")
    kth_distances = np.sort(distances, axis=1)[:, 6]
    counts = [7] * 300 if mode == "top_k" else (distances <= kth_distances[:, None]).sum(axis=1)
    sorted_ids = oracle.find_nearest_ids(distances, 500)
    expected = [ids[:count].tolist() for ids, count in zip(sorted_ids, counts, strict=True)]

    radii = np.sqrt(kth_distances.astype(float))
    params = SearchParams(radii=radii) if mode == "radius" else SearchParams(7)
    search = index_class(rows).create_search(queries, params, {}, n_jobs=None)
    search.keep_ties = mode == "ties"
    search.batch_bytes = batch_bytes
    query_slices = []
    search.for_each_batch(lambda query_slice, _: query_slices.append(query_slice))
    assert len(query_slices) == 1 if batch_bytes == DEFAULT_BATCH_BYTES else len(query_slices) > 3
    neighbors = search.find_neighbors()
    assert [ids.tolist() for ids in neighbors.split(neighbors.ids)] == expected


def test_search_without_queries_is_empty():
    no_ids = np.empty(0, np.int64)
    search = Index(np.eye(3)).create_search(None, SearchParams(1), {}, 1, query_ids=no_ids)
    assert search.find_neighbors().offsets.tolist() == [0]


def test_result_larger_than_memory_raises_with_its_size(rng):
    model = nk.NearestNeighbors(radius=2).fit(rng.random((500_000, 2)))
    with pytest.raises(MemoryError, match=r"about 250,000,[\d,]{7} neighbours .* 4,000.0 GB"):
        model.radius_neighbors()
