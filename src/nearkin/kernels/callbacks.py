"""Calls to a user's distance function from compiled code."""

import ctypes
import functools
import inspect
import itertools
import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from nearkin.jit.simd import (
    F64,
    I32,
    I64,
    Lanes,
    Pointer,
    State,
    call_address,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    where,
)
from nearkin.jit.structs import Struct, StructBuffer, int64_field
from nearkin.utils.arrays import Floats

FAILED_DISTANCE = -np.inf
"""Returned if the function raises or returns NaN. It sorts first, so it reaches the result."""

_ARRAY_DATA_OFFSET = object.__basicsize__  # NumPy's ABI puts the pointer after the object header


class _PythonCall(Struct):
    """The addresses of three Python objects, and of the CPython functions that call them."""

    allocate: Lanes = int64_field()
    compute_distance: Lanes = int64_field()
    record_error: Lanes = int64_field()
    PyErr_Clear: Lanes = int64_field()
    PyErr_GetRaisedException: Lanes = int64_field()
    PyFloat_AsDouble: Lanes = int64_field()
    PyGILState_Ensure: Lanes = int64_field()
    PyGILState_Release: Lanes = int64_field()
    PyLong_FromSsize_t: Lanes = int64_field()
    PyObject_Vectorcall: Lanes = int64_field()
    Py_DecRef: Lanes = int64_field()

    def _call(self, function: Lanes, *arguments: Lanes) -> Lanes:
        """Return `function(*arguments)`, or null if an argument is null or the call raises.

        This takes over the references to `arguments`.
        """
        null = make_constant(0, I64)
        vector = Pointer.allocate_on_stack(I64, len(arguments))
        vector.store(0, concatenate(arguments))
        count = make_constant(len(arguments), I64)
        (result,) = emit_if(
            functools.reduce(operator.and_, [argument != 0 for argument in arguments]),
            lambda: [
                call_address(self.PyObject_Vectorcall, I64, function, vector.address, count, null)
            ],
            lambda: [null],
        )
        for argument in arguments:
            call_address(self.Py_DecRef, I32, argument)
        return result

    def _copy_row(self, row: Pointer, feature_count: Lanes) -> Lanes:
        """Return a new array, since the function may modify or keep its arguments."""
        array = self._call(self.allocate, call_address(self.PyLong_FromSsize_t, I64, feature_count))

        def copy_values() -> None:
            values = Pointer(Pointer(array + _ARRAY_DATA_OFFSET, I64).load(), F64)
            emit_for(0, feature_count, 1, [], lambda index: values.store(index, row.load(index)))

        emit_if(array != 0, copy_values)
        return array

    def call_function(self, a: Pointer, b: Pointer, feature_count: Lanes) -> Lanes:
        """Return the distance. An exception, even KeyboardInterrupt, must not unwind a kernel."""

        def convert_result() -> State:
            distance = call_address(self.PyFloat_AsDouble, F64, result)
            call_address(self.Py_DecRef, I32, result)
            return [where(distance == distance, distance, FAILED_DISTANCE)]

        def handle_error() -> State:
            self._call(self.record_error, call_address(self.PyErr_GetRaisedException, I64))
            call_address(self.PyErr_Clear, I32)
            return [make_constant(FAILED_DISTANCE, F64)]

        left = self._copy_row(a, feature_count)
        right = emit_if(left != 0, lambda: [self._copy_row(b, feature_count)], lambda: [left])[0]
        result = self._call(self.compute_distance, left, right)
        return emit_if(result != 0, convert_result, handle_error)[0]


@functools.cache
def _get_c_api_addresses() -> dict[str, int | None]:
    names = [name for name in _PythonCall.fields if name.startswith("Py")]
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names}


def emit_python_distances(
    callback_address: Lanes, query: Pointer, rows: Sequence[Pointer], feature_count: Lanes
) -> Lanes:
    """Emit the calls of an interpreted `Callback`, and return a distance for each of `rows`.

    CPython's C API has a fifth of the overhead of a ctypes callback.
    """
    call = _PythonCall(callback_address)
    gil_state = call_address(call.PyGILState_Ensure, I32)
    distances = [call.call_function(query, rows[0], feature_count)]

    def append_distance(row: Pointer, previous_row: Pointer) -> None:
        (distance,) = emit_if(
            row.address != previous_row.address,  # the last row pads a block
            lambda: [call.call_function(query, row, feature_count)],
            lambda: [distances[-1]],
        )
        distances.append(distance)

    for previous_row, row in itertools.pairwise(rows):
        append_distance(row, previous_row)
    call_address(call.PyGILState_Release, I32, gil_state)
    return concatenate(distances)


def is_compiled(function: Callable[..., float]) -> bool:
    """Return whether `function` is decorated with `numba.njit`."""
    return bool(is_jitted(function))


class Callback:
    """Lets kernels call `function(a, b, **parameters)`.

    For a compiled function, `address` is that of the C function `(a, b, feature_count) -> float`.
    For any other, it is an argument of `emit_python_distances`.
    """

    def __init__(self, function: Callable[..., float], parameters: Mapping[str, Any]) -> None:
        self.function = function
        self.parameters = dict(parameters)
        self._errors_by_thread: dict[int, BaseException] = {}
        self._wrapper = self._wrap_compiled() if is_compiled(function) else self._wrap_python()
        self.address: int = self._wrapper.address

    def __reduce__(self) -> tuple[Any, ...]:
        return Callback, (self.function, self.parameters)

    def _wrap_compiled(self) -> Any:
        function = self.function
        bound = inspect.signature(function).bind(None, None, **self.parameters)
        bound.apply_defaults()
        # Numba accepts keyword-only parameters by position too.
        parameter_values = (*bound.args[2:], *bound.kwargs.values())
        pointer_type = numba.types.CPointer(numba.float64)

        @numba.cfunc(numba.float64(pointer_type, pointer_type, numba.int64))
        def compute_distance(a: Any, b: Any, feature_count: int) -> float:
            rows = (numba.carray(a, feature_count), numba.carray(b, feature_count))
            # Numba cannot compile a call that mixes positional and starred arguments in `try`.
            arguments = rows + parameter_values
            try:
                distance = function(*arguments)
            except Exception:
                return FAILED_DISTANCE
            return distance if distance == distance else FAILED_DISTANCE

        return compute_distance

    def _wrap_python(self) -> StructBuffer:
        # The closures must not refer to `self`, which would create a reference cycle.
        function = self.function
        if self.parameters:
            function = functools.partial(function, **self.parameters)
        errors_by_thread = self._errors_by_thread

        def compute_distance(a: Floats, b: Floats) -> float:
            if errors_by_thread and threading.get_ident() in errors_by_thread:
                return FAILED_DISTANCE
            return math.ldexp(function(a, b), 0)  # unlike `float`, this rejects strings

        def record_error(error: BaseException) -> None:
            errors_by_thread[threading.get_ident()] = error

        self._python_objects = {
            "allocate": np.empty,
            "compute_distance": compute_distance,
            "record_error": record_error,
        }
        addresses = {name: id(value) for name, value in self._python_objects.items()}
        return _PythonCall.pack(**addresses, **_get_c_api_addresses())

    def raise_pending_error(self) -> None:
        """Raise the exception that the function raised on this thread, if any."""
        if error := self._errors_by_thread.pop(threading.get_ident(), None):
            raise error
