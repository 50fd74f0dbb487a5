import polars as pl

import nearkin as nk
from tests.table_model.samples import generate_birds


def test_audit_finds_label_error_and_conflicting_duplicate():
    table = generate_birds(150)
    original = table.filter(species="Auk")[0]
    original_id = original["tag"][0]
    duplicate = original.with_columns(tag=pl.lit("copy"), species=pl.lit("Tern"))
    model = nk.TableModel.fit(pl.concat([table, duplicate]), "species", ignore="wingspan", k=9)
    audit = model.audit()
    suspect = audit.suspects.row(0, named=True)
    assert (suspect["id"], suspect["label"], suspect["suggested"]) == ("copy", "Tern", "Auk")
    assert suspect["neighbors"][0] == original_id
    assert [set(conflict["ids"]) for conflict in audit.conflicts] == [{"copy", original_id}]


def test_report_lists_ignored_columns(classifier, tmp_path):
    classifier.write_report(tmp_path / "report.html")
    lines = (tmp_path / "report.html").read_text().splitlines()
    (line,) = (line for line in lines if "Left out" in line)
    assert "wingspan" in line
    assert "(as asked)" in line
