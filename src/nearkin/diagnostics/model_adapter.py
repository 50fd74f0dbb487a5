"""The interface through which explanations and audits read any fitted model."""

from typing import Any, Protocol

from nearkin.auto.model import AutoModel
from nearkin.diagnostics.audit_data import AuditData
from nearkin.diagnostics.auto_adapter import AutoModelAdapter
from nearkin.diagnostics.explanation import Explanation
from nearkin.utils.arrays import Ints


class ModelAdapter(Protocol):
    """One state of a fitted model, which later updates of the model do not change."""

    def explain_queries(self, X: Any) -> list[Explanation]: ...

    def explain_training_rows(self, ids: Ints) -> list[Explanation]:
        """Explain leave-one-out predictions. `ids` is not empty; an unknown id is a KeyError."""

    def collect_audit_data(self) -> AuditData: ...


def adapt_model(model: Any, X: Any = None) -> tuple[ModelAdapter, Any]:
    """Return an adapter for the model inside any pipelines and searches, and X as it reaches it."""
    if isinstance(model, AutoModel):
        return AutoModelAdapter(model), X
    # These import scikit-learn, which the command line does not need to explain a model file.
    from nearkin.auto.estimators import AutoKNN, get_auto_model
    from nearkin.diagnostics.estimator_adapter import EstimatorAdapter
    from nearkin.estimators.supervised import SupervisedBase
    from nearkin.model_selection.wrappers import unwrap_estimator

    estimator, X, transformers = unwrap_estimator(model, X)
    if isinstance(estimator, AutoKNN):
        return AutoModelAdapter(get_auto_model(estimator)), X
    if not isinstance(estimator, SupervisedBase):
        raise TypeError(
            "model must be a single-machine classifier or regressor of nearkin, not a "
            f"{type(estimator).__name__} from {type(estimator).__module__.partition('.')[0]}."
        )
    feature_names = getattr(model, "feature_names_in_", None)
    for pipeline in transformers:
        has_names = all(hasattr(step, "get_feature_names_out") for _, step in pipeline.steps)
        feature_names = pipeline.get_feature_names_out(feature_names) if has_names else None
    return EstimatorAdapter(estimator, feature_names), X
