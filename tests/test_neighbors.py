"""Operations on `Neighbors`, against Python lists."""

import numpy as np

from nearkin import Neighbors


def to_lists(neighbors):
    pairs = zip(neighbors.split(neighbors.distances), neighbors.split(neighbors.ids), strict=True)
    return [list(zip(distances, ids, strict=True)) for distances, ids in pairs]


def generate_neighbors(rng, first_id):
    lists = [
        sorted((float(rng.integers(4)), first_id + offset) for offset in range(rng.integers(6)))
        for _ in range(50)
    ]
    distances, ids = zip(*(entry for entries in lists for entry in entries), strict=True)
    return Neighbors(np.array(distances), np.array(ids), np.cumsum([0, *map(len, lists)]))


def test_merge_and_head_order_by_distance_and_id(rng):
    parts = [generate_neighbors(rng, first_id) for first_id in (10, 0)]
    expected = [sorted(first + second) for first, second in zip(*map(to_lists, parts), strict=True)]
    merged = Neighbors.merge(parts)
    assert to_lists(merged) == expected
    expected_heads = [entries[:3] for entries in expected]
    assert to_lists(Neighbors.merge(parts, 3)) == to_lists(merged.head(3)) == expected_heads
    assert to_lists(merged.head_with_ties(3)) == [
        [entry for entry in entries if entry[0] <= entries[:3][-1][0]] for entries in expected
    ]
