import numpy as np
import pytest

from nearkin.kernels.interpolation import interpolate_columns


@pytest.mark.parametrize("knot_count", [1, 2, 7, 65])
def test_interpolate_columns_equals_numpy_with_repeated_knots(rng, knot_count):
    features = rng.normal(0, 2, (500, 4))
    features[::2] = features[::2].round(1)
    columns = np.array([0, 1, 3])
    knots = np.sort(rng.normal(size=(3, knot_count)).round(1))
    knots[0] = 0
    values = np.sort(rng.random(knots.shape))
    expected = features.copy()
    for index, column in enumerate(columns):
        expected[:, column] = np.interp(features[:, column], knots[index], values[index])
    output = features.copy()
    interpolate_columns(features, columns, knots, values, output)
    np.testing.assert_array_equal(output, expected)
