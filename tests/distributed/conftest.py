import pytest


@pytest.fixture(scope="package")
def client():
    """One local cluster of two worker processes for all tests in this package."""
    distributed = pytest.importorskip("distributed", reason="needs the 'distributed' extra")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
