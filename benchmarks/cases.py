"""The cases of the exact-search benchmark, one for each table row."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from benchmarks import data

SCAN_PEERS = ("faiss", "intelex", "sklearn")
TREE_PEERS = ("pykdtree", "napf", "scipy", "sklearn")


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    load: Callable  # returns the stored rows and the queries; None as queries means a self-join
    target: float
    peers: tuple
    k: int = 10
    radius: float | None = None
    metric: str = "euclidean"
    parameters: dict = field(default_factory=dict)
    algorithm: str = "auto"
    dtype: str | None = "float32"
    one_by_one: bool = False  # single queries on a fitted model, so the fit is not timed

    def load_arrays(self):
        arrays = self.load()
        return [
            array if array is None or not self.dtype else array.astype(self.dtype)
            for array in arrays
        ]


def generate_gaussian(row_count, feature_count, query_count):
    values = np.random.default_rng(0).standard_normal((row_count + query_count, feature_count))
    return values[:row_count], values[row_count:] if query_count else None


def generate_uniform(row_count, feature_count, query_count):
    values = np.random.default_rng(0).random((row_count + query_count, feature_count))
    return values[:row_count], values[row_count:] if query_count else None


def generate_clustered(row_count, feature_count, query_count):
    rng = np.random.default_rng(0)
    centers = 10 * rng.standard_normal((50, feature_count))
    values = centers[rng.integers(50, size=row_count + query_count)] + rng.standard_normal(
        (row_count + query_count, feature_count)
    )
    return values[:row_count], values[row_count:] if query_count else None


def generate_heavy_tailed(row_count, feature_count, query_count):
    values = np.random.default_rng(0).standard_t(1.5, (row_count + query_count, feature_count))
    return values[:row_count], values[row_count:]


def generate_duplicates(row_count, feature_count, query_count):
    stored, queries = generate_gaussian(200, feature_count, query_count)
    return stored[np.random.default_rng(0).integers(200, size=row_count)], queries


def generate_sorted_rows(row_count, feature_count, query_count):
    stored, queries = generate_gaussian(row_count, feature_count, query_count)
    stored[:, 0] *= 5
    return stored[np.argsort(stored[:, 0])], queries * np.r_[5, np.ones(feature_count - 1)]


def generate_small_counts(row_count, feature_count, query_count):
    values = np.random.default_rng(0).poisson(
        np.linspace(0.2, 30, feature_count), (row_count + query_count, feature_count)
    )
    return values[:row_count], values[row_count:]


def generate_tight_clusters(row_count, feature_count, query_count):
    rng = np.random.default_rng(0)
    centers = (
        100
        * rng.standard_normal((40, feature_count))[rng.integers(40, size=row_count + query_count)]
    )
    values = centers + 0.1 * rng.standard_normal(centers.shape)
    return values[:row_count], values[row_count:]


def generate_single_cells(row_count, feature_count, query_count):
    values = data.generate_single_cell_like(row_count + query_count)[:, :feature_count]
    return values[:row_count], values[row_count:] if query_count else None


def generate_uneven_density(row_count, feature_count, query_count):
    values = data.generate_uneven_density(row_count + query_count)[:, :feature_count]
    return values[:row_count], values[row_count:] if query_count else None


def generate_small_integers(row_count, feature_count, query_count):
    values = np.random.default_rng(0).integers(30, size=(row_count + query_count, feature_count))
    return values[:row_count], values[row_count:]


def load_letters():
    values = data.load_r_table("mlbench", "LetterRecognition").iloc[:, 1:].to_numpy(float)
    return np.ascontiguousarray(values[:16_000]), np.ascontiguousarray(values[16_000:])


def generate_booleans(row_count, feature_count, query_count):
    return [values < 0.3 for values in generate_uniform(row_count, feature_count, query_count)]


def generate_missing_values(row_count, feature_count, query_count):
    return [
        np.where(values * 1e6 % 1 < 0.1, np.nan, values)
        for values in generate_uniform(row_count, feature_count, query_count)
    ]


def load_fashion(query_count):
    pixels = data.load_fashion_mnist()[:, :-1]
    return pixels[:60_000], pixels[60_000 : 60_000 + query_count]


def load_embeddings(query_count):
    vectors = data.load_wordnet_embeddings()
    return vectors[query_count:], vectors[:query_count]


def load_places(query_count, on_sphere=False):
    values = data.load_places()
    if on_sphere:
        (sin_lat, sin_lon), (cos_lat, cos_lon) = np.sin(values).T, np.cos(values).T
        values = np.column_stack([cos_lat * cos_lon, cos_lat * sin_lon, sin_lat])
    return values[query_count:], values[:query_count] if query_count else None


def load_tfidf(query_count, stop_words=None):
    from sklearn.feature_extraction.text import TfidfVectorizer

    matrix = TfidfVectorizer(stop_words=stop_words).fit_transform(data.load_wordnet_definitions())
    return matrix[query_count:], matrix[:query_count]


_GENERATOR_LABELS = {
    generate_gaussian: "Gaussian",
    generate_uniform: "Uniform",
    generate_clustered: "Clustered",
    generate_heavy_tailed: "Heavy tailed",
    generate_duplicates: "Repeated",
    generate_sorted_rows: "Sorted rows",
    generate_small_counts: "Small counts",
    generate_small_integers: "Integers below 30",
    generate_tight_clusters: "Tight clusters",
    generate_single_cells: "Single-cell-like",
    generate_uneven_density: "Uneven density",
    generate_booleans: "Booleans",
    generate_missing_values: "With gaps",
}


def create_synthetic_case(
    section, generate, row_count, feature_count, query_count, target, peers, **options
):
    query_label = f"{query_count:,} queries" if query_count else "self-join"
    name = f"{_GENERATOR_LABELS[generate]} {row_count:,} x {feature_count:,}, {query_label}"
    return Case(
        section,
        name,
        partial(generate, row_count, feature_count, query_count),
        target,
        peers,
        **options,
    )


def expand_dtypes(*cases):
    return [replace(case, dtype=dtype) for case in cases for dtype in ("float32", "float64")]


def list_many_feature_cases():
    section = "Many features"
    create_case = partial(
        create_synthetic_case, section, generate_gaussian, target=2, peers=SCAN_PEERS
    )
    wordnet = Case(
        section, "WordNet embeddings, 2,000 queries", partial(load_embeddings, 2000), 2, SCAN_PEERS
    )
    return [
        *expand_dtypes(
            create_case(100_000, 16, 2000),
            create_case(100_000, 128, 2000),
            create_case(20_000, 1000, 2000),
            create_case(100_000, 64, 2000, metric="cosine"),
            wordnet,
            replace(wordnet, metric="cosine"),
            Case(
                section,
                "Fashion-MNIST, 10,000 queries",
                partial(load_fashion, 10_000),
                4,
                SCAN_PEERS[:2],
            ),
        ),
        replace(wordnet, metric="inner_product", peers=("faiss",)),
        create_synthetic_case(section, generate_clustered, 100_000, 32, 2000, 2, SCAN_PEERS),
    ]


def list_few_feature_cases():
    section = "Few features"
    create_case = partial(create_synthetic_case, section, peers=TREE_PEERS)
    return expand_dtypes(
        create_case(generate_uniform, 100_000, 2, 20_000, 2),
        create_case(generate_gaussian, 100_000, 4, 20_000, 2),
        create_case(generate_gaussian, 100_000, 8, 5000, 2),
        Case(
            section,
            "Places on the sphere, 54,908 queries",
            partial(load_places, 54_908, True),
            2,
            TREE_PEERS,
        ),
        create_case(generate_uniform, 1_000_000, 2, 300_000, 3, k=1),
        create_case(generate_uniform, 1_000_000, 3, 300_000, 3),
    )


def list_manhattan_and_chebyshev_cases():
    section = "Manhattan and Chebyshev"
    cases = [
        Case(section, "Fashion-MNIST, 200 queries", partial(load_fashion, 200), 5, SCAN_PEERS),
        create_synthetic_case(section, generate_gaussian, 100_000, 64, 500, 5, SCAN_PEERS),
    ]
    # Each metric leaves out the one peer that is five or more times slower than the best.
    chebyshev = [replace(case, metric="chebyshev", peers=("sklearn", "faiss")) for case in cases]
    manhattan = [replace(case, metric="manhattan", peers=SCAN_PEERS[:2]) for case in cases]
    return [*expand_dtypes(*manhattan, chebyshev[1]), chebyshev[0]]


def list_irregular_cases():
    """Shapes and distributions that the other sections lack."""
    section = "Awkward inputs"
    create_case = partial(create_synthetic_case, section, target=1)
    return [
        create_case(generate_gaussian, 70_000, 37, 3000, peers=SCAN_PEERS),
        create_case(generate_gaussian, 30_000, 301, 1000, peers=SCAN_PEERS, k=1),
        create_case(generate_gaussian, 50_000, 11, 5000, peers=("intelex", "faiss", "napf"), k=50),
        create_case(generate_gaussian, 1000, 5, 1_000_000, peers=TREE_PEERS[:3], k=3),
        create_case(generate_small_counts, 60_000, 50, 2000, peers=SCAN_PEERS, dtype="uint8"),
        create_case(
            generate_heavy_tailed, 60_000, 45, 2000, peers=("sklearn", "intelex"), dtype="float64"
        ),
        create_case(
            generate_heavy_tailed, 200_000, 3, 50_000, peers=TREE_PEERS[:3], dtype="float64"
        ),
        create_case(generate_duplicates, 100_000, 24, 2000, peers=SCAN_PEERS),
        create_case(
            generate_small_integers, 200_000, 3, 50_000, peers=TREE_PEERS[:3], dtype="float64"
        ),
        create_case(generate_sorted_rows, 100_000, 20, 2000, peers=SCAN_PEERS),
        create_case(
            generate_tight_clusters,
            60_000,
            100,
            2000,
            peers=("sklearn", "intelex"),
            dtype="float64",
        ),
        Case(section, "Letters, 16,000 x 16, 4,000 queries", load_letters, 1, SCAN_PEERS),
        create_case(generate_gaussian, 300, 20_000, 100, peers=SCAN_PEERS, k=5, dtype="float64"),
        create_case(generate_gaussian, 2000, 5000, 300, peers=SCAN_PEERS, k=5),
        create_case(generate_gaussian, 200, 50, 50_000, peers=SCAN_PEERS, k=5, dtype="float64"),
        create_case(generate_gaussian, 500, 200, 2000, peers=SCAN_PEERS, k=100, dtype="float64"),
        create_case(generate_gaussian, 30_000, 300, 30, peers=SCAN_PEERS, k=5),
    ]


def list_clustered_cases():
    section = "Clustered data"
    peers = SCAN_PEERS[:2]
    create_case = partial(create_synthetic_case, section, target=2, peers=peers)
    # In float32, the peers' matrix products return wrong neighbors in tight clusters.
    create_tight_case = partial(create_case, dtype="float64", peers=("intelex", "sklearn"))
    return [
        create_case(generate_clustered, 60_000, 32, 0, k=15),
        create_case(generate_single_cells, 60_000, 50, 0, k=15),
        create_case(generate_single_cells, 60_000, 50, 0, k=50, metric="cosine", peers=("faiss",)),
        create_tight_case(generate_uneven_density, 50_000, 64, 0, k=15),
        create_case(generate_single_cells, 100_000, 50, 2000),
        create_case(generate_single_cells, 300_000, 50, 10_000),
        create_tight_case(generate_uneven_density, 100_000, 64, 5000),
        create_tight_case(generate_tight_clusters, 60_000, 100, 2000),
        Case(section, "Fashion-MNIST, 5,000 queries", partial(load_fashion, 5000), 4, peers),
        Case(
            section, "WordNet embeddings, 5,000 queries", partial(load_embeddings, 5000), 2, peers
        ),
    ]


def list_other_size_cases():
    create_case = partial(create_synthetic_case, "Other sizes", target=1, dtype="float64")
    return [
        create_case(generate_uniform, 100, 3, 100, peers=TREE_PEERS, k=5),
        create_case(generate_gaussian, 100, 32, 100, peers=SCAN_PEERS, k=5),
        create_case(generate_uniform, 2000, 3, 2000, peers=TREE_PEERS),
        create_case(generate_gaussian, 2000, 64, 500, peers=SCAN_PEERS),
        create_case(generate_gaussian, 100_000, 128, 10, peers=SCAN_PEERS, dtype="float32"),
        create_case(generate_uniform, 10_000_000, 3, 100_000, peers=TREE_PEERS[:3]),
        create_case(generate_gaussian, 2_000_000, 32, 500, peers=SCAN_PEERS, k=1, dtype="float32"),
        create_case(generate_uniform, 100_000, 3, 5000, peers=TREE_PEERS, k=1000),
        create_case(
            generate_gaussian, 100_000, 64, 1000, peers=SCAN_PEERS, k=1000, dtype="float32"
        ),
        create_case(generate_uniform, 1_000_000, 3, 1000, peers=TREE_PEERS, one_by_one=True),
        create_case(
            generate_uniform, 1_000_000, 3, 1000, peers=TREE_PEERS[1:], radius=0.02, one_by_one=True
        ),
        create_case(
            generate_gaussian, 100_000, 128, 100, peers=SCAN_PEERS, one_by_one=True, dtype="float32"
        ),
    ]


def list_radius_and_graph_cases():
    section = "Radius queries and self-join graphs"
    create_case = partial(create_synthetic_case, section, target=2, dtype="float64")
    return [
        create_case(generate_uniform, 500_000, 3, 100_000, peers=TREE_PEERS[1:], radius=0.025),
        create_case(
            generate_gaussian, 100_000, 64, 2000, peers=SCAN_PEERS, radius=8.3, dtype="float32"
        ),
        create_case(generate_uniform, 300_000, 3, 0, peers=TREE_PEERS),
        create_case(generate_gaussian, 30_000, 64, 0, peers=SCAN_PEERS, dtype="float32"),
        create_case(generate_uniform, 200_000, 2, 0, peers=TREE_PEERS[1:], radius=0.007),
        create_case(
            generate_gaussian, 30_000, 32, 0, peers=SCAN_PEERS, radius=5.2, dtype="float32"
        ),
    ]


def list_other_metric_cases():
    section = "Other metrics and indexes"
    create_case = partial(
        create_synthetic_case, section, target=3, peers=("sklearn", "intelex"), dtype="float64"
    )
    create_32_feature_case = partial(create_case, generate_uniform, 20_000, 32, 1000)
    text = Case(
        section,
        "WordNet TF-IDF, 2,000 queries",
        partial(load_tfidf, 2000),
        2,
        ("sparse_dot_topn", "sklearn"),
        metric="cosine",
    )
    return [
        Case(
            section,
            "Places, 20,000 queries",
            partial(load_places, 20_000),
            20,
            ("sklearn",),
            metric="haversine",
            dtype="float64",
        ),
        text,
        replace(
            text,
            name="WordNet TF-IDF without stop words, 10,000 queries",
            load=partial(load_tfidf, 10_000, "english"),
            peers=text.peers[:1],
        ),
        replace(text, name="WordNet TF-IDF, 3 queries", load=partial(load_tfidf, 3), target=1),
        replace(text, metric="euclidean", peers=("sklearn",), target=3),
        create_case(
            generate_booleans,
            100_000,
            256,
            2000,
            target=1.5,
            peers=("faiss",),
            metric="hamming",
            dtype=None,
        ),
        create_case(generate_booleans, 20_000, 256, 500, metric="jaccard", dtype=None),
        create_32_feature_case(metric="minkowski", parameters={"p": 3}),
        create_32_feature_case(metric="minkowski", parameters={"p": 1.5}),
        # intelex ignores the weights, and so computes another metric.
        create_32_feature_case(
            metric="minkowski",
            parameters={"p": 2, "w": np.linspace(0.5, 2, 32)},
            peers=("sklearn",),
        ),
        create_32_feature_case(metric="seuclidean", parameters={"V": np.linspace(0.5, 2, 32)}),
        create_32_feature_case(metric="mahalanobis", parameters={"VI": np.eye(32) + 0.1}),
        create_32_feature_case(metric="correlation"),
        create_32_feature_case(metric="canberra"),
        create_32_feature_case(metric="braycurtis"),
        create_case(generate_missing_values, 20_000, 32, 1000, metric="nan_euclidean"),
        create_case(generate_uniform, 100_000, 3, 20_000, algorithm="ball_tree"),
        create_case(generate_gaussian, 20_000, 16, 1000, algorithm="ball_tree"),
    ]


CASES = [
    *list_many_feature_cases(),
    *list_few_feature_cases(),
    *list_manhattan_and_chebyshev_cases(),
    *list_other_size_cases(),
    *list_irregular_cases(),
    *list_clustered_cases(),
    *list_radius_and_graph_cases(),
    *list_other_metric_cases(),
]
