"""Each library's approximate indexes, at good settings.

Cosine rows are already unit vectors, so peers may use whichever of their metrics is fastest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Contender(NamedTuple):
    label: str
    package: str
    prepare: Callable
    """Takes (rows, metric, thread_count), does what must not be timed, and returns `build_index`.
    That returns `get_search(setting, option, k)`, which returns a function from queries to ids."""
    settings: Sequence
    options: Sequence = (None,)
    """Each gives one curve over the `settings`."""


def _prepare_nearkin(class_name, rows, metric, thread_count, **parameters):
    import nearkin as nk

    index_class = functools.partial(getattr(nk, class_name), n_jobs=thread_count, **parameters)
    index_class(rows[:15_000], metric).query(rows[:9])  # compiles the kernels

    def build_index():
        default_index = index_class(rows, metric, recall=0.95)
        default_index.query(rows[:1])  # calibrates

        @functools.cache
        def get_index(recall):
            index = default_index.snapshot()
            if recall != index.recall:
                index.recall = recall
            return index

        def get_search(recall, _, k):
            index = get_index(recall)
            return lambda queries: index.query(queries, k)[1]

        return get_search

    return build_index


def _prepare_symphony(rows, metric, thread_count, max_degree):
    from rabitqlib import SymqgIndex

    def build_index():
        index = SymqgIndex(rows.shape[1], max_degree=max_degree, seed=0)
        index.add(rows, num_threads=thread_count)

        def get_search(width_ratio, _, k):
            ef_search = round(width_ratio * k)
            return lambda queries: index.search(
                queries, k, ef_search, num_threads=min(thread_count, len(queries))
            )[0]

        return get_search

    return build_index


def _prepare_deglib(rows, metric, thread_count):
    """The option is None for float rows, or else the re-ranking factor for byte codes."""
    from deglib.builder import build_from_data
    from deglib.distances import FloatSpace, Metric
    from deglib.optimization import ScalarQuantizerUint8
    from deglib.search import create_searcher

    def build_index():
        graph = build_from_data(rows, seed=0, thread_count=thread_count)

        @functools.cache
        def get_searcher(is_quantized):
            if is_quantized:
                quantizer = ScalarQuantizerUint8()
                quantizer.fit(rows)
                byte_space = FloatSpace.create(rows.shape[1], Metric.Uint8_L2)
                byte_graph = graph.to_readonly(byte_space, quantizer.quantize(rows))
                float_space = FloatSpace.create(rows.shape[1], Metric.FP32_L2)
                searcher = create_searcher(byte_graph, quantizer, float_space, rows)
            else:
                searcher = create_searcher(graph.to_readonly())
            searcher.optimize(num_threads=thread_count)
            return searcher

        def get_search(epsilon, rerank_factor, k):
            searcher = get_searcher(rerank_factor is not None)
            return lambda queries: searcher.search(
                queries, k, epsilon, rerank_factor or 1.0, thread_count
            )

        return get_search

    return build_index


def _prepare_pynndescent(rows, metric, thread_count):
    """The option is its `quantization`."""
    from pynndescent import NNDescent

    def create_index(rows, quantization):
        index = NNDescent(
            rows,
            n_jobs=thread_count,
            quantization=quantization,
            parallel_batch_queries=True,
            random_state=0,
        )
        index.prepare()
        return index

    create_index(rows[:3000], "sq8")  # compiles the kernels

    def build_index():
        get_index = functools.cache(functools.partial(create_index, rows))
        get_index("sq8")

        def get_search(epsilon, quantization, k):
            options = {"epsilon": epsilon}
            if quantization:
                options["candidate_width"] = round(k * (1.2 + 10 * epsilon))
            index = get_index(quantization)
            return lambda queries: index.query(queries, k, return_distances=False, **options)

        return get_search

    return build_index


def _prepare_hnswlib(rows, metric, thread_count):
    import hnswlib

    def build_index():
        index = hnswlib.Index("ip" if metric == "inner_product" else "l2", rows.shape[1])
        index.init_index(len(rows), M=16, ef_construction=200)
        index.add_items(rows, num_threads=thread_count)

        def get_search(width_ratio, _, k):
            index.set_ef(round(width_ratio * k))
            return lambda queries: index.knn_query(queries, k, min(thread_count, len(queries)))[0]

        return get_search

    return build_index


def _create_faiss_search(index, thread_count, k):
    import faiss

    def search(queries):
        faiss.omp_set_num_threads(min(thread_count, len(queries)))
        return index.search(queries, k)[1]

    return search


def _prepare_faiss_hnsw(rows, metric, thread_count):
    import faiss

    def build_index():
        faiss_metric = faiss.METRIC_INNER_PRODUCT if metric == "inner_product" else faiss.METRIC_L2
        index = faiss.IndexHNSWFlat(rows.shape[1], 32, faiss_metric)
        index.hnsw.efConstruction = 80
        index.add(rows)

        def get_search(width_ratio, _, k):
            index.hnsw.efSearch = round(width_ratio * k)
            return _create_faiss_search(index, thread_count, k)

        return get_search

    return build_index


def _compute_list_count(rows):
    return 2 ** round(math.log2(2 * math.sqrt(len(rows))))


def _prepare_faiss_ivfpq(rows, metric, thread_count):
    """Two bits per coordinate. Wide rows are reduced to 384 principal axes, to match our memory."""
    import faiss

    def build_index():
        list_count = _compute_list_count(rows)
        dimension = min(rows.shape[1], 384)
        pca = f"PCAR{dimension}," if dimension < rows.shape[1] else ""
        description = f"{pca}IVF{list_count},PQ{dimension // 2}x4fs,RFlat"
        faiss_metric = faiss.METRIC_INNER_PRODUCT if metric == "cosine" else faiss.METRIC_L2
        index = faiss.index_factory(rows.shape[1], description, faiss_metric)
        index.train(rows[: 64 * list_count])
        index.add(rows)

        def get_search(probe_count, rerank_count, k):
            faiss.extract_index_ivf(index.base_index).nprobe = probe_count
            index.k_factor = rerank_count / k
            return _create_faiss_search(index, thread_count, k)

        return get_search

    return build_index


def _prepare_faiss_lsh(rows, metric, thread_count):
    """One bit per feature, as in ours."""
    import faiss

    def build_index():
        feature_count = rows.shape[1]
        bit_count = math.ceil(feature_count / 64) * 64
        index = faiss.IndexRefineFlat(faiss.IndexLSH(feature_count, bit_count, True, True))
        index.train(rows[:50_000])
        index.add(rows)

        def get_search(rerank_count, _, k):
            index.k_factor = rerank_count / k
            return _create_faiss_search(index, thread_count, k)

        return get_search

    return build_index


def _get_geometric_range(first, ratio, count):
    return sorted({round(value) for value in first * ratio ** np.arange(count)})


def _define_nearkin(label, class_name, recalls=(0.6, 0.85, 0.95, 0.99, 0.997), **parameters):
    prepare = functools.partial(_prepare_nearkin, class_name, **parameters)
    return Contender(label, "nearkin", prepare, recalls)


def _define_symphony(max_degree):
    prepare = functools.partial(_prepare_symphony, max_degree=max_degree)
    return Contender(f"SymphonyQG {max_degree}", "rabitqlib", prepare, _WIDTH_RATIOS[2:])


_WIDTH_RATIOS = [0.5 * 2 ** (step / 2) for step in range(15)]  # of ef_search to k
_EPSILONS = 0.0, 0.02, 0.04, 0.07, 0.1, 0.14, 0.19, 0.25, 0.32
_PROBE_COUNTS = _get_geometric_range(2, 1.5, 15)
_RERANK_COUNTS = 20, 40, 100
CONTENDERS = {
    "hnsw": _define_nearkin("nearkin HNSW", "HNSW"),
    "lean": _define_nearkin("nearkin HNSW, lean", "HNSW", recalls=(0.85, 0.95, 0.99), lean=True),
    "symphony": _define_symphony(32),
    "symphony_64": _define_symphony(64),
    "faiss_hnsw": Contender("FAISS HNSW", "faiss", _prepare_faiss_hnsw, _WIDTH_RATIOS),
    "hnswlib": Contender("hnswlib", "hnswlib", _prepare_hnswlib, _WIDTH_RATIOS[2:]),
    "deglib": Contender("deglib", "deglib", _prepare_deglib, _EPSILONS, (None, 1.2)),
    "pynndescent": Contender(
        "PyNNDescent", "pynndescent", _prepare_pynndescent, _EPSILONS, ("sq8", None)
    ),
    "ivfpq": _define_nearkin("nearkin IVFPQ", "IVFPQ", recalls=(0.85, 0.95, 0.99)),
    "faiss_ivfpq": Contender(
        "FAISS IVF-PQ fast-scan", "faiss", _prepare_faiss_ivfpq, _PROBE_COUNTS, _RERANK_COUNTS
    ),
    "lsh": _define_nearkin("nearkin LSH", "LSH", recalls=(0.85, 0.95, 0.99)),
    "faiss_lsh": Contender(
        "FAISS LSH", "faiss", _prepare_faiss_lsh, _get_geometric_range(20, 2, 9)
    ),
}
