"""A PyTorch device: whether it is there, its memory, and how its matrix products round."""

import os
from typing import Any

from nearkin.utils.arrays import BFLOAT16, Array
from nearkin.utils.memory import get_available_memory
from nearkin.utils.optional import require_extra

with require_extra("gpu", "Searching on a GPU"):
    import torch

_MAX_TILE_BYTES = {"cuda": 2**29, "cpu": 2**24}  # bytes of approximate distances at a time
_RESERVED_TILE_COUNT = 12
# The relative error of inputs, by PyTorch's name for the format. Hardware may truncate them.
_INPUT_ERRORS = {"none": 0.0, "ieee": 0.0, "tf32": 2.0**-10, "bf16": 2.0**-7}


class TorchDevice:
    def __init__(self, name: str) -> None:
        """`name` is "cuda", "cuda:N" or "torch:cpu"."""
        if name == "torch:cpu":
            self.device = torch.device("cpu")
        else:
            gpu_count = torch.cuda.device_count()
            number = name.partition(":")[2]
            if not torch.cuda.is_available() or int(number or 0) >= gpu_count:
                has_cuda = torch.backends.cuda.is_built()
                raise RuntimeError(
                    f"device={name!r} is not available: "
                    + (
                        f"PyTorch sees {gpu_count} GPUs"
                        if has_cuda
                        else "this PyTorch has no GPU support"
                    )
                    + ". Use device='cpu', which gives the same answers."
                )
            self.device = torch.device("cuda", int(number or torch.cuda.current_device()))
        self.tile_bytes = min(_MAX_TILE_BYTES[self.device.type], self.get_free_bytes() // 32)

    def get_free_bytes(self) -> int:
        if self.device.type == "cpu":
            return get_available_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(torch.cuda.mem_get_info(self.device)[0] + cached)

    def can_cache_block(self) -> bool:
        """Return whether a block of rows can stay here, instead of being sent for each search."""
        return self.get_free_bytes() > _RESERVED_TILE_COUNT * self.tile_bytes

    def upload(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:  # PyTorch does not know NumPy's extension types
            return self.upload(array.view("int16")).view(torch.bfloat16)
        return torch.tensor(array, device=self.device)

    def get_input_error(self) -> float:
        """Return the relative error of an input of a float32 product, under the current settings.

        They belong to the whole process, so they are allowed for and never changed.
        """
        backend = torch.backends.mkldnn if self.device.type == "cpu" else torch.backends.cuda
        error = _INPUT_ERRORS.get(backend.matmul.fp32_precision, _INPUT_ERRORS["bf16"])
        overrides = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
        is_forced = any(os.environ.get(name, "0") != "0" for name in overrides)
        return max(error, _INPUT_ERRORS["tf32"] if is_forced else 0.0)
