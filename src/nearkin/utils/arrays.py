"""The array types that pass between layers, and helpers for them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Integer = int | np.int64
"""A signed 64-bit integer in a kernel, where the two are one type."""
type SparseRows = sparse.csr_array
"""With sorted indices and no duplicates."""
type Rows = Array | SparseRows
"""A two-dimensional array. Narrow it with `isinstance(rows, np.ndarray)`."""
type MatrixLike = Any
"""What users pass as rows: an array-like, a data frame, a sparse matrix or `DiskRows`."""
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
"""Its `kind` is "V", and it supports neither the buffer protocol nor `torch.from_numpy`."""
COMPACT_DTYPES: frozenset[np.dtype[Any]] = frozenset(
    [np.dtype(np.int8), np.dtype(np.float16), BFLOAT16]
)
"""Rows of these dtypes are never copied to a wider one, and bound the memory of their index."""
NATIVE_DTYPES: frozenset[np.dtype[Any]] = COMPACT_DTYPES | frozenset(
    map(np.dtype, (np.float32, np.float64, np.uint8))
)
"""The dtypes that microkernels read without a converted copy."""
_STORAGE_DTYPES = tuple(map(np.dtype, ("uint8", "int8", "float16", "bfloat16", "float32")))
_CAST_CHUNK_VALUES = 2**17
EMPTY_INTS: Ints = np.empty(0, np.int64)
EMPTY_FLOATS: Floats = np.empty(0)
_CACHE_LINE_BYTES = 64


def divide_round_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def compute_offsets(counts: Ints | Bools) -> Ints:
    """Return the start of each run with these lengths, followed by their sum."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def is_ascending(values: Ints) -> bool:
    """Return whether `values` increase strictly."""
    return bool((values[1:] > values[:-1]).all())


def take_rows(rows: Rows, positions: Ints) -> Rows:
    return rows.take(positions, axis=0) if isinstance(rows, np.ndarray) else rows[positions]


def find_storage_dtype(dtypes: Collection[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the narrowest of `NATIVE_DTYPES` that holds all `dtypes`, or else float64."""
    for storage_dtype in _STORAGE_DTYPES:
        if all(np.can_cast(dtype, storage_dtype) for dtype in dtypes):
            return storage_dtype
    return np.dtype(np.float64)


def _is_representable(rows: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` holds every value of `rows` exactly."""
    if np.can_cast(rows.dtype, dtype):
        return True
    chunk_size = 1 + _CAST_CHUNK_VALUES // rows.shape[1]
    chunks = (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))
    with np.errstate(invalid="ignore", over="ignore"):
        return all(np.array_equal(chunk.astype(dtype), chunk, equal_nan=True) for chunk in chunks)


def find_stacked_dtype(blocks: Sequence[Array]) -> np.dtype[Any]:
    """Return a dtype that holds all values of `blocks`: that of a compact block, if it does."""
    dtypes = dict.fromkeys(block.dtype for block in blocks)
    for dtype in dtypes:
        if dtype in COMPACT_DTYPES and all(_is_representable(block, dtype) for block in blocks):
            return dtype
    return find_storage_dtype([block.dtype for block in blocks if len(block)] or dtypes)


def stack_rows(blocks: Sequence[Rows]) -> Rows:
    """Concatenate dense or sparse blocks. A single block is returned without a copy."""
    if len(blocks) == 1:
        return blocks[0]
    if not isinstance(blocks[0], np.ndarray):
        return sparse.vstack(blocks, "csr")
    if not any(block.dtype in COMPACT_DTYPES for block in blocks):
        return np.concatenate(blocks)
    return np.concatenate(blocks, dtype=find_stacked_dtype(blocks), casting="unsafe")


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Return an uninitialized array at the start of a cache line, for aligned SIMD loads."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


def create_compress_table(lane_count: int) -> Array:
    """Return, for each bitmask, the uint8 permutation that moves its set lanes to the front."""
    bits = (np.arange(2**lane_count)[:, None] >> np.arange(lane_count)) & 1
    return np.argsort(-bits, axis=1, kind="stable").astype(np.uint8)
