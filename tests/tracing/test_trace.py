import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.indexes.disk import DiskRows
from nearkin.indexes.store.segment import Segment
from nearkin.tracing import count_distances

PODS, VARIETIES, QUERY, NAMES = nk.datasets.bean_pods()
MILLIMETERS = (10, 1)


def trace_pods(k, units=(1, 1), **parameters):
    model = nk.KNeighborsClassifier(k, **parameters).fit(PODS * units, VARIETIES)
    return nk.trace(model, QUERY * units, names=NAMES)


def join_names(trace, ids):
    return " ".join(map(trace.name, ids))


def approx_4_decimals(values):
    return pytest.approx(values, abs=5e-5)


@pytest.mark.parametrize(
    ("metric", "distances", "voters", "votes", "prediction"),
    [
        ({"p": 2}, [1.4142, 2, 2.1213, 2.5, 2.6870, 3.6056, 3.3541, 5], "P1 P2 P3", (1, 2), "B"),
        ({"p": 1}, [2, 2, 3, 2.5, 3.8, 5, 4.5, 7], "P1 P2 P4", (2, 1), "A"),
        (
            {"p": 3},
            [1.2599, 2, 1.8899, 2.5, 2.3938, 3.2711, 3.1201, 4.4979],
            "P1 P3 P2",
            (1, 2),
            "B",
        ),
        ({"p": np.inf}, [1, 2, 1.5, 2.5, 1.9, 3, 3, 4], "P1 P3 P5", (0, 3), "B"),
        (
            {"metric": "cosine"},
            [0.0005, 0.0570, 0.0703, 0.1318, 0.0012, 0.2548, 0.1385, 0],
            "P8 P1 P5",
            (0, 3),
            "B",
        ),
    ],
)
def test_trace_matches_known_distances_and_votes(metric, distances, voters, votes, prediction):
    trace = trace_pods(3, **metric)
    assert trace.distances[trace.ids.argsort()] == approx_4_decimals(distances)
    assert join_names(trace, trace.neighbors) == voters
    assert trace.vote.totals == dict(zip("AB", votes, strict=True))
    assert (trace.vote.prediction, trace.vote.tie_rule) == (prediction, None)


@pytest.mark.parametrize(("rule", "winner"), [("lowest", "A"), ("nearest", "B"), ("reduce", "B")])
def test_trace_reports_tie_rule(rule, winner):
    trace = trace_pods(4, tied_votes=rule)
    assert (trace.vote.totals, trace.vote.shares) == ({"A": 2, "B": 2}, {"A": 0.5, "B": 0.5})
    assert f"Prediction: {winner}, by the tie rule '{rule}'" in str(trace)


def test_random_tie_rule_depends_on_random_state():
    predictions = {
        trace_pods(4, tied_votes="random", random_state=seed).vote.prediction for seed in range(20)
    }
    assert predictions == {"A", "B"}


def test_trace_reports_inverse_distance_weights():
    vote = trace_pods(4, weights="distance").vote
    assert vote.weights == approx_4_decimals([0.7071, 0.5, 0.4714, 0.4, 0, 0, 0, 0])
    assert vote.totals == approx_4_decimals({"A": 0.9, "B": 1.1785})
    assert vote.shares == approx_4_decimals({"A": 0.4330, "B": 0.5670})
    assert vote.prediction == "B"


def test_trace_depends_on_feature_units():
    trace = trace_pods(3, MILLIMETERS)
    assert join_names(trace, trace.ids[:4]) == "P4 P1 P3 P7"
    assert trace.distances[:4] == approx_4_decimals([2.5, 10.0499, 15.0748, 15.2971])
    assert trace.vote.prediction == "B"
    assert [trace_pods(1, units).vote.prediction for units in ((1, 1), MILLIMETERS)] == ["B", "A"]
    weighted = trace_pods(3, MILLIMETERS, weights="distance").vote
    assert (weighted.totals, weighted.prediction) == (
        approx_4_decimals({"A": 0.4, "B": 0.1658}),
        "A",
    )


