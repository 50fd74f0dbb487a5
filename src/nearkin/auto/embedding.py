"""The interface of learned embeddings: nonlinear maps under which near rows have similar targets.

An embedding is trained once for each validation fold. The fold's queries decide only when training
stops, as they decide k. The results of the folds then determine the final embedding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.parallel import split_range
from nearkin.utils.state import StateDict, get_checked_array

_BATCH_ROWS = 1024  # keeps the intermediate values in cache
_MAX_PARAMETER = 1e9  # so that float32 cannot overflow
_REFIT_STEP_FACTOR = 1.2  # more rows take longer to overfit


class Examples(NamedTuple):
    """Training rows in random order, followed by any validation rows."""

    vectors: Array
    """float32."""
    targets: Array
    """Class codes, or regression targets with mean 0 and variance 1."""
    class_count: int
    """0 for regression."""
    groups: Ints
    """Rows of one group must not predict each other."""
    training_count: int

    @property
    def validation_count(self) -> int:
        return len(self.vectors) - self.training_count


class Embedding(ABC):
    """An immutable map, in which each output row depends on its input row alone."""

    step_count: int
    """The number of training steps, which is not saved."""

    @classmethod
    @abstractmethod
    def train(cls, examples: Examples, seed: int, step_count: int | None = None) -> Self:
        """Train for `step_count` steps or, if it is None, while the validation loss decreases."""

    @classmethod
    def train_final(cls, examples: Examples, folds: Sequence[Self], has_same_inputs: bool) -> Self:
        """Return the embedding for all rows, given those of the `folds`.

        `has_same_inputs` is whether those map the same features as `examples.vectors` has.
        """
        return cls.train(examples, len(folds), compute_refit_step_count(folds))

    @abstractmethod
    def _apply_to_batch(self, vectors: Floats) -> Array: ...

    def apply(self, vectors: Floats) -> Floats:
        batches = split_range(len(vectors), _BATCH_ROWS)
        outputs = [self._apply_to_batch(vectors[batch]) for batch in batches]
        return np.ascontiguousarray(np.concatenate(outputs, dtype=np.float64))

    def compute_displacements(self, query: Floats, features: Ints, values: Floats) -> Array:
        """Return how the output for `query` moves if `features` take each row of `values`."""
        vectors = np.repeat(query, len(values) + 1, axis=0)
        vectors[1:, features] = values
        outputs = self.apply(vectors)
        return outputs[1:] - outputs[0]

    @abstractmethod
    def get_state(self) -> StateDict: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: StateDict, feature_count: int) -> Self:
        """Invert `get_state`, checking everything that a kernel would trust."""


def compute_refit_step_count(folds: Sequence[Embedding]) -> int:
    return int(_REFIT_STEP_FACTOR * np.mean([fold.step_count for fold in folds]))


def read_parameters(state: StateDict, key: str, *shape: int | None) -> Array:
    """Return a copy of a float32 array of bounded values."""
    bounds = (-_MAX_PARAMETER, _MAX_PARAMETER)
    return np.array(get_checked_array(state, key, np.float32, shape, bounds), order="C")
