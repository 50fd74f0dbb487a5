"""After `remove`, the state holds no value of the removed rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from tests.auto.assertions import assert_same_answers, state_contains


@pytest.mark.parametrize("row_count", [31, 201])
def test_remove_erases_values_levels_and_targets(rng, row_count):
    X = pd.DataFrame(
        {
            "pay": np.sort(rng.lognormal(size=row_count)),
            "team": ["secret team", *rng.choice(["red", "blue"], row_count - 1)],
            "town": ["secret town", *(f"town {index % 26}" for index in range(row_count - 1))],
            "bonus": [4321.5, *[np.nan] * (row_count - 1)],
        }
    )
    y = np.array([98765.25, *rng.standard_normal(row_count - 1)])
    model = nk.AutoKNNRegressor(n_neighbors=1).fit(X, y)
    model.held_out_score()
    removed_ids = [0, row_count // 2, row_count - 1]
    values = ["secret team", "secret town", 4321.5, *X.pay[removed_ids], *y[removed_ids]]
    assert all(state_contains(model, value) for value in values)
    model.remove(removed_ids)
    assert [value for value in values if state_contains(model, value)] == []
    serialized = pickle.dumps(model)
    assert b"secret" not in serialized
    assert not any(np.float64(value).tobytes() in serialized for value in values[2:])
    assert_same_answers(model, pickle.loads(serialized), X)


@pytest.mark.parametrize("bonuses", [[4321.5], [4321.5, 4321.5, 4321.5, 10.25, 9000.75]])
def test_remove_replaces_fill_that_only_removed_rows_had(rng, bonuses):
    """The median is a copy of a value if the column has one value, or if the value is repeated."""
    X = pd.DataFrame({"pay": rng.lognormal(size=40), "bonus": np.nan})
    X.loc[: len(bonuses) - 1, "bonus"] = bonuses
    y = rng.standard_normal(40)
    model = nk.AutoKNNRegressor(roles={"bonus": "number"}).fit(X, y)
    model.add(X[:2].assign(bonus=[17.0, 20.0]), y[:2])
    for row_id in np.flatnonzero(X.bonus == 4321.5):
        assert state_contains(model, 4321.5)
        model.remove(row_id)
    assert not state_contains(model, 4321.5)
    assert_same_answers(model, pickle.loads(pickle.dumps(model)), X)


def test_remove_keeps_fill_that_live_row_has(rng):
    X = pd.DataFrame({"rooms": np.repeat([1.5, 2.5, 3.5], [10, 12, 10])})
    model = nk.AutoKNNRegressor(time_budget=0).fit(X, rng.standard_normal(32))
    model.remove(range(10, 21))
    assert model.get_state()["fields"][0]["fill"].tolist() == [2.5]
