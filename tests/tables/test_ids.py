"""Ids that several rows share, and names of columns that do not exist."""

import uuid

import pytest
from exports import NAMES, dataset
from support import write_csv

from graftlm.core.errors import GraftError


def table(name, value, ids=12, each=6, text="A {} cap, seen from side {}."):
    return [
        {name: value(n), "name": NAMES[(n + view) % 12], "text": text.format(NAMES[(n + view) % 12], view, value(n))}
        for n in range(ids)
        for view in range(each)
    ]


@pytest.mark.parametrize("as_is", [[], ["columns"]])
@pytest.mark.parametrize(("ids", "each"), [(12, 6), (4, 30), (40, 12)])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_id", lambda n: 9000 + 37 * n),
        ("productId", lambda n: n),
        ("order_no", lambda n: f"A{n:03}"),
        ("Invoice Number", lambda n: 5000 + n),
        ("source", lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n)))),
    ],
)
def test_an_id_with_several_rows_is_no_input(name, value, ids, each, as_is):
    assert list(dataset(table(name, value, ids, each), as_is=as_is).schema.inputs) == ["name"]


def test_the_advice_for_a_shared_id_keeps_it():
    assert "--kind store_id:label keeps it" in dataset(table("store_id", lambda n: 7 * n)).schema.left_out["store_id"]


@pytest.mark.parametrize(
    "rows",
    [
        table("category_id", lambda n: n),
        table("speaker_id", lambda n: n, ids=3, each=20),
        table("resolution", lambda n: f"{1280 + 64 * n}x1080"),
        table("model", lambda n: f"XR-{100 + n}"),
        table("uv_index", lambda n: n),
        table("paid", lambda n: 100 + n),
        table("order_no", lambda n: 100 + n, text="Order {2} is a {0} cap, seen from side {1}."),
    ],
)
def test_labels_numbers_and_quoted_ids_stay(rows):
    assert len(dataset(rows).schema.inputs) == 2


@pytest.mark.parametrize("flag", ["ignore", "input", "group", "kind", "target"])
def test_a_wrong_name_gets_the_nearest_one(tmp_path, flag):
    rows = [{"colour": "red", "2024": n, "What is it for?": "It keeps you warm", "text": f"Cap {n}"} for n in range(9)]
    with pytest.raises(GraftError, match="Did you mean 'colour'") as raised:
        dataset(write_csv(tmp_path / "t.csv", rows), **{flag: "color:label" if flag == "kind" else "color"})
    assert "no header" not in str(raised.value)
