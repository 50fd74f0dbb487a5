"""Published error rates, reproduced."""

import numpy as np
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score

from benchmarks import data
from benchmarks.report import format_table
from nearkin import DANNClassifier, KNeighborsClassifier
from nearkin.datasets import shell


def _compute_accuracy(model, X, y, training_count):
    return model.fit(X[:training_count], y[:training_count]).score(
        X[training_count:], y[training_count:]
    )


def benchmark_published_errors():
    images = data.load_fashion_mnist()
    fashion = images[:, :-1], images[:, -1], 60_000
    table_rows = [
        [
            f"Fashion-MNIST, k = {k}, {weights}: accuracy",
            f"{_compute_accuracy(KNeighborsClassifier(k, weights=weights), *fashion):.4f}",
            reference,
        ]
        for k, weights, reference in [
            (1, "uniform", 0.8497),
            (5, "uniform", 0.8554),
            (9, "uniform", 0.8519),
            (5, "distance", 0.8577),
        ]
    ]
    satellite = data.load_r_table("mlbench", "Satellite").to_numpy()
    error = 1 - _compute_accuracy(KNeighborsClassifier(), satellite[:, :-1], satellite[:, -1], 4435)
    table_rows.append(
        [
            "Satellite, first 4,435 rows train, k = 5: error",
            f"{error:.4f}",
            "about 0.095 (ESL 13.3.2)",
        ]
    )
    iris = cross_val_score(KNeighborsClassifier(), *load_iris(return_X_y=True)).mean()
    table_rows.append(["Iris, k = 5, 5 folds: accuracy", f"{iris:.4f}", "about 0.97"])
    rng = np.random.default_rng(0)
    samples = [(shell(250, rng), shell(500, rng)) for _ in range(10)]
    dann_error, knn_error = (
        1 - np.mean([model_class().fit(*train).score(*test) for train, test in samples])
        for model_class in (DANNClassifier, KNeighborsClassifier)
    )
    table_rows.append(
        [
            "Ten-feature shell, ten draws: error of DANN, of 5-NN",
            f"{dann_error:.3f}, {knn_error:.3f}",
            "DANN clearly lower (ESL 13.4.1)",
        ]
    )
    return format_table(["Data and setting", "nearkin", "Reference"], table_rows)
