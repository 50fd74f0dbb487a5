"""The k-neighbors estimators on a Dask cluster, with the same results as on one machine.

`fit` partitions the rows into shards: each is an ordinary index on one worker, stored with its
rows' targets. A search is a lazy task graph. Every shard searches each batch of queries, the
results are merged under global ids, and `nearkin.prediction` aggregates the merged neighbors.
"""

from nearkin.utils.optional import require_extra

with require_extra("distributed", "nearkin.distributed"):
    import dask.array  # noqa: F401
    import distributed  # noqa: F401

from nearkin.distributed.estimators import NearestNeighbors
from nearkin.distributed.predictors import KNeighborsClassifier, KNeighborsRegressor

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]
