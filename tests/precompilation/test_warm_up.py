"""`compile_kernels` and its worker processes."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

import nearkin as nk
from nearkin.cli import app
from nearkin.precompilation import warm_up
from nearkin.precompilation.pool import run_workloads
from tests.streams import NotebookStream

UNGUARDED_SCRIPT = """
import logging, os, sys
os.environ["NUMBA_CACHE_DIR"] = sys.argv[1]
import numpy as np, nearkin as nk
from nearkin.precompilation import warm_up

print("started")
warm_up.WORKLOADS = ["searches:copy_large_rows"] * 2
print(nk.compile_kernels(n_jobs=2).is_relative_to(sys.argv[1]))

from nearkin.indexes.store.copying import copy_and_narrow
from nearkin.kernels.copying import try_lossless_copy
copy_and_narrow(np.full((10**5, 30), 0.1), allow_nan=False, n_jobs=1)
print(try_lossless_copy.stats.cache_hits.total(), try_lossless_copy.stats.cache_misses.total())
"""


def test_compile_kernels_fills_cache_from_script_without_main_guard(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "-W", "error", script_path, tmp_path / "cache"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout.split(), result.stderr) == (["started", "True", "1", "0"], "")


def test_run_workloads_reports_worker_error():
    with pytest.raises(ChildProcessError, match=r"(?s)code 1 during 'data:absent'.*AttributeError"):
        run_workloads(["data:absent"], n_jobs=1, progress=False)


def test_compile_kernels_rejects_invalid_n_jobs():
    with pytest.raises(ValueError, match="n_jobs"):
        nk.compile_kernels(n_jobs=0)


def test_compile_command_reports_missing_cache_directory(monkeypatch):
    monkeypatch.setattr(warm_up, "find_writable_directory", lambda: None)
    result = CliRunner().invoke(app, ["compile"])
    assert result.exit_code == 4
    assert "NUMBA_CACHE_DIR" in result.stderr


def test_run_workloads_draws_progress_in_notebook(monkeypatch):
    monkeypatch.setattr(sys, "stderr", NotebookStream())
    monkeypatch.setenv("TERM", "xterm-color")  # as ipykernel sets it
    run_workloads(["searches:copy_large_rows"], n_jobs=1, progress=True)
    assert "100%" in sys.stderr.getvalue()
