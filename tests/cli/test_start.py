"""What the command imports, which only a fresh process can show."""

import json
import subprocess
import sys

import pytest
from support import COLOURS, train, write_csv

pytestmark = pytest.mark.slow

MISTAKES = {
    "generate MODEL color=red": "The model has no input 'color'. Did you mean 'colour'?",
    "generate MODEL --data typo.csv": "typo.csv has no column 'colour', but has 'color'.",
    "generate MODEL --data t.csv --where color=red": "no column 'color'",
    "generate MODEL --data t.csv --out typo.csv": "typo.csv exists, and is neither the table",
    "generate MODEL colour=red --out typo.csv": "typo.csv exists, and is neither the table",
    "generate MODEL --data gone.csv": "gone.csv does not exist.",
    "generate gone colour=red": "gone is not a folder.",
    "generate MODEL colour=red --beans 2": "--beans",
    "generate MODEL colour=red --beams 0": "The setting 'beams' cannot be",
    "generate MODEL colour=red --quantize int7": "The setting 'quantize' cannot be",
    "generate MODEL colour=red --require a --ban a": "ban",
    "evaluate MODEL t.csv --target txet": "t.csv has no column 'txet'.",
    "evaluate MODEL typo.csv": "typo.csv has no column 'colour'",
    "evaluate MODEL t.csv --metric blue": "Unknown metric 'blue'.",
    "evaluate MODEL t.csv --report t.pdf": "The report is a web page",
    "train t.csv --out new --target txet": "t.csv has no column 'txet'.",
    "train t.csv --out new --target text --input color": "t.csv has no column 'color'.",
    "train t.csv --out new --target text --where color=red": "no column 'color'",
    "train t.csv --out new --target text --set lr=fast": "The setting 'lr' cannot be 'fast'.",
    "train t.csv --out new --target text --set decoding.beans=2": "Unknown setting 'decoding.beans'.",
    "train t.csv --out new --target text --valid gone.csv": "gone.csv does not exist.",
    "train t.csv --out new --from gone": "gone is not a folder.",
    "train t.csv --out MODEL --target text": "already holds a model.",
    "train gone.csv --out new --target text": "gone.csv does not exist.",
    "inspect t.csv": "No target is named.",
    "inspect t.csv --target text --ignore color": "t.csv has no column 'color'.",
    "check t.csv --output txet": "t.csv has no column 'txet'.",
    "check t.csv --output text --input color": "t.csv has no column 'color'.",
    "check typo.csv --output text --model MODEL": "typo.csv has no column 'colour'",
    "check t.csv --output text --out typo.csv": "typo.csv exists, and is neither the table",
    "calibrate t.csv --output text --label good": "t.csv has no column 'good'.",
    "measure t.csv --target text --output txet": "t.csv has no column 'txet'.",
    "compare t.csv --test gone.csv --method psa --out new": "gone.csv does not exist.",
    "export MODEL --out .": "is not an empty folder.",
    "export gone --out new": "gone is not a folder.",
    "serve gone": "gone is not a folder.",
}
TRY_EACH = """
import contextlib, io, json, sys
from graftlm.cli import main
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
        main(words)
    print(json.dumps([said.getvalue(), sorted({"torch", "transformers", "scipy", "openpyxl"} & set(sys.modules))]))
"""
WRITE_A_ROW = """
import gc, sys
from graftlm.cli import main
main()
print(sorted({"peft", "scipy", "sklearn", "pyarrow", "openpyxl", "graftlm.training.run"} & set(sys.modules)))
from transformers.utils import is_scipy_available
frozen = gc.get_freeze_count()
import scipy.optimize
print(is_scipy_available(), 0 < gc.get_freeze_count() <= frozen)
"""


def printed(code, *words, folder=None):
    run = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, cwd=folder)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_a_mistake_is_reported_without_torch(colours, tmp_path):
    write_csv(tmp_path / "t.csv", COLOURS)
    write_csv(tmp_path / "typo.csv", [{"color": "red", "text": "apple"}])
    commands = [[str(colours) if word == "MODEL" else word for word in line.split()] for line in MISTAKES]
    answers = map(json.loads, printed(TRY_EACH, json.dumps(commands), folder=tmp_path))
    for (command, fault), (said, imported) in zip(MISTAKES.items(), answers, strict=True):
        assert fault in said.partition("Error: ")[2] and not imported, (command, said, imported)
    assert not (tmp_path / "new").exists()


def test_writing_a_row_imports_only_what_it_needs_and_hides_nothing_for_good(lm, tmp_path):
    text = train(COLOURS, lm, out=tmp_path / "model", tune="lora", steps=2).generate({"colour": "red"}).text
    *written, imported, afterwards = printed(WRITE_A_ROW, "generate", tmp_path / "model", "colour=red")
    assert (written, imported, afterwards) == (f"{text}\n".splitlines(), "[]", "True True")
