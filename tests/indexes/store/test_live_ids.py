"""`LiveIds`, against Python sets."""

import numpy as np
import pytest

from nearkin.indexes.store import live_ids as live_ids_module
from nearkin.indexes.store.live_ids import LiveIds


@pytest.mark.parametrize("max_deferred_ids", [0, 8])
def test_every_version_keeps_its_ids_under_branching_updates(rng, monkeypatch, max_deferred_ids):
    monkeypatch.setattr(live_ids_module, "_MIN_IDS_TO_DEFER", 0)
    monkeypatch.setattr(live_ids_module, "_MAX_DEFERRED_IDS", max_deferred_ids)
    versions = [(LiveIds.from_count(20), set(range(20)))]
    for _ in range(200):
        live_ids, expected = versions[rng.integers(len(versions))]
        if rng.random() < 0.5:
            added_ids = range(live_ids.id_count, live_ids.id_count + rng.integers(40))
            versions.append((live_ids.add(len(added_ids)), expected | set(added_ids)))
        else:
            removed_ids = rng.permutation(sorted(expected))[: rng.integers(4)]
            versions.append((live_ids.remove(removed_ids), expected - set(removed_ids)))
    for live_ids, expected in versions:
        assert len(live_ids) == len(expected)
        assert live_ids.filter(np.arange(live_ids.id_count)).tolist() == sorted(expected)
        assert live_ids.to_array().tolist() == sorted(expected)
        assert LiveIds.from_mask(live_ids.to_mask()).to_array().tolist() == sorted(expected)
