"""The mapping between class labels and the class codes in the training store."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nearkin.prediction.labels import encode_labels, merge_classes
from nearkin.utils.arrays import Array, Floats, Ints, Rows
from nearkin.utils.sample_weights import compute_balancing_factors

type ClassWeight = Literal["balanced"] | dict[Any, float] | None

MAX_CLASS_COUNT = 100_000  # a prediction takes time in proportion to the number of classes
_BOOLEAN_NAMES = (
    ("0", "1"),
    ("0.0", "1.0"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
)


def check_class_count(class_count: int) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise ValueError(
            f"y has {class_count:,} classes; the automatic model's limit is {MAX_CLASS_COUNT:,}. "
            "Check that it is not a column of ids or amounts, or use KNeighborsClassifier."
        )


def find_positive_index(classes: Array, class_counts: Ints) -> int | None:
    """Return which of two `classes` is positive: the one that means true, or else the rarer."""
    if len(classes) != 2:
        return None
    names = [str(label).lower() for label in classes.tolist()]
    for negative, positive in _BOOLEAN_NAMES:
        if set(names) == {negative, positive}:
            return names.index(positive)
    return int(class_counts[1] <= class_counts[0])


def is_valid_class_weight(class_weight: object) -> bool:
    if isinstance(class_weight, dict):
        return all(0 < weight < np.inf for weight in class_weight.values())
    return class_weight in (None, "balanced")


class ClassMap(NamedTuple):
    """Gives each class a code that never changes and does not depend on the label's spelling."""

    classes: Array
    """Sorted."""
    codes: Ints
    """The code of each class. The code of a class whose rows are all removed is not reused."""
    class_weight: ClassWeight

    def get_class_indices(self, codes: Ints) -> Ints:
        """Return the index in `classes` of each of `codes`."""
        index_by_code = np.zeros(self.codes.max() + 1, np.int64)
        index_by_code[self.codes] = np.arange(len(self.codes))
        return index_by_code[codes]

    def select_best_classes(self, scores: Rows) -> Array:
        """Return the class of the highest score in each row. Columns are indexed by code."""
        return self.classes[scores[:, self.codes].argmax(axis=1)]

    def compute_weights(self, class_counts: Ints) -> Floats:
        """Return the vote weight of each code, given its row count."""
        weights = np.ones(len(class_counts))
        if isinstance(self.class_weight, dict):
            weights[self.codes] = [self.class_weight.get(key, 1) for key in self.classes.tolist()]
        elif self.class_weight == "balanced":
            counts = class_counts[self.codes]
            weights[self.codes] = compute_balancing_factors(counts, float(counts.sum()))
        return weights

    def drop_empty_classes(self, class_counts: Ints) -> Self:
        has_rows = class_counts[self.codes] > 0
        return self._replace(classes=self.classes[has_rows], codes=self.codes[has_rows])

    def add_labels(self, y: Array, next_code: int) -> tuple[Self, Ints]:
        """Return a map that includes the labels in `y`, and the codes of `y`."""
        if self.classes.dtype.kind in "iu" and y.dtype.kind == "f":
            y = y.astype(np.int64)  # missing targets turned the integers into floats
        y_classes, y_indices = encode_labels(y)
        if self.classes.dtype.kind == "U":
            y_classes = np.array(y_classes.tolist())
        classes = merge_classes(self.classes, y_classes)
        check_class_count(len(classes))
        class_indices = np.searchsorted(classes, y_classes)[y_indices]
        if classes is self.classes:
            return self, self.codes[class_indices]

        codes = np.full(len(classes), -1)
        codes[np.searchsorted(classes, self.classes)] = self.codes
        # New classes are numbered in order of appearance.
        new_indices = list(dict.fromkeys(class_indices[codes[class_indices] < 0].tolist()))
        codes[new_indices] = next_code + np.arange(len(new_indices))
        return self._replace(classes=classes, codes=codes), codes[class_indices]
