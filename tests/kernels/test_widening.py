"""Conversion of compact dtypes to float64 in microkernels."""

import numpy as np
import pytest

from nearkin.jit import simd
from nearkin.kernels import widening
from nearkin.utils.arrays import BFLOAT16


def assert_converts_every_bit_pattern(dtype):
    rows = np.arange(2**16 + 3).astype(np.uint16).view(dtype)[None]
    with np.errstate(invalid="ignore"):
        expected = rows.astype(np.float64)
    actual = widening.copy_to_float64(rows)
    np.testing.assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, BFLOAT16], ids=str)
def test_copy_to_float64_is_exact(dtype):
    assert_converts_every_bit_pattern(dtype)


def test_float16_is_exact_without_conversion_instructions(monkeypatch):
    compile_microkernel = widening.compile_microkernel
    monkeypatch.setattr(simd, "has_target_feature", lambda _: False)
    monkeypatch.setattr(
        widening,
        "compile_microkernel",
        lambda key, body: compile_microkernel((key, "portable"), body, persist=False),
    )
    assert_converts_every_bit_pattern(np.float16)
