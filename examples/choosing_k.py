"""A small k overfits and a large k underfits. Cross-validation selects one in between."""

import numpy as np
from common import create_figure, create_parser, save_figure
from sklearn.model_selection import RepeatedStratifiedKFold

import nearkin as nk

output_directory = create_parser(__doc__).parse_args().figures
mixture = nk.datasets.GaussianMixture()
k_values = np.arange(1, 126, 2)
X, y = mixture.sample(400, random_state=0)
X_test, y_test = mixture.sample(5000, random_state=100)
bayes_error = nk.theory.bayes_error(
    mixture.predict_proba(mixture.sample(400_000, random_state=101)[0])
)


def compute_error_curve(X, y, X_eval, y_eval):
    """Return the error for every k, from a grid search with one predefined split."""
    split = np.arange(len(y)), len(y) + np.arange(len(y_eval))
    search = nk.KNeighborsClassifierCV(k_values, weights="uniform", metric="euclidean", cv=[split])
    search.fit(np.vstack([X, X_eval]), np.append(y, y_eval))
    return 1 - search.cv_results_["mean_test_score"]


def tune_k(X, y, rule, repeats=1):
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0)
    return nk.KNeighborsClassifierCV(
        k_values, weights="uniform", metric="euclidean", cv=folds, rule=rule
    ).fit(X, y)


print(f"400 training rows. The Bayes error is {bayes_error:.4f}.")
training_errors = compute_error_curve(X, y, X, y)
test_errors = compute_error_curve(X, y, X_test, y_test)
figure, axes = create_figure(3, size=(4.4, 4.4))
for ax, k in zip(axes, (1, 25, 125), strict=True):
    nk.plot.decision_regions(nk.KNeighborsClassifier(k).fit(X, y), X, y, truth=mixture, ax=ax)
    ax.set_title(f"k = {k}: test error {test_errors[k // 2]:.3f}")
    print(
        f"  k = {k:3}: training error {training_errors[k // 2]:.4f}, "
        f"test error {test_errors[k // 2]:.4f}"
    )
save_figure(figure, output_directory, "decision_regions")

searches = {rule: tune_k(X, y, rule, repeats=5) for rule in ("best", "one_se")}
for rule, search in searches.items():
    k = search.best_params_["n_neighbors"]
    print(f"The {rule!r} rule chooses k = {k}, whose test error is {test_errors[k // 2]:.4f}.")
print(f"The lowest test error is {test_errors.min():.4f}, at k = {k_values[test_errors.argmin()]}.")
search = searches["one_se"]
figure, ax = create_figure(size=(6.4, 4.4))
ax.axhline(bayes_error, color="grey", linestyle="--", linewidth=1, label="Bayes error")
nk.plot.error_against_k(
    k_values,
    1 - search.cv_results_["mean_test_score"],
    search.cv_results_["std_test_score"] / np.sqrt(search.n_splits_ - 1),
    label="Cross-validation",
    chosen=search.best_params_["n_neighbors"],
    ax=ax,
)
nk.plot.error_against_k(k_values, training_errors, label="Training rows", ax=ax)
nk.plot.error_against_k(k_values, test_errors, label="Test rows", ax=ax)
save_figure(figure, output_directory, "error_against_k")

print("\nOn ten other samples the chosen k varies, but the error curve is flat near its minimum")
samples = [mixture.sample(400, random_state=seed) for seed in range(1, 11)]
curves = np.array([compute_error_curve(*sample, X_test, y_test) for sample in samples])
for rule in searches:
    chosen_k = np.array([tune_k(*sample, rule).best_params_["n_neighbors"] for sample in samples])
    excess_errors = curves[np.arange(10), chosen_k // 2] - curves.min(axis=1)
    print(
        f"  {rule:6} k from {chosen_k.min()} to {chosen_k.max()}; test error above the lowest by "
        f"{excess_errors.mean():.4f} on average and {excess_errors.max():.4f} at most"
    )

print("\nRegression on 100 noisy samples of a sine: the bias-variance decomposition")
X, y = nk.datasets.noisy_sine(100, noise=0.3)
queries = np.linspace(0, 2 * np.pi, 200)[:, None]
decomposition = nk.theory.bias_variance(np.sin, X, queries, range(1, 51), noise=0.3)
noisy_targets = np.sin(X) + np.random.default_rng(1).normal(0, 0.3, (100, 400))
for k in sorted({1, 5, decomposition.best_k, 40}):
    predictions = nk.KNeighborsRegressor(k).fit(X, noisy_targets).predict(queries)
    print(
        f"  k = {k:2}: squared bias {decomposition.squared_bias[k - 1]:.4f} + variance "
        f"{decomposition.variance[k - 1]:.4f} = {decomposition.error[k - 1]:.4f}; "
        f"400 resamples of the noise give {np.mean((predictions - np.sin(queries)) ** 2):.4f}"
    )
figure, axes = create_figure(2, 2, size=(5, 3.4))
for ax, k in zip(axes.flat, (1, decomposition.best_k, 50), strict=False):
    nk.plot.regression_fit(nk.KNeighborsRegressor(k).fit(X, y), X, y, truth=np.sin, ax=ax)
    ax.set_title(f"k = {k}")
nk.plot.bias_variance(decomposition, ax=axes[1, 1])
save_figure(figure, output_directory, "bias_variance")
