"""With many features, distances concentrate, noise dominates, and trees stop pruning."""

from common import create_figure, create_parser, measure_seconds, save_figure

import nearkin as nk
from nearkin.datasets import add_noise_features, uniform_cube
from nearkin.tracing import count_distances

output_directory = create_parser(__doc__).parse_args().figures
figure, ((concentration_ax, noise_ax), (size_ax, dimension_ax)) = create_figure(
    2, 2, size=(5.4, 3.8)
)

print("1,000 uniform points. The edge is that of a cube holding 1% of them.")
print("features  spread  predicted  contrast    edge  nearest to a corner")
results = []
for feature_count in (2, 10, 100, 1000):
    result = nk.theory.concentration(
        uniform_cube(1000, feature_count), uniform_cube(100, feature_count, 1)
    )
    results.append(result)
    print(
        f"{feature_count:8}  {result.spread:.4f}  "
        f"{nk.theory.cube_spread(feature_count):9.4f}  {result.contrast:8.3f}"
        f"  {nk.theory.neighborhood_edge(0.01, feature_count):.4f}"
        f"  {nk.theory.expected_nearest_distance(1000, feature_count):19.4f}"
    )
nk.plot.concentration(results, ax=concentration_ax)

print("\nTwo informative features and some irrelevant ones, with k tuned each time")
mixture = nk.datasets.GaussianMixture()
X, y = mixture.sample(400)
X_test, y_test = mixture.sample(5000, random_state=100)
errors = {}
for noise_count in (0, 2, 5, 10, 20, 100):
    search = nk.KNeighborsClassifierCV(range(1, 60, 2), weights="uniform", metric="euclidean")
    search.fit(add_noise_features(X, noise_count), y)
    errors[noise_count] = 1 - search.score(
        add_noise_features(X_test, noise_count, random_state=1), y_test
    )
    print(f"{noise_count:8} irrelevant: test error {errors[noise_count]:.4f}")
noise_ax.plot(list(map(str, errors)), list(errors.values()), "o-")
noise_ax.axhline(0.5, color="grey", linestyle="--", linewidth=1, label="Guessing")
noise_ax.set(xlabel="Irrelevant features", ylabel="Test error")
noise_ax.legend(loc="lower right")


def compare_tree_with_scan(size, feature_count):
    """Print and return the mean number of distances that a KD-tree computes for k = 5."""
    rows = uniform_cube(size, feature_count)
    queries = uniform_cube(200, feature_count, random_state=1)
    tree = nk.KDTree(rows, leaf_size=16)
    scan = nk.BruteForce(rows)
    distance_count = count_distances(tree, queries, k=5).mean()
    tree_time = measure_seconds(lambda: tree.query(queries, 5))
    scan_time = measure_seconds(lambda: scan.query(queries, 5))
    print(
        f"{size:8,}  {feature_count:8}  {distance_count:9.1f}  {distance_count / size:7.2%}"
        f"  {tree_time * 1e3:7.2f}  {scan_time * 1e3:7.2f}"
    )
    return distance_count


print("\nWhat a KD-tree computes for each of 200 queries, and the time for them all")
print("    rows  features  distances  scanned  tree ms  scan ms")
sizes = [1000, 10_000, 100_000]
feature_counts = [2, 4, 8, 12, 16, 24, 32]
distance_counts = [compare_tree_with_scan(size, 2) for size in sizes]
print()
scanned_fractions = [
    compare_tree_with_scan(10_000, feature_count) / 10_000 for feature_count in feature_counts
]
size_ax.loglog(sizes, distance_counts, "o-", label="KD-tree")
size_ax.loglog(sizes, sizes, "s-", label="Brute force")
size_ax.set(xlabel="Rows, of 2 features", ylabel="Distances for a query")
size_ax.legend()
dimension_ax.plot(feature_counts, scanned_fractions, "o-")
dimension_ax.set(xlabel="Features, of 10,000 rows", ylabel="Fraction of rows that the tree scans")
save_figure(figure, output_directory, "high_dimensions")
