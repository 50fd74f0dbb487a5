"""Sample models that cover every saved class and every optional key of the file format.

`python -m tests.storage.samples release` saves them, with their answers, to tests/models/VERSION.
Run it once for each release, and never rewrite those files.
`python -m tests.storage.samples keys` records the key tree that the current code writes.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from scipy import sparse
from sklearn.model_selection import RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.auto.embedding_network import NetworkEmbedding
from nearkin.auto.embedding_trees import TreeEmbedding
from nearkin.indexes import Index
from tests.auto.embeddings import fit_with_embedding
from tests.samples import generate_messages

MODEL_DIRECTORY = Path(__file__).parent.parent / "models"
REMOVED_IDS = [2, 61]
USER_KEYED_PATHS = ("roles", "class_weight", "points", "min_efforts", "metric_params")


def generate_rows(row_count, feature_count, seed=0):
    """Return rows near a 4-dimensional subspace. The legacy generator's stream never changes."""
    basis = np.random.RandomState(feature_count).normal(size=(4, feature_count))
    rng = np.random.RandomState(seed)
    noise = 0.01 * rng.normal(size=(row_count, feature_count))
    return np.round(rng.normal(size=(row_count, 4)) @ basis + noise, 3).astype(np.float32)


def generate_frame(row_count, seed=0):
    """Return a table with a column of each role, a class column and a numeric target."""
    rng = np.random.RandomState(seed)
    area = rng.uniform(40, 200, row_count).round(1)
    genotype = rng.choice(["AA", "Aa", "aa"], row_count)
    price = area * 3 + 80 * (genotype == "Aa") + rng.normal(0, 20, row_count).round()
    grades = ["low", "medium", "high"]
    return pd.DataFrame(
        {
            "id": [f"r{seed}-{index}" for index in range(row_count)],
            "area": np.where(rng.rand(row_count) < 0.1, np.nan, area),
            "genotype": genotype,
            "district": rng.choice([f"d{index}" for index in range(40)], row_count),
            "grade": pd.Categorical(rng.choice(grades, row_count), grades, ordered=True),
            "garden": rng.rand(row_count) < 0.5,
            "sold": np.datetime64("2020-01-01") + rng.randint(0, 1500, row_count),
            "latitude": rng.uniform(50, 52, row_count).round(4),
            "longitude": rng.uniform(-1, 1, row_count).round(4),
            "agent": rng.choice([f"a{index}" for index in range(20)], row_count),
            "price": price,
            "tier": np.where(price > 400, "upper", "lower"),
        }
    )


X = generate_rows(64, 5)
LABELS = np.array(["ash", "elm", "oak"])[np.digitize(X[:, 0], [-0.7, 0.7])]
TARGETS = X[:, 1].astype(np.float64) * 2 + 1
FRAME = generate_frame(160)
FEATURES = FRAME.drop(columns=["id", "agent", "price", "tier"])


def update_model(model, *targets):
    model.add(X[60:], *(values[60:] for values in targets))
    model.remove(REMOVED_IDS)
    return model


def fit_estimator(estimator, *targets, **options):
    return update_model(estimator.fit(X[:60], *(y[:60] for y in targets), **options), *targets)


def build_index(index_class, **options):
    return update_model(index_class(X[:60], **options))


def open_disk_rows(rows):
    path = Path(tempfile.mkdtemp(), "rows.npy")
    np.save(path, rows)
    return nk.DiskRows(path, memory=2**24)


def build_approximate_index(index_class, on_disk=False, calibrate=False, copies=0, **options):
    rows = generate_rows(700, 8)
    rows = np.vstack([rows, *[rows[:400]] * copies])
    index = index_class(open_disk_rows(rows) if on_disk else rows, **options)
    if calibrate:
        index.calibrate(generate_rows(200, 8, seed=2), k=3)
    index.query(generate_rows(300, 8, seed=3), 3)
    return index


