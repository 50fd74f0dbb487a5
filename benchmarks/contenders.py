"""The fastest fair configuration of each library for a case.

`build_LIBRARY(case, rows, thread_count)` builds an index and returns a function of the queries.
That function returns the distance matrix or, for a radius search, the total neighbor count.
"""

import numpy as np


def _build_estimator(estimator_class, case, rows, thread_count):
    parameters = dict(case.parameters)
    model = estimator_class(
        n_neighbors=case.k,
        radius=case.radius or 1.0,
        metric=case.metric,
        p=parameters.pop("p", 2),
        metric_params=parameters or None,
        algorithm=case.algorithm,
        n_jobs=thread_count,
    ).fit(rows)

    def query(queries):
        if queries is None and case.radius:
            return model.radius_neighbors_graph(mode="distance").nnz + rows.shape[0]
        if queries is None:
            return model.kneighbors_graph(mode="distance").data.reshape(-1, case.k)
        if case.radius:
            return sum(map(len, model.radius_neighbors(queries)[1]))
        return model.kneighbors(queries)[0]

    return query


def build_nearkin(case, rows, thread_count):
    from nearkin import NearestNeighbors

    return _build_estimator(NearestNeighbors, case, rows, None)


def build_sklearn(case, rows, thread_count):
    from sklearn.neighbors import NearestNeighbors

    return _build_estimator(NearestNeighbors, case, rows, thread_count)


def build_intelex(case, rows, thread_count):
    from sklearnex.neighbors import NearestNeighbors

    return _build_estimator(NearestNeighbors, case, rows, thread_count)


def _adapt_index(case, rows, search_knn, search_radius=None):
    """Adapt a library that has no self-join: search for one more, and drop the first."""

    def query(queries):
        if case.radius:
            return search_radius(rows if queries is None else queries)
        if queries is None:
            return search_knn(rows, case.k + 1)[:, 1:]
        return search_knn(queries, case.k).reshape(len(queries), -1)

    return query


def build_faiss(case, rows, thread_count):
    import faiss

    feature_count = rows.shape[1]
    if case.metric == "hamming":
        index = faiss.IndexBinaryFlat(feature_count)
        index.add(np.packbits(rows, axis=1))
        return lambda queries: index.search(np.packbits(queries, axis=1), case.k)[0] / feature_count

    def transform_rows(values):
        if case.metric != "cosine":
            return values.astype(np.float32, copy=False)
        values = values.astype(np.float32)
        faiss.normalize_L2(values)
        return values

    metric, to_distance = {
        "euclidean": (faiss.METRIC_L2, np.sqrt),
        "cosine": (faiss.METRIC_INNER_PRODUCT, lambda products: 1 - products),
        "inner_product": (faiss.METRIC_INNER_PRODUCT, np.negative),
        "manhattan": (faiss.METRIC_L1, np.asarray),
        "chebyshev": (faiss.METRIC_Linf, np.asarray),
    }[case.metric]
    index = faiss.IndexFlat(feature_count, metric)
    index.add(transform_rows(rows))
    return _adapt_index(
        case,
        rows,
        lambda queries, k: to_distance(index.search(transform_rows(queries), k)[0]),
        lambda queries: len(index.range_search(transform_rows(queries), case.radius**2)[1]),
    )


def build_pykdtree(case, rows, thread_count):
    from pykdtree.kdtree import KDTree

    tree = KDTree(rows)
    return _adapt_index(case, rows, lambda queries, k: tree.query(queries, k)[0])


def build_napf(case, rows, thread_count):
    from napf import KDT

    tree = KDT(rows, nthread=1)  # its threaded build corrupts the heap
    return _adapt_index(
        case,
        rows,
        lambda queries, k: np.sqrt(tree.knn_search(queries, k, nthread=thread_count)[0]),
        lambda queries: sum(
            map(len, tree.radius_search(queries, case.radius**2, False, thread_count)[0])
        ),
    )


def build_scipy(case, rows, thread_count):
    from scipy.sparse import csr_array
    from scipy.spatial import cKDTree

    tree = cKDTree(rows, balanced_tree=False)

    def search_radius(queries):
        if queries is rows:  # the same graph, from its fastest self-join
            first, second = tree.query_pairs(case.radius, output_type="ndarray").T
            differences = rows.take(first, axis=0) - rows.take(second, axis=0)
            distances = np.tile(np.sqrt(np.einsum("ij,ij->i", differences, differences)), 2)
            endpoints = np.concatenate([first, second]), np.concatenate([second, first])
            return csr_array((distances, endpoints), shape=(len(rows),) * 2).nnz + len(rows)
        return sum(map(len, tree.query_ball_point(queries, case.radius, workers=workers)))

    workers = 1 if case.one_by_one else thread_count
    return _adapt_index(
        case, rows, lambda queries, k: tree.query(queries, k, workers=workers)[0], search_radius
    )


def build_sparse_dot_topn(case, rows, thread_count):
    from sparse_dot_topn import sp_matmul_topn

    columns = rows.T.tocsr()

    def query(queries):
        top = sp_matmul_topn(queries, columns, case.k, sort=True, n_threads=thread_count)
        distances = np.ones((queries.shape[0], case.k))
        distances[np.arange(case.k) < np.diff(top.indptr)[:, None]] = 1 - top.data
        return distances

    return query
