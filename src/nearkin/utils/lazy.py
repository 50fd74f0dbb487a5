"""A thread-safe cache for one value that is derived from an immutable state."""

from __future__ import annotations

from collections.abc import Callable

from nearkin.utils.parallel import get_writer_lock


class Lazy[Value]:
    """A value that is computed once, on first use. Reading it afterward takes no lock.

    Unlike `functools.cached_property`, concurrent callers wait for one computation, and an updated
    state can share the cache or derive its own with `map`.
    """

    def __init__(self, value: Value | None = None) -> None:
        self._value = value

    def peek(self) -> Value | None:
        """Return the value if it has been computed."""
        return self._value

    def get(self, compute: Callable[[], Value]) -> Value:
        if self._value is None:
            with get_writer_lock(self):
                if self._value is None:
                    self._value = compute()
        return self._value

    def map(self, update: Callable[[Value], Value | None]) -> Lazy[Value]:
        """Return a cache of `update(value)`, or an empty one if there is no value yet."""
        value = self._value
        return Lazy(None if value is None else update(value))
