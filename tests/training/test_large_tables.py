"""A table that is read in chunks gives the run that it would give whole. Here "large" is 40 rows."""

import gzip
import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from chunking import in_chunks
from datasets import Dataset
from media_samples import image_bytes, noise
from support import EXACT, assert_equal, write_csv

import graftlm
from graftlm import GraftError
from graftlm.config.settings import TrainSettings
from graftlm.lm.tokenizer import Tokenizer
from graftlm.training.dataset import read_dataset

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.

ROWS = [
    {
        "id": str(i),
        "size": "huge" if i == 301 else ["small", "large"][i % 2],
        "code": "many" if i == 333 else str(i % 7),
        "price": "0,5" if i == 390 else f"1,{i % 9}00",
        "rare": "yes" if i == 277 else "",
        "note": f'the "cat",\nnumber {i // 2}',
        "text": "" if i % 50 == 3 else "one two " * (1 + i % 3),
    }
    for i in range(400)
]


def written(form, folder):
    lines = "".join(json.dumps({key: cell for key, cell in row.items() if cell}) + "\n" for row in ROWS).encode()
    match form:
        case "csv":
            return write_csv(folder / "a.csv", ROWS)
        case "jsonl.gz":
            (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines))
        case "tsv":
            plain = [
                "\t".join(cells).replace("the ", "").replace("\n", "") for cells in [ROWS[0], *map(dict.values, ROWS)]
            ]
            (folder / "a.tsv").write_text("\n".join(plain), encoding="utf-16")
        case "parquet":
            pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=150)
        case "dataset":
            return Dataset.from_list(ROWS)
    return folder / f"a.{form}"


@pytest.mark.parametrize("form", ["csv", "jsonl.gz", "tsv", "parquet", "dataset"])
def test_chunks_give_the_examples_of_the_whole(tmp_path, form):
    data, settings = written(form, tmp_path), TrainSettings(target="text")
    whole = read_dataset(data, None, settings)
    with in_chunks():
        large = read_dataset(data, None, settings)
    assert not isinstance(large.train, list) and len(large.table.rows) == 400  # every id is new, up to 1,000
    assert (list(large.train), large.valid, large.digest) == (whole.train, whole.valid, whole.digest)
    assert (large.columns.specs(), large.schema.left_out) == (whole.columns.specs(), whole.schema.left_out)
    assert (large.parsed.blank, large.parsed.first_blank) == (8, whole.parsed.first_blank)


def test_a_sample_holds_the_rows_that_decide_a_kind(tmp_path):
    rows = [{key: row[key] for key in ("size", "code", "price", "rare", "text")} for row in ROWS]
    path, settings = write_csv(tmp_path / "a.csv", rows), TrainSettings(target="text")
    with in_chunks():
        large = read_dataset(path, None, settings)
    assert len(large.table.rows) < 80
    assert large.columns.specs() == read_dataset(path, None, settings).columns.specs()
    assert [kind for kind, _ in large.schema.inputs.values()] == ["label", "label", "number", "label"]


@pytest.mark.parametrize(
    "row",
    [
        lambda i: {"x": "a b", "text": '["one", "two"]' if i != 5 else "one"},
        lambda i: {"x": "1.250" if i != 399 else "0,5", "text": "one"},
        lambda i: {"x": "1.250" if i != 399 else "1,250", "y": "a", "text": "one"},
        lambda i: {"x": "a b", "text": '["one", "two"]' if i < 300 else "[]"},
        lambda i: {"store_id": f"s{i % 70}", "x": "a b", "text": "one"},
        lambda i: {"x": f"v{i % 30}" if i != 350 else "long " * 30, "text": "one"},
        lambda i: {"x": "a b" * (i < 398), "text": "one" * (i < 398)},
        lambda i: {"x": f"v{i % 150}", "rare": "a" * (i in (9, 300)), "text": "one" * (i != 9)},
    ],
    ids=["lists", "marks", "two readings", "empty lists", "ids", "a long cell", "blank rows", "a sparse column"],
)
def test_what_one_chunk_cannot_tell_is_decided_for_the_table(tmp_path, row):
    path, settings = write_csv(tmp_path / "a.csv", list(map(row, range(400)))), TrainSettings(target="text")
    whole = read_dataset(path, None, settings)
    with in_chunks():
        large = read_dataset(path, None, settings)
    assert (list(large.train), large.columns.specs()) == (whole.train, whole.columns.specs())


