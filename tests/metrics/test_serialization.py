"""The state of a metric in a model file."""

import numpy as np
import pytest

from nearkin.metrics import METRIC_NAMES, resolve_metric
from nearkin.metrics.counts import Canberra
from nearkin.metrics.serialization import deserialize_metric, serialize_metric

ROWS = np.random.default_rng(0).random((12, 2))


@pytest.mark.parametrize("name", sorted(METRIC_NAMES - {"pyfunc"}))
def test_built_in_metric_round_trips_under_a_registered_name(name):
    metric = resolve_metric(name, {}, ROWS)
    state = serialize_metric(metric)
    assert state["name"] in METRIC_NAMES
    restored = deserialize_metric(state, 2)
    assert type(restored) is type(metric)
    np.testing.assert_array_equal(restored.packed_parameters, metric.packed_parameters)
    np.testing.assert_array_equal(restored.transform_rows(ROWS), metric.transform_rows(ROWS))


def test_saved_name_is_independent_of_display_name(monkeypatch):
    monkeypatch.setattr(Canberra, "name", "renamed", raising=False)
    assert serialize_metric(Canberra()) == {"name": "canberra"}


def test_subclass_is_not_saved_as_its_base_class():
    class HalfCanberra(Canberra):
        def measure(self, pair):
            return super().measure(pair) / 2

    metric = HalfCanberra()
    assert serialize_metric(metric) == {"name": "custom", "instance": metric}
