"""SIMD values with Python's operators.

A function of these values runs once, at compile time, and each operation emits portable LLVM
vector code. Python's loops and conditions therefore unroll and specialize the code; `emit_for`,
`emit_while` and `emit_if` give run-time control flow. Floating-point operations are never reordered
or fused, so results are bit-identical on every machine.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir

from nearkin.utils.arrays import BFLOAT16

type Dtype = np.dtype[Any]
BOOL, I8, U8, I16, U16, I32, U32, I64, F32, F64 = (
    np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8")
)
F16 = np.dtype(np.float16)
"""Lanes of this type and of bfloat16 hold their bits as integers, and support only `astype`."""


@dataclass
class _Target:
    """The function being compiled. Numba's compiler lock serializes access."""

    builder: Any = None
    features: str = ""


_target = _Target()


@contextlib.contextmanager
def use_builder(builder: Any, features: str = "") -> Iterator[None]:
    """Emit this module's operations through `builder`, for a CPU with these LLVM `features`."""
    previous = _target.builder, _target.features
    _target.builder = builder
    _target.features = features
    try:
        yield
    finally:
        _target.builder, _target.features = previous


def has_target_feature(feature: str) -> bool:
    """Return whether the microkernel being compiled may use the LLVM `feature`."""
    return f"+{feature}" in _target.features.split(",")


def _get_llvm_type(dtype: Dtype, count: int) -> Any:
    if dtype in (F32, F64):
        element = ir.DoubleType() if dtype == F64 else ir.FloatType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if count == 1 else ir.VectorType(element, count)


def _define_operator(
    float_op: str, signed_op: str, unsigned_op: str = "", reflected: bool = False
) -> Any:
    def apply(self: Lanes, other: Operand) -> Lanes:
        left, right = (
            _broadcast_operands(other, self) if reflected else _broadcast_operands(self, other)
        )
        name = {"f": float_op, "i": signed_op}.get(left.dtype.kind, unsigned_op or signed_op)
        return Lanes(getattr(_target.builder, name)(left.raw, right.raw), left.dtype)

    return apply


def _define_comparison(symbol: str) -> Any:
    def apply(self: Lanes, other: Operand) -> Lanes:
        left, right = _broadcast_operands(self, other)
        float_op = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": float_op, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return Lanes(getattr(_target.builder, name)(symbol, left.raw, right.raw), BOOL)

    return apply


