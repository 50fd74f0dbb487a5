import numpy as np
import pytest

from nearkin.kernels.linear_algebra import PackedMatrix, orthonormalize_rows


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("shape", [(1, 1), (64, 16), (131, 17)])
def test_packed_product_matches_numpy_and_is_independent_of_batch(rng, dtype, atol, shape):
    values = rng.standard_normal(shape).astype(dtype)
    rows = rng.standard_normal((13, shape[0])).astype(dtype)
    matrix = PackedMatrix(values)
    product = matrix.apply(rows)
    np.testing.assert_allclose(product, rows.astype(np.float64) @ values, atol=atol)
    np.testing.assert_array_equal(product, np.vstack([matrix.apply(row[None]) for row in rows]))


def test_orthonormalize_rows_zeroes_dependent_row(rng):
    vectors = rng.standard_normal((4, 9))
    vectors[2] = vectors[0] - 2 * vectors[1]
    basis = vectors.copy()
    orthonormalize_rows(basis)
    np.testing.assert_allclose(basis @ basis.T, np.diag([1, 1, 0, 1]), atol=1e-12)
    np.testing.assert_allclose(vectors @ basis.T @ basis, vectors, atol=1e-12)
