"""Numbers with decimal marks, digit grouping, signs and units.

Each cell is parsed by its own shape, so only cells such as 1.234 depend on the file's locale.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nearkin.tables.parsing.stacking import match_cells, stack_columns
from nearkin.tables.parsing.text import mask_missing
from nearkin.utils.arrays import EMPTY_INTS, Floats, Ints

# Bit flags for what a cell shows of the decimal mark: 1.5 proves a point, and 1.234 is ambiguous.
PROVES = {".": 1, ",": 2}
AMBIGUOUS = {".": 4, ",": 8}
ANY_AMBIGUOUS = AMBIGUOUS["."] | AMBIGUOUS[","]

_SENTINELS = frozenset(
    sign * value
    for digit_count in range(2, 11)
    for value in (10**digit_count - 1, 10**digit_count - 0.1, 10**digit_count - 0.01)
    for sign in (-1, 1)
) | {-9, -999.25}

_EXPONENT = r"(?:[eE][+-]?\d+)?$"
_POINT_NUMBER = r"^[+-]?(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?" + _EXPONENT
_COMMA_NUMBER = r"^[+-]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?" + _EXPONENT
_AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|(?:USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|kr\.?|Rs\.?) )"
# Only well-known units may follow the digits without a space: 12A is a seat and 2nd a rank.
_UNIT = r" ?(?:\p{Sc}|%|°[CF]?|[kmμ]?g|[kcmμ]?m[23]?|m[lL]|lbs?|oz|ft|ms|min|kWh?|km/h|mph)"
_FORMATTED_NUMBER = (
    rf"^(?<open>\()?(?<sign>[+-])? ?(?<currency>{_CURRENCY})? ?(?<inner_sign>[-(])?"
    r"(?<digits>[1-9]\d{0,2}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?|[\d.,]*\d(?:[eE][+-]?\d+)?)"
    rf"(?<trailing_sign>-)?(?<unit>{_UNIT}| [\p{{L}}/]{{1,12}}[23.]?)?(?<close>\))?$"
)


@dataclass
class ParsedNumbers:
    """One column of text, parsed as far as each cell alone allows."""

    values: Floats
    """NaN where missing or invalid. An ambiguous cell's mark is taken as the decimal mark."""
    mark_flags: NDArray[np.uint8]
    invalid_rows: Ints
    unit: str = ""
    """The most frequent unit. Cells with another are invalid."""
    other_unit_count: int = 0
    """How many of the invalid cells are numbers in another unit."""

    @property
    def valid_count(self) -> int:
        return len(self.values) - int(np.count_nonzero(np.isnan(self.values)))

    def apply_decimal_mark(self, decimal_mark: str) -> Floats:
        """Return the values, with the other mark in ambiguous cells as a thousands separator."""
        is_grouped = self.mark_flags == AMBIGUOUS["," if decimal_mark == "." else "."]
        values = self.values.copy()
        values[is_grouped] = np.round(1000 * values[is_grouped])
        return values


class _ParsedCells(NamedTuple):
    values: Floats
    mark_flags: NDArray[np.uint8]
    present_rows: Ints
    """The cells that are neither plain numbers nor missing."""
    unit_codes: Ints
    """For each of `present_rows`, an index into `units`."""
    units: list[str]
    """The first is the empty string."""


def _cast_to_float(texts: pl.Series) -> Floats:
    # A frame's select, unlike Series.cast, processes the chunks in parallel.
    numbers = texts.to_frame("cell").select(pl.col("cell").cast(pl.Float64, strict=False))
    return numbers.to_series().to_numpy(writable=True)


def _flag_marks(texts: pl.Series, marks: str) -> NDArray[np.uint8]:
    """Return the mark flags of numbers that have at most one mark."""
    flags = np.zeros(len(texts), np.uint8)
    for mark in marks:
        flags += match_cells(texts, mark, literal=True) * np.uint8(PROVES[mark])
    if flags.any():
        flags[match_cells(texts, _AMBIGUOUS_NUMBER)] *= AMBIGUOUS["."] // PROVES["."]
    return flags


