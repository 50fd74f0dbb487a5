"""What classifiers and regressors share: the parameters of the vote, and the search for voters."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from sklearn.utils.metadata_routing import MetadataRequest

from nearkin.estimators.base import FittedState, NeighborsBase
from nearkin.estimators.parameters import Weights, validate_bandwidth, validate_kernel
from nearkin.indexes.execution.batched_search import BatchSource
from nearkin.indexes.filters import Filters
from nearkin.prediction.predict import FeatureSource
from nearkin.prediction.targets import TargetStore
from nearkin.prediction.weights import RANK_KERNELS, VoteParams, WeightFunction
from nearkin.utils.arrays import Ints, Rows
from nearkin.utils.validation import check_parameter


def create_feature_source[Targets: TargetStore](
    state: FittedState[Targets], queries: Rows | None
) -> FeatureSource:
    """Return access to the training rows and `queries`, which are the training rows if None."""
    get_rows = state.index.rows_of
    if queries is None:
        return FeatureSource(get_rows, lambda query_slice: get_rows(state.index.ids[query_slice]))
    return FeatureSource(get_rows, queries.__getitem__)


def hide_sample_weight[Method: Callable[..., Any]](fit: Method) -> Method:
    """Replace `sample_weight` by `**fit_params` in the signature that `inspect` reports.

    Bagging passes its bootstrap counts as weights if the signature has that parameter. But a weight
    multiplies a vote, whereas a repeated row would be several of the k neighbors.
    """
    signature = inspect.signature(fit)
    parameters = [item for item in signature.parameters.values() if item.name != "sample_weight"]
    parameters.append(inspect.Parameter("fit_params", inspect.Parameter.VAR_KEYWORD))
    fit.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return fit


class SupervisedBase[Targets: TargetStore](NeighborsBase[Targets]):
    """The base of `NeighborsClassifier` and `NeighborsRegressor`."""

    weights: Weights
    bandwidth: float | None

    # scikit-learn's neighbors take no weights, so routed weights reach these only on request.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata requests. As in scikit-learn, `score` requests `sample_weight`."""
        requests = super().get_metadata_routing()
        requests.score.add_auto_request("sample_weight")
        return requests

    @abstractmethod
    def _create_vote_params(self, feature_count: int) -> VoteParams:
        """Validate and return the parameters that take effect without another `fit`."""

    @abstractmethod
    def _create_voter_search(
        self,
        state: FittedState[Targets],
        queries: Rows | None,
        params: VoteParams,
        filters: Filters,
        query_ids: Ints | None = None,
    ) -> BatchSource:
        """Return the search for the neighbors that vote. The mixins in `search` implement it.

        With `query_ids`, query i is the training row `query_ids[i]`, and is not its own neighbor.
        """

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._create_vote_params(feature_count=1)

    def _validate_radius_kernel(self, radius: float) -> tuple[str | WeightFunction, float]:
        """Return the kernel and the bandwidth of a vote among all rows within `radius`."""
        kernel = validate_kernel(self.weights, self.metric)
        expected = "a function of distance in a radius search"
        check_parameter(kernel not in RANK_KERNELS, "weights", kernel, expected)
        return kernel, validate_bandwidth(self.bandwidth) or radius
