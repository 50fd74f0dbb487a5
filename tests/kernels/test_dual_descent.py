import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from nearkin.kernels.dual_descent import run_dual_descent


@pytest.mark.parametrize("is_hinge", [False, True])
def test_dual_descent_converges_to_scikit_learn_solution(rng, is_hinge):
    rows = normalize(sparse.random_array((60, 40), density=0.2, rng=rng, format="csr"))
    targets = rng.choice([-1, 1], (60, 3)).astype(np.float32)
    coefficients = np.zeros((40, 3), np.float32)
    run_dual_descent(
        rows.indptr.astype(np.int64),
        rows.indices.astype(np.uint32),
        rows.data.astype(np.float32),
        targets,
        np.concatenate([rng.permutation(50) for _ in range(200)]),
        np.float32(0.5),
        is_hinge,
        np.zeros_like(targets),
        coefficients,
        np.empty(3, np.float32),
    )
    oracle = LinearSVC(C=1, tol=1e-8) if is_hinge else Ridge(alpha=0.5)
    oracle.set_params(fit_intercept=False)
    for column, actual in zip(targets.T, coefficients.T, strict=True):
        expected = oracle.fit(rows[:50].toarray(), column[:50]).coef_.ravel()
        np.testing.assert_allclose(actual, expected, atol=1e-4)
