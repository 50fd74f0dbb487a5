"""The automatic model's error on real tables, against good scikit-learn practice and trees."""

import json
import warnings
from functools import partial

import numpy as np
import pandas as pd
import sklearn
from sklearn import ensemble
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nearkin
from benchmarks import tables
from benchmarks.data import CACHE_DIRECTORY
from benchmarks.report import format_table

PEERS = ("k-NN practice", "forest", "boosting")
PROBABILITY_PEERS = ("logistic regression", "boosting")


def _convert_column_types(frame):
    """Cast numbers to float and all else to str, as scikit-learn's encoders require."""
    numeric_columns = frame.select_dtypes("number").columns
    return frame.astype({name: float if name in numeric_columns else str for name in frame.columns})


def create_peer(name, is_classification):
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", max_categories=120, sparse_output=False),
    )
    suffix = "Classifier" if is_classification else "Regressor"
    if name == "k-NN practice":  # scores exactly as GridSearchCV over this grid does
        model = getattr(nearkin, f"KNeighbors{suffix}CV")(range(1, 31), metric="euclidean")
    elif name == "logistic regression":
        model = LogisticRegression(max_iter=1000)
    elif name == "forest":
        model = getattr(ensemble, f"RandomForest{suffix}")(random_state=0, n_jobs=-1)
    else:
        model = getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=0)
    return make_pipeline(encoder, model)


def create_auto_model(is_classification):
    return nearkin.AutoKNNClassifier() if is_classification else nearkin.AutoKNNRegressor()


def create_outer_folds(row_count):
    """Return five folds, or only the first if it tests at least 4,000 rows."""
    folds = list(KFold(5, shuffle=True, random_state=0).split(range(row_count)))
    return folds[:1] if row_count >= 20_000 else folds


def compute_error(is_classification, y_true, predictions):
    """Return the RMSE, or the error rate with 0.5 errors added so that no ratio is 0 / 0."""
    if is_classification:
        return ((y_true != predictions).sum() + 0.5) / len(y_true)
    return np.sqrt(np.mean((y_true - predictions) ** 2))


def cross_validate(model, is_classification, X, y):
    folds = create_outer_folds(len(y))
    with warnings.catch_warnings(action="ignore"):
        predictions = [
            model.fit(X.iloc[train], y[train]).predict(X.iloc[test]) for train, test in folds
        ]
    return compute_error(
        is_classification,
        y[np.concatenate([test for _, test in folds])],
        np.concatenate(predictions),
    )


def get_cached_result(key, compute):
    """Return a peer's result, which is computed once for each version of scikit-learn."""
    path = CACHE_DIRECTORY / f"peer-results-{sklearn.__version__}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    if key not in results:
        results[key] = compute()
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results))
    return results[key]


def compute_peer_errors(is_classification, X, y):
    return [
        cross_validate(
            create_peer(name, is_classification), is_classification, _convert_column_types(X), y
        )
        for name in PEERS
    ]


def benchmark_errors():
    table_rows = []
    ratios = {}

    def summarize_ratios(label, names):
        means = np.exp(np.log([ratios[name] for name in names]).mean(axis=0))
        return [f"**{label}**", "", "", *(f"**{mean:.3f}**" for mean in means)]

    for label, names in (
        ("development", tables.DEVELOPMENT_TABLES),
        ("kept aside", tables.HELD_OUT_TABLES),
    ):
        for name in names:
            is_classification, X, y = tables.load_table(name)
            baseline_error, *tree_errors = compute_peer_errors(is_classification, X, y)
            ratios[name] = (
                np.array(
                    [
                        cross_validate(
                            create_auto_model(is_classification), is_classification, X, y
                        ),
                        *tree_errors,
                    ]
                )
                / baseline_error
            )
            error = f"{baseline_error:.2%}" if is_classification else f"{baseline_error:.3g}"
            table_rows.append(
                [
                    name,
                    "{:,} x {}".format(*X.shape),
                    error,
                    *(f"{ratio:.2f}" for ratio in ratios[name]),
                ]
            )
        table_rows.append(summarize_ratios(f"Geometric mean, {label}", names))
    table_rows.append(summarize_ratios("Geometric mean, all", ratios))
    return format_table(
        ["Table", "Size", "Error of k-NN practice", "Auto", "Forest", "Boosting"], table_rows
    )


