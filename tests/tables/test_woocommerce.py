"""The escapes of WooCommerce's exporter, and what its importer makes of a written description."""

import html

import pytest
from exports import NAMES, pairs

from graftlm.tables.io.formats.csv import _FORMULA
from graftlm.tables.layouts.shop import Shop

ROWS = [
    {"Type": "simple", "SKU": name, "Name": f"'+{name}", "Tags": f"1\\,5 kg, 'tis {name}", "Meta: cold": f"'-{n + 2}"}
    | {"Description": f"'- {name}\\n- 5\\,kg"}
    for n, name in enumerate(NAMES)
]


@pytest.mark.parametrize("column", ["Description", "Descrizione"])
def test_the_escapes_are_undone(column):
    rows = [{column if name == "Description" else name: cell for name, cell in row.items()} for row in ROWS]
    inputs = {"Name": "+Ash", "Tags": "1,5 kg, 'tis Ash", "Meta: cold": "-2"}
    assert pairs(rows, column)[0] == (inputs, ["- Ash\n- 5\\,kg"])


def test_a_list_that_is_to_be_written_keeps_its_items_whole():
    assert pairs(ROWS, "Tags")[0][1] == ["1\\,5 kg, 'tis Ash"]


@pytest.mark.parametrize("is_plain_text", [True, False])
def test_a_description_that_starts_with_a_sign_needs_no_apostrophe(is_plain_text):
    _, fill = Shop(platform="WooCommerce", target="Description").filling("Description", is_plain_text)
    cell = fill("- Warm", None)
    assert html.unescape(cell) == "- Warm" and not _FORMULA.match(cell)