def build_keyed_index(convert_key, **options):
    index = nk.KeyedIndex(**options)
    index.upsert([convert_key(row) for row in range(60)], X[:60], groups=LABELS[:60])
    index.upsert([convert_key(row) for row in range(58, 62)], X[60:])
    index.remove([convert_key(REMOVED_IDS[0])])
    return index


def fit_table_model(target, **options):
    model = nk.TableModel.fit(FRAME[:150], target, id="id", **options)
    model.add(FRAME[150:])
    model.remove(["r0-2"])
    return model


def fit_auto_model(estimator, target, **options):
    estimator.fit(FEATURES[:150], FRAME[target][:150], **options).held_out_score()
    estimator.add(FEATURES[150:], FRAME[target][150:])
    estimator.remove(REMOVED_IDS)
    return estimator


EXACT_INDEXES = {
    "brute-force": partial(build_index, nk.BruteForce, metric="cosine"),
    "kd-tree": partial(build_index, nk.KDTree, leaf_size=4, p=3, w=[1, 2, 3, 4, 5]),
    "ball-tree": partial(build_index, nk.BallTree, leaf_size=4, metric="mahalanobis"),
    "weighted-tree": lambda: nk.KDTree(X, sample_weight=abs(TARGETS)),
    "seuclidean": partial(build_index, nk.BruteForce, metric="seuclidean"),
    "gower": partial(build_index, nk.BruteForce, metric="gower"),
    "nan-euclidean": partial(build_index, nk.BruteForce, metric="nan_euclidean"),
    "index": partial(build_index, Index, metric="canberra"),
    "sparse": lambda: nk.BruteForce(sparse.csr_array(np.maximum(X, 0)), metric="manhattan"),
    "disk": lambda: nk.BruteForce(open_disk_rows(X)),
    "device": lambda: fit_estimator(nk.NearestNeighbors(device="torch:cpu")).index_,
    "precomputed": lambda: nk.NearestNeighbors(metric="precomputed").fit(abs(X[:5])).index_,
}
APPROXIMATE_INDEXES = {
    "hnsw": partial(build_approximate_index, nk.HNSW),
    "hnsw-calibrated": partial(build_approximate_index, nk.HNSW, calibrate=True, lean=True),
    "hnsw-copies": partial(build_approximate_index, nk.HNSW, copies=1, breadth=40),
    "ivfpq": partial(build_approximate_index, nk.IVFPQ, metric="inner_product", recall=0.9),
    "ivfpq-disk": partial(build_approximate_index, nk.IVFPQ, on_disk=True, breadth=12),
    "ivfpq-codes": partial(build_approximate_index, nk.IVFPQ, rerank=False, breadth=12, bits=4),
    "lsh": partial(build_approximate_index, nk.LSH, metric="cosine", breadth=6),
    "lazy-hnsw": lambda: fit_estimator(nk.NearestNeighbors(recall=0.9)).index_,
}
KEYED_INDEXES = {
    "keyed-text": partial(build_keyed_index, "row {}".format, metric="cosine", recall=0.9),
    "keyed-integers": partial(build_keyed_index, int),
    "keyed-empty": lambda: nk.KeyedIndex("minkowski", metric_params={"p": 3}),
}
ESTIMATORS = {
    "classifier": lambda: fit_estimator(
        nk.KNeighborsClassifier(weights="distance", class_weight="balanced"),
        LABELS,
        sample_weight=1 + abs(TARGETS[:60]),
    ),
    "classifier-outputs": lambda: fit_estimator(
        nk.KNeighborsClassifier(recall=0.9), np.column_stack([TARGETS > 1, TARGETS > 2]) * 1
    ),
    "classifier-frame": lambda: nk.KNeighborsClassifier(class_weight={"ash": 2.0}).fit(
        pd.DataFrame(X, columns=list("abcde")), LABELS
    ),
    "regressor": lambda: fit_estimator(nk.KNeighborsRegressor(9, aggregate="linear"), TARGETS),
    "regressor-device": lambda: fit_estimator(nk.KNeighborsRegressor(device="torch:cpu"), TARGETS),
    "radius-classifier": lambda: fit_estimator(
        nk.RadiusNeighborsClassifier(2.5, outlier_label="most_frequent"), LABELS
    ),
    "radius-regressor": lambda: fit_estimator(nk.RadiusNeighborsRegressor(6.0), TARGETS),
    "nearest-neighbors": lambda: fit_estimator(nk.NearestNeighbors(metric="chebyshev")),
    "transformer": lambda: nk.KNeighborsTransformer(n_neighbors=3).fit(X),
    "radius-transformer": lambda: nk.RadiusNeighborsTransformer(radius=2.0).fit(X),
    "outlier-factor": lambda: fit_estimator(nk.LocalOutlierFactor(5, novelty=True)),
    "imputer": lambda: nk.KNNImputer(add_indicator=True).fit(np.where(X > 1.5, np.nan, X)),
    "kernel-density": lambda: nk.KernelDensity(bandwidth="scott").fit(
        X, sample_weight=abs(TARGETS)
    ),
    "dann": lambda: nk.DANNClassifier(3, neighborhood_size=20).fit(X, LABELS),
    "nca": lambda: nk.NeighborhoodComponentsAnalysis(2, max_iter=3).fit(X, LABELS),
    "condensed": lambda: nk.CondensedNearestNeighbors().fit(X, LABELS),
    "edited": lambda: nk.EditedNearestNeighbors().fit(X, LABELS),
    "classifier-cv": lambda: nk.KNeighborsClassifierCV([1, 3], scaling="rank", cv=3).fit(X, LABELS),
    "regressor-cv": lambda: nk.KNeighborsRegressorCV(
        [2, 4], scaling="robust", cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)
    ).fit(X, TARGETS),
}
SKLEARN_OBJECTS = {
    "pipeline": lambda: make_pipeline(StandardScaler(), nk.KNeighborsClassifier()).fit(X, LABELS),
    "centroids": lambda: nk.NearestCentroid().fit(X, LABELS),
}
AUTO_MODELS = {
    "auto-classifier": lambda: fit_auto_model(
        nk.AutoKNNClassifier(class_weight="balanced"), "tier", groups=FRAME.agent[:150]
    ),
    "auto-regressor": lambda: fit_auto_model(
        nk.AutoKNNRegressor(), "price", times=FRAME.sold[:150]
    ),
    "auto-text": lambda: nk.AutoKNNClassifier().fit(*generate_messages(40)),
    "auto-network": lambda: fit_with_embedding(nk.AutoKNNClassifier(), NetworkEmbedding, X, LABELS),
    "auto-trees": lambda: fit_with_embedding(nk.AutoKNNRegressor(), TreeEmbedding, X, TARGETS),
    "auto-sparse": lambda: nk.AutoKNNClassifier().fit(sparse.csr_array(np.maximum(X, 0)), LABELS),
}
TABLE_MODELS = {
    "table-classifier": partial(fit_table_model, "tier", group="agent", ignore=["price"]),
    "table-regressor": partial(fit_table_model, "price", time="sold", ignore=["tier"]),
}
FAMILIES = {
    "exact": EXACT_INDEXES,
    "approximate": APPROXIMATE_INDEXES,
    "keyed": KEYED_INDEXES,
    "estimators": ESTIMATORS,
    "sklearn": SKLEARN_OBJECTS,
    "auto": AUTO_MODELS,
    "table": TABLE_MODELS,
}
SAMPLES = {name: build for family in FAMILIES.values() for name, build in family.items()}


