"""Immutable stores of the training targets and row weights, indexed by row id.

`add` and `remove` return a new store and leave the old one valid, at an amortized cost proportional
to the number of rows changed. Entries of removed rows are never read or serialized.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes.params import ALLOW_ALL
from nearkin.prediction.labels import Labels
from nearkin.utils.arrays import Array, Bools, Floats, Ints
from nearkin.utils.dynamic_array import append_rows, reserve_capacity
from nearkin.utils.sample_weights import (
    UNIT_WEIGHTS,
    ClassWeight,
    check_class_weight,
    check_nonzero_weights,
    compute_balanced_weights,
    look_up_class_weights,
    validate_row_weights,
)
from nearkin.utils.state import FINITE_RANGE, MAX_FLOAT, StateDict, check_state, get_checked_array

SAME_IDS: Ints = np.empty(0, np.int64)
"""Stands for the mapping of every id to itself."""


def _scatter_by_id(live_values: Array, live_ids: Ints, id_count: int) -> Array:
    """Return an array indexed by id, with zeros for the removed rows."""
    values = reserve_capacity(np.zeros((id_count, *live_values.shape[1:]), live_values.dtype))
    values[live_ids] = live_values
    return values


def _compute_complement(ids: Ints, id_count: int) -> Ints:
    is_other = np.ones(id_count, np.bool_)
    is_other[ids] = False
    return np.flatnonzero(is_other)


def _check_output_count(output_count: int, fitted_count: int) -> None:
    if output_count != fitted_count:
        raise ValueError(
            f"y has {output_count} columns, but the model was fitted on {fitted_count}."
        )


class FixedWeights(NamedTuple):
    """The factor of each row's weight that does not depend on the other rows."""

    values: Floats = UNIT_WEIGHTS
    positive_mask: Bools = ALLOW_ALL
    """By id, whether the weight is above 0; empty if all are."""

    def add(
        self,
        id_count: int,
        row_count: int,
        sample_weight: ArrayLike | None,
        class_factors: Floats | None = None,
    ) -> FixedWeights:
        """Return the weights of `id_count` existing ids followed by `row_count` new ones."""
        if sample_weight is None and class_factors is None and not len(self.values):
            return self
        added = validate_row_weights(row_count, sample_weight, class_factors)
        if not id_count:
            check_nonzero_weights(added)
        values = append_rows(self.values if len(self.values) else np.ones(id_count), added)
        if added.all() and not len(self.positive_mask):
            return FixedWeights(values)
        mask = self.positive_mask if len(self.positive_mask) else np.ones(id_count, np.bool_)
        return FixedWeights(values, append_rows(mask, added > 0))

    @classmethod
    def from_state(cls, state: StateDict, live_ids: Ints, id_count: int) -> FixedWeights:
        if state["row_weights"] is None:
            return cls()
        saved = get_checked_array(state, "row_weights", np.float64, live_ids.shape, (0, MAX_FLOAT))
        mask = ALLOW_ALL if saved.all() else _scatter_by_id(saved > 0, live_ids, id_count)
        return cls(_scatter_by_id(saved, live_ids, id_count), mask)


