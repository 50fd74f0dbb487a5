"""The GPU's code, on PyTorch's CPU device and on a GPU if there is one, against the CPU."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.indexes.gpu.index import DeviceIndex
from nearkin.indexes.store.segment import Segment
from tests import samples

torch = pytest.importorskip("torch", reason="needs PyTorch, from the 'gpu' extra")

from nearkin.indexes.gpu.candidates import _select_smallest  # noqa: E402
from nearkin.indexes.gpu.device import TorchDevice  # noqa: E402

METRICS = ["euclidean", "cosine", "inner_product"]


@pytest.fixture(params=["torch:cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield request.param
    torch.set_num_threads(threads)


@pytest.fixture
def cpu_batch_sizes(monkeypatch):
    """The sizes of the batches that a device's segments have handed to the ordinary search."""
    sizes, search = [], Segment.search

    def record_search(segment, queries, *arguments):
        if type(segment) is not Segment:
            sizes.append(queries.count)
        return search(segment, queries, *arguments)

    monkeypatch.setattr(Segment, "search", record_search)
    return sizes


def assert_same_bits(index, cpu_index, *arguments, **keywords):
    actual, expected = (
        index.search(*arguments, **keywords),
        cpu_index.search(*arguments, **keywords),
    )
    np.testing.assert_array_equal(actual.offsets, expected.offsets)
    np.testing.assert_array_equal(actual.ids, expected.ids)
    assert actual.distances.tobytes() == expected.distances.tobytes()


def create_indexes(rows, device, metric="euclidean"):
    return DeviceIndex(rows, metric=metric, device=device), nk.BruteForce(rows, metric=metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.int8, np.float16, ml_dtypes.bfloat16])
def test_compact_rows_match_cpu(rng, device, cpu_batch_sizes, metric, dtype):
    rows = rng.normal(0, 30, (600, 12)).astype(dtype)
    assert_same_bits(*create_indexes(rows, device, metric), rng.normal(0, 30, (20, 12)), 5)
    assert not cpu_batch_sizes


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("distribution", samples.DISTRIBUTIONS)
def test_search_equals_cpu(device, rng, distribution, metric):
    for count, feature_count, k in ((2500, 6, 3), (333, 70, 40)):
        rows, queries = samples.generate_rows_and_queries(distribution, rng, count, feature_count)
        assert_same_bits(*create_indexes(rows, device, metric), queries, k)


@pytest.mark.parametrize(
    "metric", ["sqeuclidean", "seuclidean", "mahalanobis", "correlation", "haversine"]
)
def test_related_metrics_equal_cpu(device, rng, cpu_batch_sizes, metric):
    rows, queries = samples.generate_rows_and_queries(
        "normal", rng, 900, 2 if metric == "haversine" else 6
    )
    rows, queries = np.sin(rows), np.sin(queries)
    assert_same_bits(*create_indexes(rows, device, metric), rows[:20] + 0.01, 5)
    assert not cpu_batch_sizes
    assert_same_bits(*create_indexes(rows, device, metric), queries, 5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1, 1e-140, 1e140])
def test_ordinary_queries_need_no_cpu_search_at_any_scale(
    device, rng, cpu_batch_sizes, metric, scale
):
    rows = rng.standard_normal((3000, 24))
    rows[7] *= 1e9
    rows = (rows + 1e7 * (metric == "euclidean")) * scale
    index, cpu_index = create_indexes(rows[:-50], device, metric)
    assert_same_bits(index, cpu_index, rows[-50:], 10)
    assert not cpu_batch_sizes
    if metric == "euclidean":
        exact = np.square((rows[-50:, None] - rows[:-50]) / scale).sum(axis=2)
        assert (index.query(rows[-50:], 10)[1] == exact.argsort(axis=1)[:, :10]).all()


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize(
    ("row_scale", "query_scale"),
    [(1e308, 1e308), (1e-320, 1e-320), (1e-200, 1e200), (1e200, 1e-200)],
)
def test_search_equals_cpu_at_float64_limits(device, rng, metric, row_scale, query_scale):
    rows, queries = rng.uniform(-1.7, 1.7, (300, 5)), rng.uniform(-1.7, 1.7, (20, 5))
    assert_same_bits(*create_indexes(rows * row_scale, device, metric), queries * query_scale, 4)


