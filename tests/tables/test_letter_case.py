"""Letter case is ignored where it is inconsistent typing, and kept where it is significant."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.auto.estimators import get_auto_model
from nearkin.join.search import nearest_rows
from nearkin.tables.parsing.text import is_case_significant, unify_spelling


def create_frame(spellings, count=90):
    """Return a frame in which each spelling has one class."""
    kinds = np.arange(count) % len(spellings)
    noise = np.random.default_rng(0).normal(size=count)
    return pl.DataFrame({"gene": np.array(spellings)[kinds], "noise": noise, "kind": kinds})


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"AA": 60, "Aa": 30, "aa": 4}, True),
        ({"AaBb": 20, "AABB": 20, "aabb": 20, "unknown": 9}, True),
        ({"CO": 20, "Co": 20, "Ni": 20}, True),
        ({"Polish": 20, "polish": 20}, True),
        ({"Male": 20, "male": 20, "Female": 20}, False),
        ({"M": 20, "m": 20, "F": 20, "f": 20}, False),
        ({"No": 20, "no": 20, "Yes": 20}, False),
        ({"AA": 90, "aa": 1, "UA": 50}, False),
        ({"AA": 20, " AA": 20, None: 5}, False),
        ({None: 5}, False),
    ],
)
def test_is_case_significant(counts, expected):
    cells = [cell for cell, count in counts.items() for _ in range(count)]
    assert is_case_significant(pl.Series(cells, dtype=pl.String)) is expected


def test_genotypes_stay_distinct_by_default():
    genes = create_frame(["AA", "Aa", "aa"])
    with pytest.warns(UserWarning, match="'gene'.* kept apart"):
        model = nk.TableModel.fit(genes, "kind")
    assert model.predict(genes[:6])["prediction"].to_list() == [0, 1, 2] * 2
    with pytest.warns(UserWarning, match="'gene'.* kept apart"):
        model = nk.TableModel.fit(genes.filter(gene="AA").vstack(genes.filter(gene="Aa")), "gene")
    model.add(genes.filter(gene="aa")[:1].with_columns(kind=1))
    assert set(model.info()["classes"]) == {"AA", "Aa", "aa"}
    ordered = pd.DataFrame({"gene": pd.Categorical(genes["gene"].to_list(), ordered=True)})
    for X in (genes.drop("kind"), ordered):
        auto = nk.AutoKNNClassifier().fit(X, genes["kind"])
        assert auto.predict(X[:3]).tolist() == [0, 1, 2]


def test_inconsistent_case_is_merged_with_note():
    with pytest.warns(UserWarning, match="'gene'.* count as one.* text="):
        model = nk.TableModel.fit(create_frame(["Male", "male", "Female"]), "kind")
    assert get_auto_model(model.estimator).encoder.column_encoders[0].levels == ("male", "female")


@pytest.mark.filterwarnings(
    "error::nearkin.tables.errors.TableWarning", "ignore::nearkin.tables.errors.LeakageWarning"
)
@pytest.mark.parametrize("roles", [None, {"gene": "category"}])
def test_text_option_keeps_case_after_save_and_add(tmp_path, roles):
    words = create_frame(["Bold", "bold", "Thin"])
    nk.save(nk.TableModel.fit(words, "kind", text="gene", roles=roles), tmp_path / "model")
    model = nk.load(tmp_path / "model")
    assert model.predict(words[:3])["prediction"].to_list() == [0, 1, 2]
    uppercase = words[:30].with_columns(gene=pl.lit("BOLD"), kind=3)
    with pytest.warns(UserWarning, match="unseen in training.*'BOLD'"):
        model.predict(uppercase)
    model.add(uppercase)
    assert model.predict(uppercase[:3])["prediction"].to_list() == [3] * 3


def test_text_option_keeps_case_in_nearest_rows():
    words = create_frame(["Bold", "bold", "Thin"], 12).select("gene")
    pairs = pl.concat(nearest_rows(words, k=4, text="gene"))
    assert (pairs["distance"] == 0).sum() == 12 * 3


def test_unify_spelling_prefers_known_labels():
    labels = pl.Series(["BIG", "BIG", "Small", "small", "small", None])
    assert unify_spelling(labels, ["Big"]).to_list() == ["Big"] * 2 + ["small"] * 3 + [None]
    assert unify_spelling(pl.Series(["1", "0"]), ["False", "True"]).to_list() == ["True", "False"]
