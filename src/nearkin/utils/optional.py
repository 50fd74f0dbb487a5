"""Importing libraries that only an optional extra installs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an extra, so that its absence says what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{feature} needs the {extra!r} extra: {error}. "
            f"In nearkin's source directory, run: pip install '.[{extra}]'"
        ) from error
