"""Copies a user's rows, so that later changes to them cannot affect the index."""

import numpy as np

from nearkin.kernels.copying import try_lossless_copy
from nearkin.utils.arrays import COMPACT_DTYPES, NATIVE_DTYPES, Array, Rows, divide_round_up
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range
from nearkin.utils.validation import check_values, split_into_chunks

_MIN_CHUNKS_FOR_KERNEL = 8  # fewer do not amortize loading the kernel
_MAX_CHUNKS_PER_TASK = 32
_MIN_CHUNKS_PER_TASK = 4  # two threads that fault in one huge page wait for each other
_MIN_PARALLEL_BYTES = 2**23
_SAMPLE_ROW_COUNT = 16
_MIN_NARROWED_FEATURES = 5


def _cast(source: Array, target: Array) -> bool:
    """Copy `source` to `target`, and return whether every value is unchanged."""
    with np.errstate(invalid="ignore", over="ignore"):
        np.copyto(target, source, casting="unsafe")
        return np.can_cast(source.dtype, target.dtype) or np.array_equal(source, target)


def _cast_with_kernel(source: Array, target: Array) -> bool:
    """As `_cast` for contiguous floats, in one pass that also fails on NaN and infinity."""
    info = np.iinfo(np.uint8) if target.dtype == np.uint8 else np.finfo(target.dtype)
    limits = np.array([info.min, info.max], source.dtype)
    return try_lossless_copy(source.ravel(), target.ravel(), limits)


def _copy_as(dtype: type, rows: Array, allow_nan: bool, thread_count: int) -> Array | None:
    """Return a validated copy, or None if a `dtype` narrower than float64 would change a value."""
    copy: Array = np.empty(rows.shape, dtype)
    chunks = split_into_chunks(rows)
    can_use_kernel = (
        rows.dtype in (np.float32, np.float64)
        and rows.flags.c_contiguous
        and rows.flags.aligned
        and len(chunks) >= _MIN_CHUNKS_FOR_KERNEL
    )
    is_lossless = True

    def copy_chunks(chunk_slice: slice) -> None:
        nonlocal is_lossless
        task_chunks = chunks[chunk_slice]
        row_slice = slice(task_chunks[0].start, task_chunks[-1].stop)
        if is_lossless and can_use_kernel and _cast_with_kernel(rows[row_slice], copy[row_slice]):
            return
        for chunk in task_chunks:
            if not is_lossless:
                return
            if dtype is not np.uint8:  # every value that fits uint8 is valid
                check_values(rows[chunk], allow_nan, chunk.start)
            if not _cast(rows[chunk], copy[chunk]) and dtype is not np.float64:
                is_lossless = False

    chunks_per_task = min(divide_round_up(len(chunks), thread_count), _MAX_CHUNKS_PER_TASK)
    chunks_per_task = max(chunks_per_task, _MIN_CHUNKS_PER_TASK)
    run_tasks(copy_chunks, split_range(len(chunks), chunks_per_task), thread_count)
    return copy if is_lossless else None


def copy_and_narrow(rows: Rows, allow_nan: bool, n_jobs: int | None) -> Rows:
    """Return a validated copy in float64, or in uint8 or float32 where that is exact and faster.

    Dense rows of `COMPACT_DTYPES` keep their dtype.
    """
    if not isinstance(rows, np.ndarray):
        check_values(rows, allow_nan)
        return rows.astype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64)
    fits_cache = len(split_into_chunks(rows)) == 1
    if fits_cache and rows.dtype in NATIVE_DTYPES:
        check_values(rows, allow_nan)
        return np.array(rows, order="C")
    # Narrowing speeds up only searches that are bound by memory bandwidth.
    is_memory_bound = not fits_cache and rows.shape[1] >= _MIN_NARROWED_FEATURES
    sample = rows[:: 1 + len(rows) // _SAMPLE_ROW_COUNT]
    thread_count = get_thread_count(n_jobs) if rows.nbytes > _MIN_PARALLEL_BYTES else 1
    if np.dtype(rows.dtype.type) in COMPACT_DTYPES:  # in either byte order
        return _copy_as(rows.dtype.type, rows, allow_nan, thread_count)
    for dtype in (np.uint8, np.float32):
        should_try = is_memory_bound or np.can_cast(rows.dtype, dtype)
        if should_try and _cast(sample, np.empty(sample.shape, dtype)):
            copy = _copy_as(dtype, rows, allow_nan, thread_count)
            if copy is not None:
                return copy
    return _copy_as(np.float64, rows, allow_nan, thread_count)
