"""Tell natural language, such as names, titles and sentences, from ids and codes."""

from typing import NamedTuple

import polars as pl

from nearkin.tables.names import split_words

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""Matches a character of a script that puts no spaces between words."""

_WORD = rf"{UNSPACED_LETTER}+|\b\p{{L}}[\p{{L}}\p{{M}}]+\b"
_CODE_NAME_WORDS = {"id", "uuid", "guid", "key", "index", "code", "sku", "ref", "hash", "token"}
_MAX_SAMPLE_SIZE = 1000
_MAX_SAMPLE_LENGTH = 500
_MIN_LETTER_FRACTION = 0.4
_MIN_FIXED_LENGTH_COUNT = 8  # fewer names can have equal lengths by chance
_LETTERS_PER_UNSPACED_WORD = 2


class TextProfile(NamedTuple):
    """Statistics of a string column. They do not depend on the order of its rows."""

    present_count: int
    distinct_count: int
    singleton_count: int
    """The number of values that occur once."""
    mean_word_count: float
    is_language: bool
    """False for ids and codes, such as "A-1043", "order 17" or a UUID."""


def _is_language(sample: pl.Series) -> bool:
    wordings = sample.str.extract_all(_WORD).list.join("")
    character_count = sample.str.count_matches(r"\w").sum()
    if wordings.str.len_chars().sum() <= _MIN_LETTER_FRACTION * float(character_count):
        return False
    if wordings.n_unique() == 1 < len(sample):  # a prefix and a number
        return False
    is_fixed_length = (
        len(sample) >= _MIN_FIXED_LENGTH_COUNT and sample.str.len_chars().n_unique() == 1
    )
    return not (is_fixed_length and sample.str.contains("^[!-~]+$").all())


def compute_text_profile(name: str | int, values: pl.Series) -> TextProfile:
    """Return the profile of the strings `values` in the column `name`."""
    counts = values.drop_nulls().rename("value").value_counts()
    if counts.is_empty():
        return TextProfile(0, 0, 0, 0.0, is_language=False)
    sample = counts.bottom_k(_MAX_SAMPLE_SIZE, by=pl.col("value").hash())["value"]
    sample = sample.str.head(_MAX_SAMPLE_LENGTH)
    spaced_count = sample.str.replace_all(UNSPACED_LETTER, "").str.count_matches(r"\S*\w\S*").sum()
    unspaced_count = float(sample.str.count_matches(UNSPACED_LETTER).sum())
    word_count = float(spaced_count) + unspaced_count / _LETTERS_PER_UNSPACED_WORD
    has_code_name = bool(_CODE_NAME_WORDS.intersection(split_words(name)[-1:]))
    return TextProfile(
        present_count=values.count(),
        distinct_count=len(counts),
        singleton_count=int((counts["count"] == 1).sum()),
        mean_word_count=word_count / len(sample),
        is_language=not has_code_name and _is_language(sample),
    )
