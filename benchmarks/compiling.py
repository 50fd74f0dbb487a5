"""Run one entry point, and print the CPU seconds of the whole process."""

import sys
import time
from pathlib import Path

import numpy as np

import nearkin as nk

DATA_DIRECTORY = Path(__file__).parent.parent / "examples" / "data"
TABLE_PATH = DATA_DIRECTORY / "penguins.csv"
NEW_ROWS_PATH = DATA_DIRECTORY / "new_penguins.csv"


def generate_data(row_count, feature_count, query_count):
    """Return rows, labels and queries."""
    scales = np.arange(1, feature_count + 1) ** -0.7
    X = np.random.default_rng(0).standard_normal((row_count, feature_count)) * scales
    return X, np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5]), X[:query_count]


def run_predict(model, *shape):
    X, y, queries = generate_data(*shape)
    model.fit(X, y).predict(queries)


def run_query(index_class, *shape, **options):
    X, _, queries = generate_data(*shape)
    index_class(X, **options).query(queries, 10)


def run_iris():
    from sklearn.datasets import load_iris

    X, y = load_iris(return_X_y=True)
    nk.KNeighborsClassifier().fit(X, y).predict(X)


def run_service():
    X, _, queries = generate_data(20_000, 64, 300)
    index = nk.BruteForce(X.astype(np.float32), metric="cosine")
    index.query(queries[0], 10)
    index.query(queries, 2000)
    index.query(queries, 10, mask=X[:, 0] > 0)
    index.query_radius(queries, 0.3, return_distance=True, sort_results=True)


def run_sparse():
    from scipy import sparse

    X = sparse.random_array((5000, 5000), density=0.005, format="csr", rng=0)
    nk.BruteForce(X, metric="cosine").query(X[:500], 10)


def run_specialized_estimators():
    X, y, queries = generate_data(1000, 8, 200)
    nk.LocalOutlierFactor().fit_predict(X)
    nk.KernelDensity().fit(X).score_samples(queries)
    nk.KNNImputer().fit_transform(np.where(X > 0.8, np.nan, X))
    nk.NeighborhoodComponentsAnalysis(max_iter=5).fit(X, y)


def run_text(model):
    import polars as pl

    X, y, _ = generate_data(600, 8, 0)
    words = np.char.add(list("abcdefgh"), (10 * X).astype(int).astype(str))
    table = pl.DataFrame({"text": [" ".join(row) for row in words]})
    model.set_params(roles={"text": "text"}).fit(table, y).predict(table[:100])


def run_commands(*commands):
    from nearkin.cli import app

    for arguments in commands:
        assert not app(list(map(str, arguments)), standalone_mode=False)


FIT_ARGUMENTS = ("fit", TABLE_PATH, "--target=species", "-o", "model")
# The working directory holds the model that FIT_ARGUMENTS write.
ENTRY_POINTS = {
    "`KNeighborsClassifier`, iris": run_iris,
    "`KNeighborsClassifier`, 512 features": lambda: run_predict(
        nk.KNeighborsClassifier(), 10_000, 512, 2000
    ),
    "`RadiusNeighborsRegressor`, 3 features": lambda: run_predict(
        nk.RadiusNeighborsRegressor(0.1), 50_000, 3, 5000
    ),
    "`BallTree`, Canberra": lambda: run_query(nk.BallTree, 10_000, 3, 500, metric="canberra"),
    "`BruteForce`: large k, filter, radius": run_service,
    "`BruteForce`, sparse": run_sparse,
    "`HNSW`": lambda: run_query(nk.HNSW, 5000, 64, 500),
    "`IVFPQ`": lambda: run_query(nk.IVFPQ, 5000, 64, 500),
    "`LSH`": lambda: run_query(nk.LSH, 5000, 64, 500),
    "Outliers, density, imputation and NCA": run_specialized_estimators,
    "`KNeighborsClassifierCV`": lambda: run_predict(nk.KNeighborsClassifierCV(), 2000, 20, 500),
    "`AutoKNNClassifier`": lambda: run_predict(nk.AutoKNNClassifier(random_state=0), 2000, 20, 500),
    "`AutoKNNRegressor`, text": lambda: run_text(nk.AutoKNNRegressor(random_state=0)),
    "`nearkin fit --report`": lambda: run_commands((*FIT_ARGUMENTS, "--report=report.html")),
    "`nearkin predict`": lambda: run_commands(("predict", "model", NEW_ROWS_PATH)),
    "`nearkin` explain, score, audit, add, remove and info": lambda: run_commands(
        ("explain", "model", NEW_ROWS_PATH, "--row=P107"),
        ("score", "model", NEW_ROWS_PATH),
        ("audit", "model"),
        ("add", "model", NEW_ROWS_PATH, "--replace"),
        ("remove", "model", "P001"),
        ("info", "model"),
    ),
    "`nearkin` neighbors, outliers and impute": lambda: run_commands(
        *((command, TABLE_PATH) for command in ("neighbors", "outliers", "impute"))
    ),
}

if __name__ == "__main__":
    ENTRY_POINTS[sys.argv[1]]()
    print(f"\n{time.process_time()}")
