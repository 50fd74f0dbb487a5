"""Metrics for boolean rows, as `scipy.spatial.distance` defines them. Non-zero values are true."""

from abc import abstractmethod
from dataclasses import dataclass

from nearkin.jit.simd import F64, Lanes
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import Metric
from nearkin.metrics.counts import divide_or_zero


@dataclass(frozen=True, eq=False)
class BooleanMetric(Metric):
    """A subclass defines `from_counts`, and is then also searched with bit-packed codes."""

    triangle = True
    supports_sparse = True

    def measure(self, pair: Pair) -> Lanes:
        both, in_query, in_row = pair.sum(lambda a, b: ((a != 0) & (b != 0), a != 0, b != 0))
        feature_count = pair.feature_count.astype(F64)
        return self.from_counts(both, in_query - both, in_row - both, feature_count)

    @staticmethod
    @abstractmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        """Return the distance from the counts of features that are true in both or in one row."""


class Jaccard(BooleanMetric):
    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        mismatches = query_only + row_only
        return divide_or_zero(mismatches, mismatches + both)


class Dice(BooleanMetric):
    triangle = False

    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        mismatches = query_only + row_only
        return divide_or_zero(mismatches, mismatches + 2 * both)


class SokalSneath(BooleanMetric):
    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        mismatches = query_only + row_only
        return divide_or_zero(mismatches, mismatches + both * 0.5)


class RogersTanimoto(BooleanMetric):
    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        mismatches = query_only + row_only
        return 2 * mismatches / (mismatches + feature_count)


class RussellRao(BooleanMetric):
    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        return (feature_count - both) / feature_count


class Yule(BooleanMetric):
    triangle = False

    @staticmethod
    def from_counts(both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes) -> Lanes:
        neither = feature_count - both - query_only - row_only
        discordant = query_only * row_only
        return divide_or_zero(2 * discordant, both * neither + discordant)
