"""Indexes: they store rows, and generate the candidates from which neighbors are selected.

A search passes through, in order:

1. `base.Index.create_search`, which reads the `store` and returns a pending search.
2. `execution.batched_search`, which runs it one batch of queries at a time, on every segment.
3. `store.segment.Segment.search`, which gets a searcher from the `planner`.
4. `execution.parallel_search` or, for a small batch, `execution.search_context`.
5. One of the `searchers`, whose kernel adds candidates to a `kernels.result_handler`.
"""

from nearkin.indexes.base import Index
from nearkin.indexes.disk import DiskRows
from nearkin.indexes.exact import BallTree, BruteForce, KDTree

__all__ = ["BallTree", "BruteForce", "DiskRows", "Index", "KDTree"]
