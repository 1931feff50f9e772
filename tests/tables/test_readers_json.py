import copy
import pickle

import pytest

from graftlm.core.cells import to_text
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table


@pytest.fixture
def read(tmp_path):
    def read(text, name="t.json"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_table(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "text",
    [
        '[{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]',
        '\ufeff{" a ": 1, "b": "x"}\r\n{"a": 2, "b": "y"}\r\n\r\n',
        '{\n"a": 1,\n\n"b": "x"}\n\n{"a": 2, "b": "y"}',
        '{"version": 1, "rows": [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]}',
        '{"a": [1, 2], "b": ["x", "y"]}',
        '{"a": {"0": 1, "1": 2}, "b": {"0": "x", "1": "y"}}',
        '{"columns": ["a", "b"], "index": [0, 1], "data": [[1, "x"], [2, "y"]]}',
    ],
)
def test_layouts(read, text):
    assert read(text).rows == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


def test_a_lone_line_is_a_row_whatever_it_holds(read):
    assert read('{"a": [1, 2]}', "t.jsonl").rows == [{"a": [1, 2]}]


def test_blank_rows_keep_their_place(read):
    table = read('\n{"a": "x\u2028y"}\n{}\n\n{"b": 2}\n\n', "t.jsonl")
    assert (table.columns, table.lines) == (["a", "b"], [2, 3, 4, 5])
    assert table.rows == [{"a": "x\u2028y"}, {}, {}, {"b": 2}]


def test_numbers_keep_their_digits(read):
    cell = read('[{"a": 59.90}]').rows[0]["a"]
    assert cell == 59.9
    assert to_text(cell) == to_text(copy.deepcopy(cell)) == to_text(pickle.loads(pickle.dumps(cell))) == "59.90"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": }\n', "line 2: not valid JSON"),
        ('{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: the key 'a' appears twice"),
        ('[{"a": 1},\n"x"]', r"row 2 \(line 2\): 'x' is not a row"),
        ('[{"a": 1},\n', "no closing"),
        ('{"hats": [{"a": 1}], "caps": [{"a": 2}]}', "several lists"),
        ("[]", "no rows"),
    ],
)
def test_errors(read, text, message):
    with pytest.raises(GraftError, match=message):
        read(text)


def test_the_keys_of_rows_become_a_column(tmp_path):
    (tmp_path / "t.json").write_text('{"101": {"text": "a"}, "102": {"text": "b"}}')
    assert read_table(tmp_path / "t.json").rows == [{"row id": "101", "text": "a"}, {"row id": "102", "text": "b"}]


def test_a_key_that_changes_its_case_is_named():
    with pytest.raises(GraftError, match="row 2 has the key 'Text', and earlier rows 'text'"):
        read_table([{"text": "a"}, {"Text": "b"}])
