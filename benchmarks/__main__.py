"""Run the named benchmarks, or all of them, and rewrite their tables in docs/benchmarks.md."""

import argparse
from functools import partial

from benchmarks import (
    accuracy,
    approximate,
    approximate_jobs,
    cluster,
    clustered,
    commands,
    density,
    estimators,
    graphs,
    learned_metric,
    outliers,
    overheads,
    parallelism,
    published,
    report,
    scale,
    search,
    serving,
    storage_types,
    summary,
    text,
    tuning,
)
from benchmarks.timing import CORE_COUNT

TABLES = {
    "many-features": partial(search.benchmark_section, "Many features", CORE_COUNT),
    "few-features": partial(search.benchmark_section, "Few features", CORE_COUNT),
    "manhattan": partial(search.benchmark_section, "Manhattan and Chebyshev", CORE_COUNT),
    "sizes": partial(search.benchmark_section, "Other sizes", CORE_COUNT),
    "awkward": partial(search.benchmark_section, "Awkward inputs", CORE_COUNT, one_thread=False),
    "clustered": clustered.benchmark_partitions,
    "radius": partial(
        search.benchmark_section,
        "Radius queries and self-join graphs",
        CORE_COUNT,
        one_thread=False,
    ),
    "metrics": partial(
        search.benchmark_section, "Other metrics and indexes", CORE_COUNT, one_thread=False
    ),
    "estimators": estimators.benchmark_predict,
    "outlier-factor": outliers.benchmark_outlier_factor,
    "imputation": outliers.benchmark_imputation,
    "imputation-memory": outliers.benchmark_imputation_memory,
    "density": density.benchmark_kernel_density,
    "approximate": approximate.benchmark_curves,
    "approximate-million": approximate.benchmark_million_rows,
    "approximate-jobs": approximate_jobs.benchmark_jobs,
    "graphs": graphs.benchmark_graphs,
    "delivered": approximate.benchmark_delivered_recall,
    "anisotropy": approximate.benchmark_anisotropy,
    "one-row": overheads.benchmark_one_row,
    "auto": overheads.benchmark_algorithm_choice,
    "memory": overheads.benchmark_memory,
    "storage-types": storage_types.benchmark_storage_types,
    "serial-share": parallelism.benchmark_serial_share,
    "start-up": overheads.benchmark_startup,
    "grid": tuning.benchmark_grid_search,
    "digits": tuning.benchmark_digit_search,
    "auto-fit": tuning.benchmark_auto_fit,
    "prototypes": tuning.benchmark_prototypes,
    "nca": learned_metric.benchmark_nca,
    "catboost-mixed": learned_metric.benchmark_mixed,
    "auto-error": accuracy.benchmark_errors,
    "log-loss": accuracy.benchmark_log_loss,
    "coverage": accuracy.benchmark_coverage,
    "conditional-coverage": accuracy.benchmark_conditional_coverage,
    "text-accuracy": text.benchmark_accuracy,
    "text-matching": text.benchmark_matching,
    "text-speed": text.benchmark_speed,
    "commands": commands.benchmark_latency,
    "predict": commands.benchmark_predict,
    "predict-memory": commands.benchmark_predict_memory,
    "neighbors": commands.benchmark_neighbors,
    "updates": scale.benchmark_updates,
    "serving": serving.benchmark_serving,
    "tenants": serving.benchmark_tenants,
    "save-after-remove": serving.benchmark_save_after_remove,
    "table-updates": commands.benchmark_table_add,
    "model-file": scale.benchmark_model_file,
    "disk": scale.benchmark_out_of_core,
    "dask": cluster.benchmark_scaling,
    "billion": cluster.project_billion_rows,
    "published": published.benchmark_published_errors,
    # Last, since it fails unless the user has downloaded its tables.
    "catboost-pmlb": learned_metric.benchmark_pmlb,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    for name in parser.parse_args().names or TABLES:
        if name not in TABLES:
            parser.error(f"unknown table {name!r}")
        search.limit_threads(CORE_COUNT)
        table = TABLES[name]()
        print(table, end="\n\n", flush=True)
        report.publish_table(name, table)
    report.publish_table("summary", summary.summarize_tables())
