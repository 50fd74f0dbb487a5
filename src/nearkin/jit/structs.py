"""Structs of 64-bit fields, which Python fills and microkernels access through one address."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from nearkin.jit.simd import F32, F64, I64, Dtype, Lanes, Pointer, make_constant


class _Field:
    """A descriptor that emits a load or a store. `convert` is applied to each loaded value."""

    def __init__(self, dtype: Dtype, convert: Callable[[Lanes], Any] = lambda value: value) -> None:
        self.dtype = dtype
        self.convert = convert
        self.index = 0

    def _get_pointer(self, struct: Struct) -> Pointer:
        return (struct.start + self.index).view(self.dtype)

    def __get__(self, struct: Struct, owner: type) -> Any:
        return self.convert(self._get_pointer(struct).load())

    def __set__(self, struct: Struct, value: Lanes | float) -> None:
        lanes = value if isinstance(value, Lanes) else make_constant(value, self.dtype)
        self._get_pointer(struct).store(0, lanes.astype(self.dtype))


# These return Any, so that a field can be annotated with the type that reading it gives.


def int64_field() -> Any:
    return _Field(I64)


def float32_field() -> Any:
    return _Field(F32)


def float64_field() -> Any:
    return _Field(F64)


def pointer_field(dtype: Dtype) -> Any:
    return _Field(I64, lambda address: Pointer(address, dtype))


def struct_field(struct_class: type[Struct]) -> Any:
    return _Field(I64, struct_class)


class StructBuffer:
    """The memory of one struct. `values` keeps alive every object whose address it holds."""

    def __init__(self, fields: dict[str, _Field], values: dict[str, Any]) -> None:
        self.words = np.zeros(len(fields), np.int64)
        self.values = values
        self.address: int = self.words.ctypes.data
        for name, value in values.items():
            if isinstance(value, StructBuffer):
                value = value.address
            elif isinstance(value, np.ndarray):
                value = value.ctypes.data
            field = fields[name]
            self.words[field.index :].view(field.dtype)[0] = value

    def __reduce__(self) -> NoReturn:
        raise TypeError("A StructBuffer holds memory addresses, so it cannot be pickled.")


class Struct:
    """Subclasses declare fields. In a microkernel, a read emits a load and a write a store."""

    fields: ClassVar[dict[str, _Field]] = {}

    def __init_subclass__(cls) -> None:
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, _Field)}
        for index, field in enumerate(declared.values(), len(cls.fields)):
            field.index = index
        cls.fields = cls.fields | declared

    def __init__(self, address: Lanes) -> None:
        self.start = Pointer(address, I64)

    @classmethod
    def pack(cls, **values: Any) -> StructBuffer:
        """Allocate a struct with these field `values`. Other fields are zero."""
        return StructBuffer(cls.fields, values)
