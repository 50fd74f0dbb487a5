"""Write new numbers in the way that a column writes its others."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from nearkin.utils.arrays import Floats

_SAMPLE_SIZE = 500
_MAX_DECIMALS = 15
_ROUNDED_FRACTION = 0.9  # a few cells with rounding noise must not set the precision
_NUMBER = re.compile(
    r"(?P<prefix>.*?)(?P<digits>[.,]?\d+(?:[.,'\u2019\s]\d+)*)(?P<exponent>[eE][+-]?\d+)?"
    r"(?P<suffix>.*)",
    re.DOTALL,
)


def count_decimals(values: Floats) -> int | None:
    """Return the number of decimals that nearly all `values` have at most; None if unrounded."""
    magnitudes = np.abs(values[values != 0])
    magnitudes = np.minimum(magnitudes, 2.0**53)  # larger ones are integers, and could overflow
    for decimals in range(_MAX_DECIMALS + 1):
        is_rounded = np.abs(magnitudes.round(decimals) - magnitudes) <= 1e-15 * magnitudes
        if np.count_nonzero(is_rounded) >= _ROUNDED_FRACTION * len(magnitudes):
            return decimals
    return None


class _CellFormat(NamedTuple):
    is_negative: bool
    affixes: tuple[str, str]
    """The text before and after the digits, with any sign and unit."""
    decimal_mark: str
    group_mark: str
    decimals: int


def _parse_format(cell: str, value: float) -> _CellFormat | None:
    """Return the format in which `cell` spells `value`, which settles what its marks mean."""
    if not (value and (match := _NUMBER.fullmatch(cell.strip()))):
        return None
    marks = re.findall(r"\D", match["digits"])
    groups = re.split(r"\D", match["digits"])
    is_integer = not match["exponent"] and math.isclose(float("".join(groups)), abs(value))
    decimal_mark = "" if is_integer or not marks else marks.pop()
    return _CellFormat(
        value < 0,
        (match["prefix"], match["suffix"]),
        decimal_mark,
        marks[0] if marks else "",
        len(groups[-1]) if decimal_mark else 0,
    )


def _find_most_common[Item](items: Iterable[Item], default: Item) -> Item:
    counts = Counter(items)
    return max(counts, key=counts.__getitem__, default=default)


class NumberFormat(NamedTuple):
    """The usual notation of a column of numbers that are written as text."""

    positive_affixes: tuple[str, str]
    negative_affixes: tuple[str, str]
    decimal_mark: str
    group_mark: str
    decimals: int | None
    factor: int
    """The written number over the value: 100 for percentages."""

    @classmethod
    def infer(cls, cells: pl.Series, values: Floats, unit: str, default_mark: str) -> Self:
        """Infer the format from `cells`, which were parsed as `values`, with NaN if missing."""
        factor = 100 if unit == "%" else 1
        rows = np.flatnonzero(np.nan_to_num(values))
        step = 1 + len(rows) // _SAMPLE_SIZE
        # The extremes show the sign and the digit grouping, however rare those are.
        rows = np.union1d(rows[::step], [np.nanargmin(values), np.nanargmax(values)])
        numbers = values[rows] * factor
        formats = list(
            filter(None, map(_parse_format, cells.gather(rows), numbers.tolist(), strict=True))
        )
        decimals = count_decimals(numbers)
        if decimals is not None:
            decimals = max(
                decimals, statistics.median_high([item.decimals for item in formats] or [0])
            )
        decimal_marks = filter(None, (item.decimal_mark for item in formats))
        decimal_mark = _find_most_common(decimal_marks, default_mark or ".")
        group_marks = {item.group_mark for item in formats} - {"", decimal_mark}
        return cls(
            _find_most_common(
                (item.affixes for item in formats if not item.is_negative), ("", unit)
            ),
            _find_most_common((item.affixes for item in formats if item.is_negative), ("-", unit)),
            decimal_mark,
            min(group_marks, default=""),
            decimals,
            factor,
        )

    def format_values(self, values: Floats) -> pl.Series:
        marks = str.maketrans({".": self.decimal_mark, ",": self.group_mark})

        def format_value(number: float) -> str:
            if self.decimals is None:
                digits = repr(abs(number))
            else:
                number = round(number, self.decimals)
                digits = f"{abs(number):,.{self.decimals}f}"
            prefix, suffix = self.negative_affixes if number < 0 else self.positive_affixes
            return prefix + digits.translate(marks) + suffix

        return pl.Series(list(map(format_value, (values * self.factor).tolist())), dtype=pl.String)
