"""Damaged input to the parsers ends in a result or a clear error. GRAFTLM_FUZZ_EXAMPLES makes the run longer."""

import gzip
import io
import json
import os
import random
import zipfile
from contextlib import suppress

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_samples import image_bytes, noise, sound_bytes, tone

from graftlm import GraftError
from graftlm.config.base import read_assignments, read_config
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Origin, listed_texts
from graftlm.facts.rows import RowFacts
from graftlm.media.arrays import parse_array
from graftlm.media.kinds import guess_kind
from graftlm.media.pictures import parse_pictures
from graftlm.media.sounds import parse_sound
from graftlm.research.compare.plan import variant
from graftlm.research.rating import read_ratings
from graftlm.tables.io import first_pass as profile
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table
from graftlm.tables.values.texts import strip_html
from graftlm.training.dataset import read_dataset
from graftlm.verdict.quantities import wrong_quantities

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = int(os.environ.get("GRAFTLM_FUZZ_EXAMPLES", "40"))
ROWS = [{"price": f"{i},50", "place": [i, 2.5], "note": f'a "b" {i}', "text": ["<p>x</p>", "é"]} for i in range(6)]
PIECES = [
    *(bytes([item]) for item in b"\"',;\t\r\n\\[]{}<>&:=.-e09 \0\xff\xc3"),
    b"\\ud800",
    b"null",
    b"1e999",
    b"9" * 30,
]
PIECES += [b"[" * 2000, b"\xef\xbb\xbf", b"sep=", b"<![", b"&#x", b"data:", b"9" * 5000, b"{}", b"[]"]


def damaged(data):
    for seed in range(EXAMPLES):
        rng, item = random.Random(seed), bytearray(data)
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randint(0, len(item)), rng.randint(0, len(item))
            new = rng.choice([rng.choice(PIECES), rng.choice(PIECES), item[other : other + 20], b""])
            item[at : at + rng.choice([0, 0, 1, len(new), 8, len(item) * (seed % 9 == 0)])] = new
        yield bytes(item)


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook():
    book = openpyxl.Workbook()
    for row in [list(ROWS[0]), *([row["price"], 2.5, row["note"], "x"] for row in ROWS)]:
        book.active.append(row)
    return saved(book.save)


def sheets():
    """The XML inside is damaged, since a zip file's checksums would catch all else."""
    with zipfile.ZipFile(io.BytesIO(workbook())) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    for xml in damaged(parts[name := "xl/worksheets/sheet1.xml"]):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as book:
            for item in (parts | {name: xml}).items():
                book.writestr(*item)
        yield buffer.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = "price;place;note;text\n" + "".join(f'{i},50;[{i} 2.5];"a ""b"" {i}";["x", "é"]\n' for i in range(6))
FILES = {
    "a.csv": lambda: damaged(CSV.encode()),
    "a.tsv": lambda: damaged(CSV.replace(";", "\t").encode("utf-16")),
    "a.jsonl": lambda: damaged(LINES),
    "a.jsonl.gz": lambda: damaged(gzip.compress(LINES, mtime=0)),
    "a.json": lambda: damaged(json.dumps({"data": ROWS}).encode()),
    "columns.json": lambda: damaged(json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}).encode()),
    "a.parquet": lambda: damaged(saved(lambda file: pq.write_table(pa.Table.from_pylist(ROWS), file))),
    "a.xlsx": sheets,
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_table(name, tmp_path, monkeypatch):
    path, refused = tmp_path / name, 0
    for seed, data in enumerate(FILES[name]()):
        monkeypatch.setattr(profile, "SAMPLE", 100 if seed % 2 else 2)
        path.write_bytes(data)
        try:
            read_dataset(path, None, TrainSettings(target="text", strip_html=True))
            table = read_table(path)
            write_table(table, tmp_path / f"out-{name}", {"new": ["x"] * len(table.rows)})
        except GraftError as error:
            refused += 1
            assert name in str(error), data
    assert refused


CELLS = {
    "numbers": (parse_array, b"array([[1.5, -2e3],\n [np.float64(3), 4]], dtype=float32)", True),
    "bare numbers": (parse_array, b"0,5;1,25;2;3", True),
    "npy": (parse_array, saved(lambda file: np.save(file, np.ones((2, 3)))), False),
    "names": (parse_pictures, b"['a.png', \"~b/c.jpg\"];data:image/png;base64,AAAA", True),
    **{item: (parse_pictures, image_bytes(noise(size=(9, 7)), item), False) for item in ("PNG", "JPEG", "GIF", "TIFF")},
    **{item: (parse_sound, sound_bytes(tone(0.01), format=item), False) for item in ("WAV", "FLAC")},
}


@pytest.mark.parametrize("name", CELLS)
def test_a_damaged_cell(name, tmp_path):
    (parse, good, as_text), refused = CELLS[name], 0
    for data in damaged(good):
        cell = data.decode("latin-1") if as_text else data
        guess_kind([cell], tmp_path)
        try:
            parse(cell, Origin(tmp_path))
        except GraftError as error:
            refused += 1
            assert error.fix or "is not an array" in error.fault, data
    assert refused


def test_damaged_text_and_settings(tmp_path):
    rating = {"format_version": 1, "rater": "a", "item": "b", "systems": {"c": 1}, "text": "d", "time": "e"}
    rating |= dict.fromkeys(("grammaticality", "non_redundancy", "consistency", "typicality"), True)
    for data in damaged(b"<p>The Mill &amp; <b a='>'>1,200.5</b><!-- c --><script>d</script> ['e', \"f\"]"):
        text = data.decode("latin-1")
        assert len(strip_html(text)) <= len(text)
        assert all(isinstance(item, str) for item in listed_texts(text[-10:]) or ())
        assert all(problem.span for problem in wrong_quantities(text, RowFacts.of({"a": text[::-1]}), [], "en"))
    for data in damaged(b'psa:lr=1e-3,columns.a.grid=4,input=["a", "b"]'):
        with suppress(GraftError):
            variant(data.decode("latin-1"))
            read_assignments([data.decode("latin-1")[4:]])
    for read, good in (
        (read_config, b"lr = 1e-3\n[columns.a]\ngrid = [4]\n"),
        (read_ratings, json.dumps(rating).encode() + b"\n"),
    ):
        for data in damaged(good):
            (tmp_path / "file").write_bytes(data)
            with suppress(GraftError):
                read(tmp_path / "file")
