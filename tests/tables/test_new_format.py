"""A format is one file: registering it is enough for reading, writing and messages."""

import pytest
from chunking import in_chunks

from graftlm.core.errors import GraftError
from graftlm.tables.io.formats.base import FORMATS, Format
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import check_writable, write_table


def read(source, table):
    for number, line in enumerate(source.text.lines(), 1):
        yield number, dict(pair.split("=") for pair in line.split())


def write(output, file):
    for row in output:
        file.write(" ".join(f"{name}={cell}" for name, cell in row.cells.items()).encode() + b"\n")


def test_a_new_format_is_read_written_and_listed(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "logfmt", Format("logfmt", (".log",), read, write))
    path = tmp_path / "t.log.gz"
    write_table(read_table([{"a": 1}, {"b": 2}]), path, {"new": ["x", "y"]})
    assert read_table(path).rows == [{"a": "1", "new": "x"}, {"b": "2", "new": "y"}]
    with in_chunks(1, large_above=1):
        first, second = read_table(path, whole=False).chunks()
    assert (first.columns, second.where(0)) == (["a", "new", "b"], f"{path}, row 2 (line 2)")
    with pytest.raises(GraftError, match=r"\.jsonl, \.log \(each also with \.gz or \.xz\), \.parquet or \.xlsx"):
        check_writable(tmp_path / "t.doc")
