"""Small jobs that together call every kernel, with each argument type that the library passes.

A kernel compiles for up to seconds, so `make wheel` fails if no workload calls it. A microkernel
takes about 50 ms, so rare combinations of metric, dtype and feature count are left out.
"""

import pkgutil
import warnings

# By name, to spare the parent process the imports. Long jobs come first, and consecutive jobs
# share few kernels, so that workers seldom wait for each other.
WORKLOADS = (
    "models:fit_automatic_classifier",
    "approximate:search_graphs",
    "searches:search_trees",
    "models:fit_text_models",
    "approximate:join_stored_rows",
    "searches:search_sparse_rows",
    "models:fit_automatic_regressor",
    "approximate:search_inverted_lists",
    "models:predict_with_estimators",
    "models:fit_specialized_estimators",
    "searches:search_with_all_result_sizes",
    "searches:search_by_key",
    "searches:scan_int8_and_incomplete_rows",
    "searches:refine_device_candidates",
    "searches:copy_large_rows",
    "searches:scan_wide_rows",
    "models:run_table_commands",
    "metrics:search_with_norms",
    "metrics:search_with_powers",
    "metrics:search_with_scaled_norms",
    "metrics:search_with_angular_metrics",
    "metrics:search_with_count_metrics",
    "metrics:search_with_boolean_metrics",
    "metrics:search_with_missing_values",
)


def run_workload(name: str) -> None:
    """Run one of `WORKLOADS`. Warnings about its synthetic data are suppressed."""
    with warnings.catch_warnings(action="ignore"):
        pkgutil.resolve_name(f"{__name__}.{name}")()