@pytest.mark.parametrize("units", [(1, 1), MILLIMETERS])
def test_trace_applies_pipeline_scaler(units):
    model = make_pipeline(StandardScaler(), nk.KNeighborsClassifier(3)).fit(PODS * units, VARIETIES)
    assert model[0].mean_ / units == approx_4_decimals([4.2375, 3.8625])
    assert model[0].scale_ / units == approx_4_decimals([2.1696, 1.9091])
    trace = nk.trace(model, QUERY * units, names=NAMES)
    assert trace.query[0] == approx_4_decimals([-0.1095, -0.4518])
    assert join_names(trace, trace.ids[:5]) == "P1 P2 P3 P4 P5"
    assert trace.distances[:5] == approx_4_decimals([0.6977, 0.9218, 1.0466, 1.3095, 1.3256])
    assert trace.vote.prediction == "B"


def test_tree_trace_matches_known_nodes_and_steps():
    index = nk.KDTree(PODS, leaf_size=2)
    trace = nk.trace(index, [4, 3], names=NAMES)
    (tree,) = trace.trees
    assert [
        (
            node.number,
            join_names(trace, sorted(node.ids)),
            node.feature,
            node.split,
            node.box.T.tolist(),
        )
        for node in tree.nodes.values()
    ] == [
        (0, "P1 P2 P3 P4 P5 P6 P7 P8", 0, 5, [[1, 8], [0.5, 6]]),
        (1, "P2 P4 P6 P7", 1, 5, [[1, 4], [0.5, 6]]),
        (3, "P2 P4", None, None, [[2, 4], [0.5, 3]]),
        (4, "P6 P7", None, None, [[1, 2.5], [5, 6]]),
        (2, "P1 P3 P5 P8", 1, 4.9, [[5, 8], [1.5, 6]]),
        (5, "P1 P3", None, None, [[5, 5.5], [1.5, 4]]),
        (6, "P5 P8", None, None, [[5.9, 8], [4.9, 6]]),
    ]
    assert [(*step[:2], round(step.bound, 4), round(step.limit, 4)) for step in tree.steps] == [
        ("descend", 0, 0, np.inf),
        ("descend", 1, 0, np.inf),
        ("scan", 3, 0, np.inf),
        ("prune", 4, 2.5, 2),
        ("descend", 2, 1, 2),
        ("scan", 5, 1, 2),
        ("prune", 6, 2.6870, 1.4142),
    ]
    assert (join_names(trace, trace.neighbors), trace.distances_computed) == ("P1", 4)
    assert "scan        5  1.0000  2.0000  P1 1.4142, P3 2.1213" in str(trace)

    trace_k3 = nk.trace(index, QUERY, k=3)
    assert trace_k3.distances_computed == 6
    assert trace_k3.trees[0].steps[-1][:4] == (
        "prune",
        6,
        approx_4_decimals(2.6870),
        approx_4_decimals(2.1213),
    )


@pytest.mark.parametrize("search_options", [{"k": 1}, {"k": 40}, {"radius": 0.3}])
@pytest.mark.parametrize(
    ("tree_class", "metric"),
    [
        (nk.KDTree, "euclidean"),
        (nk.KDTree, "cosine"),
        (nk.KDTree, "seuclidean"),
        (nk.BallTree, "cityblock"),
        (nk.BallTree, "canberra"),
    ],
)
def test_tree_steps_have_valid_lower_bounds(rng, tree_class, metric, search_options):
    rows = rng.normal(size=(300, 3)) * [1, 2, 0.5]
    index = tree_class(rows, leaf_size=5, metric=metric)
    metric_params = {"V": rows.var(axis=0, ddof=1)} if metric == "seuclidean" else {}
    for query in rng.normal(size=(5, 1, 3)):
        true_distances = cdist(query, rows, metric, **metric_params)[0]
        trace = nk.trace(index, query, **search_options)
        np.testing.assert_allclose(trace.distances, true_distances[trace.ids], atol=1e-12)
        np.testing.assert_array_equal(trace.neighbors, index.search(query, **search_options).ids)
        (tree,) = trace.trees
        terminal_ids = [
            tree.nodes[step.node].ids for step in tree.steps if step.action != "descend"
        ]
        assert sorted(np.concatenate(terminal_ids)) == list(range(300))
        for step in tree.steps:
            assert step.bound <= true_distances[tree.nodes[step.node].ids].min() + 1e-12
            if step.action == "prune":
                assert step.bound > step.limit
            elif step.action == "scan" and search_options == {"k": 1}:
                assert step.bound <= step.limit
        assert sum(len(step.ids) for step in tree.steps) == trace.distances_computed
        assert count_distances(index, query, **search_options) == [trace.distances_computed]


