import polars as pl
import pytest

from nearkin.auto.estimators import get_auto_model
from nearkin.table_model.drift import DriftMonitor
from nearkin.tables.errors import TableWarning
from tests.table_model.samples import generate_birds

IS_OUTLIER = pl.int_range(100) >= 90


@pytest.mark.parametrize(
    ("change", "pattern", "suggests_unit_change"),
    [
        (pl.col("mass") / 1000, "'mass' has drifted.* other units", True),
        (pl.col("length") * 2.54, "'length' has drifted.* other units", True),
        (pl.col("length") * (1 + 9 * IS_OUTLIER.cast(int)), "in 10 of 100 rows", True),
        (pl.col("color").replace("Grey", "Pink"), "'color' has categories .*'Pink'", False),
        (pl.col("mass") * None, "'mass' has missing values in 100 of 100", False),
    ],
)
def test_predict_warns_once_of_drift(classifier, change, pattern, suggests_unit_change):
    queries = generate_birds(100, 1).with_columns(change)
    with pytest.warns(TableWarning, match=pattern) as caught:
        result = classifier.predict(queries)
    assert len(caught) == 1
    assert result["unusual"].any() or "missing" in pattern

    monitor = DriftMonitor(get_auto_model(classifier.estimator))
    for chunk in queries.iter_slices(30):
        monitor.update(chunk)
    (finding,) = monitor.get_findings()
    assert finding.column == change.meta.output_name()
    assert finding.suggests_unit_change == suggests_unit_change


@pytest.mark.parametrize("row_count", [1, 3, 10, 100, 3000])
def test_training_distribution_gives_no_warning(classifier, row_count):
    tables = [
        generate_birds(row_count, seed).with_columns(pl.col("color").str.to_uppercase())
        for seed in range(1, 9)
    ]
    is_unusual = pl.concat(classifier.predict(table)["unusual"] for table in tables)
    assert is_unusual.sum() <= 1 + 0.03 * len(is_unusual)
