"""Each assumption about Dask's internals. A failure here means that a Dask release changed one."""

import operator

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("distributed", reason="needs the 'distributed' extra")

import dask.array as da
import dask.dataframe as dd

from nearkin.distributed import dask_compat
from nearkin.distributed.blocks import align_partitions, merge_graphs
from nearkin.distributed.dask_compat import TaskGraph

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture
def frame():
    table = pd.DataFrame({"x": np.arange(40.0), "key": np.arange(40) % 9})
    return dd.from_pandas(table, npartitions=4)


def compute_blocks(client, collection):
    graph = TaskGraph()
    return client.gather(graph.submit(client, graph.add_collection(collection)))


def test_task_graph_resolves_constants_futures_and_keywords(client):
    graph = TaskGraph()
    future = graph.add_future(client.submit(np.arange, 3))
    task = graph.add_task("clip", np.clip, future, a_min=graph.add_constant(1), a_max=None)
    assert client.gather(graph.submit(client, [task]))[0].tolist() == [1, 1, 2]
    array = graph.to_array(operator.add, [[future, task], [task, task]], [3, 3], np.empty(0, int))
    assert array.chunks == ((3, 3),)
    assert array.compute().tolist() == [1, 2, 4, 2, 2, 4]


def test_add_collection_returns_one_task_per_block(client, frame, tmp_path):
    blocks = compute_blocks(client, da.arange(5, chunks=2) + 1)
    assert [block.tolist() for block in blocks] == [[1, 2], [3, 4], [5]]
    frame.to_parquet(tmp_path)
    column = dd.read_parquet(tmp_path)[["x"]]  # full optimization would fuse these files
    assert list(map(len, compute_blocks(client, column))) == [10] * 4


def test_frames_are_recognized_and_have_meta(frame):
    assert dask_compat.is_dask_frame(frame)
    assert dask_compat.is_dask_frame(frame.x)
    assert not dask_compat.is_dask_frame(da.ones(3))
    assert not dask_compat.is_dask_frame(pd.DataFrame({"to_dask_array": [1]}))
    meta = dask_compat.get_frame_meta(frame)
    assert (type(meta), len(meta), list(meta.columns)) == (pd.DataFrame, 0, ["x", "key"])


@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.shuffle("key", shuffle_method="p2p"),
        lambda frame: frame.shuffle("key", shuffle_method="disk"),
        lambda frame: frame.shuffle("key", shuffle_method="tasks"),
        lambda frame: frame.shuffle("key", shuffle_method="tasks", max_branch=2),
        lambda frame: frame.merge(frame[["key"]], on="key", broadcast=False),
        lambda frame: frame.merge(frame[["key"]], on="key", broadcast=True),
    ],
)
def test_find_shuffle_tasks_detects_each_shuffle_method(client, frame, reorder):
    graph = TaskGraph()
    graph.add_collection(frame[frame.x > 3])
    assert not graph.find_shuffle_tasks()
    graph.add_collection(reorder(frame))
    assert graph.find_shuffle_tasks()


def test_zipped_partitions_share_one_shuffle(client, frame):
    shuffled = frame.assign(y=2 * frame.x).shuffle("key")
    graph = merge_graphs(*align_partitions({"X": shuffled[["x"]], "y": shuffled.y}))
    assert sum("barrier" in str(key) for key in graph._tasks) == 1
    for X, y in compute_blocks(client, dask_compat.zip_partitions(shuffled[["x"]], shuffled.y)):
        assert (2 * X.x).tolist() == y.tolist()


def test_affinity_plugin_restricts_task_and_disables_stealing(client):
    """Dask only logs a plugin's exceptions, so this inspects the scheduler's state."""
    import distributed

    def inspect_task(dask_scheduler):
        task = dask_scheduler.tasks["dependent"]
        stealing = dask_scheduler.extensions["stealing"]
        is_stealable = task in stealing.key_stealable
        awaits_duration = task in stealing.unknown_durations.get(task.prefix.name, ())
        return task.worker_restrictions, task.loose_restrictions, is_stealable, awaits_duration

    def block_until_released(shard, started, released):
        started.set()
        return released.wait(60)

    client.register_plugin(dask_compat.ShardAffinityPlugin())
    shard = client.submit(np.ones, 1, key=(f"{dask_compat.SHARD_KEY_PREFIX}-{'0a' * 16}", 0))
    started = distributed.Event()
    released = distributed.Event()
    dependent = client.submit(block_until_released, shard, started, released, key="dependent")
    try:
        assert started.wait(60)
        holders = set(client.who_has([shard])[shard.key])
        assert client.run_on_scheduler(inspect_task) == (holders, True, False, False)
    finally:
        released.set()
    assert dependent.result()
