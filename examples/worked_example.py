"""Eight bean pods and one query: every distance, vote and tree step, to check by hand."""

from common import create_figure, create_parser, save_figure
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk

output_directory = create_parser(__doc__).parse_args().figures
X, y, query, names = nk.datasets.bean_pods()


def trace_query(k, units=(1, 1), **parameters):
    model = nk.KNeighborsClassifier(k, **parameters).fit(X * units, y)
    return nk.trace(model, query * units, names=names)


def format_result(trace):
    return f"{', '.join(map(trace.name, trace.neighbors))} -> {trace.vote.prediction}"


print("The distance decides who votes (k = 3)\n")
traces_by_metric = {
    "Euclidean": trace_query(3),
    "Manhattan": trace_query(3, metric="manhattan"),
    "p = 3": trace_query(3, p=3),
    "Chebyshev": trace_query(3, metric="chebyshev"),
    "cosine": trace_query(3, metric="cosine"),
}
print(" " * 10, *(f"{name:>6}" for name in names))
for metric, trace in traces_by_metric.items():
    distances = trace.distances[trace.ids.argsort()]
    print(f"{metric:10}", *(f"{distance:.4f}" for distance in distances), "", format_result(trace))

print("\nWith k = 4 the vote is two to two, and a tie rule decides")
for rule in ("lowest", "nearest", "reduce", "random"):
    print(f"  {rule:8}", format_result(trace_query(4, tied_votes=rule, random_state=0)))
weighted_trace = trace_query(4, weights="distance")
print(f"\nWeights of 1 / distance need no such rule\n\n{weighted_trace}")

print("\nThe same pods, with their lengths in millimetres")
for k, weights in ((1, "uniform"), (3, "uniform"), (3, "distance")):
    before, after = (
        format_result(trace_query(k, units, weights=weights)) for units in ((1, 1), (10, 1))
    )
    print(f"  k = {k}, {weights:8} was {before:15} is now {after}")
print("Standardising gives the same distances in either unit")
for unit, units in (("cm", (1, 1)), ("mm", (10, 1))):
    model = make_pipeline(StandardScaler(), nk.KNeighborsClassifier(3)).fit(X * units, y)
    trace = nk.trace(model, query * units, names=names)
    print(
        f"  {unit}",
        *(f"{distance:.4f}" for distance in trace.distances[:5]),
        "",
        format_result(trace),
    )

tree = nk.KDTree(X, leaf_size=2)
tree_trace = nk.trace(tree, query, k=1, names=names)
print(f"\nA KD-tree with two pods a leaf finds the nearest pod\n\n{tree_trace}")
print(f"\nFor k = 3 it computes {nk.trace(tree, query, k=3).distances_computed} distances.\n")

figure, axes = create_figure(3, 2, size=(4.2, 3.9))
for ax, trace in zip(axes.flat, traces_by_metric.values(), strict=False):
    nk.plot.neighborhood(trace, ax=ax).set(xlabel="Length, cm", ylabel="Mass, g")
nk.plot.votes(weighted_trace, ax=axes[1, 2])
save_figure(figure, output_directory, "pods_metrics")

figure, (cells_ax, diagram_ax) = create_figure(2, size=(6.2, 4.4))
nk.plot.tree_cells(tree_trace, ax=cells_ax).set(xlabel="Length, cm", ylabel="Mass, g")
nk.plot.tree_diagram(tree_trace, ax=diagram_ax)
save_figure(figure, output_directory, "pods_tree")
