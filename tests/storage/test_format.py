"""The earliest files of format version 1 open, and `load` rejects damaged files."""

import contextlib
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import sparse

import nearkin as nk
from nearkin.storage import container

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
X = np.column_stack([np.arange(24) % 5, np.arange(24) % 7 / 2, np.arange(24) ** 2 % 11])
LABELS, TARGETS = np.array(["ash", "elm", "oak"])[np.arange(24) % 3], np.arange(24) / 4
QUERIES = X[::4] + np.array([0.3, 0.11, 0.07])


def update_model(model, *y):
    model.add(X[20:], *(values[20:] for values in y))
    model.remove([2, 21])
    return model


# Each was saved as tests/models/v1-NAME.nearkin. Those files must never be written again.
VERSION_1 = {
    "kd-tree": lambda: update_model(nk.KDTree(X[:20], 4, "minkowski", p=3, w=[1, 2, 3])),
    "ball-tree": lambda: update_model(nk.BallTree(X[:20], 4, "mahalanobis")),
    "sparse": lambda: update_model(nk.BruteForce(sparse.csr_array(X[:20]), metric="cosine")),
    "precomputed": lambda: nk.NearestNeighbors(n_neighbors=3, metric="precomputed").fit(X[:3]),
    "classifier": lambda: update_model(
        nk.KNeighborsClassifier(weights="distance", metric="gower", class_weight="balanced").fit(
            X[:20], LABELS[:20], TARGETS[:20]
        ),
        LABELS,
    ),
    "radius": lambda: update_model(
        nk.RadiusNeighborsRegressor(2, metric="seuclidean").fit(X[:20], TARGETS[:20]), TARGETS
    ),
    "dann": lambda: nk.DANNClassifier(3, neighborhood_size=12).fit(X, LABELS.astype(object)),
    "tuned": lambda: nk.KNeighborsRegressorCV([2, 4], scaling="standard", cv=2).fit(X, TARGETS),
    "edited": lambda: nk.EditedNearestNeighbors().fit(X, LABELS),
}


def compute_answers(model):
    for method in ("predict_proba", "predict", "kneighbors"):
        if hasattr(model, method):
            return getattr(model, method)(QUERIES)
    return model.query(QUERIES, 3) if hasattr(model, "query") else model.sample_indices_


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_files_open(name):
    model, fresh = nk.load(MODEL_DIRECTORY / f"v1-{name}.nearkin"), VERSION_1[name]()
    assert type(model) is type(fresh)
    np.testing.assert_allclose(compute_answers(model), compute_answers(fresh), rtol=1e-12)


@pytest.mark.parametrize("name", ["HNSW", "IVFPQ", "LSH"])
@pytest.mark.parametrize("mmap", [False, True])
def test_version_1_approximate_indexes_answer_as_recorded(name, mmap):
    path = MODEL_DIRECTORY / f"v1-{name.lower()}.nearkin"
    index, recorded = nk.load(path, mmap=mmap), json.loads(path.with_suffix(".json").read_text())
    assert type(index) is getattr(nk, name)
    assert "structure" in index.get_state()["segments"][0]
    queries = np.array(recorded["queries"])
    distances, ids = index.query(queries, 3)
    assert ids.tolist() == recorded["ids"]
    np.testing.assert_allclose(distances, recorded["distances"], rtol=1e-6)
    offsets = index.rows_of(ids.ravel()).reshape(*ids.shape, -1) - queries[:, None]
    np.testing.assert_allclose(distances, np.linalg.norm(offsets, axis=2), rtol=1e-6)


def test_load_detects_each_truncation_and_flipped_bit(tmp_path):
    path = tmp_path / "model"
    nk.save(nk.BruteForce(X[:2]), path)
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset])
        with pytest.raises(nk.ModelFileError, match="truncated" if offset > 9 else None):
            nk.load(path, mmap=offset % 2)
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :]
        )
        with pytest.raises(nk.ModelFileError):
            nk.load(path, mmap=offset % 2)