@dataclass(eq=False)
class Lanes:
    """A scalar or a vector. Python numbers and scalars broadcast; `raw` is the LLVM value."""

    raw: Any
    dtype: Dtype

    __array_ufunc__ = None  # so that a NumPy scalar defers to the reflected operators

    __add__ = __radd__ = _define_operator("fadd", "add")
    __mul__ = __rmul__ = _define_operator("fmul", "mul")
    __sub__ = _define_operator("fsub", "sub")
    __rsub__ = _define_operator("fsub", "sub", reflected=True)
    __truediv__ = _define_operator("fdiv", "")
    __rtruediv__ = _define_operator("fdiv", "", reflected=True)
    __and__ = _define_operator("", "and_")
    __or__ = _define_operator("", "or_")
    __xor__ = _define_operator("", "xor")
    __lshift__ = _define_operator("", "shl")
    __rshift__ = _define_operator("", "ashr", "lshr")
    __lt__ = _define_comparison("<")
    __le__ = _define_comparison("<=")
    __gt__ = _define_comparison(">")
    __ge__ = _define_comparison(">=")
    __eq__ = _define_comparison("==")
    __ne__ = _define_comparison("!=")

    def __len__(self) -> int:
        return int(getattr(self.raw.type, "count", 1))

    def __bool__(self) -> bool:
        raise TypeError(
            "A SIMD value has no truth value at compile time: use where(condition, a, b)."
        )

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        # Each lane is a sequence too, so NumPy would index this object without end.
        raise TypeError(
            "NumPy's functions do not take SIMD values: use operators, abs, and the where, "
            "minimum, maximum and sqrt of nearkin.metrics."
        )

    def __neg__(self) -> Lanes:
        return 0 - self

    def __invert__(self) -> Lanes:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Lanes:
        return _call_intrinsic("fabs", self) if self.dtype.kind == "f" else maximum(self, -self)

    def __pow__(self, exponent: Operand) -> Lanes:
        if not isinstance(exponent, int) or exponent < 1:
            return _call_intrinsic("pow", self, exponent)
        if exponent == 1:
            return self
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __getitem__(self, lanes: int | slice | Iterable[int]) -> Lanes:
        """Extract one lane, or shuffle several."""
        if isinstance(lanes, slice):
            lanes = range(len(self))[lanes]
        indices = [lanes] if isinstance(lanes, int) else list(lanes)
        return concatenate([self], indices)

    def astype(self, dtype: Dtype) -> Lanes:
        """Convert values. Floats round toward zero and integers wrap."""
        source = self.dtype
        if source == F16:
            return _widen_float16(self.view(U16)).astype(dtype)
        if source == BFLOAT16:  # the high half of a float32
            return (self.view(U16).astype(I32) << 16).view(F32).astype(dtype)
        if source.kind == "f" and dtype.kind == "f":
            name = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif source.kind == "f":
            name = "fptosi"
        elif dtype.kind == "f":
            if source == BOOL:
                return where(self, make_constant(1, dtype), 0)
            if source.itemsize < 4:
                return self.astype(I32).astype(dtype)
            name = "sitofp"
        elif dtype.itemsize < source.itemsize:
            name = "trunc"
        else:
            name = "sext" if source.kind == "i" else "zext"
        # The builder returns the value itself when the types are the same.
        return Lanes(
            getattr(_target.builder, name)(self.raw, _get_llvm_type(dtype, len(self))), dtype
        )

    def view(self, dtype: Dtype) -> Lanes:
        """Reinterpret the bits as `dtype`."""
        count = len(self) * self.dtype.itemsize // dtype.itemsize
        return Lanes(_target.builder.bitcast(self.raw, _get_llvm_type(dtype, count)), dtype)

    def to_bitmask(self) -> Lanes:
        """Pack up to 64 boolean lanes into an integer, with lane 0 as the lowest bit."""
        packed = _target.builder.bitcast(self.raw, ir.IntType(len(self)))
        return Lanes(_target.builder.zext(packed, ir.IntType(64)), I64)

    def any(self) -> Lanes:
        return self.to_bitmask() != 0


type Operand = Lanes | float
type State = Sequence[Lanes]
"""The values that a loop carries or a branch produces."""


def make_constant(value: float | Sequence[float], dtype: Dtype) -> Lanes:
    to_number = float if dtype.kind == "f" else int
    if isinstance(value, Sequence):
        return Lanes(
            ir.Constant(_get_llvm_type(dtype, len(value)), list(map(to_number, value))), dtype
        )
    return Lanes(ir.Constant(_get_llvm_type(dtype, 1), to_number(value)), dtype)


def _widen_float16(bits: Lanes) -> Lanes:
    """Return the float16 values with these `bits` as float32, which is exact."""
    if has_target_feature("f16c") or has_target_feature("fp-armv8"):
        half_type = ir.HalfType() if len(bits) == 1 else ir.VectorType(ir.HalfType(), len(bits))
        values = _target.builder.bitcast(bits.raw, half_type)
        return Lanes(_target.builder.fpext(values, _get_llvm_type(F32, len(bits))), F32)
    # LLVM would call a run-time library function that Numba does not provide.
    words = bits.astype(I32)
    magnitude = words & 0x7FFF
    exponent_offset = where(magnitude < 0x7C00, make_constant(127 - 15, I32), 255 - 31)
    normal = (magnitude << 13) + (exponent_offset << 23)
    subnormal = (magnitude.astype(F32) * 2.0**-24).view(I32)
    return (where(magnitude < 0x400, subnormal, normal) | ((words & 0x8000) << 16)).view(F32)


def broadcast(value: Lanes, count: int) -> Lanes:
    """Repeat a value, or a short vector, to fill `count` lanes."""
    return value if len(value) == count else value[(lane % len(value) for lane in range(count))]


def _to_lanes(operand: Operand, dtype: Dtype) -> Lanes:
    return operand if isinstance(operand, Lanes) else make_constant(operand, dtype)


def _broadcast_operands(*operands: Operand) -> list[Lanes]:
    """Convert Python numbers to the first SIMD operand's type, and broadcast all to one length."""
    values = [operand for operand in operands if isinstance(operand, Lanes)]
    dtype = values[0].dtype if values else F64
    count = max(map(len, values), default=1)
    return [broadcast(_to_lanes(operand, dtype), count) for operand in operands]


