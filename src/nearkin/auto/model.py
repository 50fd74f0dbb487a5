"""A fitted automatic model as an immutable value. Nothing here imports scikit-learn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin.auto import conformal
from nearkin.auto.calibration import ValueCalibration
from nearkin.auto.class_map import ClassMap, find_positive_index
from nearkin.auto.ensemble import Ensemble, EnsembleOutput
from nearkin.auto.evaluation import HeldOutPredictions, predict_compressed, predict_held_out
from nearkin.auto.leakage import find_leaks
from nearkin.auto.novelty import NoveltyDetector
from nearkin.auto.ordering import hash_rows, renumber_groups
from nearkin.auto.pruning import prune_fills, prune_levels, prune_terms
from nearkin.auto.scores import ClassProbabilities, HeldOutScores
from nearkin.auto.selection import TuningConfig
from nearkin.auto.serialization import ModelComponents, deserialize_components, serialize_components
from nearkin.auto.training_store import TrainingStore
from nearkin.tables.columns import ColumnName, ColumnSource
from nearkin.tables.encoding import ColumnEncoder, EncodedRows, FeatureEncoder
from nearkin.tables.messages import Message, Option
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.lazy import Lazy
from nearkin.utils.progress import show_progress
from nearkin.utils.state import Serializable, StateDict
from nearkin.utils.validation import as_rows, check_values

type TableLike = Any
"""A data frame, array, sparse matrix, list of rows or `TypedTable`."""

MIN_ROW_COUNT = 2
_INTERVAL_FOLD_COUNT = 10
_MAX_LEAK_WARNINGS = 6
_UNUSUAL_MISSING_WEIGHT = 0.25  # columns with half of the feature importance are missing


@dataclass(frozen=True, eq=False)
class Answers:
    """The result of `answer`.

    Attributes
    ----------
    predictions : ndarray of shape (n_queries,)
    probabilities : ndarray of shape (n_queries, n_classes) or None
        None for regression.
    intervals : ndarray of shape (n_queries, 2) or None
        Lower and upper bounds, for regression with a `coverage`.
    unusual : ndarray of shape (n_queries,), dtype bool
        Whether the query is unlike the training rows, so that its prediction is unreliable.
    """

    predictions: Array
    probabilities: Floats | None
    intervals: Floats | None
    unusual: Bools


def encode_sparse_rows(X: TableLike) -> EncodedRows:
    """Encode a sparse matrix, which counts as one column that is missing in an all-zero row."""
    features = sparse.csr_array(as_rows(X))
    check_values(features, allow_nan=False)
    no_levels = np.empty((features.shape[0], 0), np.int64)
    is_empty = features.count_nonzero(axis=1)[:, None] == 0
    return EncodedRows(features.astype(np.float64), no_levels, is_empty, no_levels)


@dataclass(frozen=True, eq=False, repr=False)
class AutoModel(Serializable):
    """The state of `AutoKNNClassifier`, `AutoKNNRegressor` and `TableModel`.

    Each update returns a new model that shares memory with this one and leaves it valid, so an
    owner publishes an update in one assignment. Any number of threads can read a model.
    """

    ensemble: Ensemble
    encoder: FeatureEncoder | None
    """None for sparse rows."""
    roles: dict[ColumnName, str]
    labels: ClassMap | None
    """None for regression."""
    tuning: TuningConfig
    progress: bool = False
    _held_out: Lazy[HeldOutPredictions] = field(default_factory=Lazy)
    _novelty_detector: Lazy[NoveltyDetector] = field(default_factory=Lazy)

    _STATE_ATTRIBUTES = (
        "ensemble",
        "encoder",
        "roles",
        "labels",
        "tuning",
        "_held_out",
        "_novelty_detector",
    )

    @classmethod
    def create(cls, components: ModelComponents) -> Self:
        ensemble, encoder, roles, labels, tuning, held_out = components
        if encoder:
            level_counts = tuple(column.fitted_level_count for column in encoder.category_encoders)
            ensemble = replace(ensemble, fitted_level_counts=level_counts)
        model = cls(ensemble, encoder, roles, labels, tuning, _held_out=Lazy(held_out))
        return model._finish_update()

    def get_state(self) -> StateDict:
        components = ModelComponents(
            self.ensemble, self.encoder, self.roles, self.labels, self.tuning, self.cached_held_out
        )
        return serialize_components(components)

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls.create(deserialize_components(state))

    @property
    def store(self) -> TrainingStore:
        return self.ensemble.store

    @property
    def classes(self) -> Array | None:
        return self.labels.classes if self.labels else None

    @property
    def positive_index(self) -> int | None:
        """The index in `classes` of the positive one of two classes."""
        labels = self.labels
        if not labels:
            return None
        return find_positive_index(labels.classes, self.store.class_counts[labels.codes])

    @property
    def ids(self) -> Ints:
        """The ids of the live rows, ascending."""
        return np.sort(self.store.ids[self.store.live_mask])

    @property
    def ignored(self) -> dict[ColumnName, str]:
        """The columns without an encoder, which include text in models of version 0.3.0."""
        encoders = self.encoder.column_encoders if self.encoder else []
        used_names = {name for encoder in encoders for name in encoder.names}
        return {name: role for name, role in self.roles.items() if name not in used_names}

    @property
    def column_count(self) -> int:
        """The number of columns in the training table."""
        return len(self.roles) or self.store.feature_count

    @property
    def has_column_names(self) -> bool:
        return isinstance(next(iter(self.roles), None), str)

    def describe(self) -> list[dict[str, Any]]:
        """Return the ensemble's votes, largest weight first."""
        votes: list[dict[str, Any]] = [
            {
                "share": weight,
                "view": member.transform.name,
                "metric": member.transform.metric,
                "k": vote.k,
                "kernel": vote.kernel,
                "ridge": vote.ridge,
            }
            for member in self.ensemble.members
            for vote, weight in member.vote_weights.items()
        ]
        return sorted(votes, key=lambda vote: -vote["share"])

    # Encoding and decoding

    def _check_column_count(self, column_count: int) -> None:
        if column_count != self.column_count:
            class_name = "AutoKNNClassifier" if self.labels else "AutoKNNRegressor"
            raise ValueError(
                f"X has {column_count} features, but {class_name} is expecting "
                f"{self.column_count} features as input."
            )

    def _open_table(self, X: TableLike) -> ColumnSource:
        source = ColumnSource(X.toarray() if sparse.issparse(X) else X)
        if not (source.has_names and self.has_column_names):
            self._check_column_count(len(source.names))
        return source

    def encode_rows(self, X: TableLike) -> EncodedRows:
        if self.encoder:
            return self.encoder.transform(self._open_table(X))
        rows = encode_sparse_rows(X)
        self._check_column_count(rows.features.shape[1])
        return rows

    def decode_targets(self, targets: Array) -> Array:
        """Return stored targets in the user's terms: class labels instead of codes."""
        if self.labels:
            return self.labels.classes[self.labels.get_class_indices(targets)]
        return targets

    def get_targets(self, ids: int | Iterable[int]) -> Array:
        """Return the labels or values of the training rows with these ids."""
        return self.decode_targets(self.store.targets[self.store.find_row_indices(ids)])

    def _decode_estimates(self, estimates: Rows) -> Array:
        return self.labels.select_best_classes(estimates) if self.labels else estimates[:, 0]

    # Prediction

    def predict(self, X: TableLike) -> Array:
        rows = self.encode_rows(X)
        return np.concatenate(self.ensemble.map_estimates(self._decode_estimates, rows))

    def map_probabilities[Result](
        self, reduce: Callable[[Floats], Result], rows: EncodedRows
    ) -> list[Result]:
        """Call `reduce` on each batch's probabilities, in the order of `classes`."""
        assert self.labels
        codes = self.labels.codes
        return self.ensemble.map_estimates(lambda estimates: reduce(estimates[:, codes]), rows)

    def predict_probabilities(self, X: TableLike) -> Floats:
        return np.concatenate(self.map_probabilities(np.asarray, self.encode_rows(X)))

    def predict_sets(self, X: TableLike, coverage: float) -> Bools:
        assert self.labels
        conformal.check_coverage(coverage)
        output = self.ensemble.predict(self.encode_rows(X))
        sets = conformal.compute_prediction_sets(self.get_held_out(), output, coverage)
        return sets[:, self.labels.codes]

    def answer(self, X: TableLike, coverage: float | None = None) -> Answers:
        """Return every kind of prediction from one search. A classifier ignores `coverage`."""
        return self.answer_rows(self.encode_rows(X), coverage)

    def answer_rows(
        self, rows: EncodedRows, coverage: float | None, row_indices: Ints | None = None
    ) -> Answers:
        """As `answer`. With `row_indices`, `rows` are training rows that exclude themselves."""
        coverage = None if self.labels else coverage
        if coverage is not None:
            conformal.check_coverage(coverage)
        output = self.ensemble.predict(rows, row_indices, with_spreads=coverage is not None)
        return self.build_answers(rows, output, coverage)

    def _compute_intervals(
        self, held_out: HeldOutPredictions, output: EnsembleOutput, coverage: float
    ) -> Floats:
        calibration = self.ensemble.calibration
        if not isinstance(calibration, ValueCalibration):
            return conformal.compute_symmetric_intervals(held_out, output, coverage)
        table = conformal.get_interval_table(held_out, coverage, calibration.interval_bin_count)
        intervals = table.compute_intervals(output)
        return np.maximum(intervals, 0) if self.store.is_nonnegative else intervals

    def build_answers(
        self, rows: EncodedRows, output: EnsembleOutput, coverage: float | None = None
    ) -> Answers:
        is_unusual = output.is_outlier | (output.missing_weights >= _UNUSUAL_MISSING_WEIGHT)
        if encoder := self.encoder:
            detector = self._novelty_detector.get(lambda: NoveltyDetector.fit(self.store, encoder))
            is_unusual |= detector.find_novel_rows(rows)
        probabilities = output.estimates[:, self.labels.codes] if self.labels else None
        intervals = None
        if coverage is not None:
            intervals = self._compute_intervals(self.get_held_out(), output, coverage)
        predictions = self._decode_estimates(output.estimates)
        return Answers(predictions, probabilities, intervals, is_unusual)

    # Evaluation

    @property
    def cached_held_out(self) -> HeldOutPredictions | None:
        """The result of `get_held_out`, if it is available without tuning."""
        return self._held_out.peek()

    def get_held_out(self) -> HeldOutPredictions:
        """Return the held-out predictions. The first call tunes on each outer fold."""
        return self._held_out.get(self._predict_held_out)

    def _predict_held_out(self) -> HeldOutPredictions:
        with show_progress("Scoring on held-out rows", self.progress) as report_progress:
            return predict_held_out(self.ensemble, self.tuning, report_progress)

    def compute_scores(self) -> HeldOutScores:
        """Return the metrics of the held-out predictions."""
        held_out = self.get_held_out()
        store = self.store
        cluster_ids = None
        if (originals := store.original_rows) is not None:
            cluster_ids = originals[store.find_row_indices(held_out.ids)]
        truth = self.decode_targets(held_out.targets).copy()
        return self.create_scores(
            held_out.ids.copy(), truth, held_out.estimates, store.split_method, cluster_ids
        )

    def create_scores(
        self, ids: Ints, truth: Array, estimates: Rows, split: str, cluster_ids: Ints | None = None
    ) -> HeldOutScores:
        """Return the metrics of `estimates`. Each label in `truth` must be one of `classes`."""
        store = self.store
        predictions = self._decode_estimates(estimates).copy()
        probabilities = None
        if labels := self.labels:
            probabilities = ClassProbabilities(
                labels.classes,
                estimates[:, labels.codes],
                np.searchsorted(labels.classes, truth),
                store.class_counts[labels.codes],
                store.class_weights[labels.codes],
                is_calibrated=self.ensemble.calibration is not None,
            )
            errors = 1 - probabilities.true_probabilities
            baseline_prediction = labels.select_best_classes(store.class_counts[None])
        else:
            errors = np.abs(predictions - truth)
            baseline_prediction = store.prior.copy()
        return HeldOutScores(
            ids,
            truth,
            predictions,
            errors,
            baseline_prediction,
            self.classes,
            split,
            probabilities,
            cluster_ids,
        )

    def score_rows(self, rows: EncodedRows, truth: Array) -> HeldOutScores:
        """Return a classifier's metrics on new rows. A label outside `classes` counts as wrong."""
        labels = self.labels
        assert labels
        positions = np.minimum(np.searchsorted(labels.classes, truth), len(labels.classes) - 1)
        is_known = labels.classes[positions] == truth
        estimates = predict_compressed(
            self.ensemble, rows, labels.codes[positions], 0, self.store.prior
        )
        known_indices = np.flatnonzero(is_known)
        scores = self.create_scores(
            known_indices, truth[is_known], estimates[known_indices], "table"
        )
        errors = np.ones(len(truth))
        errors[is_known] = scores.errors
        return replace(
            scores,
            ids=np.arange(len(truth)),
            truth=truth,
            predictions=self._decode_estimates(estimates),
            errors=errors,
            classes=np.union1d(labels.classes, truth[~is_known]),
        )

    def cross_validate_intervals(self, coverage: float) -> Floats:
        """Return an interval for each held-out row, calibrated on other held-out rows only."""
        held_out = self.get_held_out()
        intervals = np.empty((len(held_out), 2))
        folds = np.arange(len(held_out)) % _INTERVAL_FOLD_COUNT
        for fold in range(folds.max() + 1):
            rows = held_out.take(folds == fold)
            zeros = np.zeros(len(rows))
            output = EnsembleOutput(
                np.asarray(rows.estimates), zeros, zeros, zeros > 0, rows.spreads
            )
            others = held_out.take(folds != fold) if folds.any() else held_out
            intervals[folds == fold] = self._compute_intervals(others, output, coverage)
        return intervals

    def count_repeated_rows(self) -> int:
        """Return the number of live rows whose features equal an earlier row's, copy or not."""
        values, _ = self.store.to_dataset().extract_column_values()
        return self.store.live_count - len(np.unique(hash_rows([values], 0)))

    def count_duplicates(self) -> int:
        """Return the number of live rows that are a copy of an earlier one."""
        originals = self.store.original_rows
        if originals is None:
            return 0
        return self.store.live_count - len(np.unique(originals[self.store.live_mask]))

    def find_leaking_columns(self) -> list[tuple[ColumnEncoder, float]]:
        """Return each column that determines the target, and the fraction that it explains."""
        if not self.encoder:
            return []
        columns = self.encoder.column_encoders
        return [(columns[index], skill) for index, skill in find_leaks(self.store.to_dataset())]

    def describe_leaks(self, create_option: Callable[[list[ColumnName]], Option]) -> list[Message]:
        """Return a warning's text for each leak. `create_option` gives the way to omit columns."""
        return [
            Message(
                t"Column {column.label!r} alone explains {skill:.0%} of the target's variance, "
                t"which suggests target leakage. If it is unknown at prediction time, the scores "
                t"will not hold: fit again with {create_option(list(column.names))}."
            )
            for column, skill in self.find_leaking_columns()[:_MAX_LEAK_WARNINGS]
        ]

    # Updates

    def fit_outlier_distances(self) -> Self:
        return replace(self, ensemble=self.ensemble.fit_outlier_distances())

    def with_options(self, n_jobs: int | None, progress: bool) -> Self:
        """Return a model with these settings, which shares this one's caches."""
        if n_jobs == self.ensemble.n_jobs and progress == self.progress:
            return self
        return replace(self, ensemble=replace(self.ensemble, n_jobs=n_jobs), progress=progress)

    def with_rows(
        self, X: TableLike, y: Array, labeled_indices: Ints | None = None
    ) -> tuple[Self, Ints]:
        """Return a model with more rows, and their ids.

        `y` holds the validated targets of the rows `labeled_indices`, by default of all rows. The
        other rows are not stored, but each uses an id.
        """
        encoder = self.encoder
        if encoder:
            columns = encoder.read_columns(self._open_table(X))
            encoder = encoder.add_levels(columns)
            rows = encoder.encode(columns)
        else:
            rows = self.encode_rows(X)
        labels = self.labels
        if labels:
            labels, y = labels.add_labels(y, self.store.class_count)
        row_count = len(rows.unknown)
        if labeled_indices is None:
            labeled_indices = np.arange(row_count)
        ids = self.store.next_id + labeled_indices
        next_id = self.store.next_id + row_count
        ensemble = self.ensemble.with_rows(rows.take(labeled_indices), y, ids, next_id)
        class_count = ensemble.store.class_count
        held_out = self._held_out.map(lambda records: records.with_class_count(class_count))
        model = replace(self, ensemble=ensemble, encoder=encoder, labels=labels, _held_out=held_out)
        return model._finish_update(), ids

    def without_rows(self, ids: int | Iterable[int]) -> Self:
        """Return a model whose `get_state` holds no value of the rows with these ids."""
        store = self.store
        row_indices = np.unique(store.find_row_indices(ids))
        if store.live_count - len(row_indices) < MIN_ROW_COUNT:
            raise ValueError(f"A model must keep at least {MIN_ROW_COUNT} rows.")
        if not len(row_indices):
            return self
        ensemble = self.ensemble.without_rows(row_indices)
        if store.texts:
            ensemble = prune_terms(ensemble)
        held_out = self._held_out.map(
            lambda records: records.without_rows(
                store.ids[row_indices], store.targets[row_indices], ensemble.store
            )
        )
        removed_rows = store.rows.take(row_indices) if self.encoder else None
        return replace(self, ensemble=ensemble, _held_out=held_out)._finish_update(removed_rows)

    def with_split_keys(self, groups: Ints | None, times: Ints | None) -> Self:
        """Return a model with these groups and time ranks, in the order of `ids`.

        None keeps the current ones. Held-out predictions that were already computed are kept.
        """
        store = self.store
        id_ranks = np.searchsorted(self.ids, store.ids[store.live_mask])
        store = store.with_split_keys(
            None if groups is None else renumber_groups(groups[id_ranks]),
            None if times is None else times[id_ranks],
        )
        ensemble = replace(self.ensemble, store=store)
        return replace(self, ensemble=ensemble, _held_out=Lazy(self.cached_held_out))

    def _finish_update(self, removed_rows: EncodedRows | None = None) -> Self:
        """Recompute what depends on the live rows, and erase what only other rows had."""
        ensemble = self.ensemble
        labels = self.labels
        if labels:
            class_counts = self.store.class_counts
            labels = labels.drop_empty_classes(class_counts)
            class_weights = labels.compute_weights(class_counts)
            if not np.array_equal(class_weights, self.store.class_weights):  # keeps its caches
                ensemble = replace(ensemble, store=replace(self.store, class_weights=class_weights))
        encoder = self.encoder
        if encoder:
            ensemble, encoder = prune_levels(ensemble, encoder)
            ensemble, encoder = prune_fills(ensemble, encoder, removed_rows)
        return replace(
            self, ensemble=ensemble, encoder=encoder, labels=labels, _novelty_detector=Lazy()
        )
