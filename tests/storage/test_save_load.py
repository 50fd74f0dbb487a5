"""Saving and loading: every model comes back whole, and a write is all or nothing."""

import errno
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from scipy import sparse
from sklearn import model_selection
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.metrics import DistanceMetric
from sklearn.pipeline import make_pipeline

import nearkin as nk
from nearkin.indexes import Index
from nearkin.metrics import METRIC_NAMES
from nearkin.storage import editing
from nearkin.utils.filesystem import write_atomically
from nearkin.utils.state import FORMAT_VERSION

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and POSIX permissions")
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nearkin"


def save_and_load(model, path):
    nk.save(model, path)
    return [nk.load(path), nk.load(str(path), mmap=True)]


def start_child(target_function, *args):
    child = multiprocessing.get_context("fork").Process(target=target_function, args=args)
    child.start()
    return child


@pytest.mark.parametrize(
    ("metric", "parameters"),
    [
        *((name, {}) for name in sorted(METRIC_NAMES - {"precomputed", "pyfunc"})),
        ("minkowski", {"p": 2.5, "w": [1, 3]}),
        ("minkowski", {"p": np.inf, "w": [1, 0]}),
        ("nan_euclidean", {"missing_values": 0}),
        ("gower", {"categorical": [1], "min_overlap": 1}),
    ],
)
def test_load_restores_estimated_metric_parameters(rng, path, metric, parameters):
    rows = rng.integers(0, 9, (50, 2)) * (2 if metric == "bit_hamming" else 1 / 8)
    index = Index(rows[:40] / 2, metric=metric, **parameters)
    index.add(rows[40:45])
    index.remove([3, 41])
    for copy in save_and_load(index, path):
        np.testing.assert_array_equal(copy.data, index.data)
        np.testing.assert_array_equal(
            copy.search(rows, 4).distances, index.search(rows, 4).distances
        )
        assert copy.add(rows[45:]).tolist() == [45, 46, 47, 48, 49]


@pytest.mark.parametrize(
    ("index_class", "convert"),
    [
        (nk.KDTree, np.float32),
        (nk.BallTree, np.uint8),
        (nk.BruteForce, np.float64),
        (nk.BruteForce, sparse.csr_array),
    ],
)
def test_index_round_trip(rng, path, index_class, convert):
    rows = convert(rng.integers(0, 3, (3000, 4)))  # so repeats are merged
    index = index_class(rows, 7, "cosine", n_jobs=1)
    expected = index.query(None, 3)
    for copy in save_and_load(index, path):
        assert (type(copy), copy.leaf_size, copy.n_jobs) == (index_class, 7, 1)
        np.testing.assert_array_equal(copy.query(None, 3), expected)


ESTIMATORS = [
    nk.KNeighborsClassifier(np.int64(3), weights="tricube", class_weight={0: 2, np.int64(1): 1}),
    nk.KNeighborsClassifier(metric="mahalanobis", metric_params={"V": pd.DataFrame(np.eye(3))}),
    nk.KNeighborsClassifier(metric=DistanceMetric.get_metric("minkowski", p=3)),
    nk.KNeighborsRegressor(aggregate="linear", p=np.inf, algorithm="ball_tree"),
    nk.RadiusNeighborsClassifier(0.3, outlier_label=1),
    nk.RadiusNeighborsRegressor(2),
    nk.NearestNeighbors(),
    nk.KNeighborsTransformer(),
    nk.RadiusNeighborsTransformer(),
    nk.DANNClassifier(neighborhood_size=20),
    nk.EditedNearestNeighbors(),
    nk.CondensedNearestNeighbors(),
    nk.KNeighborsClassifierCV(range(1, 4), cv="loo"),
    nk.KNeighborsClassifierCV([3], cv=model_selection.RepeatedKFold(n_splits=2, n_repeats=2)),
    *(
        nk.KNeighborsRegressorCV([2, 3], scaling=name, cv=model_selection.KFold(2, shuffle=True))
        for name in ("standard", "minmax", "robust", "rank")
    ),
]


