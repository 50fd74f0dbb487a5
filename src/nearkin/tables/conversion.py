"""Convert cells to typed values, batch by batch, and resolve the cells that are ambiguous."""

import dataclasses
import datetime
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import RecordBatch
from nearkin.tables.inference import is_convertible
from nearkin.tables.invalid_cells import InvalidCellLog
from nearkin.tables.messages import Option, Text, join_texts
from nearkin.tables.names import split_words
from nearkin.tables.parsing import dates
from nearkin.tables.parsing.numbers import (
    AMBIGUOUS,
    ANY_AMBIGUOUS,
    PROVES,
    ParsedNumbers,
    parse_numbers,
)
from nearkin.tables.parsing.stacking import create_columns, map_cells
from nearkin.tables.parsing.text import (
    format_cells,
    get_boolean_aliases,
    mask_missing,
    parse_text,
)
from nearkin.tables.schema import FRAME_DIALECT, Kind, Schema
from nearkin.utils.arrays import Floats, Ints

type Columns = dict[str, pl.Series]

_MARK_NAMES = {".": "point", ",": "comma"}
_BIRTH_WORDS = {"birth", "birthdate", "birthday", "born", "dob", "dateofbirth"}
_BOOLEAN_DIGITS = get_boolean_aliases(["0", "1"])


def _get_only(choices: set[str]) -> str:
    """Return the set's element if it has exactly one, else the empty string."""
    return next(iter(choices)) if len(choices) == 1 else ""


def _pad_codes(texts: pl.Series, code_length: int) -> pl.Series:
    """Restore the leading zeros that a spreadsheet dropped."""
    codes = pl.lit(texts).str.strip_suffix(".0")
    padded = pl.when(codes.str.contains("^[0-9]+$")).then(codes.str.zfill(code_length))
    return pl.select(padded.otherwise(texts)).to_series()


def _map_columns(function: Callable[[pl.Series], pl.Series], columns: Columns) -> Columns:
    return dict(zip(columns, map_cells(function, list(columns.values())), strict=True))


def _group_columns[Key](columns: Columns, get_key: Callable[[str], Key]) -> dict[Key, Columns]:
    """Group the columns by a parser's argument, so that one call parses each group."""
    groups: dict[Key, Columns] = defaultdict(dict)
    for name, cells in columns.items():
        groups[get_key(name)][name] = cells
    return groups


def _parse_serials(texts: pl.Series) -> pl.Series:
    return pl.Series(parse_numbers([texts])[0].values, nan_to_null=True)