def _shuffle(left: Any, right: Any, indices: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), list(indices))
    return _target.builder.shuffle_vector(left, right, mask)


def concatenate(parts: Sequence[Lanes], indices: Sequence[int] | None = None) -> Lanes:
    """Concatenate 2**n `parts` of equal length, and select the lanes at `indices` if given."""
    builder = _target.builder
    first = parts[0]
    indices = range(len(parts) * len(first)) if indices is None else indices
    if len(parts) > 2:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return concatenate([concatenate(half) for half in halves], indices)
    if len(parts) == 1 and list(indices) == list(range(len(first))):
        return first
    vectors = [part.raw for part in parts]
    if len(first) == 1:
        vectors = [builder.bitcast(value, ir.VectorType(value.type, 1)) for value in vectors]
    shuffled = _shuffle(vectors[0], vectors[-1], indices)
    if len(indices) == 1:
        shuffled = builder.extract_element(shuffled, ir.IntType(32)(0))
    return Lanes(shuffled, first.dtype)


def shuffle_lanes(table: Lanes, indices: Lanes) -> Lanes:
    """Return `table[indices]` for run-time `indices`, in the form that LLVM folds to a shuffle."""
    builder = _target.builder
    result = ir.Constant(indices.raw.type, ir.Undefined)
    for lane in map(ir.IntType(32), range(len(indices))):
        entry = builder.extract_element(table.raw, builder.extract_element(indices.raw, lane))
        result = builder.insert_element(result, entry, lane)
    return Lanes(result, table.dtype)


def call_llvm_function(name: str, dtype: Dtype, count: int, *arguments: Lanes) -> Lanes:
    """Call an LLVM intrinsic or a C library function that returns `count` lanes of `dtype`."""
    values = [argument.raw for argument in arguments]
    module = _target.builder.module
    signature = ir.FunctionType(_get_llvm_type(dtype, count), [value.type for value in values])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Lanes(_target.builder.call(function, values), dtype)


def emit_optimization_barrier() -> None:
    """Emit an empty assembly statement, which the optimizer cannot move or remove."""
    _target.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def call_address(address: Lanes, dtype: Dtype, *arguments: Lanes) -> Lanes:
    """Call the C function at `address`."""
    values = [argument.raw for argument in arguments]
    signature = ir.FunctionType(_get_llvm_type(dtype, 1), [value.type for value in values])
    function = _target.builder.inttoptr(address.raw, signature.as_pointer())
    return Lanes(_target.builder.call(function, values), dtype)


def _call_intrinsic(name: str, *operands: Operand, flags: State = ()) -> Lanes:
    """Call the overload of `llvm.<name>` for the operands' type."""
    values = _broadcast_operands(*operands)
    dtype = values[0].dtype
    count = len(values[0])
    suffix = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    suffix = suffix if count == 1 else f"v{count}{suffix}"
    return call_llvm_function(f"llvm.{name}.{suffix}", dtype, count, *values, *flags)


def sqrt(value: Lanes) -> Lanes:
    """Return the square root of each lane.

    Parameters
    ----------
    value : Lanes

    Returns
    -------
    Lanes

    Examples
    --------
    >>> from nearkin import BruteForce
    >>> from nearkin.metrics import Metric, sqrt
    >>> class RootSum(Metric):
    ...     def measure(self, pair):
    ...         return pair.sum(lambda a, b: sqrt(abs(a - b)))
    >>> BruteForce([[0, 0]], metric=RootSum()).query([[3, 4]])[0]
    array([[3.73205081]])
    """
    return _call_intrinsic("sqrt", value)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Lanes:
    """Return `left * right + addend`, fused if the CPU has FMA. Not for reported values."""
    return _call_intrinsic("fmuladd", left, right, addend)


def exp(exponents: Lanes, min_exponent: float) -> Lanes:
    """Return exp of values up to 0, by a Taylor polynomial; 0 for NaN and below `min_exponent`.

    `exp(min_exponent)` must be a normal number. The last bits depend on whether the CPU has FMA.
    """
    dtype = exponents.dtype
    integer_dtype, degree = (I64, 11) if dtype == F64 else (I32, 5)
    mantissa_bits = np.finfo(dtype).nmant
    rounding_shift = 1.5 * 2**mantissa_bits
    clipped = maximum(exponents, min_exponent)
    shifted = multiply_add(clipped, 1 / math.log(2), rounding_shift)
    remainder = multiply_add(shifted - rounding_shift, -math.log(2), clipped)
    polynomial = make_constant(1 / math.factorial(degree), dtype)
    for power in reversed(range(degree)):
        polynomial = multiply_add(polynomial, remainder, 1 / math.factorial(power))
    bits = polynomial.view(integer_dtype) + (shifted.view(integer_dtype) << mantissa_bits)
    return where(exponents > min_exponent, bits.view(dtype), 0)


