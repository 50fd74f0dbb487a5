"""Approximate search: throughput against recall, and the recall that is delivered.

The comma-separated environment variables NEARKIN_BENCH_DATASETS and NEARKIN_BENCH_CONTENDERS select
keys of `DATASETS` and `CONTENDERS`. By default, all datasets and all installed contenders run.
"""

import ctypes
import functools
import gc
import importlib.util
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import psutil

import nearkin as nk
from benchmarks import data
from benchmarks.approximate_contenders import CONTENDERS
from benchmarks.report import PAGE, format_seconds, format_speedup, format_table
from benchmarks.timing import time_call
from nearkin.utils.parallel import get_thread_count

DATASETS = {  # the label and the number of rows
    "wordnet": ("WordNet", 60_000),
    "fashion": ("Fashion-MNIST", 30_000),
    "single_cell": ("Single-cell-like", 80_000),
    "uneven": ("Uneven density", 80_000),
    "million": ("A million vectors", 1_000_000),
}
CURVE_DATASETS = ("wordnet", "fashion", "single_cell", "uneven")
MILLION_CONTENDERS = ("hnsw", "lean", "symphony", "faiss_hnsw", "ivfpq", "faiss_ivfpq")
MODES = ("In batches", "One at a time")
K = 10
QUERY_COUNT = 2000
HARD_QUERY_COUNT = 1000
SWEPT_NEIGHBOR_COUNT = 40_000  # for the recall of one point of a curve
ROUND_COUNT = 3
MIN_PLOTTED_RECALL = 0.92
MAX_SWEPT_RECALL = 0.992
MAX_QUERY_SECONDS = 1e-3  # a curve ends here, where a scan is several times as fast
POINT_SECONDS = 0.04  # for one timing, so slow searches get fewer queries
MIN_SYMPHONY_FEATURES = 64


class Comparison(NamedTuple):
    index: str
    peers: tuple
    targets: tuple
    """By mode, the speed-up."""
    datasets: tuple
    ks: tuple = (K,)
    recalls: tuple = (0.95,)


GRAPH_PEERS = ("symphony", "symphony_64", "faiss_hnsw", "deglib", "pynndescent")
COMPARISONS = (
    Comparison("hnsw", GRAPH_PEERS, (2, 1.5), tuple(DATASETS), (K, 100), (0.95, 0.99)),
    Comparison("lean", ("faiss_hnsw",), (1, 1), ("wordnet", "million")),
    Comparison("ivfpq", ("faiss_ivfpq",), (1.5, 1.5), ("wordnet", "fashion", "uneven", "million")),
    Comparison("lsh", ("faiss_lsh",), (1, 1), ("wordnet", "fashion")),
)


def _select_keys(variable, keys):
    return os.environ[variable].split(",") if os.environ.get(variable) else list(keys)


def select_datasets():
    return _select_keys("NEARKIN_BENCH_DATASETS", CURVE_DATASETS)


def select_contenders():
    keys = _select_keys("NEARKIN_BENCH_CONTENDERS", CONTENDERS)
    return [key for key in keys if importlib.util.find_spec(CONTENDERS[key].package)]


def load_dataset(dataset):
    """Return the rows, queries that are not among them, and the metric."""
    row_count = DATASETS[dataset][1]
    if dataset == "wordnet":
        vectors = data.load_wordnet_embeddings()
    elif dataset == "fashion":
        vectors = data.load_fashion_mnist()[:, :784].astype(np.float32)
    elif dataset == "million":
        vectors = data.load_mixture()
    elif dataset == "single_cell":
        vectors = data.generate_single_cell_like(row_count + QUERY_COUNT)
    else:
        vectors = data.generate_uneven_density(row_count + QUERY_COUNT)
    metric = "cosine" if dataset == "wordnet" else "euclidean"
    return vectors[:row_count].copy(), vectors[-QUERY_COUNT:].copy(), metric


def compute_recall(ids, true_ids):
    return float((ids[:, :, None] == true_ids[: len(ids), None, :]).any(axis=1).mean())