@dataclass(frozen=True, eq=False, kw_only=True)
class TargetStore(ABC):
    """What `LabelStore` and `ValueStore` share: row weights, and the set of removed ids."""

    fixed_weights: FixedWeights = field(default_factory=FixedWeights)
    removed_ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    @abstractmethod
    def id_count(self) -> int:
        """The number of ids issued, including those of removed rows."""

    @abstractmethod
    def get_targets(self, ids: Ints) -> Array:
        """Return the labels or values of rows, with shape (len(ids), n_outputs)."""

    @property
    def row_weights(self) -> Floats:
        """By id, the factor on each row's vote; or `UNIT_WEIGHTS`."""
        return self.fixed_weights.values

    @cached_property
    def live_ids(self) -> Ints:
        return _compute_complement(self.removed_ids, self.id_count)

    @cached_property
    def compact_ids(self) -> Ints:
        """By id, the id that a new fit on the live rows would assign; or `SAME_IDS`."""
        if not len(self.removed_ids):
            return SAME_IDS
        return _scatter_by_id(np.arange(len(self.live_ids)), self.live_ids, self.id_count)

    def get_voter_ids(self) -> Ints:
        """Return the ids of the live rows whose weight is above 0."""
        mask = self.fixed_weights.positive_mask
        return self.live_ids[mask[self.live_ids]] if len(mask) else self.live_ids.copy()

    def remove(self, ids: Ints) -> Self:
        """Return a store without `ids`, which must be distinct and live."""
        return replace(self, removed_ids=append_rows(self.removed_ids, ids))

    def get_state(self) -> StateDict:
        weights = self.fixed_weights.values
        return {"row_weights": weights[self.live_ids] if len(weights) else None}


def compute_class_factors(
    class_weight: ClassWeight, outputs: Sequence[Labels], first_id: int = 0
) -> Floats | None:
    """Return the weight that one dict for each output gives the rows from `first_id` on.

    The result is None if `class_weight` is None or "balanced".
    """
    if class_weight is None or isinstance(class_weight, str):
        return None
    mappings = class_weight if isinstance(class_weight, list) else [class_weight]
    if len(mappings) != len(outputs) or not all(isinstance(item, dict) for item in mappings):
        raise ValueError(
            f"For {len(outputs)} outputs, class_weight must be a list of {len(outputs)} dicts."
        )
    factors_by_output = [
        look_up_class_weights(mapping, labels.classes)[labels.codes[first_id:]]
        for mapping, labels in zip(mappings, outputs, strict=True)
    ]
    return np.prod(factors_by_output, axis=0)


@dataclass(frozen=True, eq=False)
class LabelStore(TargetStore):
    """The targets of a classifier."""

    outputs: tuple[Labels, ...]
    class_weight: ClassWeight = None

    @classmethod
    def create(
        cls,
        outputs: Sequence[Labels],
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
    ) -> Self:
        """Return a store of rows with the ids 0 to n - 1."""
        class_factors = compute_class_factors(class_weight, outputs)
        weights = FixedWeights().add(0, len(outputs[0].codes), sample_weight, class_factors)
        growable = [labels._replace(codes=reserve_capacity(labels.codes)) for labels in outputs]
        return cls(tuple(growable), copy.deepcopy(class_weight), fixed_weights=weights)

    @property
    def id_count(self) -> int:
        return len(self.outputs[0].codes)

    def get_targets(self, ids: Ints) -> Array:
        return np.column_stack([labels.classes[labels.codes[ids]] for labels in self.outputs])

    @cached_property
    def row_weights(self) -> Floats:
        # Computed on first use, since every update changes all balanced weights.
        weights = self.fixed_weights.values
        if not isinstance(self.class_weight, str):
            return weights
        ids = self.live_ids
        live_weights = weights[ids] if len(weights) else np.ones(len(ids))
        live_codes = [labels.codes[ids] for labels in self.outputs]
        return _scatter_by_id(
            compute_balanced_weights(live_weights, live_codes), ids, self.id_count
        )

    def include_classes(self, classes_by_output: Sequence[Array]) -> Self:
        """Return a store that also has these classes, even if no row has them."""
        outputs = map(Labels.include_classes, self.outputs, classes_by_output, strict=True)
        return replace(self, outputs=tuple(outputs))

    def add(self, added: Sequence[Labels], sample_weight: ArrayLike | None = None) -> Self:
        """Return a store with more rows, given their labels for each output."""
        _check_output_count(len(added), len(self.outputs))
        outputs = tuple(map(Labels.add, self.outputs, added, strict=True))
        class_factors = compute_class_factors(self.class_weight, outputs, self.id_count)
        weights = self.fixed_weights.add(
            self.id_count, len(added[0].codes), sample_weight, class_factors
        )
        return replace(self, outputs=outputs, fixed_weights=weights)

    def remove(self, ids: Ints) -> Self:
        outputs = tuple(labels.remove(ids) for labels in self.outputs)
        return replace(super().remove(ids), outputs=outputs)

    def get_state(self) -> StateDict:
        saved_outputs = [
            {"classes": labels.classes, "codes": labels.codes[self.live_ids]}
            for labels in self.outputs
        ]
        return super().get_state() | {"labels": saved_outputs, "class_weight": self.class_weight}

    @classmethod
    def from_state(cls, state: StateDict, live_ids: Ints, id_count: int) -> Self:
        check_class_weight(state["class_weight"])
        check_state(state["labels"], "there are no labels")
        outputs = []
        for saved in state["labels"]:
            classes = saved["classes"]
            is_vector = isinstance(classes, np.ndarray) and classes.ndim == 1
            check_state(is_vector, "classes is not a vector")
            check_state(np.array_equal(np.unique(classes), classes), "the classes are not sorted")
            code_range = (0, len(classes) - 1)
            codes = get_checked_array(saved, "codes", np.int64, live_ids.shape, code_range)
            counts = np.bincount(codes, minlength=len(classes))
            outputs.append(
                Labels(np.array(classes), _scatter_by_id(codes, live_ids, id_count), counts)
            )
        return cls(
            tuple(outputs),
            state["class_weight"],
            fixed_weights=FixedWeights.from_state(state, live_ids, id_count),
            removed_ids=_compute_complement(live_ids, id_count),
        )


