"""Which rows belong together, and which columns are inputs."""

import pytest
from exports import halves
from support import write_csv

from graftlm.config.settings import TrainFlags
from graftlm.core.errors import GraftError
from graftlm.tables.examples import Example, merge_equal
from graftlm.tables.io.readers import read_table
from graftlm.tables.schema.inputs import choose_schema
from graftlm.tables.values.texts import target_texts


def examples(inputs, groups=None):
    return [Example({"x": x}, [f"text {i}"], f"row {i}", groups and groups[i]) for i, x in enumerate(inputs)]


def schema(columns, **flags):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    table = read_table([{"text": f"text number {i}"} | row for i, row in enumerate(rows)])
    return choose_schema(table, TrainFlags(target="text", **flags))


@pytest.mark.parametrize("seed", range(5))
def test_references_of_one_input_stay_on_one_side(seed):
    rows = examples([f"image {i % 10}" for i in range(50)])
    train, valid = halves(rows, seed)
    assert (len(train), len(valid)) == (40, 10)
    assert not {row.key for row in train} & {row.key for row in valid}
    assert [len(example.references) for example in merge_equal(valid)] == [5, 5]


def test_with_two_labels_each_row_is_an_example():
    rows = examples(["good", "bad"] * 50)
    train, valid = halves(rows)
    assert len(valid) == 20
    assert {row.key for row in train} == {row.key for row in valid}


def test_a_group_is_never_split():
    rows = examples(range(60), [f"patient {i % 6}" for i in range(60)])
    train, valid = halves(rows)
    assert valid
    assert not {row.group for row in train} & {row.group for row in valid}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["59.9", "12", "", "-3e2"], "number"),
        (["59,9", "1.234,5", "7", "7"], "number"),
        ([1.5, 2, None, 2], "number"),
        (["S", "M", "S", "M"], "label"),
        (["[]", "[]", "N/A", '["a.jpg"]'], "image"),
        ([True, False, True, None], "label"),
        (["NA", "null", "None", "007", "7"], "label"),
        (["1,234", "many", "1,234", "many"], "label"),
        (["A dog runs.", "A cat sits.", "1,234", "It rains."], "text"),
    ],
)
def test_kinds_are_inferred(cells, kind):
    assert schema({"x": cells}).inputs["x"][0] == kind


def test_ids_copies_and_empty_columns_are_left_out_unless_named():
    columns = {
        "id": [f"p{i}" for i in range(6)],
        "n": list(range(6)),
        "copy": [f"Text number {i}" for i in range(6)],
        "blank": [""] * 6,
        "size": ["S", "M"] * 3,
        "ward": ["a", "b"] * 3,
    }
    chosen = schema(columns, group="ward")
    assert list(chosen.inputs) == ["size"]
    assert list(chosen.left_out) == ["id", "n", "copy", "blank"]
    assert schema(columns, input=["N:label"]).inputs == {"n": ("label", "as given")}


def test_a_column_has_one_role():
    with pytest.raises(GraftError, match="'text' is the target, so it cannot also be an input"):
        schema({"x": ["a"]}, input=["text"])


def test_kind_changes_one_column_and_input_lists_what_it_leaves_out():
    columns = {"id": ["a", "b"], "price": [1, 2], "size": ["S", "M"]}
    kinds = {name: kind for name, (kind, _) in schema(columns, kind={"price": "label", "id": "text"}).inputs.items()}
    assert kinds == {"id": "text", "price": "label", "size": "label"}
    assert list(schema(columns, input=["price"]).left_out) == ["id", "size"]
    with pytest.raises(GraftError, match="names no kind"):
        schema(columns, kind=["price"])


def test_a_catalogues_ids_links_and_html_copies_are_left_out():
    rows = range(60)
    chosen = schema(
        {
            "text": [f"The part AB-{i}00 is blue & small." for i in rows],
            "image_id": [100 + i // 5 for i in rows],
            "EAN": [4006381333000 + 7 * i for i in rows],
            "link": [f"https://example.invalid/p/{i}" for i in rows],
            "body": [f"<p>The part AB-{i}00 is blue &amp; small.</p>" for i in rows],
            "store_id": [i % 3 for i in rows],
            "sku": [f"AB-{i}00" for i in rows],
            "photo": [f"https://example.invalid/i/{i}" for i in rows],
        }
    )
    assert list(chosen.left_out) == ["image_id", "EAN", "link", "body"]
    assert [kind for kind, _ in chosen.inputs.values()] == ["number", "text", "image"]


def test_lists_of_references_survive_csv_and_strings_elsewhere_stay_strings(tmp_path, capsys):
    cells = ["['a', \"b's\"]", '["c"]', "[]", ""]
    table = read_table(write_csv(tmp_path / "t.csv", [{"x": 1, "text": cell} for cell in cells]))
    assert target_texts(table, "text", False) == [["a", "b's"], ["c"], [], []]
    assert "read as a list of references" in capsys.readouterr().err
    assert target_texts(read_table([{"text": '["c"]'}]), "text", False) == [['["c"]']]
    table.rows[3]["text"] = "plain"
    assert target_texts(table, "text", False)[1] == ['["c"]']
