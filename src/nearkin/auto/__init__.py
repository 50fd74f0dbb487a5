"""The automatic model: a tuned ensemble of k-NN votes for a raw table.

Fitting
    `validation` encodes the input as a `dataset`, in a row order that depends only on content
    (`ordering`). `candidates` lists feature transforms (`transforms`, `metric_learning`,
    `embedding`), and `selection` cross-validates votes under each, picks the `members` of an
    `ensemble` and fits its `calibration`. Copies of a row (`duplicates`) share a fold.
Prediction
    `ensemble` searches the `training_store` once per member and averages the votes. `novelty`
    flags unusual queries.
Evaluation
    `evaluation` repeats the selection on outer folds, for `scores` and for `conformal` intervals
    and sets. `leakage` finds columns that determine the target.

`model.AutoModel` holds the result as one immutable value, and `serialization` converts it to and
from the model file's state. Only `estimators` and `validation` import scikit-learn, which takes
longer to load than most predictions take.
"""
