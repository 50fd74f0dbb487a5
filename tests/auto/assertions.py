"""Checks on automatic models that several test modules share."""

import numpy as np


def assert_same_answers(model, expected_model, X):
    actual = model.answer(X, coverage=0.8)
    np.testing.assert_equal(vars(actual), vars(expected_model.answer(X, coverage=0.8)))


def _flatten_state(state):
    if isinstance(state, dict):
        state = [*state, *state.values()]
    if isinstance(state, list | tuple):
        return [leaf for item in state for leaf in _flatten_state(item)]
    return state.ravel().tolist() if isinstance(state, np.ndarray) else [state]


def state_contains(model, value):
    """Whether the model's state has this substring, or this number up to rounding."""
    leaves = _flatten_state(model.get_state())
    if isinstance(value, str):
        return any(value in leaf.lower() for leaf in leaves if isinstance(leaf, str))
    return np.isclose([leaf for leaf in leaves if isinstance(leaf, float)], value, 1e-9, 0).any()
