"""Dates, parsed in each order that day, month and year can have, and times of day."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nearkin.tables.parsing.stacking import match_cells, stack_columns
from nearkin.tables.schema import DATE_ORDERS
from nearkin.utils.arrays import Bools, Ints

type Timestamps = NDArray[np.datetime64]

TIMESTAMP = pl.Datetime("us")
MICROSECONDS_PER_DAY = 86_400e6
DEFAULT_MAX_YEAR = 2049

_MONTH_NAMES = (
    "jan january januar janv janvier ene enero",
    "feb february februar févr février febrero",
    "mar march mär märz mrz mars marzo",
    "apr april avr avril abr abril",
    "may mai mayo",
    "jun june juni juin junio",
    "jul july juli juil juillet julio",
    "aug august août ago agosto",
    "sep sept september septembre septiembre",
    "oct october okt oktober octobre octubre",
    "nov november novembre noviembre",
    "dec december dez dezember déc décembre dic diciembre",
)
_MONTH_NUMBERS = {
    name: f"{number:02}" for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()
}
_ZONE = "z|utc|gmt|[cew]es?t|(?:[a-z]|a[cew])[sd]t"
_CLOCK = (
    r"(?<hour>\d\d?)[:h](?<minute>\d\d)(?::(?<seconds>\d\d(?:[.,]\d+)?))?"
    rf" *(?:(?<meridiem>[ap])\.?m\.?)? *(?:uhr|{_ZONE})?"
)
_UTC_OFFSET = r"[+-]\d\d(?::?\d\d)?"
_DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    r"(?<first>\d{4}|\d\d?|\p{L}+)(?:st|nd|rd|th)?(?<separator>[-/. 年]) *"
    r"(?<second>\d\d?|\p{L}+)(?:st|nd|rd|th)?[-/., 月]+(?<third>\d{4}|\d\d?)日?"
    rf"(?:(?:t|,? +){_CLOCK}(?:{_UTC_OFFSET})?)?$"
)
_ISO_FORMATS = {
    r"^\d{4}-\d\d-\d\d$": "%Y-%m-%d",
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?$": "%Y-%m-%d %H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?$": "%Y-%m-%dT%H:%M:%S%.f",
}
_YEAR = r"(?<year>(?:19|20)\d\d)"
_MONTH = r"(?<month>0[1-9]|1[0-2])"
_YEAR_MONTH_PATTERNS = (
    rf"^{_YEAR}[-/]{_MONTH}$",
    rf"^{_MONTH}/{_YEAR}$",
    rf"(?i)^(?<month>{'|'.join(_MONTH_NUMBERS)})[-. ]+{_YEAR}$",
)
_TRAILING_OFFSET = (
    r"(?i)(?::\d\d|t\d{4,6})(?:\.\d+)?[ a-z.]*(?<sign>[+-])(?<hours>\d\d):?(?<minutes>\d\d)?\s*$"
)
_EPOCH_SERIAL = 25_569  # 1 January 1970 in a spreadsheet's count of days
_SAMPLE_CELLS = 1000  # an ISO format that no sampled cell has is left to the general parser
_NOT_A_TIME = np.datetime64("NaT", "us")

# Bit flags for a cell's format. The separator is flagged only where the order is in question.
_DOT, _DASH, _OTHER_SEPARATOR, _TWO_DIGIT_YEAR, _YEAR_MONTH = (1 << bit for bit in range(5))
_SEPARATORS = {_DOT: ".", _DASH: "-"}


@dataclass
class ParsedDates:
    """One column of text, parsed in each of `DATE_ORDERS`."""

    timestamps: Timestamps
    """Of shape (n_orders, n_rows), with NaT for a cell that does not fit an order."""
    is_present: Bools
    flags: int

    def __post_init__(self) -> None:
        fits = ~np.isnat(self.timestamps)
        self.is_valid: Bools = fits.any(axis=0)
        """Which cells are dates in some order."""
        self.valid_count = int(np.count_nonzero(self.is_valid))
        self.counts = dict(zip(DATE_ORDERS, map(int, map(np.count_nonzero, fits)), strict=True))
        """How many cells fit each order."""

    @property
    def separator(self) -> str:
        """A period or a dash, if all cells have it between day and month."""
        return _SEPARATORS.get(self.flags & (_DOT | _DASH | _OTHER_SEPARATOR), "")

    @property
    def has_two_digit_years(self) -> bool:
        return bool(self.flags & _TWO_DIGIT_YEAR)

    def get_timestamps(self, order: str) -> Timestamps:
        return self.timestamps[DATE_ORDERS.index(order)]

    def find_invalid_rows(self) -> Ints:
        return (self.is_present & ~self.is_valid).nonzero()[0]

    def find_differing_rows(self, order: str, other_order: str) -> Ints:
        differs = self.get_timestamps(order) != self.get_timestamps(other_order)
        return (differs & self.is_valid).nonzero()[0]

    def find_possible_orders(self) -> list[str]:
        """Return the orders that fit every valid cell."""
        return [order for order, count in self.counts.items() if count == self.valid_count]

    def find_likely_orders(self) -> list[str]:
        """Return the possible orders, given that a two-digit year only leads before a dash."""
        possible = self.find_possible_orders()
        return [order for order in possible if order != "ymd" or self.separator == "-"] or possible


def _format_clock() -> pl.Expr:
    """Return the groups of `_CLOCK` as H:MM:SS on a 24-hour clock; midnight if they are null."""
    hour = pl.col("hour").cast(pl.Int32, strict=False).fill_null(0)
    meridiem = pl.when(hour <= 12).then("meridiem")
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    seconds = pl.col("seconds").str.replace(",", ".").fill_null("00")
    return pl.format("{}:{}:{}", hour, pl.col("minute").fill_null("00"), seconds)


def _build_timestamp(day: pl.Expr, month: pl.Expr, year: pl.Expr, max_year: int) -> pl.Expr:
    year_number = year.cast(pl.Int32, strict=False)
    min_year = max_year - 99
    full_year = (
        pl.when(year.str.len_bytes() == 4)
        .then(year_number)
        .when(year.str.len_bytes() == 2)
        .then((year_number - min_year) % 100 + min_year)
    )
    day = pl.when(day.str.len_bytes() <= 2).then(day)
    text = pl.format("{}-{}-{} {}", full_year, month.replace(_MONTH_NUMBERS), day, _format_clock())
    return text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)


def _parse_any_format(texts: pl.Series, max_year: int) -> pl.DataFrame:
    """Return each cell's timestamp in each of `DATE_ORDERS`, and its flags."""
    distinct = texts.unique()
    full_dates = distinct
    for pattern in _YEAR_MONTH_PATTERNS:
        full_dates = full_dates.str.replace(pattern, "${year}-${month}-01")
    groups = (
        full_dates.str.normalize("NFKC")
        .str.to_lowercase()
        # From ISO 8601's basic format, 20141013t000000, to its extended one.
        .str.replace(r"^(\d{4})(\d\d)(\d\d)[t ](\d\d):?(\d\d)", "$1-$2-$3 $4:$5")
        .str.replace(r"( \d\d:\d\d)(\d\d)", "$1:$2")
        .str.extract_groups(_DATE)
        .struct.unnest()
    )
    first, second, third, separator = map(pl.col, ("first", "second", "third", "separator"))
    timestamps = {
        "dmy": _build_timestamp(first, second, third, max_year),
        "mdy": _build_timestamp(second, first, third, max_year),
        "ymd": _build_timestamp(third, second, first, max_year),
    }
    is_year_first = first.str.contains(r"^\d{4}$")
    has_month_name = first.str.contains(r"^\D") | second.str.contains(r"^\D")
    is_zero_padded = (first.str.len_bytes() == 2) & (second.str.len_bytes() == 2)
    # Without a four-digit year, 1.2.10 is a version and 10 11 12 a list.
    is_date = pl.any_horizontal(
        has_month_name | is_year_first | (third.str.len_bytes() == 4),
        separator.is_in(["/", "-"]) | ((separator == ".") & is_zero_padded),
    )
    unambiguous = (
        pl.when(is_year_first).then("ymd").when(has_month_name).then(pl.coalesce("dmy", "mdy"))
    )
    is_ambiguous = pl.col("unambiguous").is_null()
    separator_flag = separator.replace_strict({".": _DOT, "-": _DASH}, default=_OTHER_SEPARATOR)
    flags = pl.sum_horizontal(
        pl.when(is_ambiguous).then(separator_flag),
        pl.when(~is_year_first & (third.str.len_bytes() == 2)).then(_TWO_DIGIT_YEAR),
        pl.when(full_dates != distinct).then(_YEAR_MONTH),
    )
    parsed = (
        groups.lazy()
        .with_columns(distinct, **timestamps)
        .with_columns(unambiguous=unambiguous)
        .with_columns(flags=flags)
        .filter(is_date)
    )
    return (
        texts.to_frame()
        .lazy()
        .join(parsed, "cell", "left", maintain_order="left")
        .select(
            *(pl.coalesce("unambiguous", order).alias(order) for order in DATE_ORDERS),
            pl.col("flags").fill_null(0),
        )
        .collect(engine="in-memory")
    )


