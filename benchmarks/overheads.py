"""Overheads: one-row calls, the choice of algorithm, memory and start-up."""

import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import neighbors
from sklearn.datasets import load_digits

import nearkin
from benchmarks import cases, compiling
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import CORE_COUNT, time_interleaved

_REPOSITORY = Path(__file__).parent.parent


def benchmark_one_row():
    X, y = load_digits(return_X_y=True)
    rows = [X[row : row + 1] for row in range(0, 1000, 2)]
    models = [module.KNeighborsClassifier().fit(X, y) for module in (nearkin, neighbors)]
    our_seconds, peer_seconds = time_interleaved(
        *(lambda model=model: list(map(model.predict, rows)) for model in models), repeats=9
    )
    row = [
        "One-row `predict` on digits",
        format_seconds(our_seconds / 500),
        format_seconds(peer_seconds / 500),
        "10x",
        format_speedup(peer_seconds / our_seconds, 10),
    ]
    return format_table(["Work", "nearkin", "scikit-learn", "Target", "Ratio"], [row])


def _fit_and_search(algorithm, rows, queries):
    return (
        nearkin.NearestNeighbors(n_neighbors=10, algorithm=algorithm).fit(rows).kneighbors(queries)
    )


def benchmark_algorithm_choice():
    table_rows = []
    for generate, *shape in [
        (cases.generate_uniform, 1_000_000, 3, 200),
        (cases.generate_uniform, 10_000, 5, 10_000),
        (cases.generate_uniform, 100_000, 7, 10_000),
        (cases.generate_gaussian, 100_000, 8, 5000),
        (cases.generate_uniform, 1_000_000, 10, 2000),
        (cases.generate_clustered, 100_000, 32, 2000),
        (cases.generate_gaussian, 20_000, 64, 1000),
    ]:
        arrays = generate(*shape)
        auto_seconds, *fixed_seconds = time_interleaved(
            *(partial(_fit_and_search, name, *arrays) for name in ("auto", "brute", "kd_tree"))
        )
        overhead = f"{auto_seconds / min(fixed_seconds) - 1:+.0%}"
        name = cases.create_synthetic_case("", generate, *shape, 1, ()).name
        table_rows.append(
            [
                name,
                *map(format_seconds, (auto_seconds, *fixed_seconds)),
                highlight_miss(overhead, auto_seconds < 1.2 * min(fixed_seconds)),
            ]
        )
    return format_table(
        ["Work", "auto", "brute", "kd_tree", "auto over the better (target +20%)"], table_rows
    )


def benchmark_memory():
    table_rows = []
    for feature_count, dtype, query_count, algorithm in [
        (16, "float32", 200_000, "auto"),
        (16, "float32", 200, "kd_tree"),
        (128, "float32", 20_000, "auto"),
        (128, "float64", 20_000, "auto"),
        (3, "float64", 5_000_000, "auto"),
    ]:
        rows, queries = (
            values.astype(dtype)
            for values in cases.generate_gaussian(50_000, feature_count, query_count)
        )
        labels = np.arange(len(rows)) % 10
        model = nearkin.KNeighborsClassifier(algorithm=algorithm)
        model.fit(rows, labels).predict(queries[:2000])  # loads the compiled code
        tracemalloc.start()
        predictions = model.fit(rows, labels).predict(queries)
        retained, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        limit = (
            f"{(1.6 * rows.nbytes + 32 * len(rows)) / 1e6:.1f}" if feature_count >= 16 else "none"
        )
        name = f"50,000 x {feature_count}, {dtype}, {algorithm}, {query_count:,} queries"
        table_rows.append(
            [
                name,
                f"{(retained - predictions.nbytes) / 1e6:.1f}",
                limit,
                f"{(peak - retained) / 1e6:.0f}",
            ]
        )
    return format_table(
        ["Fit and predict", "Model MB", "Limit MB", "Scratch MB (limit 100)"], table_rows
    )


_SCRIPT = """
import numpy as np
from {module} import KNeighborsClassifier
X = np.random.default_rng(0).standard_normal(({rows}, {features}))
X *= np.arange(1, {features} + 1) ** -0.7
KNeighborsClassifier().fit(X, np.arange(len(X)) % 3).predict(X[:{queries}])
"""


def _run_python(*arguments, cache, import_paths=(), variables=None, **options):
    environment = os.environ | (variables or {})
    environment["NUMBA_CACHE_DIR"] = environment["MPLCONFIGDIR"] = str(cache)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*import_paths, _REPOSITORY]))
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, text=True, **options)


def _install_wheel(directory):
    """Install the newest wheel in dist/ into `directory`. Build one if there is none."""
    output_directory = _REPOSITORY / "dist"
    if not any(output_directory.glob("*.whl")):
        subprocess.run(["make", "wheel"], cwd=_REPOSITORY, check=True)
    wheel_path = max(output_directory.glob("*.whl"), key=os.path.getmtime)
    options = ["--quiet", "--no-deps", "--no-index", "--target", directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel_path], check=True)


def _measure_two_uses(name, package_directory, model_path):
    """Return the CPU seconds of two processes, of which the first finds every cache empty."""
    seconds = []
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(2):
            shutil.copy(model_path, directory)
            output = _run_python(
                *("-m", "benchmarks.compiling", name),
                cache=directory,
                import_paths=[package_directory],
                variables={"OMP_NUM_THREADS": "1"},
                cwd=directory,
            )
            seconds.append(float(output.splitlines()[-1]))
    return seconds


def _measure_first_use(name, directory):
    source_seconds = _measure_two_uses(name, _REPOSITORY / "src", directory / "model")
    wheel_seconds = _measure_two_uses(name, directory / "site", directory / "model")
    extra_seconds = wheel_seconds[0] - wheel_seconds[1]
    return [
        name,
        *(f"{seconds:.1f}" for seconds in (*source_seconds, *wheel_seconds)),
        highlight_miss(f"{extra_seconds:+.1f}", extra_seconds <= 1),
    ]


def _measure_warm_start(shape, directory):
    sizes = dict(zip(("rows", "features", "queries"), shape, strict=True))
    scripts = [_SCRIPT.format(module=name, **sizes) for name in ("nearkin", "sklearn.neighbors")]
    run_python = partial(_run_python, cache=directory, import_paths=[directory / "site"])
    times = time_interleaved(*(partial(run_python, "-c", text) for text in scripts), repeats=3)
    return ["{:,} x {}, {:,} queries".format(*shape), *map(format_seconds, times)]


def benchmark_startup():
    with tempfile.TemporaryDirectory() as directory_name, ThreadPoolExecutor(CORE_COUNT) as pool:
        directory = Path(directory_name)
        _install_wheel(directory / "site")
        _run_python(
            *("-m", "nearkin.cli", *compiling.FIT_ARGUMENTS),
            cache=directory,
            import_paths=[directory / "site"],
            cwd=directory,
        )
        # These are CPU times, so the processes may run side by side.
        measure = partial(_measure_first_use, directory=directory)
        cold = list(pool.map(measure, compiling.ENTRY_POINTS))
        warm = [
            _measure_warm_start(shape, directory) for shape in ((150, 4, 150), (30_000, 512, 2000))
        ]
    header = ["CPU seconds", "Source, first use", "Second", "Wheel, first use", "Second"]
    return "\n\n".join(
        [
            format_table([*header, "Wheel, first minus second (limit 1)"], cold),
            format_table(["Later runs", "nearkin", "scikit-learn (limit: this + 1 s)"], warm),
        ]
    )
