"""Classify handwritten digits, with every choice made by cross-validation on the training images.

The images are Alpaydin and Kaynak's Optical Recognition of Handwritten Digits (UCI, CC BY 4.0), as
shipped with scikit-learn. They do not say who wrote them, so one writer can fall on both sides of
the split, and the accuracy on new writers may be a little lower.
"""

import itertools
import time

import numpy as np
from common import create_figure, create_parser, save_figure
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import Pipeline

import nearkin as nk
from nearkin.tracing import count_distances

METRICS = ["euclidean", "manhattan", "cosine"]
WEIGHTS = ["uniform", "distance"]
SCALINGS = [None, "standard"]
MAX_PLOTTED_MISTAKES = 12


def parse_options():
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the split and the folds")
    parser.add_argument("--test-fraction", type=float, default=0.25, help="of the 1,797 images")
    parser.add_argument("--folds", type=int, default=5, help="of cross-validation")
    parser.add_argument("--max-k", type=int, default=15, help="the largest k to try")
    parser.add_argument(
        "--metrics", nargs="+", choices=[*METRICS, "chebyshev"], default=METRICS, help="to try"
    )
    parser.add_argument("--leaf-size", type=int, default=16, help="of the KD-tree that is tried")
    options = parser.parse_args()
    for name, minimum, maximum in (
        ("seed", 0, 2**32 - 1),
        ("test_fraction", 0.01, 0.9),
        ("folds", 2, 15),
        ("max_k", 1, 80),
        ("leaf_size", 1, 1797),
    ):
        if not minimum <= getattr(options, name) <= maximum:
            parser.error(f"--{name.replace('_', '-')} must be from {minimum} to {maximum}")
    options.metrics = list(dict.fromkeys(options.metrics))
    return options


def report_curves(search, options):
    """Print each configuration's best k, and draw its error against k."""
    results = search.cv_results_
    k_values = np.arange(1, options.max_k + 1)
    shape = (
        len(options.metrics),
        len(k_values),
        len(SCALINGS),
        len(WEIGHTS),
    )  # ParameterGrid's order
    errors = 1 - results["mean_test_score"].reshape(shape)
    figure, axes = create_figure(len(options.metrics), size=(4.4, 4))
    print(f"\n{'metric':10} {'pixels':13} {'weights':9} {'k':>2}  error")
    for index, (metric, ax) in enumerate(zip(options.metrics, np.atleast_1d(axes), strict=True)):
        for (scaling_index, scaling), (weights_index, weights) in itertools.product(
            enumerate(["raw", "standardised"]), enumerate(WEIGHTS)
        ):
            curve = errors[index, :, scaling_index, weights_index]
            print(
                f"{metric:10} {scaling:13} {weights:9} "
                f"{k_values[curve.argmin()]:2}  {curve.min():.4f}"
            )
            line_style = {"color": f"C{scaling_index}", "linestyle": "--" if weights_index else "-"}
            nk.plot.error_against_k(
                k_values, curve, label=f"{scaling}, {weights}", ax=ax, **line_style
            )
        ax.set(title=metric.capitalize(), ylim=(0, 1.1 * errors.max()))
    save_figure(figure, options.figures, "digit_curves")
    return errors


options = parse_options()
X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(
    X, y, test_size=options.test_fraction, stratify=y, random_state=options.seed
)
print(f"{len(y_train):,} training images, {len(y_test):,} test images")

search = nk.KNeighborsClassifierCV(
    range(1, options.max_k + 1),
    weights=WEIGHTS,
    metric=options.metrics,
    scaling=SCALINGS,
    cv=StratifiedKFold(options.folds, shuffle=True, random_state=options.seed),
)
start = time.perf_counter()
search.fit(X_train, y_train)
print(
    f"{len(search.cv_results_['params'])} settings in {options.folds} folds took "
    f"{time.perf_counter() - start:.2f} s. The first run ever also compiles."
)
errors = report_curves(search, options)
print(f"\nChosen: {search.best_params_}")

# Only now are the test images read.
predictions = search.predict(X_test)
misclassified = np.flatnonzero(predictions != y_test)
accuracy = 1 - len(misclassified) / len(y_test)
print(f"Test accuracy {accuracy:.4f}: {len(y_test) - len(misclassified)} of {len(y_test)} correct")

if len(plotted := misclassified[:MAX_PLOTTED_MISTAKES]):
    neighbor_ids = np.array([nk.trace(search, X_test[index]).ids[:5] for index in plotted])
    ax = nk.plot.neighbor_images(
        X_test[plotted].reshape(-1, 8, 8),
        X_train.reshape(-1, 8, 8)[neighbor_ids],
        y_test[plotted],
        y_train[neighbor_ids],
        ax=create_figure(size=(4.8, 0.7 + 0.9 * len(plotted)))[1],
    )
    ax.set_title("Misclassified digits and their nearest training images", fontsize="medium")
    save_figure(ax.figure, options.figures, "digit_mistakes")

if isinstance(search.best_estimator_, Pipeline):
    scaler = search.best_estimator_[0]
    X_train = scaler.transform(X_train)
    X_test = scaler.transform(X_test)
tree = nk.KDTree(X_train, options.leaf_size, search.best_params_["metric"])
fraction = count_distances(tree, X_test, search.best_params_["n_neighbors"]).mean() / len(y_train)
print(f"With 64 features, a KD-tree would still scan {fraction:.0%} of the training images.")
