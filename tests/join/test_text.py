import uuid

import numpy as np
import polars as pl
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_distances

import nearkin as nk
from nearkin.tables.errors import TableError

SHOPS = ["Acme Hardware Ltd", "Baker Street Books", "Café Zürich", "O'Neill & Sons", "Delta Tools"]
MISSPELLED_SHOPS = [
    "ACME hardwre",
    "Books, Baker St.",
    "cafe zurich",
    "ONeil and Sons",
    "delta-tool",
]


def run_join(*tables, k=1, **options):
    notes = []
    pairs = pl.concat(nk.nearest_rows(*tables, k=k, notify=notes.append, **options))
    return pairs, "\n".join(notes)


def generate_names(rng, count):
    syllables = ["an", "ber", "cho", "dil", "e", "fo", "gus", "hy"]
    return [
        " ".join("".join(rng.choice(syllables, rng.integers(2, 4))) for _ in range(2))
        for _ in range(count)
    ]


def compute_expected_distances(queries, stored):
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), sublinear_tf=True)
    vectorizer.fit(stored)
    vectorizer.idf_ = vectorizer.idf_**1.5
    return cosine_distances(vectorizer.transform(queries), vectorizer.transform(stored))


@pytest.mark.parametrize("options", [{}, {"recall": 0.9}])
def test_self_join_matches_tfidf_cosine_distances(rng, options, monkeypatch):
    monkeypatch.setattr("nearkin.tables.ngrams._MAX_BATCH_LENGTH", 300)
    names = generate_names(rng, 120)
    pairs, notes = run_join({"name": names}, k=3, **options)
    expected = compute_expected_distances(names, names) + np.diag(np.full(120, np.inf))
    np.testing.assert_allclose(pairs["distance"], np.sort(expected)[:, :3].ravel(), atol=1e-5)
    assert "character trigrams of name" in notes


def test_other_columns_add_weighted_squared_differences(rng):
    names = generate_names(rng, 60)
    prices = rng.normal(size=60)
    pairs, notes = run_join({"name": names, "price": prices})
    expected = compute_expected_distances(names, names) + np.diag(np.full(60, np.inf))
    expected += 0.015 * np.subtract.outer(prices, prices) ** 2 / prices.var()
    np.testing.assert_allclose(pairs["distance"], expected.min(axis=1), atol=1e-5)
    assert "with less weight, by price" in notes


@pytest.mark.parametrize(
    ("queries", "stored"),
    [
        (MISSPELLED_SHOPS, SHOPS),
        (["北京大學", "上海交大", "东京塔"], ["北京大学", "上海交通大学", "东京铁塔"]),
        (["Иванов Петр", "Сидорова"], ["Пётр Иванов", "Анна Сидорова"]),
        (["नमस्ते दुनिया", "भारतीय रेलवे"], ["नमस्ते", "भारतीय रेल"]),
    ],
)
def test_variants_match_in_any_script(queries, stored):
    pairs, _ = run_join({"name": queries}, {"name": stored}, id="name")
    assert pairs["neighbor"].to_list() == stored
    assert pairs["distance"].max() < 0.9


def test_words_match_across_text_columns():
    stored = {"first": ["Maria", "John", "Wei"], "last": ["Lopez", "Carter", "Zhang"]}
    pairs, _ = run_join({"first": ["Zhang"], "last": ["Wei"]}, stored)
    assert pairs["neighbor"].to_list() == [3]
    assert pairs["distance"][0] == pytest.approx(0, abs=1e-6)


def test_empty_long_and_unseen_texts():
    queries = {"name": [None, "...", "Delta Tools " * 100_000, "qqq"]}
    pairs, notes = run_join(queries, {"name": SHOPS})
    assert pairs["id"].to_list() == [3, 4]
    assert pairs["neighbor"][0] == 5
    assert pairs["distance"][1] == pytest.approx(1)
    assert "Rows excluded for missing values in the compared columns: 2" in notes


def test_row_without_text_is_not_nearer_than_weak_match():
    stored = {"name": [None, *SHOPS], "price": [1.5] * 5 + [2.5]}
    pairs, _ = run_join({"name": ["Acme Paint Supplies"], "price": [1.5]}, stored)
    assert pairs["neighbor"].to_list() == [2]


@pytest.mark.parametrize(
    "create_code",
    [
        "P{:04}".format,
        "order {}".format,
        "AB {0} CD {0} 77".format,
        lambda index: str(uuid.uuid5(uuid.NAMESPACE_DNS, str(index))),
    ],
)
def test_codes_are_compared_as_text_only_on_request(rng, create_code):
    table = {"item": list(map(create_code, range(1000, 1040))), "price": rng.random(40)}
    assert "'item' is left out, since it looks like an id" in run_join(table)[1]
    assert "trigrams of item" in run_join(table, roles={"item": "text"})[1]


@pytest.mark.parametrize(
    ("names", "options"),
    [(["lat", "lon"], {}), (["a", "b"], {"metric": "gower"}), (["a", "b", "c", "d"], {})],
)
def test_text_is_left_out_where_other_columns_are_the_subject(rng, names, options):
    numbers = pl.DataFrame(rng.random((5, len(names))), names)
    pairs, notes = run_join(numbers.with_columns(name=pl.Series(SHOPS)), **options)
    assert pairs.equals(run_join(numbers, **options)[0])
    assert "roles={'name': 'text'} includes it" in notes


def test_text_rejects_metric_without_sparse_search():
    with pytest.raises(TableError, match="metric='gower' cannot compare the text in 'name'"):
        run_join({"name": SHOPS}, metric="gower")


def test_cluster_join_equals_local_join(rng, tmp_path):
    distributed = pytest.importorskip("distributed")
    for index in range(2):
        pl.DataFrame({"name": generate_names(rng, 30)}).write_parquet(tmp_path / f"{index}.parquet")
    with distributed.LocalCluster(
        n_workers=2, processes=False, dashboard_address="127.0.0.1:0"
    ) as cluster:
        for tables in ([tmp_path], [{"name": generate_names(rng, 5)}, tmp_path]):
            remote_pairs, _ = run_join(*tables, scheduler=cluster.scheduler_address)
            assert remote_pairs.equals(run_join(*tables)[0])
