"""Condense the published tables into the one that opens docs/benchmarks.md."""

import re
import statistics
from typing import NamedTuple

from benchmarks.report import format_speedup, format_table, read_published_table

_SPEEDUP_PATTERN = re.compile(r"(\*\*)?([\d.]+)x")
_THREADS = r"\d+ thread"  # the first such column has all cores of the machine that ran it
_ANN = ("approximate", "approximate-million")


class Entry(NamedTuple):
    work: str
    peers: str
    table_names: tuple[str, ...]
    column: str
    """A pattern for the start of the header of the speed-up column."""
    first_cell: str | None = None
    """Selects rows of the tables."""


ENTRIES = [
    Entry("Exact, 16 to 1,000 features", "intelex, FAISS", ("many-features",), _THREADS),
    Entry("Exact, 2 to 8 features", "pykdtree, napf, SciPy", ("few-features",), _THREADS),
    Entry("Exact, clustered data", "intelex, FAISS", ("clustered",), "Over the peer"),
    Entry("Exact, radius queries and graphs", "napf, FAISS, intelex", ("radius",), _THREADS),
    Entry(
        "Exact, other metrics",
        "scikit-learn, intelex, FAISS, sparse_dot_topn",
        ("manhattan", "metrics"),
        _THREADS,
    ),
    Entry("Exact, tiny, huge or awkward jobs", "All of those", ("sizes", "awkward"), _THREADS),
    Entry("Exact, 16-bit, 8-bit and packed rows", "FAISS, usearch", ("storage-types",), "Speed-up"),
    Entry("Approximate k-NN graph", "PyNNDescent, pipnn", ("graphs",), "Speed-up"),
    Entry("`HNSW`, batches", "SymphonyQG, FAISS, deglib, PyNNDescent", _ANN, "Batch", "HNSW"),
    Entry("`HNSW`, one query at a time", "The same", _ANN, "Single", "HNSW"),
    Entry(
        "`HNSW`, small jobs with the build", "FAISS, hnswlib", ("approximate-jobs",), "Over best"
    ),
    Entry("`IVFPQ`, batches", "FAISS", _ANN, "Batch", "IVFPQ"),
    Entry("Classifiers and regressors", "scikit-learn, intelex", ("estimators",), "Ratio"),
    Entry("`LocalOutlierFactor`", "scikit-learn, intelex", ("outlier-factor",), "Speed-up"),
    Entry("`KNNImputer`", "scikit-learn, faiss-imputer", ("imputation",), "Speed-up"),
    Entry("`KernelDensity`", "scikit-learn", ("density",), "Speed-up"),
    Entry("Grid search", "`GridSearchCV`", ("grid",), "Ratio"),
    Entry("`nearkin predict`", "A pandas and scikit-learn script", ("predict",), "Ratio"),
]


def _read_speedups(table_name, entry):
    """Yield each speed-up that `entry` selects, and whether it is marked as missing its target."""
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in read_published_table(table_name).split("\n\n")[0].splitlines()
    )
    column = next(index for index, name in enumerate(header) if re.match(entry.column, name))
    for row in rows:
        match = _SPEEDUP_PATTERN.match(row[column])
        if match and entry.first_cell in (None, row[0]):
            yield float(match[2]), bool(match[1])


def summarize_tables():
    table_rows = []
    for entry in ENTRIES:
        speedups, misses = zip(
            *(cell for name in entry.table_names for cell in _read_speedups(name, entry)),
            strict=True,
        )
        extremes_and_median = min(speedups), statistics.median(speedups), max(speedups)
        table_rows.append(
            [
                entry.work,
                entry.peers,
                *(format_speedup(speedup, target=0) for speedup in extremes_and_median),
                f"{len(misses) - sum(misses)} of {len(misses)}",
            ]
        )
    return format_table(["Work", "Peers", "Lowest", "Median", "Highest", "On target"], table_rows)
