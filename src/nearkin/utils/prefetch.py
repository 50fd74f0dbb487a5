"""Overlaps reading with computation."""

import functools
from collections.abc import Iterator
from concurrent.futures import wait

from nearkin.utils.parallel import submit_call


def prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which is None, while another thread computes the next one."""
    get_next = functools.partial(next, items, None)
    item = get_next()  # on this thread, where Ctrl-C interrupts a wait for standard input
    while item is not None:
        future = submit_call(get_next)
        try:
            yield item
        finally:
            if not future.cancel():
                wait([future])
        item = get_next() if future.cancelled() else future.result()