@pytest.fixture
def matmul():
    settings = torch.backends.mkldnn.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


def create_truncating_addmm(bits):
    """A product that cuts its factors to `bits` of mantissa, as reduced-precision hardware may."""
    addmm = torch.addmm

    def truncate(values):
        return (values.contiguous().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32)

    return lambda offsets, left, right, alpha: addmm(
        offsets, truncate(left), truncate(right), alpha=alpha
    )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("setting", "bits"), [("ieee", 23), ("tf32", 10), ("bf16", 7)])
def test_lower_bounds_hold_under_reduced_precision(rng, monkeypatch, matmul, metric, setting, bits):
    matmul.fp32_precision = setting
    monkeypatch.setattr(torch, "addmm", create_truncating_addmm(bits))
    # Two far clusters, each just about as wide as the product's error.
    centers = rng.standard_normal(8) * np.array([[1], [-1]])
    for spread in (2.0**-bits, 2.0 ** (-bits / 2), 1):
        rows = centers[np.arange(1540) % 2] + spread * rng.standard_normal((1540, 8))
        index, cpu_index = create_indexes(rows[40:], "torch:cpu", metric)
        with torch.autocast("cpu"):
            assert_same_bits(index, cpu_index, rows[:40], 5)


def test_ties_are_searched_on_cpu(device, rng, cpu_batch_sizes):
    rows = np.vstack([np.zeros((400, 4)), 5 + rng.random((400, 4))])
    queries = np.array([[0, 0, 0, 0.1], [5.5] * 4, [0.2, 0, 0, 0]])
    assert_same_bits(*create_indexes(rows, device), queries, 3)
    assert cpu_batch_sizes == [2]


