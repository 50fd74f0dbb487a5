"""The `unusual` flag."""

import pandas as pd
from sklearn import datasets

import nearkin as nk


def test_unusual_flags_extreme_and_empty_rows_but_few_others(fitted_models):
    model, X, _ = fitted_models["regression"]
    queries = X[300:]
    assert model.unusual(queries).mean() < 0.06
    assert model.unusual(queries.assign(area=queries.area.fillna(50) * 100)).all()
    assert model.unusual(queries.assign(homeLat=50.0)).all()
    assert model.unusual(pd.DataFrame(None, index=[0], columns=X.columns)).all()


def test_unusual_flags_rare_combination_of_common_values():
    X, y = datasets.load_iris(return_X_y=True)
    model = nk.AutoKNNClassifier().fit(X[::2], y[::2])
    assert model.unusual(X[1::2]).sum() <= 2
    assert model.unusual([[4.5, 3.0, 6.5, 0.2]]).all()
