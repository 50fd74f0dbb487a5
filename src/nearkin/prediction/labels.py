"""Class labels of one output, encoded as positions in a sorted array of classes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.utils.arrays import Array, Ints
from nearkin.utils.dynamic_array import append_rows, reserve_capacity


def encode_labels(labels: Array) -> tuple[Array, Ints]:
    """Return the sorted classes of a vector of labels, and each label's position among them."""
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < len(labels):
        is_class = np.bincount(labels.astype(np.int64, copy=False)) > 0  # faster than sorting
        return np.flatnonzero(is_class).astype(labels.dtype), (np.cumsum(is_class) - 1)[labels]
    if labels.dtype.kind in "OU":  # hashing strings is several times as fast as sorting them
        values = labels.tolist()
        distinct_values = dict.fromkeys(values)
        try:
            classes = np.sort(np.fromiter(distinct_values, labels.dtype))
        except TypeError:
            type_names = ", ".join(sorted({type(label).__name__ for label in distinct_values}))
            raise ValueError(
                f"y mixes labels that cannot be ordered ({type_names}). Is one missing?"
            ) from None
        code_by_label = {label: code for code, label in enumerate(classes.tolist())}
        return classes, np.fromiter(map(code_by_label.__getitem__, values), np.int64, len(values))
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, codes.astype(np.int64, copy=False)


def merge_classes(classes: Array, new_classes: Array) -> Array:
    """Return the sorted union, which is `classes` itself if `new_classes` adds none."""
    if set(new_classes.tolist()) <= set(classes.tolist()):
        return classes
    label = classes[:1].tolist()[0]
    new_label = new_classes[:1].tolist()[0]
    if isinstance(label, str) != isinstance(new_label, str):
        raise ValueError(
            f"The new labels must be of the same kind as the model's, but {new_label!r} is not "
            f"like {label!r}."
        )
    return np.union1d(classes, new_classes)


class Labels(NamedTuple):
    """One output of a classifier. Each update returns a new value and leaves this one valid."""

    classes: Array
    """Sorted and distinct."""
    codes: Ints
    """By row id, the position in `classes`. The entry of a removed row is arbitrary."""
    counts: Ints
    """By class, the number of live rows."""

    @classmethod
    def from_array(cls, labels: Array) -> Labels:
        classes, codes = encode_labels(labels)
        return cls(classes, codes, np.bincount(codes, minlength=len(classes)))

    def include_classes(self, new_classes: Array) -> Labels:
        """Return labels whose classes include `new_classes`, even if no row has them."""
        classes = merge_classes(self.classes, new_classes)
        if classes is self.classes:
            return self
        new_codes = np.searchsorted(classes, self.classes)
        counts = np.zeros(len(classes), np.int64)
        counts[new_codes] = self.counts
        if new_codes[-1] == len(new_codes) - 1:  # the new classes sort last
            return Labels(classes, self.codes, counts)
        return Labels(classes, reserve_capacity(new_codes[self.codes]), counts)

    def add(self, added: Labels) -> Labels:
        """Return these labels followed by `added`, which may have other classes."""
        merged = self.include_classes(added.classes)
        added_codes = np.searchsorted(merged.classes, added.classes)[added.codes]
        counts = merged.counts + np.bincount(added_codes, minlength=len(merged.counts))
        return Labels(merged.classes, append_rows(merged.codes, added_codes), counts)

    def remove(self, ids: Ints) -> Labels:
        """Return labels without the distinct live `ids`, and without the classes they empty."""
        counts = self.counts - np.bincount(self.codes[ids], minlength=len(self.counts))
        is_kept = (counts > 0) | (self.counts == 0)
        if is_kept.all():
            return Labels(self.classes, self.codes, counts)
        new_codes = np.maximum(np.cumsum(is_kept) - 1, 0)
        return Labels(
            self.classes[is_kept], reserve_capacity(new_codes[self.codes]), counts[is_kept]
        )
