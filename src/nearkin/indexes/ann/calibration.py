"""Finds the least effort at which every kind of calibration query gets the requested recall.

The effort sets a stopping rule, so each query chooses its own width. It is measured against exact
search at a few values of k, and interpolated for all others.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin.indexes.ann.config import DEFAULT_RECALL, ANNConfig
from nearkin.indexes.ann.cost_limits import CostLimits
from nearkin.indexes.ann.execution import BatchExecutor
from nearkin.indexes.ann.generator import (
    ANNSearchParams,
    CandidateGenerator,
    DataProfile,
    StoppingRule,
)
from nearkin.indexes.ann.workloads import Workload, WorkloadFactory
from nearkin.indexes.execution.batched_search import Searchable
from nearkin.indexes.params import SearchParams
from nearkin.kernels.ann.search import STAT_OOD_SCORE, STAT_WIDTH
from nearkin.kernels.sorting import NO_ID
from nearkin.utils.arrays import Bools, Floats
from nearkin.utils.state import StateDict, check_state

MAX_USER_QUERIES = 2000
_STANDARD_ERRORS = 1.65  # a one-sided 95% bound
# The fraction by which the upper bound, but never the miss rate, may exceed the allowed rate.
_MIN_SYNTHETIC_TOLERANCE = 0.1
_SMALL_SAMPLE_TOLERANCE = 1.0
_SYNTHETIC_RECALL_SLACK = 0.0075  # the same as a recall; the guarantee allows 0.01
_NEIGHBOR_BUDGET = 8000  # per workload: with a large k, fewer queries are as precise
_MIN_QUERY_COUNT = 240
# Most workloads pass by far at the effort of the hardest, which a part of their queries shows.
_SCREENING_FRACTION = 0.25
_MIN_SCREENING_COUNT = 32
_SCREENING_STANDARD_ERRORS = 2.5
_MIN_ALLOWED_FAILURES = 1.5
_MAX_SCREENED_FALLBACK_RATE = 0.05
_SHUFFLED_SCALES = (0.5, 1.0)
_SAMPLE_QUERY_COUNT = 48
_MIN_OOD_QUERY_COUNT = 40
_MAX_OOD_QUERY_COUNT = 150
_UNTESTED_OOD_EFFORT = 0.25  # added if no workload has enough OOD queries
_MAX_FALLBACK_RATE = 0.5

_MAX_MEASUREMENTS = 16
_MISS_RATE_SLOPE = 3.0  # the usual decrease of the log miss rate per unit of effort
_MAX_EFFORT_STEP = 0.8
_STEP_GROWTH = 1.6
_START_OFFSET = 0.2  # raising the effort is cheaper, since it repeats only the queries with misses
_MAX_INTERPOLATED_GAP = 0.25

_OOD_DECAY_WIDTH = 6  # divided by the allowed miss rate
_OOD_GAIN = 0.4  # in contrasts per standard deviation of the log score
_OOD_ONSET = 0.0  # the standard deviations above the median from which the gain applies
_MAX_OOD_GAIN = 1.0
_PROFILE_K = 10
_OOD_DEVIATIONS = 3.0


class CalibrationPoint(NamedTuple):
    """The result for one k."""

    effort: float
    ood_effort: float | None
    mean_width: float
    recall: float


@dataclass(frozen=True)
class Calibration:
    profile: DataProfile
    points: dict[int, CalibrationPoint | None]
    """By ascending k. None means that only exact search meets the target at a competitive cost."""

    def interpolate_point(self, k: int) -> CalibrationPoint | None:
        ks = list(self.points)
        if k >= ks[-1] or k in self.points:
            nearest_k = min(k, ks[-1])
            point = self.points[nearest_k]
            return point and point._replace(mean_width=point.mean_width * k / nearest_k)
        rank = bisect.bisect(ks, k)
        lower = self.points[ks[rank - 1]]
        upper = self.points[ks[rank]]
        if lower is None or upper is None:
            return None
        fraction = math.log(k / ks[rank - 1]) / math.log(ks[rank] / ks[rank - 1])

        def interpolate_efforts(first: float, second: float) -> float:
            # The curve between two points is unknown, so stay close to the larger effort.
            weight = fraction**2 if first > second else 1 - (1 - fraction) ** 2
            return first + weight * (second - first)

        ood_effort = None
        if lower.ood_effort is not None and upper.ood_effort is not None:
            ood_effort = interpolate_efforts(lower.ood_effort, upper.ood_effort)
        return CalibrationPoint(
            interpolate_efforts(lower.effort, upper.effort),
            ood_effort,
            lower.mean_width * (upper.mean_width / lower.mean_width) ** fraction,
            min(lower.recall, upper.recall),
        )

    def get_state(self, generator: CandidateGenerator) -> StateDict:
        def get_point_state(point: CalibrationPoint) -> StateDict:
            return {
                "effort": point.effort,
                "ood_effort": point.ood_effort,
                "mean_width": point.mean_width,
                "recall": point.recall,
            }

        return {
            "rule_version": generator.rule_version,
            "contrast": self.profile.contrast,
            "ood_gain": self.profile.ood_gain,
            "ood_reference": self.profile.ood_reference,
            "ood_threshold": self.profile.ood_threshold,
            "points": {k: point and get_point_state(point) for k, point in self.points.items()},
        }

    @classmethod
    def from_state(cls, state: StateDict, generator: CandidateGenerator) -> Self | None:
        """Return None for a calibration of another version of the stopping rule."""
        if state.get("rule_version", 1) != generator.rule_version:
            return None

        def get_float(values: StateDict, key: str, low: float, high: float) -> float:
            check_state(low <= values[key] <= high, f"the calibration's {key} is out of range")
            return float(values[key])

        def restore_point(point: StateDict) -> CalibrationPoint:
            ood_effort = None
            if point["ood_effort"] is not None:
                ood_effort = get_float(point, "ood_effort", *generator.effort_range)
            return CalibrationPoint(
                get_float(point, "effort", *generator.effort_range),
                ood_effort,
                get_float(point, "mean_width", 1, 2**31),
                get_float(point, "recall", 0, 1),
            )

        profile = DataProfile(
            get_float(state, "contrast", 0, 1),
            get_float(state, "ood_gain", 0, 1),
            get_float(state, "ood_reference", 0, 1e30),
            get_float(state, "ood_threshold", 0, math.inf),
        )
        points = {int(k): point and restore_point(point) for k, point in state["points"].items()}
        check_state(min(points, default=0) == 1, "the calibration does not start at k = 1")
        return cls(profile, dict(sorted(points.items())))


def create_stopping_rule(
    config: ANNConfig, profile: DataProfile, effort: float, ood_effort: float | None
) -> StoppingRule:
    # A Gaussian tail bound keeps the losses of re-ranking a small part of the allowed misses.
    miss_rate = max(1 - config.effective_recall, 1e-6)
    deviations = max(0.8 * math.sqrt(-2 * math.log(miss_rate)), 1.0)
    return StoppingRule(effort, ood_effort, deviations, _OOD_DECAY_WIDTH / miss_rate, profile)


class _Outcomes(NamedTuple):
    """By query."""

    recalls: Floats
    has_given_up: Bools
    widths: Floats
    ood_scores: Floats


def _run_workload(
    executor: BatchExecutor, workload: Workload, params: ANNSearchParams, n_jobs: int | None
) -> _Outcomes:
    k = params.k
    query_cost = executor.generator.estimate_cost(k, min(params.width, k + 32))
    distances, ids, stats = executor.search_rows(
        workload.queries,
        False,
        SearchParams(k),
        params,
        query_cost,
        n_jobs,
        workload.hidden_positions,
    )
    has_given_up = ids[:, -1] == NO_ID
    recalls = workload.compute_recalls(distances if params.rerank else None, ids)
    recalls[has_given_up] = 1  # exact search answers them
    return _Outcomes(recalls, has_given_up, stats[:, STAT_WIDTH], stats[:, STAT_OOD_SCORE])


def measure_fixed_recall(
    executor: BatchExecutor,
    exact: Searchable,
    config: ANNConfig,
    params: ANNSearchParams,
    n_jobs: int | None,
) -> float:
    """Return the recall of a search of fixed width, on the user's queries or held-out rows."""
    factory = WorkloadFactory(executor.generator, exact, max(params.k, 100), n_jobs)
    if config.calibration_queries is not None:
        workloads = [factory.from_queries(config.calibration_queries)]
    else:
        held_out = factory.create_held_out()
        workloads = [held_out, factory.hide_near_duplicates(held_out) or held_out]
    outcomes = (_run_workload(executor, workload, params, n_jobs) for workload in workloads)
    return min(float(outcome.recalls.mean()) for outcome in outcomes)


