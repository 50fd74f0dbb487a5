"""Arrays and frames as consecutive blocks of rows in a task graph."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import narwhals.stable.v2 as nw
import numpy as np
import polars as pl
from distributed import Client, Future
from scipy import sparse

from nearkin.distributed.dask_compat import (
    TaskGraph,
    TaskRef,
    get_frame_meta,
    is_dask_frame,
    zip_partitions,
)
from nearkin.utils.arrays import Ints, compute_offsets

type Block = Any
"""An in-memory array, sparse matrix, frame or series."""
type Collection = Any
"""A Dask array, frame or series, or a `Block`."""


class UnorderedRowsError(ValueError):
    """An operation needs a row order that Dask does not guarantee."""

    def __init__(self, input_name: str, consequence: str) -> None:
        super().__init__(input_name, consequence)

    def __str__(self) -> str:
        input_name, consequence = self.args
        return (
            f"{input_name} comes from a shuffle, sort or join, whose row order Dask may change on "
            f"each computation, so {consequence}. First run frame = frame.persist() on the whole "
            "frame, or write it to Parquet and read it back."
        )


def slice_rows(block: Block, start: int, stop: int) -> Block:
    if sparse.issparse(block):
        return block.tocsr()[start:stop]
    return block.iloc[start:stop] if hasattr(block, "iloc") else block[start:stop]


def concatenate_rows(*blocks: Block) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, np.ma.MaskedArray):
        return np.ma.concatenate(blocks)
    if isinstance(first, np.ndarray):
        return np.concatenate(blocks)
    if sparse.issparse(first):
        return sparse.vstack(blocks, "csr")
    if isinstance(first, pl.DataFrame):
        return pl.concat(blocks, how="vertical_relaxed")
    if len(first.shape) == 1:
        return np.concatenate([series.to_numpy() for series in blocks])
    return nw.concat(map(nw.from_native, blocks)).to_native()


class _BlockInfo(NamedTuple):
    shape: tuple[int, ...]
    columns: list[object] | None
    value_count: int


def _get_block_info(block: Block) -> _BlockInfo:
    columns = list(block.columns) if hasattr(block, "columns") else None
    value_count = block.nnz if sparse.issparse(block) else int(np.prod(block.shape))
    return _BlockInfo(block.shape, columns, value_count)


@dataclass(frozen=True)
class RowBlocks:
    """One input of a distributed call."""

    name: str
    """The parameter's name, for error messages."""
    graph: TaskGraph
    refs: list[TaskRef]
    row_counts: list[Any]
    """By block; NaN where Dask does not know."""
    meta: Any = None
    """An object with the blocks' `columns` or `shape`."""
    block_names: Sequence[str] = ()
    """For error messages. By default, blocks are numbered."""
    row_shape: tuple[int, ...] = ()
    """Set by `persist_blocks`."""
    value_count: int = 0
    """The number of stored values. Set by `persist_blocks`."""

    @classmethod
    def from_collection(cls, data: Collection, name: str) -> Self:
        """Wrap a Dask collection, or an in-memory object as a single block."""
        graph = TaskGraph()
        if not dask.is_dask_collection(data):
            block = data if hasattr(data, "shape") else np.asarray(data)
            if not block.shape:
                raise ValueError(f"{name} needs an entry for each row; got {block!r}.")
            return cls(name, graph, [graph.add_constant(block)], [block.shape[0]], block)
        if isinstance(data, da.Array) and data.ndim:
            rechunked = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
            refs = graph.add_collection(rechunked)
            return cls(name, graph, refs, list(rechunked.chunks[0]), data)
        if is_dask_frame(data):
            refs = graph.add_collection(data)
            return cls(name, graph, refs, [np.nan] * len(refs), get_frame_meta(data))
        raise TypeError(f"{name} must be an array or a frame; got {data!r}.")

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def offsets(self) -> Ints:
        return compute_offsets(np.array(self.row_counts, np.int64))

    @property
    def has_known_row_counts(self) -> bool:
        return not np.isnan(self.row_counts).any()

    @property
    def has_fixed_order(self) -> bool:
        """An array's graph is fixed, but Dask plans a frame again for each column selection."""
        return not (hasattr(self.meta, "columns") and self.graph.find_shuffle_tasks())

    def describe_block(self, block_index: int) -> str:
        if self.block_names:
            return self.block_names[block_index]
        return f"block {block_index} of {self.name}"

    def gather_block_stats[Stats](
        self, client: Client, compute_stats: Callable[[Block], Stats]
    ) -> list[Stats]:
        """Return `compute_stats(block)` for each block that may have rows."""
        tasks = [
            self.graph.add_task("stats", compute_stats, ref)
            for ref, row_count in zip(self.refs, self.row_counts, strict=True)
            if row_count != 0
        ]
        return client.gather(self.graph.submit(client, tasks))

    def add_slices(self, graph: TaskGraph, start: int, stop: int) -> list[TaskRef]:
        """Return blocks that hold the non-empty range of rows. `graph` includes `self.graph`."""
        first_block = int(self.offsets.searchsorted(start, "right")) - 1
        slices = []
        for block_index in range(first_block, self.offsets.searchsorted(stop)):
            ref = self.refs[block_index]
            row_count = self.row_counts[block_index]
            if row_count == 0:
                continue
            offset = int(self.offsets[block_index])
            bounds = max(start - offset, 0), min(stop - offset, row_count)
            is_whole_block = bounds == (0, row_count)
            slices.append(
                ref if is_whole_block else graph.add_task("slice", slice_rows, ref, *bounds)
            )
        return slices

    def add_row_range(self, graph: TaskGraph, start: int, stop: int) -> TaskRef:
        """Return the result of `add_slices` as one block."""
        slices = self.add_slices(graph, start, stop)
        if len(slices) == 1:
            return slices[0]
        return graph.add_task("concatenate", concatenate_rows, *slices)

    def check_matrix(self) -> None:
        if len(self.row_shape) != 1 or not len(self):
            raise ValueError(
                f"{self.name} needs two dimensions and at least one row; got shape "
                f"{(len(self), *self.row_shape)}."
            )

    def check_length(self, expected_count: int, counted_items: str) -> None:
        if len(self) != expected_count:
            raise ValueError(
                f"{self.name} needs one entry for each of the {expected_count} {counted_items}, "
                f"not {len(self)}."
            )

    def _bind_futures(self, futures: Sequence[Future], infos: Sequence[_BlockInfo]) -> Self:
        """Return these blocks as computed results, after checking that they are compatible."""
        non_empty = [index for index, info in enumerate(infos) if info.shape[0]] or [0]
        first = infos[non_empty[0]]
        first_name = self.describe_block(non_empty[0])
        for block_index in non_empty:
            info = infos[block_index]
            if info.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"All blocks must have the same number of columns, but {first_name} has shape "
                    f"{first.shape} and {self.describe_block(block_index)} has shape {info.shape}."
                )
            if info.columns != first.columns:
                raise ValueError(
                    f"All blocks must have the same columns, but {first_name} has {first.columns} "
                    f"and {self.describe_block(block_index)} has {info.columns}."
                )
        graph = TaskGraph()
        return replace(
            self,
            graph=graph,
            refs=list(map(graph.add_future, futures)),
            row_counts=[info.shape[0] for info in infos],
            row_shape=first.shape[1:],
            value_count=sum(info.value_count for info in infos),
        )


