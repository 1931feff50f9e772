"""Every benchmark has a stored result, and every result says what it was measured on."""

import importlib
import json
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
RESULTS = BENCHMARKS / "results"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_every_task_has_a_result(script):
    talk = script("talk")
    names = [*script("quality").TASKS, *(f"laptop-{part}" for part in script("laptop").PARTS)]
    names += [f"talk/{row}" for row in [*talk.ROWS, *talk.UNTRAINED]]
    names += [f"methods/{run}" for run in script("methods").TRIALS]
    assert [name for name in names if not (RESULTS / f"{name}.json").exists()] == []


def test_every_result_names_its_commit_and_processor():
    for path in RESULTS.rglob("*.json"):
        found = json.loads(path.read_bytes())["provenance"]
        assert found["commit"] and not found["commit"].endswith("-dirty") and found["processor"], path
        assert found["settings"] or found["reconstructed"], path


def test_a_new_result_has_the_settings_that_training_chose(script, colours, tmp_path):
    script("harness").write_record({"bleu": 1}, tmp_path / "result.json", [colours])
    [stored] = json.loads((tmp_path / "result.json").read_bytes())["provenance"]["settings"]
    assert (stored["settings"]["tune"], stored["tune"], stored["schedule"]["batch_size"]) == ("auto", "lora", 8)