class _Measurement(NamedTuple):
    effort: float
    excess: float
    """The log ratio of the miss rate's upper bound to the allowed rate. At most 0 passes."""
    recall: float


class _RecallCurve:
    """Measures one workload's recall at one k as a function of the effort."""

    def __init__(
        self,
        workload: Workload,
        run: Callable[[Workload, float], _Outcomes],
        k: int,
        target: float,
        tolerance: float,
    ) -> None:
        self.workload = workload
        self.ood_scores = np.zeros(len(workload))
        self._run = run
        self._k = k
        self._allowed_rate = 1 - target
        self._tolerance = tolerance
        # After a failure only higher efforts are measured, so queries without misses stay so.
        self._unsettled = np.arange(len(workload))
        self._settled_fallback_count = 0

    def _summarize_outcomes(
        self, effort: float, outcomes: _Outcomes, total_count: int, standard_errors: float
    ) -> _Measurement:
        """`total_count` includes the settled queries, which have no outcome."""
        fallback_count = self._settled_fallback_count + int(outcomes.has_given_up.sum())
        # Exact answers must not offset the misses of the rest, unless those are very few.
        query_count = max(total_count - fallback_count, total_count / 4)
        misses = 1 - outcomes.recalls
        miss_rate = float(misses.sum()) / query_count
        variance = max(float(np.square(misses).sum()) / query_count - miss_rate**2, 0)
        # One miss is added, since a sample with none has no variance.
        upper_bound = miss_rate + standard_errors * math.sqrt(variance / query_count)
        upper_bound += 1 / (self._k * query_count)
        excess = math.log(max(upper_bound / (1 + self._tolerance), miss_rate) / self._allowed_rate)
        return _Measurement(effort, excess, 1 - miss_rate)

    def screen_effort(self, effort: float) -> _Measurement | None:
        """Return a measurement of the first few queries if it passes clearly."""
        count = max(round(_SCREENING_FRACTION * len(self.workload)), _MIN_SCREENING_COUNT)
        outcomes = self._run(self.workload.select_queries(slice(count)), effort)
        count = len(outcomes.recalls)
        measurement = self._summarize_outcomes(effort, outcomes, count, _SCREENING_STANDARD_ERRORS)
        # A small sample may lack the rare queries that miss every neighbor.
        is_clear = measurement.excess <= 0 and (count * self._allowed_rate >= _MIN_ALLOWED_FAILURES)
        # OOD queries are calibrated separately, which needs all of them.
        return (
            measurement
            if is_clear and outcomes.has_given_up.mean() < _MAX_SCREENED_FALLBACK_RATE
            else None
        )

    def measure_effort(self, effort: float) -> _Measurement:
        outcomes = self._run(self.workload.select_queries(self._unsettled), effort)
        self.ood_scores[self._unsettled] = outcomes.ood_scores
        measurement = self._summarize_outcomes(
            effort, outcomes, len(self.workload), _STANDARD_ERRORS
        )
        if measurement.recall == 1:
            return measurement._replace(excess=min(measurement.excess, 0.0))
        if measurement.excess > 0:
            self._unsettled = self._unsettled[outcomes.recalls < 1]
            self._settled_fallback_count += int(outcomes.has_given_up.sum())
        return measurement


