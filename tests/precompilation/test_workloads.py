"""The workloads must reach everything that a wheel should hold."""

import numpy as np

from nearkin.metrics import METRIC_NAMES, resolve_metric
from nearkin.precompilation.pool import run_workloads
from nearkin.precompilation.wheel import list_defined_kernels
from nearkin.precompilation.workloads import WORKLOADS, metrics, run_workload

METRIC_WORKLOADS = [name for name in WORKLOADS if name.startswith("metrics:")]


def test_workloads_call_every_kernel():
    names = [name for name in WORKLOADS if name not in METRIC_WORKLOADS]
    assert list_defined_kernels() - run_workloads(names, n_jobs=1, progress=False) == set()


def test_workloads_use_every_built_in_metric(monkeypatch):
    used_classes = set()
    monkeypatch.setattr(metrics, "_run_trees", lambda metric, rows: used_classes.add(type(metric)))
    for function_name in ("create_vectors", "run_scans", "run_searchers", "FlatScan"):
        monkeypatch.setattr(metrics, function_name, lambda *arguments: None)
    for name in METRIC_WORKLOADS:
        run_workload(name)
    names = METRIC_NAMES - {"precomputed", "pyfunc"}
    assert {type(resolve_metric(name, {}, np.eye(2))) for name in names} <= used_classes