def cross_validate_log_loss(model, X, y):
    folds = create_outer_folds(len(y))
    with warnings.catch_warnings(action="ignore"):
        probabilities = [
            model.fit(X.iloc[train], y[train]).predict_proba(X.iloc[test]) for train, test in folds
        ]
    return log_loss(y[np.concatenate([test for _, test in folds])], np.concatenate(probabilities))


def benchmark_log_loss():
    """The target is a geometric mean of at most 1.02 times the better peer's log loss."""
    table_rows = []
    ratios = []
    for name in tables.list_tables():
        is_classification, X, y = tables.load_table(name)
        if not is_classification or len(np.unique(y)) != 2:
            continue
        peer_losses = [
            get_cached_result(
                f"log loss, {name}, {peer}",
                partial(
                    cross_validate_log_loss, create_peer(peer, True), _convert_column_types(X), y
                ),
            )
            for peer in PROBABILITY_PEERS
        ]
        loss = cross_validate_log_loss(nearkin.AutoKNNClassifier(), X, y)
        ratios.append(loss / min(peer_losses))
        losses = [f"{value:.3f}" for value in (loss, *peer_losses)]
        table_rows.append([name, "{:,} x {}".format(*X.shape), *losses, f"{ratios[-1]:.2f}"])
    table_rows.append(["**Geometric mean**", *[""] * 4, f"**{np.exp(np.log(ratios).mean()):.3f}**"])
    return format_table(
        ["Table", "Size", "Auto", "Logistic regression", "Boosting", "Auto over the better"],
        table_rows,
    )


def generate_claims(positive_rate):
    """Return 6,000 rows, of which `positive_rate` have a log-normal cost and the others 0."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((6000, 4)), columns=list("abcd"))
    risk = X["a"] + 0.7 * rng.standard_normal(len(X))
    costs = np.exp(8 + 0.8 * X["b"] + 0.3 * X["c"] + 0.7 * rng.standard_normal(len(X)))
    return X, np.where(risk >= np.quantile(risk, 1 - positive_rate), costs, 0)


def list_regression_tables():
    yield "synthetic costs, log-normal", *generate_claims(1)
    yield "synthetic costs, 85% zero", *generate_claims(0.15)
    for name, (is_classification, _) in tables.list_tables().items():
        if not is_classification:
            yield name, *tables.load_table(name)[1:]


def benchmark_conditional_coverage():
    """The target is that 90% intervals cover 80% of each fifth of the predicted value."""
    table_rows = []
    for name, X, y in list_regression_tables():
        predictions = []
        is_covered = []
        for train, test in create_outer_folds(len(y))[: 1 if len(y) > 5000 else 5]:
            model = nearkin.AutoKNNRegressor().fit(X.iloc[train], y[train])
            answers = model.answer(X.iloc[test], coverage=0.9)
            lower, upper = answers.intervals.T
            predictions.extend(answers.predictions)
            is_covered.extend((lower <= y[test]) & (y[test] <= upper))
        fifths = np.array_split(np.array(is_covered)[np.argsort(predictions, kind="stable")], 5)
        coverages = [f"{np.mean(part):.0%}" for part in (is_covered, *fifths)]
        table_rows.append([name, f"{len(is_covered):,}", *coverages])
    header = ["Table", "Fresh rows", "All", "Lowest fifth", "2nd", "3rd", "4th", "Highest fifth"]
    return format_table(header, table_rows)


def benchmark_coverage():
    table_rows = []
    for name in (
        "BostonHousing",
        "diabetes",
        "penguin mass",
        "flight air time",
        "Ozone",
        "airport wind speed",
        "Vehicle",
        "Glass",
        "Satellite",
        "income",
    ):
        is_classification, X, y = tables.load_table(name)
        is_covered = []
        sizes = []
        for train, test in create_outer_folds(len(y))[: 1 if len(y) > 5000 else 5]:
            model = create_auto_model(is_classification).fit(X.iloc[train], y[train])
            if is_classification:
                sets = model.predict_set(X.iloc[test])
                is_covered += list((sets & (model.classes_ == y[test, None])).any(axis=1))
                sizes += list(sets.sum(axis=1))
            else:
                lower, upper = model.predict_interval(X.iloc[test]).T
                is_covered += list((lower <= y[test]) & (y[test] <= upper))
                sizes += list(upper - lower)
        table_rows.append(
            [
                name,
                "set" if is_classification else "interval",
                f"{len(is_covered):,}",
                f"{np.mean(is_covered):.1%}",
                f"{np.mean(sizes):.3g}",
            ]
        )
    return format_table(["Table", "Kind", "Fresh rows", "Covered", "Mean size"], table_rows)
