"""The cache for one lazily computed value."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearkin.utils.lazy import Lazy


def test_get_computes_once_for_concurrent_callers():
    cache = Lazy()
    barrier = threading.Barrier(4)

    def compute():
        time.sleep(0.02)
        return object()

    def get_value(_):
        barrier.wait(60)
        return cache.get(compute)

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(get_value, range(4))) == {cache.peek()}


def test_get_retries_after_failed_computation():
    cache = Lazy()
    with pytest.raises(ZeroDivisionError):
        cache.get(lambda: 1 / 0)
    assert cache.get(lambda: 3) == 3


def test_map_derives_new_cache_only_from_computed_value():
    cache = Lazy()
    derived_early = cache.map(str)
    cache.get(lambda: 3)
    assert derived_early.peek() is None
    assert cache.map(str).peek() == "3"
    assert cache.peek() == 3
