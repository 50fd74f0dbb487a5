"""Text cells: missing-value markers, and which spellings are the same category."""

import re
from collections.abc import Collection, Iterable, Sequence

import polars as pl

from nearkin.tables.names import PADDING, split_words
from nearkin.tables.schema import PreservedMarkers

_MISSING_IN_TEXT = (
    *("", "?", "N/A", "n/a", "N/a", "n.a.", "N.A.", "#N/A", "#NA", "<NA>", "\\N"),
    *("NaN", "nan", "NULL", "null", "(null)", "NaT"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#NV"),
)
_MISSING_IN_VALUES = (
    "na",
    "n.a",
    "none",
    "nil",
    "missing",
    "-",
    "--",
    ".",
    "..",
    "\u2013",
    "\u2014",
)
MISSING_MARKERS = frozenset(map(str.lower, _MISSING_IN_TEXT + _MISSING_IN_VALUES))
"""Missing among numbers or dates, in any case. Among words, "none" and "-" are values."""
_TEXT_MARKERS: dict[PreservedMarkers, tuple[str, ...]] = {
    "nothing": (*_MISSING_IN_TEXT, "NA", "na"),
    "NA": _MISSING_IN_TEXT,
    "all": ("",),
}
BOOLEAN_SPELLINGS = (
    ("false", "true"),
    ("0", "1"),
    ("0.0", "1.0"),
    ("no", "yes"),
    ("f", "t"),
    ("n", "y"),
)
FORMULA_START = r"\s*[=+@\-\uff1d\uff0b\uff20\uff0d]"

_REGION_WORDS = {"country", "nation", "nationality", "iso", "iso2", "continent", "region"}
_SALES_REGIONS = {"emea", "apac", "latam"}
_TWO_LETTER_CODE = re.compile("(?!no|ja|si|ok)[a-z]{2}")
_ALLELE_PAIRS = re.compile(r"(?:([a-z])[/|]?\1 ?)+")
_MIN_COMMON_SPELLING_FRACTION = 0.05  # of one value's rows
_MIN_CONSISTENT_ROWS = 10  # with fewer, a value may have a single spelling by chance


def _is_ascii(texts: pl.Series) -> bool:
    return texts.str.len_bytes().sum() == texts.str.len_chars().sum()


def trim_cells(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars(PADDING)


def set_null(cells: pl.Series, mask: pl.Series) -> pl.Series:
    return cells.set(mask.fill_null(False), None) if mask.any() else cells


def format_cells(cells: pl.Series) -> pl.Series:
    """Return cells of any scalar dtype as strings, in which 1 and 1.0 are equal."""
    dtype = cells.dtype
    if dtype == pl.String:
        return cells
    if dtype.is_float():
        texts = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return texts.replace("-0", "0")
    if dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String)


def mask_missing(cells: pl.Series, na: Sequence[str]) -> pl.Series:
    """Trim the cells of a column of numbers, dates or times, and set the missing ones to null."""
    texts = trim_cells(cells)
    if not na and texts.str.contains(r"^[-+]?[0-9]").all():
        return texts
    markers = [*MISSING_MARKERS, *map(str.lower, na)]
    return set_null(texts, texts.str.to_lowercase().is_in(markers))


def parse_text(
    cells: pl.Series, preserved_markers: PreservedMarkers, na: Sequence[str] = ()
) -> pl.Series:
    """Trim and normalize the cells of a text column, and set the missing ones to null."""
    texts = trim_cells(cells)
    if texts.str.starts_with('="').any():  # exports write ="007" to preserve leading zeros
        texts = texts.str.replace('^="([0-9]+)"$', "$1")
    if not _is_ascii(texts):
        texts = texts.str.normalize("NFC").str.replace_all("[\u00a0\u202f]", " ")
    return set_null(texts, texts.is_in([*_TEXT_MARKERS[preserved_markers], *na]))


def normalize_levels(texts: pl.Series) -> pl.Series:
    """Remove padding, a final period and compatibility characters."""
    texts = trim_cells(texts if _is_ascii(texts) else texts.str.normalize("NFKC"))
    if texts.str.ends_with(".").any():
        texts = texts.str.replace(r"(\p{L}{2})\.$", "$1")
    return set_null(texts, texts == "")


def fold_case(texts: pl.Series) -> pl.Series:
    """Return the form in which categories are compared, unless their case is significant."""
    return normalize_levels(texts).str.to_lowercase()


def is_case_significant(texts: pl.Series) -> bool:
    """Return whether letter case distinguishes values, as in AA, Aa and aa, or CO, Co and Ni.

    Some value must have several common spellings. Inconsistent typing causes those too, but in
    longer words, or in all values alike.
    """
    if not fold_case(texts.unique()).is_duplicated().any():
        return False
    counts = texts.drop_nulls().rename("spelling").value_counts()
    counts = counts.with_columns(normalize_levels(counts["spelling"])).drop_nulls()
    counts = counts.group_by("spelling").sum()
    count = pl.col("count")
    is_common = (count > 1) & (count >= _MIN_COMMON_SPELLING_FRACTION * count.sum())
    values = counts.group_by(value=pl.col("spelling").str.to_lowercase()).agg(
        spelling_count=is_common.sum(), row_count=count.sum()
    )
    varying = values.filter(pl.col("spelling_count") > 1)
    if varying.is_empty():
        return False
    if len(values) == 1 or any(map(_ALLELE_PAIRS.fullmatch, varying["value"])):
        return True
    consistent = values.filter(
        pl.col("spelling_count") == 1, pl.col("row_count") >= _MIN_CONSISTENT_ROWS
    )
    return len(consistent) >= len(varying) and bool((values["value"].str.len_chars() <= 2).all())


def is_na_a_level(name: str, cells: Iterable[str | None]) -> bool:
    """Return whether NA would be a code like the others, such as Namibia or North America."""
    spellings = {cell.strip(PADDING) for cell in set(cells) if cell}
    levels = set(map(str.lower, spellings.difference(_TEXT_MARKERS["nothing"])))
    code_count = sum(len(level) == 2 and bool(_TWO_LETTER_CODE.match(level)) for level in levels)
    if 2 * code_count > len(levels) or not _SALES_REGIONS.isdisjoint(levels):
        return True
    return max(map(len, levels), default=0) <= 3 and not _REGION_WORDS.isdisjoint(split_words(name))


def get_boolean_aliases(levels: Collection[str | None]) -> dict[str, str]:
    """If lowercase `levels` are boolean, map the other spellings of true and false to them."""
    for pair in BOOLEAN_SPELLINGS:
        if 0 < len(levels) <= 2 and set(levels).issubset(pair):
            return {
                alias: level
                for spellings in BOOLEAN_SPELLINGS
                for alias, level in zip(spellings, pair, strict=True)
            }
    return {}


def unify_spelling(labels: pl.Series, known_labels: Iterable[str] = ()) -> pl.Series:
    """Respell equivalent labels as in `known_labels`, or else in their most frequent spelling."""
    known = pl.Series("label", list(known_labels), pl.String)
    counts = labels.drop_nulls().rename("label").value_counts()
    spellings = pl.concat([known, counts.sort("count", "label", descending=True)["label"]])
    keys = fold_case(spellings)
    if aliases := get_boolean_aliases(keys.head(len(known)).to_list()):
        keys = keys.replace(aliases)
    replacements = (
        pl.DataFrame({"label": spellings, "key": keys})
        .with_columns(canonical=pl.col("label").first().over("key"))
        .filter(pl.col("label") != pl.col("canonical"), ~pl.col("label").is_in(known.implode()))
    )
    if replacements.is_empty():
        return labels
    return labels.replace(replacements["label"], replacements["canonical"])
