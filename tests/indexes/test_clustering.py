import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nearkin.indexes.clustering import LocalSpace, cluster_rows, find_nearest_clusters
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.metrics.minkowski import Euclidean


def create_space(rows, thread_count=1):
    return LocalSpace(VectorStore.from_rows(Euclidean(), rows, np.arange(len(rows))), thread_count)


def check_partition(clusters, row_count, max_size):
    np.testing.assert_array_equal(np.sort(clusters.positions), np.arange(row_count))
    sizes = np.diff(clusters.offsets)
    assert clusters.offsets[[0, -1]].tolist() == [0, row_count]
    assert 1 <= sizes.min() <= sizes.max() <= max_size


@pytest.mark.parametrize(("feature_count", "scale"), [(3, 1e-100), (10, 1), (37, 1e100)])
def test_rows_are_near_their_centroids_at_every_scale(feature_count, scale):
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=8000)
    offsets = rng.normal(size=(8000, 3)) @ rng.normal(size=(3, feature_count))
    points = rng.normal(size=(5, feature_count))[labels] + 0.1 ** (labels[:, None] + 1) * offsets
    space = create_space((points + 1000) * scale)
    clusters = cluster_rows(space, 64, refinement_count=3)
    check_partition(clusters, len(points), 128)
    centroids = clusters.centroids[:, :feature_count] / (space.unit * scale) - 1000
    members = np.split(points[clusters.positions], clusters.offsets[1:-1])
    np.testing.assert_allclose(centroids, [rows.mean(axis=0) for rows in members], atol=1e-6)
    assigned = np.repeat(np.arange(len(centroids)), np.diff(clusters.offsets))
    assert (cdist(points[clusters.positions], centroids).argmin(axis=1) == assigned).mean() > 0.85


def test_clusters_do_not_depend_on_thread_count():
    rows = np.random.default_rng(0).normal(size=(5000, 20))
    results = [cluster_rows(create_space(rows, thread_count), 50) for thread_count in (1, 3)]
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("row_count", [1, 2, 3000])
@pytest.mark.parametrize("outlier", [0, 1e300])
def test_identical_rows_and_outliers_respect_the_size_limit(row_count, outlier):
    rows = np.zeros((row_count, 5))
    rows[-1] = outlier
    check_partition(cluster_rows(create_space(rows), 40), row_count, 80)


def test_find_nearest_clusters_orders_by_distance():
    centroids = np.random.default_rng(0).normal(size=(100, 16))
    expected = cdist(centroids, centroids).argsort(axis=1)[:, :7]
    np.testing.assert_array_equal(find_nearest_clusters(centroids, 7, 2), expected)
