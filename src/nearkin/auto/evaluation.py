"""Nested cross-validation: estimates for training rows by ensembles tuned without them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from nearkin.auto.dataset import Dataset
from nearkin.auto.ensemble import Ensemble, QueryBatch
from nearkin.auto.selection import TuningConfig, select_ensemble
from nearkin.auto.training_store import TrainingStore
from nearkin.tables.encoding import EncodedRows
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.progress import ProgressCallback, ignore_progress

_FOLD_COUNT = 5
_SUFFICIENT_ROW_COUNT = 2500
_MAX_ROWS_PER_FOLD = 10_000
_MIN_RETAINED_ROW_COUNT = 100
_MAX_DENSE_CLASS_COUNT = 100
_SPARSE_CLASS_COUNT = 10


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """A record for each held-out row, in order of id."""

    ids: Ints
    targets: Array
    estimates: Rows
    """As in `EnsembleOutput`, or the result of `compress_probabilities`."""
    spreads: Floats
    """As in `EnsembleOutput`; 0 for classification."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def true_probabilities(self) -> Floats:
        return self.estimates[np.arange(len(self)), self.targets]

    def take(self, indices: Bools | Ints) -> Self:
        return type(self)(
            self.ids[indices], self.targets[indices], self.estimates[indices], self.spreads[indices]
        )

    def with_class_count(self, class_count: int) -> Self:
        """Return these records with probability 0 for added classes."""
        added_count = class_count - self.estimates.shape[1]
        if added_count <= 0:
            return self
        if class_count <= _MAX_DENSE_CLASS_COUNT:
            return replace(self, estimates=np.pad(self.estimates, ((0, 0), (0, added_count))))
        estimates = sparse.csr_array(self.estimates, copy=True)
        estimates.resize(len(self), class_count)
        return replace(self, estimates=estimates)

    def without_rows(self, ids: Ints, targets: Array, store: TrainingStore) -> Self | None:
        """Return the records that reveal nothing of the removed rows, or None if too few remain.

        `ids` and `targets` are those of the removed rows, and `store` no longer has them.
        """
        is_kept = ~np.isin(self.ids, ids)
        if not store.class_count:  # the estimate from a single neighbor is a copy of its target
            copies = np.flatnonzero(is_kept & _is_close_to_any(self.estimates[:, 0], targets))
            if len(copies):
                live_targets = store.targets[store.live_mask]
                is_kept[copies] = _is_close_to_any(self.estimates[copies, 0], live_targets)
        if np.count_nonzero(is_kept) < min(_MIN_RETAINED_ROW_COUNT, len(self) / 2):
            return None
        return self.take(is_kept)


def compress_probabilities(probabilities: Floats, codes: Ints) -> Rows:
    """With many classes, keep only each row's most probable ones and its true one, `codes`."""
    row_count, class_count = probabilities.shape
    if class_count <= _MAX_DENSE_CLASS_COUNT:
        return probabilities
    top_codes = np.argpartition(-probabilities, _SPARSE_CLASS_COUNT, axis=1)
    is_kept = np.zeros(probabilities.shape, np.bool_)
    np.put_along_axis(is_kept, top_codes[:, :_SPARSE_CLASS_COUNT], True, axis=1)
    is_kept[np.arange(row_count), codes] = True
    return sparse.csr_array((probabilities[is_kept], np.nonzero(is_kept)), probabilities.shape)


def concatenate_estimates(blocks: list[Rows]) -> Rows:
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)


def _is_close_to_any(values: Floats, references: Floats) -> Bools:
    references = np.sort(references)
    tolerances = 1e-9 * np.abs(values)
    starts = np.searchsorted(references, values - tolerances)
    return starts < np.searchsorted(references, values + tolerances, "right")


