"""Explanations, audits and traces read one state of a model that is updated during the call."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.indexes import Index

QUERY = np.zeros((1, 2))


def observe_explanation(model):
    (explanation,) = nk.explain(model, QUERY)
    return explanation.prediction, explanation.ids, explanation.contributions, explanation.typical


def observe_audit(model):
    audit = nk.audit(model)
    return audit.suspects.ids, audit.suspects.scores, audit.curve.errors, audit.distance_shares


def observe_trace(model):
    trace = nk.trace(model, QUERY)
    return trace.ids, trace.neighbors, len(trace.index), trace.vote and trace.vote.prediction


def fit_classifier(X, y):
    return nk.KNeighborsClassifier().fit(X, y)


def fit_auto_classifier(X, y):
    return nk.AutoKNNClassifier(time_budget=0).fit(X, y)


def build_tree(X, y):
    return nk.KDTree(X, leaf_size=4)


@pytest.mark.parametrize(
    ("create_model", "observe"),
    [
        (fit_classifier, observe_explanation),
        (fit_classifier, observe_audit),
        (fit_classifier, observe_trace),
        (fit_auto_classifier, observe_explanation),
        (fit_auto_classifier, observe_audit),
        (build_tree, observe_trace),
    ],
)
def test_result_ignores_update_during_call(rng, monkeypatch, create_model, observe):
    X = rng.standard_normal((60, 2))
    y = np.linalg.norm(X, axis=1) < 0.8
    model = create_model(X, y)
    expected = observe(model)
    pending_removals = [np.flatnonzero(y)]
    create_search = Index.create_search

    def remove_rows_and_create_search(*args, **kwargs):
        if pending_removals:  # as another thread might, once the call has begun
            model.remove(pending_removals.pop())
        return create_search(*args, **kwargs)

    monkeypatch.setattr(Index, "create_search", remove_rows_and_create_search)
    np.testing.assert_equal(observe(model), expected)
    assert not pending_removals
    with pytest.raises(AssertionError):
        np.testing.assert_equal(observe(model), expected)
