import warnings

import pytest

import nearkin as nk
from nearkin.tables.errors import LeakageWarning, TableWarning
from tests.table_model.samples import generate_birds


@pytest.fixture(autouse=True)
def raise_table_warnings():
    with warnings.catch_warnings(action="error", category=TableWarning):
        warnings.simplefilter("ignore", LeakageWarning)  # `length` nearly determines both targets
        yield


@pytest.fixture(scope="session")
def classifier():
    """Shared between tests: copy it before an update."""
    return nk.TableModel.fit(generate_birds(150), "species", ignore="wingspan")


@pytest.fixture(scope="session")
def regressor():
    """Shared between tests: copy it before an update."""
    return nk.TableModel.fit(generate_birds(150), "wingspan", ignore=["species"])
