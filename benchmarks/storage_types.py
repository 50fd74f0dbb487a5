"""Memory, file size and speed of indexes over float16, bfloat16, int8 and packed-bit rows."""

import gc
import tempfile
import tracemalloc
from pathlib import Path

import faiss
import ml_dtypes
import numpy as np
import usearch.index

import nearkin
from benchmarks import data
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import CORE_COUNT, time_call, time_interleaved

ROW_COUNT = 100_000
QUERY_COUNT = 2000
SLOW_PEER_QUERY_COUNT = 40  # their time is linear in the queries, and scaled up to QUERY_COUNT
K = 10
SPEED_TARGET = 2
FLOAT32_TARGET = 0.95  # equal, within the noise of a timing
LEAN_TARGET = 1.5
FAISS_QUANTIZERS = {
    "float16": faiss.ScalarQuantizer.QT_fp16,
    "bfloat16": faiss.ScalarQuantizer.QT_bf16,
    "int8": faiss.ScalarQuantizer.QT_8bit_direct_signed,
}


def _load_datasets():
    """Yield each set's name, metric and float32 values: the rows, then the queries."""
    size = ROW_COUNT + QUERY_COUNT
    yield "WordNet", "cosine", data.load_wordnet_embeddings()[:size]
    yield "Mixture", "euclidean", data.load_mixture()[:size]


def _convert_values(values, type_name):
    if type_name == "bits":
        return np.packbits(values > np.median(values, axis=0), axis=1)
    if type_name == "int8":
        return np.rint(values * (127 / np.abs(values).max())).astype(np.int8)
    return values.astype(ml_dtypes.bfloat16 if type_name == "bfloat16" else type_name)


def _measure_memory(build_index, queries):
    """Return an index after two searches, the bytes that it keeps, and the peak until then."""
    tracemalloc.start()
    index = build_index()
    for _ in range(2):
        index.query(queries, K)
    gc.collect()
    kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return index, kept_bytes, peak_bytes


def _measure_file_bytes(index):
    with tempfile.TemporaryDirectory() as directory:
        nearkin.save(index, path := Path(directory, "index.nearkin"))
        return path.stat().st_size


def _time_peers(rows, queries, metric, type_name):
    """Return the seconds of each peer. FAISS's flat index holds a float32 copy."""

    def time_slow_peer(search, all_queries):
        seconds, _ = time_call(lambda: search(all_queries[:SLOW_PEER_QUERY_COUNT]))
        return seconds * len(all_queries) / SLOW_PEER_QUERY_COUNT

    def search_usearch(batch):
        name = {"cosine": "cos", "euclidean": "l2sq", "bit_hamming": "hamming"}[metric]
        return usearch.index.search(rows, batch, K, name, exact=True, threads=CORE_COUNT)

    timings = {}
    if type_name != "bfloat16":  # usearch takes no such arrays
        timings["usearch"] = time_slow_peer(search_usearch, queries)
    if type_name == "bits":
        flat = faiss.IndexBinaryFlat(8 * rows.shape[1])
    else:
        rows, queries = (values.astype(np.float32) for values in (rows, queries))
        faiss_metric = faiss.METRIC_INNER_PRODUCT if metric == "cosine" else faiss.METRIC_L2
        quantizer = FAISS_QUANTIZERS[type_name]
        compact = faiss.IndexScalarQuantizer(rows.shape[1], quantizer, faiss_metric)
        compact.add(rows)
        timings["faiss SQ"] = time_slow_peer(lambda batch: compact.search(batch, K), queries)
        flat = faiss.IndexFlat(rows.shape[1], faiss_metric)
    flat.add(rows)
    timings["faiss flat"] = min(time_call(lambda: flat.search(queries, K))[0] for _ in range(2))
    return timings


def _measure_exact_index(values, metric, type_name):
    rows, queries = np.split(_convert_values(values, type_name), [ROW_COUNT])
    metric = "bit_hamming" if type_name == "bits" else metric

    def build_index():
        return nearkin.BruteForce(rows, metric=metric)

    build_index().query(queries, K)  # compiles the kernels
    index, kept_bytes, peak_bytes = _measure_memory(build_index, queries)
    if type_name == "bits":
        (seconds,) = time_interleaved(lambda: index.query(queries, K))
        float32_speedup = ""
    else:
        float32_index = nearkin.BruteForce(rows.astype(np.float32), metric=metric)
        np.testing.assert_array_equal(index.query(queries, K), float32_index.query(queries, K))
        seconds, float32_seconds = time_interleaved(
            lambda: index.query(queries, K), lambda: float32_index.query(queries, K)
        )
        float32_speedup = format_speedup(float32_seconds / seconds, FLOAT32_TARGET)
    timings = _time_peers(rows, queries, metric, type_name)
    peer = min(timings, key=timings.get)
    meets_target = kept_bytes <= 1.6 * rows.nbytes + 32 * len(rows)
    return [
        f"{rows.nbytes / 1e6:.1f} MB",
        highlight_miss(f"{kept_bytes / rows.nbytes:.2f}x", meets_target),
        f"{peak_bytes / rows.nbytes:.2f}x",
        f"{_measure_file_bytes(index) / rows.nbytes:.2f}x",
        format_seconds(seconds),
        float32_speedup,
        f"{format_seconds(timings[peer])} {peer}",
        format_speedup(timings[peer] / seconds, SPEED_TARGET),
    ]


def _measure_lean_graph(values, metric):
    rows, queries = np.split(_convert_values(values, "int8"), [ROW_COUNT])
    nearkin.HNSW(rows[:20_000], metric=metric, lean=True).query(queries, K)  # compiles the kernels
    index, kept_bytes, _ = _measure_memory(
        lambda: nearkin.HNSW(rows, metric=metric, lean=True), queries
    )
    true_distances, _ = nearkin.BruteForce(rows, metric=metric).query(queries, K)
    recall = (index.query(queries, K)[0] <= true_distances[:, -1:]).mean()
    peer_metric = "cos" if metric == "cosine" else "l2sq"
    peer = usearch.index.Index(ndim=rows.shape[1], metric=peer_metric, dtype="i8")
    peer.add(None, rows, threads=CORE_COUNT)
    # Its `memory_usage` also counts reserved pages that are never written.
    ratio = kept_bytes / peer.serialized_length
    return [
        f"{kept_bytes / 1e6:.1f} MB",
        f"{recall:.3f}",
        f"{peer.serialized_length / 1e6:.1f} MB",
        highlight_miss(f"{ratio:.2f}x", ratio <= LEAN_TARGET),
    ]


def benchmark_storage_types():
    exact_rows = []
    graph_rows = []
    for name, metric, values in _load_datasets():
        label = f"{name} {ROW_COUNT:,} x {values.shape[1]}"
        for type_name in *FAISS_QUANTIZERS, "bits":
            exact_rows.append([label, type_name, *_measure_exact_index(values, metric, type_name)])
        graph_rows.append([label, *_measure_lean_graph(values, metric)])
    exact_header = ["Rows", "Type", "Input", "Memory", "Peak", "File", f"{QUERY_COUNT:,} queries"]
    exact_header += ["Against float32", "Fastest peer", "Speed-up"]
    graph_header = ["int8 rows", "Lean HNSW", "Recall", "usearch", "Memory ratio"]
    return f"{format_table(exact_header, exact_rows)}\n\n{format_table(graph_header, graph_rows)}"
