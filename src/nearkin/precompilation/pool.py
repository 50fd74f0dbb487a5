"""Run workloads in worker processes, since Numba compiles on one thread in each.

The workers are plain subprocesses. `multiprocessing` would import the caller's main module again,
and refuses to start children from a daemon process.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from nearkin.utils.memory import get_available_memory
from nearkin.utils.parallel import acquire_scratch, get_thread_count, run_tasks
from nearkin.utils.progress import show_progress

REPLY_PREFIX = "nearkin worker: "
"""Distinguishes a worker's reply from other output, such as warnings."""

_WORKER_BYTES = 600 * 2**20


class _Worker:
    """A process that runs `nearkin.precompilation.worker`."""

    def __init__(self, lock_directory: str, environment: Mapping[str, str]) -> None:
        # The caller may have found the package through a modified `sys.path`.
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nearkin.precompilation.worker", lock_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**environment, "PYTHONPATH": import_path, "OMP_NUM_THREADS": "1"},
            text=True,
            errors="replace",
        )

    def run_command(self, command: str, argument: str) -> list[str]:
        """Run a command, and return the names of the kernels that the process has used."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # the output has the cause
            print(json.dumps([command, argument]), file=process.stdin, flush=True)
        output = []
        for line in process.stdout:
            if line.startswith(REPLY_PREFIX):
                return json.loads(line.removeprefix(REPLY_PREFIX))
            output.append(line)
        raise ChildProcessError(
            f"A compilation worker exited with code {process.wait()} during {argument!r}.\n"
            + "".join(output).strip()
        )

    def close(self) -> None:
        self._process.kill()  # cache entries are written atomically
        self._process.communicate()


def run_workloads(
    names: Sequence[str],
    n_jobs: int | None,
    progress: bool,
    environment: Mapping[str, str] = os.environ,
    export_directory: Path | None = None,
) -> set[str]:
    """Run the workloads with these `names`, and return the names of the kernels that they used.

    With an `export_directory`, the workers then write their entries for each CPU tier there.
    """
    worker_count = min(get_thread_count(n_jobs), max(1, get_available_memory() // _WORKER_BYTES))
    idle_workers: list[_Worker] = []
    completed_names = []
    step_count = len(names) + bool(export_directory)
    with contextlib.ExitStack() as stack:
        lock_directory = stack.enter_context(tempfile.TemporaryDirectory())
        report_progress = stack.enter_context(show_progress("Compiling", progress))
        report_progress(0, step_count)

        def start_worker() -> _Worker:
            return stack.enter_context(contextlib.closing(_Worker(lock_directory, environment)))

        def run_workload(name: str) -> list[str]:
            with acquire_scratch(idle_workers, start_worker) as worker:
                kernel_names = worker.run_command("run", name)
            completed_names.append(name)
            report_progress(len(completed_names), step_count)
            return kernel_names

        def export_entries(worker: _Worker) -> list[str]:
            return worker.run_command("export", str(export_directory))

        replies = run_tasks(run_workload, names, worker_count)
        if export_directory:
            replies += run_tasks(export_entries, idle_workers, worker_count)
    return {name for reply in replies for name in reply}
