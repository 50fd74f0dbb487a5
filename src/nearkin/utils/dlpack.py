"""Arrays of other libraries that support DLPack, such as PyTorch, CuPy and JAX."""

import sys
from typing import Any

import numpy as np

from nearkin.utils.arrays import BFLOAT16, Array


def is_dlpack_array(X: object) -> bool:
    return not isinstance(X, np.ndarray) and hasattr(X, "__dlpack__")


def copy_to_host(X: Any) -> Array:
    """Return a DLPack array from any device as a NumPy array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(X, torch.Tensor):
        # DLPack does not export a tensor that has a gradient, and NumPy imports no bfloat16.
        if X.dtype == torch.bfloat16:
            return X.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return X.numpy(force=True)
    if getattr(X, "dtype", None) == BFLOAT16:  # JAX's
        return np.asarray(X)
    return np.from_dlpack(X, device="cpu")
