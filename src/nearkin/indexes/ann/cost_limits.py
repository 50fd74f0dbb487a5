"""Decides when approximate search costs too much, compared with exact search."""

import bisect
from dataclasses import dataclass

from nearkin.indexes.ann.generator import CandidateGenerator
from nearkin.indexes.planner import cost_model
from nearkin.indexes.searchers.flat_scan import FlatScan


@dataclass(frozen=True)
class CostLimits:
    generator: CandidateGenerator
    max_cost_ratio: float
    """The highest mean cost of a calibrated search, relative to that of an exact one."""

    def is_faster_than_scan(self, k: int, width: float) -> bool:
        """Return whether the search costs less than computing every distance."""
        vectors = self.generator.vectors
        scan_cost = max(FlatScan.estimate_query_cost(vectors, k), cost_model.MIN_TASK_NS)
        return 2 * k <= vectors.row_count and self.generator.estimate_cost(k, width) < scan_cost

    def is_competitive(self, k: int, mean_width: float) -> bool:
        """Return whether to prefer this width to the fastest exact search."""
        max_cost = self.max_cost_ratio * self.generator.estimate_exact_cost(k)
        cost = self.generator.estimate_cost(k, mean_width)
        return cost < max_cost and self.is_faster_than_scan(k, mean_width)

    def get_max_width(self, k: int) -> int:
        """Return the width at which the search of one query gives up."""
        generator = self.generator
        exact_cost = cost_model.ANN_FALLBACK_RATIO * generator.estimate_exact_cost(k)
        max_cost = max(exact_cost, cost_model.ANN_FALLBACK_NS)
        widths = generator.get_width_range(k)
        count = bisect.bisect(widths, max_cost, key=lambda width: generator.estimate_cost(k, width))
        return widths[max(count - 1, 0)]
