import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graftlm.tables.table import Table
from graftlm.tables.values.numbers import Ambiguous, canonical_numbers


def canonical(cells, delimiter=",", trained=None):
    return canonical_numbers(Table("t.csv", ["n"], [{"n": cell} for cell in cells], delimiter=delimiter), "n", trained)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("59,90", "59.90"),
        ("1.234,5", "1234.5"),
        ("1,234.5", "1234.5"),
        ("1 234,5", "1234.5"),
        ("1\u202f234", "1234"),
        ("1'234.50", "1234.50"),
        ("12,34,567", "1234567"),
        ("1.234.567", "1234567"),
        ("\u22120,125", "-0.125"),
        ("1,5E-3", "1.5E-3"),
        ("1.234", "1.234"),
        (" 007 ", "007"),
        ("１２．５", "12.5"),
    ],
)
def test_spellings(typed, plain):
    assert canonical([typed]) == [plain]


def test_other_cells_are_unchanged():
    cells = ["", " ", None, 1.5, [1], "many", "1,2,3", "1.2.3", "12 34", ",", "5 kg", "1" * 100_000 + "x"]
    assert canonical(cells) == cells


def test_the_column_decides_and_then_the_separator():
    assert canonical(["1,234", "2.5"], ";") == ["1234", "2.5"]
    assert canonical(["1,234", "2,5"]) == ["1.234", "2.5"]
    assert canonical(["1.234", "2,5"]) == ["1234", "2.5"]
    assert canonical(["1,234"], ";") == ["1.234"]


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [(["7", "1,234"], ","), (["7", "1,234"], "\t"), (["7", "1.234"], ";"), (["1.5", "1,234", "1,5"], ";")],
)
def test_ambiguity_is_never_guessed(cells, delimiter):
    unread = canonical(cells, delimiter)[1]
    assert isinstance(unread, Ambiguous)
    assert "may mean 1234 or 1.234" in str(unread)


def test_new_rows_follow_the_training_table_unless_their_file_disagrees():
    assert (
        canonical(["1.299"], None, ",") == canonical(["1.299"], ";", ",") == canonical(["1,299"], None, ".") == ["1299"]
    )
    assert canonical(["1.299", "2.5"], None, ",") == ["1.299", "2.5"]
    assert isinstance(canonical(["1,299"], ";", ".")[0], Ambiguous)


@settings(derandomize=True, database=None, deadline=None)
@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_amounts_come_back(amount, marks):
    assert canonical([f"{amount:,f}".translate(str.maketrans(",.", marks))]) == [f"{amount:f}"]
