"""Integer SIMD instructions on 64-byte vectors, each with a portable form that gives equal bits."""

from collections.abc import Callable
from functools import reduce

from nearkin.jit.simd import (
    I8,
    I16,
    I32,
    U8,
    Dtype,
    Lanes,
    call_llvm_function,
    concatenate,
    has_target_feature,
    shuffle_lanes,
)

VECTOR_BYTES = 64

_AVX512_NAMES = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d"}


def emit_x86_instruction(
    name: str, dtype: Dtype, emit_portable: Callable[[], Lanes], *operands: Lanes
) -> Lanes:
    """Emit the AVX2 intrinsic `name` or its AVX-512 form; on other CPUs, `emit_portable()`."""
    lane_count = VECTOR_BYTES // dtype.itemsize
    if has_target_feature("avx512bw"):
        intrinsic = f"llvm.x86.avx512.{_AVX512_NAMES.get(name, name)}.512"
        return call_llvm_function(intrinsic, dtype, lane_count, *operands)
    if not has_target_feature("avx2"):
        return emit_portable()
    size = len(operands[0]) // 2
    halves = [[operand[start : start + size] for operand in operands] for start in (0, size)]
    intrinsic = f"llvm.x86.avx2.{name}"
    return concatenate(
        [call_llvm_function(intrinsic, dtype, lane_count // 2, *half) for half in halves]
    )


def sum_adjacent_lanes(values: Lanes, group_size: int) -> Lanes:
    return reduce(Lanes.__add__, (values[lane::group_size] for lane in range(group_size)))


def multiply_add_word_pairs(left: Lanes, right: Lanes) -> Lanes:
    """Multiply int16 lanes, and add adjacent products in 32 bits (`pmaddwd`)."""

    def emit_portable() -> Lanes:
        return sum_adjacent_lanes(left.astype(I32) * right.astype(I32), 2)

    return emit_x86_instruction("pmadd.wd", I32, emit_portable, left, right)


def multiply_add_byte_pairs(unsigned: Lanes, signed: Lanes) -> Lanes:
    """Multiply bytes, and add adjacent products, whose sum must fit 16 bits (`pmaddubsw`)."""

    def emit_portable() -> Lanes:
        return sum_adjacent_lanes(unsigned.astype(I16) * signed.view(I8).astype(I16), 2)

    return emit_x86_instruction("pmadd.ub.sw", I16, emit_portable, unsigned, signed)


def multiply_add_byte_quads(totals: Lanes, unsigned: Lanes, signed: Lanes) -> Lanes:
    """Multiply bytes, and add each four adjacent products to an int32 total (`vpdpbusd`)."""
    if has_target_feature("avx512vnni"):
        words = unsigned.view(I32), signed.view(I32)
        return call_llvm_function("llvm.x86.avx512.vpdpbusd.512", I32, len(totals), totals, *words)
    return totals + sum_adjacent_lanes(unsigned.astype(I32) * signed.view(I8).astype(I32), 4)


def lookup_nibbles(tables: Lanes, nibbles: Lanes) -> Lanes:
    """Replace each nibble by its entry in the table that occupies the same 16 lanes (`pshufb`)."""

    def emit_portable() -> Lanes:
        groups = (slice(start, start + 16) for start in range(0, VECTOR_BYTES, 16))
        return concatenate([shuffle_lanes(tables[group], nibbles[group]) for group in groups])

    return emit_x86_instruction("pshuf.b", U8, emit_portable, tables, nibbles)
