"""Where rows may lie: in several files, in folders of many layouts, and on other machines."""

import functools
import gzip
import http.server
import json
import shutil
import threading
from fnmatch import fnmatch

import datasets
import fsspec
import huggingface_hub
import pyarrow as pa
import pyarrow.feather
import pytest
from chunking import in_chunks
from exports import NAMES, caps, dataset, pairs, picture, sound, write, write_lines
from support import read_csv, train, write_csv

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table

EXPECTED = [({"name": name}, [f"The {name} cap"]) for name in NAMES]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("data", ["parts", "parts/*.jsonl", [f"parts/p-{n}.jsonl" for n in range(1, 13)]], ids=str)
def test_shards_are_one_table_in_the_order_of_their_numbers(tmp_path, data):
    for number, row in enumerate(caps(), 1):
        write_lines(tmp_path / "parts" / f"p-{number}.jsonl", [row])
    assert pairs(data) == EXPECTED
    with in_chunks(5, 4):
        assert pairs(data) == EXPECTED


def test_a_fault_in_a_shard_names_that_file_and_its_own_row(tmp_path, cli):
    write(tmp_path / "a1.csv", "n,text\n1,x\n2,y\n")
    write(tmp_path / "a2.csv", "n,text\n3,x\nfour,y\n")
    assert dataset("a?.csv", kind="n:number").parsed.broken[0].message.startswith("a2.csv, row 2 (line 3), column 'n'")
    write(tmp_path / "a3.csv", "m,text\n3,x\n")
    status, _, error = cli("inspect", "a1.csv", "a3.csv", "--target", "text")
    assert status == 2 and "only one has the column 'n'" in error


def test_each_shard_has_its_own_folder_of_pictures(tmp_path):
    for seed in (1, 2):
        picture(tmp_path / f"day{seed}" / "a.png", seed)
        write(tmp_path / f"day{seed}" / "metadata.csv", f"file_name,text\na.png,day {seed}\n")
    assert len({inputs["file_name"].digest for inputs, _ in pairs("day*/metadata.csv")}) == 2


