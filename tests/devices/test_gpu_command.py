"""benchmarks/gpu.py, which `make gpu` runs, at a tiny size."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from stand_in import stand_in

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run_script(*words):
    return subprocess.run([sys.executable, BENCHMARKS / "gpu.py", *words], capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_parts_run_alone_end_at_their_limit_and_share_a_summary(tmp_path):
    finished = run_script(tmp_path, "e2e-gpt2", "--device=cpu", "--tiny")
    assert finished.returncode == 0, (tmp_path / "e2e-gpt2.log").read_text()
    assert run_script(tmp_path, "tests", "memory-gpt2", "--limit=0.1").returncode == 1
    summary = (tmp_path / "summary.md").read_text()
    for row in ("| tests | out of time |", "| memory-gpt2 | out of time |", "| e2e-gpt2 | passed |", "| Trainer | "):
        assert row in summary
    assert "mps has no part e2e-gpt2" in run_script(tmp_path, "e2e-gpt2", "--device=mps").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "row"),
    [("decoding-smollm2", "graftlm static"), ("memory-gpt2", "Beam search, graftlm")],
)
def test_the_benchmarks_cuda_branches_run_on_the_stand_in(benchmark_module, part, row, monkeypatch, tmp_path):
    decoding, memory = benchmark_module("speed_decoding"), benchmark_module("speed_memory")
    for device in ("cpu", "cuda"):
        works = {"single": decoding.Work(1, 32, 1, 2), "beams": decoding.Work(2, 40, 2, 2)}
        monkeypatch.setitem(decoding.WORKS, device, works)
    for name, value in {"SOURCE": 10, "TARGET": 5}.items():
        monkeypatch.setattr(memory, name, value)
    monkeypatch.setattr(decoding, "seconds", lambda run: len(run()))  # once is enough
    with stand_in("cuda"):
        figures = benchmark_module("gpu").measure(part, tmp_path, "cuda", tiny=True)
    assert f"\n| {row} | " in "".join(benchmark_module("speed_report").tables(figures).values())


def test_the_random_lms_have_as_many_weights_as_the_real_ones(benchmark_module):
    shapes, counts = benchmark_module("random_inputs").SHAPES, {}
    for name, shape in shapes.items():
        with torch.device("meta"):
            lm = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shape))
        counts[name] = lm.num_parameters()
    large = {"Qwen3-4B": 4_022_468_096, "Llama-3.2-3B": 3_212_749_824}
    assert counts == {"GPT-2": 124_439_808, "SmolLM2-135M": 134_515_008} | large
