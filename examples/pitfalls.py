"""Ten ways to get a poor answer from k-NN without any error message, each measured."""

import pickle
from functools import partial

import numpy as np
from common import measure_seconds
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.datasets import add_noise_features, uniform_cube
from nearkin.tracing import count_distances

mixture = nk.datasets.GaussianMixture()
X, y = mixture.sample(400)
X_test, y_test = mixture.sample(5000, random_state=100)
pixels, digits = load_digits(return_X_y=True)


def create_model(k=25, standardize=False, **parameters):
    model = nk.KNeighborsClassifier(k, **parameters)
    return make_pipeline(StandardScaler(), model) if standardize else model


def compute_test_error(model, training=X, test=X_test):
    return 1 - model.fit(training, y).score(test, y_test)


def add_noise(count, scale=2):
    return add_noise_features(X, count, scale), add_noise_features(X_test, count, scale, 1)


baseline_error = compute_test_error(create_model())
print(f"On the mixture, with 400 training rows and k = 25, the test error is {baseline_error:.4f}.")

print("\n1. Features in different units. Standardise them.")
for change, data in {
    "one feature 100 times as large": (X * [100, 1], X_test * [100, 1]),
    "one more, of noise from -100 to 100": add_noise(1, 100),
}.items():
    raw_error = compute_test_error(create_model(), *data)
    standardized_error = compute_test_error(create_model(standardize=True), *data)
    print(f"   {change}: {raw_error:.4f}; standardised, {standardized_error:.4f}")

print("\n2. Standardising features that share a unit. Let cross-validation decide.")
folds = StratifiedKFold(5, shuffle=True, random_state=0)
raw_digit_error, scaled_digit_error = (
    1 - cross_val_score(create_model(1, standardize), pixels, digits, cv=folds).mean()
    for standardize in (False, True)
)
print(
    f"   {(pixels.std(axis=0) < 0.5).sum()} of a digit's 64 pixels barely vary, and get magnified"
)
print(f"   1-NN error: {raw_digit_error:.4f} raw, {scaled_digit_error:.4f} standardised")

print("\n3. Minkowski's formula without the power inside the sum. It ranks as Manhattan does.")
rows = uniform_cube(1000, 4)
queries = uniform_cube(200, 4, random_state=1)
incorrect_distances = np.abs(queries[:, None] - rows).sum(axis=2) ** (1 / 3)
manhattan_ids = nk.BruteForce(rows, p=1).query(queries, 5)[1]
for name, ids in {
    "the mistake": incorrect_distances.argsort(axis=1)[:, :5],
    "the real p = 3": nk.BruteForce(rows, p=3).query(queries, 5)[1],
}.items():
    match_rate = (ids == manhattan_ids).all(axis=1).mean()
    print(f"   {name} lists Manhattan's five neighbours for {match_rate:.1%} of queries")

print("\n4. Choosing k by the training error. Each row is its own nearest neighbour.")
print(
    f"   k = 1: training error {1 - create_model(1).fit(X, y).score(X, y):.4f}, "
    f"test {compute_test_error(create_model(1)):.4f}"
)
for rule in ("best", "one_se"):
    search = nk.KNeighborsClassifierCV(range(1, 100, 2), weights="uniform", metric="l2", rule=rule)
    tuned_error = compute_test_error(search)
    print(
        f"   cross-validation, {rule!r}: k = "
        f"{search.best_params_['n_neighbors']}, test {tuned_error:.4f}"
    )

print("\n5. An even k with two classes. A tie rule then answers in place of the data.")
for k in (4, 5):
    tie_rate = (create_model(k).fit(X, y).predict_proba(X_test)[:, 0] == 0.5).mean()
    print(
        f"   k = {k}: {tie_rate:.1%} of votes tie; error "
        f"{compute_test_error(create_model(k)):.4f}, or "
        f"{compute_test_error(create_model(k, weights='distance')):.4f} with weights 1 / d"
    )

print("\n6. Rows tied at the k-th distance. Their order decides, unless they share the vote.")
points = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
labels = np.array([1, 1, 0, 0])
for rule in ("lowest", "share"):
    forward, backward = (
        create_model(3, tied_rows=rule)
        .fit(points[::step], labels[::step])
        .predict_proba([[0, 0]])[0, 1]
        for step in (1, -1)
    )
    print(
        f"   tied_rows={rule!r}: class 1 gets {forward:.2f}, and {backward:.2f} with rows reversed"
    )

print("\n7. Cosine distance on positions. It sees only the direction from an arbitrary origin.")
centered_error = compute_test_error(create_model(metric="cosine"))
shifted_error = compute_test_error(create_model(metric="cosine"), X + 5, X_test + 5)
print(
    f"   {centered_error:.4f} around the data's centre, "
    f"{shifted_error:.4f} once 5 is added to each feature"
)

print("\n8. Irrelevant features. Each adds noise to every distance.")
print(f"   ten of them: {compute_test_error(create_model(), *add_noise(10)):.4f}")

print("\n9. Expecting a tree to cope with many features. It stays exact, but prunes little.")
for name, rows in {
    "2 uniform features": uniform_cube(len(pixels), 2),
    "24 uniform features": uniform_cube(len(pixels), 24),
    "64 pixels of digits": pixels,
}.items():
    counts = count_distances(nk.KDTree(rows[200:], leaf_size=16), rows[:200], k=5)
    print(f"   {name}: it scans {counts.mean() / len(rows[200:]):.1%} of the rows")

print("\n10. Forgetting that the model is the data. Its size and each answer's cost grow with it.")
queries = uniform_cube(200, 32, random_state=1)
for size in (1000, 100_000):
    model = create_model(5).fit(uniform_cube(size, 32), np.arange(size) % 2)
    megabytes = len(pickle.dumps(model)) / 1e6
    duration = measure_seconds(partial(model.predict, queries))
    print(f"   {size:7,} rows: {megabytes:4.1f} MB, {duration * 1e3:.1f} ms for 200 queries")
