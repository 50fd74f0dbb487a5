"""The reference implementation of every metric: direct formulas in extended precision."""

import numpy as np
from scipy import sparse


def _divide_or_zero(numerator, denominator):
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), 0)


def _compute_minkowski(a, b, p=2, w=1):
    differences = np.abs(a - b)
    if p == np.inf:
        return (differences * (np.asarray(w) > 0)).max(axis=-1)
    max_difference = differences.max(axis=-1)
    return max_difference * (w * _divide_or_zero(differences, max_difference[..., None]) ** p).sum(
        axis=-1
    ) ** (1 / np.longdouble(p))


def _compute_cosine(a, b):
    norms = [_compute_minkowski(x, 0)[..., None] for x in (a, b)]
    squared_chords = ((_divide_or_zero(a, norms[0]) - _divide_or_zero(b, norms[1])) ** 2).sum(
        axis=-1
    )
    return np.where((norms[0] * norms[1])[..., 0] > 0, squared_chords / 2, 1)


def _compute_haversine(a, b):
    haversines = np.sin((a - b) / 2) ** 2
    return 2 * np.arcsin(
        np.sqrt(haversines[..., 0] + np.cos(a[..., 0]) * np.cos(b[..., 0]) * haversines[..., 1])
    )


def _compute_nan_euclidean(a, b):
    observed_count = (~np.isnan(a - b)).sum(axis=-1)
    return np.where(
        observed_count,
        np.sqrt(_divide_or_zero(np.nansum((a - b) ** 2, axis=-1) * a.shape[-1], observed_count)),
        np.nan,
    )


def _compute_gower(a, b, ranges, categorical=(), min_overlap=0.5):
    differences = np.abs(a - b) / ranges
    differences[..., list(categorical)] = np.sign(differences[..., list(categorical)])
    observed_count = (~np.isnan(differences)).sum(axis=-1)
    deficit = np.maximum(min_overlap * (~np.isnan(a)).sum(axis=-1) - observed_count, 0)
    return np.where(
        observed_count,
        _divide_or_zero(np.nansum(differences, axis=-1) + deficit, observed_count + deficit),
        np.nan,
    )


def _define_boolean_metric(formula):
    """`formula` takes the counts of (true, true), (true, false), (false, true), (false, false)."""

    def compute_distance(a, b):
        a, b = a != 0, b != 0
        return formula(
            *((x & y).sum(axis=-1).astype(np.longdouble) for x in (a, ~a) for y in (b, ~b))
        )

    return compute_distance


def _count_differing_bits(a, b):
    a, b = (np.unpackbits((x % 256).astype(np.uint8), axis=-1) for x in (a, b))
    return (a != b).sum(axis=-1)


DISTANCE_FUNCTIONS = {
    "minkowski": _compute_minkowski,
    "euclidean": _compute_minkowski,
    "manhattan": lambda a, b: np.abs(a - b).sum(axis=-1),
    "chebyshev": lambda a, b: np.abs(a - b).max(axis=-1),
    "sqeuclidean": lambda a, b: ((a - b) ** 2).sum(axis=-1),
    "seuclidean": lambda a, b, V: _compute_minkowski(a, b, 2, 1 / V),
    "mahalanobis": lambda a, b, VI: np.sqrt(np.maximum((((a - b) @ VI) * (a - b)).sum(axis=-1), 0)),
    "cosine": _compute_cosine,
    "correlation": lambda a, b: _compute_cosine(
        *(x - x.mean(axis=-1, keepdims=True) for x in (a - a[..., :1], b - b[..., :1]))
    ),
    "inner_product": lambda a, b: -(a * b).sum(axis=-1),
    "haversine": _compute_haversine,
    "canberra": lambda a, b: _divide_or_zero(np.abs(a - b), np.abs(a) + np.abs(b)).sum(axis=-1),
    "braycurtis": lambda a, b: _divide_or_zero(
        np.abs(a - b).sum(axis=-1), (np.abs(a) + np.abs(b)).sum(axis=-1)
    ),
    "hamming": lambda a, b: (a != b).mean(axis=-1),
    "bit_hamming": _count_differing_bits,
    "nan_euclidean": _compute_nan_euclidean,
    "gower": _compute_gower,
    "jaccard": _define_boolean_metric(
        lambda tt, tf, ft, ff: _divide_or_zero(tf + ft, tt + tf + ft)
    ),
    "dice": _define_boolean_metric(
        lambda tt, tf, ft, ff: _divide_or_zero(tf + ft, 2 * tt + tf + ft)
    ),
    "sokalsneath": _define_boolean_metric(
        lambda tt, tf, ft, ff: _divide_or_zero(2 * (tf + ft), tt + 2 * (tf + ft))
    ),
    "rogerstanimoto": _define_boolean_metric(
        lambda tt, tf, ft, ff: 2 * (tf + ft) / (tt + ff + 2 * (tf + ft))
    ),
    "russellrao": _define_boolean_metric(
        lambda tt, tf, ft, ff: (tf + ft + ff) / (tt + tf + ft + ff)
    ),
    "yule": _define_boolean_metric(
        lambda tt, tf, ft, ff: _divide_or_zero(2 * tf * ft, tt * ff + tf * ft)
    ),
}


def compute_distances(queries, rows, metric="euclidean", **parameters):
    """Return the distance matrix, of shape (query_count, row_count)."""
    queries, rows = (
        np.asarray(x.toarray() if sparse.issparse(x) else x, np.longdouble) for x in (queries, rows)
    )
    return np.array(
        [DISTANCE_FUNCTIONS[metric](query[None], rows, **parameters) for query in queries]
    )


def find_nearest_ids(true_distances, k):
    """Return each query's first `k` ids in the order (distance, id)."""
    return np.argsort(true_distances, axis=1, kind="stable")[:, :k]


def assert_true_neighbors(distances, ids, true_distances, atol=0.0, rtol=1e-11):
    """Assert that the ids are distinct, sorted and, within rounding, the nearest."""
    k = ids.shape[1]
    for expected in (
        np.take_along_axis(true_distances, ids, axis=1),
        np.sort(true_distances, axis=1)[:, :k],
    ):
        np.testing.assert_allclose(distances, expected.astype(np.float64), rtol=rtol, atol=atol)
    increments = np.diff(distances, axis=1)
    assert ((increments > 0) | ((increments == 0) & (np.diff(ids, axis=1) > 0))).all()
