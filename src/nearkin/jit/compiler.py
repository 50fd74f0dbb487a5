"""Decorators that compile kernels and microkernels, and the intrinsics that kernels call."""

import contextlib
import copy
import functools
import inspect
import os
import uuid
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from nearkin.jit import simd
from nearkin.jit.cache import KernelCache, get_host_features
from nearkin.jit.notice import CompilationNotice
from nearkin.jit.sources import compute_digest

# Without reference counting, kernels cannot allocate and run about 25% faster.
_COMPILE_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_REASSOCIATION_FLAGS = {"reassoc", "contract", "nsz"}
_INT64 = ir.IntType(64)
_MICROKERNEL_ARGUMENT_TYPES = (types.int64,) * 6

_notice = CompilationNotice(delay_seconds=1)
_kernels: list[Any] = []  # Numba's dispatchers
_simulated_features: frozenset[str] | None = None

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would deadlock on this lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@functools.cache
def has_host_feature(feature: str) -> bool:
    """Return whether kernels are compiled for a CPU with the LLVM `feature`, such as "avx2".

    Precompiled code serves several CPUs, so the answer may reach compiled code only through an
    argument or a microkernel's key.
    """
    return feature in (_simulated_features or get_host_features())


def simulate_host_features(features: frozenset[str]) -> None:
    """Make `has_host_feature` describe another CPU. Code is still generated for this one."""
    global _simulated_features
    _simulated_features = features
    has_host_feature.cache_clear()


@contextlib.contextmanager
def _enable_jit() -> Iterator[None]:
    """Suspend NUMBA_DISABLE_JIT: kernels call machine code by address, so Python cannot run them.

    The setting still applies to the user's own functions.
    """
    with global_compiler_lock:
        was_disabled = numba.config.DISABLE_JIT
        numba.config.DISABLE_JIT = 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    with _enable_jit():
        return numba.njit(no_cfunc_wrapper=True, **_COMPILE_OPTIONS, **options)(function)


def _announce_compilation(owner: Any) -> None:
    """Count the cache misses of a dispatcher or a `CFunc` toward the notice."""
    compile_uncached = owner._compiler.compile

    @_notice.track_compilation()
    def compile_and_finalize(*arguments: Any) -> CompileResult:
        compiled = compile_uncached(*arguments)
        compiled.library._ensure_finalized()  # a CFunc defers optimization until this
        return compiled

    owner._compiler.compile = compile_and_finalize


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls: on first use, cached on disk, without the GIL."""
    dispatcher = _create_dispatcher(function, nogil=True)
    dispatcher._cache = KernelCache(function.__module__, function.__name__)
    load_or_compile = dispatcher.compile

    def compile_signature(signature: Any) -> Any:
        with _enable_jit(), dispatcher._cache.lock_entry(signature):
            return load_or_compile(signature)

    dispatcher.compile = compile_signature
    _announce_compilation(dispatcher)
    _kernels.append(dispatcher)
    return cast(Function, dispatcher)


def monomorphic_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` whose argument types are the same in every call.

    Type dispatch on a few named tuples takes longer than a small search, so calls after the first
    skip it and are not type-checked. With NUMBA_BOUNDSCHECK set, every call is checked.
    """
    dispatcher: Any = kernel(function)
    entry_point = None

    @functools.wraps(function)
    def call_kernel(*arguments: Any) -> Any:
        nonlocal entry_point
        if entry_point:
            return entry_point(*arguments)
        result = dispatcher(*arguments)
        (overload,) = dispatcher.overloads.values()
        entry_point = None if numba.config.BOUNDSCHECK else overload.entry_point
        return result

    return cast(Function, call_kernel)


class _InlineOnlyCompiler(Compiler):
    """Stops at unoptimized LLVM IR, because each caller inlines the function and optimizes it."""

    def __init__(self, typing_context: Any, context: Any, library: Any, *arguments: Any) -> None:
        library = context.codegen().create_library("inline_function")
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        super().__init__(typing_context, context, library, *arguments)
        self.state.targetctx = copy.copy(self.state.targetctx)
        # The entry point serves only as a key, but must be a built-in method.
        self.state.targetctx.get_executable = lambda *_: object().__sizeof__


