"""Estimators inside imbalanced-learn, scanpy, UMAP and skops."""

import importlib.util
import multiprocessing
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import skops.io
from sklearn import neighbors

import nearkin as nk
from tests.storage import samples

X = np.random.default_rng(0).normal(size=(120, 4))
LABELS = (X[:, 0] + X[:, 1] ** 2 > 1.5).astype(int)
PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def run_recipe(module_name, rows):
    """Run the page's example that imports `module_name` on `rows`, and return its variables."""
    pytest.importorskip(module_name)
    blocks = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    (code,) = [block for block in blocks if module_name in block.splitlines()[0]]
    variables = {"nk": nk, "X": rows, "y": LABELS}
    exec(code, variables)
    return variables


def test_smote_recipe_matches_default_search():
    variables = run_recipe("imblearn", X)
    expected, _ = variables["SMOTE"](random_state=0).fit_resample(X, LABELS)
    np.testing.assert_array_equal(variables["X_resampled"], expected)


def test_skops_recipe_restores_model():
    expected = neighbors.KNeighborsClassifier().fit(X, LABELS).predict(X)
    np.testing.assert_array_equal(run_recipe("skops", X)["model"].predict(X), expected)


@pytest.fixture(scope="module")
def executor_without_jit():
    """Yield a worker process that interprets UMAP and scanpy, which take a minute to compile."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NUMBA_DISABLE_JIT", "1")
            executor.submit(int).result()  # starts the process
        yield executor


def fetch_and_add(array, index, increment):
    array[index] += increment
    return array[index] - increment


# Python cannot interpret this intrinsic of UMAP's, which scanpy reaches.
@mock.patch("umap.umap_._atomic_fetch_add_at", fetch_and_add, create=True)
def assert_scanpy_graphs_match():
    variables = run_recipe("scanpy", X)
    scanpy = variables["sc"]
    expected = scanpy.AnnData(X)
    scanpy.pp.neighbors(expected, transformer=neighbors.KNeighborsTransformer(n_neighbors=15))
    for name in ("distances", "connectivities"):
        actual = variables["adata"].obsp[name].toarray()
        np.testing.assert_allclose(actual, expected.obsp[name].toarray(), atol=1e-5)
    connectivities = run_recipe("scanpy", np.tile(X, (2, 1)))["adata"].obsp["connectivities"]
    np.testing.assert_array_equal(connectivities.diagonal(), 0)
    np.testing.assert_allclose(connectivities.diagonal(len(X)), 1)


def assert_umap_graph_matches():
    import umap

    with mock.patch("umap.UMAP", partial(umap.UMAP, n_epochs=3)):
        variables = run_recipe("umap", X)
        expected = umap.UMAP(n_neighbors=15).fit(X).graph_
    reducer = variables["reducer"]
    np.testing.assert_allclose(reducer.graph_.toarray(), expected.toarray(), atol=1e-3)
    assert np.isfinite(variables["embedding"]).all()
    with pytest.raises(NotImplementedError, match="No search index"):
        reducer.transform(X[:3] + 1)


@pytest.mark.xdist_group("executor_without_jit")
def test_scanpy_recipe_matches_and_excludes_self_among_duplicates(executor_without_jit):
    if not importlib.util.find_spec("scanpy"):
        pytest.skip("scanpy needs h5py, which has no wheel for Python 3.15")
    executor_without_jit.submit(assert_scanpy_graphs_match).result()


@pytest.mark.xdist_group("executor_without_jit")
def test_umap_recipe_matches_default_search(executor_without_jit):
    executor_without_jit.submit(assert_umap_graph_matches).result()


@pytest.mark.parametrize(
    ("sampler_path", "parameter", "name"),
    [
        ("under_sampling.CondensedNearestNeighbour", "n_neighbors", "KNeighborsClassifier"),
        ("under_sampling.OneSidedSelection", "n_neighbors", "KNeighborsClassifier"),
        ("under_sampling.NeighbourhoodCleaningRule", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.EditedNearestNeighbours", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.NearMiss", "n_neighbors", "NearestNeighbors"),
        ("over_sampling.SMOTE", "k_neighbors", "NearestNeighbors"),
        ("over_sampling.ADASYN", "n_neighbors", "NearestNeighbors"),
    ],
)
def test_imbalanced_learn_sampler_matches(sampler_path, parameter, name):
    pytest.importorskip("imblearn")  # see the Makefile
    sampler_class = pkgutil.resolve_name(f"imblearn.{sampler_path}")

    def resample(module):
        sampler = sampler_class(**{parameter: getattr(module, name)(n_neighbors=3)})
        if "random_state" in sampler.get_params():
            sampler.set_params(random_state=0)
        return sampler.fit_resample(X, LABELS)

    actual = resample(nk)
    assert len(actual[0]) != len(X)
    np.testing.assert_equal(actual, resample(neighbors))


@pytest.mark.filterwarnings("ignore:In column 'genotype'")
@pytest.mark.parametrize(
    "name",
    sorted(
        {*samples.ESTIMATORS, *samples.AUTO_MODELS, "kd-tree", "sparse", "hnsw", "ivfpq"}
        - {"regressor-device", "regressor-cv"}  # they need PyTorch, and trust in a splitter
    ),
)
def test_skops_needs_to_trust_only_public_class(name):
    path = samples.MODEL_DIRECTORY / "0.3.0" / f"{name}.nearkin"
    model = nk.load(path) if path.exists() else samples.SAMPLES[name]()
    content = skops.io.dumps(model)
    public_name = f"nearkin.{type(model).__name__}"
    assert skops.io.get_untrusted_types(data=content) == [public_name]
    restored = skops.io.loads(content, trusted=[public_name])
    assert samples.compute_answers(name, restored) == samples.compute_answers(name, model)
