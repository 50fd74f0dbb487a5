"""Workloads for the estimators, the automatic model and the commands on tables."""

import tempfile
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
from scipy import sparse

import nearkin as nk
from nearkin.kernels.density import DensityKernel
from nearkin.precompilation.workloads.data import generate_rows
from nearkin.utils.arrays import Floats, Ints

_EMBEDDING_ROW_COUNT = 1700  # the automatic model learns embeddings from 1,600 rows


def _generate_examples(row_count: int, feature_count: int) -> tuple[Floats, Ints, Floats]:
    """Return rows, their class labels and their numeric targets."""
    rows = generate_rows(row_count, feature_count)
    targets = rows[:, 0] + np.sin(6 * rows[:, 1]) * rows[:, 2]
    return rows, np.digitize(targets, [0.3, 0.7]), targets


def fit_automatic_classifier() -> None:
    rows, labels, _ = _generate_examples(_EMBEDDING_ROW_COUNT, 10)
    nk.AutoKNNClassifier(random_state=0).fit(rows, labels).predict_set(rows[:50])


def fit_automatic_regressor() -> None:
    rows, _, targets = _generate_examples(_EMBEDDING_ROW_COUNT, 10)
    nk.AutoKNNRegressor(random_state=0).fit(rows, targets).predict_interval(rows[:50])


def fit_text_models() -> None:
    rows, labels, targets = _generate_examples(300, 6)
    texts = [
        " ".join(
            f"{letter * 3}{int(12 * value)}" for letter, value in zip("abcdef", row, strict=True)
        )
        for row in rows
    ]
    table = pl.DataFrame({"text": texts})
    for model, y in ((nk.AutoKNNClassifier(), labels), (nk.AutoKNNRegressor(), targets)):
        model.set_params(roles={"text": "text"}, random_state=0).fit(table, y).predict(table[:20])


def predict_with_estimators() -> None:
    rows, labels, targets = _generate_examples(200, 4)
    for weights in ("uniform", "distance"):
        classifier = nk.KNeighborsClassifier(weights=weights).fit(rows, labels)
        classifier.predict(rows)
        classifier.predict_proba(rows)
        nk.RadiusNeighborsClassifier(weights=weights).fit(rows, labels).predict(rows)
        for aggregate in ("mean", "median", "linear"):
            regressor = nk.KNeighborsRegressor(weights=weights, aggregate=aggregate)
            regressor.fit(rows, targets).predict(rows)
    wide_rows = generate_rows(len(rows), 40)  # local linear fits have a kernel for many features
    nk.KNeighborsRegressor(aggregate="linear").fit(wide_rows, targets).predict(wide_rows)
    nk.KNeighborsClassifierCV().fit(rows, labels).predict(rows)
    nk.KNeighborsRegressorCV().fit(rows, targets).predict(rows)
    distances = generate_rows(20, 20)
    for matrix in (distances, sparse.csr_array(distances)):
        nk.NearestNeighbors(metric="precomputed").fit(matrix).kneighbors(matrix)


def fit_specialized_estimators() -> None:
    rows, labels, _ = _generate_examples(200, 10)
    nk.DANNClassifier().fit(rows, labels).predict(rows)
    nk.CondensedNearestNeighbors().fit_resample(rows, labels)
    nk.EditedNearestNeighbors().fit_resample(rows, labels)
    nk.LocalOutlierFactor().fit_predict(rows)
    nk.KNNImputer().fit_transform(np.where(rows < 0.1, np.nan, rows))
    nk.NeighborhoodComponentsAnalysis(max_iter=2).fit(rows, labels)
    for kernel in get_args(DensityKernel.__value__):
        nk.KernelDensity(kernel=kernel).fit(rows).score_samples(rows)
    nk.trace(nk.KDTree(rows), rows[0], 3)


def run_table_commands() -> None:
    """Writing the report also fills matplotlib's font cache."""
    rows, labels, targets = _generate_examples(200, 4)
    table = pl.DataFrame(np.where(rows < 0.02, np.nan, rows)).with_columns(
        category=pl.Series(np.where(targets > 0.5, "high", "low")), label=pl.Series(labels)
    )
    nk.nearest_rows(table)
    nk.rank_outliers(table)
    nk.impute_table(table)
    model = nk.TableModel.fit(table, "label", seed=0)
    list(model.explain(table[:2]))
    with tempfile.TemporaryDirectory() as directory:
        model.write_report(Path(directory, "report.html"))
