"""Fit automatic models whose only member is a learned embedding, on tables of any size."""

from unittest import mock

from nearkin.auto import candidates, selection


def fit_with_embedding(estimator, embedding_class, X, y, **options):
    def list_candidates(dataset, metric):
        available = candidates.list_candidates(dataset, metric)
        return [item for item in available if item.embedding_class is embedding_class]

    with (
        mock.patch.object(candidates, "_MIN_EMBEDDING_ROWS", 0),
        mock.patch.object(selection, "list_candidates", list_candidates),
    ):
        return estimator.fit(X, y, **options)
