import pytest

from nearkin.tables.formats import delimited, json_files


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 200)
    monkeypatch.setattr(json_files, "BATCH_CHARACTERS", 200)
