"""Converts the filter keywords of a search to `SearchParams`."""

from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes.group_table import NO_GROUP, GroupTable
from nearkin.indexes.params import SearchParams
from nearkin.utils.arrays import Array, Ints


class Filters(TypedDict, total=False):
    """Keyword arguments that every search accepts."""

    mask: ArrayLike | None
    """A boolean for each stored row: only rows marked True are searched."""
    groups: ArrayLike | None
    """A label for each stored row: no query finds a row of its own group."""
    query_groups: ArrayLike | None
    """A label for each query. Not needed if the queries are stored rows."""


class EncodedGroups(NamedTuple):
    """`groups` and `only_groups` in one value, for a caller that keeps its table between calls."""

    table: GroupTable
    query_codes: Ints


class IndexFilters(Filters, total=False):
    """Keyword arguments that the searches of an index accept."""

    only_groups: ArrayLike | EncodedGroups | None
    """A label for each query, or one for all: it finds only rows with that label in `groups`."""


_FILTER_NAMES = IndexFilters.__optional_keys__


def _as_vector(values: ArrayLike, name: str, length: int, items: str) -> Array:
    array = np.asarray(values)
    if array.shape != (length,):
        raise ValueError(
            f"{name} needs one entry for each of the {length} {items}, not shape {array.shape}."
        )
    return array


def _encode_jointly(
    groups: Array, query_groups: Array, query_name: str = "query_groups"
) -> tuple[Ints, Ints]:
    """Return integer codes that are equal exactly where the labels are."""
    kinds = {groups.dtype.kind, query_groups.dtype.kind}
    has_mixed_signs = kinds == set("iu") and np.uint64 in (groups.dtype, query_groups.dtype)
    if kinds <= set("iub") and not has_mixed_signs:
        # Kernels need writable, contiguous arrays, but do not modify them.
        return np.require(groups, np.int64, ["C", "W"]), np.require(
            query_groups, np.int64, ["C", "W"]
        )
    if kinds in ({"m"}, {"M"}):  # equal times in different units are one group
        dtype = np.result_type(groups, query_groups)
        groups = groups.astype(dtype)
        query_groups = query_groups.astype(dtype)
    if "U" in kinds and kinds & set("iuf"):
        raise TypeError(f"groups and {query_name} can never match: one is text, the other numbers.")
    code_by_label: dict[Any, int] = {}
    codes = [code_by_label.setdefault(label, len(code_by_label)) for label in groups.tolist()]
    query_codes = [code_by_label.get(label, -1) for label in query_groups.tolist()]
    return np.array(codes), np.array(query_codes)


def encode_groups(groups: ArrayLike, id_count: int) -> Ints:
    """Return a new array with an integer code for each stored row's group label."""
    labels = _as_vector(groups, "groups", id_count, "stored rows")
    return _encode_jointly(labels, labels[:0])[0].copy()


def encode_only_groups(filters: Filters, id_count: int, query_count: int) -> EncodedGroups | None:
    """Return the groups to which `filters` restricts the queries, if it does."""
    only_groups = filters.get("only_groups")
    if only_groups is None or isinstance(only_groups, EncodedGroups):
        return only_groups
    groups = filters.get("groups")
    if groups is None or filters.get("query_groups") is not None:
        raise ValueError("only_groups needs groups (for the stored rows), and no query_groups.")
    query_labels = np.asarray(only_groups)
    if not query_labels.ndim:
        query_labels = np.repeat(query_labels, query_count)
    query_labels = _as_vector(query_labels, "only_groups", query_count, "queries")
    labels = _as_vector(groups, "groups", id_count, "stored rows")
    codes, query_codes = _encode_jointly(labels, query_labels, "only_groups")
    # Only the queried groups get a code in the table.
    distinct_codes, query_ranks = np.unique(query_codes, return_inverse=True)
    ranks = distinct_codes.searchsorted(codes)
    ranks[distinct_codes.take(ranks, mode="clip") != codes] = NO_GROUP
    return EncodedGroups(GroupTable().add(ranks), query_ranks)


def apply_filters(
    params: SearchParams, filters: Filters, id_count: int, query_count: int, query_ids: Ints | None
) -> SearchParams:
    """Return `params` with all filters but `only_groups`. `query_ids` is for stored queries."""
    if unknown_names := filters.keys() - _FILTER_NAMES:
        raise TypeError(f"Unexpected keyword argument {unknown_names.pop()!r}.")
    if (mask := filters.get("mask")) is not None:
        mask = _as_vector(mask, "mask", id_count, "stored rows")
        if mask.dtype != np.bool_:
            raise TypeError(f"mask must be boolean, not {mask.dtype}.")
        id_mask = mask & params.id_mask if len(params.id_mask) else mask.copy()
        params = params._replace(id_mask=id_mask)

    groups = filters.get("groups")
    query_groups = filters.get("query_groups")
    if filters.get("only_groups") is not None or (groups is None and query_groups is None):
        return params
    if groups is None or (query_groups is None) == (query_ids is None):
        raise ValueError(
            "To leave out each query's group, pass groups (for the stored rows) and query_groups "
            "(for the queries), or groups alone with X=None."
        )
    labels = _as_vector(groups, "groups", id_count, "stored rows")
    if query_groups is None:
        codes, _ = _encode_jointly(labels, labels[:0])
        query_codes = codes[query_ids]
    else:
        query_labels = _as_vector(query_groups, "query_groups", query_count, "queries")
        codes, query_codes = _encode_jointly(labels, query_labels)
    return params._replace(groups=codes, excluded_groups=query_codes)
