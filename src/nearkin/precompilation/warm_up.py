"""Fill the kernel cache of this installation."""

import errno
from pathlib import Path

from nearkin.jit.cache import find_writable_directory
from nearkin.precompilation.pool import run_workloads
from nearkin.precompilation.workloads import WORKLOADS
from nearkin.utils.validation import check_n_jobs


def compile_kernels(*, n_jobs: int | None = None, progress: bool = True) -> Path:
    """Compile the kernels of the built-in metrics and models, so that no first use pauses.

    Kernels that are already in the cache, or precompiled in the wheel, are not compiled again.

    Parameters
    ----------
    n_jobs : int, optional
        The number of worker processes. None and -1 mean one for each available core.
    progress : bool, default=True
        Whether to draw a progress bar, if standard error is a terminal or a notebook.

    Returns
    -------
    cache_directory : pathlib.Path

    Raises
    ------
    OSError
        If no cache directory is writable.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.compile_kernels()  # doctest: +SKIP
    """
    check_n_jobs(n_jobs)
    cache_directory = find_writable_directory()
    if cache_directory is None:
        message = "No cache directory is writable. Set NUMBA_CACHE_DIR to one that is."
        raise OSError(errno.EROFS, message)
    run_workloads(list(WORKLOADS), n_jobs, progress)
    return cache_directory
