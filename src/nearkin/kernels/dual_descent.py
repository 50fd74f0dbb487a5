"""Fit linear models of sparse rows by dual coordinate descent.

See Hsieh et al., "A dual coordinate descent method for large-scale linear SVM" (2008).
"""

import numpy as np

from nearkin.jit.compiler import kernel
from nearkin.utils.arrays import Array, Ints


@kernel
def run_dual_descent(
    offsets: Ints,
    columns: Array,
    values: Array,
    targets: Array,
    row_order: Ints,
    penalty: np.float32,
    is_hinge: bool,
    duals: Array,
    coefficients: Array,
    steps: Array,
) -> None:
    """Minimize the squared errors plus `penalty` times the squared `coefficients`, in place.

    Parameters
    ----------
    offsets, columns, values : arrays
        Rows in CSR format, each with a Euclidean norm of at most 1.
    targets : float32 array of shape (row_count, output_count)
    row_order : array of shape (update_count,)
        The row of each update. Other rows take no part in the fit.
    is_hinge : bool
        Whether a score beyond its target, away from 0, has no error.
    duals : float32 array of shape (row_count, output_count)
    coefficients : float32 array of shape (column_count, output_count)
        Like `duals`, initially zero.
    steps : float32 array of shape (output_count,)
        Scratch space.
    """
    output_count = len(steps)
    step_size = np.float32(1) / (np.float32(1) + penalty)
    for row in row_order:
        for output in range(output_count):
            steps[output] = targets[row, output] - penalty * duals[row, output]
        for entry in range(offsets[row], offsets[row + 1]):
            column_coefficients = coefficients[columns[entry]]
            value = values[entry]
            for output in range(output_count):
                steps[output] -= value * column_coefficients[output]
        for output in range(output_count):
            dual = duals[row, output] + step_size * steps[output]
            if is_hinge and dual * targets[row, output] < 0:
                dual = np.float32(0)
            steps[output] = dual - duals[row, output]
            duals[row, output] = dual
        for entry in range(offsets[row], offsets[row + 1]):
            column_coefficients = coefficients[columns[entry]]
            value = values[entry]
            for output in range(output_count):
                column_coefficients[output] += value * steps[output]