@pytest.mark.parametrize("metric", METRICS)
def test_filters_and_radii_equal_cpu_on_streamed_blocks(
    device, rng, monkeypatch, cpu_batch_sizes, metric
):
    monkeypatch.setattr(TorchDevice, "get_free_bytes", lambda _: 2**22)
    can_cache = iter([True])  # for the first block alone
    monkeypatch.setattr(TorchDevice, "can_cache_block", lambda _: next(can_cache, False))
    rows, queries = rng.standard_normal((700, 9), np.float32), rng.standard_normal((300, 9))
    index, cpu_index = create_indexes(rows, device, metric)
    groups, mask = np.arange(700) // 500, rng.random(700) < 0.5
    assert_same_bits(index, cpu_index, None, 4)
    assert_same_bits(index, cpu_index, None, 4, groups=groups)
    assert_same_bits(
        index, cpu_index, queries, 4, mask=mask, groups=groups, query_groups=groups[-300:]
    )
    assert_same_bits(index, cpu_index, queries, 4, groups=groups * 0, query_groups=groups[-300:])
    assert not cpu_batch_sizes
    scan = index._store.segments[0]._scan
    assert len(scan.cached_blocks) == 1 < len(scan.row_slices)
    radii = cpu_index.query(queries, 300)[0][np.arange(300), np.arange(300) ** 4 // 300**3]
    assert_same_bits(index, cpu_index, queries, radius=radii)
    assert_same_bits(index, cpu_index, queries, 4, keep_ties=True)


def test_disk_rows_equal_cpu(device, rng, tmp_path, cpu_batch_sizes):
    rows, queries = rng.standard_normal((30_000, 16)), rng.standard_normal((20, 16))
    np.save(tmp_path / "rows.npy", rows)
    index = DeviceIndex(nk.DiskRows(tmp_path / "rows.npy", memory="4 MB"), device=device)
    assert index._store.disk_segment.block_size < len(rows) / 2
    assert_same_bits(index, nk.BruteForce(rows), queries, 5)
    assert not cpu_batch_sizes


def test_select_smallest_equals_sort(rng):
    keys = torch.tensor(rng.integers(500, size=(20, 1600)), dtype=torch.float32)
    for count in (1, 25, 26, 2000):
        best, columns = _select_smallest(keys, count)
        assert best.sort().values.equal(keys.sort().values[:, :count])
        assert keys.gather(1, columns).equal(best)
        assert all(len(set(row)) == len(row) for row in columns.tolist())


def test_updated_model_round_trips(device, rng, tmp_path):
    X, y, queries = rng.random((900, 5)), rng.integers(3, size=900), rng.random((30, 5))
    model, cpu_index = (
        nk.KNeighborsClassifier(weights="distance", device=name).fit(X[:800], y[:800])
        for name in (device, "cpu")
    )
    for estimator in (model, cpu_index):
        estimator.predict(queries)
        estimator.add(X[800:], y[800:])
        estimator.remove(np.arange(0, 900, 9))
    nk.save(model, path := tmp_path / "model")
    for copy in (model, pickle.loads(pickle.dumps(model)), nk.load(path), nk.load(path, mmap=True)):
        assert copy.index_.device == device
        assert (copy.predict_proba(queries) == cpu_index.predict_proba(queries)).all()
        assert (copy.predict_proba(None) == cpu_index.predict_proba(None)).all()


class DLPackArray:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


@pytest.mark.parametrize(
    "convert",
    [DLPackArray, torch.Tensor.bfloat16, torch.Tensor.requires_grad_],
    ids=["dlpack", "bfloat16", "gradient"],
)
def test_estimators_accept_tensors_and_dlpack_arrays(device, rng, convert):
    X = rng.integers(-99, 99, (200, 6)) / 4  # exact in bfloat16
    y = rng.random(200)
    expected = nk.KNeighborsRegressor(weights="distance").fit(X[9:], y[9:]).predict(X[:9])
    rows, queries = (
        convert(torch.tensor(values, device=device.removeprefix("torch:")))
        for values in (X[9:], X[:9])
    )
    for name in (device, "cpu"):
        model = nk.KNeighborsRegressor(weights="distance", device=name).fit(rows, y[9:])
        np.testing.assert_array_equal(model.predict(queries), expected)
    assert_same_bits(nk.KDTree(rows), nk.KDTree(X[9:]), queries, 3)


def test_load_without_device_warns_and_searches_on_cpu(rng, tmp_path):
    X = rng.random((300, 5))
    index, cpu_index = create_indexes(X, "torch:cpu")
    index.device = "cuda:99"
    nk.save(index, tmp_path / "model")
    with pytest.warns(UserWarning, match="Searching on the CPU instead"):
        assert_same_bits(nk.load(tmp_path / "model"), cpu_index, X, 3)


def test_fit_rejects_unsupported_options(rng):
    X = rng.random((30, 3))
    with pytest.raises(RuntimeError, match="device='cuda:99' is not available"):
        nk.NearestNeighbors(device="cuda:99").fit(X)
    for rows, parameters, message in [
        (X, {"device": "gpu"}, "'device' parameter must be"),
        (X, {"metric": "manhattan"}, "not 'manhattan'"),
        (X @ X.T, {"metric": "precomputed"}, "not 'precomputed'"),
        (sparse.csr_array(X), {}, "not sparse rows"),
        (X, {"algorithm": "kd_tree"}, "'auto' or 'brute'"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.NearestNeighbors(**{"device": "torch:cpu", **parameters}).fit(rows)


def test_missing_pytorch_names_extra():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from nearkin.indexes.gpu.index import DeviceIndex; DeviceIndex([[1.0]])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the 'gpu' extra" in result.stderr