def test_trace_handles_added_removed_and_duplicate_rows(rng):
    rows = np.repeat(rng.random((30, 2)), 10, axis=0)
    index = nk.KDTree(rows[:280], leaf_size=4)
    index.add(rows[280:])
    index.remove([0, 1, 299])
    trace = nk.trace(index, rows[0], k=12)
    assert sorted(trace.ids) == list(range(2, 299))
    np.testing.assert_array_equal(trace.neighbors, index.query(rows[:1], 12)[1][0])
    assert sorted(np.concatenate([tree.ids for tree in trace.trees])) == list(range(300))
    assert trace.distances_computed < 40


def test_count_distances_of_flat_scan_equals_row_count(rng):
    index = nk.BruteForce(rng.random((200, 2)), metric="canberra")
    assert count_distances(index, rng.random((3, 2)), k=2).tolist() == [200] * 3


@pytest.mark.parametrize("data_type", ["dense", "binary", "sparse"])
def test_count_distances_excludes_filtered_rows(rng, data_type):
    rows = rng.normal(size=(3300, 48))
    metric = "euclidean"
    method = "quantized scan"
    if data_type == "binary":
        rows = rows > 0
        metric = "hamming"
    elif data_type == "sparse":
        rows = sparse.random_array((3300, 500), density=0.02, rng=rng, format="csr")
        metric = "cosine"
        method = "inverted index"
    index = nk.BruteForce(rows[300:], metric=metric)
    index.query(rows, 5)  # enough queries to amortize a build
    counts = count_distances(index, rows[:300], k=5)
    assert 5 <= counts.min() <= counts.max() < 1000
    trace = nk.trace(index, rows[:1], k=5)
    assert (trace.method, trace.distances_computed, len(trace.ids)) == (method, counts[0], 3000)


