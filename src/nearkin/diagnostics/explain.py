"""Explain predictions by the neighbors and weights that produced them."""

from typing import Any

from numpy.typing import ArrayLike

from nearkin.diagnostics.explanation import Explanation
from nearkin.diagnostics.model_adapter import adapt_model
from nearkin.utils.validation import as_ids, check_parameter


def explain(model: Any, X: Any = None, *, ids: ArrayLike | None = None) -> list[Explanation]:
    """Explain a fitted model's predictions: the neighbors, their weights, and why they are near.

    Parameters
    ----------
    model : fitted estimator
        An automatic, k-neighbors or radius classifier or regressor, a grid search over one, or a
        pipeline that ends in one.
    X : array-like, sparse matrix or data frame of shape (n_queries, n_features), optional
    ids : int or array-like of shape (n_queries,), optional
        In place of X, training rows to explain, each predicted from the other rows.

    Returns
    -------
    list of Explanation
        One for each query.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, _ = nk.datasets.bean_pods()
    >>> (explanation,) = nk.explain(nk.KNeighborsClassifier(3).fit(X, y), query)
    >>> explanation.ids, explanation.targets.tolist()
    (array([0, 1, 2]), ['B', 'A', 'B'])
    >>> explanation.far(1)
    ['x0']
    """
    check_parameter((X is None) != (ids is None), "ids", ids, "given if and only if X is not")
    adapter, X = adapt_model(model, X)
    if ids is None:
        return adapter.explain_queries(X)
    row_ids = as_ids(ids)
    return adapter.explain_training_rows(row_ids) if len(row_ids) else []