def round_to_int32(value: Lanes) -> Lanes:
    """Round float32 values below 2**22 to int32, by shifting the fraction out of the mantissa."""
    return (value + 1.5 * 2**23).view(I32) - 0x4B400000


def reduce_lanes(combine: Callable[[Lanes, Lanes], Lanes], value: Lanes) -> Lanes:
    """Reduce 2**n lanes to one by repeatedly combining the two halves."""
    while len(value) > 1:
        value = combine(value[: len(value) // 2], value[len(value) // 2 :])
    return value


def sum_lanes(value: Lanes) -> Lanes:
    return reduce_lanes(Lanes.__add__, value)


def create_low_bit_mask(count: Lanes, max_count: int = 64) -> Lanes:
    """Return an int64 with the lowest `count` bits set, or all bits if `count >= max_count`."""
    return where(count < max_count, (make_constant(1, I64) << count) - 1, -1)


def clear_lowest_bit(mask: Lanes) -> Lanes:
    return mask & (mask - 1)


def add_saturated(left: Lanes, right: Lanes) -> Lanes:
    return _call_intrinsic("sadd.sat", left, right)


def count_bits(value: Lanes) -> Lanes:
    return _call_intrinsic("ctpop", value)


def count_trailing_zeros(value: Lanes) -> Lanes:
    """Return the index of the lowest set bit of a non-zero integer."""
    return _call_intrinsic("cttz", value, flags=[make_constant(1, BOOL)])


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    return concatenate(
        [call_llvm_function("atan2", F64, 1, y[lane], x[lane]) for lane in range(len(y))]
    )


def where(condition: Lanes, if_true: Operand, if_false: Operand) -> Lanes:
    """Select `if_true` in the lanes where `condition` holds, and `if_false` in the others.

    Parameters
    ----------
    condition : Lanes
        The result of a comparison.
    if_true, if_false : Lanes or float

    Returns
    -------
    Lanes

    Examples
    --------
    >>> from nearkin import BruteForce
    >>> from nearkin.metrics import Metric, where
    >>> class Asymmetric(Metric):
    ...     def measure(self, pair):
    ...         return pair.sum(lambda a, b: where(a > b, 2 * (a - b), b - a))
    >>> BruteForce([[0, 0]], metric=Asymmetric()).query([[3, 4]])[0]
    array([[14.]])
    """
    values = _broadcast_operands(if_true, if_false)
    count = max(len(condition), len(values[0]))
    operands = (broadcast(operand, count).raw for operand in (condition, *values))
    return Lanes(_target.builder.select(*operands), values[0].dtype)


def minimum(left: Lanes, right: Operand) -> Lanes:
    """Return the smaller value, or `right` if either is NaN.

    Parameters
    ----------
    left : Lanes
    right : Lanes or float

    Returns
    -------
    Lanes

    Examples
    --------
    >>> from nearkin import BruteForce
    >>> from nearkin.metrics import Metric, minimum
    >>> class Capped(Metric):
    ...     def measure(self, pair):
    ...         return pair.sum(lambda a, b: minimum(abs(a - b), 1))
    >>> BruteForce([[0, 0]], metric=Capped()).query([[3, 4]])[0]
    array([[2.]])
    """
    return where(left < right, left, right)


def maximum(left: Lanes, right: Operand) -> Lanes:
    """Return the larger value, or `right` if either is NaN.

    Parameters
    ----------
    left : Lanes
    right : Lanes or float

    Returns
    -------
    Lanes

    Examples
    --------
    >>> from nearkin import BruteForce
    >>> from nearkin.metrics import Metric, maximum
    >>> class Tolerant(Metric):
    ...     def measure(self, pair):
    ...         return pair.sum(lambda a, b: maximum(abs(a - b) - 1, 0))
    >>> BruteForce([[0, 0]], metric=Tolerant()).query([[3, 4]])[0]
    array([[5.]])
    """
    return where(left > right, left, right)


class Pointer:
    """A typed address. Offsets count elements and are not bounds-checked."""

    def __init__(self, address: Lanes, dtype: Dtype) -> None:
        self.dtype = dtype
        self._raw = _target.builder.inttoptr(address.raw, _get_llvm_type(dtype, 1).as_pointer())

    @property
    def address(self) -> Lanes:
        return Lanes(_target.builder.ptrtoint(self._raw, ir.IntType(64)), I64)

    @classmethod
    def _from_raw(cls, raw: Any, dtype: Dtype) -> Pointer:
        pointer = cls.__new__(cls)
        pointer.dtype = dtype
        pointer._raw = _target.builder.bitcast(raw, _get_llvm_type(dtype, 1).as_pointer())
        return pointer

    @classmethod
    def allocate_on_stack(cls, dtype: Dtype, count: int) -> Pointer:
        """Allocate `count` uninitialized elements, aligned to a cache line."""
        with _target.builder.goto_entry_block():
            allocation = _target.builder.alloca(_get_llvm_type(dtype, 1), size=count)
            allocation.align = 64
        return cls._from_raw(allocation, dtype)

    def __add__(self, offset: Operand) -> Pointer:
        offset = offset.astype(I64) if isinstance(offset, Lanes) else make_constant(offset, I64)
        return self._from_raw(_target.builder.gep(self._raw, [offset.raw]), self.dtype)

    def view(self, dtype: Dtype) -> Pointer:
        return self._from_raw(self._raw, dtype)

    def _get_vector_pointer(self, offset: Operand, count: int) -> Any:
        pointer_type = _get_llvm_type(self.dtype, count).as_pointer()
        return _target.builder.bitcast((self + offset)._raw, pointer_type)

    def load(self, offset: Operand = 0, count: int = 1) -> Lanes:
        return Lanes(
            _target.builder.load(self._get_vector_pointer(offset, count), align=1), self.dtype
        )

    def store(self, offset: Operand, value: Lanes) -> None:
        _target.builder.store(value.raw, self._get_vector_pointer(offset, len(value)), align=1)

    def prefetch(self) -> None:
        address = self.view(U8)._raw
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = _target.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        # The flags select a read, the highest temporal locality and the data cache.
        _target.builder.call(function, [address, int32(0), int32(3), int32(1)])

    def prefetch_bytes(self, count: Lanes) -> None:
        emit_for(0, count, 64, [], lambda offset: (self.view(U8) + offset).prefetch())


def _emit_phi_nodes(*predecessors: tuple[Any, State]) -> list[Lanes]:
    """Merge the states of the current basic block's predecessors."""
    merged = [
        Lanes(_target.builder.phi(value.raw.type), value.dtype) for value in predecessors[0][1]
    ]
    for block, state in predecessors:
        for phi, value in zip(merged, state, strict=True):
            phi.raw.add_incoming(value.raw, block)
    return merged


def emit_while(state: State, condition: Callable[..., Lanes], step: Callable[..., State]) -> State:
    """Emit `while condition(*state): state = step(*state)`."""
    builder = _target.builder
    entry_block = builder.block
    header, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    current = _emit_phi_nodes((entry_block, state))
    builder.cbranch(condition(*current).raw, body, exit_block)
    builder.position_at_end(body)
    for phi, value in zip(current, step(*current), strict=True):
        phi.raw.add_incoming(value.raw, builder.block)
    builder.branch(header)
    builder.position_at_end(exit_block)
    return current


def emit_for(
    start: Operand, stop: Operand, stride: int, state: State, step: Callable[..., State | None]
) -> State:
    """Emit `for index in range(start, stop, stride): state = step(index, *state)`."""
    return emit_while(
        [_to_lanes(start, I64), *state],
        lambda index, *_: index < stop,
        lambda index, *values: [index + stride, *(step(index, *values) or ())],
    )[1:]


def emit_if(
    condition: Lanes, if_true: Callable[[], State | None], if_false: Callable[[], State] = tuple
) -> State:
    """Emit `if_true() if condition else if_false()`."""
    builder = _target.builder
    predecessors = []
    with builder.if_else(condition.raw) as branches:
        for branch, emit_branch in zip(branches, (if_true, if_false), strict=True):
            with branch:
                state = emit_branch() or ()
                predecessors.append((builder.block, state))
    return _emit_phi_nodes(*predecessors)
