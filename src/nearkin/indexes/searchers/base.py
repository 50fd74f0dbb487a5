"""The interface of a search algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nearkin.indexes.queries import Queries
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.result_handler import ResultHandler
from nearkin.utils.arrays import Floats, Ints

type Partition = tuple[int, int]
"""`(index, count)`: one of `count` equal parts of the stored rows."""


class Searcher(ABC):
    """Generates candidates from `vectors` for a result handler. Threads can share one."""

    name: str
    vectors: VectorStore
    query_group_size = 1
    """A task should have a multiple of this many queries."""
    is_divisible: ClassVar[bool] = True
    """Whether `search` supports more than one partition, so that threads can share a query."""

    def order_queries(self, queries: Queries, thread_count: int) -> Ints:
        """Return the order in which to search for `queries`."""
        return np.arange(queries.count)

    def get_max_task_size(self, k: int) -> int:
        """Return the maximum number of queries for one call of `search`; `k` is 0 for a radius."""
        return 2**16

    @abstractmethod
    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        """Add every row of `partition` that may be a neighbor to `result_handler`."""

    def bind(self, result_handler: ResultHandler) -> Callable[[Queries], None]:
        """Return a function that searches all rows, for repeated use with `result_handler`."""
        return lambda queries: self.search(queries, (0, 1), result_handler)

    @abstractmethod
    def compute_query_cost(self, search_stats: Floats) -> float:
        """Return the cost in nanoseconds of one query that has these `search_stats`."""


def get_partition_range(size: int, partition: Partition) -> tuple[int, int]:
    """Return the start and stop of `partition` within `range(size)`."""
    index, count = partition
    return size * index // count, size * (index + 1) // count


@dataclass
class PlanCandidate:
    """A searcher that could be built, with its estimated costs in nanoseconds."""

    name: str
    build_cost: float
    query_cost: float
    build: Callable[[int], Searcher] = field(repr=False)
    """Builds the searcher, given a thread count."""
