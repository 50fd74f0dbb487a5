"""Files of each release open with their recorded answers, and keys change only on purpose."""

import json

import numpy as np
import pytest

import nearkin as nk
from tests.storage import samples

pytestmark = pytest.mark.filterwarnings("ignore:In column 'genotype'")

RELEASED_FILES = sorted(samples.MODEL_DIRECTORY.glob("[0-9]*/*.nearkin"))
# Their saved calibrations overstated recall and are redone, so their neighbors may be nearer now.
RECALIBRATED_SAMPLES = ("hnsw", "ivfpq")


def assert_recorded_answers(model, path):
    expected = json.loads((path.parent / "answers.json").read_text())[path.stem]
    actual = samples.compute_answers(path.stem, model)
    assert actual.keys() == expected.keys()
    if path.stem in RECALIBRATED_SAMPLES:
        assert (np.array(actual["distances"]) <= expected["distances"]).all()
        rows = samples.generate_rows(700, 8)[actual["ids"]]
        np.testing.assert_array_equal(model.rows_of(actual["ids"]), rows)
        return
    for method, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            # BLAS rounds the automatic model's transforms differently on each CPU.
            np.testing.assert_allclose(actual[method], values, rtol=1e-9, atol=1e-12)
        else:
            assert actual[method] == values


@pytest.mark.parametrize("path", RELEASED_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_file_gives_recorded_answers_before_and_after_resave(path, tmp_path):
    if "device" in path.stem:
        pytest.importorskip("torch")
    model = nk.load(path)
    assert_recorded_answers(model, path)
    nk.save(model, tmp_path / "resaved")
    assert_recorded_answers(nk.load(tmp_path / "resaved", mmap=True), path)


@pytest.mark.parametrize("family", samples.FAMILIES)
def test_saved_keys_match_recorded_key_tree(family, tmp_path):
    pytest.importorskip("torch")
    expected = (samples.MODEL_DIRECTORY / "keys" / f"{family}.txt").read_text().splitlines()
    assert samples.compute_family_keys(family, tmp_path) == expected
