"""The `mask`, `groups` and `query_groups` keywords."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index
from tests import oracle, samples


@pytest.mark.parametrize("index_class", [Index, nk.BruteForce, nk.KDTree, nk.BallTree])
@pytest.mark.parametrize("allowed_fraction", [0.9, 0.01])
@pytest.mark.parametrize("k", [4, 50])
def test_mask_and_groups_match_oracle(rng, index_class, allowed_fraction, k):
    rows = samples.DISTRIBUTIONS["ties"](rng, 3000, 6)
    queries = samples.DISTRIBUTIONS["ties"](rng, 80, 6)
    mask = rng.random(3000) < allowed_fraction
    groups = rng.choice(list("abc"), 3000)
    query_groups = rng.choice(list("abz"), 80)
    is_allowed = mask & (groups != query_groups[:, None])
    distances = np.where(is_allowed, oracle.compute_distances(queries, rows, "sqeuclidean"), np.inf)
    expected = [
        ids[allowed[ids]].tolist()
        for ids, allowed in zip(oracle.find_nearest_ids(distances, k), is_allowed, strict=True)
    ]
    index = index_class(rows)
    filters = {"mask": mask, "groups": groups, "query_groups": query_groups}
    neighbors = index.search(queries, k, **filters)
    assert [ids.tolist() for ids in neighbors.split(neighbors.ids)] == expected
    np.testing.assert_array_equal(
        index.query_radius(queries, 2, count_only=True, **filters), (distances <= 4).sum(axis=1)
    )
    assert (groups[index.query(None, k, groups=groups)[1]] != groups[:, None]).all()


def test_equal_dates_in_different_units_are_one_group():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
    index = nk.BruteForce([[0], [1]])
    assert index.query([[0]], groups=days, query_groups=days[:1].astype("M8[ns]"))[1] == 1


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"mask": [True]}, "8 stored rows"),
        ({"mask": range(8)}, "boolean"),
        ({"groups": range(8)}, "query_groups"),
        ({"masks": 1}, "masks"),
        ({"groups": range(8), "query_groups": list("01234567")}, "never match"),
    ],
)
def test_query_rejects_invalid_filters(filters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nk.KDTree(np.eye(8)).query(np.eye(8), **filters)