def _split_by_time(times: Ints, group_fold_masks: list[Bools] | None) -> list[tuple[Bools, Bools]]:
    """Return training and test masks, in which every test row is later than every training row."""
    quantiles = np.linspace(0.5, 0.9, _FOLD_COUNT)
    period_starts: Array = np.unique(np.quantile(times, quantiles, method="higher"))
    if period_starts[-1] == times.min():  # nearly all rows share the first time
        period_starts = np.unique(times)[1:2]
    if group_fold_masks is None:
        periods = np.searchsorted(period_starts, times, "right")
        splits = [(periods <= index, periods == index + 1) for index in range(len(period_starts))]
    else:
        is_late = times >= period_starts[period_starts > times.min()].min(initial=times.max())
        splits = [(~is_late & ~in_fold, is_late & in_fold) for in_fold in group_fold_masks]
    splits = [(train, test) for train, test in splits if train.sum() > 1 and test.any()]
    if not splits:
        raise ValueError(
            "Held-out errors in time order need a row that is later than at least 2 others, "
            "which must be of other groups if groups are given."
        )
    return splits


def _create_outer_splits(dataset: Dataset) -> list[tuple[Bools, Bools]]:
    """Return a training mask and a test mask for each outer fold."""
    folds = dataset.assign_folds(_FOLD_COUNT)
    fold_masks = [folds == fold for fold in range(folds.max() + 1)]
    if dataset.split_times is not None:
        return _split_by_time(dataset.split_times, None if dataset.groups is None else fold_masks)
    if len(fold_masks) < 3:
        raise ValueError(
            "Held-out errors need at least 3 rows, in at least 3 groups if groups are given."
        )
    return [(~in_fold, in_fold) for in_fold in fold_masks]


def _predict_fold(ensemble: Ensemble, rows: EncodedRows, targets: Array, prior: Floats) -> Rows:
    """Return the estimates of one fold's `ensemble`. `prior` is that of all rows."""
    store = ensemble.store
    if not store.class_count:
        return ensemble.predict(rows).estimates
    # A class without a training row in this fold must not get probability 0.
    prior_weight = 1 / store.live_count if prior[store.class_counts == 0].any() else 0
    return predict_compressed(ensemble, rows, targets, prior_weight, prior)


def predict_compressed(
    ensemble: Ensemble, rows: EncodedRows, codes: Ints, prior_weight: float, prior: Floats
) -> Rows:
    """Return probabilities, mixed with `prior`, in the form of `compress_probabilities`."""

    def predict_batch(batch: QueryBatch) -> Rows:
        output = ensemble.combine_outputs(batch.rows, ensemble.query_members(batch))
        probabilities = (1 - prior_weight) * output.estimates + prior_weight * prior
        return compress_probabilities(probabilities, codes[batch.query_slice])

    return concatenate_estimates(ensemble.map_batches(predict_batch, rows, None))


def predict_held_out(
    ensemble: Ensemble, tuning: TuningConfig, report_progress: ProgressCallback
) -> HeldOutPredictions:
    """For each outer fold, tune a new ensemble on the other rows and predict the fold."""
    store = ensemble.store
    dataset = store.to_dataset()
    splits = _create_outer_splits(dataset)
    fold_indices = []
    fold_estimates = []
    for fold_number, (train_mask, test_mask) in enumerate(splits, 1):
        fold_store = TrainingStore.from_dataset(dataset.take(np.flatnonzero(train_mask)))
        fold_ensemble = select_ensemble(fold_store, tuning, ensemble.n_jobs, ignore_progress)
        if ensemble.calibration is None:  # prediction sets compare the two models' estimates
            fold_ensemble = replace(fold_ensemble, calibration=None)
        indices = np.flatnonzero(test_mask)[:_MAX_ROWS_PER_FOLD]
        fold_indices.append(indices)
        fold = dataset.take(indices)
        fold_estimates.append(_predict_fold(fold_ensemble, fold.rows, fold.targets, store.prior))
        report_progress(fold_number, len(splits))
        # Errors within a split group are correlated, so with groups every fold is needed.
        is_sufficient = sum(map(len, fold_indices)) >= _SUFFICIENT_ROW_COUNT
        if is_sufficient and dataset.given_split_groups is None:
            break

    indices = np.concatenate(fold_indices)
    row_indices = store.live_indices[indices]
    if dataset.class_count:
        spreads = np.zeros(len(indices))
    else:  # from the final ensemble, so that they are on the scale of new queries' spreads
        rows = dataset.rows.take(indices)
        spreads = ensemble.predict(rows, row_indices, with_spreads=True).spreads
    ids = store.ids[row_indices]
    estimates = concatenate_estimates(fold_estimates)
    return HeldOutPredictions(ids, dataset.targets[indices], estimates, spreads).take(ids.argsort())
