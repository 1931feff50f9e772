"""Seeded properties of the readers: what other libraries write comes back, whole or in pieces."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from graftlm.config.training import Reading
from graftlm.data.examples import Example, has_few_inputs, split
from graftlm.data.readers import pieces, read_table

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
NAMES = ["first", "second name", "third"]
TEXT = some.text(some.sampled_from("ab ,;|\t\"'\n\\0=é猫🙂{["), max_size=12)
ROWS = some.lists(some.tuples(TEXT.map("x{}".format), TEXT, TEXT), min_size=1, max_size=12)
VALUES = some.recursive(some.none() | some.booleans() | some.integers() | TEXT, lambda own: some.lists(own, max_size=3))


def both_ways(path, reading):
    yield read_table(path, expect=NAMES, separator=reading.separator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "SMALL_BYTES", 0)
        patch.setattr(pieces, "PIECE_ROWS", 3)
        first, *others = pieces.ways_to_stream(path, reading, NAMES)[-1]()
    for piece in others:
        first.rows, first.lines = first.rows + piece.rows, first.lines + piece.lines
    yield first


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
    whole, streamed = both_ways(path, Reading())
    assert whole.rows == streamed.rows == [dict(zip(NAMES, row, strict=True)) for row in rows]
    assert whole.lines == streamed.lines


@seeded
@given(
    some.lists(some.dictionaries(some.sampled_from(NAMES), VALUES, min_size=1), min_size=1, max_size=9), some.booleans()
)
def test_what_json_writes_comes_back(tmp_path_factory, rows, ascii_only):
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_text("".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in rows), encoding="utf-8")
    for table in both_ways(path, Reading()):
        assert (table.rows, table.lines) == (rows, list(range(1, len(rows) + 1)))


@seeded
@given(some.lists(some.tuples(some.integers(0, 60), some.none() | some.integers(0, 30)), min_size=20, max_size=80))
def test_a_split_parts_no_input_and_no_group(rows):
    examples = [
        Example({"x": str(x)}, ["a"], str(i), group if group is None else str(group))
        for i, (x, group) in enumerate(rows)
    ]
    train, valid = split(examples, 0.2, few := has_few_inputs(examples), 0)
    assert train and sorted(own.place for own in [*train, *valid]) == sorted(own.place for own in examples)
    assert not {own.group for own in train} & {own.group for own in valid} - {None}
    assert few or not {own.key for own in train} & {own.key for own in valid}