def _find_min_effort(
    curve: _RecallCurve,
    start: float,
    effort_range: tuple[float, float],
    is_affordable: Callable[[float], bool],
) -> _Measurement | None:
    """Return the least effort that passes, or None if no affordable one does."""
    min_effort, max_effort = effort_range
    failed = passed = None
    effort = start
    step = 0.0
    for _ in range(_MAX_MEASUREMENTS):
        measurement = curve.measure_effort(effort)
        if measurement.excess <= 0:
            passed = measurement
            if effort <= min_effort or measurement.excess > -0.05:
                return passed
        else:
            failed = measurement
            if passed is None and (effort >= max_effort or not is_affordable(effort)):
                return None
        if failed is None or passed is None:
            predicted_step = abs(measurement.excess) / _MISS_RATE_SLOPE + 0.05
            step = min(max(predicted_step, _STEP_GROWTH * step), _MAX_EFFORT_STEP)
            effort = min(
                max(effort + math.copysign(step, measurement.excess), min_effort), max_effort
            )
            continue
        fraction = failed.excess / (failed.excess - passed.excess)
        gap = passed.effort - failed.effort
        if gap <= _MAX_INTERPOLATED_GAP:
            # Like the excess, the miss rate is interpolated geometrically.
            miss_rate = (1 - failed.recall) ** (1 - fraction) * (1 - passed.recall) ** fraction
            if not miss_rate:
                return passed
            return _Measurement(failed.effort + fraction * gap, 0.0, 1 - miss_rate)
        effort = failed.effort + gap * min(max(fraction, 0.2), 0.8)
    return passed


