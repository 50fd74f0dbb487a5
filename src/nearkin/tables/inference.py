"""Infer from its cells whether a column holds numbers, dates, times of day or text."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.formatting import quote_cell
from nearkin.tables.messages import Option
from nearkin.tables.names import split_words
from nearkin.tables.parsing.dates import parse_dates, parse_times
from nearkin.tables.parsing.numbers import ParsedNumbers, parse_numbers
from nearkin.tables.parsing.stacking import count_matches, map_cells
from nearkin.tables.parsing.text import is_na_a_level, mask_missing, parse_text, trim_cells
from nearkin.tables.schema import ColumnType, Kind, PreservedMarkers, Schema

_CODE_WORDS = {
    "id",
    "zip",
    "zipcode",
    "postcode",
    "postal",
    "plz",
    "code",
    "phone",
    "sku",
    "ticket",
}
_ZERO_PADDED = r"0[0-9]+"
# More digits than a float holds, or a part code that only resembles scientific notation (21E2).
_INEXACT_CODE = r"-?[0-9]{17,}|-?9[0-9]{15}|[0-9]{2,}[eE][0-9]+"
_CODE = rf'^\s*(?:="|)(?:{_ZERO_PADDED}|{_INEXACT_CODE})"?\s*$'
_DATE_OR_TIME_HINT = r"(?i)\d\d[^\d]|[^\d]\d\d|\d *[ap]\.?m"
_CLOCK_SHAPE = r"\d:\d"
_MAX_SCALE_LEVELS = 12  # of a scale such as 0, 1, 2, 3+
_MAX_INVALID_SPELLINGS = 3
_MAX_ACCIDENTAL_PADDING = 0.02  # the fraction of short numbers that may have a leading zero
_MAX_SHORT_LENGTH = 4
_MAX_DOUBTFUL_PADDING = 0.1  # up to this fraction, codes get a note
_MAX_SUGGESTED_MARKERS = 8
_MIN_TIME_FRACTION = 0.9  # 25:10 among 19:45 and 21:30 shows durations
_SAMPLE_ROWS = 2_000
_MAX_EXACT_INTEGER = 2**53


def is_convertible(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype in (pl.Binary, pl.Object))


def _get_declared_kind(cells: pl.Series) -> Kind | None:
    """Return the kind that the dtype implies, or None for strings."""
    dtype = cells.dtype
    if dtype == pl.String:
        return None
    if dtype.is_integer() or dtype.is_decimal():
        extremes: tuple[Any, Any] = (cells.min() or 0, cells.max() or 0)
        is_code = max(map(abs, extremes)) >= _MAX_EXACT_INTEGER
        return "text" if is_code else "number"
    if dtype.is_float() or dtype == pl.Duration:
        return "number"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    if dtype == pl.Time:
        return "time"
    return "text" if is_convertible(dtype) else "other"


def _sample_cells(cells: pl.Series, context: ReaderContext) -> pl.Series:
    """Return evenly spaced cells, of which some are present if any is."""
    if len(cells) <= _SAMPLE_ROWS:
        return cells
    sample = cells.gather_every(len(cells) // _SAMPLE_ROWS + 1)
    if 10 * mask_missing(sample, context.na).count() < len(sample):
        present = mask_missing(cells, context.na).drop_nulls()
        return present.gather_every(len(present) // _SAMPLE_ROWS + 1)
    return sample


def _has_code_name(name: str) -> bool:
    return bool(_CODE_WORDS.intersection(split_words(name)[-1:]))


def _is_padding_accidental(digits: pl.Series) -> bool:
    """Return whether leading zeros are too inconsistent to mark codes, as with 095 beside 80."""
    lengths = digits.str.len_bytes().to_numpy()
    is_padded = digits.str.contains(f"^{_ZERO_PADDED}$").to_numpy()
    if not is_padded.any():
        return False
    unpadded_count = (lengths < lengths[is_padded].min()).sum()
    if lengths[is_padded].max() > _MAX_SHORT_LENGTH:  # as in postcodes, of which some lost a zero
        return bool(unpadded_count > 3 * is_padded.sum())
    is_rare = is_padded.mean() <= _MAX_ACCIDENTAL_PADDING and lengths.max() <= _MAX_SHORT_LENGTH
    return bool(is_rare or unpadded_count > is_padded.sum())


def _holds_codes(name: str, cells: pl.Series, context: ReaderContext) -> bool:
    """Return whether a column in which some cell matches `_CODE` consists of codes."""
    texts = mask_missing(cells, context.na).drop_nulls()
    codes = texts.filter(texts.str.contains(_CODE))
    if codes.is_empty() or 2 * texts.str.contains(r"^-?[0-9]*[.,][0-9]+$").sum() > len(texts):
        return False
    digits = texts.filter(texts.str.contains("^[0-9]+$"))
    is_only_padding = codes.str.contains(f"^{_ZERO_PADDED}$").all()
    if is_only_padding and not _has_code_name(name) and _is_padding_accidental(digits):
        return False
    is_rare = len(codes) <= _MAX_DOUBTFUL_PADDING * len(texts) and not _has_code_name(name)
    if is_rare or len(digits) < len(texts) or digits.str.len_bytes().n_unique() > 1:
        context.add_note(
            t"Column {name!r} has codes such as {quote_cell(codes[0])}, so it is read as text. "
            t"{Option('roles', {name: 'number'})} makes it a numeric feature."
        )
    return True


def _holds_numbers(
    name: str, cells: pl.Series, parsed: ParsedNumbers, context: ReaderContext
) -> bool:
    """Return whether a column is numeric. A few invalid cells are then reported, not hidden."""
    if not len(parsed.invalid_rows):
        return True
    if _has_code_name(name):
        return False
    numbers = parsed.values[~np.isnan(parsed.values)]
    words = trim_cells(cells.gather(parsed.invalid_rows))
    if words.cast(pl.Float64, strict=False).is_infinite().sum() == len(words):
        return True
    present_count = len(numbers) + len(words)
    level_count = len(np.unique(numbers))
    spelling_count = words.n_unique()
    has_mixed_units = parsed.unit and len(numbers) + parsed.other_unit_count > 0.9 * present_count
    if has_mixed_units and level_count + spelling_count > _MAX_SCALE_LEVELS:
        return True
    number_fraction = len(numbers) / present_count
    is_integral = (numbers % 1 == 0).all()
    is_scale = (
        is_integral
        and level_count <= _MAX_SCALE_LEVELS
        and len(words) >= 2 * spelling_count
        and number_fraction < 0.98
    )
    has_few_words = spelling_count <= _MAX_INVALID_SPELLINGS and spelling_count < level_count
    if not is_scale and (has_few_words or number_fraction >= (0.9 if is_integral else 0.5)):
        return True
    if number_fraction >= 0.5:
        markers = words.unique(maintain_order=True).head(_MAX_SUGGESTED_MARKERS).to_list()
        context.add_note(
            t"Column {name!r} mixes numbers with words such as {quote_cell(words[0])}, so it is "
            t"read as text. If they mean a missing value, pass {Option('na', markers)}."
        )
    return False


def _infer_temporal_types(
    samples: Mapping[str, pl.Series], context: ReaderContext
) -> dict[str, ColumnType]:
    """Return the types of the columns that hold dates or times of day."""
    columns = map_cells(functools.partial(mask_missing, na=context.na), list(samples.values()))
    types = {}
    others = {}
    for name, texts, parsed in zip(samples, columns, parse_dates(columns), strict=True):
        if 2 * parsed.valid_count > texts.count():
            types[name] = ColumnType("date")
        else:
            others[name] = texts
    columns = list(others.values())
    clock_counts = count_matches(_CLOCK_SHAPE, columns)
    for (name, texts), times, clock_count in zip(
        others.items(), map_cells(parse_times, columns), clock_counts, strict=True
    ):
        if 2 * times.count() > texts.count() and times.count() >= _MIN_TIME_FRACTION * clock_count:
            types[name] = ColumnType("time")
    return types


def _infer_text_type(name: str, cells: pl.Series, sample: pl.Series, has_codes: bool) -> ColumnType:
    code_length = 0
    if has_codes:
        codes = parse_text(cells.unique(), "nothing").drop_nulls()
        lengths = codes.str.len_bytes().unique()
        is_padded = codes.str.contains(r"^[0-9]{2,20}$").all() and codes.str.starts_with("0").any()
        code_length = lengths[0] if is_padded and len(lengths) == 1 else 0
    markers: PreservedMarkers = "NA" if is_na_a_level(name, sample.to_list()) else "nothing"
    return ColumnType("text", preserved_markers=markers, code_length=code_length)


def _infer_string_types(
    columns: Mapping[str, pl.Series], text_names: Collection[str], context: ReaderContext
) -> tuple[dict[str, ColumnType], dict[str, ParsedNumbers]]:
    samples = {name: _sample_cells(cells, context) for name, cells in columns.items()}
    code_counts = dict(zip(columns, count_matches(_CODE, list(columns.values())), strict=True))
    digit_counts = count_matches(r"\d", list(samples.values()))
    names = [
        name
        for name, count in zip(columns, digit_counts, strict=True)
        if count and name not in text_names
    ]
    parsed_samples = parse_numbers([samples[name] for name in names], context.na)
    sample_numbers = dict(zip(names, parsed_samples, strict=True))
    non_numeric = {
        name: samples[name]
        for name, parsed in sample_numbers.items()
        if parsed.valid_count < len(parsed.invalid_rows)
    }
    hint_counts = count_matches(_DATE_OR_TIME_HINT, list(non_numeric.values()))
    temporal_candidates = {
        name: samples[name]
        for name, hint_count in zip(non_numeric, hint_counts, strict=True)
        if 2 * hint_count > len(sample_numbers[name].invalid_rows)
    }
    types = _infer_temporal_types(temporal_candidates, context)

    parsed_numbers = {}
    for name, parsed in sample_numbers.items():
        cells = columns[name]
        if name in types or not parsed.valid_count:
            continue
        if not (code_counts[name] and _holds_codes(name, cells, context)):
            if samples[name] is not cells:
                [parsed] = parse_numbers([cells], context.na)
            if _holds_numbers(name, cells, parsed, context):
                types[name] = ColumnType("number")
                parsed_numbers[name] = parsed
    for name in columns.keys() - types.keys():
        types[name] = _infer_text_type(name, columns[name], samples[name], code_counts[name] > 0)
    return types, parsed_numbers


def infer_schema(
    columns: Mapping[str, pl.Series], context: ReaderContext, text_names: Collection[str] = ()
) -> tuple[Schema, dict[str, ParsedNumbers]]:
    """Return the schema, and the numeric columns that conversion need not parse again.

    The columns in `text_names` are text whatever they hold.
    """
    types = {}
    strings = {}
    text_names = set(text_names)
    for name, cells in columns.items():
        kind = _get_declared_kind(cells)
        if cells.dtype in (pl.Categorical, pl.Enum):
            text_names.add(name)
            kind = None
        if kind is None:
            strings[name] = cells if cells.dtype == pl.String else cells.cast(pl.String)
        else:
            types[name] = ColumnType("text" if name in text_names and kind != "other" else kind)
    string_types, parsed_numbers = _infer_string_types(strings, text_names, context)
    types |= string_types
    schema = Schema(
        {name: types[name] for name in columns},
        context.dialect,
        na=context.na,
        encoding=context.encoding,
    )
    return schema, parsed_numbers
