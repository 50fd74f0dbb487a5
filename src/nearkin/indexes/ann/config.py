"""The settings that all segments of an approximate index share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np

from nearkin.indexes.ann.generator import BuildParams
from nearkin.utils.arrays import Floats
from nearkin.utils.validation import check_parameter, check_positive_int, is_integer

DEFAULT_RECALL = 0.95


def check_recall(recall: Any) -> float | None:
    if recall is None:
        return None
    is_valid = isinstance(recall, Real) and not isinstance(recall, bool) and 0 < float(recall) <= 1
    check_parameter(is_valid, "recall", recall, "a number in the range (0, 1] or None")
    return float(recall)


def check_optional_count(name: str, value: Any) -> int | None:
    return None if value is None else check_positive_int(name, value)


def check_boolean(name: str, value: Any) -> bool:
    check_parameter(isinstance(value, bool | np.bool_), name, value, "True or False")
    return bool(value)


@dataclass(frozen=True, eq=False)
class ANNConfig:
    build_params: BuildParams
    seed: int
    target_recall: float | None
    search_width: int | None
    """A fixed width, which overrides `target_recall`."""
    rerank: bool
    calibration_queries: Floats | None = None
    """The user's queries, converted for search."""
    save_queries: bool = False
    min_efforts: Mapping[int, float] = field(default_factory=dict)
    """By k, the effort that the user's queries needed. It stands in for them after loading."""

    @property
    def effective_recall(self) -> float:
        return self.target_recall or DEFAULT_RECALL

    @classmethod
    def from_arguments(
        cls, build_params: BuildParams, recall: Any, breadth: Any, rerank: Any, random_state: Any
    ) -> Self:
        is_valid_seed = is_integer(random_state) and random_state >= 0
        check_parameter(is_valid_seed, "random_state", random_state, "a non-negative int")
        return cls(
            build_params,
            int(random_state),
            check_recall(recall),
            check_optional_count("breadth", breadth),
            check_boolean("rerank", rerank),
        )
