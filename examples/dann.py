"""One class surrounds another in ten dimensions. DANN adapts its metric to that."""

import numpy as np
from common import create_figure, create_parser, save_figure

import nearkin as nk

output_directory = create_parser(__doc__).parse_args().figures
models = {"5-NN": nk.KNeighborsClassifier(5), "DANN": nk.DANNClassifier(5)}
samples = [(nk.datasets.shell(250, seed), nk.datasets.shell(500, 100 + seed)) for seed in range(10)]
errors = {
    name: [1 - model.fit(*training).score(*test) for training, test in samples]
    for name, model in models.items()
}
print("Test error over ten draws of 250 training rows a class")
for name, model_errors in errors.items():
    print(
        f"  {name}: {np.mean(model_errors):.3f}, from "
        f"{min(model_errors):.3f} to {max(model_errors):.3f}"
    )

(X, y), (X_test, y_test) = samples[-1]
outer_rows = X_test[y_test == 0]
radius = np.linalg.norm(outer_rows, axis=1).mean()
print(f"\nOnly the distance from the origin matters. The outer class lies at {radius:.2f}.")
for name, model in models.items():
    neighbor_ids = np.concatenate([nk.trace(model, query).neighbors for query in outer_rows[:100]])
    print(
        f"  Under {name}, its neighbours are at "
        f"{np.linalg.norm(X[neighbor_ids], axis=1).mean():.2f}."
    )

figure, ax = create_figure()
ax.boxplot(list(errors.values()), tick_labels=list(errors))
ax.set(ylabel="Test error, ten draws", ylim=(0, 0.5))
save_figure(figure, output_directory, "dann")