class ColumnConverter:
    """Converts the batches of one table, and remembers the conventions that earlier ones proved.

    Parameters
    ----------
    schema : Schema
    headers : dict
        The table's name for each column of `schema` that it has.
    context : ReaderContext
    parsed_numbers : dict, optional
        From `infer_schema`, if `schema` was inferred from the first batch.
    """

    def __init__(
        self,
        schema: Schema,
        headers: Mapping[str, str],
        context: ReaderContext,
        parsed_numbers: Mapping[str, ParsedNumbers] | None = None,
    ) -> None:
        self._schema = schema
        self._headers = headers
        self._context = context
        self._is_inferred = parsed_numbers is not None
        self._parsed_numbers = dict(parsed_numbers or {})
        self._is_same_dialect = schema.dialect == context.dialect
        self._na = tuple(dict.fromkeys(schema.na + context.na))
        self._na_numbers = np.empty(0)
        if self._na:  # -999 is missing however it is written
            self._na_numbers = pl.Series(self._na).cast(pl.Float64, strict=False).to_numpy()
        self._invalid_cells = InvalidCellLog(context)
        self._proved_marks: dict[str, set[str]] = defaultdict(set)
        self._file_marks: set[str] = set()
        self._assumed_marks: dict[str, str] = {}
        self._proved_orders: dict[str, str] = {}
        self._assumed_orders: dict[str, str] = {}
        self._units: dict[str, str] = {}

    def get_schema(self) -> Schema:
        """Return the schema with the units and conventions that the table has shown so far."""
        columns = dict(self._schema.columns)
        for name, unit in self._units.items():
            columns[name] = dataclasses.replace(columns[name], unit=unit)
        orders = self._assumed_orders | self._proved_orders
        for name, column_type in columns.items():
            if column_type.kind == "date":
                columns[name] = dataclasses.replace(
                    column_type,
                    date_order=self._context.date_order or orders.get(name, ""),
                    max_year=self._context.max_year,
                )
        decimal_mark = self._context.decimal_mark or _get_only(self._file_marks)
        return dataclasses.replace(self._schema, columns=columns, decimal_mark=decimal_mark)

    def convert_columns(
        self, batches: Iterable[RecordBatch]
    ) -> Iterator[tuple[RecordBatch, Columns]]:
        """Yield each batch with its converted columns.

        After an invalid cell nothing more is yielded, but the remaining batches are still checked,
        so that the error lists every invalid cell.
        """
        later_error = None
        try:
            for batch in batches:
                columns = self._convert_batch(batch)
                if self._context.invalid_as_na:
                    self._invalid_cells.flush_as_notes()
                if not self._invalid_cells:
                    yield batch, columns
        except TableError as error:
            if not self._invalid_cells or self._context.invalid_as_na:
                raise
            later_error = error
        if self._invalid_cells:
            raise self._invalid_cells.create_error(
                suggests_text=self._is_inferred, later_error=later_error
            )

    def _convert_batch(self, batch: RecordBatch) -> Columns:
        self._batch = batch
        columns: Columns = {}
        texts: dict[Kind, Columns] = defaultdict(dict)
        for name, header in self._headers.items():
            kind = self._schema.columns[name].kind
            cells = batch.columns[header]
            self._check_formulas(name)
            if (values := self._convert_typed(name, kind, cells)) is not None:
                columns[name] = values
            else:
                texts[kind][name] = (
                    cells if cells.dtype == pl.String else format_cells(cells.alias(""))
                )
        columns |= self._convert_text(texts["text"])
        columns |= self._convert_times(self._mask_missing(texts["time"]))
        # All columns are parsed before any is resolved, since one can prove another's convention.
        numbers = self._parse_numbers(texts["number"])
        calendars = self._parse_dates(self._mask_missing(texts["date"]))
        arrays = [self._resolve_numbers(name, parsed) for name, parsed in numbers.items()]
        columns.update(zip(numbers, create_columns(arrays), strict=True))
        timestamps = [self._resolve_dates(name, parsed) for name, parsed in calendars.items()]
        columns.update(zip(calendars, create_columns(timestamps), strict=True))
        return {name: columns[name] for name in self._headers}

    def _mask_missing(self, columns: Columns) -> Columns:
        return _map_columns(functools.partial(mask_missing, na=self._na), columns)

    # Errors

    def _create_error(self, name: str, row_index: int, reason: Text) -> TableError:
        header = self._headers[name]
        cell = self._batch.columns[header][int(row_index)]
        line = int(self._batch.lines[row_index])
        return self._context.create_cell_error(line, header, cell, reason)

    def _report_invalid(
        self, name: str, rows: Ints | pl.Series, reason: Text, *, may_be_marker: bool = True
    ) -> None:
        if len(rows):
            header = self._headers[name]
            cells = format_cells(self._batch.columns[header].alias("").gather(rows))
            lines = self._batch.lines[np.asarray(rows)]
            self._invalid_cells.add(header, cells, lines, reason, may_be_marker=may_be_marker)

    def _check_formulas(self, name: str) -> None:
        header = self._headers[name]
        if (is_unevaluated := self._batch.unevaluated_masks.get(header)) is None:
            return
        if len(lines := self._batch.lines[is_unevaluated]):
            reason = "a formula without a saved value (save the workbook in a spreadsheet program)"
            cells = pl.repeat("=...", len(lines), eager=True)
            self._invalid_cells.add(header, cells, lines, reason, may_be_marker=False)

    # Columns that need no parsing, text, and times of day

    def _convert_typed(self, name: str, kind: Kind, cells: pl.Series) -> pl.Series | None:
        """Convert a column whose dtype already is of this kind; else return None."""
        dtype = cells.dtype
        if kind == "other":
            return cells
        if dtype == pl.String:
            return None
        if kind == "number" and (dtype.is_numeric() or dtype == pl.Boolean):
            values = cells if dtype == pl.Float64 else cells.cast(pl.Float64)
            if not self._na and math.isfinite(values.sum()):
                return values
            numbers = self._mask_na_numbers(values.to_numpy())
            is_infinite = np.isinf(numbers)
            self._report_invalid(name, np.flatnonzero(is_infinite), "not a finite number")
            return pl.Series(np.where(is_infinite, np.nan, numbers), nan_to_null=True)
        cells = cells.alias("")
        if kind == "number" and dtype == pl.Duration:
            return cells.dt.total_microseconds() / dates.MICROSECONDS_PER_DAY
        if kind in ("date", "time") and isinstance(dtype, pl.Datetime):
            local_times = cells.dt.replace_time_zone(None) if dtype.time_zone else cells
            return self._cast_dates(name, local_times) if kind == "date" else local_times.dt.time()
        if kind == "date" and dtype == pl.Date:
            return self._cast_dates(name, cells)
        if kind == "time" and dtype == pl.Time:
            return cells
        if not is_convertible(dtype):
            raise TableError(
                f"Column {name!r} of {self._context.source_name} holds {dtype} values. "
                "Give each part a column, or ignore it."
            )
        return None

    def _cast_dates(self, name: str, cells: pl.Series) -> pl.Series:
        timestamps = cells.cast(dates.TIMESTAMP, strict=False)
        if timestamps.null_count() > cells.null_count():
            rows = (timestamps.is_null() & cells.is_not_null()).arg_true()
            ticks = cells.to_physical().gather(rows).cast(pl.String)
            lines = self._batch.lines[rows.to_numpy()]
            self._invalid_cells.add(
                name, ticks, lines, "out of range for a date", may_be_marker=False
            )
        return timestamps

    def _convert_text(self, columns: Columns) -> Columns:
        types = self._schema.columns
        converted: Columns = {}
        groups = _group_columns(columns, lambda name: types[name].preserved_markers)
        for markers, group in groups.items():
            parse = functools.partial(parse_text, preserved_markers=markers, na=self._na)
            for name, texts in _map_columns(parse, group).items():
                code_length = types[name].code_length
                converted[name] = _pad_codes(texts, code_length) if code_length else texts
        return converted

    def _convert_times(self, columns: Columns) -> Columns:
        converted = _map_columns(dates.parse_times, columns)
        for name, texts in columns.items():
            if converted[name].null_count() == texts.null_count():
                continue
            if not self._is_inferred:
                serials = dates.convert_serial_times(_parse_serials(texts))
                converted[name] = converted[name].fill_null(serials)
            is_invalid = texts.is_not_null() & converted[name].is_null()
            self._report_invalid(name, is_invalid.arg_true(), "not a time of day")
        return converted

    # Numbers

    def _mask_na_numbers(self, values: Floats) -> Floats:
        return np.where(np.isin(values, self._na_numbers), np.nan, values) if self._na else values

    def _is_point_known(self, name: str) -> bool:
        mark = self._context.decimal_mark or _get_only(self._proved_marks[name])
        return mark == "." and self._assumed_marks.get(name, ".") == "."

    def _parse_numbers(self, columns: Columns) -> dict[str, ParsedNumbers]:
        results = self._parsed_numbers
        self._parsed_numbers = {}
        unparsed = {name: cells for name, cells in columns.items() if name not in results}
        for is_point_known, group in _group_columns(unparsed, self._is_point_known).items():
            parsed_group = parse_numbers([*group.values()], self._na, is_point_known=is_point_known)
            results.update(zip(group, parsed_group, strict=True))

        for name, cells in columns.items():
            parsed = results[name]
            if len(parsed.invalid_rows):
                self._handle_non_numbers(name, cells, parsed)
            self._check_unit(name, parsed)
            if (is_typed := self._batch.typed_masks.get(self._headers[name])) is not None:
                parsed.mark_flags[is_typed] = 0
            flags = np.bitwise_or.reduce(parsed.mark_flags)
            marks = {mark for mark, flag in PROVES.items() if flags & flag}
            self._proved_marks[name] |= marks
            self._file_marks |= marks
        return {name: results[name] for name in columns}

    def _handle_non_numbers(self, name: str, cells: pl.Series, parsed: ParsedNumbers) -> None:
        """Read true and false as 1 and 0 in a binary column, and report all else as invalid."""
        words = mask_missing(cells.alias("").gather(parsed.invalid_rows), ()).str.to_lowercase()
        is_binary = np.isin(parsed.values[~np.isnan(parsed.values)], (0, 1)).all()
        if is_binary and words.is_in(list(_BOOLEAN_DIGITS)).all():
            digits = words.replace(_BOOLEAN_DIGITS)
            parsed.values[parsed.invalid_rows] = digits.cast(pl.Float64).to_numpy()
        elif parsed.unit:
            reason = f"not a number in {parsed.unit!r} like the others"
            self._report_invalid(name, parsed.invalid_rows, reason)
        else:
            self._report_invalid(name, parsed.invalid_rows, "not a finite number")

    def _check_unit(self, name: str, parsed: ParsedNumbers) -> None:
        schema_unit = self._schema.columns[name].unit
        if not parsed.unit:
            is_workbook = self._headers[name] in self._batch.typed_masks
            if schema_unit == "%" and not is_workbook and (np.abs(parsed.values) > 1).any():
                reason = "which held percentages before. Write it with a % sign, or as a fraction."
                raise self._create_error(name, int((np.abs(parsed.values) > 1).argmax()), reason)
            return
        expected_unit = self._units.setdefault(name, schema_unit or parsed.unit)
        if parsed.unit != expected_unit:
            reason = f"whose unit was {expected_unit!r} before. Convert the column."
            raise self._create_error(name, int(np.isnan(parsed.values).argmin()), reason)
        if parsed.unit == "%" != schema_unit:
            self._context.add_note(f"Column {name!r} is read as fractions, so 45% is 0.45.")
        elif parsed.unit != schema_unit:
            self._context.add_note(
                f"Column {name!r} is read as numbers, without the {parsed.unit!r}."
            )

    def _choose_decimal_mark(self, name: str, has_ambiguous_comma: bool) -> str:
        """Return the decimal mark for a column's ambiguous cells, or "" if nothing decides it."""
        if self._context.decimal_mark or self._proved_marks[name]:
            return self._context.decimal_mark or _get_only(self._proved_marks[name])
        remembered = self._schema.decimal_mark if self._is_same_dialect else ""
        # Programs that delimit with commas write a decimal point, and no thousands separator.
        if self._context.dialect in (",", FRAME_DIALECT) and not has_ambiguous_comma:
            if self._file_marks == {","}:
                return "," if remembered == "," else ""
            return "." if self._file_marks else remembered or "."
        return _get_only(self._file_marks) if self._file_marks else remembered

    def _resolve_numbers(self, name: str, parsed: ParsedNumbers) -> Floats:
        assumed = self._assumed_marks.get(name)
        if assumed and not self._context.decimal_mark:
            for mark in self._proved_marks[name] - {assumed}:
                raise self._create_error(
                    name,
                    int((parsed.mark_flags == PROVES[mark]).argmax()),
                    t"where earlier numbers were read with a decimal {_MARK_NAMES[assumed]}. "
                    t"Set the {Option('decimal')} option.",
                )
        values = parsed.values
        flags = int(np.bitwise_or.reduce(parsed.mark_flags))
        if flags & ANY_AMBIGUOUS:
            mark = self._choose_decimal_mark(name, bool(flags & AMBIGUOUS[","]))
            if not mark or mark != self._assumed_marks.setdefault(name, mark):
                row_index = int(np.flatnonzero(parsed.mark_flags & ANY_AMBIGUOUS)[0])
                raise self._create_error(
                    name,
                    row_index,
                    t"which can mean {values[row_index]:g} or {1000 * values[row_index]:.0f}. Name "
                    t"the decimal mark with {Option('decimal', 'point')} or "
                    t"{Option('decimal', 'comma')}.",
                )
            if flags & ANY_AMBIGUOUS != AMBIGUOUS[mark]:
                values = parsed.apply_decimal_mark(mark)
        values = self._mask_na_numbers(values)
        return values / 100 if parsed.unit == "%" else values

    # Dates

    def _get_max_year(self, name: str) -> int | None:
        return self._context.max_year or self._schema.columns[name].max_year

    def _parse_dates(self, columns: Columns) -> dict[str, dates.ParsedDates]:
        results: dict[str, dates.ParsedDates] = {}
        for max_year, group in _group_columns(columns, self._get_max_year).items():
            parsed_group = dates.parse_dates([*group.values()], max_year or dates.DEFAULT_MAX_YEAR)
            results.update(zip(group, parsed_group, strict=True))
        for name, texts in columns.items():
            if not self._is_inferred:
                results[name] = self._add_serial_dates(name, texts, results[name])
            self._report_invalid(name, results[name].find_invalid_rows(), "not a date")
            if order := _get_only(set(results[name].find_likely_orders())):
                self._proved_orders.setdefault(name, order)
        return results

    def _add_serial_dates(
        self, name: str, texts: pl.Series, parsed: dates.ParsedDates
    ) -> dates.ParsedDates:
        if not len(rows := parsed.find_invalid_rows()):
            return parsed
        serials = dates.convert_serial_dates(_parse_serials(texts.gather(rows)))
        if serials.count():
            self._context.add_note(f"Column {name!r} has plain numbers, which are read as dates.")
        timestamps = parsed.timestamps.copy()
        timestamps[:, rows] = serials.to_numpy()
        return dataclasses.replace(parsed, timestamps=timestamps)

    def _resolve_dates(self, name: str, parsed: dates.ParsedDates) -> dates.Timestamps:
        order = self._choose_date_order(name, parsed)
        timestamps = parsed.get_timestamps(order)
        if parsed.counts[order] < parsed.valid_count:
            rows = np.flatnonzero(np.isnat(timestamps) & parsed.is_valid)
            reason = t"not a date in the order {order} (which the {Option('dates')} option sets)"
            self._report_invalid(name, rows, reason, may_be_marker=False)
        if parsed.has_two_digit_years and self._get_max_year(name) is None:
            self._check_century(name, timestamps)
        return timestamps

    def _choose_date_order(self, name: str, parsed: dates.ParsedDates) -> str:
        possible = parsed.find_possible_orders()
        remembered = self._schema.columns[name].date_order if self._is_same_dialect else ""
        order = self._context.date_order or self._assumed_orders.get(name)
        if not order and remembered == "ymd" and "ymd" in possible:
            order = "ymd"
        order = order or self._proved_orders.get(name)
        if order:
            return self._assumed_orders.setdefault(name, order)

        likely = parsed.find_likely_orders()
        rivals = [
            other for other in likely[1:] if len(parsed.find_differing_rows(likely[0], other))
        ]
        if likely and not rivals:
            return likely[0]
        if parsed.separator == ".":
            order = "dmy"
            if rivals and order != remembered and order not in self._proved_orders.values():
                self._context.add_note(
                    t"Column {name!r} has dates such as 01.02.2024, which are read day first. If "
                    t"the month is first, pass {Option('dates', 'mdy')}."
                )
        order = order or _get_only(set(self._proved_orders.values())) or remembered
        if not order and not possible:
            order = max(parsed.counts, key=lambda candidate: parsed.counts[candidate])
        if not order:
            row_index = parsed.find_differing_rows(likely[0], rivals[0])[0]
            first = parsed.get_timestamps(likely[0])[row_index].item()
            second = parsed.get_timestamps(rivals[0])[row_index].item()
            options = join_texts(" or ", (Option("dates", other) for other in likely))
            raise self._create_error(
                name,
                row_index,
                t"which can mean {first:%d %B %Y} or {second:%d %B %Y}. "
                t"Name the order with {options}.",
            )
        return self._assumed_orders.setdefault(name, order)

    def _check_century(self, name: str, timestamps: dates.Timestamps) -> None:
        """Report the default century of two-digit years, and refuse it where it is implausible."""
        now = datetime.datetime.now()
        remedy = (
            t"Name the latest year that two digits can mean, as in {Option('max_year', now.year)}."
        )
        if (row_index := dates.find_century_split(timestamps)) is not None:
            reason = "where two-digit years are in both the 40s and the 50s, of either century."
            raise self._create_error(name, row_index, t"{reason} {remedy}")
        is_birth_date = self._is_inferred and _BIRTH_WORDS.intersection(split_words(name))
        if is_birth_date and len(future_rows := np.flatnonzero(timestamps > np.datetime64(now))):
            reason = f"which would be a birth in {timestamps[future_rows[0]].item().year}."
            raise self._create_error(name, future_rows[0], t"{reason} {remedy}")
        self._context.add_note(
            t"Column {name!r} has two-digit years, read as {dates.DEFAULT_MAX_YEAR - 99} to "
            t"{dates.DEFAULT_MAX_YEAR}. The {Option('max_year')} option changes that range."
        )
