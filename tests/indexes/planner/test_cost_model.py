from functools import partial

import numpy as np

from benchmarks.fit_cost_model import Coefficient, Measurement, fit_coefficients
from nearkin.indexes.planner import cost_model
from nearkin.metrics.angular import Correlation, Cosine


def test_unlisted_metric_has_feature_cost_of_its_base_class():
    assert cost_model.get_feature_cost(Correlation()) == cost_model.METRIC_FEATURE_NS[Cosine]


def test_fit_recovers_known_coefficients_and_restores_the_model():
    coefficients = list(map(Coefficient, ["FLAT_QUERY_NS", "FLAT_NEIGHBOR_NS", "TREE_NODE_NS"]))
    original_values = [coefficient.get_value() for coefficient in coefficients]
    measurements = [
        Measurement(
            2.0 * row_count + 700 + 11 * k,
            partial(cost_model.estimate_flat_scan_cost, row_count, 2.0, k),
        )
        for row_count, k in [(100, 1), (100, 50), (4000, 10)]
    ]
    np.testing.assert_allclose(fit_coefficients(coefficients, measurements), [700, 11, np.nan])
    assert [coefficient.get_value() for coefficient in coefficients] == original_values
