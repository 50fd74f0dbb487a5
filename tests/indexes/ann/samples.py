"""Data and checks that the tests of approximate search share."""

from functools import cache, partial

import numpy as np
import pytest

import nearkin as nk
from tests.samples import generate_embeddings

INDEX_TYPES = {
    "hnsw": nk.HNSW,
    "lean": partial(nk.HNSW, lean=True),
    "ivfpq": nk.IVFPQ,
    "lsh": nk.LSH,
}
METRICS = ["euclidean", "cosine", "inner_product"]
for_each_index_type = pytest.mark.parametrize("index_type", INDEX_TYPES)


ROWS = generate_embeddings(6000)
QUERIES = generate_embeddings(600, seed=1)


@cache
def _build_calibrated_index(index_type, metric):
    index = INDEX_TYPES[index_type](ROWS, metric)
    index.measured_recall()
    return index


def get_index(index_type, metric="euclidean"):
    """Return a calibrated index of `ROWS` that the caller may update."""
    return _build_calibrated_index(index_type, metric).snapshot()


def compute_recall(distances, true_distances):
    """A tie with the k-th true distance counts as correct."""
    return (distances <= true_distances[:, -1:]).mean()


def assert_exact_distances(distances, ids, exact_index, queries):
    """Assert distinct stored rows, in order, with the bits that exact search reports."""
    all_distances, all_ids = exact_index.query(queries, len(exact_index))
    distance_by_id = np.full((len(queries), exact_index.id_count), np.nan)
    np.put_along_axis(distance_by_id, all_ids, all_distances, axis=1)
    np.testing.assert_array_equal(distances, np.take_along_axis(distance_by_id, ids, axis=1))
    distance_steps = np.diff(distances)
    assert ((distance_steps > 0) | ((distance_steps == 0) & (np.diff(ids) > 0))).all()
