"""The message that explains a pause for compilation."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from nearkin.utils.progress import is_interactive

_MESSAGE = "nearkin is compiling for this machine. Later runs load the result from a cache.\n"


class CompilationNotice:
    """Prints once, when the time spent compiling reaches `delay_seconds`.

    Numba's compiler lock serializes the calls of `track_compilation`.
    """

    def __init__(self, delay_seconds: float) -> None:
        self._remaining_seconds = delay_seconds
        self._is_tracking = False
        self._has_printed = False

    def _print_message(self) -> None:
        self._has_printed = True
        with contextlib.suppress(OSError, ValueError):  # a closed terminal or stream
            sys.stderr.write(_MESSAGE)
            sys.stderr.flush()

    @contextlib.contextmanager
    def track_compilation(self) -> Iterator[None]:
        """Count the time of a block. A timer prints the message while the block still runs."""
        if self._is_tracking or self._has_printed or not is_interactive():
            yield
            return
        timer = threading.Timer(self._remaining_seconds, self._print_message)
        timer.daemon = True
        start = time.monotonic()
        try:
            self._is_tracking = True
            with contextlib.suppress(RuntimeError):  # at interpreter exit, or at a resource limit
                timer.start()
            yield
        finally:
            timer.cancel()
            self._is_tracking = False
            self._remaining_seconds -= time.monotonic() - start
