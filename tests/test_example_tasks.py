"""Each conversion on small made-up files in the public layout, and each config on what it writes."""

import gzip
import io
import json
import runpy
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from media_samples import noise

from graftlm.training.dataset import read_dataset
from graftlm.training.settings import parse_settings

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPT = runpy.run_path(str(EXAMPLES / "convert.py"))


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def jpeg():
    noise(0, (8, 8)).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


CHAT = "1 your persona: i ski.\n2 your persona: i sing.\n"
CHAT += "3 __SILENCE__\thi\t\ta|hi\n4 how are you ?\tfine\t\tb|fine\n1 yo\tyes\n"
CASES = {
    "imdb": (
        {
            f"{s}/{p}/{i}_7.txt": f"Film {i}.<br /><br />{p}"
            for s in ("train", "test")
            for p in ("pos", "neg")
            for i in range(40)
        },
        {"label": "positive", "text": "Film 0.\npos"},
    ),
    "cnndm": (
        {
            f"3.0.0/{s}-00000-of-00001.parquet": parquet([{"article": "A b.", "highlights": "A .\nB .", "id": "1"}])
            for s in SCRIPT["SPLITS"]
        },
        {"article": "A b.", "summary": "A .\nB ."},
    ),
    "tldr": (
        {
            "corpus-webis-tldr-17.json": "".join(
                json.dumps({"author": "x", "content": f"post {i}", "summary": "short"}) + "\n" for i in range(6000)
            )
        },
        {"post": "post 0", "summary": "short"},
    ),
    "stories": (
        {
            f"{s}.wp_{side}": text
            for s in ("train", "valid", "test")
            for side, text in (("source", "[ WP ] A door\x85 .\n"), ("target", "It opened . <newline> <newline> End\n"))
        },
        {"prompt": "A door\x85 .", "story": "It opened .\n\nEnd"},
    ),
    "paragraphs": (
        {f"{s}_split.json": f"[{i}]" for i, s in enumerate(("train", "val", "test"))}
        | {f"VG_100K_2/{i}.jpg": jpeg() for i in range(3)}
        | {
            "paragraphs_v1.json": json.dumps(
                [
                    {"url": f"https://example.org/VG_100K_2/{i}.jpg", "image_id": i, "paragraph": "A cat."}
                    for i in range(3)
                ]
            )
        },
        {"paragraph": "A cat."},
    ),
    "dialogue": (
        {f"{s}_self_original.txt": CHAT for s in ("train", "valid", "test")},
        {"persona": "i ski. i sing.", "history": "hi\nhow are you ?", "reply": "fine"},
    ),
    "translation": (
        {
            f"data/task1/raw/{s}.{side}.gz": gzip.compress(text.encode())
            for s in ("train", "val", "test_2016_flickr")
            for side, text in (("de", "Ein Bär.\n"), ("en", "A bear.\n"))
        },
        {"de": "Ein Bär.", "en": "A bear."},
    ),
    "e2e": (
        {f"{s}.csv": 'mr,ref\n"name[A], area[b]","A, by b."\n' for s in ("trainset", "devset", "testset_w_refs")},
        {"mr": "name[A], area[b]", "ref": "A, by b."},
    ),
}


def test_every_task_has_a_case_and_two_configs():
    assert CASES.keys() == SCRIPT["TASKS"].keys()
    assert {path.stem for path in EXAMPLES.glob("configs/*")} == {
        f"{t}-{size}" for t in CASES for size in ("paper", "cpu")
    }


@pytest.mark.parametrize("task", CASES)
def test_the_public_layout_becomes_tables_that_the_configs_take(task, tmp_path):
    files, expected = CASES[task]
    for name, content in files.items():
        (path := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert all(SCRIPT["convert"](task, tmp_path / "download", tmp_path).values())
    rows = map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines())
    assert any(expected.items() <= row.items() for row in rows)
    for size in ("paper", "cpu"):
        settings = parse_settings({"config": EXAMPLES / "configs" / f"{task}-{size}.toml"})[0]
        parsed = read_dataset(tmp_path / "test.jsonl", None, settings).parsed
        assert parsed.examples and not parsed.broken
