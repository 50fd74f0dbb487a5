"""The queue of cache lines that graph searches prefetch."""

import numba
import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel
from nearkin.jit.simd import U8, Pointer
from nearkin.kernels.ann.prefetch_queue import PrefetchQueue


def emit_push(address, start, byte_count):
    queue = PrefetchQueue(address)
    queue.begin_push()
    queue.push_bytes(Pointer(start, U8), byte_count)
    queue.end_push()


@numba.njit
def call_push(address, queue_address, start, byte_count):
    call_microkernel(address, queue_address, start, byte_count)


def push_lines(queue, start, line_count):
    """Return the addresses that are still queued."""
    address = compile_microkernel("test prefetch queue", emit_push, persist=False)
    call_push(address, queue.address, start, 64 * line_count)
    head, tail = (queue.words[PrefetchQueue.fields[name].index] for name in ("head", "tail"))
    return queue.values["addresses"][head:tail].tolist()


def test_queue_prefetches_lines_in_order():
    queue = PrefetchQueue.allocate(search_count=4)
    first_lines = list(range(6400, 6400 + 64 * 30, 64))
    second_lines = list(range(64_000, 64_000 + 64 * 5, 64))
    assert push_lines(queue, 6400, 30) == first_lines[12:]
    assert push_lines(queue, 64_000, 5) == first_lines[24:] + second_lines
    assert push_lines(queue, 0, 0) == []


def test_queue_discards_lines_beyond_its_capacity():
    size = len(PrefetchQueue.allocate(search_count=4).values["addresses"])
    guarded = np.zeros(4 * size, np.int64)
    queue = PrefetchQueue.pack(addresses=guarded, is_shared=True)
    assert 0 < len(push_lines(queue, 6400, 3 * size)) < size
    assert not guarded[size:].any()
    assert push_lines(queue, 0, 13) == [64 * 12]
