"""Detect data drift: columns whose distribution differs from that of the training rows.

Each monitor receives a table chunk by chunk and keeps only counts, so its memory is bounded.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from nearkin.auto.model import AutoModel
from nearkin.tables.encoding import UNSEEN_CODE, ColumnEncoder
from nearkin.tables.formatting import format_number
from nearkin.utils.arrays import Floats

_QUANTILES = np.linspace(0, 1, 41)
_MIN_KS_STATISTIC = 0.35
_KS_CRITICAL_VALUE = 2.3  # of the two-sample Kolmogorov-Smirnov test, at a level of 1 in 20,000
_MIN_OUTLIER_FRACTION = 0.02
_MIN_MISSING_FRACTION_INCREASE = 0.4
_MIN_UNIT_RATIO = 1.5
_MAX_TRAINING_SAMPLE = 20_000
_MAX_EXAMPLES = 4
_MAX_EXAMPLE_LENGTH = 40


@dataclass(frozen=True)
class DriftFinding:
    """One way in which a column differs from the training rows."""

    column: str
    message: str
    suggests_unit_change: bool = False


class _MissingValueMonitor:
    """Counts the missing values in a column of any type."""

    def __init__(self, name: str, training_missing_fraction: float) -> None:
        self.name = name
        self._training_missing_fraction = training_missing_fraction
        self._row_count = 0
        self._missing_count = 0

    def update(self, values: pl.Series) -> None:
        self._row_count += len(values)
        self._missing_count += values.null_count()

    def get_findings(self) -> Iterator[DriftFinding]:
        threshold = self._training_missing_fraction + _MIN_MISSING_FRACTION_INCREASE
        if self._row_count and self._missing_count / self._row_count > threshold:
            yield DriftFinding(
                self.name,
                f"Column {self.name!r} has missing values in {self._missing_count:,} of "
                f"{self._row_count:,} rows, against {self._training_missing_fraction:.0%} in "
                "training.",
            )


class _CategoryMonitor(_MissingValueMonitor):
    """Also counts the categories that no training row has."""

    def __init__(self, name: str, training_missing_fraction: float, encoder: ColumnEncoder) -> None:
        super().__init__(name, training_missing_fraction)
        self._encoder = encoder
        self._unseen_count = 0
        self._examples: Counter[str] = Counter()

    def update(self, values: pl.Series) -> None:
        super().update(values)
        counts = values.drop_nulls().rename("level").value_counts()
        if counts.is_empty():
            return
        codes = self._encoder.compute_codes(counts["level"])
        unseen = counts.filter(codes == UNSEEN_CODE)
        self._unseen_count += int(unseen["count"].sum())
        # One more than is listed shows whether there are others.
        most_frequent = unseen.sort("count", "level", descending=[True, False])[: _MAX_EXAMPLES + 1]
        self._examples.update({str(level): count for level, count in most_frequent.rows()})
        self._examples = Counter(dict(self._examples.most_common(_MAX_EXAMPLES + 1)))

    def get_findings(self) -> Iterator[DriftFinding]:
        yield from super().get_findings()
        if not self._unseen_count:
            return
        examples = [repr(level[:_MAX_EXAMPLE_LENGTH]) for level in self._examples]
        example_list = ", ".join(examples[:_MAX_EXAMPLES])
        if len(examples) > _MAX_EXAMPLES:
            example_list += " and others"
        yield DriftFinding(
            self.name,
            f"Column {self.name!r} has categories unseen in training, in {self._unseen_count:,} "
            f"of {self._row_count:,} rows: {example_list}. They are treated as unknown.",
        )


class _NumberMonitor(_MissingValueMonitor):
    """Also compares the distribution function with the training sample's, and counts outliers."""

    def __init__(
        self,
        name: str,
        training_missing_fraction: float,
        training_values: Floats,
        is_longitude: bool = False,
    ) -> None:
        super().__init__(name, training_missing_fraction)
        values = np.sort(training_values)
        self._is_longitude = is_longitude
        self._training_count = len(values)
        self._minimum = values[0]
        self._median = values[len(values) // 2]
        self._maximum = values[-1]

        # The float below each quantile is a threshold too, to see both sides of a tied value.
        quantiles = values[(_QUANTILES * (len(values) - 1)).astype(np.int64)]
        self._thresholds = np.concatenate([quantiles, np.nextafter(quantiles, -np.inf)])
        self._training_cdf = np.searchsorted(values, self._thresholds, "right") / len(values)
        self._cumulative_counts = np.zeros(len(self._thresholds))

        margin = self._maximum / 2 - self._minimum / 2
        self._lower_fence = self._minimum - margin
        self._upper_fence = self._maximum + margin
        if self._minimum > margin / 2:  # far from zero, so scaled-down values would be outliers
            self._lower_fence = max(self._lower_fence, self._minimum / 2)
        self._outlier_count = 0
        self._extreme_value = self._median
        self._chunk_medians: list[float] = []
        self._chunk_sizes: list[int] = []

    def update(self, values: pl.Series) -> None:
        super().update(values)
        # A column of another type can have the role of a number too.
        if not (values.dtype.is_numeric() and values.count()):
            return
        numbers = values.drop_nulls().to_numpy()
        if self._is_longitude:
            numbers = np.where(numbers > 180, numbers - 360, numbers)
        numbers = np.sort(numbers)
        self._cumulative_counts += np.searchsorted(numbers, self._thresholds, "right")
        is_outlier = (numbers < self._lower_fence) | (numbers > self._upper_fence)
        self._outlier_count += int(is_outlier.sum())
        self._extreme_value = max(
            (self._extreme_value, numbers[0], numbers[-1]),
            key=lambda value: abs(value / 2 - self._median / 2),
        )
        self._chunk_medians.append(numbers[len(numbers) // 2])
        self._chunk_sizes.append(len(numbers))

    def get_findings(self) -> Iterator[DriftFinding]:
        yield from super().get_findings()
        value_count = sum(self._chunk_sizes)
        if not value_count:
            return
        ks_statistic = np.abs(self._cumulative_counts / value_count - self._training_cdf).max()
        ks_threshold = _KS_CRITICAL_VALUE * np.sqrt(1 / value_count + 1 / self._training_count)
        is_mostly_outliers = self._outlier_count > value_count / 2
        outlier_threshold = max(_MIN_OUTLIER_FRACTION, 2 / self._training_count)
        training_range = f"{format_number(self._minimum)} to {format_number(self._maximum)}"
        if is_mostly_outliers or ks_statistic > max(_MIN_KS_STATISTIC, ks_threshold):
            median = np.quantile(
                self._chunk_medians, 0.5, weights=self._chunk_sizes, method="inverted_cdf"
            )
            smaller, larger = sorted([abs(median), abs(self._median)])
            is_rescaled = bool(is_mostly_outliers or larger / _MIN_UNIT_RATIO > smaller)
            message = (
                f"Column {self.name!r} has drifted: its median is {format_number(median)}, and was "
                f"{format_number(self._median)} in training (range {training_range})."
            )
            if is_rescaled:
                message += " Is it in other units?"
            yield DriftFinding(self.name, message, suggests_unit_change=is_rescaled)
        elif self._outlier_count > value_count * outlier_threshold:
            yield DriftFinding(
                self.name,
                f"Column {self.name!r} is far outside its training range of {training_range} in "
                f"{self._outlier_count:,} of {self._row_count:,} rows, as far as "
                f"{format_number(self._extreme_value)}. Are those in other units?",
                suggests_unit_change=True,
            )


def _create_monitors(model: AutoModel, target: str | None) -> Iterator[_MissingValueMonitor]:
    assert model.encoder
    store = model.store
    rows, targets = store.sample_rows(_MAX_TRAINING_SAMPLE)
    source_columns = model.encoder.get_feature_layout()[1]
    if target and model.classes is None and len(targets):
        yield _NumberMonitor(target, 0, targets)
    for index, encoder in enumerate(model.encoder.column_encoders):
        names = list(map(str, encoder.names))
        is_known = ~rows.unknown[:, index]
        missing_fraction = store.unknown_counts[index] / store.live_count
        first_feature = int((source_columns == index).argmax())
        if encoder.role == "category" and not target:  # an added row's category becomes known
            yield _CategoryMonitor(names[0], missing_fraction, encoder)
        elif encoder.role in ("number", "easting") and is_known.any():
            for feature, name in enumerate(names, first_feature):
                yield _NumberMonitor(name, missing_fraction, rows.features[is_known, feature])
        elif encoder.role == "latitude" and is_known.any():
            x, y, z = rows.features[is_known, first_feature : first_feature + 3].T
            latitudes = np.degrees(np.arctan2(z, np.hypot(x, y))).round(9)
            longitudes = np.degrees(np.arctan2(y, x)).round(9)
            yield _NumberMonitor(names[0], missing_fraction, latitudes)
            yield _NumberMonitor(names[1], missing_fraction, longitudes, is_longitude=True)
        else:  # dates are expected to advance
            yield _MissingValueMonitor(names[0], missing_fraction)


class DriftMonitor:
    """Compares the columns of a stream of frames with a model's training rows.

    `target` names the target column if the rows are to be added to the model.
    """

    def __init__(self, model: AutoModel, target: str | None = None) -> None:
        self._monitors = list(_create_monitors(model, target))

    def update(self, frame: pl.DataFrame) -> None:
        for monitor in self._monitors:
            monitor.update(frame[monitor.name])

    def get_findings(self) -> list[DriftFinding]:
        return [finding for monitor in self._monitors for finding in monitor.get_findings()]