@pytest.mark.parametrize("template", ESTIMATORS, ids=lambda model: type(model).__name__)
def test_estimator_round_trip(rng, path, template):
    X, y = pd.DataFrame(rng.random((60, 3)), columns=list("abc")), np.arange(60) % 2
    with pytest.raises(NotFittedError):
        nk.save(template, path)
    model = clone(template).fit(X, y)
    for copy in save_and_load(model, path):
        assert type(copy) is type(model)
        public = list_fitted_attributes(model)
        assert public == list_fitted_attributes(copy)
        for name in set(public) - {"index_", "best_estimator_", "effective_metric_"}:
            np.testing.assert_equal(
                *(to_comparable(getattr(estimator, name)) for estimator in (copy, model))
            )
        np.testing.assert_equal(get_comparable_parameters(copy), get_comparable_parameters(model))
        for method in ("predict", "predict_proba", "kneighbors", "transform"):
            if hasattr(model, method):
                np.testing.assert_equal(
                    *(to_comparable(getattr(estimator, method)(X)) for estimator in (copy, model))
                )
        clone(copy).fit(X, y)


def list_fitted_attributes(model):
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    return [name for name in names if hasattr(model, name)]


def get_comparable_parameters(model):
    """Metric objects and frames come back as their equivalents, and splitters have no ==."""
    parameters = model.get_params() | {"cv": repr(getattr(model, "cv", None))}
    return {name: value for name, value in parameters.items() if not name.startswith("metric")}


def to_comparable(value):
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    return value.toarray() if sparse.issparse(value) else np.asarray(value).tolist()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é", "", "猫"]),
        np.array(["a", "b", "\0"], object),
        np.array([True, False, True]),
        np.array([2**64 - 1, 0, 5], np.uint64),
        np.array([1, 2, 3], np.float32),
        np.array(["2020-01-01", "1999-12-31", "2020-01-02"], "M8[D]"),
        np.array([["a", "x"], ["b", "x"], ["c", "y"]]),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_load_preserves_label_dtype(path, labels):
    for copy in save_and_load(nk.KNeighborsClassifier(1).fit(np.eye(3), labels), path):
        np.testing.assert_array_equal(copy.predict(np.eye(3)), labels, strict=True)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_precomputed_and_scaled_sparse_models_round_trip(rng, path, convert):
    table, y = convert(rng.random((30, 30))), rng.random(30).astype(np.float32)
    for model in (
        nk.KNeighborsRegressor(metric="precomputed"),
        nk.KNeighborsRegressorCV([2], scaling="minmax", cv=2),
        nk.KNeighborsRegressorCV([2], scaling="robust", cv=2),
    ):
        for copy in save_and_load(model.fit(table, y), path):
            np.testing.assert_array_equal(copy.predict(table), model.predict(table), strict=True)


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
def test_file_excludes_removed_row(rng, path, metric):
    X, weights = rng.random((100, 3)), rng.random(100)
    for model, y in (
        (nk.KNeighborsClassifier(metric=metric), np.array(["common"] * 99 + ["secret"])),
        (nk.KNeighborsRegressor(metric=metric, aggregate="linear"), rng.random(100)),
    ):
        row_bytes = [X[99].tobytes(), y[99].tobytes(), weights[99].tobytes()]
        nk.save(model.fit(X, y, weights), path)
        assert all(value in path.read_bytes() for value in row_bytes)
        with editing(path) as edited:
            edited.remove([99])
        assert not any(value in path.read_bytes() for value in row_bytes)


def test_save_rejects_callables_and_foreign_classes(path):
    class Subclass(nk.KNeighborsClassifier):
        pass

    X, y = np.eye(3), [0, 1, 1]
    for model, message in (
        (nk.KNeighborsClassifier(1, weights=np.exp), r"weights is the Python callable"),
        (nk.KNeighborsClassifier(1, metric=lambda a, b: 1.0), "Python callable"),
        (make_pipeline(PCA(), nk.KNeighborsClassifier()), "sklearn.decomposition.*PCA"),
        (Subclass(), "Subclass"),
    ):
        with pytest.raises(TypeError, match=message):
            nk.save(model.fit(X, y), path)
    with pytest.raises(ValueError, match="Python callable"):
        nk.save(nk.BruteForce(X, metric=lambda a, b: 1.0), path)
    assert not list(path.parent.iterdir())


def test_save_keeps_old_file_if_new_state_would_not_load(path, monkeypatch):
    nk.save(index := nk.BruteForce(np.eye(3)), path)
    content = path.read_bytes()
    corrupt_state = index.get_state() | {"present": np.ones(2, np.bool_)}
    monkeypatch.setattr(nk.BruteForce, "get_state", lambda self: corrupt_state)
    with pytest.raises(nk.ModelFileError, match="would not load"):
        nk.save(index, path)
    assert path.read_bytes() == content


