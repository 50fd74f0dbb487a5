import itertools

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from nearkin.tables.ngrams import (
    HASH_SIZE,
    TermWeights,
    count_terms,
    normalize_texts,
    tokenize_texts,
)
from nearkin.tables.text_column import TextColumn
from tests.samples import generate_messages


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Crème BRÛLÉE, $5!", ["creme", "brulee", "$", "5"]),
        ("\uff21\uff22 \U0001f600", ["ab", "\U0001f600"]),
        ("東京大学 in 京", ["東京", "大学", "in", "京", "京大"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("안녕 세상", ["안녕", "세상"]),
        (None, []),
    ],
)
def test_tokenize_texts_splits_any_script(text, expected):
    texts = normalize_texts(pl.Series([text], dtype=pl.String))
    assert tokenize_texts(texts).to_list() == [expected]


def test_term_weights_match_scikit_learn(monkeypatch):
    monkeypatch.setattr("nearkin.tables.ngrams._MAX_BATCH_LENGTH", 200)
    texts = ["", *generate_messages(30)[0], ""]

    def list_words_and_pairs(text):
        words = text.split()
        return words + [f"{first}+{second}" for first, second in itertools.pairwise(words)]

    options = {"n_features": HASH_SIZE, "alternate_sign": False, "norm": None}
    words = HashingVectorizer(analyzer=list_words_and_pairs, **options)
    trigrams = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), **options)
    expected_counts = sparse.hstack([words.transform(texts), trigrams.transform(texts)], "csr")
    counts = count_terms(pl.Series(texts))
    assert (counts != expected_counts).nnz == 0
    expected = (
        TfidfTransformer(sublinear_tf=True).fit(expected_counts[:9]).transform(expected_counts)
    )
    assert abs(TermWeights.fit(counts[:9]).apply(counts) - expected).max() < 1e-6


def test_hashes_are_those_in_model_files():
    column = TextColumn.from_values(0, pl.Series(["Ab c"]))
    assert column.hashes.tolist() == [141242283720775]
    assert column.get_counts().indices.tolist() == [
        10401,
        549906,
        862625,
        1582991,
        1913684,
        1922686,
    ]


def test_text_column_extends_and_subsets_cached_counts():
    texts = pl.Series(generate_messages(9)[0])
    column = TextColumn.from_values(0, texts[:3])
    column.get_counts()
    for start in (3, 6):
        column = column.with_rows(TextColumn.from_values(0, texts[start : start + 3]))
    assert (column.get_counts() != count_terms(texts)).nnz == 0
    indices = np.array([7, 0])
    assert (column.take(indices).get_counts() != count_terms(texts[indices])).nnz == 0
