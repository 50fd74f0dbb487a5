import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.errors import TableError
from tests.samples import generate_messages


def test_text_is_used_stored_and_erased(tmp_path):
    messages, topics = generate_messages(90)
    model = nk.TableModel.fit({"message": messages, "topic": topics}, "topic")
    assert model.info()["roles"] == {"message": "text"}
    assert model.info()["held_out"]["score"] > 0.9
    ids = model.add({"message": ["Refund the Xylophonist"], "topic": ["billing"]})
    [row] = model.explain({"message": ["xylophonist refund"]})
    shared_words = {neighbor.id: neighbor.shared_words for neighbor in row.neighbors}
    assert shared_words[ids[0]] == ["xylophonist", "refund"]
    model.remove(ids)
    nk.save(model, tmp_path / "model")
    assert b"ylophonist" not in (tmp_path / "model").read_bytes()
    predictions = nk.load(tmp_path / "model").predict({"message": messages[:9]})
    assert predictions["prediction"].to_list() == topics[:9].tolist()


def test_text_stays_excluded_in_model_saved_by_earlier_version(rng):
    messages, topics = generate_messages(30)
    table = {"message": messages, "size": rng.random(30), "topic": topics}
    state = nk.TableModel.fit(table, "topic", ignore=["message"]).get_state()
    state["layout"]["roles"]["message"] = "text"
    del state["layout"]["excluded_kinds"]
    state["model"]["roles"]["message"] = "text"
    model = nk.TableModel.from_state(state)
    assert "message" in model.info()["excluded"]
    assert model.estimator.ignored_ == {"message": "text"}
    assert len(model.predict({"size": [0.5]})) == 1


@pytest.mark.parametrize(
    "create_column",
    [
        pl.Series,
        lambda vectors: pd.Series([None, *vectors[1:]]),
        lambda vectors: [str(vector.tolist()) for vector in vectors],
    ],
)
def test_vector_column_is_a_feature(rng, create_column, tmp_path):
    labels = rng.integers(2, size=60)
    vectors = rng.normal(size=(60, 6)) + 2 * labels[:, None]
    model = nk.TableModel.fit({"embedding": create_column(vectors), "label": labels}, "label", k=5)
    assert model.info()["roles"] == {"embedding": "vector"}
    assert model.info()["held_out"]["score"] > 0.9
    model.remove(model.add({"embedding": create_column(vectors[:4]), "label": labels[:4]}))
    nk.save(model, tmp_path / "model")
    model = nk.load(tmp_path / "model")
    rows = list(model.explain({"embedding": create_column(np.tile([[0.0], [2.0]], (2, 6)))}))
    assert rows[1].prediction == "1"
    assert rows[1].neighbors[0].cells["embedding"].startswith("[")
    with pytest.raises(TableError, match="'embedding' has a vector of 5 numbers; expected 6"):
        model.predict({"embedding": create_column(vectors[:, :5])})