def _parse_cells(texts: pl.Series, max_year: int) -> tuple[Timestamps, NDArray[np.uint8]]:
    """Parse the ISO formats first, since they cost a fraction of the others."""
    timestamps = np.full((len(DATE_ORDERS), len(texts)), _NOT_A_TIME)
    flags = np.zeros(len(texts), np.uint8)
    rows = np.flatnonzero(texts.is_not_null().to_numpy())
    texts = texts.drop_nulls()
    sample = texts.gather_every(len(texts) // _SAMPLE_CELLS + 1)
    for pattern, date_format in _ISO_FORMATS.items():
        if len(rows) and sample.str.contains(pattern).any():
            is_match = match_cells(texts, pattern)
            parsed = texts.filter(is_match).str.to_datetime(
                date_format, time_unit="us", strict=False
            )
            timestamps[0, rows[is_match]] = parsed.to_numpy()
            rows = rows[~is_match]
            texts = texts.filter(~is_match)
    timestamps[1:] = timestamps[0]
    if len(rows):
        others = _parse_any_format(texts, max_year)
        for index, order in enumerate(DATE_ORDERS):
            timestamps[index, rows] = others[order].to_numpy()
        flags[rows] = others["flags"].to_numpy()
    return timestamps, flags


def parse_dates(
    columns: Sequence[pl.Series], max_year: int = DEFAULT_MAX_YEAR
) -> list[ParsedDates]:
    """Parse trimmed text. A UTC offset is dropped, since daily cycles follow the local time."""
    results = []
    for stack, ranges in stack_columns(columns):
        timestamps, flags = _parse_cells(stack, max_year)
        is_present = stack.is_not_null().to_numpy()
        for cells in ranges:
            column_flags = int(np.bitwise_or.reduce(flags[cells]))
            if column_flags & _YEAR_MONTH:
                # Every cell must be a month, since 2011-12 beside 2012-13 is a season.
                is_month = flags[cells] == _YEAR_MONTH
                if not is_month[is_present[cells]].all():
                    timestamps[:, cells][:, is_month] = _NOT_A_TIME
            results.append(ParsedDates(timestamps[:, cells], is_present[cells], column_flags))
    return results


def parse_times(texts: pl.Series) -> pl.Series:
    """Parse trimmed text as local times of day. Null marks a cell that is not one."""
    distinct = texts.unique()
    groups = (
        distinct.str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace(r"^(\d\d?) *([ap]\.?m\.?)$", "$1:00$2")
        .str.replace(r"^24((?::00)+)$", "00$1")
        # An offset needs seconds before it, since 10:00-12:00 is a range.
        .str.replace(rf"(:\d\d:[\d.]+){_UTC_OFFSET}$", "$1")
        .str.extract_groups(f"^{_CLOCK}$")
        .struct.unnest()
    )
    clock = pl.when(pl.col("hour").is_not_null()).then(_format_clock())
    times = groups.select(clock.str.to_time("%H:%M:%S%.f", strict=False)).to_series()
    return texts.replace_strict(distinct, times, return_dtype=pl.Time)


def convert_serial_dates(numbers: pl.Series) -> pl.Series:
    """Convert dates stored as numbers: 20240131, or a spreadsheet's serial for 1927 to 2119."""
    number = pl.lit(numbers)
    seconds = ((number - _EPOCH_SERIAL) * 86_400).round().cast(pl.Int64, strict=False)
    digits = number.cast(pl.Int64, strict=False).cast(pl.String)
    return pl.select(
        pl.when(number.is_between(10_000, 80_000))
        .then((seconds * 1_000_000).cast(TIMESTAMP))
        .when(number.is_between(10_000_000, 30_000_000))
        .then(digits.str.to_datetime("%Y%m%d", time_unit="us", strict=False))
    ).to_series()


def convert_serial_times(numbers: pl.Series) -> pl.Series:
    """Convert times stored as a spreadsheet does, as a fraction of a day."""
    seconds = (pl.lit(numbers) * 86_400).round()
    nanoseconds = pl.when(seconds.is_between(0, 86_399)).then(seconds * 1e9)
    return pl.select(nanoseconds.cast(pl.Int64).cast(pl.Time)).to_series()


def find_century_split(timestamps: Timestamps) -> int | None:
    """Return a row in the 2040s if others are in the 1950s, as 48, 49, 50 give by default."""
    is_late = timestamps >= np.datetime64(str(DEFAULT_MAX_YEAR - 9))
    is_early = timestamps < np.datetime64(str(DEFAULT_MAX_YEAR - 89))
    return int(is_late.argmax()) if is_late.any() and is_early.any() else None


def convert_to_utc(local_times: pl.Series, cells: pl.Series) -> pl.Series:
    """Return the `local_times` that were parsed from `cells` in UTC, where a cell gives a zone."""
    if cells.dtype == pl.Datetime:
        return cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if cells.dtype != pl.String:
        return local_times
    sign, hours, minutes = cells.str.extract_groups(_TRAILING_OFFSET).struct.unnest()
    offsets = 60 * hours.cast(pl.Int64) + minutes.cast(pl.Int64).fill_null(0)
    offsets *= (sign + "1").cast(pl.Int64)
    return local_times - pl.select(pl.duration(minutes=pl.lit(offsets).fill_null(0))).to_series()
