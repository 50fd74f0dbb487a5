"""Arrays of vectors with one byte per coordinate (see `kernels.ann.quantized`)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin.indexes.store.vector_store import find_first_equal_rows
from nearkin.jit.structs import StructBuffer
from nearkin.kernels.ann.quantized import (
    MAX_CODE,
    SCALE,
    SQUARED_NORM,
    QuantizedTable,
    find_nearest_centroids,
)
from nearkin.utils.arrays import Array, Ints, allocate_aligned
from nearkin.utils.parallel import run_tasks, split_range
from nearkin.utils.state import StateDict, get_checked_array

_IGNORED_MANTISSA_BITS = 14  # when terms are compared
_TASK_MULTIPLY_ADDS = 2**27


def create_default_origins(dimension: int) -> Array:
    return np.zeros((1, dimension), np.float32)


@dataclass
class QuantizedVectors:
    codes: Array
    terms: Array
    origins: Array
    """Of shape (a power of two, dimension). The first is 0."""

    @classmethod
    def allocate(cls, row_count: int, origins: Array) -> Self:
        codes = allocate_aligned((row_count, origins.shape[1]), np.uint8)
        return cls(codes, np.empty((row_count, 2), np.float32), origins)

    @classmethod
    def from_values(cls, values: Array) -> Self:
        """Quantize encoded coordinates, with a residual norm of 0 and no origin but 0."""
        origins = create_default_origins(values.shape[1])
        return cls.from_offsets(values, origins, np.zeros(len(values), np.int32))

    @classmethod
    def from_offsets(cls, offsets: Array, origins: Array, origin_indices: Array) -> Self:
        """Quantize offsets from `origins[origin_indices]`, with a residual norm of 0."""
        scales = np.maximum(np.abs(offsets).max(axis=1), 1e-20) / MAX_CODE
        quantized = cls.allocate(len(offsets), origins)
        quantized.codes[:] = np.rint(offsets / scales[:, None]) + MAX_CODE
        scale_bits = scales.astype(np.float32).view(np.int32) & -len(origins)
        quantized.terms.view(np.int32)[:, SCALE] = scale_bits | origin_indices
        quantized.terms[:, SQUARED_NORM] = np.square(quantized.decode_offsets()).sum(axis=1)
        return quantized

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def dimension(self) -> int:
        return int(self.codes.shape[1])

    def slice_rows(self, row_slice: slice) -> Self:
        """Return a view of some rows."""
        return replace(self, codes=self.codes[row_slice], terms=self.terms[row_slice])

    def take_rows(self, indices: Array) -> Self:
        """Return a copy of some rows."""
        subset = self.allocate(len(indices), self.origins)
        np.take(self.codes, indices, axis=0, out=subset.codes, mode="clip")  # needs no buffer
        subset.terms[:] = self.terms[indices]
        return subset

    def get_origin_indices(self) -> Array:
        return self.terms.view(np.int32)[:, SCALE] & len(self.origins) - 1

    def decode_offsets(self) -> Array:
        """Return each row's coordinates relative to its origin."""
        return (self.codes - np.float32(MAX_CODE)) * self.terms[:, SCALE, None]

    def decode_values(self) -> Array:
        values = self.decode_offsets()
        if len(self.origins) > 1:
            values += self.origins[self.get_origin_indices()]
        return values

    def find_first_equal(self) -> Ints:
        """Return, for each row, the first with its code and origin, and nearly its terms."""
        rounded_terms = self.terms.view(np.int32) >> _IGNORED_MANTISSA_BITS
        first_equal_codes = find_first_equal_rows(self.codes)
        return find_first_equal_rows(
            np.column_stack([first_equal_codes, rounded_terms, self.get_origin_indices()])
        )

    def create_table(self) -> StructBuffer:
        return QuantizedTable.from_arrays(self.codes, self.terms, self.origins)

    def assign_centroids(self, centroids: Self, thread_count: int) -> Array:
        """Return the index of each row's nearest centroid."""
        table = self.create_table()
        centroid_table = centroids.create_table()

        def assign_rows(row_slice: slice) -> Array:
            return find_nearest_centroids(table, row_slice, centroid_table)

        tasks = split_range(len(self), 16 + _TASK_MULTIPLY_ADDS // centroids.codes.size)
        return np.concatenate(run_tasks(assign_rows, tasks, thread_count))

    def get_state(self) -> StateDict:
        return {"codes": self.codes, "terms": self.terms}

    @classmethod
    def from_state(cls, state: StateDict, origins: Array) -> Self:
        dimension = origins.shape[1]
        codes = get_checked_array(state, "codes", np.uint8, (None, dimension), (0, 2 * MAX_CODE))
        terms = get_checked_array(state, "terms", np.float32, (len(codes), 2), (-1e37, 1e37))
        quantized = cls.allocate(len(codes), origins)
        quantized.codes[:] = codes
        quantized.terms[:] = terms
        return quantized
