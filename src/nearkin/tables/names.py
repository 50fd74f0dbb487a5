"""Normalization and matching of column names."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nearkin.tables.formatting import format_list

PADDING = " \t\r\n\0\x1a\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"
"""The characters that are trimmed from names and cells."""

_SYNONYMS = {"lat": "latitude", "lon": "longitude", "lng": "longitude", "long": "longitude"}
_MAX_LISTED_NAMES = 12


def split_words(name: str | int) -> list[str]:
    """Return the lowercase words of a name in any style: pickupLat, pickup_lat or Pickup Lat."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def suggest_name(name: str | int, candidates: Iterable[str | int]) -> str:
    """Return " Did you mean ...?" with the closest candidate, or "" if none is close."""
    matches = difflib.get_close_matches(str(name), list(map(str, candidates)), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def normalize_name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).strip(PADDING).split())


def get_default_name(column_index: int) -> str:
    return f"unnamed_{column_index}"


def is_unnamed_index(name: str) -> bool:
    """Return whether `name` is one under which pandas stores an index that has no name."""
    return name.startswith("__index_level_")


def escape_name(name: str, column_index: int) -> str:
    """Return a column name that Polars takes neither for a pattern nor for an absent name."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return f"{name}_" if is_pattern else name or get_default_name(column_index)


def get_name_key(name: str) -> str:
    """Return the form in which names are compared: without case, quotes and word separators."""
    key = re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", name).casefold()).strip("'")
    return _SYNONYMS.get(key, key) or name


def match_names(expected_names: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Map each expected name to itself if it is in `names`, else to the only one with its key."""
    expected_names = list(expected_names)
    available = set(names)
    if available.issuperset(expected_names):
        return {name: name for name in expected_names}
    names_by_key = defaultdict(list)
    for name in available.difference(expected_names):
        names_by_key[get_name_key(name)].append(name)
    matches = {}
    for name in expected_names:
        if name in available:
            matches[name] = name
        elif len(names_by_key[get_name_key(name)]) == 1:
            matches[name] = names_by_key[get_name_key(name)].pop()
    return matches


def describe_absent_column(
    name: str, names: Sequence[str], source_name: str, candidates: Sequence[str] | None = None
) -> str:
    """Return the error message for a column that is not in `names`."""
    suggestion = suggest_name(name, names if candidates is None else candidates)
    listing = format_list(list(map(repr, names)), _MAX_LISTED_NAMES)
    return f"No column of {source_name} is called {name!r}.{suggestion} The columns are {listing}."
