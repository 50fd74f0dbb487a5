"""The parameters of an index and of a search."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin.utils.arrays import EMPTY_FLOATS, EMPTY_INTS, Bools, Floats, Ints
from nearkin.utils.validation import check_parameter

ALLOW_ALL: Bools = np.empty(0, np.bool_)
"""The `id_mask` of a search without one. Kernels take an empty array in place of None."""


type ExactAlgorithm = Literal["auto", "brute", "kd_tree", "ball_tree"]


class IndexConfig(NamedTuple):
    """How the segments of an index search exactly."""

    algorithm: ExactAlgorithm
    leaf_size: int

    @property
    def is_tree(self) -> bool:
        return self.algorithm in ("kd_tree", "ball_tree")


class SearchParams(NamedTuple):
    """Selects the `k` nearest rows or, if `k` is None, all rows within each query's radius."""

    k: int | None = None
    radii: Floats = EMPTY_FLOATS
    """By query. With `k`, optional upper bounds on the k-th distance."""
    id_mask: Bools = ALLOW_ALL
    """By id, whether the row may be returned."""
    groups: Ints = EMPTY_INTS
    """By id, the row's group. If empty, each row's group is its id."""
    excluded_groups: Ints = EMPTY_INTS
    """By query, the group that it must not return. If empty, no group is excluded."""
    expected_count: float = 0.0
    """For a radius search, the estimated number of results per query."""
    only_groups: Ints = EMPTY_INTS
    """By query, the code of the one group that it may return. Only `GroupSearch` applies it."""

    def select_queries(self, selection: slice | Ints) -> SearchParams:
        """Return the parameters for a subset of the queries."""
        params = self
        if len(self.radii):
            params = params._replace(radii=self.radii[selection])
        if len(self.excluded_groups):
            params = params._replace(excluded_groups=self.excluded_groups[selection])
        if len(self.only_groups):
            params = params._replace(only_groups=self.only_groups[selection])
        return params

    def exclude_query_rows(self, query_ids: Ints, query_count: int) -> SearchParams:
        """Return parameters under which query i skips the row `query_ids[i]`, and its group."""
        if len(query_ids) != query_count:
            raise ValueError(f"query_ids has {len(query_ids)} entries for {query_count} queries.")
        excluded_groups = self.groups[query_ids] if len(self.groups) else query_ids
        return self._replace(excluded_groups=np.require(excluded_groups, np.int64, ["C", "W"]))

    @property
    def result_count(self) -> int:
        """The estimated number of results per query, at least 1."""
        return int(self.expected_count) + 1 if self.k is None else self.k


def broadcast_radii(radius: ArrayLike, query_count: int) -> Floats:
    """Validate `radius`, and return a view of it with one radius for each query."""
    radii = np.asarray(radius, np.float64)
    if query_count == 1 and radii.ndim == 0 and not math.isnan(radii):
        return radii.reshape(1)  # much faster than the general case
    is_valid = radii.shape in ((), (1,), (query_count,)) and not np.isnan(radii).any()
    if not is_valid:
        expected = f"a number, or one for each of the {query_count} queries"
        check_parameter(False, "radius", radii if radii.ndim else radii.item(), expected)
    return np.broadcast_to(radii, query_count)