@pytest.mark.slow
def test_training_and_inspect_agree_and_tokens_are_made_once(lm, tmp_path, cache):
    path, settings = write_csv(tmp_path / "a.csv", ROWS), {"steps": 1, "valid_share": 0.05, "max_target_tokens": 5}
    whole, report = train(path, lm, **settings), graftlm.inspect(path, "text", lm=lm, **EXACT)
    with in_chunks() as patch:
        assert_equal(train(path, lm, **settings)._model.state_dict(), whole._model.state_dict())
        for key, value in graftlm.inspect(path, "text", lm=lm, **EXACT).items():
            assert key in ("estimate", "inputs") or value == report[key]
        calls, encode = [], Tokenizer.encode
        patch.setattr(Tokenizer, "encode", lambda *args, **more: calls.append(1) or encode(*args, **more))

        def tokenised():
            calls.clear()
            model = train(path, lm, **settings)
            return len(calls) > 350, model._model.record["stages"] == whole._model.record["stages"]

        assert tokenised() == (False, True)
        for file in cache.glob("tokens/*/target_ids"):
            file.write_bytes(file.read_bytes()[:-4])
        assert tokenised() == (True, True)
        write_csv(path, [row | {"text": row["text"].replace("two", "six")} for row in ROWS])
        assert tokenised() == (True, False)


def test_pictures_and_vectors_stay_on_the_disk(lm, tiny_encoder, tmp_path):
    rows = [{"photo": image_bytes(noise(i % 5)), "place": [i, 1.5], "text": "up"} for i in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    settings = {"steps": 2, "kinds": {"image": {"model": tiny_encoder("vit")}}}
    whole = train(path, lm, **settings)
    with in_chunks():
        assert_equal(train(path, lm, **settings)._model.state_dict(), whole._model.state_dict())


@pytest.mark.parametrize(
    ("name", "last", "words"),
    [
        ("a.csv", "a,b,c", r"line 102: the row has 3 field"),
        ("a.csv", 'a,"b', "line 102: a quote opens"),
        ("a.csv", "cheap,b", r"row 101 \(line 102\), column 'price'"),
        ("a.jsonl", '{"price": }', "line 101: not valid JSON .* at line 101"),
    ],
)
def test_a_fault_far_down_is_named(tmp_path, name, last, words):
    good = ["price,text", *["1,a"] * 100] if name == "a.csv" else ['{"price": 1, "text": "a"}'] * 100
    (tmp_path / name).write_text("\n".join([*good, last]))
    with in_chunks(), pytest.raises(GraftError, match=words):
        train(tmp_path / name, "no-such-lm", input="price:number")


def test_an_encoding_that_shows_only_in_the_last_row_is_guessed(tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.tables.io.table_file.START_BYTES", 4096)
    (tmp_path / "a.csv").write_text("size,text\n" + "small,a\n" * 1000 + "large,café\n", encoding="cp1252")
    with in_chunks():
        examples = read_dataset(tmp_path / "a.csv", None, TrainSettings(target="text")).parsed.examples
    assert not isinstance(examples, list) and examples[-1].references == ["café"]


def test_a_cache_that_cannot_be_written_only_warns(lm, tmp_path, cache, capsys):
    cache.write_text("a file")
    with in_chunks():
        train(write_csv(tmp_path / "a.csv", ROWS[-60:]), lm, steps=1)
    assert "the tokens are held in memory" in capsys.readouterr().err
