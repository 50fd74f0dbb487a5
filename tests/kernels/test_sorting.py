import numpy as np
import pytest

from nearkin.kernels.sorting import sort_long_runs, sort_runs


def test_sort_runs_orders_by_distance_then_id(rng):
    counts = np.array([0, 1, 2, 39, 40, 41, 1000, 0, 5])
    starts = np.cumsum(counts) - counts
    distances = rng.choice([0.0, 1.0, 2.5, np.inf], counts.sum())
    ids = rng.permutation(counts.sum())
    order = np.lexsort((ids, distances, np.repeat(np.arange(len(counts)), counts)))
    expected = distances[order], ids[order]
    sort_runs(distances, ids, starts, counts)
    np.testing.assert_array_equal((distances, ids), expected)


@pytest.mark.parametrize(
    "generate_distances",
    [
        lambda rng, size: rng.normal(size=size),
        lambda rng, size: rng.integers(50, size=size) / 7,
        lambda rng, size: np.exp(rng.uniform(-700, 700, size)),
        lambda rng, size: rng.choice([-1e308, 1.0, 1e308], size),
        lambda rng, size: rng.choice([-np.inf, 0.0, np.inf], size),
        lambda rng, size: rng.choice([0.0, -0.0, 5e-324], size),
        lambda rng, size: np.ones(size),
    ],
    ids=["normal", "ties", "skewed", "overflow", "infinite", "subnormal", "constant"],
)
def test_sort_long_runs_orders_by_distance_then_id(rng, generate_distances):
    counts = np.array([0, 3, 255, 256, 5000, 0, 700])
    distances = generate_distances(rng, counts.sum())
    ids = rng.permutation(counts.sum())
    order = np.lexsort((ids, distances, np.repeat(np.arange(len(counts)), counts)))
    expected = distances[order], ids[order]
    sort_long_runs(distances, ids, np.cumsum(counts) - counts, counts)
    np.testing.assert_array_equal((distances, ids), expected)