@pytest.mark.parametrize(
    "model",
    [
        nk.KNeighborsClassifier(7, weights="gaussian", class_weight="balanced"),
        nk.KNeighborsClassifier(7, weights="distance_squared", tied_rows="share"),
        nk.KNeighborsClassifier(7, weights=lambda distances: np.exp(-distances)),
        nk.RadiusNeighborsClassifier(2.5, weights="triangular", algorithm="ball_tree"),
        nk.DANNClassifier(weights="distance"),
        nk.KNeighborsRegressor(7, weights="rank"),
        nk.KNeighborsRegressor(9, aggregate="linear"),
        nk.KNeighborsClassifierCV([3, 5], scaling=["standard"]),
        GridSearchCV(nk.KNeighborsRegressor(), {"n_neighbors": [3, 5]}),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.filterwarnings("error")
def test_traced_weights_reproduce_prediction(rng, model):
    table = pd.DataFrame(rng.integers(6, size=(124, 3)), columns=list("abc"))
    y = rng.integers(3, size=120)
    model.fit(table[:120], y)
    for row_index in range(120, 124):
        query = table[row_index : row_index + 1]
        trace = nk.trace(model, query if row_index % 2 else table.iloc[row_index])
        vote = trace.vote
        assert vote.prediction == model.predict(query)[0]
        np.testing.assert_array_equal(vote.targets, y[trace.ids])
        if vote.totals:
            shares = np.bincount(y[trace.ids], vote.weights, 3) / vote.weights.sum()
            np.testing.assert_allclose(shares, model.predict_proba(query)[0])
            np.testing.assert_allclose(shares, list(vote.shares.values()))
        else:
            assert np.average(y[trace.ids], weights=vote.weights) == pytest.approx(vote.prediction)


def test_trace_omits_zero_weight_rows():
    weighted = nk.KNeighborsClassifier(2).fit(PODS, VARIETIES, [0, 3, 1, 1, 1, 1, 1, 1])
    trace = nk.trace(weighted, QUERY)
    assert (0 in trace.ids, trace.vote.totals) == (False, {"A": 3, "B": 1})


def test_trace_accepts_precomputed_distances():
    model = nk.KNeighborsClassifier(3, metric="precomputed").fit(cdist(PODS, PODS), VARIETIES)
    trace = nk.trace(model, cdist(QUERY, PODS))
    assert (trace.neighbors.tolist(), trace.distances_computed) == ([0, 1, 2], 8)


def test_trace_follows_requested_output():
    two_outputs = np.column_stack([VARIETIES, list("xxyyyyyz")])
    vote = nk.trace(nk.KNeighborsClassifier(3).fit(PODS, two_outputs), QUERY, output=1).vote
    assert (vote.prediction, vote.shares) == ("x", pytest.approx({"x": 2 / 3, "y": 1 / 3, "z": 0}))


def test_trace_handles_query_without_neighbors():
    model = nk.RadiusNeighborsClassifier(0.1, outlier_label="B").fit(PODS, VARIETIES)
    assert "Votes: none\nPrediction: B" in str(nk.trace(model, QUERY))
    assert not len(nk.trace(nk.NearestNeighbors().fit(PODS), QUERY, radius=0.1).neighbors)


def test_text_is_truncated_and_escapes_control_characters(rng):
    model = nk.KNeighborsClassifier(algorithm="kd_tree", leaf_size=2)
    model.fit(rng.random((500, 30)), ["\x1b[2J", "b\nc"] * 250)
    trace = nk.trace(model, np.zeros(30), names=["\x07"] * 500)
    lines = str(trace).split("\n")
    assert len(lines) < 80
    assert all(line.isprintable() and len(line) < 200 for line in lines)
    assert "... and 480 more" in lines
    assert len(trace.text(None).split("\n")) > 1000


def test_trace_rejects_segment_with_custom_search():
    class CustomSegment(Segment):
        def search(self, *arguments):
            return super().search(*arguments)

    index = nk.BruteForce(PODS)
    index._store.segments[0].__class__ = CustomSegment
    for function in (nk.trace, count_distances):
        with pytest.raises(TypeError, match="Only exact searches on the CPU"):
            function(index, QUERY)


def test_trace_rejects_disk_rows(tmp_path):
    np.save(tmp_path / "pods.npy", PODS)
    with pytest.raises(TypeError, match="rows in memory"):
        nk.trace(nk.BruteForce(DiskRows(tmp_path / "pods.npy")), QUERY)


def test_trace_rejects_invalid_arguments():
    index = nk.KDTree(PODS)
    model = nk.KNeighborsClassifier().fit(PODS, VARIETIES)
    for arguments, options, message in [
        ((index, PODS), {}, "one query, but 8 rows"),
        ((index, [1, 2, 3]), {}, "3 features"),
        ((index, [1, np.nan]), {}, "NaN"),
        ((index, QUERY, 9), {}, "at most the 8 stored rows"),
        ((index, QUERY, 1), {"radius": 1}, "None when k is given"),
        ((index, QUERY), {"names": ["a"]}, "1 entries for 8"),
        ((model, QUERY, 2), {}, "set_params"),
        ((model, QUERY), {"output": 1}, "from 0 to 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.trace(*arguments, **options)
    for unfitted in (nk.KNeighborsClassifier(), nk.KNeighborsClassifierCV()):
        with pytest.raises(NotFittedError):
            nk.trace(unfitted, QUERY)
    for other in (nk.AutoKNNClassifier(), neighbors.KNeighborsClassifier().fit(PODS, VARIETIES)):
        with pytest.raises(TypeError, match="Cannot trace"):
            nk.trace(other, QUERY)


def test_text_excludes_removed_rows_from_row_count(rng):
    index = nk.BruteForce(rng.random((93, 2)))
    index.remove([3, 4])
    assert "93 distances, for 91 rows and some removed" in nk.trace(index, [0.5, 0.5]).text()
