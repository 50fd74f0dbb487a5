"""A stable, parallel counting sort."""

import numpy as np

from nearkin.jit.compiler import kernel
from nearkin.utils.arrays import Array, Ints, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range

_MIN_TASK_SIZE = 2**15


@kernel
def _count_keys(keys: Array, counts: Ints) -> None:
    for key in keys:
        counts[key] += 1


@kernel
def _convert_counts_to_offsets(counts: Ints) -> None:
    """Replace `counts[task, key]` by the sum of those before it, by key and then by task."""
    total = 0
    for key in range(counts.shape[1]):
        for task in range(len(counts)):
            count = counts[task, key]
            counts[task, key] = total
            total += count


@kernel
def _scatter_indices(keys: Array, first_index: int, offsets: Ints, order: Ints) -> None:
    for index, key in enumerate(keys):
        order[np.uint64(offsets[key])] = first_index + index
        offsets[key] += 1


def argsort_keys(keys: Array, key_count: int, thread_count: int) -> tuple[Ints, Ints]:
    """Sort integer `keys`, which must be in `range(key_count)`, and keep the order of equal ones.

    Returns
    -------
    order : array of shape (len(keys),)
    offsets : array of shape (key_count + 1,)
        The indices of key i are `order[offsets[i]:offsets[i + 1]]`.
    """
    # Each task has a counter for every key, and those are summed serially.
    task_count = min(thread_count, 1 + len(keys) // max(_MIN_TASK_SIZE, 2 * key_count))
    key_slices = split_range(len(keys), divide_round_up(len(keys), task_count))
    counts = np.zeros((len(key_slices), key_count), np.int64)
    order = np.empty(len(keys), np.int64)

    def count_keys(task: int) -> Array:
        task_keys = np.require(keys[key_slices[task]], np.uint32, ["C", "W"])
        _count_keys(task_keys, counts[task])
        return task_keys

    def scatter_indices(task: int) -> None:
        _scatter_indices(keys_by_task[task], key_slices[task].start, counts[task], order)

    keys_by_task = run_tasks(count_keys, range(len(key_slices)), thread_count)
    _convert_counts_to_offsets(counts)
    offsets = np.append(counts[0], len(keys))
    run_tasks(scatter_indices, range(len(key_slices)), thread_count)
    return order, offsets
