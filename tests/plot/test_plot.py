import io
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin import plot

PODS, VARIETIES, QUERY, NAMES = nk.datasets.bean_pods()
LITERAL_LABEL = "_$\\frac{$"  # Matplotlib would hide it from a legend, or fail to parse it


@pytest.fixture
def ax():
    return Figure((4, 3)).subplots()


def render_texts(ax):
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return [text.get_text() for text in ax.findobj(Text)]


def test_pyplot_is_imported_only_to_create_axes():
    script = """
import sys
from matplotlib.figure import Figure
from nearkin import plot
plot.error_against_k([1, 2], [0.2, 0.1], ax=Figure().subplots())
assert "matplotlib.pyplot" not in sys.modules
sys.modules["matplotlib"].use("agg")
assert len(plot.error_against_k([1, 2], [0.2, 0.1]).lines) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_error_against_k_sorts_points_and_uses_distinct_colors(ax):
    assert plot.error_against_k([5, 1], [0.1, 0.3], [0.01, 0.02], chosen=5, ax=ax) is ax
    plot.error_against_k([1, 100], [0, 0.2], label=LITERAL_LABEL, ax=ax)
    plot.error_against_k([1, 100], [0, 0.2], label="last", ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 0.3], [5, 0.1]]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((0.09, 0.32))
    assert len({line.get_color() for line in ax.lines}) == 3
    assert {"k = 5", LITERAL_LABEL, "last"} <= set(render_texts(ax))
    assert ax.get_xscale() == "log"


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
@pytest.mark.filterwarnings("error")
def test_decision_regions_match_predictions(ax, frame_type):
    frame = frame_type({LITERAL_LABEL: PODS[:, 0], "mass": PODS[:, 1]})
    labels = np.strings.add(LITERAL_LABEL, VARIETIES)
    model = nk.KNeighborsClassifier(1).fit(frame, labels)
    plot.decision_regions(model, frame, labels, truth=model, resolution=20, ax=ax)
    mesh = ax.collections[0]
    corners = mesh.get_coordinates()
    cell_centers = ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2)
    expected = VARIETIES[cdist(cell_centers, PODS).argmin(axis=1)] == "B"
    np.testing.assert_array_equal(mesh.get_array().ravel(), expected)
    assert {LITERAL_LABEL, *labels} <= set(render_texts(ax))


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "chebyshev", "mahalanobis", "cosine"])
def test_neighborhood_ball_passes_through_farthest_neighbor(ax, metric):
    labels = np.strings.add(LITERAL_LABEL, VARIETIES)
    model = nk.KNeighborsClassifier(3, metric=metric).fit(PODS, labels)
    plot.neighborhood(nk.trace(model, QUERY, names=[LITERAL_LABEL] * 8), ax=ax)
    metric_params = {"VI": np.linalg.inv(np.cov(PODS.T))} if metric == "mahalanobis" else {}
    radius = np.sort(cdist(QUERY, PODS, metric, **metric_params)[0])[2]
    boundary_distances = cdist(QUERY, ax.lines[0].get_xydata(), metric, **metric_params)[0]
    assert np.isclose(boundary_distances, radius, rtol=1e-5).mean() > (
        0.95 if metric == "cosine" else 0.9999
    )
    assert render_texts(ax).count(LITERAL_LABEL) == 8


def test_votes_show_distances_and_weights(ax):
    model = nk.KNeighborsClassifier(4, weights="distance").fit(
        PODS, np.strings.add(LITERAL_LABEL, VARIETIES)
    )
    plot.votes(
        nk.trace(model, QUERY, names=np.strings.add(LITERAL_LABEL, NAMES)), max_rows=5, ax=ax
    )
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(
        np.sort(cdist(QUERY, PODS)[0])[:5]
    )
    assert {"weight 0.7071", f"{LITERAL_LABEL}B: probability 0.567", f"{LITERAL_LABEL}P5"} <= set(
        render_texts(ax)
    )


@pytest.mark.parametrize(
    "plot_function", [plot.neighborhood, plot.votes, plot.tree_cells, plot.tree_diagram]
)
def test_trace_plots_accept_every_model_type(plot_function):
    for model in (
        nk.BallTree(PODS, leaf_size=2),
        nk.KDTree(PODS[:1]),
        nk.KNeighborsRegressor(3, algorithm="kd_tree", metric="cosine", leaf_size=3).fit(
            PODS, PODS[:, 0]
        ),
        nk.RadiusNeighborsClassifier(0.1, algorithm="kd_tree", outlier_label="A").fit(
            PODS, VARIETIES
        ),
    ):
        ax = plot_function(nk.trace(model, QUERY), ax=Figure((4, 3)).subplots())
        assert ax.get_title() in render_texts(ax)
        assert ax.has_data() or ax.texts


def test_tree_plots_show_scanned_and_pruned_nodes():
    trace = nk.trace(
        nk.KDTree(PODS, leaf_size=2), QUERY, names=np.strings.add(LITERAL_LABEL, NAMES)
    )
    cells, diagram = Figure().subplots(2)
    plot.tree_cells(trace, ax=cells)
    boxes = {
        collection.get_gid(): [
            path.get_extents().extents.tolist() for path in collection.get_paths()
        ]
        for collection in cells.collections[:2]
    }
    assert boxes == {
        "prune": [[1, 5, 2.5, 6], [5.9, 4.9, 8, 6]],
        "scan": [[2, 0.5, 4, 3], [5, 1.5, 5.5, 4]],
    }
    last_step = f"7. prune node 6\n{LITERAL_LABEL}P5, {LITERAL_LABEL}P8\nbound 2.687 > 1.414"
    assert last_step in render_texts(plot.tree_diagram(trace, ax=diagram))


def test_regression_fit_and_bias_variance_plot_expected_curves(ax):
    X, y = nk.datasets.noisy_sine(30)
    plot.regression_fit(nk.KNeighborsRegressor(1).fit(X, y), X, y, truth=np.sin, ax=ax)
    (grid, true_values), (_, predictions) = (line.get_xydata().T for line in ax.lines)
    np.testing.assert_allclose(true_values, np.sin(grid))
    np.testing.assert_array_equal(predictions, y[np.abs(grid - X).argmin(axis=0)])

    decomposition = nk.theory.bias_variance(np.sin, X, X + 0.1, range(1, 20), 0.3)
    bias, variance, total = plot.bias_variance(decomposition, ax=Figure().subplots()).lines
    np.testing.assert_allclose(variance.get_ydata(), 0.09 / np.arange(1, 20))
    np.testing.assert_allclose(bias.get_ydata() + variance.get_ydata(), total.get_ydata())


def test_concentration_histogram_narrows_with_feature_count(ax):
    data_sets = (
        nk.datasets.uniform_cube(200, 1),
        nk.datasets.uniform_cube(200, 200),
        np.ones((5, 2)),
    )
    plot.concentration(list(map(nk.theory.concentration, data_sets)), ax=ax)
    wide, narrow, _ = (np.ptp(patch.get_data().edges) for patch in ax.patches[::2])
    assert narrow < wide / 4
    assert "2 features: spread 0.000" in render_texts(ax)


@pytest.mark.parametrize("shape", [(4, 6), (4, 4, 3)])
def test_neighbor_images_orders_images_and_marks_mismatches(ax, rng, shape):
    queries = rng.integers(2, size=(2, *shape))
    neighbors = rng.integers(2, size=(2, 3, *shape))
    plot.neighbor_images(
        queries, neighbors, ["a", "b"], [["a", "a", LITERAL_LABEL], ["b", "a", "b"]], ax=ax
    )
    drawn_images = [image.get_array() for image in ax.images]
    np.testing.assert_array_equal(
        drawn_images, [queries[0], *neighbors[0], queries[1], *neighbors[1]]
    )
    assert [index for index, text in enumerate(ax.texts) if text.get_weight() == "bold"] == [3, 6]
    assert LITERAL_LABEL in render_texts(ax)


def test_neighborhood_ignores_later_index_updates(ax):
    index = nk.KDTree(PODS)
    trace = nk.trace(index, QUERY, names=NAMES)
    index.remove([0])
    assert set(NAMES) <= set(render_texts(plot.neighborhood(trace, ax=ax)))


def test_invalid_arguments_raise_before_drawing(ax, rng):
    rows = rng.random((400, 3))
    y = np.arange(400) % 2
    model_3d = nk.KNeighborsClassifier(200, algorithm="kd_tree", leaf_size=2).fit(rows, y)
    model_2d = nk.KNeighborsClassifier().fit(PODS, VARIETIES)
    stale_trace = nk.trace(nk.KDTree(PODS), QUERY)
    stale_trace.index.remove([0])
    for plot_function, arguments, message in [
        (plot.decision_regions, (model_3d, rows, y), "exactly 2 features, but the data has 3"),
        (plot.decision_regions, (model_2d, PODS, y), "each of 8 rows"),
        (plot.decision_regions, (model_2d, PODS, PODS[:, 0]), "class labels"),
        (plot.regression_fit, (model_3d, rows, y), "exactly 1 feature,"),
        (plot.neighborhood, (nk.trace(model_3d, rows[0]),), "exactly 2 features"),
        (plot.neighborhood, (stale_trace,), "removed since"),
        (plot.neighborhood, (model_2d,), r"a result of nearkin\.trace"),
        (plot.tree_cells, (nk.trace(model_3d, rows[0]),), "exactly 2 features"),
        (plot.tree_cells, (nk.trace(model_2d, QUERY),), "used no tree"),
        (plot.tree_diagram, (nk.trace(model_3d, rows[0]),), "limit for a diagram is 32"),
        (plot.error_against_k, ([0, 1], [1, 1]), "1 or more"),
        (plot.error_against_k, ([1, 2], [1]), "each of 2 k"),
        (plot.error_against_k, ([1], [1], [-1]), "non-negative"),
        (plot.concentration, ([],), "one or more results"),
        (plot.neighbor_images, (rows, rows), "height, width"),
        (plot.neighbor_images, (np.ones((1, 2, 2)), np.ones((1, 1, 2, 2)), [1, 2]), "query_labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_function(*arguments, ax=ax)
    assert not ax.has_data()
