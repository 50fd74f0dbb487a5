"""Detect queries that are unlike the training rows in ways that transformed distances can hide.

A feature transform can drop a column, clip it at its highest rank, or keep one direction of many.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin.auto.training_store import TrainingStore
from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.tables.encoding import INDICATOR, EncodedRows, FeatureEncoder
from nearkin.utils.arrays import Bools, Floats, Ints

_RANGE_MARGIN = 1 / 3  # as a fraction of the feature's range
_MAX_NEW_LEVEL_RATE = 0.02
_ENVELOPE_SAMPLE_SIZE = 10_000
_MAX_ENVELOPE_FEATURES = 64
_MIN_ROWS_PER_ENVELOPE_FEATURE = 10
_UNSEEN_LEVEL = -2


class _EllipticEnvelope:
    """A bound on the Mahalanobis distance from the mean of `values`."""

    def __init__(self, values: Floats, ranges: Floats) -> None:
        if len(values) > 2 * _ENVELOPE_SAMPLE_SIZE:  # a random sample, and the rows added last
            values = np.vstack([values[:_ENVELOPE_SAMPLE_SIZE], values[-_ENVELOPE_SAMPLE_SIZE:]])
        self._center = values.mean(axis=0)
        ranges = np.where(ranges > 0, ranges, 1)
        scaled = (values - self._center) / ranges
        deviations = np.maximum(scaled.std(axis=0), 1e-9)
        scaled /= deviations
        self._scale = ranges * deviations
        variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        self._whitening = PackedMatrix(axes / np.sqrt(np.maximum(variances, 0) + 0.01))
        self._radius = 1.4 * np.quantile(self._compute_distances(values), 0.999)

    def _compute_distances(self, values: Floats) -> Floats:
        whitened = self._whitening.apply((values - self._center) / self._scale)
        return np.sqrt(np.einsum("ij,ij->i", whitened, whitened))

    def find_outliers(self, values: Floats) -> Bools:
        return self._compute_distances(values) > self._radius


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """The range and the elliptic envelope of the numeric features, and the closed categories."""

    feature_indices: Ints
    column_indices: Ints
    lower_bounds: Floats
    upper_bounds: Floats
    envelope: _EllipticEnvelope | None
    is_closed_category: Bools
    """For each category, whether an unseen level is rare."""

    @classmethod
    def fit(cls, store: TrainingStore, encoder: FeatureEncoder) -> Self:
        kinds, source_columns, _ = store.layout
        # Dates are excluded, since new rows are expected to be later.
        is_date = np.array([column.role == "date" for column in encoder.column_encoders])
        is_checked = (kinds != INDICATOR) & ~is_date[source_columns[: len(kinds)]]
        feature_indices = np.flatnonzero(is_checked)
        values = store.rows.features[:, feature_indices][store.live_mask]
        minima = values.min(axis=0)
        maxima = values.max(axis=0)
        ranges = maxima - minima

        max_feature_count = min(
            _MAX_ENVELOPE_FEATURES, len(values) / _MIN_ROWS_PER_ENVELOPE_FEATURE
        )
        has_envelope = 2 <= len(feature_indices) <= max_feature_count
        # Good-Turing: levels seen once estimate how often a new level appears.
        singleton_counts = np.array([np.count_nonzero(sizes == 1) for sizes in store.level_sizes])
        return cls(
            feature_indices,
            np.unique(source_columns[feature_indices]),
            minima - _RANGE_MARGIN * ranges,
            maxima + _RANGE_MARGIN * ranges,
            _EllipticEnvelope(values, ranges) if has_envelope else None,
            singleton_counts <= max(_MAX_NEW_LEVEL_RATE * store.live_count, 1),
        )

    def find_novel_rows(self, rows: EncodedRows) -> Bools:
        values = rows.features[:, self.feature_indices]
        is_novel = ((values < self.lower_bounds) | (values > self.upper_bounds)).any(axis=1)
        if self.envelope:
            # An imputed value need not be consistent with the row's other values.
            is_complete = ~rows.unknown[:, self.column_indices].any(axis=1)
            clipped = np.clip(values, self.lower_bounds, self.upper_bounds)  # avoids overflow
            is_novel |= is_complete & self.envelope.find_outliers(clipped)
        return is_novel | (rows.levels[:, self.is_closed_category] == _UNSEEN_LEVEL).any(axis=1)