def test_load_error_names_cause(tmp_path):
    content, path = (MODEL_DIRECTORY / "v1-kd-tree.nearkin").read_bytes(), tmp_path / "model"
    save_file({"weight": X}, path)
    for damaged, message in (
        (path.read_bytes(), "not a nearkin model"),
        (pickle.dumps(X), "not a nearkin model"),
        (b"a,b\n1,2\n" * 9, "not a nearkin model"),
        (b"", "empty"),
        (content + b"\n", "damaged"),
        (content[:-1] + b"?", "checksum"),
        (content.replace(b'"version":"1"', b'"version":"9"'), "newer nearkin"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(nk.ModelFileError, match=f"model'.*{message}"):
            nk.load(path)


def read_manifest(name):
    tensors = container.read_tensors(MODEL_DIRECTORY / f"v1-{name}.nearkin", mapped=False)
    return json.loads(tensors.pop("manifest").tobytes()), tensors


def write_manifest(manifest, tensors, path):
    """With a valid checksum, so that only the checks of the state can reject it."""
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    container.write_tensors(tensors | {"manifest": text}, path, path)


@pytest.mark.parametrize("name", ["os.system", "load", "Neighbors", "ModelFileError", "__class__"])
def test_load_rejects_unknown_type_name(tmp_path, name):
    write_manifest({"model": {"object": [name, {"dict": []}]}}, {}, tmp_path / "model")
    with pytest.raises(nk.ModelFileError, match="does not know"):
        nk.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "key_suffix", "value"),
    [
        ("classifier", "codes", 3),
        ("classifier", "codes", -1),
        ("classifier", "row_weights", np.nan),
        ("classifier", "present", False),
        ("kd-tree", "ids", 1),
        ("kd-tree", "ids", 24),
        ("kd-tree", "rows", np.nan),
        ("kd-tree", "scales", -1),
        ("ball-tree", "matrix", 1.7e308),
        ("sparse", "rows", -5),
        ("radius", "values", np.inf),
    ],
)
def test_load_rejects_out_of_range_values(tmp_path, name, key_suffix, value):
    manifest, tensors = read_manifest(name)
    for key, tensor in tensors.items():
        if key.endswith(key_suffix):
            tensor.flat[0] = value
    write_manifest(manifest, tensors, tmp_path / "model")
    with pytest.raises(nk.ModelFileError, match="inconsistent"):
        nk.load(tmp_path / "model")


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    0.5,
    "",
    "cosine",
    [],
    [[]],
    {"dict": []},
    {"float": "nan"},
]


def iterate_entries(value):
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from iterate_entries(value[key])


def mutate(rng, manifest, tensors):
    if rng.random() < 0.5:
        entries = list(iterate_entries(manifest))
        (parent, key), (source, other) = (
            entries[offset] for offset in rng.integers(len(entries), size=2)
        )
        choices = [*INVALID_VALUES, *[json.loads(json.dumps(source[other]))] * 4]
        parent[key] = choices[rng.integers(len(choices))]
        return
    name = rng.choice(list(tensors))
    tensor, corrupted = tensors[name], tensors[name].copy()
    corrupted.reshape(-1).view(np.uint8)[rng.integers(corrupted.nbytes)] = rng.integers(256)
    choices = [corrupted] * 4 + [tensor[1:], tensor[::-1], tensor.T, tensor[None], tensor[:0]]
    choices += [tensor.ravel(), tensor.view(np.uint8), (tensor > 0).astype(np.float32)]
    tensors[name] = np.ascontiguousarray(choices[rng.integers(len(choices))])


@pytest.mark.parametrize("name", VERSION_1)
def test_load_of_mutated_state_raises_or_succeeds_safely(rng, tmp_path, name):
    rejected_count, trial_count = 0, 150
    for trial in range(trial_count):
        manifest, tensors = read_manifest(name)
        mutate(rng, manifest, tensors)
        write_manifest(manifest, tensors, tmp_path / f"{trial}")
        with warnings.catch_warnings(action="ignore"):
            try:
                model = nk.load(tmp_path / f"{trial}", mmap=trial % 2)
            except nk.ModelFileError:
                rejected_count += 1
                continue
            with contextlib.suppress(ValueError, TypeError):  # such as k beyond the rows
                compute_answers(model)
    assert trial_count / 4 < rejected_count < trial_count


def test_save_rejects_distributed_model(tmp_path):
    distributed = pytest.importorskip("nearkin.distributed")
    with pytest.raises(TypeError, match="on the workers") as raised:
        nk.save(distributed.KNeighborsClassifier(), tmp_path / "model")
    assert "pickle" not in str(raised.value)
