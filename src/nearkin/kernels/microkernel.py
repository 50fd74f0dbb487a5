"""The register-blocked inner loop of a quantized scan.

Rows are encoded as small integers and stored in code blocks. One *step* of a block is one or two
64-byte vectors, which hold a few features of each of its rows. A `MicroKernel` compares a block
with a group of queries, with every total in a register, and converts the totals to approximate
distances (see `quantized_scan`).

The implementations are in `dot_microkernels` and `difference_microkernels`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from nearkin.jit.compiler import has_host_feature
from nearkin.jit.simd import (
    I32,
    I64,
    U8,
    Dtype,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    make_constant,
    minimum,
)
from nearkin.kernels.integer_simd import VECTOR_BYTES
from nearkin.utils.arrays import divide_round_up


@dataclass(frozen=True)
class MicroKernel(ABC):
    """A code format and the instructions that compare it."""

    block_size: ClassVar[int]
    """The number of rows in a code block."""
    features_per_step: ClassVar[int]
    vectors_per_step: ClassVar[int] = 1
    """With 2, each load of a query serves twice the rows, in twice the registers."""
    query_bytes_per_step: ClassVar[int] = 4
    """A query's codes for one step are repeated to fill this size, and loaded as a broadcast."""
    interleave: ClassVar[int] = 1
    """With 2, a step alternates between rows of the block's first and second half."""

    @property
    def query_group_size(self) -> int:
        """The largest number of queries whose totals fit in registers."""
        return 8 if has_host_feature("avx512bw") else 5

    @property
    def bytes_per_step(self) -> int:
        return self.vectors_per_step * VECTOR_BYTES

    @property
    def unroll_factor(self) -> int:
        """The number of steps in one loop iteration."""
        return 2 // self.vectors_per_step

    def count_steps(self, feature_count: int) -> int:
        """Return the number of steps for `feature_count` features, with padding."""
        features_per_iteration = self.features_per_step * self.unroll_factor
        return divide_round_up(feature_count, features_per_iteration) * self.unroll_factor

    @abstractmethod
    def compute_totals(self, operands: BlockOperands) -> State:
        """Return a vector for each query, with an integer total for each row of the block."""

    @abstractmethod
    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        """Convert one query's `totals` to float32 or small unsigned approximate distances.

        `row_terms` is the two float32 vectors that are stored with the block.
        """


@dataclass
class BlockOperands:
    """One code block and one group of queries."""

    block: Pointer
    query_codes: list[Pointer]
    filter_params: list[Pointer]
    step_count: Lanes
    microkernel: MicroKernel

    def accumulate(
        self,
        totals: State,
        add_step: Callable[[Lanes, Lanes, Lanes], Lanes],
        start: Lanes | int = 0,
        max_step_count: int = 2**40,
    ) -> State:
        """Emit `total = add_step(total, row_bytes, query_bytes)` for each query and step."""
        microkernel = self.microkernel

        def add_vectors(total: Lanes, row_vectors: State, query_bytes: Lanes) -> Lanes:
            size = len(total) // microkernel.vectors_per_step
            parts = (total[lane : lane + size] for lane in range(0, len(total), size))
            return concatenate(
                [
                    add_step(part, row_bytes, query_bytes)
                    for part, row_bytes in zip(parts, row_vectors, strict=True)
                ]
            )

        def add_unrolled_steps(first_step: Lanes, *initial: Lanes) -> State:
            sums: State = initial
            for offset in range(microkernel.unroll_factor):
                step = first_step + offset
                codes = self.block + step * microkernel.bytes_per_step
                row_vectors = [
                    codes.load(vector * VECTOR_BYTES, VECTOR_BYTES)
                    for vector in range(microkernel.vectors_per_step)
                ]
                sums = [
                    add_vectors(total, row_vectors, self.broadcast_step(query, step).view(U8))
                    for total, query in zip(sums, self.query_codes, strict=True)
                ]
            return sums

        stop = minimum(self.step_count, start + max_step_count)
        return emit_for(start, stop, microkernel.unroll_factor, totals, add_unrolled_steps)

    def broadcast_step(self, query_codes: Pointer, step: Lanes) -> Lanes:
        """Load a query's bytes for `step`, repeated to fill a vector."""
        size = self.microkernel.query_bytes_per_step
        dtype = I32 if size == 4 else I64
        value = (query_codes + step * size).view(dtype).load(0, size // dtype.itemsize)
        return broadcast(value, VECTOR_BYTES // dtype.itemsize)

    def create_zero_totals(self, dtype: Dtype) -> State:
        zeros = [0] * self.microkernel.block_size
        return [make_constant(zeros, dtype) for _ in self.query_codes]
