"""Queries that approximate search reads without converting them first."""

import functools
from collections.abc import Callable
from typing import Any

from nearkin.indexes.queries import Queries
from nearkin.metrics import Metric
from nearkin.utils.arrays import Array, Ints


def accepts_raw_queries(metric: Metric) -> bool:
    """Return whether the query encoder can convert queries for `metric` by itself."""
    return type(metric).transform_rows is Metric.transform_rows


class RawQueries(Queries):
    """Queries as the user gave them. They are validated and converted only for an exact search."""

    def __init__(self, raw_rows: Array, convert: Callable[[], Queries]) -> None:
        self.raw_rows = raw_rows
        self.count = len(raw_rows)
        self._convert = convert

    @functools.cached_property
    def _converted(self) -> Queries:
        return self._convert()

    def take(self, positions: Ints) -> Queries:
        return RawQueries(self.raw_rows[positions], lambda: self._converted.take(positions))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._converted, name)
