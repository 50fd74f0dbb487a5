"""A FIFO queue of cache lines, which are prefetched a few at a time during other computation.

A core has only a few dozen cache misses outstanding, and a longer burst of prefetches gains little.
So a search queues the lines that its next step reads, and the loops of all interleaved searches
prefetch them at about the rate at which memory delivers them.
"""

import numpy as np

from nearkin.jit.simd import (
    I64,
    U8,
    Lanes,
    Pointer,
    broadcast,
    emit_for,
    emit_if,
    make_constant,
    minimum,
    where,
)
from nearkin.jit.structs import Struct, StructBuffer, int64_field, pointer_field
from nearkin.utils.arrays import allocate_aligned

_LINE_BITS = 6
_LANE_COUNT = 8
_CAPACITY = 1024
_BURST_LINE_COUNT = 12


class PrefetchQueue(Struct):
    """Lines beyond the capacity are discarded, which affects only speed."""

    addresses: Pointer = pointer_field(I64)
    is_shared: Lanes = int64_field()
    head: Lanes = int64_field()
    tail: Lanes = int64_field()

    @classmethod
    def allocate(cls, search_count: int) -> StructBuffer:
        addresses = allocate_aligned((_CAPACITY + _LANE_COUNT,), np.int64)
        addresses[:] = addresses.ctypes.data
        return cls.pack(addresses=addresses, is_shared=search_count > 1)

    def begin_push(self) -> None:
        """Restart at index 0 if the queue is empty or full."""
        is_active = (self.head < self.tail) & (self.tail < _CAPACITY)
        self.head = where(is_active, self.head, 0)
        self.tail = where(is_active, self.tail, 0)

    def push_bytes(self, start: Pointer, byte_count: Lanes) -> None:
        """Append the lines of a range that starts and ends at multiples of 64."""
        addresses = self.addresses
        tail = self.tail
        line_count = byte_count >> _LINE_BITS
        first_lines = (make_constant(range(_LANE_COUNT), I64) << _LINE_BITS) + start.address

        def store_vector(line: Lanes) -> None:
            addresses.store(minimum(tail + line, _CAPACITY), first_lines + (line << _LINE_BITS))

        emit_for(0, line_count, _LANE_COUNT, [], store_vector)
        self.tail = minimum(tail + line_count, _CAPACITY)

    def end_push(self) -> None:
        """Start prefetching. The tail is padded with a cached line, which saves a bounds check."""
        self.addresses.store(self.tail, broadcast(self.start.address, _LANE_COUNT))
        self.prefetch_lines(_BURST_LINE_COUNT)

    def prefetch_lines(self, line_count: int) -> None:
        """Prefetch `line_count` lines, or twice as many for one search, which reads them next."""
        self._pop_lines(line_count)
        emit_if(self.is_shared == 0, lambda: self._pop_lines(line_count))

    def _pop_lines(self, line_count: int) -> None:
        addresses = self.addresses
        head = self.head
        tail = self.tail
        for start in range(0, line_count, _LANE_COUNT):
            count = min(line_count - start, _LANE_COUNT)
            for offset in range(count):
                Pointer(addresses.load(head + offset), U8).prefetch()
            head = minimum(head + count, tail)
        self.head = head
