"""All use of Dask's internals: task specifications, frame plans and scheduler state.

Dask does not keep these stable. tests/distributed/test_dask_compat.py checks each assumption.
"""

import re
import uuid
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

import dask.array as da
from dask.task_spec import DataNode, Task
from dask.task_spec import TaskRef as TaskRef
from distributed import Client, Future, SchedulerPlugin
from distributed.active_memory_manager import ReduceReplicas

from nearkin.utils.arrays import Array

SHARD_KEY_PREFIX = "nearkin-shard"
BROADCAST_KEY_PREFIX = "nearkin-model"
"""For a single shard, which Dask may copy to any worker that has queries."""

# Matches intermediate tasks only, because a persisted frame keeps the name of its final task.
_SHUFFLE_TASK_NAME = re.compile(
    r"(shuffle|join)-transfer|shuffle-partition|group-(task|simple)shuffle|inter-broadcastjoin"
)


class TaskGraph:
    """A low-level task graph, which is much cheaper to build than `dask.delayed` objects."""

    def __init__(self, *subgraphs: TaskGraph) -> None:
        self._tasks: dict[Hashable, Any] = {}
        self._token = uuid.uuid4().hex
        for subgraph in subgraphs:
            self._tasks.update(subgraph._tasks)

    def _create_key(self, label: str) -> Hashable:
        return f"nearkin-{label}-{self._token}", len(self._tasks)

    def add_task(
        self, label: str, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> TaskRef:
        key = self._create_key(label)
        self._tasks[key] = Task(key, function, *args, **kwargs)
        return TaskRef(key)

    def add_constant(self, value: object) -> TaskRef:
        """Embed `value` in the graph. Unlike scattered data, it survives the loss of any worker."""
        key = self._create_key("input")
        self._tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add_future(self, future: Future) -> TaskRef:
        """Refer to a result on the cluster, and keep it there for the lifetime of this graph."""
        self._tasks[future.key] = future
        return TaskRef(future.key)

    def get_future(self, ref: TaskRef) -> Future:
        """Invert `add_future`."""
        return self._tasks[ref.key]

    def add_collection(self, collection: Any) -> list[TaskRef]:
        """Add the tasks of a Dask array, frame or series, and return one reference per block."""
        if is_dask_frame(collection):
            # Full optimization may fuse partitions, so results would not align with the frame.
            blocks = collection.simplify().to_delayed(optimize_graph=False)
        else:
            blocks = collection.to_delayed().ravel()
        self._tasks.update(blocks[0].dask)  # all blocks share one graph
        return [TaskRef(block.key) for block in blocks]

    def find_shuffle_tasks(self) -> set[str]:
        """Return the task names of every shuffle, sort or join that has not run yet."""
        names = {key[0] for key in self._tasks if isinstance(key, tuple)}
        return set(filter(_SHUFFLE_TASK_NAME.search, names))

    def submit(self, client: Client, outputs: Sequence[TaskRef]) -> list[Future]:
        if not outputs:
            return []
        return client.get(self._tasks, [output.key for output in outputs], sync=False)

    def to_array(
        self,
        concatenate: Callable[..., Array],
        batches_by_block: Sequence[Sequence[TaskRef]],
        row_counts: Sequence[float],
        meta: Array,
    ) -> da.Array:
        """Return a lazy array with the dtype and row shape of `meta`, and the given blocks."""
        name = f"nearkin-result-{uuid.uuid4().hex}"
        tasks = dict(self._tasks)
        for block_index, batches in enumerate(batches_by_block):
            key = (name, block_index) + (0,) * (meta.ndim - 1)
            tasks[key] = Task(key, concatenate, *batches)
        chunks = (tuple(row_counts), *((length,) for length in meta.shape[1:]))
        return da.Array(tasks, name, chunks, meta=meta)


def is_dask_frame(data: object) -> bool:
    """Return whether `data` is a Dask frame or series, without the slow import of their classes."""
    return hasattr(type(data), "to_dask_array")


def get_frame_meta(frame: Any) -> Any:
    """Return an empty pandas object with the columns of a Dask frame or series."""
    return frame._meta


def _pack_partitions(*partitions: object) -> tuple[object, ...]:
    return partitions


def zip_partitions(first: Any, *others: Any) -> Any:
    """Return a collection of tuples of corresponding partitions, which Dask plans as one."""
    return first.map_partitions(
        _pack_partitions,
        *others,
        enforce_metadata=False,
        align_dataframes=False,
        meta=get_frame_meta(first),
    )


def _is_shard(task: Any) -> bool:
    return bool(task.prefix.name == SHARD_KEY_PREFIX)


class _ReduceOtherReplicas(ReduceReplicas):
    """Drop idle replicas as Dask does, except those of a broadcast model.

    A worker would have to fetch that again, and rebuild its index, after every pause.
    """

    def run(self) -> Generator[Any, Any]:
        for suggestion in super().run():
            if suggestion.ts.prefix.name != BROADCAST_KEY_PREFIX:
                yield suggestion


class ShardAffinityPlugin(SchedulerPlugin):
    """Schedule each task on the worker that holds its shard.

    By default Dask copies a shard to any idle worker, which must then rebuild its index. Worker
    annotations cannot prevent that: graph optimization drops them, and they would name the wrong
    worker once a lost shard has been rebuilt. The restrictions set here are loose, so no task
    waits for a worker that has left. The plugin also keeps the replicas of broadcast models.
    """

    name = "nearkin-shard-affinity"
    idempotent = True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        if memory_manager := scheduler.extensions.get("amm"):
            for policy in list(memory_manager.policies):
                if type(policy) is ReduceReplicas:
                    memory_manager.policies.remove(policy)
                    memory_manager.add_policy(_ReduceOtherReplicas())

    def transition(self, key: Hashable, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        task = self._scheduler.tasks.get(key)
        if task is None:
            return
        if finish == "memory" and _is_shard(task):
            for dependent in task.waiters or ():
                self._restrict_to_holders(dependent, task)
        elif finish in ("waiting", "processing"):
            shards = list(filter(_is_shard, task.dependencies))
            for shard in shards:
                self._restrict_to_holders(task, shard)
            if finish == "processing" and (shards or _is_shard(task)):
                self._disable_work_stealing(task)

    def _restrict_to_holders(self, task: Any, shard: Any) -> None:
        if shard.who_has:
            addresses = {worker.address for worker in shard.who_has}
            self._scheduler.set_restrictions({task.key: addresses})
            task.loose_restrictions = True

    def _disable_work_stealing(self, task: Any) -> None:
        if stealing := self._scheduler.extensions.get("stealing"):
            stealing.remove_key_from_stealable(task)
            # Otherwise the task becomes stealable again once its prefix has a known duration.
            stealing.unknown_durations.get(task.prefix.name, set()).discard(task)