def _parse_formatted(texts: pl.Series) -> pl.DataFrame:
    """Return the value, mark flag and unit of numbers with signs, digit groups or units."""
    distinct = texts.unique().rename("cell")
    normalized = distinct.str.normalize("NFKC").str.replace_all("[\u2212\u2013]", "-")
    has_parenthesis = pl.col("open").is_not_null() | pl.col("inner_sign").eq_missing("(")
    has_minus = pl.any_horizontal(pl.col("sign", "inner_sign", "trailing_sign").eq_missing("-"))
    digits = pl.col("digits")
    is_ambiguous = digits.str.contains(_AMBIGUOUS_NUMBER)
    fits_point = digits.str.contains(_POINT_NUMBER)
    fits_comma = digits.str.contains(_COMMA_NUMBER)
    magnitude = (
        pl.when(is_ambiguous)
        .then(digits.str.replace(",", "."))
        .when(fits_point)
        .then(digits.str.replace_all(",", ""))
        .when(fits_comma)
        .then(digits.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .cast(pl.Float64, strict=False)
    )
    mark_flag = (
        pl.when(is_ambiguous)
        .then(pl.when(digits.str.contains(",")).then(AMBIGUOUS[","]).otherwise(AMBIGUOUS["."]))
        .when(fits_point != fits_comma)
        .then(pl.when(fits_point).then(PROVES["."]).otherwise(PROVES[","]))
    )
    parsed = (
        normalized.str.extract_groups(_FORMATTED_NUMBER)
        .struct.unnest()
        .with_columns(distinct, digits.str.replace_all("[ '\u2019]", ""))
        .filter(has_parenthesis == pl.col("close").is_not_null())
        .select(
            "cell",
            value=pl.when(has_parenthesis | has_minus).then(-magnitude).otherwise(magnitude),
            mark_flag=mark_flag,
            unit=pl.concat_str("currency", "unit", ignore_nulls=True).str.strip_chars(),
        )
    )
    return (
        texts.to_frame("cell")
        .join(parsed, "cell", "left", maintain_order="left")
        .with_columns(pl.col("mark_flag").fill_null(0), pl.col("unit").fill_null(""))
    )


def _parse_cells(cells: pl.Series, na: Sequence[str], is_point_known: bool) -> _ParsedCells:
    """Parse in three stages of rising cost, each on the cells that the one before left."""
    values = _cast_to_float(cells)
    rows = np.flatnonzero(~np.isfinite(values))
    texts = cells.gather(rows) if len(rows) > cells.null_count() else cells.clear()
    if len(texts):
        texts = mask_missing(texts, na)
        values[rows] = np.nan
        rows = rows[texts.is_not_null().to_numpy()]
        texts = texts.drop_nulls()
    if is_point_known and texts.is_empty():
        mark_flags = np.zeros(len(cells), np.uint8)
    else:
        mark_flags = _flag_marks(cells, ".")
        mark_flags[np.isnan(values)] = 0
    if texts.is_empty():
        return _ParsedCells(values, mark_flags, EMPTY_INTS, EMPTY_INTS, [""])

    values[rows] = _cast_to_float(texts.str.replace(",", ".", literal=True))
    mark_flags[rows] = _flag_marks(texts, ".,")
    units = [""]
    unit_codes = np.zeros(len(rows), np.int64)
    if len(remaining := np.flatnonzero(np.isnan(values[rows]))):
        formatted = _parse_formatted(texts.gather(remaining))
        values[rows[remaining]] = formatted["value"].to_numpy()
        mark_flags[rows[remaining]] = formatted["mark_flag"].to_numpy()
        units = sorted({"", *formatted["unit"].unique()})
        unit_codes[remaining] = formatted["unit"].cast(pl.Enum(units)).to_physical().to_numpy()
    values[np.isinf(values)] = np.nan
    return _ParsedCells(values, mark_flags, rows, unit_codes, units)


def _is_currency_symbol(unit: str) -> bool:
    return len(unit) == 1 and unicodedata.category(unit) == "Sc"


def _apply_unit(column: ParsedNumbers, unit_codes: Ints, units: list[str]) -> None:
    """Choose the column's unit, and make the numbers that disagree with it invalid.

    "3 million" among plain numbers disagrees, as does a plain number among kilograms. Zero needs
    no unit, and a currency symbol may be omitted.
    """
    is_number = ~np.isnan(column.values)
    counts = np.bincount(unit_codes[is_number & (unit_codes > 0)])
    if not len(counts):
        return
    most_frequent = len(counts) - 1 - int(counts[::-1].argmax())
    is_nonzero = is_number & (column.values != 0)
    if _is_currency_symbol(units[most_frequent]):
        allowed_codes = [most_frequent, 0]
    else:
        allowed_codes = [most_frequent if 2 * counts.sum() > is_nonzero.sum() else 0]
    disagrees = is_nonzero & ~np.isin(unit_codes, allowed_codes)
    column.values[disagrees] = np.nan
    column.invalid_rows = np.union1d(column.invalid_rows, np.flatnonzero(disagrees))
    column.unit = units[allowed_codes[0]]
    column.other_unit_count = int(disagrees.sum())


def parse_numbers(
    columns: Sequence[pl.Series], na: Sequence[str] = (), *, is_point_known: bool = False
) -> list[ParsedNumbers]:
    """Parse columns of text. With `is_point_known`, plain numbers cost one cast and no more."""
    results = []
    for stack, ranges in stack_columns(columns):
        cells = _parse_cells(stack, na, is_point_known)
        for cell_range in ranges:
            column = ParsedNumbers(
                cells.values[cell_range], cells.mark_flags[cell_range], EMPTY_INTS
            )
            start, stop = cells.present_rows.searchsorted((cell_range.start, cell_range.stop))
            if start < stop:
                rows = cells.present_rows[start:stop] - cell_range.start
                column.invalid_rows = rows[np.isnan(column.values[rows])]
                if cells.unit_codes[start:stop].any():
                    unit_codes = np.zeros(len(column.values), np.int64)
                    unit_codes[rows] = cells.unit_codes[start:stop]
                    _apply_unit(column, unit_codes, cells.units)
            results.append(column)
    return results


def find_sentinels(values: pl.Series) -> list[str]:
    """Return the extreme values, such as -99 or 999999, that are likely codes for missing ones."""
    if _SENTINELS.isdisjoint((values.min(), values.max())):
        return []
    distinct = np.unique(values.drop_nulls().to_numpy())
    is_candidate = np.isin(distinct, list(_SENTINELS))
    others = distinct[~is_candidate]
    if len(others) < 2:
        return []
    low, high = others[[0, -1]]
    return [
        f"{value:.15g}"
        for value in distinct[is_candidate]
        if value < 0 <= low or value < low - (high - low) or value > high + (high - low)
    ]
