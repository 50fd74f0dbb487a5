"""A decision threshold on one class's probability."""

from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple, Self

import numpy as np

from nearkin.auto.model import AutoModel
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_list
from nearkin.tables.messages import Option
from nearkin.utils.arrays import Floats, Ints

type ThresholdLike = float | Mapping[object, float]

_MAX_LISTED_CLASSES = 6
_OPTION = Option("threshold")


def _find_class_index(classes: list[str], name: str) -> int:
    matches = [index for index, label in enumerate(classes) if label.lower() == name.lower()]
    if name in classes:
        return classes.index(name)
    if len(matches) != 1:
        raise TableError(
            t"{_OPTION} names {name!r}, but the classes are "
            t"{format_list(classes, _MAX_LISTED_CLASSES)}."
        )
    return matches[0]


class Threshold(NamedTuple):
    """Predict one class if its probability reaches `probability`, and else the best other one."""

    class_index: int
    probability: float

    @classmethod
    def resolve(cls, threshold: ThresholdLike, model: AutoModel) -> Self:
        """A bare number applies to the positive class of a binary target."""
        if model.classes is None:
            raise TableError(t"{_OPTION} is for classification, but the model predicts a number.")
        classes = model.classes.tolist()
        if isinstance(threshold, Mapping):
            if len(threshold) != 1:
                raise TableError(t"{_OPTION} must name one class; got {len(threshold)}.")
            ((name, probability),) = threshold.items()
            class_index = _find_class_index(classes, str(name))
        elif (positive_index := model.positive_index) is not None:
            class_index = positive_index
            probability = threshold
        else:
            raise TableError(
                t"With {len(classes):,} classes, the threshold must name one, as in "
                t"{Option('threshold', {classes[0]: threshold})}."
            )
        if not (isinstance(probability, Real) and 0 <= probability <= 1):
            raise TableError(t"{_OPTION} must be a probability from 0 to 1; got {probability!r}.")
        return cls(class_index, float(probability))

    def select_classes(self, probabilities: Floats) -> Ints:
        """Return the index of each row's predicted class."""
        scores = probabilities.copy()
        is_reached = scores[:, self.class_index] >= self.probability
        scores[:, self.class_index] = np.where(is_reached, np.inf, -np.inf)
        return scores.argmax(axis=1)