def merge_graphs(*inputs: RowBlocks) -> TaskGraph:
    """Return a new graph that includes the tasks of all `inputs`."""
    return TaskGraph(*(blocks.graph for blocks in inputs))


def persist_blocks(client: Client, *inputs: RowBlocks) -> list[RowBlocks]:
    """Compute `inputs` in one pass, keep them on the workers, and record their actual shapes."""
    graph = merge_graphs(*inputs)
    refs = [ref for blocks in inputs for ref in blocks.refs]
    info_refs = [graph.add_task("info", _get_block_info, ref) for ref in refs]
    futures = graph.submit(client, refs + info_refs)
    infos = client.gather(futures[len(refs) :])
    offsets = itertools.accumulate((len(blocks.refs) for blocks in inputs), initial=0)
    return [
        blocks._bind_futures(futures[start:stop], infos[start:stop])
        for blocks, (start, stop) in zip(inputs, itertools.pairwise(offsets), strict=True)
    ]


def align_partitions(inputs: Mapping[str, Collection]) -> list[RowBlocks]:
    """Return each input's blocks, where frames with equal partition counts share one plan.

    Planned separately, X and y from one shuffled or joined frame would get different row orders.
    """
    frames = {name: data for name, data in inputs.items() if is_dask_frame(data)}
    if frames:
        partition_count = next(iter(frames.values())).npartitions
        frames = {
            name: frame for name, frame in frames.items() if frame.npartitions == partition_count
        }
    aligned = {}
    if len(frames) > 1:
        zipped = RowBlocks.from_collection(zip_partitions(*frames.values()), "")
        for position, (name, frame) in enumerate(frames.items()):
            refs = [
                zipped.graph.add_task("unzip", operator.getitem, ref, position)
                for ref in zipped.refs
            ]
            aligned[name] = replace(zipped, name=name, refs=refs, meta=get_frame_meta(frame))
    first, *others = (
        aligned[name] if name in aligned else RowBlocks.from_collection(data, name)
        for name, data in inputs.items()
    )
    first_shuffles = first.graph.find_shuffle_tasks()
    for other in others:
        if other.graph.find_shuffle_tasks() != first_shuffles:
            shuffled, partner = (first, other) if first_shuffles else (other, first)
            raise UnorderedRowsError(
                shuffled.name, f"its rows cannot be paired with those of {partner.name}"
            )
    return [first, *others]