def _measure_throughput(search, queries, query_seconds):
    """Return queries per second in one batch, and one at a time."""
    batch = queries[: max(100, int(POINT_SECONDS / query_seconds))]
    single_queries = batch[: len(batch) // 3, None]
    search(single_queries[0])
    batch_seconds, _ = time_call(lambda: search(batch))
    single_seconds, _ = time_call(lambda: [search(query) for query in single_queries])
    return len(batch) / batch_seconds, len(single_queries) / single_seconds


def _measure_resident_bytes():
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or freed scratch memory would count
    return psutil.Process().memory_info().rss


class Point(NamedTuple):
    option: object
    setting: float
    recall: float
    query_seconds: float


def _sweep_settings(contender, get_search, queries, true_ids):
    """Yield the points of each curve, up to the highest recall that is compared."""
    k = true_ids.shape[1]
    queries = queries[: SWEPT_NEIGHBOR_COUNT // k]
    is_nearkin = contender.package == "nearkin"  # its requested recalls are all reported
    for option in contender.options:
        points = []
        for setting in contender.settings:
            search = get_search(setting, option, k)
            search(queries[:2])  # may compile
            seconds, ids = time_call(functools.partial(search, queries))
            recall = compute_recall(np.asarray(ids), true_ids)
            previous_recall = points[-1].recall if points else 0
            if recall < MIN_PLOTTED_RECALL and not is_nearkin:  # only the last of them is needed
                points.clear()
            points.append(Point(option, setting, recall, seconds / len(queries)))
            is_limited_by_option = option and recall - previous_recall < 0.001
            is_too_slow = points[-1].query_seconds > MAX_QUERY_SECONDS
            if is_nearkin and setting < 0.99:
                continue
            if recall > MAX_SWEPT_RECALL or is_limited_by_option or is_too_slow:
                break
        yield from points


_worker_timers = {}
"""In a contender's process: by workload, a function for each point that times it."""


def _build_contender(key, rows, metric, workloads):
    """Return the build seconds, the memory relative to the rows, and each workload's points."""

    def pad_features(vectors):
        padding = MIN_SYMPHONY_FEATURES - rows.shape[1] if key.startswith("symphony") else 0
        return np.pad(vectors, ((0, 0), (0, padding))) if padding > 0 else vectors

    _worker_timers.clear()
    contender = CONTENDERS[key]
    build_index = contender.prepare(pad_features(rows), metric, get_thread_count(None))
    initial_bytes = _measure_resident_bytes()
    build_seconds, get_search = time_call(build_index)
    memory_ratio = (_measure_resident_bytes() - initial_bytes) / rows.nbytes

    def time_point(point, queries, k):
        search = get_search(point.setting, point.option, k)
        return _measure_throughput(search, queries, point.query_seconds)

    points = {}
    for (kind, k), (queries, true_ids) in workloads.items():
        padded = pad_features(queries)
        points[kind, k] = list(_sweep_settings(contender, get_search, padded, true_ids))
        _worker_timers[kind, k] = [
            functools.partial(time_point, point, padded, k) for point in points[kind, k]
        ]
    return build_seconds, memory_ratio, points


def _time_points(workload):
    return [time_point() for time_point in _worker_timers[workload]]


def _to_log_scale(recall):
    return -np.log10(1.0001 - recall)


@dataclass
class Curve:
    points: list
    rounds: list = field(default_factory=list)

    def get_point(self, setting, mode):
        """Return the recall and the queries per second at `setting`."""
        index = [point.setting for point in self.points].index(setting)
        return self.points[index].recall, np.median(self.rounds, axis=0)[index, mode]

    def interpolate_throughput(self, recall, mode):
        """Return the best option's queries per second at `recall`, or 0 if none reaches it."""
        log_rates = np.log(np.median(self.rounds, axis=0)[:, mode])
        recalls = np.array([point.recall for point in self.points])
        best_rate = 0.0
        for option in {point.option for point in self.points}:
            indices = np.flatnonzero([point.option == option for point in self.points])
            indices = indices[np.argsort(recalls[indices])]
            if recalls[indices[-1]] >= recall:
                positions = _to_log_scale(recalls[indices])
                log_rate = np.interp(_to_log_scale(recall), positions, log_rates[indices])
                best_rate = max(best_rate, np.exp(log_rate))
        return best_rate


def measure_curves(dataset, executors):
    """Build each contender once, then time their curves in alternating rounds.

    Return the curves by (kind of query, k) and contender, and each contender's build cell.
    """
    rows, new_rows, metric = load_dataset(dataset)
    label = DATASETS[dataset][0]
    queries_by_kind = {label: new_rows}
    if dataset == "wordnet":
        queries_by_kind["WordNet, lemmas as queries"] = data.load_wordnet_lemmas()
    exact = nk.BruteForce(rows, metric=metric)
    curves = {}
    builds = {}
    for comparison in (item for item in COMPARISONS if dataset in item.datasets):
        workloads = {
            (kind, k): (queries, exact.query(queries, k)[1])
            for kind, queries in queries_by_kind.items()
            for k in comparison.ks
            if kind == label or comparison.index == "hnsw"
        }
        for key in (comparison.index, *comparison.peers):
            if key not in executors or key in builds:
                continue
            future = executors[key].submit(_build_contender, key, rows, metric, workloads)
            build_seconds, memory_ratio, points = future.result()
            builds[key] = f"{format_seconds(build_seconds)}, {memory_ratio:.2f}x"
            for workload in workloads:
                curves.setdefault(workload, {})[key] = Curve(points[workload])
    for workload, workload_curves in curves.items():
        for _ in range(ROUND_COUNT):
            for key, curve in workload_curves.items():
                curve.rounds.append(executors[key].submit(_time_points, workload).result())
    return curves, builds


def _plot_curves(curves_by_workload):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    plotted = {kind: curves for (kind, k), curves in curves_by_workload.items() if k == K}
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    grid = figure.subplots(len(MODES), len(plotted), sharex=True, squeeze=False)
    recalls = 1 - np.geomspace(1 - MIN_PLOTTED_RECALL, 1 - MAX_SWEPT_RECALL, 40)
    for column, (kind, curves) in enumerate(plotted.items()):
        for mode, mode_label in enumerate(MODES):
            axes = grid[mode, column]
            for key, curve in curves.items():
                number = list(CONTENDERS).index(key)
                rates = [curve.interpolate_throughput(recall, mode) or np.nan for recall in recalls]
                is_nearkin = CONTENDERS[key].package == "nearkin"
                style = {"linewidth": 2.5} if is_nearkin else {"linewidth": 1.2, "linestyle": "--"}
                color = colormaps["tab20"](number)
                axes.plot(recalls, rates, color=color, label=CONTENDERS[key].label, **style)
            axes.set(title=f"{kind}\n{mode_label}", xscale="logit", yscale="log")
            axes.set_xticks([0.95, 0.98, 0.99], ["0.95", "0.98", "0.99"])
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
    figure.supxlabel(f"Recall of the {K} nearest")
    figure.supylabel("Queries per second")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(PAGE.parent / "recall.png", dpi=90)


def _format_mode_cells(comparison, curves, recall, mode):
    """Return the speed-ups when `recall` is requested and when it is measured, and the peer."""
    peer_rates = {
        CONTENDERS[peer].label: curves[peer].interpolate_throughput(recall, mode)
        for peer in comparison.peers
        if peer in curves
    }
    if not any(peer_rates.values()):
        return ["", "no peer reaches it"]
    peer = max(peer_rates, key=peer_rates.get)
    curve = curves[comparison.index]
    rates = curve.get_point(recall, mode)[1], curve.interpolate_throughput(recall, mode)
    requested, measured = (
        format_speedup(rate / peer_rates[peer], comparison.targets[mode]) for rate in rates
    )
    return [f"{requested} ({measured})", peer]


def _format_speed_rows(curves_by_workload):
    for comparison in COMPARISONS:
        for (kind, k), curves in curves_by_workload.items():
            for recall in comparison.recalls if comparison.index in curves else ():
                delivered, rate = curves[comparison.index].get_point(recall, mode=0)
                yield [
                    CONTENDERS[comparison.index].label.removeprefix("nearkin "),
                    kind,
                    k,
                    f"{recall} ({delivered:.3f})",
                    f"{rate:,.0f}",
                    *_format_mode_cells(comparison, curves, recall, mode=0),
                    *_format_mode_cells(comparison, curves, recall, mode=1),
                ]


def _compare_contenders(datasets, keys):
    """Return the curves by workload, and the tables of speeds and builds."""
    compared_keys = [key for item in COMPARISONS for key in (item.index, *item.peers)]
    context = multiprocessing.get_context("spawn")
    curves = {}
    builds = {}
    with ExitStack() as stack:
        # Libraries with their own OpenMP runtimes slow each other down within one process.
        executors = {
            key: stack.enter_context(ProcessPoolExecutor(1, context))
            for key in keys
            if key in compared_keys
        }
        for dataset in datasets:
            dataset_curves, builds[DATASETS[dataset][0]] = measure_curves(dataset, executors)
            curves |= dataset_curves
    header = ["Index", "Data", "k", "Recall (delivered)", "Queries a second", "Batch", "Best peer"]
    speed_table = format_table([*header, "Single", "Best peer"], _format_speed_rows(curves))
    build_rows = [
        [CONTENDERS[key].label, *(cells.get(key, "") for cells in builds.values())]
        for key in executors
    ]
    build_header = ["Build time, and memory over the float32 rows", *builds]
    return curves, f"{speed_table}\n\n{format_table(build_header, build_rows)}"


def benchmark_curves():
    """nearkin sweeps `recall` under default settings, and its build time includes calibration."""
    curves, tables = _compare_contenders(select_datasets(), select_contenders())
    _plot_curves(curves)
    return tables


def benchmark_million_rows():
    keys = [key for key in select_contenders() if key in MILLION_CONTENDERS]
    return _compare_contenders(["million"], keys)[1]


def _generate_query_sets():
    """Yield a name, rows, a metric, and queries by kind."""
    rng = np.random.default_rng(0)
    for dataset in select_datasets():
        rows, new_rows, metric = load_dataset(dataset)
        first, second = new_rows[: 2 * HARD_QUERY_COUNT].reshape(2, HARD_QUERY_COUNT, -1)
        sample = rows[: 5 * HARD_QUERY_COUNT]
        isolation = nk.BruteForce(rows, metric=metric).query(sample, 2)[0][:, 1]
        noise = 0.7 * new_rows.std(axis=0) * rng.normal(size=first.shape)
        queries = {
            "New rows": first,
            "Means of two rows": (first + second) / 2,
            "Rows with noise": first + noise,
            "Isolated stored rows": sample[np.argsort(isolation)[-HARD_QUERY_COUNT // 4 :]],
        }
        if dataset == "wordnet":
            queries["Lemmas"] = data.load_wordnet_lemmas()
            queries["Example sentences"] = data.load_wordnet_examples()
        yield DATASETS[dataset][0], rows, metric, queries
    items = rng.normal(size=(2500 + HARD_QUERY_COUNT, 32)) @ rng.normal(size=(32, 64))
    rows = np.repeat(items[:2500], 12, axis=0) + 0.5 * rng.normal(size=(30_000, 64))
    yield "Groups of 12 near-duplicates", rows, "euclidean", {"New items": items[2500:]}


def _measure_calibration_seconds(index):
    start = time.process_time()
    index.calibrate()
    return time.process_time() - start


def benchmark_delivered_recall():
    """The recall of each kind of query at the default of 0.95, for k = 1, 10 and 100."""
    classes = [
        getattr(nk, key.upper()) for key in ("hnsw", "ivfpq", "lsh") if key in select_contenders()
    ]
    table_rows = []
    for name, rows, metric, queries_by_kind in _generate_query_sets():
        exact = nk.BruteForce(rows, metric=metric)
        indexes = [index_class(rows, metric) for index_class in classes]
        cells = [
            f"{format_seconds(_measure_calibration_seconds(index))}, "
            f"{index.structure_bytes / rows.nbytes:.2f}x"
            for index in indexes
        ]
        table_rows.append([name, "(calibration CPU time, index size)", *cells])
        for kind, queries in queries_by_kind.items():
            true_distances = exact.query(queries, 100)[0]
            cells = []
            for index in indexes:
                recalls = [
                    (index.query(queries, k)[0] <= true_distances[:, k - 1 : k]).mean()
                    for k in (1, 10, 100)
                ]
                cells.append(
                    ", ".join(f"{r:.3f}" if r >= 0.94 else f"**{r:.3f}**" for r in recalls)
                )
            table_rows.append([name, kind, *cells])
    header = [f"{index_class.__name__}: k = 1, 10, 100" for index_class in classes]
    return format_table(["Data", "Queries", *header], table_rows)


def benchmark_anisotropy():
    """The recall of the codes alone, with every list scanned, under each loss."""
    unit_rows, queries, _ = load_dataset("wordnet")
    queries = queries[:2000]
    norms = np.random.default_rng(0).lognormal(0, 0.2, (len(unit_rows), 1)).astype(np.float32)
    table_rows = []
    for metric, rows in (("cosine", unit_rows), ("inner_product", unit_rows * norms)):
        true_ids = nk.BruteForce(rows, metric=metric).query(queries, K)[1]
        for bits in (1, 2):
            cells = []
            for options in ({"anisotropy": 1}, {}):
                index = nk.IVFPQ(rows, metric, bits=bits, breadth=10**6, rerank=False, **options)
                cells.append(f"{compute_recall(index.query(queries, K)[1], true_ids):.3f}")
            table_rows.append([metric, bits, *cells])
    header = ["WordNet", "Bits per coordinate", "Plain loss", "Anisotropic loss"]
    return format_table(header, table_rows)