def generate_queries(name, model):
    if name in TABLE_MODELS:
        return generate_frame(8, seed=1).drop(columns=["price", "tier"])
    if name == "auto-text":
        return generate_messages(8, seed=1)[0]
    if name in ("auto-classifier", "auto-regressor"):
        return generate_frame(8, seed=1)[FEATURES.columns]
    queries = generate_rows(8, 8 if name.startswith(("hnsw", "ivfpq", "lsh")) else 5, seed=1)
    if name == "auto-sparse":
        return sparse.csr_array(np.maximum(queries, 0))
    if hasattr(model, "feature_names_in_"):
        return pd.DataFrame(queries, columns=model.feature_names_in_)
    return abs(queries) if name == "precomputed" else queries


def compute_answers(name, model):
    """Return the results of each public query method that `model` has, as JSON values."""
    queries = generate_queries(name, model)
    if name in TABLE_MODELS:
        return model.predict(queries).to_dict(as_series=False)
    if hasattr(model, "sample_indices_"):
        return {"sample_indices": model.sample_indices_.tolist()}
    if name == "weighted-tree":
        return {"kernel_density": model.kernel_density(queries, 1).tolist()}
    if hasattr(model, "query"):
        distances, ids = model.query(queries, 3)
        return {"distances": distances.tolist(), "ids": ids.tolist()}
    if name == "kernel-density":
        return {"score_samples": model.score_samples(queries).tolist()}
    if name == "imputer":
        return {"transform": model.transform(np.where(queries > 1, np.nan, queries)).tolist()}
    if name == "outlier-factor":
        return {"decision_function": model.decision_function(queries).tolist()}
    if hasattr(model, "transform"):
        return {"transform": sparse.csr_array(model.transform(queries)).toarray().tolist()}
    methods = ("predict", "predict_proba", "predict_interval", "kneighbors", "unusual")
    return {
        method: np.asarray(getattr(model, method)(queries)).tolist()
        for method in methods
        if hasattr(model, method)
    }


