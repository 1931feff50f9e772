"""Memory that other programs hold, that a container limits, or that runs out."""

import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
from stand_in import stand_in
from support import COLOURS, overfit, runtime_of, train, untrained

import graftlm
from graftlm import GraftError
from graftlm.config.settings import Decoding
from graftlm.core import hardware
from graftlm.engine.engine import RunningBatch
from graftlm.engine.generate import generate

GB, CPU = 10**9, torch.device("cpu")
V1_STAT = f"inactive_file 1\nactive_file 1\ntotal_inactive_file {GB // 2}\ntotal_active_file {GB // 2}\n"
V1 = {"memory.limit_in_bytes": 4 * GB, "memory.usage_in_bytes": 2 * GB, "memory.stat": V1_STAT}
V2 = {"memory.max": 4 * GB, "memory.current": 2 * GB, "memory.stat": f"file {GB}\ninactive_file {GB}\nactive_file 0\n"}
LIMITED = {
    "Docker": ("0::/\n", {"": V2}),
    "a cluster's job": ("0::/job/step\n", {"job": V2, "job/step": V2 | {"memory.max": "max"}}),
    "Docker with version 1": ("5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/\n", {"memory": V1}),
    "a job with version 1": (
        "4:memory:/job\n",
        {"memory/job": V1, "memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}},
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 GB of which 60 are free, and no swap. The function puts the process into cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own", raising=False)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path, raising=False)

    def limit(own, groups):
        (tmp_path / "own").write_text(own)
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / group / name).write_text(f"{content}\n")

    return limit


@pytest.mark.parametrize("place", LIMITED)
def test_a_containers_limit_counts_and_its_cached_files_do_not(machine, place):
    unlimited = hardware.total_memory(CPU), hardware.free_memory(CPU)
    machine(*LIMITED[place])
    assert (hardware.total_memory(CPU), hardware.free_memory(CPU)) == (4 * GB, 3 * GB)
    assert unlimited == (64 * GB, 60 * GB)


def test_inspect_and_train_go_by_what_a_container_has_left(machine, lm):
    machine("0::/\n", {"": V2 | {"memory.current": 5 * GB}})
    estimate = graftlm.inspect(COLOURS, "text", lm=lm, device="cpu", quiet=True)["estimate"]
    assert estimate["device_memory_gb"] == 4 and estimate["free_memory_gb"] < 1
    with pytest.raises(GraftError, match=r"has 0\.0 GB free"):
        train(COLOURS, lm, steps=1)


def test_a_gpu_that_others_fill_is_refused_but_torchs_idle_memory_is_free(lm):
    with stand_in("cuda"):
        torch.cuda.mem_get_info.return_value = (1000, 16 * GB)
        with pytest.raises(GraftError, match=r"cuda has 0\.0 GB free.*close the programs"):
            train(COLOURS, lm, device="cuda", steps=1)
        torch.cuda.memory_reserved.return_value, torch.cuda.memory_allocated.return_value = 3 * GB, GB
        assert hardware.free_memory(torch.device("cuda")) == 2 * GB + 1000


@pytest.fixture(scope="module")
def writer(lm):
    model, rows = untrained(lm)
    return model, rows * 4


def with_room_for(monkeypatch, requests, call="step", error=torch.OutOfMemoryError):
    """Returns the sizes of the batches that fitted. Nothing of a batch that failed may be left when the next runs."""
    sizes, failed, run = [], weakref.WeakSet(), getattr(RunningBatch, call)

    def limited(batch, argument):
        assert not set(failed) - {batch}
        if (size := len(batch.requests) + (len(argument) if call == "add" else 0)) > requests:
            failed.add(batch)
            raise error()
        sizes.append(size)
        run(batch, argument)

    monkeypatch.setattr(RunningBatch, call, limited)
    return sizes


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_batchs_cache_fits_the_free_memory(writer, engine, machine, monkeypatch):
    (model, rows), sizes = writer, with_room_for(monkeypatch, 100)
    token = sum(4 * heads * (key + value) for heads, key, value in model.lm.slot_shapes)
    settings = Decoding(beams=2, max_new_tokens=20)
    generate(runtime_of(model, engine), rows, settings)
    assert max(sizes) == len(rows)
    sizes.clear()
    machine("0::/\n", {"": V2 | {"memory.max": GB + 400 * token}})  # That is ten rows' beams, without their sources.
    generate(runtime_of(model, engine), rows, settings)
    assert 0 < max(sizes) <= 3


@pytest.mark.parametrize(
    ("engine", "call", "error", "settings"),
    [
        ("auto", "add", MemoryError, {"beams": 2, "require": ["cat"]}),
        ("static", "step", torch.OutOfMemoryError, {"temperature": 1.0, "n": 2, "seed": 3}),
        ("plain", "step", torch.OutOfMemoryError, {"beams": 2}),
    ],
)
def test_when_memory_runs_out_smaller_batches_write_the_same_texts(writer, engine, call, error, settings, monkeypatch):
    (model, rows), settings = writer, Decoding(max_new_tokens=6, **settings)

    def texts():
        results = generate(runtime_of(model, engine), rows, settings)
        return [[text.tokens for text in result.candidates] for result in results]

    expected, sizes = texts(), with_room_for(monkeypatch, 7, call, error)
    assert texts() == expected and max(sizes) == 6


def test_a_row_that_cannot_fit_alone_gets_advice(writer, monkeypatch):
    (model, rows), _ = writer, with_room_for(monkeypatch, 0)
    with pytest.raises(GraftError, match=r"ran out of memory\. Lower --beams"):
        generate(runtime_of(model), rows[:2], Decoding(max_new_tokens=3))


@pytest.mark.slow
def test_mps_gives_back_what_it_keeps_for_old_shapes(lm):
    with stand_in("mps"):
        emptied = torch.mps.empty_cache
        torch.mps.driver_allocated_memory.return_value = 8 * GB
        model = overfit(COLOURS, lm, device="mps", steps=3, decoding={"max_new_tokens": 3})
        assert emptied.call_count >= 3
        for work in (lambda: model.generate(COLOURS[0]), lambda: model.score(COLOURS[0], "sky")):
            emptied.reset_mock()
            work()
            assert emptied.called
        # While the tensors are in use, only the graphs are dropped, now and then.
        torch.mps.current_allocated_memory.return_value = 8 * GB
        emptied.reset_mock()
        for _ in range(hardware.MPS_TRIM_EVERY):
            hardware.trim_cache(torch.device("mps"))
        assert emptied.call_count == 1
