"""The interface that graphs and inverted lists implement."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol, Self

import numpy as np

from nearkin.indexes.ann.encoder import VectorEncoder
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.structs import StructBuffer
from nearkin.utils.arrays import Array, Ints
from nearkin.utils.state import StateDict

NO_DUPLICATES = np.empty(0, np.int32)

type StructFields = dict[str, float | Array | StructBuffer]


class DataProfile(NamedTuple):
    """Statistics of held-out rows that scale a graph's stopping rule."""

    contrast: float
    """The median log ratio of the squared distances to the 100th and the 10th neighbor."""
    ood_gain: float = 0.0
    ood_reference: float = 0.0
    ood_threshold: float = float("inf")


class StoppingRule(NamedTuple):
    """Decides for each query how far its search goes."""

    effort: float
    """The logarithm of the margin beyond the k-th distance, in the generator's own unit."""
    ood_effort: float | None
    """For out-of-distribution queries. With None, the search gives up on them."""
    rerank_deviations: float
    ood_decay_width: float
    """The width of a search for k = 10 at which `profile.ood_gain` is halved."""
    profile: DataProfile


class ANNSearchParams(NamedTuple):
    k: int
    """The number of nearest rows to find, before any filter."""
    width: int
    """`ef_search` or `n_probes`. With a `rule`, the width at which a search gives up."""
    rerank: bool
    rule: StoppingRule | None = None

    def drop_efforts(self) -> Self:
        """Return the parameters that determine a search's buffers."""
        return self._replace(rule=self.rule and self.rule._replace(effort=0.0, ood_effort=None))


class RerankParams(NamedTuple):
    capacity: int
    """The maximum number of candidates."""
    deviations: float
    """Candidates are re-ranked up to this many standard errors beyond the k-th distance."""
    centroid_error: float = 0.0
    """The standard error of an estimate, as a fraction of the nearest centroid's distance."""
    sign_code_error: float = 0.0
    """The same, as a fraction of the geometric mean of that distance and the row's."""
    min_margin_fraction: float = 0.5
    """An adaptive search gives up if `capacity` covers less than this fraction of the margin."""


class CandidateGenerator(ABC):
    """A structure that finds candidate rows for a query. Immutable, so threads can share it.

    Costs are in nanoseconds. They are the same on every machine, so a saved index answers alike.
    """

    vectors: VectorStore
    encoder: VectorEncoder
    next_duplicate: Array = NO_DUPLICATES
    """By position, the next row with the same quantized vector, or -1. Empty if there are none."""
    calibration_ks: tuple[int, ...] = (1, 10, 25, 100)
    initial_effort: float = 0.0
    effort_range: tuple[float, float]
    rule_version: int = 1
    """Changes with the meaning of an effort, which invalidates saved calibrations."""
    has_ood_score: bool = False
    is_data_independent: bool = False
    """Whether the structure ignores the data, so that queries off it get no wider a search."""

    @abstractmethod
    def compile_microkernels(self, k: int) -> tuple[int, int]:
        """Return `begin` and `advance` of `SearchKernels`."""

    @abstractmethod
    def get_rerank_params(self, params: ANNSearchParams) -> RerankParams: ...

    def get_list_capacity(self, params: ANNSearchParams, rerank: RerankParams) -> int:
        """Return the capacity of `QueryState.results`."""
        return rerank.capacity

    @abstractmethod
    def compute_stop_ratios(self, params: ANNSearchParams) -> tuple[float, float]:
        """Return `QueryState.stop_ratios`. No other field of a state depends on the efforts."""

    @abstractmethod
    def create_states(
        self, params: ANNSearchParams, common_fields: list[StructFields]
    ) -> list[StructBuffer]:
        """Return one thread's states, given each one's fields of `QueryState`."""

    @abstractmethod
    def get_width_range(self, k: int) -> range:
        """Return the widths from the least that can find k rows to the exhaustive one."""

    @abstractmethod
    def estimate_cost(self, k: int, width: float) -> float:
        """Return the cost of one query."""

    def estimate_exact_cost(self, k: int) -> float:
        """Return the cost of an exact query, or infinity if its memory would defeat the purpose."""
        return np.inf

    @abstractmethod
    def get_holdout_positions(self) -> Ints:
        """Return rows that influenced the structure so little that they can act as new queries."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory in addition to the rows."""

    @abstractmethod
    def get_state(self) -> StateDict: ...


class BuildParams(Protocol):
    """The parameters from which each segment of an index builds its generator."""

    def build_generator(
        self, vectors: VectorStore, rng: np.random.Generator, thread_count: int
    ) -> CandidateGenerator:
        """Return a generator, whose `vectors` may be in another order."""

    def restore_generator(
        self, vectors: VectorStore, state: StateDict, thread_count: int
    ) -> CandidateGenerator: ...

    def get_state(self) -> StateDict: ...

    @classmethod
    def from_state(cls, state: StateDict) -> Self: ...
