import hashlib
import itertools
import uuid

import pytest

from nearkin.tables.columns import ColumnSource
from nearkin.tables.errors import TableError
from nearkin.tables.roles import MODEL_ROLES, infer_roles
from tests.samples import FILLER_WORDS, generate_messages

MESSAGES, _ = generate_messages(60)
NAMES = list(map(" ".join, itertools.permutations(FILLER_WORDS, 2)))[:60]


def infer_model_roles(table):
    return infer_roles(ColumnSource(table), None, MODEL_ROLES)[0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (MESSAGES, "text"),
        (MESSAGES + MESSAGES[:1] * 100, "text"),
        (MESSAGES[:6] * 10, "category"),
        (NAMES, "id"),
        ([f"ticket for order {index}" for index in range(60)], "id"),
        ([f"{index} {index + 7} K{index} 12" for index in range(60)], "id"),
        ([str(uuid.uuid5(uuid.NAMESPACE_DNS, name)) for name in NAMES], "id"),
        ([hashlib.sha256(name.encode()).hexdigest() for name in NAMES], "id"),
        ([f"[{index}, 0.5, -1e-3]" for index in range(60)], "vector"),
        (["[0, 5]", "[5, 10]"] * 30, "category"),
    ],
)
def test_string_column_gets_role(rng, values, expected):
    assert infer_model_roles({"item": values, "size": rng.random(len(values))})["item"] == expected


def test_lone_column_of_names_is_text_unless_named_as_id():
    assert infer_model_roles({"name": NAMES}) == {"name": "text"}
    with pytest.raises(TableError, match="No column can serve as a feature"):
        infer_model_roles({"user_id": NAMES})