def _create_inline_dispatcher(function: Callable[..., Any], fastmath: bool | set[str]) -> Any:
    dispatcher = _create_dispatcher(
        function,
        pipeline_class=_InlineOnlyCompiler,
        fastmath=fastmath,
        no_cpython_wrapper=True,
        forceinline=True,
    )
    get_call_template = dispatcher.get_call_template
    # Numba would compile again for each literal argument.
    dispatcher.get_call_template = lambda argument_types, keyword_types: get_call_template(
        tuple(map(types.unliteral, argument_types)), keyword_types
    )
    return dispatcher


def inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, and inline it into them."""
    return cast(Function, _create_inline_dispatcher(function, fastmath=False))


def fastmath_inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an `inline_function` whose sums may be reassociated, so that they vectorize.

    Its rounding depends on the CPU, so it must not compute a reported value.
    """
    return cast(Function, _create_inline_dispatcher(function, fastmath=_REASSOCIATION_FLAGS))


class _CompiledMicrokernel(NamedTuple):
    address: int
    owner: Any  # the CFunc, which keeps the machine code alive


_microkernels: dict[Hashable, _CompiledMicrokernel] = {}


def compile_microkernel(
    key: Hashable, body: Callable[..., simd.Lanes | None], persist: bool = True
) -> int:
    """Compile `body` once for each `key`, and return its address for `call_microkernel`.

    Parameters
    ----------
    key : hashable
        Its repr, with the package's sources, must determine the generated code.
    body : callable
        Runs once, with `simd` values for its arguments (up to six 64-bit words). It returns an
        integer or None.
    persist : bool
        Whether to use the disk cache. Pass False if the code depends on other sources.
    """
    if key not in _microkernels:
        with global_compiler_lock:
            if key not in _microkernels:
                _microkernels[key] = _build_microkernel(key, body, persist)
    return _microkernels[key].address


@_enable_jit()
def _build_microkernel(
    key: Hashable, body: Callable[..., simd.Lanes | None], persist: bool
) -> _CompiledMicrokernel:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        used_arguments = arguments[: len(inspect.signature(body).parameters)]
        with simd.use_builder(builder, features=context.codegen().magic_tuple()[2]):
            result = body(*(simd.Lanes(argument, simd.I64) for argument in used_arguments))
            return _INT64(0) if result is None else result.astype(simd.I64).raw

    @intrinsic
    def run_body(typing_context: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
        return types.int64(*_MICROKERNEL_ARGUMENT_TYPES), emit

    def entry_point(a: int, b: int, c: int, d: int, e: int, f: int) -> Any:
        return run_body(a, b, c, d, e, f)

    # Microkernels cached by different processes share one symbol table, so names must be unique.
    suffix = compute_digest(repr(key).encode()) if persist else uuid.uuid4().hex
    name = f"{body.__name__}_{suffix}"
    entry_point.__name__ = entry_point.__qualname__ = name
    signature = (_MICROKERNEL_ARGUMENT_TYPES, types.int64)
    compiled: Any = CFunc(entry_point, signature, {}, dict(_COMPILE_OPTIONS))
    if persist:
        compiled._cache = KernelCache(body.__module__, name, is_microkernel=True)
    _announce_compilation(compiled)
    compiled.compile()
    # Kernels bypass the C wrapper, which would double the cost of a call.
    native_name = compiled.native_name.removeprefix("cfunc.")
    return _CompiledMicrokernel(compiled._library.get_pointer_to_function(native_name), compiled)


class Specialization(NamedTuple):
    """One signature of a kernel, or one microkernel."""

    cache: KernelCache
    signature: Any
    compile: Callable[[], CompileResult]
    """Compiles it again, for Numba's current target."""


def list_specializations() -> list[Specialization]:
    """Return everything cacheable that this process has compiled or loaded."""
    kernels = [
        Specialization(
            dispatcher._cache,
            signature,
            functools.partial(dispatcher._compiler.compile, signature, None),
        )
        for dispatcher in _kernels
        for signature in dispatcher.signatures
    ]
    microkernels = [
        Specialization(owner._cache, owner._sig, owner._compile_uncached)
        for _, owner in _microkernels.values()
        if isinstance(owner._cache, KernelCache)
    ]
    return kernels + microkernels


def list_kernel_names(only_used: bool = False) -> set[str]:
    """Return the qualified names of the imported kernels, or of those that have been called."""
    return {
        f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__name__}"
        for dispatcher in _kernels
        if dispatcher.signatures or not only_used
    }


