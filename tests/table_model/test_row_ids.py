import copy

import polars as pl
import pytest

import nearkin as nk
from tests.table_model.samples import generate_birds


@pytest.fixture
def frame():
    """Shuffled, so that its index is not the default one."""
    return generate_birds(60).drop("tag", "wingspan").to_pandas().sample(frac=1, random_state=0)


def test_unique_pandas_index_gives_ids(frame):
    model = copy.copy(nk.TableModel.fit(frame[:50], "species", k=3))
    assert model.ids == list(map(str, frame.index[:50]))
    assert model.predict(frame[50:])["row"].to_list() == frame.index[50:].to_list()
    for neighbor in next(model.explain(frame[50:])).neighbors:
        assert float(neighbor.cells["length"]) == frame.loc[int(neighbor.id), "length"]
    assert model.add(frame[50:]) == list(map(str, frame.index[50:]))
    with pytest.raises(ValueError, match="already has the id"):
        model.add(frame[:2])
    assert len(model.add(frame[:2], replace=True)) == 2
    assert model.remove(table=frame[5:10]) == 5
    assert set(model.ids) == set(map(str, frame.index.delete(slice(5, 10))))


def test_rows_without_index_are_numbered_after_largest_index_id(frame):
    frame.index += 1000
    model = nk.TableModel.fit(frame[:50], "species", k=3)
    largest_id = frame.index[:50].max()
    assert model.add(frame[:1].reset_index(drop=True)) == [str(largest_id + 1)]
    model.add(frame[:1].set_axis([5000]))
    assert model.add(frame[:1].reset_index(drop=True)) == ["5001"]


@pytest.mark.parametrize("id", [None, "tag"])
def test_named_index_and_column_of_that_name_are_interchangeable(id):
    table = generate_birds(40).drop("wingspan")
    indexed = table.to_pandas().set_index("tag")
    for training, later in ((indexed, table), (table, indexed)):
        model = nk.TableModel.fit(training[:30], "species", k=3, id=id)
        assert model.info()["id"] == "tag"
        assert model.predict(later[30:])["tag"].equals(table["tag"][30:])
        model.add(later[30:])
        assert model.remove(table=later[:5]) == 5
        assert model.ids == table["tag"][5:].to_list()


def test_repeated_index_gives_row_numbers(frame):
    model = nk.TableModel.fit(frame.set_axis([3, 4] * 30), "species", k=3)
    assert model.ids == [str(number) for number in range(1, 61)]


def test_binary_ids_are_hexadecimal():
    table = generate_birds(30).with_columns(
        tag=pl.Series([bytes([255, byte]) for byte in range(30)])
    )
    model = nk.TableModel.fit(table, "species", k=3, id="tag")
    assert model.ids[:2] == model.predict(table[:2])["tag"].to_list() == ["ff00", "ff01"]
    assert model.remove(table=table[:2]) == 2
