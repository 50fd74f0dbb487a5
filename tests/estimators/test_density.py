"""Kernel densities and pair counts, against their definitions and scikit-learn."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import integrate, sparse, special
from sklearn import neighbors

import nearkin as nk
from nearkin import KernelDensity
from nearkin.indexes.density import compute_log_normalizer
from tests import oracle

LOG_KERNELS = {
    "gaussian": lambda u: -u * u / 2,
    "exponential": lambda u: -u,
    "tophat": lambda u: np.where(u < 1, 0, -np.inf),
    "epanechnikov": lambda u: np.log(np.maximum(1 - u * u, 0)),
    "linear": lambda u: np.log(np.maximum(1 - u, 0)),
    "cosine": lambda u: np.log(np.cos(np.pi / 2 * np.minimum(u, 1)) * (u < 1)),
}


def compute_log_sums(queries, rows, kernel, bandwidth, weights=1.0, metric="euclidean"):
    distances = oracle.compute_distances(queries, rows, metric).astype(np.float64)
    with np.errstate(divide="ignore"):
        log_terms = LOG_KERNELS[kernel](distances / bandwidth) + np.log(weights)
    log_normalizer = compute_log_normalizer(kernel, bandwidth, rows.shape[1])
    return special.logsumexp(log_terms, axis=1) - log_normalizer


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("feature_count", [1, 2, 3, 4, 5, 6, 20, 101])
def test_normalized_kernel_integrates_to_one(kernel, feature_count):
    log_sphere_area = (
        np.log(2) + feature_count / 2 * np.log(np.pi) - special.gammaln(feature_count / 2)
    )
    log_scale = log_sphere_area - compute_log_normalizer(kernel, 2.0, feature_count)

    def compute_shell_mass(radius):
        log_value = LOG_KERNELS[kernel](radius / 2) + (feature_count - 1) * np.log(radius)
        return np.exp(log_value + log_scale)

    max_radius = {"gaussian": 60, "exponential": 600}.get(kernel, 2)
    assert integrate.quad(compute_shell_mass, 0, max_radius)[0] == pytest.approx(1)


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("feature_count", [1, 3, 7])
def test_score_samples_matches_scikit_learn(rng, kernel, feature_count):
    X = rng.random((300, feature_count))
    weights = rng.random(300)
    actual, expected = (
        model_class(kernel=kernel, bandwidth=0.7).fit(X, sample_weight=weights)
        for model_class in (KernelDensity, neighbors.KernelDensity)
    )
    np.testing.assert_allclose(actual.score_samples(X), expected.score_samples(X), atol=1e-9)
    assert actual.score(X) == pytest.approx(expected.score(X))


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize(
    ("tree_class", "metric", "feature_count", "bandwidth"),
    [
        (nk.KDTree, "euclidean", 2, 0.03),
        (nk.BallTree, "euclidean", 2, 0.03),
        (nk.KDTree, "euclidean", 12, 1.1),
        (nk.KDTree, "cosine", 12, 0.1),
        (nk.BallTree, "canberra", 2, 0.1),
        (nk.BallTree, "braycurtis", 2, 0.1),
    ],
)
def test_kernel_density_matches_definition_after_updates(
    rng, kernel, tree_class, metric, feature_count, bandwidth
):
    rows = rng.random((1300, feature_count))
    rows[:300] = rows[300:310].repeat(30, axis=0)
    weights = np.append(rng.random(1200) * (rng.random(1200) < 0.8), np.ones(100))
    queries = np.vstack([rng.random((70, feature_count)), rng.normal(0, 99, (5, feature_count))])
    tree = tree_class(rows[:1200], metric=metric, sample_weight=weights[:1200])
    tree.kernel_density(queries[0], bandwidth, kernel)
    tree.add(rows[1200:])
    tree.remove(np.arange(0, 1300, 7))
    weights[::7] = 0
    expected = compute_log_sums(queries, rows, kernel, bandwidth, weights, metric)
    for model in (tree, pickle.loads(pickle.dumps(tree))):
        actual = model.kernel_density(queries, bandwidth, kernel, rtol=0, return_log=True)
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-9)
        assert model.sum_weight == pytest.approx(weights.sum())


@pytest.mark.parametrize(
    "metric", sorted(set(neighbors.BallTree.valid_metrics) | set(neighbors.KDTree.valid_metrics))
)
def test_score_samples_accepts_every_metric_of_scikit_learn(rng, metric):
    is_boolean = metric.startswith(("dice", "jaccard", "rogers", "russell", "sokal", "hamming"))
    X = rng.random((30, 2 if metric == "haversine" else 12))
    X = X < 0.5 if is_boolean else X
    metric_params = {
        "seuclidean": {"V": rng.random(12)},
        "mahalanobis": {"VI": np.eye(12) + 0.2},
        "pyfunc": {"func": lambda a, b: abs(a - b).max()},
        "minkowski": {"p": 3},
    }.get(metric)
    actual, expected = (
        model_class(metric=metric, metric_params=metric_params).fit(X).score_samples(X[:5])
        for model_class in (KernelDensity, neighbors.KernelDensity)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("kernel", ["gaussian", "exponential"])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0.1), (0, 1e-5), (1e-3, 0), (1e3, 0), (1e-6, 5)])
def test_score_samples_is_finite_and_within_tolerance(rng, kernel, atol, rtol):
    rows = rng.normal(size=(3000, 2))
    queries = rng.normal(0, 3, (50, 2))
    model = KernelDensity(kernel=kernel, bandwidth=0.2, atol=atol, rtol=rtol).fit(rows)
    log_densities = model.score_samples(queries)
    expected = np.exp(compute_log_sums(queries, rows, kernel, 0.2)) / len(rows)
    assert np.isfinite(log_densities).all()
    np.testing.assert_allclose(np.exp(log_densities), expected, atol=atol, rtol=rtol + 1e-12)
    assert (np.exp(log_densities) < expected * (1 - 1e-13)).any()  # some rows were skipped


def test_compact_kernel_excludes_row_at_bandwidth():
    tree = nk.KDTree([[0], [3]])
    assert tree.kernel_density([[3]], 3, "tophat").tolist() == [pytest.approx(1 / 6)]


def test_score_samples_needs_no_memory_for_pairs(rng):
    rows = rng.random((4000, 2))
    model = KernelDensity(kernel="linear", bandwidth=2).fit(rows)
    model.score_samples(rows[:1])
    tracemalloc.start()
    model.score_samples(rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**21


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("bandwidth", ["scott", "silverman"])
def test_sample_matches_scikit_learn(rng, kernel, is_weighted, bandwidth):
    X = rng.random((50, 3))
    weights = rng.integers(3, size=50) if is_weighted else None
    actual, expected = (
        model_class(kernel=kernel, bandwidth=bandwidth).fit(X, sample_weight=weights).sample(99, 1)
        for model_class in (KernelDensity, neighbors.KernelDensity)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda X: KernelDensity(bandwidth=0).fit(X), "'bandwidth' parameter"),
        (lambda X: KernelDensity(bandwidth="wide").fit(X), "'scott'"),
        (lambda X: KernelDensity(kernel="box").fit(X), "'kernel' parameter"),
        (lambda X: KernelDensity(rtol=-1).fit(X), "'rtol' parameter"),
        (lambda X: KernelDensity(metric="hamming", algorithm="kd_tree").fit(X), "BallTree"),
        (lambda X: KernelDensity().fit(X, sample_weight=[1, -1, 1]), "non-negative"),
        (lambda X: KernelDensity().fit(X, sample_weight=[0, 0, 0]), "non-zero"),
        (lambda X: KernelDensity().fit(sparse.csr_array(X)), "[Ss]parse"),
        (lambda X: KernelDensity().fit(X).score_samples(X + np.nan), "NaN"),
        (lambda X: KernelDensity(metric=lambda a, b: np.nan).fit(X).score(X), "NaN"),
        (lambda X: nk.KDTree(X).kernel_density(X, np.inf), "'h' parameter"),
        (lambda X: nk.KDTree(X).two_point_correlation(X, X), "'r' parameter"),
    ],
)
def test_invalid_input_is_rejected(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call(np.eye(3))


def test_kernel_density_raises_error_of_metric():
    tree = nk.BallTree([[1], [2]], metric=lambda a, b: abs(a - b)[0] * {1: 1, 2: 1}[a[0]])
    with pytest.raises(KeyError):
        tree.kernel_density([[3]], 1)


@pytest.mark.parametrize("tree_class", [nk.KDTree, nk.BallTree])
def test_two_point_correlation_counts_pairs_up_to_each_radius(rng, tree_class):
    rows = rng.integers(20, size=(500, 2))
    radii = [5, 0, -1, 1.5, 5, np.inf]
    distances = oracle.compute_distances(rows[:99], rows, "euclidean")
    counts = tree_class(rows).two_point_correlation(rows[:99], radii)
    assert counts.tolist() == [(distances <= radius).sum() for radius in radii]