def test_file_is_valid_safetensors(path):
    nk.save(nk.KDTree(np.eye(3)), path)
    with safe_open(path, "np") as file:
        assert (
            file.metadata().items() >= {"format": "nearkin", "version": str(FORMAT_VERSION)}.items()
        )
        (name,) = (name for name in file.keys() if name.endswith(".rows"))  # noqa: SIM118
        np.testing.assert_array_equal(file.get_tensor(name), np.eye(3))


def test_load_with_mmap_does_not_copy_rows(rng, path):
    rows = rng.random((4000, 256), np.float32)
    nk.save(nk.KNeighborsClassifier().fit(rows, np.arange(4000) % 2), path)
    expected = nk.load(path).predict(rows[:1])
    tracemalloc.start()
    model = nk.load(path, mmap=True)
    assert model.predict(rows[:1]) == expected
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 8
    if os.name == "posix":  # the old file lives on until it is unmapped
        nk.save(nk.BruteForce(rows[:1]), path)
        assert model.predict(rows[:1]) == expected


def test_loading_an_index_does_not_import_scikit_learn(path):
    nk.save(nk.BruteForce(np.eye(3)), path)
    script = f"import nearkin, sys; nearkin.load({str(path)!r}); sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def _add_rows(path, label):
    for _ in range(5):
        with editing(path) as model:
            model.add([[label, 0]], [label])


@posix
@forks
def test_concurrent_editing_loses_no_rows(path):
    nk.save(nk.KNeighborsClassifier(1).fit([[0, 0]], [0]), path)
    (link := path.with_name("link")).symlink_to(path)
    for child in [
        start_child(_add_rows, alias, label) for label, alias in enumerate([path, link, path], 1)
    ]:
        child.join()
    assert np.bincount(nk.load(path).index_.data[:, 0].astype(int)).tolist() == [1, 5, 5, 5]
    assert link.is_symlink()


def _kill_self_while_writing(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)


def _save_with_file_size_limit(path):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(OSError, match=path.name):
        nk.save(nk.BruteForce(np.eye(100)), path)


@posix
@forks
def test_kill_or_full_disk_preserves_old_file(path):
    nk.save(index := nk.BruteForce(np.eye(3)), path)
    before, files = path.read_bytes(), set(path.parent.iterdir())
    for target_function, status in (
        (_kill_self_while_writing, -signal.SIGKILL),
        (_save_with_file_size_limit, 0),
    ):
        (child := start_child(target_function, path)).join()
        assert (child.exitcode, path.read_bytes()) == (status, before)
    with pytest.raises(KeyError), editing(path) as model:
        model.remove(model.add(np.eye(3)) + 1)
    assert path.read_bytes() == before
    nk.save(index, path)
    assert set(path.parent.iterdir()) == files


@posix
def test_save_preserves_mode_and_rejects_invalid_paths(path):
    (reference_path := path.with_name("usual")).touch()
    nk.save(index := nk.BruteForce(np.eye(3)), path)
    assert path.stat().st_mode == reference_path.stat().st_mode
    path.chmod(0o640)
    nk.save(index, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    os.mkfifo(pipe := path.with_name("pipe"))
    with write_atomically(pipe) as written:
        assert written == pipe
    with pytest.raises(OSError, match="not a regular file"):
        nk.save(index, pipe)
    assert pipe.is_fifo()
    for bad, code in ((path.parent, errno.EISDIR), (path.parent / "no" / "model", errno.ENOENT)):
        with pytest.raises(OSError, match=bad.name) as caught:
            nk.save(index, bad)
        assert caught.value.errno == code
    nk.save(index, long := path.with_name("é" * 127))
    assert len(nk.load(long)) == 3


def test_writers_remove_lock_file(tmp_path):
    path = tmp_path / "alone.nearkin"
    nk.save(nk.KNeighborsClassifier(1).fit([[0], [1]], [0, 1]), path)
    with editing(path) as model:
        nk.save(model, path)
        assert (tmp_path / ".alone.nearkin.lock").exists()
    with pytest.raises(FileNotFoundError), editing(tmp_path / "absent.nearkin"):
        pass
    assert list(tmp_path.iterdir()) == [path]