@pytest.mark.parametrize("pattern", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/metadata.jsonl", "caps_{}.jsonl"])
def test_a_folder_of_splits_gives_each_command_its_own(tmp_path, pattern):
    for split, names in {"train": NAMES[:8], "dev": NAMES[8:11], "test": NAMES[11:]}.items():
        write_lines(tmp_path / "set" / pattern.format(split), caps(names))
    read = dataset("set")
    assert (len(read.train), len(read.valid)) == (8, 3)
    assert read_table("set", split="test").length == 1
    assert read_table("set", Reading(split="validation")).length == 3
    with pytest.raises(GraftError, match="no split 'extra'"):
        read_table("set", Reading(split="extra"))


def test_a_folder_of_unrelated_tables_is_refused_with_their_names(tmp_path):
    write_lines(tmp_path / "set" / "en" / "train.jsonl", caps())
    write_lines(tmp_path / "set" / "de" / "train.jsonl", caps())
    with pytest.raises(GraftError, match=r"several tables \(de/train.jsonl, en/train.jsonl\). Name the file"):
        read_table("set")


def test_saved_data_sets_and_arrow_files(tmp_path):
    rows = datasets.Dataset.from_list(caps()).class_encode_column("name")
    rows.save_to_disk("one", num_shards=3)
    shutil.copy(next((tmp_path / "one").glob("*.arrow")), "one/cache-1.arrow")
    datasets.DatasetDict(train=rows, validation=rows.select([0])).save_to_disk("both")
    pyarrow.feather.write_feather(pa.Table.from_pylist(caps()), "caps.feather")
    assert pairs("one") == pairs("both") == pairs("caps.feather") == EXPECTED
    assert len(dataset("both").valid) == 1
    write(tmp_path / "cut.arrow", (tmp_path / "one" / "cache-1.arrow").read_bytes()[:-40])
    with pytest.raises(GraftError, match="damaged or cut short"):
        read_table("cut.arrow")


@pytest.mark.parametrize(
    ("files", "data", "columns"),
    [
        (("t.src", "t.tgt"), "t.tgt", ("src", "tgt")),
        (("t.de", "t.en"), "t", ("de", "en")),
        (("t.de-en.de", "t.de-en.en"), "t.*", ("de", "en")),
        (("d/src-train.txt", "d/tgt-train.txt"), "d", ("src", "tgt")),
    ],
)
def test_parallel_text(tmp_path, files, data, columns):
    write(tmp_path / files[0], '"Hut, rot\r und klein\r\n\r\nKappe\r\n')
    write(tmp_path / files[1], "hat,\tred\nnothing\ncap")
    expected = [({columns[0]: '"Hut, rot\r und klein'}, ["hat,\tred"]), ({}, ["nothing"])]
    assert pairs(data, columns[1]) == [*expected, ({columns[0]: "Kappe"}, ["cap"])]
    write(tmp_path / files[1], "hat\n")
    with pytest.raises(GraftError, match=r"has fewer lines than .* line 3"):
        pairs(data, columns[1])


def test_a_file_without_a_header(tmp_path):
    write(tmp_path / "t.csv", "".join(f"{name}|Warm, light, and by {name}.\n" for name in NAMES))
    with pytest.raises(GraftError, match=r"seems to have no header.*--header"):
        dataset("t.csv")
    assert pairs("t.csv", header="name,text")[0] == ({"name": "Ash"}, ["Warm, light, and by Ash."])
    with pytest.raises(GraftError, match=r"line 1: the row has \d field\(s\), but the given header has 4"):
        dataset("t.csv", header="a,b,c,text")
    write_lines(tmp_path / "t.jsonl", [list(row.values()) for row in caps()])
    assert pairs("t.jsonl", header="name,text") == pairs(write_csv(tmp_path / "h.csv", caps()), header="name,text")


def test_a_model_remembers_the_header(tmp_path, lm):
    write(tmp_path / "t.tsv", "red, dark\tapple\nblue\tsky\n" * 8)
    model = train("t.tsv", lm, header="colour,text")
    for text in ("blue\t\nred, dark\t\n", "blue\nred, dark\n", "colour\nblue\nred, dark\n"):
        assert [result.text for result in model.generate(write(tmp_path / "new.txt", text))] == ["sky", "apple"]
    model.generate(write(tmp_path / "new.tsv", "blue\t\n"), out="same.tsv", only_missing=True)
    assert (tmp_path / "same.tsv").read_text() == "blue\tsky\n"
    model.generate("new.tsv", out="more.csv")
    assert read_csv(tmp_path / "more.csv") == [{"colour": "blue", "text": "", "text_generated": "sky"}]


@pytest.mark.parametrize("separator", "|\t")
@pytest.mark.parametrize(
    "texts", [['"Row on', "x", 'now."'], ['"Row on," she said.', "x", "y"], ['"Go."', 'say "no"', "x"]], ids=str
)
def test_quotes_in_an_unquoted_file_are_text(tmp_path, separator, texts):
    write(tmp_path / "t.csv", f"n{separator}text\n" + "".join(f"{n}{separator}{t}\n" for n, t in enumerate(texts)))
    assert read_table("t.csv").cells("text") == texts


def test_a_quoted_file_with_bars_is_still_unquoted(tmp_path):
    write(tmp_path / "t.csv", 'n|text\n1|"a\nb"\n2|"say ""no"""\n3|"c|d"\n')
    assert read_table("t.csv").cells("text") == ["a\nb", 'say "no"', "c|d"]


def test_pictures_and_sounds_beside_their_texts(tmp_path, capsys):
    picture(tmp_path / "p" / "a.png")
    picture(tmp_path / "p" / "more" / "b.JPG", 1)
    picture(tmp_path / "p" / "new.png", 2)
    write(tmp_path / "p" / "a.txt", "a, b\nc\n")
    write(tmp_path / "p" / "more" / "b.txt", "caf\xe9")
    write(tmp_path / "p" / "notes.txt", "no picture")
    assert [texts for _, texts in pairs("p")] == [["a, b\nc"], ["caf\xe9"]]
    assert "skipped 1 text file(s) with no picture or sound, such as notes.txt" in capsys.readouterr().err
    for split in ("train", "val"):
        sound(tmp_path / "s" / split / "1.wav")
        write(tmp_path / "s" / split / "1.txt", split)
    read = dataset("s")
    assert (read.schema.inputs["file_name"][0], read.valid[0].references) == ("audio", ["val"])


def test_coco_gives_each_image_its_captions(tmp_path):
    images = [{"id": 7 + n, "file_name": f"{n}.png", "width": 8 + n} for n in range(3)]
    notes = [{"id": n, "image_id": 7 + n % 2, "caption": f"view {n}"} for n in range(4)]
    for n in range(3):
        picture(tmp_path / "train2017" / f"{n}.png", n)
    write(tmp_path / "c.json", json.dumps({"licenses": [{"id": 1}], "images": images, "annotations": notes}))
    read = dataset("c.json", "caption")
    assert [example.references for example in read.train] == [["view 0", "view 2"], ["view 1", "view 3"]]
    assert (list(read.schema.inputs), read.parsed.blank) == (["file_name"], 1)
    write(tmp_path / "c.json", json.dumps({"images": images[1:], "annotations": notes}))
    with pytest.raises(GraftError, match="annotation 1 is of the image 7"):
        read_table("c.json")


@pytest.mark.parametrize(
    "value",
    [
        {"tags": [{"id": 1}], "items": caps()},
        {"train": caps(), "test": caps()[:1]},
        {"ok": True, "result": {"page": 1, "data": {"items": caps()}}},
    ],
)
def test_the_wanted_list_is_found_in_a_larger_object(tmp_path, value):
    assert pairs(write(tmp_path / "t.json", json.dumps(value))) == EXPECTED


def test_remote_files_folders_and_patterns(tmp_path, cache):
    remote, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    picture(tmp_path / "a.png")
    remote.pipe({f"{root}/set/img/a.png": (tmp_path / "a.png").read_bytes(), f"{root}/p-2.csv": b"n,text\nb,2\n"})
    remote.pipe({f"{root}/set/metadata.csv": b"file_name,text\na.png,x\n", f"{root}/p-1.csv": b"n,text\na,1\n"})
    assert read_table(f"{root}/p-*.csv").cells("n") == ["a", "b"]
    assert dataset(f"{root}/set").schema.inputs["file_name"][0] == "image"
    assert len(pairs(f"{root}/set/metadata.csv", media=f"{root}/set/img")) == 1
    remote.pipe(f"{root}/p-1.csv", b"n,text\nchanged,1\n")
    remote.rm(f"{root}/p-2.csv")
    assert read_table(f"{root}/p-*.csv").cells("n") == ["changed"]
    with pytest.raises(GraftError, match=r"none\.csv cannot be fetched: it does not exist"):
        read_table(f"{root}/none.csv")


def test_a_web_address_is_fetched_and_its_signature_is_never_shown(tmp_path, monkeypatch):
    write(tmp_path / "site" / "t.csv.gz", gzip.compress(b"n,text\na,1\n"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            table = read_table(f"{address}/t.csv.gz?key=secret")
            assert (table.name, table.cells("n")) == (f"{address}/t.csv.gz", ["a"])
            with pytest.raises(GraftError, match="cannot be fetched") as error:
                read_table(f"{address}/none.csv?key=secret")
            assert "secret" not in str(error.value)
        finally:
            server.shutdown()


def test_a_data_set_on_the_hub_fetches_only_the_splits_that_are_read(tmp_path, monkeypatch):
    files = {f"en/{split}-00000-of-00001.jsonl": caps() for split in ("train", "validation", "test")}
    files["de/train-00000-of-00001.jsonl"] = caps()

    def download(repo_id, repo_type, revision, allow_patterns, ignore_patterns):
        assert (repo_id, repo_type, revision) == ("shop/caps", "dataset", "v1")
        for name, rows in files.items():
            if any(fnmatch(name, p) for p in allow_patterns) and not any(fnmatch(name, p) for p in ignore_patterns):
                write_lines(tmp_path / "snapshot" / name, rows)
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda **_: ["README.md", *files])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(GraftError, match="shop/caps@v1 holds several tables"):
        dataset("shop/caps@v1")
    assert len(dataset("shop/caps@v1/en").valid) == 12
    assert sorted(path.name[:5] for path in tmp_path.glob("snapshot/*/*")) == ["train", "valid"]
    with pytest.raises(GraftError, match="does not exist"):
        read_table("shop/caps.csv")


def test_a_model_knows_the_sides_of_parallel_text_in_any_order(tmp_path, lm):
    write(tmp_path / "p" / "train.eng", "red, dark\nblue\n" * 8)
    write(tmp_path / "p" / "train.deu", "apple\nsky\n" * 8)
    write(tmp_path / "p" / "stats.json", "{}")
    model = train("p/train.eng", lm, header="english,text")
    for data in ("p", "p/train.deu", write(tmp_path / "new.txt", "red, dark\nblue\n")):
        assert [result.text for result in model.generate(data)][:2] == ["apple", "sky"]


def test_a_table_of_no_split_is_not_skipped_in_silence(tmp_path, capsys):
    for name in ("train_delays", "bus_delays"):
        write_lines(tmp_path / "f" / f"{name}.jsonl", caps())
    assert pairs("f") == EXPECTED and "such as bus_delays.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize("texts", ["images", "captions"])
def test_texts_may_have_their_own_folder_and_files_that_describe_them(tmp_path, texts):
    for n in range(3):
        picture(tmp_path / "f" / "images" / f"{n}.png", n)
        write(tmp_path / "f" / "images" / f"{n}.json", "{}")
        write(tmp_path / "f" / texts / f"{n}.txt", NAMES[n])
    assert [texts for _, texts in pairs("f/images" if texts == "images" else "f")] == [[name] for name in NAMES[:3]]
