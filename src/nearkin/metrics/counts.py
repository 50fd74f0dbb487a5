"""Metrics for counts, category codes and packed bits."""

from dataclasses import dataclass

import numpy as np

from nearkin.jit.simd import F64, I32, Lanes, count_bits, maximum, where
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import Metric, split_into_chunks
from nearkin.utils.arrays import Array


def divide_or_zero(numerator: Lanes, denominator: Lanes) -> Lanes:
    """Return `numerator / denominator`, or 0 where the non-negative `denominator` is 0."""
    return where(denominator > 0, numerator / denominator, 0.0)


@dataclass(frozen=True, eq=False)
class Canberra(Metric):
    """`sum(|a - b| / (|a| + |b|))`, with 0 / 0 as 0."""

    triangle = True
    supports_sparse = True

    def measure(self, pair: Pair) -> Lanes:
        return pair.sum(lambda a, b: abs(a - b) / maximum(abs(a) + abs(b), 5e-324))


@dataclass(frozen=True, eq=False)
class BrayCurtis(Metric):
    """`sum(|a - b|) / sum(|a| + |b|)`, as in scikit-learn. SciPy divides by `sum(|a + b|)`."""

    supports_sparse = True

    def measure(self, pair: Pair) -> Lanes:
        return divide_or_zero(*pair.sum(lambda a, b: (abs(a - b), abs(a) + abs(b))))


@dataclass(frozen=True, eq=False)
class Hamming(Metric):
    """The fraction of features that differ."""

    triangle = True
    supports_sparse = True

    def measure(self, pair: Pair) -> Lanes:
        return pair.sum(lambda a, b: a != b) / pair.feature_count.astype(F64)


@dataclass(frozen=True, eq=False)
class BitHamming(Metric):
    """The number of bits that differ. Each feature is a byte, as from `numpy.packbits`."""

    triangle = True

    @property
    def name(self) -> str:
        return "bit_hamming"

    def validate_rows(self, rows: Array, first_row: int) -> None:
        if rows.dtype.itemsize == 1:
            return
        for row_slice in split_into_chunks(rows):
            chunk = rows[row_slice].astype(np.float64)
            is_invalid = np.rint(chunk.clip(-128, 255)) != chunk
            if is_invalid.any():
                row, column = np.argwhere(is_invalid)[0]
                raise ValueError(
                    f"Metric 'bit_hamming' takes bytes, but X has {chunk[row, column]:g} in row "
                    f"{first_row + row_slice.start + row}, column {column}. Pack the bits with "
                    "numpy.packbits(bits, axis=1), or view packed words as uint8."
                )

    def measure(self, pair: Pair) -> Lanes:
        return pair.sum(lambda a, b: count_bits((a.astype(I32) ^ b.astype(I32)) & 255))
