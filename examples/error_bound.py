"""With more rows, 1-NN converges to less than twice the Bayes error, and k near √n reaches it."""

import math

import numpy as np
from common import create_figure, create_parser, save_figure

import nearkin as nk

output_directory = create_parser(__doc__).parse_args().figures
mixture = nk.datasets.GaussianMixture()
X_test, _ = mixture.sample(40_000, random_state=100)
probabilities = mixture.predict_proba(X_test)
bayes_error = nk.theory.bayes_error(probabilities)
limit = nk.theory.nearest_neighbor_limit(probabilities)
_, bound = nk.theory.cover_hart_bounds(bayes_error, n_classes=2)
print(
    f"Bayes error {bayes_error:.4f} <= limit of 1-NN {limit:.4f} <= Cover-Hart bound {bound:.4f}\n"
)


def estimate_error(size, k):
    """Return the error over five training sets. True probabilities reduce its variance."""
    accuracies = []
    for seed in range(5):
        predictions = (
            nk.KNeighborsClassifier(k).fit(*mixture.sample(size, seed)).predict(X_test[seed::5])
        )
        accuracies.append(
            np.take_along_axis(probabilities[seed::5], predictions[:, None], axis=1).mean()
        )
    return 1 - np.mean(accuracies)


sizes = [30, 100, 300, 1000, 3000, 10_000, 30_000]
errors_1nn = []
errors_knn = []
print("  rows    1-NN     k    k-NN")
for size in sizes:
    k = math.isqrt(size) | 1  # k grows and k / size tends to 0, as Stone's theorem requires
    errors_1nn.append(estimate_error(size, 1))
    errors_knn.append(estimate_error(size, k))
    print(f"{size:6,}  {errors_1nn[-1]:.4f}  {k:4}  {errors_knn[-1]:.4f}")

lower, upper = nk.theory.bayes_error_range(errors_1nn[-1], n_classes=2)
print(
    f"\nFrom the last 1-NN error alone, the Bayes error should be from {lower:.4f} to {upper:.4f}."
)

figure, ax = create_figure(size=(6.8, 4.4))
ax.semilogx(sizes, errors_1nn, "o-", label="k = 1")
ax.semilogx(sizes, errors_knn, "s-", label="k near √n")
for name, level in (
    ("Cover-Hart bound", bound),
    ("Limit of 1-NN", limit),
    ("Bayes error", bayes_error),
):
    ax.axhline(level, color="grey", linestyle="--", linewidth=1)
    ax.text(1.01, level, name, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
ax.set(xlabel="Training rows, n", ylabel="Error")
ax.legend()
save_figure(figure, output_directory, "error_bound")
