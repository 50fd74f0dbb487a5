"""Intrinsics for memory that threads share. A spin lock is an int32, which is 0 while free."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from nearkin.jit import simd


def _get_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


@intrinsic
def try_acquire_lock(typing_context: Any, locks: Any, index: Any) -> Any:
    """Take `locks[index]` if it is free, and return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, values)
        held = context.get_constant(types.int32, 1)
        return builder.icmp_signed("!=", builder.atomic_rmw("xchg", pointer, held, "acquire"), held)

    return types.boolean(locks, types.int64), emit


@intrinsic
def release_lock(typing_context: Any, locks: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, values)
        builder.store_atomic(context.get_constant(types.int32, 0), pointer, "release", 4)
        return context.get_dummy_value()

    return types.none(locks, types.int64), emit


@intrinsic
def prefetch_address(typing_context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.use_builder(builder):
            simd.Pointer(simd.Lanes(values[0], simd.I64), simd.U8).prefetch()
        return context.get_dummy_value()

    return types.none(types.int64), emit
