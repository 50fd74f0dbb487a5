"""Retrain an ensemble's embeddings without the training rows that it must predict.

An embedding places a row that trained it among rows with the same target, even a wrong one. To
exclude the row from its own vote is therefore not enough.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nearkin.auto.dataset import Dataset
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.members import EnsembleMember
from nearkin.auto.training_fold import MAX_FOLD_ROWS, TrainingFold
from nearkin.utils.arrays import Ints
from nearkin.utils.blas import limit_blas_threads
from nearkin.utils.lazy import Lazy

_FOLD_COUNT = 3


def _retrain_member(
    member: EnsembleMember, fold: TrainingFold, validation: Dataset
) -> EnsembleMember:
    transform = member.transform
    if not transform.embedding:
        return member
    examples = fold.create_examples(transform.scaling, validation)
    with limit_blas_threads():
        embedding = type(transform.embedding).train(examples, seed=0)
    transform = fold.create_transform(transform.name, transform.metric, transform.scaling)
    return replace(member, transform=replace(transform, embedding=embedding))


def cross_fit_embeddings(ensemble: Ensemble, dataset: Dataset) -> Iterator[tuple[Ensemble, Ints]]:
    """Partition `dataset`, the live rows, and yield an ensemble and the indices for each part."""
    if not any(member.transform.embedding for member in ensemble.members):
        yield ensemble, np.arange(len(dataset))
        return
    scaler = ensemble.scaler
    assert scaler
    folds = dataset.assign_folds(_FOLD_COUNT)
    for fold_index in np.unique(folds):
        indices = np.flatnonzero(folds == fold_index)
        training = dataset.take(np.flatnonzero(folds != fold_index)[:MAX_FOLD_ROWS])
        fold = TrainingFold(training, scaler, cache(partial(scaler.apply, training.rows.features)))
        validation = dataset.take(indices)
        members = tuple(_retrain_member(member, fold, validation) for member in ensemble.members)
        caches = tuple(
            Lazy() if member.transform.embedding else index
            for member, index in zip(members, ensemble.member_indexes, strict=True)
        )
        yield replace(ensemble, members=members, member_indexes=caches), indices