@dataclass(frozen=True, eq=False)
class ValueStore(TargetStore):
    """The targets of a regressor."""

    values: Floats
    """Of shape (id_count, n_outputs)."""
    is_vector: bool = False
    """Whether y had one dimension, as predictions then do."""
    is_float32: bool = False
    """Whether every y so far was float32."""

    @classmethod
    def create(cls, y: Array, sample_weight: ArrayLike | None = None) -> Self:
        """Return a store of rows with the ids 0 to n - 1, from a copy of the finite `y`."""
        return cls(
            reserve_capacity(y.reshape(len(y), -1), np.float64),
            is_vector=y.ndim == 1,
            is_float32=y.dtype == np.float32,
            fixed_weights=FixedWeights().add(0, len(y), sample_weight),
        )

    @property
    def id_count(self) -> int:
        return len(self.values)

    def get_targets(self, ids: Ints) -> Floats:
        return self.values[ids]

    def add(self, y: Array, sample_weight: ArrayLike | None = None) -> Self:
        """Return a store with more rows."""
        added = y.reshape(len(y), -1)
        _check_output_count(added.shape[1], self.values.shape[1])
        return replace(
            self,
            fixed_weights=self.fixed_weights.add(self.id_count, len(y), sample_weight),
            values=append_rows(self.values, added),
            is_float32=self.is_float32 and y.dtype == np.float32,
        )

    def get_state(self) -> StateDict:
        saved = {
            "values": self.values[self.live_ids],
            "flat": self.is_vector,
            "float32": self.is_float32,
        }
        return super().get_state() | {"targets": saved}

    @classmethod
    def from_state(cls, state: StateDict, live_ids: Ints, id_count: int) -> Self:
        saved = state["targets"]
        shape = (len(live_ids), 1 if saved["flat"] else None)
        values = get_checked_array(saved, "values", np.float64, shape, FINITE_RANGE)
        check_state(values.size, "there are no targets")
        return cls(
            _scatter_by_id(values, live_ids, id_count),
            is_vector=bool(saved["flat"]),
            is_float32=bool(saved["float32"]),
            fixed_weights=FixedWeights.from_state(state, live_ids, id_count),
            removed_ids=_compute_complement(live_ids, id_count),
        )
