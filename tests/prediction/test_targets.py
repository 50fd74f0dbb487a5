"""Target stores after any sequence of updates, against plain lists."""

import numpy as np
import pytest
from sklearn.utils.class_weight import compute_sample_weight

from nearkin.prediction.labels import Labels
from nearkin.prediction.targets import LabelStore


@pytest.mark.parametrize("seed", range(3))
def test_updates_match_lists_and_leave_earlier_stores_valid(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=10)
    live_ids = np.arange(10)
    store = LabelStore.create([Labels.from_array(y)], class_weight="balanced")
    history = []
    for _ in range(20):
        added = rng.integers(-5, 9, size=rng.integers(1, 6))
        live_ids = np.r_[live_ids, len(y) : len(y) + len(added)]
        y = np.r_[y, added]
        removed_ids = rng.choice(live_ids, len(added), replace=False)
        live_ids = np.setdiff1d(live_ids, removed_ids)
        store = store.add([Labels.from_array(added)]).remove(removed_ids)
        history.append((store, live_ids))
    for store, live_ids in history:
        np.testing.assert_array_equal(store.live_ids, live_ids)
        np.testing.assert_array_equal(store.get_targets(live_ids)[:, 0], y[live_ids])
        np.testing.assert_array_equal(store.outputs[0].classes, np.unique(y[live_ids]))
        expected_weights = compute_sample_weight("balanced", y[live_ids])
        np.testing.assert_allclose(store.row_weights[live_ids], expected_weights)


@pytest.mark.parametrize(
    ("y", "class_weight"),
    [(["a", "b"], {"b": 3}), (["7", "8"], {"8": 3}), ([7.0, 8.0], {8: 3}), ([False, True], {1: 3})],
)
def test_class_weight_keys_match_labels_as_in_sklearn(y, class_weight):
    store = LabelStore.create([Labels.from_array(np.array(y))], class_weight=class_weight)
    assert store.row_weights.tolist() == compute_sample_weight(class_weight, y).tolist() == [1, 3]


def test_class_weight_with_misspelled_label_is_rejected():
    with pytest.raises(ValueError, match=r"\['cat'\], are not in class_weight"):
        LabelStore.create([Labels.from_array(np.array(["cat", "dog"]))], None, {"Cat": 2, "dog": 1})
