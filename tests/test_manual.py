"""The manual's examples run. Folders that are named like the models on the Hub hold tiny ones."""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from media_samples import noise
from servers import serving
from support import write_csv

from graftlm.cli import make_app

ROOT = Path(__file__).parents[1]
ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture
def here(lm, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"):
        shutil.copytree(lm, name)
    shutil.copytree(tiny_encoder("dinov2"), "facebook/dinov2-small")
    noise().save("a.jpg")
    rows = [{"photo": "a.jpg", "price": f"{i}.90", "description": f"A red shoe for {i}.90"} for i in range(12)]
    for name in ("shoes.csv", "new.csv", "test.csv"):
        write_csv(tmp_path / name, rows)
    for name in ("places.csv", "new-places.csv"):
        write_csv(tmp_path / name, [{"name": word, "text": f"{word} is a pub."} for word in ("Cat", "Dog", "Sky")])


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("pages", [["README.md", "docs/python.md", "docs/serving.md"], ["docs/tutorial.md"]], ids=str)
def test_the_examples_run(here, cli, pages):
    text, ran, address = "".join((ROOT / page).read_text(encoding="utf-8") for page in pages), set(), ADDRESS
    with ExitStack() as servers:
        for language, block in re.findall(r"```(python|console)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block.replace(ADDRESS, address), {})
            for line in block.replace("\\\n", " ").splitlines() if language == "console" else ():
                program, *words = shlex.split(line.replace(ADDRESS, address), comments=True)
                if program == "curl":
                    answer = subprocess.run([program, "--noproxy", "*", *words], capture_output=True, check=True)
                    assert b'"finish_reason"' in answer.stdout, line
                elif (program, words[0]) == ("graftlm", "serve"):
                    address = servers.enter_context(serving(*make_app().parse_args(words)[1].args)).address
                elif program == "graftlm" and words != ["demo"]:
                    status, _, error = cli(*words)
                    assert status == 0, error
                ran.add(words[0] if program == "graftlm" else program)
    assert ran >= {"train", "generate", "serve", "curl"}
