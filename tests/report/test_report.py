"""The HTML report, as text and in a real browser."""

import html
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.report import write_report
from tests.report.browser import open_page, requires_chromium
from tests.samples import generate_loans, generate_messages

SCRIPT = "<script>alert(1)</script>"
IMAGE = '"><img src=x onerror=alert(1)>'
MATHTEXT = r"$\oops{$"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Two reports on a table whose every text is markup, and whose row 7 is mislabelled."""
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("reports")
    class_indices = np.arange(150) % 3
    table = pl.DataFrame(
        {
            SCRIPT: class_indices * 3 + rng.standard_normal(150),
            MATHTEXT + "wide" * 60: rng.choice([IMAGE, "{{ 7 * 7 }}", "雪"], 150),
        }
    )
    labels = np.array([SCRIPT, IMAGE, MATHTEXT])[class_indices]
    amounts = class_indices + 0.1 * rng.standard_normal(150)
    table[7, SCRIPT] = 6.5
    labels[7] = SCRIPT
    amounts[7] = 40
    names = [f"<b>{index}" for index in range(150)]
    reports = {}
    for task, model, y in [
        ("classes", nk.AutoKNNClassifier(time_budget=0), labels),
        ("numbers", nk.AutoKNNRegressor(time_budget=0), amounts),
    ]:
        model.fit(table, y).remove([0, 1])
        path = directory / f"{task}.html"
        rows = np.arange(149, 1, -1)
        write_report(path, model, table[rows], target=MATHTEXT, row_ids=rows, names=names[:1:-1])
        reports[task] = path, model
    return reports


def read_section(path, name):
    (inner,) = re.findall(f'<section id="{name}"(.*?)</section>', path.read_text("utf-8"), re.S)
    return html.unescape(re.sub(r"<[^>]*>", "", inner))


@pytest.mark.parametrize("task", ["classes", "numbers"])
def test_report_shows_scores_and_rows(pages, task):
    path, model = pages[task]
    scores = model.held_out_scores()
    score_text = f"{scores.score:.1%}" if task == "classes" else f"{scores.score:.3g}"
    assert score_text in read_section(path, "verdict")
    worst_error = read_section(path, "mistakes").split("Row <b>")[1]
    assert worst_error.startswith("7 is")
    assert "6.5" in worst_error
    assert f"<b>{nk.explain(model, ids=7)[0].ids[0]}" in worst_error
    assert "<b>7" in read_section(path, "audit")


def test_summary_grades_noise_rare_classes_and_outliers(rng, tmp_path):
    X = pd.DataFrame(rng.standard_normal((200, 2)), columns=["a", "b"])
    path = tmp_path / "r.html"
    write_report(path, nk.AutoKNNClassifier(time_budget=0).fit(X, np.arange(200) % 40), X)
    assert "not clearly better" in read_section(path, "verdict")
    assert "the 12 most frequent of 40 classes" in read_section(path, "errors")
    rare = X.a + 0.5 * rng.standard_normal(200) > 1.2
    write_report(
        path, nk.AutoKNNClassifier(n_neighbors=60, class_weight="balanced").fit(X, rare), X
    )
    assert "is better than a constant" in read_section(path, "verdict")
    model = nk.AutoKNNRegressor(n_neighbors=30).fit(X, X.a + X.b + 16 * (X.index == 3))
    write_report(path, model, X)
    assert "is better than a constant" in read_section(path, "verdict")
    with pytest.raises(ValueError, match="id 100, but `rows` lacks it"):
        write_report(path, model, X[:100])


def test_summary_leads_with_ranking_of_rare_class(rng, tmp_path):
    X, y = generate_loans(rng, 2000)
    table = pd.DataFrame(X, columns=["debt", "age"])
    model = nk.AutoKNNClassifier(time_budget=0).fit(table, y)
    write_report(path := tmp_path / "r.html", model, table)
    scores = model.held_out_scores()
    verdict = read_section(path, "verdict")
    assert "is better than a constant" in verdict
    top_rows = np.argsort(-scores.probabilities[:, 1])[:200]
    assert f"hold {scores.truth[top_rows].sum() / y.sum():.0%} of all rows of class True" in verdict
    assert f"{scores.roc_auc:.3f} ROC AUC" in verdict
    assert "may be wrong" not in verdict
    assert not re.search("best possible|dominates|directions", path.read_text("utf-8"))


def test_summary_warns_of_leakage_and_model_section_has_own_k(rng, tmp_path):
    y = rng.random(200) < 0.4
    table = pd.DataFrame({"age": rng.random(200), "refund": y * rng.uniform(1, 2, 200)})
    model = nk.AutoKNNClassifier(n_neighbors=13, time_budget=0).fit(table, y)
    write_report(path := tmp_path / "r.html", model, table)
    assert "give the target away" in read_section(path, "verdict")
    assert "refund alone explains" in read_section(path, "verdict")
    assert "k = 13 of the model" in read_section(path, "model")


@requires_chromium
@pytest.mark.parametrize(
    ("task", "chart_titles"),
    [
        ("classes", ["ROC curve", "Precision and recall", "Calibration"]),
        ("numbers", ["Predicted against actual", "Interval coverage"]),
    ],
)
def test_page_is_self_contained_responsive_and_script_free(pages, task, chart_titles):
    path, model = pages[task]
    with open_page(path) as page:
        assert page.locator("section").first.get_attribute("id") == "verdict"
        assert page.locator("#charts h3").all_inner_texts() == chart_titles
        assert page.locator("img").count() == len(chart_titles) + 1
        visible_text = page.inner_text("main")
        assert all(text in visible_text for text in (SCRIPT, MATHTEXT, "<b>7"))
        if task == "classes":
            assert all(text in visible_text for text in (IMAGE, "{{ 7 * 7 }}"))
            counts = list(map(int, page.locator(".matrix tbody td").all_inner_texts()))
            assert counts == model.held_out_scores().confusion.ravel().tolist()


def test_largest_errors_list_shared_words(tmp_path):
    messages, topics = generate_messages(45)
    topics = [next(topic for topic in topics if topic != topics[0]), *topics[1:]]
    table = pl.DataFrame({"body": messages})
    model = nk.AutoKNNClassifier(n_neighbors=3).fit(table, topics)
    write_report(tmp_path / "report.html", model, table)
    [explanation] = nk.explain(model, ids=[0])
    assert ", ".join(explanation.shared_words[0]) in read_section(
        tmp_path / "report.html", "mistakes"
    )
    assert "Shared words" in read_section(tmp_path / "report.html", "mistakes")