def collect_keys(value, path=""):
    """Yield the path of each class name and each dict key in a manifest value."""
    match value:
        case {"object": [class_name, state]}:
            yield from collect_keys(state, f"{path}<{class_name}>")
        case {"dict": pairs}:
            for key, item in pairs:
                child_path = f"{path}.{'*' if path.endswith(USER_KEYED_PATHS) else key}"
                yield child_path
                yield from collect_keys(item, child_path)
        case list(items) | {"tuple": items}:
            for item in items:
                yield from collect_keys(item, f"{path}[]")


def read_keys(path):
    """Return the key paths of a model file, each relative to its innermost class."""
    manifest = json.loads(load_file(path)["manifest"].tobytes())
    return {key[key.rindex("<") :] for key in collect_keys(manifest["model"])}


def compute_family_keys(family, directory):
    """Return the sorted key paths that the samples of `family` have when saved now."""
    keys = set()
    for name, build in FAMILIES[family].items():
        nk.save(model := build(), path := Path(directory, name))
        class_prefix = f"<{type(model).__name__}>"
        prefixes = {"estimators": class_prefix, "keyed": class_prefix, "sklearn": "<sklearn."}
        prefix = prefixes.get(family, "")
        keys |= {key for key in read_keys(path) if key.startswith(prefix)}
    return sorted(keys)


def record_release():
    directory = MODEL_DIRECTORY / nk.__version__
    directory.mkdir(exist_ok=True)
    answers = {}
    for name, build in SAMPLES.items():
        nk.save(build(), path := directory / f"{name}.nearkin")
        answers[name] = compute_answers(name, nk.load(path))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in answers.items()]
    (directory / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_keys(*families):
    for family in families or FAMILIES:
        with tempfile.TemporaryDirectory() as directory:
            keys = compute_family_keys(family, directory)
        (MODEL_DIRECTORY / "keys" / f"{family}.txt").write_text("\n".join(keys) + "\n")


if __name__ == "__main__":
    {"release": record_release, "keys": record_keys}[sys.argv[1]](*sys.argv[2:])