@intrinsic
def call_microkernel(typing_context: Any, address: Any, *arguments: Any) -> Any:
    """Call the microkernel at `address`. Arrays are passed by address, and float64 as its bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = []
        argument_values = cgutils.unpack_tuple(builder, values[1])
        for argument_type, value in zip(arguments, argument_values, strict=True):
            if isinstance(argument_type, types.Array):
                array = context.make_array(argument_type)(context, builder, value)
                words.append(builder.ptrtoint(array.data, _INT64))
            elif argument_type == types.float64:
                words.append(builder.bitcast(value, _INT64))
            else:
                words.append(context.cast(builder, value, argument_type, types.int64))
        words += [_INT64(ir.Undefined)] * (len(_MICROKERNEL_ARGUMENT_TYPES) - len(words))
        function_type = context.call_conv.get_function_type(
            types.int64, _MICROKERNEL_ARGUMENT_TYPES
        )
        result = cgutils.alloca_once(builder, _INT64)
        exception_info = function_type.args[1](None)  # null, since microkernels cannot raise
        function = builder.inttoptr(values[0], function_type.as_pointer())
        builder.call(function, [result, exception_info, *words])
        return builder.load(result)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), emit


def emit_microkernel_call(address: simd.Lanes, *arguments: simd.Lanes) -> simd.Lanes:
    """Emit `call_microkernel` inside another microkernel. The arguments are int64 scalars."""
    zero = simd.make_constant(0, simd.I64)
    padding = [zero] * (len(_MICROKERNEL_ARGUMENT_TYPES) - len(arguments))
    result = simd.Pointer.allocate_on_stack(simd.I64, 1)
    simd.call_address(address, simd.I32, result.address, zero, *arguments, *padding)
    return result.load()


@intrinsic
def get_address(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the address of `array[index]`, along the first axis."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(builder.extract_value(view.strides, 0), values[1])
        return builder.add(builder.ptrtoint(view.data, _INT64), offset)

    return types.int64(array, types.int64), emit


@intrinsic(prefer_literal=True)
def allocate_stack_array(typing_context: Any, length: Any, dtype: Any) -> Any:
    """Return an uninitialized array of constant `length`, valid until the function returns."""
    if not isinstance(length, types.IntegerLiteral):
        return None
    array_type = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element_type = context.get_data_type(array_type.dtype)
        itemsize = _INT64(context.get_abi_sizeof(element_type))
        array = context.make_array(array_type)(context, builder)
        data = cgutils.alloca_once(builder, element_type, size=length.literal_value)
        populate_array(array, data, [_INT64(length.literal_value)], [itemsize], itemsize, None)
        return array._getvalue()

    return array_type(length, dtype), emit


def _create_scalar_intrinsic(
    body: Callable[[simd.Lanes], simd.Lanes | None],
) -> Callable[[int], int]:
    """Wrap a `simd` function of one integer as an intrinsic for kernels."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with simd.use_builder(builder):
            result = body(simd.Lanes(values[0], simd.I64))
        return _INT64(0) if result is None else result.raw

    return cast(Any, intrinsic(lambda typing_context, value: (types.int64(types.int64), emit)))


count_bits = _create_scalar_intrinsic(simd.count_bits)
count_trailing_zeros = _create_scalar_intrinsic(simd.count_trailing_zeros)
prevent_if_conversion = _create_scalar_intrinsic(lambda _: simd.emit_optimization_barrier())
"""Stop LLVM from replacing the enclosing branch with conditional moves. Ignores its argument."""
