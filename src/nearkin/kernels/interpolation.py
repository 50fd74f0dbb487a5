"""Piecewise linear interpolation without unpredictable branches."""

import numpy as np

from nearkin.jit.compiler import kernel
from nearkin.utils.arrays import Floats, Ints


@kernel
def interpolate_columns(
    features: Floats, columns: Ints, knots: Floats, values: Floats, output: Floats
) -> None:
    """Set `output[:, c]` to `np.interp(features[:, c], knots[i], values[i])`; c is `columns[i]`."""
    knot_count = knots.shape[1]
    for row in range(len(features)):
        for index in range(len(columns)):
            column = np.uint64(columns[index])
            position = features[row, column]
            rank = 0
            for knot in range(knot_count):  # vectorized, which beats a binary search of few knots
                rank += knots[index, knot] <= position
            left = np.uint64(max(rank - 1, 0))
            right = np.uint64(min(rank, knot_count - 1))
            value = values[index, left]
            offset = position - knots[index, left]
            if left != right and offset:
                slope = (values[index, right] - value) / (knots[index, right] - knots[index, left])
                value += slope * offset
            output[row, column] = value
