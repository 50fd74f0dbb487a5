import numpy as np
import pytest

from nearkin.indexes import Index


@pytest.mark.parametrize("k", [17, 32, 65])
@pytest.mark.parametrize("spacing", [1.0, 1e-9], ids=["distinct", "equal_in_float32"])
def test_merged_candidates_are_ordered_by_distance_then_id(rng, k, spacing):
    distances = 1 + spacing * rng.integers(2000, size=(40, 300))
    groups = rng.integers(10, size=300)
    for row in distances:
        rows = np.zeros((len(row), 6))
        rows[:, 0] = row
        index = Index(rows, metric="manhattan")
        expected_ids = np.argsort(row, kind="stable")
        neighbors = index.search(np.zeros((1, 6)), k)
        np.testing.assert_array_equal(neighbors.ids, expected_ids[:k])
        np.testing.assert_array_equal(neighbors.distances, row[expected_ids[:k]])
        neighbors = index.search(np.zeros((1, 6)), k, groups=groups, query_groups=[3])
        np.testing.assert_array_equal(neighbors.ids, expected_ids[groups[expected_ids] != 3][:k])
