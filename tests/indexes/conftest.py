import sys

import pytest

from nearkin.indexes.store import segment_store


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def background_merges(monkeypatch):
    """Make every merge run in the background, as large ones do."""
    for name in ("MAX_FOREGROUND_NS", "MAX_FOREGROUND_ROW_RATIO", "_MAX_EAGER_MERGE_NS"):
        monkeypatch.setattr(segment_store, name, 0)