class _Calibrator:
    def __init__(
        self, exact: Searchable, config: ANNConfig, limits: CostLimits, n_jobs: int | None
    ) -> None:
        self._generator = generator = limits.generator
        self._executor = BatchExecutor(generator)
        self._config = config
        self._limits = limits
        self._n_jobs = n_jobs
        factory = WorkloadFactory(generator, exact, generator.calibration_ks[-1], n_jobs)
        slack_ratio = _SYNTHETIC_RECALL_SLACK / (1 - config.effective_recall)
        self._synthetic_tolerance = max(slack_ratio, _MIN_SYNTHETIC_TOLERANCE)
        self._scale_count = factory.scale_count
        held_out = factory.create_held_out()
        new_items = factory.hide_near_duplicates(held_out)
        # The usually hardest come first, since the others then need only one measurement.
        self._workloads = [(factory.create_midpoints(), self._synthetic_tolerance)]
        if new_items:
            self._workloads.append((new_items, 0.0))
        self._workloads += [
            (held_out, 0.0),
            (factory.select_isolated(held_out), _SMALL_SAMPLE_TOLERANCE),
            (factory.create_perturbed(), self._synthetic_tolerance),
        ]
        if generator.is_data_independent:
            shuffled_workloads = map(factory.create_shuffled, _SHUFFLED_SCALES)
            self._workloads += [
                (workload, self._synthetic_tolerance) for workload in shuffled_workloads
            ]
        # A midpoint ties with both of its rows, so at k = 1 it would demand the effort of k = 2.
        self._top_1_workloads = self._workloads
        if 2 in generator.calibration_ks:
            new_midpoints = factory.create_new_midpoints()
            if len(new_midpoints) >= factory.scale_count(_MIN_QUERY_COUNT):
                self._top_1_workloads = [
                    (new_midpoints, self._synthetic_tolerance),
                    *self._workloads[1:],
                ]
        self._typical = held_out
        self._user_workload = None
        if config.calibration_queries is not None:
            shuffled = np.random.default_rng(0).permutation(config.calibration_queries)
            self._typical = self._user_workload = factory.from_queries(shuffled)
        reference = new_items or held_out
        squared = factory.compute_squared_distances(reference)
        contrast = np.median(np.log(squared[:, -1] / squared[:, 9]))
        self.profile = DataProfile(float(np.clip(contrast, 1e-4, 1)))
        if generator.has_ood_score:
            self.profile = self._fit_ood_profile(reference)

    def _run(
        self, workload: Workload, k: int, effort: float, ood_effort: float | None = None
    ) -> _Outcomes:
        rule = create_stopping_rule(self._config, self.profile, effort, ood_effort)
        params = ANNSearchParams(k, self._limits.get_max_width(k), self._config.rerank, rule)
        return _run_workload(self._executor, workload, params, self._n_jobs)

    def _fit_ood_profile(self, reference: Workload) -> DataProfile:
        scores = self._run(reference, _PROFILE_K, effort=0.0).ood_scores
        log_scores = np.log(np.clip(np.nan_to_num(scores), 1e-20, 1e20))
        median, upper_decile, upper_percentile = np.quantile(log_scores, [0.5, 0.9, 0.99])
        deviation = max((upper_decile - median) / 1.28, 1e-6)
        log_threshold = max(median + _OOD_DEVIATIONS * deviation, upper_percentile)
        contrast = self.profile.contrast
        return DataProfile(
            contrast,
            ood_gain=float(min(_OOD_GAIN * contrast / deviation, _MAX_OOD_GAIN)),
            ood_reference=math.exp(min(median + _OOD_ONSET * deviation, 60)),
            ood_threshold=math.exp(min(log_threshold, 60)),
        )

    def _get_target(self, workload: Workload, k: int) -> float:
        if self._config.rerank or self._config.target_recall is not None:
            return self._config.effective_recall
        # Without re-ranking the codes limit the recall, and the default is relative to that limit.
        exhaustive = ANNSearchParams(k, self._generator.get_width_range(k)[-1], rerank=False)
        outcomes = _run_workload(self._executor, workload, exhaustive, self._n_jobs)
        return DEFAULT_RECALL * float(outcomes.recalls.mean())

    def _create_curve(
        self,
        workload: Workload,
        k: int,
        run: Callable[[Workload, float], _Outcomes],
        tolerance: float,
    ) -> _RecallCurve:
        return _RecallCurve(workload, run, k, self._get_target(workload, k), tolerance)

    def _measure_width(
        self, k: int, effort: float, ood_effort: float | None, query_count: int
    ) -> float | None:
        """Return the mean width of typical queries, or None if exact search is preferable."""
        sample = self._typical.select_queries(slice(query_count))
        outcomes = self._run(sample, k, effort, ood_effort)
        mean_width = max(float(outcomes.widths.mean()), 1.0)
        rarely_gives_up = outcomes.has_given_up.mean() <= _MAX_FALLBACK_RATE
        return (
            mean_width if rarely_gives_up and self._limits.is_competitive(k, mean_width) else None
        )

    def _find_ood_effort(self, curves: list[_RecallCurve], k: int, effort: float) -> float | None:
        min_effort, max_effort = self._generator.effort_range
        ood_effort = None
        for curve in curves:
            indices = np.flatnonzero(curve.ood_scores > self.profile.ood_threshold)
            if len(indices) < _MIN_OOD_QUERY_COUNT:
                continue
            ood_curve = self._create_curve(
                curve.workload.select_queries(indices[:_MAX_OOD_QUERY_COUNT]),
                k,
                lambda workload, value: self._run(workload, k, effort, value),
                self._synthetic_tolerance,
            )
            start = effort if ood_effort is None else ood_effort
            result = _find_min_effort(ood_curve, start, (min_effort, max_effort), lambda _: True)
            if result is None:
                return None
            ood_effort = min_effort = result.effort
        return (
            min(max(effort, 0) + _UNTESTED_OOD_EFFORT, max_effort)
            if ood_effort is None
            else ood_effort
        )

    def calibrate_point(self, k: int, start: float) -> CalibrationPoint | None:
        min_effort, max_effort = self._generator.effort_range
        if self._user_workload is None:
            min_effort = max(min_effort, self._config.min_efforts.get(k, min_effort))
        if min_effort > max_effort:
            return None
        effort = min(max(start, min_effort), max_effort)

        def run_workload(workload: Workload, effort: float) -> _Outcomes:
            return self._run(workload, k, effort)

        def is_affordable(effort: float) -> bool:
            return self._measure_width(k, effort, effort, _SAMPLE_QUERY_COUNT // 2) is not None

        if not is_affordable(effort):  # a few queries usually show that no effort will do
            sample = self._typical.select_queries(slice(_SAMPLE_QUERY_COUNT))
            sample_curve = self._create_curve(sample, k, run_workload, _SMALL_SAMPLE_TOLERANCE)
            result = _find_min_effort(sample_curve, effort, (min_effort, max_effort), is_affordable)
            if result is None or not is_affordable(result.effort):
                return None
            effort = result.effort

        curves: list[_RecallCurve] = []
        recalls = []
        workloads = self._top_1_workloads if k == 1 else self._workloads
        user_workloads = [] if self._user_workload is None else [(self._user_workload, 0.0)]
        for workload, tolerance in workloads + user_workloads:
            is_user_workload = workload is self._user_workload
            count = max(_NEIGHBOR_BUDGET // k, _MIN_QUERY_COUNT)
            count = 3 * count if is_user_workload else self._scale_count(count)
            curve = self._create_curve(
                workload.select_queries(slice(count)), k, run_workload, tolerance
            )
            result = curve.screen_effort(effort) if curves and not is_user_workload else None
            result = result or _find_min_effort(
                curve, effort, (min_effort, max_effort), is_affordable
            )
            curves.append(curve)
            if result is None:
                return None
            effort = min_effort = result.effort
            recalls.append(result.recall)

        ood_effort = self._find_ood_effort(curves, k, effort)
        mean_width = self._measure_width(
            k, effort, ood_effort, self._scale_count(3 * _SAMPLE_QUERY_COUNT)
        )
        if mean_width is None:
            return None
        recall = min(recalls) if self._user_workload is None else recalls[-1]
        return CalibrationPoint(effort, ood_effort, mean_width, recall)


def calibrate_segment(
    create_exact: Callable[[], Searchable],
    config: ANNConfig,
    limits: CostLimits,
    n_jobs: int | None,
) -> Calibration:
    generator = limits.generator
    points: dict[int, CalibrationPoint | None] = dict.fromkeys(generator.calibration_ks)
    feasible_ks = [k for k in points if limits.is_competitive(k, generator.get_width_range(k)[0])]
    if config.target_recall == 1 or not feasible_ks:
        return Calibration(DataProfile(1.0), points)
    calibrator = _Calibrator(create_exact(), config, limits, n_jobs)
    start = generator.initial_effort
    for k in sorted(feasible_ks, key=lambda k: k != _PROFILE_K):
        point = points[k] = calibrator.calibrate_point(k, start)
        if point and k > 1:
            start = point.effort - _START_OFFSET
    return Calibration(calibrator.profile, points)
