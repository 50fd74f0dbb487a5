"""Audits of data with injected label errors."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn import datasets, neighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from tests.samples import generate_loans


def get_warnings(audit):
    return {item.topic: item.text for item in audit.advice if item.warning}


@pytest.mark.parametrize("model", [nk.KNeighborsClassifier(1), nk.AutoKNNClassifier(time_budget=0)])
def test_audit_ranks_flipped_labels_first(rng, model):
    X, true_y = (array[:900] for array in datasets.load_digits(return_X_y=True))
    flipped = rng.choice(900, 45, replace=False)
    y = true_y.copy()
    y[flipped] = (y[flipped] + rng.integers(1, 10, 45)) % 10
    suspects = nk.audit(model.fit(X, y.astype(str))).suspects
    assert np.isin(suspects.ids[:45], flipped).mean() > 0.8
    flagged = suspects.ids[suspects.flagged]
    assert np.isin(flagged, flipped).mean() > 0.8
    assert np.isin(flipped, flagged).mean() > 0.7
    assert (suspects.suggested[:30].astype(int) == true_y[suspects.ids[:30]]).mean() > 0.8
    np.testing.assert_array_equal(suspects.labels.astype(int), y[suspects.ids])
    np.testing.assert_array_equal(suspects.neighbor_labels.astype(int), y[suspects.neighbors])
    assert (suspects.neighbors != suspects.ids[:, None]).all()


@pytest.mark.parametrize("model", [nk.KNeighborsRegressor(), nk.AutoKNNRegressor()])
def test_audit_flags_outlier_targets_but_not_their_neighbors(rng, model):
    X = rng.uniform(0, 6, (500, 2))
    true_y = 5 + np.sin(X[:, 0]) + 0.1 * rng.standard_normal(500)
    model.fit(X, np.where(np.arange(500) % 50 == 7, 10 * true_y, true_y)).remove([7, 8])
    suspects = nk.audit(model).suspects
    assert set(suspects.ids[:9]) == set(range(57, 500, 50))
    assert 9 <= suspects.flagged.sum() <= 12
    assert np.median(np.abs(suspects.suggested[:9] - true_y[suspects.ids[:9]])) < 1


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("model_class", [nk.KNeighborsClassifier, nk.AutoKNNClassifier])
def test_audit_lists_duplicates_with_conflicting_labels(rng, model_class, convert):
    X = rng.standard_normal((40, 3))
    y = np.array(["a", "b"] * 20)
    X[[3, 8, 21, 32]] = X[[5, 5, 20, 30]]  # rows 30 and 32 have the same label
    conflicts = nk.audit(model_class().fit(convert(X), y)).conflicts
    assert [(conflict.ids.tolist(), "".join(conflict.labels)) for conflict in conflicts] == [
        ([3, 5, 8], "bba"),
        ([20, 21], "ab"),
    ]


def test_audit_warns_only_about_present_problems(rng):
    X, y = datasets.load_wine(return_X_y=True, as_frame=True)
    model = nk.KNeighborsClassifier()
    assert "proline makes up" in get_warnings(nk.audit(model.fit(X, y)))["dominance"]
    assert not get_warnings(nk.audit(make_pipeline(StandardScaler(), model).fit(X, y)))
    assert not get_warnings(nk.audit(nk.AutoKNNClassifier().fit(X, y)))

    X = (
        pd.DataFrame(rng.standard_normal((400, 200)))
        .add_prefix("noise")
        .rename(columns={"noise0": "cause"})
    )
    audit = nk.audit(model.fit(X, X.cause > 0))
    assert {"concentration", "irrelevance"} <= get_warnings(audit).keys()
    assert audit.columns[audit.relevance.argmax()] == "cause"
    assert "cause" not in get_warnings(audit)["irrelevance"]
    assert "Warning: " in repr(audit)

    X = rng.integers(3, size=(300, 2))
    assert "ties" in get_warnings(nk.audit(model.fit(X, X[:, 0] > 0)))


def test_audit_error_is_not_optimistic_on_noise(rng):
    audit = nk.audit(
        nk.AutoKNNClassifier().fit(rng.standard_normal((150, 100)), np.arange(150) % 2)
    )
    assert audit.curve.errors.min() > 0.35
    assert audit.best_error[0] > 0.25


def test_audit_curve_is_leave_one_out_and_brackets_bayes_error(rng):
    y = rng.integers(2, size=3000)
    X = rng.standard_normal((3000, 1)) + 2 * y[:, None]
    audit = nk.audit(nk.KNeighborsClassifier().fit(X, y))
    for k_index in (0, 3):
        is_error = (
            neighbors.KNeighborsClassifier(audit.curve.k[k_index]).fit(X, y).predict(None) != y
        )
        assert audit.curve.errors[k_index] == pytest.approx(is_error.mean())
        assert audit.curve.standard_errors[k_index] == pytest.approx(stats.sem(is_error))
    assert audit.best_error[0] < stats.norm.cdf(-1) < audit.best_error[1]
    audit = nk.audit(nk.RadiusNeighborsRegressor().fit(X, X[:, 0] + rng.normal(0, 0.5, 3000)))
    assert audit.best_error[0] == pytest.approx(0.5, rel=0.06)


def test_audit_accepts_three_rows_and_rejects_unsupported_models():
    for model_class in (nk.AutoKNNClassifier, nk.AutoKNNRegressor, nk.KNeighborsClassifier):
        audit = nk.audit(model_class().fit([[0.5, 1], [1, 1], [3, 2]], [1, 1, 1]))
        assert not audit.suspects.flagged.any()
        assert (audit.suspects.neighbors[:, 2:] == -1).all()
    with pytest.raises(ValueError, match="at least 3 rows"):
        nk.audit(nk.KNeighborsClassifier().fit([[0], [1]], [0, 1]))
    with pytest.raises(ValueError, match="one target for each row"):
        nk.audit(nk.KNeighborsRegressor().fit(np.eye(3), np.eye(3)))
    with pytest.raises(ValueError, match="the rows themselves"):
        nk.audit(nk.KNeighborsRegressor(metric="precomputed").fit(1 - np.eye(3), [1, 2, 3]))


@pytest.mark.parametrize("model", [nk.KNeighborsClassifier(), nk.AutoKNNClassifier(time_budget=0)])
def test_audit_of_rare_class_finds_signal_and_flags_few_correct_labels(rng, model):
    X, y = generate_loans(rng, 3000)
    audit = nk.audit(model.fit(X, y))
    assert audit.suspects.flagged.sum() < 0.1 * y.sum()
    assert "signal" not in get_warnings(audit)
    assert "signal" in get_warnings(nk.audit(model.fit(X, rng.permutation(y))))


def test_audit_flags_wrong_labels_of_separable_rare_class(rng):
    X = rng.standard_normal((1000, 2))
    X[:60] += 6
    y = np.arange(1000) < 70
    suspects = nk.audit(nk.AutoKNNClassifier(time_budget=0).fit(X, y)).suspects
    flagged = set(suspects.ids[suspects.flagged])
    assert flagged <= set(range(60, 70))
    assert len(flagged) >= 8


def test_audit_flags_few_values_of_mostly_zero_target(rng):
    X = rng.standard_normal((1500, 2))
    y = (X[:, 0] + rng.standard_normal(1500) > 1.8) * rng.lognormal(8, 1, 1500)
    suspects = nk.audit(nk.AutoKNNRegressor(time_budget=0).fit(X, y)).suspects
    assert suspects.flagged.sum() < 0.1 * np.count_nonzero(y)


@pytest.mark.parametrize("model", [nk.KNeighborsClassifier(), nk.AutoKNNClassifier(time_budget=0)])
def test_audit_names_leaking_column_first(rng, model):
    y = rng.random(200) < 0.3
    X = pd.DataFrame({"tenure": rng.random(200), "refund": y * rng.uniform(1, 2, 200)})
    advice = nk.audit(model.fit(X, y)).advice
    assert (advice[0].topic, advice[0].warning) == ("leakage", True)
    assert advice[0].text.startswith("refund alone explains 100%")
    assert [item.topic for item in advice if not item.warning] == ["signal"]


def test_audit_does_not_advise_removing_every_column(rng):
    model = nk.KNeighborsClassifier().fit(rng.random((200, 3)), rng.integers(2, size=200))
    assert list(get_warnings(nk.audit(model))) == ["signal"]
