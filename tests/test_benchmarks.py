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


@pytest.fixture
def ice_lake(script, monkeypatch):
    flags = {"ssse3", "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512_vnni"}
    monkeypatch.setattr(script("peers"), "processor_flags", lambda: flags)


def test_llama_cpp_is_refused_without_an_instruction_set_that_the_processor_has(script, ice_lake, capsys):
    check = script("peer_llama_cpp").llama_cpp_instructions
    native = "CPU : SSE3 = 1 | SSSE3 = 1 | AVX = 1 | AVX2 = 1 | FMA = 1 | AVX512 = 1 | AVX512_VNNI = 1 | REPACK = 1 | "
    assert "AVX512_VNNI" in check(native) and "AVX512_VNNI" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="does not use AVX512_VNNI, which"):
        check(native.replace("VNNI = 1", "VNNI = 0"))
    with pytest.raises(SystemExit, match="does not use SSSE3, AVX, AVX2, FMA, AVX512, AVX512_VNNI, which"):
        check("CPU : SSE3 = 1 | LLAMAFILE = 1 | ")


def test_ctranslate2_is_refused_for_its_own_code_or_for_its_library(script, ice_lake):
    check = script("peers").ctranslate2_instructions
    log = "[info]  - Selected ISA: {}\n[info]  - GEMM_S8 backend: {} (packed: true)\n".format
    assert check(log("AVX512", "MKL")) == {"Selected ISA": "AVX512", "GEMM_S8 backend": "MKL (packed: true)"}
    with pytest.raises(SystemExit, match="does not use AVX512, which"):
        check(log("AVX2", "MKL"))
    with pytest.raises(SystemExit, match="does not use VNNI, which"):
        check(log("AVX512", "Ruy"))


def test_each_flag_is_tried_with_the_best_of_those_before_it(script):
    seconds = {("on", 512): 4, ("off", 512): 3, ("off", 128): 2}
    choices = {"-fa": ["on", "off"], "-ub": [512, 128]}
    found = script("peer_llama_cpp").best_flags(choices, lambda flags: seconds.pop(tuple(flags.values())))
    assert found["flags"] == {"-fa": "off", "-ub": 128} and len(found["trials"]) == 3


def test_engines_take_turns_and_their_medians_are_compared(script):
    times = iter([1, 6, 2, 5, 9, 7]).__next__
    part = script("large_lm_setup").in_turns({"graftlm int8": times, "llama.cpp Q8_0": times}, 3)
    table = script("tables").large_lm({"reading": part | {"tokens": 512}})["large-lm-speed"]
    assert "| graftlm int8 |  | 256.0 |" in table and "| int8, times as fast as Q8_0 |  | 3.0 |" in table
