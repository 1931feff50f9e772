"""Seeded properties of the readers: what other libraries write comes back, whole or in chunks."""

import csv
import json

import pytest
from chunking import in_chunks
from exports import halves
from hypothesis import given, settings
from hypothesis import strategies as some

from graftlm.core.errors import GraftError
from graftlm.tables.examples import Example, has_few_inputs
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
NAMES = ["first", "second name", "third"]
TEXT = some.text(some.sampled_from("ab ,;|\t\"'\n\\0=é猫🙂{["), max_size=12)
ROWS = some.lists(some.tuples(TEXT.map("x{}".format), TEXT, TEXT), min_size=1, max_size=12)
VALUES = some.recursive(
    some.none() | some.booleans() | some.integers() | TEXT, lambda item: some.lists(item, max_size=3)
)


def in_chunks_of(size, path):
    """Reads a table as a large one, and joins its chunks."""
    with in_chunks(size, large_above=0):
        table = read_table(path, expect=NAMES, whole=False)
        chunks = list(table.chunks())
    assert all(chunk.columns == table.columns and len(chunk.rows) <= size for chunk in chunks)
    assert [number for chunk in chunks for number in chunk.numbers] == list(range(1, table.length + 1))
    assert "read in pieces" in table.notes.pop()
    return table.with_placed([row for chunk in chunks for row in chunk.placed_rows()])


def both_ways(path):
    return read_table(path, expect=NAMES), in_chunks_of(3, path)


def outcome(read):
    try:
        table = read()
    except GraftError as error:
        return str(error)
    return table.columns, table.rows, table.lines, table.notes


GRID_LINES = ["1|2|3", "4||", "|x|", "", "||", '"a|b"|2|3', '"a\nb"|2|3', '"c|2|3', "1|2|3|", "1|2|3|4", "Total|9|"]
HEADERS = ["first|second name|third", "first|second name|third|", "|first|third", "Title\n\nfirst|b|c", "first"]
JSON_LINES = [
    '{"first": 1}',
    '{"third": 1.50}',
    '{"First": 2}',
    "{}",
    "",
    "",
    " ",
    '{\n"first":\n\n[2]}',
    '{"a": 1} {}',
]
UNTIDY_FILES = some.tuples(
    some.sampled_from(["a.csv", "a.tsv"]),
    some.builds(
        lambda header, lines, repeat: [header, *lines[:repeat], header.split("\n")[-1], *lines[repeat:]],
        some.sampled_from(HEADERS),
        some.lists(some.sampled_from(GRID_LINES[:7] * 6 + GRID_LINES), max_size=12),
        some.integers(0, 12),
    ),
) | some.tuples(some.just("a.jsonl"), some.lists(some.sampled_from(JSON_LINES), min_size=1, max_size=12))


@settings(seeded, max_examples=200)
@given(UNTIDY_FILES, some.integers(1, 5))
def test_the_chunk_size_changes_no_row_number_line_column_or_note(tmp_path_factory, file, size):
    name, lines = file
    path = tmp_path_factory.getbasetemp() / name
    path.write_text("\n".join(lines).replace("|", "\t" if name == "a.tsv" else ",") + "\n")
    assert outcome(lambda: in_chunks_of(size, path)) == outcome(lambda: read_table(path, expect=NAMES))


def test_a_header_that_ends_in_a_tab_does_not_split_a_quoted_cell(tmp_path):
    (path := tmp_path / "a.tsv").write_text("first\tthird\t\n" + "a\tb\n" * 8 + 'c\t"x\ty"\n')
    table = in_chunks_of(4, path)
    assert (table.columns, table.rows[-1]) == (["first", "third"], {"first": "c", "third": "x\ty"})


def test_blank_json_lines_at_the_edge_of_a_chunk_keep_their_numbers(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n\n\n{"a": 2}\n')
    assert in_chunks_of(2, path).where(3).endswith("row 4 (line 4)")


@pytest.mark.parametrize("out", ["csv", "json", "jsonl.gz", "parquet", "xlsx"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_chunk_size_changes_no_written_cell_or_warning(tmp_path, capsys, name, out):
    late = {"number": 0.5, "mixed": "x", "huge": 0.5, "sparse": "y", "nested": {"b": 2}}
    rows = [{"number": 1, "mixed": 1, "huge": 2**60 + 1, "nested": {"a": 1}, "text": None}] * 7 + [late]
    write_table(read_table(rows), tmp_path / name, {})
    columns = {"text": [None] * 6 + ["=a", "b"], "new": ["=c", None] * 4}

    def written(whole):
        capsys.readouterr()
        write_table(read_table(tmp_path / name, whole=whole), tmp_path / f"out.{out}", columns)
        return repr(read_table(tmp_path / f"out.{out}").rows), capsys.readouterr().err

    with in_chunks(2, large_above=0):
        assert written(whole=False) == written(whole=True)


def test_a_large_table_that_changes_between_passes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.tables.io.table_file.START_BYTES", 8)
    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n3,4\n")
    with in_chunks(large_above=0):
        table = read_table(path, whole=False)
    path.write_text("a,b\n3,4\n")
    with pytest.raises(GraftError, match="was changed while it was in use"):
        list(table.chunks())


@seeded
@given(
    ROWS,
    some.sampled_from(",;|"),
    some.sampled_from(["\n", "\r\n"]),
    some.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_csv_writes_comes_back(tmp_path_factory, rows, separator, newline, encoding):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=newline).writerows([NAMES, *rows])
    whole, streamed = both_ways(path)
    assert whole.rows == streamed.rows == [dict(zip(NAMES, row, strict=True)) for row in rows]
    assert whole.lines == streamed.lines


@seeded
@given(
    some.lists(some.dictionaries(some.sampled_from(NAMES), VALUES, min_size=1), min_size=1, max_size=9), some.booleans()
)
def test_what_json_writes_comes_back(tmp_path_factory, rows, ascii_only):
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_text("".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in rows), encoding="utf-8")
    for table in both_ways(path):
        assert (table.rows, table.lines) == (rows, list(range(1, len(rows) + 1)))


@seeded
@given(some.lists(some.tuples(some.integers(0, 60), some.none() | some.integers(0, 30)), min_size=20, max_size=80))
def test_a_split_parts_no_input_and_no_group(rows):
    examples = [
        Example({"x": str(x)}, ["a"], str(i), group if group is None else str(group))
        for i, (x, group) in enumerate(rows)
    ]
    train, valid = halves(examples)
    few = has_few_inputs(len(examples), len({example.key for example in examples}))
    assert train and sorted(example.place for example in [*train, *valid]) == sorted(
        example.place for example in examples
    )
    assert not {example.group for example in train} & {example.group for example in valid} - {None}
    assert few or not {example.key for example in train} & {example.key for example in valid}
