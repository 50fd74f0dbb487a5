"""Estimators with scikit-learn's interface.

Everything that `fit` computes is one immutable state object (`stateful`), which updates replace in
one assignment. A public class combines one base, which holds the index and any targets
(`unsupervised`, `classification`, `regression`), with the mixin for its kind of search (`search`).
The base's `predict` validates, searches, and aggregates through `nearkin.prediction`.

Other packages use a fitted estimator through `inspection.ModelView` only.
"""
