"""The speed of tuning, of the automatic model's fit, and of prototype selection."""

import multiprocessing
import resource
import sys
from functools import partial

import joblib
from sklearn import datasets, ensemble, neighbors
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split

import nearkin
from benchmarks import accuracy, tables
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_call, time_interleaved

GRID = {
    "n_neighbors": range(1, 31),
    "weights": ["uniform", "distance"],
    "metric": ["euclidean", "manhattan"],
}
DIGIT_SEARCH_TARGET_SECONDS = 1.0
HEADER = ["Work", "nearkin", "Peer", "Target", "Ratio"]


def _format_comparison(name, our_seconds, peer_seconds, target):
    return [
        name,
        format_seconds(our_seconds),
        format_seconds(peer_seconds),
        f"{target:g}x",
        format_speedup(peer_seconds / our_seconds, target),
    ]


def benchmark_grid_search():
    letters = tables.load_table("LetterRecognition")[1:]
    table_rows = []
    for name, (X, y), scoring, target in [
        ("Digits, accuracy", datasets.load_digits(return_X_y=True), "accuracy", 100),
        ("Digits, macro F1", datasets.load_digits(return_X_y=True), "f1_macro", 100),
        ("Letters, 20,000 x 16, accuracy", (letters[0].to_numpy(), letters[1]), "accuracy", 50),
    ]:
        search = nearkin.KNeighborsClassifierCV(**GRID, scoring=scoring)
        (our_seconds,) = time_interleaved(partial(search.fit, X, y))
        peer = GridSearchCV(neighbors.KNeighborsClassifier(), GRID, scoring=scoring, n_jobs=-1)
        # One thread in each worker, to avoid oversubscription.
        with joblib.parallel_config(backend="loky", inner_max_num_threads=1):
            peer_seconds = time_call(partial(peer.fit, X, y))[0]
        if abs(search.best_score_ - peer.best_score_) > 2e-3:  # ties break differently
            raise AssertionError(f"{name}: {search.best_score_} against {peer.best_score_}")
        table_rows.append(_format_comparison(name, our_seconds, peer_seconds, target))
    return format_table(HEADER, table_rows)


def _measure_large_fit(is_classification):
    generate = datasets.make_classification if is_classification else datasets.make_friedman1
    X, y = generate(100_000, n_features=30, random_state=0)
    accuracy.create_auto_model(is_classification).fit(X[:500], y[:500])
    elapsed = time_call(partial(accuracy.create_auto_model(is_classification).fit, X, y))[0]
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def benchmark_auto_fit():
    table_rows = []
    for name in ("digits", "LetterRecognition", "Satellite", "spam", "airport wind speed"):
        is_classification, X, y = tables.load_table(name)
        X = X.select_dtypes("number").fillna(0)[:1500]
        y = y[:1500]
        forest = (
            ensemble.RandomForestClassifier()
            if is_classification
            else ensemble.RandomForestRegressor()
        )
        times = time_interleaved(
            *(
                partial(model.fit, X, y)
                for model in (accuracy.create_auto_model(is_classification), forest)
            )
        )
        table_rows.append(
            _format_comparison(f"{name}, 1,500 x {X.shape[1]}, against a default forest", *times, 1)
        )
    for is_classification in (True, False):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            elapsed, gigabytes = pool.apply(_measure_large_fit, (is_classification,))
        name = f"{'Classification' if is_classification else 'Regression'}, 100,000 x 30"
        table_rows.append(
            [name, f"{format_seconds(elapsed)}, {gigabytes:.2f} GB", "", "30 s, 1 GB", ""]
        )
    return format_table(HEADER, table_rows)


def benchmark_prototypes():
    from imblearn.under_sampling import CondensedNearestNeighbour, EditedNearestNeighbours

    condense = (
        nearkin.CondensedNearestNeighbors(),
        CondensedNearestNeighbour(random_state=0),
    )
    edit = (
        nearkin.EditedNearestNeighbors(),
        EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode", n_jobs=-1),
    )
    table_rows = []
    for name, pair, row_count, feature_count in [
        ("Condensing", condense, 1500, 10),
        ("Editing", edit, 50_000, 6),
        ("Editing", edit, 20_000, 64),
    ]:
        X, y = datasets.make_classification(row_count, feature_count, random_state=0)
        times = time_interleaved(
            *(partial(model.fit_resample, X, y) for model in pair), repeats=3 if pair is edit else 1
        )
        table_rows.append(
            _format_comparison(
                f"{name}, {row_count:,} x {feature_count}, against imbalanced-learn", *times, 5
            )
        )
    return format_table(HEADER, table_rows)


def benchmark_digit_search():
    """Time the grid search of examples/digit_recognizer.py."""
    X, y = datasets.load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    search = nearkin.KNeighborsClassifierCV(
        range(1, 16),
        metric=["euclidean", "manhattan", "cosine"],
        scaling=[None, "standard"],
        cv=StratifiedKFold(5, shuffle=True, random_state=0),
    )
    (duration,) = time_interleaved(partial(search.fit, X_train, y_train))
    table_row = [
        f"1,347 digits, {len(search.cv_results_['params'])} settings, 5 folds",
        highlight_miss(format_seconds(duration), duration <= DIGIT_SEARCH_TARGET_SECONDS),
        format_seconds(DIGIT_SEARCH_TARGET_SECONDS),
        f"{search.score(X_test, y_test):.4f}",
    ]
    return format_table(["Search", "Time", "Target", "Test accuracy"], [table_row])
