import openpyxl
import pytest

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table


@pytest.fixture
def save(tmp_path):
    def save(edit=lambda page: None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            page = book.create_sheet(title)
            for row in rows:
                page.append(row)
            edit(page)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def test_titles_merges_codes_and_blank_rows(save):
    def edit(page):
        page.merge_cells("B1:C1")
        page.merge_cells("B4:B5")
        page["C4"].number_format = "000"
        page["XFD100000"].number_format = "0.0"

    rows = [[None, "Range"], [], [None, "kind", "code"], [None, "hat", 7], [None, None, 8], [], [None, "NA", 1.5]]
    table = read_table(save(edit, Shoes=rows))
    assert table.rows == [{"kind": "hat", "code": "007"}, {"kind": "hat", "code": 8}, {}, {"kind": "NA", "code": 1.5}]
    assert table.lines == [4, 5, 6, 7]


def test_choice_of_sheet(save):
    path = save(Notes=[["read me"], ["first"]], Shoes=[["text"], ["x"]], Empty=[])
    assert read_table(path, Reading(sheet="shoes")).rows == read_table(path, expect=["text"]).rows == [{"text": "x"}]
    with pytest.raises(GraftError, match=r"'Notes', 'Shoes'.*--sheet"):
        read_table(path)
    with pytest.raises(GraftError, match="Did you mean 'Shoes'"):
        read_table(path, Reading(sheet="Shoe"))
    with pytest.raises(GraftError, match="several sheets"):
        read_table(save(Train=[["text"], ["x"]], Test=[["text"], ["y"]]), expect=["text"])


def test_formula_without_a_result(save):
    with pytest.raises(GraftError, match="cell B2: the formula has no stored result"):
        read_table(save(Shoes=[["a", "b"], [1, "=A2*2"]]))
