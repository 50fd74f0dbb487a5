"""Check that results equal scikit-learn's, and time four implementations of k-NN."""

import itertools
import math
import statistics
import warnings
from functools import partial

import numpy as np
from common import create_figure, create_parser, measure_seconds, save_figure
from sklearn import neighbors
from sklearn.model_selection import GridSearchCV

import nearkin as nk

output_directory = create_parser(__doc__).parse_args().figures
warnings.filterwarnings("ignore", "Mind that for 0 < p < 1")  # scikit-learn's note on p = 0.5
rng = np.random.default_rng(0)
X = rng.normal(size=(240, 4))
queries = rng.normal(size=(60, 4))
labels = rng.integers(3, size=240)
targets = rng.normal(size=240)


def fit_both(name, y, **parameters):
    return (getattr(library, name)(**parameters).fit(X, y) for library in (nk, neighbors))


metrics = [{"p": p} for p in (0.5, 1, 1.5, 2, 3)] + [{"metric": "chebyshev"}, {"metric": "cosine"}]
settings = list(itertools.product(metrics, ("uniform", "distance"), (1, 4, 9)))
matching_count = 0
differences = []
for metric, weights, k in settings:
    model, reference = fit_both(
        "KNeighborsClassifier", labels, n_neighbors=k, weights=weights, **metric
    )
    distances, ids = model.kneighbors(queries)
    sklearn_distances, sklearn_ids = reference.kneighbors(queries)
    if (ids == sklearn_ids).all() and (model.predict(queries) == reference.predict(queries)).all():
        matching_count += 1
    probability_differences = model.predict_proba(queries) - reference.predict_proba(queries)
    model, reference = fit_both(
        "KNeighborsRegressor", targets, n_neighbors=k, weights=weights, **metric
    )
    prediction_differences = model.predict(queries) - reference.predict(queries)
    differences.append(
        [
            np.abs(values).max()
            for values in (
                distances - sklearn_distances,
                probability_differences,
                prediction_differences,
            )
        ]
    )
print(f"Same neighbours and labels in {matching_count} of {len(settings)} settings.")
print(
    "Largest differences: distance {:.0e}, probability {:.0e}, regression {:.0e}".format(
        *np.max(differences, 0)
    )
)

rows = nk.datasets.uniform_cube(100_000, 3)
same_tree = np.array_equal(
    *(library.KDTree(rows).query(rows[:500] / 2, 5)[1] for library in (nk, neighbors))
)
print(f"Same neighbours from the two KD-trees on 100,000 rows: {same_tree}")

k_values = range(1, 16, 2)
model = nk.KNeighborsClassifierCV(k_values, weights="uniform", metric="euclidean").fit(X, labels)
reference = GridSearchCV(neighbors.KNeighborsClassifier(), {"n_neighbors": k_values}).fit(X, labels)
folds = [f"split{fold}_test_score" for fold in range(5)]
same_folds = all(np.allclose(model.cv_results_[key], reference.cv_results_[key]) for key in folds)
print(f"Same score as GridSearchCV in every fold: {same_folds}")


def predict_with_loop(X, y, queries):
    rows = X.tolist()
    predictions = []
    for query in queries.tolist():
        nearest = sorted((math.dist(query, row), index) for index, row in enumerate(rows))[:5]
        predictions.append(statistics.mode(y[index] for _, index in nearest))
    return predictions


def predict_with_numpy(X, y, queries):
    squared_distances = (X**2).sum(axis=1) - 2 * queries @ X.T  # minus a constant for each query
    return y[squared_distances.argpartition(5, axis=1)[:, :5]].sum(axis=1) > 2


def predict_with_library(library, X, y, queries):
    return library.KNeighborsClassifier(5).fit(X, y).predict(queries)


implementations = {
    "Python loop": predict_with_loop,
    "NumPy": predict_with_numpy,
    "scikit-learn": partial(predict_with_library, neighbors),
    "nearkin": partial(predict_with_library, nk),
}
MAX_LOOP_ROWS = 3000
times = {name: {} for name in implementations}
same_predictions = True
queries = nk.datasets.uniform_cube(200, 16, random_state=1)
print("\nMilliseconds to fit and answer 200 queries of 16 features, k = 5")
print("   rows", *(f"{name:>12}" for name in implementations))
for size in (100, 300, 1000, 3000, 10_000, 30_000):
    X = nk.datasets.uniform_cube(size, 16)
    y = rng.integers(2, size=size)
    expected = implementations["nearkin"](X, y, queries)
    for name, predict in implementations.items():
        if predict is not predict_with_loop or size <= MAX_LOOP_ROWS:
            same_predictions &= np.array_equal(predict(X, y, queries), expected)
            times[name][size] = 1e3 * measure_seconds(
                partial(predict, X, y, queries), 1 if predict is predict_with_loop else 3
            )
    print(
        f"{size:7,}",
        *(f"{timings[size]:12.2f}" if size in timings else " " * 12 for timings in times.values()),
    )
print(f"All four gave the same labels: {same_predictions}")

figure, ax = create_figure(size=(6.4, 4.4))
for name, timings in times.items():
    ax.loglog(list(timings), list(timings.values()), "o-", label=name)
ax.set(xlabel="Training rows", ylabel="Milliseconds for 200 queries")
ax.legend()
save_figure(figure, output_directory, "time_against_size")
