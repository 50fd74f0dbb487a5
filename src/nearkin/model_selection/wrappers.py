"""Access to the estimator inside pipelines and grid searches."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from nearkin.model_selection.base import KNeighborsCV
from nearkin.utils.arrays import MatrixLike


def unwrap_estimator(model: Any, X: MatrixLike | None) -> tuple[Any, Any, list[Pipeline]]:
    """Return the innermost estimator, X as it receives it, and the transformers applied to X."""
    transformers = []
    while True:
        if isinstance(model, Pipeline):
            if len(model) > 1:
                transformers.append(model[:-1])
                X = None if X is None else model[:-1].transform(X)
            model = model[-1]
        elif isinstance(model, KNeighborsCV):
            state = model._get_fitted_state()
            X = None if X is None else model._validate_rows(state, X)
            model = state.best_estimator
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            if hasattr(model, "refit"):  # an unfitted search of scikit-learn's
                check_is_fitted(model)
            return model, X, transformers
