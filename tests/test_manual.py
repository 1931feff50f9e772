"""The manual's examples run. Folders that are named like the models on the Hub hold tiny ones."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest
from media_samples import noise
from servers import serving
from support import write_csv

import graftlm
from graftlm.cli import make_app

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
ADDRESS = "http://127.0.0.1:8000"
BRIEFLY = {"steps": 2, "summary_rows": 0, "decoding": {"max_new_tokens": 6}}
BRIEFLY_AS_WORDS = ["--set", "steps=2", "--set", "summary_rows=0", "--set", "decoding.max_new_tokens=6"]
# These need another machine or a person. test_docs.py parses them, and the tests of those features run their like.
ONLY_PARSED = re.compile(r"your-name/|--judge-url|--teacher-url|--workers|^graftlm (rate|lambada)")
# Each page's examples must leave these behind.
MADE = {
    "README.md": ["shop/graftlm.json", "described.xlsx"],
    "docs/tutorial.md": ["filled.csv", "checked.csv", "report.html"],
    "docs/tables.md": ["helper/graftlm.json", "described.xlsx"],
    "docs/media.md": ["shoes-photos/graftlm.json"],
    "docs/training.md": ["shoes/graftlm.json", "shoes-2/graftlm.json"],
    "docs/routes.md": ["blurbs.csv", "taught/graftlm.json"],
    "docs/writing.md": ["described.csv", "filled.csv", "ruled.csv", "filled-both.csv"],
    "docs/checking.md": ["checked.csv", "verdicts.csv", "verdicts.html", "report.html"],
    "docs/serving.md": [],
    "docs/sharing.md": ["shoes-offline/graftlm.json", "shoes-gguf/model.gguf", "shoes-plain/prompt.json"],
    "docs/large-jobs.md": ["shoes-large/graftlm.json"],
    "docs/python.md": ["shoes/graftlm.json"],
    "docs/research/README.md": ["methods/report.html"],
}


def write_tables(folder):
    noise().save(folder / "a.jpg")
    rows = []
    for number in range(12):
        brand, colour, price = ("Norra", "Sol", "Vik")[number % 3], ("red", "blue")[number % 2], f"{number}9.90"
        text = f"A {colour} {brand} shoe for {price}."
        rows.append({"photo": "a.jpg", "brand": brand, "colour": colour, "price": price, "description": text})
    rows[-1]["description"] = ""
    for name in ("shoes.csv", "new-shoes.csv"):
        write_csv(folder / name, rows)
    for name in ("new.csv", "test.csv"):
        write_csv(folder / name, rows[:3])
    write_csv(folder / "read.csv", [row | {"mine": "right"} for row in rows[:3]])
    write_csv(folder / "outputs.csv", [row | {"other_system": "A shoe."} for row in rows[:3]])
    write_csv(folder / "shop.csv", [{key: cell for key, cell in row.items() if key != "photo"} for row in rows])
    turns = [[("user", f"What is {word}?"), ("assistant", f"A {word} thing.")] for word in ("red", "blue", "small")]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


@pytest.fixture(scope="module")
def shop(tiny_lm, tiny_encoder, tmp_path_factory):
    """A folder with the tables and the trained models that the pages take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "distilbert/distilgpt2"):
        shutil.copytree(tiny_lm("llama"), folder / name)
    shutil.copytree(tiny_encoder("dinov2"), folder / "facebook/dinov2-small")
    write_tables(folder)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAFTLM_CACHE", str(folder / "cache"))
        graftlm.train("shoes.csv", "description", "shoes", quiet=True, **BRIEFLY)
        graftlm.train("shoes.csv", "description", "shoes-text", ignore="photo", quiet=True, **BRIEFLY)
    return folder


def examples(page):
    """Yields each block of Python whole, and each command alone."""
    for language, block in re.findall(r"```(python|console)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "console":
            yield from (("console", line) for line in block.replace("\\\n", " ").splitlines())
        elif not block.startswith("@"):  # The encoder is a part of an example that has its own test.
            yield language, block


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("page", MADE)
def test_the_examples_run(page, shop, cli, judge, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shop, tmp_path / "shop"))
    if "shoes/graftlm.json" in MADE[page]:
        shutil.rmtree("shoes")
    address = None
    with ExitStack() as servers:
        for language, example in examples(page):
            assert address or ADDRESS not in example, "A request comes before its server."
            example = example.replace(ADDRESS, address or ADDRESS)
            if language == "python":
                exec(example, {})
                continue
            program, *words = shlex.split(example)
            if program == "curl":
                answer = subprocess.run([program, "--noproxy", "*", *words], capture_output=True, check=True)
                assert json.loads(answer.stdout)["finish_reason"] in ("stop", "length"), example
            elif (program, words[0]) == ("graftlm", "serve"):
                address = servers.enter_context(serving(*make_app().parse_args(words)[1].args)).address
            elif program == "graftlm" and not ONLY_PARSED.search(example):
                status, _, error = cli(*words, *(BRIEFLY_AS_WORDS if words[0] in ("train", "compare") else ()))
                assert status == 0, f"{example}\n{error}"
    assert [name for name in MADE[page] if not Path(name).exists()] == []
