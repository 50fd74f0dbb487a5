"""Seeded test data, from distributions that are hard for searches."""

import numpy as np
import pandas as pd


def _generate_normal(rng, row_count, feature_count):
    return rng.standard_normal((row_count, feature_count))


def _generate_ties(rng, row_count, feature_count):
    return rng.integers(0, 3, (row_count, feature_count)).astype(np.uint8)


def _generate_duplicates(rng, row_count, feature_count):
    return _generate_normal(rng, 7, feature_count)[rng.integers(7, size=row_count)]


def _generate_offset(rng, row_count, feature_count):
    values = _generate_normal(rng, row_count, feature_count)
    values[:, 0] = 1.7e9 + 60 * rng.random(row_count)
    return values


def _generate_uneven_columns(rng, row_count, feature_count):
    return _generate_normal(rng, row_count, feature_count) * 10.0 ** rng.uniform(
        -4, 4, feature_count
    )


def _generate_uneven_rows(rng, row_count, feature_count):
    return _generate_normal(rng, row_count, feature_count) * 10.0 ** rng.uniform(
        -30, 30, (row_count, 1)
    )


def _generate_heavy_tails(rng, row_count, feature_count):
    return rng.standard_cauchy((row_count, feature_count)).astype(np.float32)


def _generate_tight_clusters(rng, row_count, feature_count):
    return _generate_duplicates(rng, row_count, feature_count) + 10.0 ** rng.integers(
        -7, -1
    ) * _generate_normal(rng, row_count, feature_count)


def _generate_low_rank(rng, row_count, feature_count):
    return _generate_normal(rng, row_count, 3) @ _generate_normal(
        rng, 3, feature_count
    ) + 0.01 * _generate_normal(rng, row_count, feature_count)


def _generate_mostly_zero(rng, row_count, feature_count):
    return _generate_normal(rng, row_count, feature_count) * (
        rng.random((row_count, feature_count)) < 1.5 / feature_count
    )


def _generate_sorted(rng, row_count, feature_count):
    return np.cumsum(rng.random((row_count, feature_count)), axis=0)


def _generate_extreme(rng, row_count, feature_count):
    return _generate_normal(rng, row_count, feature_count) * rng.choice([1e160, 1e-170])


DISTRIBUTIONS = {
    generate.__name__.removeprefix("_generate_"): generate
    for generate in (
        _generate_normal,
        _generate_ties,
        _generate_duplicates,
        _generate_offset,
        _generate_uneven_columns,
        _generate_uneven_rows,
        _generate_heavy_tails,
        _generate_tight_clusters,
        _generate_low_rank,
        _generate_mostly_zero,
        _generate_sorted,
        _generate_extreme,
    )
}


def generate_rows_and_queries(distribution, rng, row_count, feature_count, query_count=13):
    """The first three queries are a stored row, a row of zeros and a distant outlier."""
    values = DISTRIBUTIONS[distribution](rng, row_count + query_count, feature_count)
    rows = values[:row_count]
    queries = values[row_count:].astype(np.float64)
    queries[0] = rows[row_count // 2]
    queries[1] = 0
    queries[2] *= 1e6
    return rows, queries


def generate_embeddings(row_count, feature_count=48, seed=0):
    """Return 30 clusters in a noisy 12-dimensional subspace. All seeds share the clusters."""
    model_rng = np.random.default_rng(feature_count)
    centers = model_rng.normal(size=(30, 12))
    basis = model_rng.normal(size=(12, feature_count))
    rng = np.random.default_rng(seed)
    latent = centers[rng.integers(30, size=row_count)] + 0.8 * rng.normal(size=(row_count, 12))
    return (latent @ basis + 0.3 * rng.normal(size=(row_count, feature_count))).astype(np.float32)


def generate_homes(rng, row_count):
    """Return a table with every column type, and a price that depends on several columns."""
    street = rng.integers(60, size=row_count)
    table = pd.DataFrame(
        {
            "listing_id": rng.permutation(10**6)[:row_count],
            "row": np.arange(row_count),
            "code": [f"H{number:x}" for number in rng.permutation(10**6)[:row_count]],
            "area": rng.lognormal(4, 0.4, row_count),
            "kind": rng.choice(["flat", "house", "barn"], row_count),
            "street": [f"street {number}" for number in street],
            "zip": rng.choice(["01234", "04321"], row_count),
            "state": pd.Categorical.from_codes(
                rng.integers(3, size=row_count), ["poor", "fair", "good"], ordered=True
            ),
            "garden": rng.random(row_count) < 0.5,
            "sold": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(1500, size=row_count), "D"),
            "homeLat": rng.uniform(-18, -16, row_count),
            "homeLon": (rng.uniform(179, 181, row_count) + 180) % 360 - 180,
            "country": "Fiji",
            "notes": [f"a nice place to live number {number}" for number in range(row_count)],
        }
    )
    price = (
        np.log(table.area) * 4
        + 2 * (table.kind == "house")
        + np.sin(street)
        + table.homeLon % 360
        - 180
    )
    table.loc[rng.random(row_count) < 0.03, "area"] = np.nan
    return table, price.to_numpy() + 0.3 * rng.standard_normal(row_count)


def generate_loans(rng, row_count):
    """Return X and y with 5% positives, no wrong label, and a best ROC AUC near 0.77."""
    X = rng.standard_normal((row_count, 2))
    return X, rng.random(row_count) < 1 / (1 + np.exp(3.5 - 1.1 * X[:, 0]))


TOPIC_WORDS = {
    "access": ["password", "login", "locked", "reset", "username"],
    "billing": ["refund", "invoice", "charged", "payment", "receipt"],
    "shipping": ["parcel", "courier", "delivery", "tracking", "delayed"],
}
FILLER_WORDS = ["please", "help", "my", "the", "today", "again", "with", "about", "need", "still"]


def generate_messages(row_count, seed=0):
    """Return texts of two topic words among four filler words, and their topics."""
    rng = np.random.RandomState(seed)  # the legacy generator's stream never changes
    topics = rng.choice(list(TOPIC_WORDS), row_count)
    word_lists = [
        [*rng.choice(TOPIC_WORDS[topic], 2), *rng.choice(FILLER_WORDS, 4)] for topic in topics
    ]
    return [" ".join(rng.permutation(words)) for words in word_lists], topics
