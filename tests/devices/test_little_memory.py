"""Memory that other programs hold, that a container limits, or that runs out."""

import shutil
import weakref
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
import torch
from stand_in import stand_in
from support import COLOURS, overfit, prepare, runtime_of, train, untrained
from transformers import AutoConfig

import graftlm
from graftlm import GraftError
from graftlm.config.settings import Decoding
from graftlm.core import hardware
from graftlm.core.pretrained import Reference
from graftlm.engine import budget, score
from graftlm.engine.engine import Engine, Request, RunningBatch
from graftlm.engine.generate import generate, stream
from graftlm.lm import families, memory
from graftlm.lm.probe import load_lm
from graftlm.search.search import SearchState
from graftlm.storage.models import save_model
from graftlm.training.dataset import read_dataset
from graftlm.training.inspect import estimate
from graftlm.training.plan import choices, make_plan, presets
from graftlm.training.plan.memory import Footprint, fit_memory
from graftlm.training.run import _as_started
from graftlm.training.settings import parse_settings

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

KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
SHAPES = {
    "SmolLM2-1.7B": ("llama", 24, 2048, 8192, 32, 32, 64, 49152),
    "Llama-3.2-3B": ("llama", 28, 3072, 8192, 24, 8, 128, 128256),
    "Qwen3-4B": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151936),
}


def config_of(name):
    family, *sizes = SHAPES[name]
    return AutoConfig.for_model(family, tie_word_embeddings=True, **dict(zip(KEYS.split(), sizes, strict=True)))


def leaving(size):
    """The cgroups of a container that has this many bytes free."""
    return "0::/\n", {"": V2 | {"memory.max": GB + int(size)}}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 GB of which 60 are free, and no swap. The function puts the process into cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(shared=0))
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="linux"))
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


def test_the_files_that_this_process_has_mapped_are_not_free(machine, monkeypatch):
    machine(*LIMITED["Docker"])
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(shared=GB))
    assert hardware.free_memory(CPU) == 2 * GB


@pytest.mark.parametrize(
    ("name", "gigabytes", "slot"),
    [
        ("SmolLM2-1.7B", [6.85, 3.42, 1.04, 1.75, 0.99], 393_216),
        ("Llama-3.2-3B", [12.85, 6.43, 2.25, 3.28, 1.95], 229_376),
        ("Qwen3-4B", [16.09, 8.04, 2.67, 4.10, 2.40], 294_912),
    ],
)
def test_the_sums_for_real_shapes(name, gigabytes, slot):
    shape, wide, half = families.shape_of(config_of(name)), torch.float32, torch.bfloat16
    forms = [(wide,), (half,), (half, 4), (wide, None, "int8"), (wide, None, "int4")]
    assert [memory.weight_bytes(shape, *form) / GB for form in forms] == pytest.approx(gigabytes, abs=0.01)
    assert 4 * shape.slot == slot


def test_each_layer_counts_with_its_own_heads(tiny_lm):
    config = families.load_config(Reference(tiny_lm("gemma4_text")))
    widths = [layer.head_dim * layer.num_key_value_heads for layer in config.per_layer_config]
    assert families.shape_of(config).slot == 2 * sum(widths)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_the_sums_equal_what_a_loaded_lm_and_its_cache_take(tiny_lm, family):
    model, rows = untrained(tiny_lm(family), tune="frozen")
    engine, runtime = Engine(1), runtime_of(model, "auto")
    engine.add_request(Request(runtime, rows[0], Decoding(min_new_tokens=5)))
    engine.step()
    [batch] = engine._batches.values()
    cache = batch.runner.sequences[0].cache.cache
    assert cache.nbytes / cache.shape[3] == budget.Budget(runtime.backend).slot == 4 * model.lm.shape.slot
    assert model.lm.weight_bytes == sum(weight.nbytes for weight in model.lm.parameters())


@pytest.mark.parametrize(
    ("free", "fix"),
    [(4, r"--quantize int8 it would take 1\.7"), (2, "--quantize int4"), (1, "--quantize int4"), (0.5, "Close the")],
)
def test_an_lm_that_cannot_fit_is_refused_with_a_form_that_would(machine, tmp_path, free, fix):
    config_of("SmolLM2-1.7B").save_pretrained(tmp_path / "lm")  # It has no weights to read.
    machine(*leaving(free * GB))
    with pytest.raises(GraftError, match=rf"needs 6\.8 GB for its weights, and cpu has {free:.1f} GB free.*{fix}"):
        load_lm(Reference(str(tmp_path / "lm")), 49152, torch.float32, CPU, False)


def test_an_lm_that_cannot_fit_is_still_exported(machine, lm, tmp_path, cli):
    save_model(prepare(COLOURS, lm, as_text=True, tune="lora")[0], tmp_path / "model", False, False)
    machine(*leaving(1))
    assert "for its weights" in cli("generate", tmp_path / "model", "colour=red")[2]
    assert cli("export", tmp_path / "model", "--out", tmp_path / "plain")[0] == 0


def test_an_lm_is_chosen_only_if_it_fits_and_a_resumed_run_keeps_its_own(machine, lm, tmp_path, monkeypatch):
    shutil.copytree(lm, larger := str(tmp_path / "larger"))
    monkeypatch.setattr(choices, "DEFAULT_LM", lm)
    monkeypatch.setattr(presets, "PRESETS", (presets.Preset(lm=larger), presets.Preset(lm=lm), *presets.PRESETS))

    def plan(**started):
        settings, options = parse_settings({"target": "text", "device": "cpu"})
        settings = _as_started(settings, started)
        return make_plan(read_dataset(COLOURS, None, settings), settings, options)

    roomy = plan()
    machine(*leaving(GB))
    assert (roomy.lm.name, (tight := plan()).lm.name) == (larger, lm)
    assert "larger does not fit in the free memory" in tight.reasons["lm"]
    assert plan(**roomy.settings.model_dump()).lm.name == larger


def test_training_on_a_rounded_lm_is_smaller_and_runs_the_lower_layers_once(machine, lm):
    rows = [{"note": f"{number} " + "one two " * 20, "text": "cat dog " * 10} for number in range(40)]
    plan = prepare(rows, lm, input=["note:text"], tune="lora", tune_layers=12, epochs=3, summary_rows=0)[1]
    plan = replace(plan, lm_config=config_of("SmolLM2-1.7B"))
    exact, rounded = (fit_memory(replace(plan, spec=plan.spec.replace(quantize=form))) for form in (None, "int8"))
    sizes = Footprint(exact), Footprint(rounded)
    # The weights in int8, the second copies of 12 layers and of the head, and what training LoRA takes.
    assert sizes[1].weight_bytes / GB == pytest.approx(1.746 + 0.822 + 0.103 + 16 * sizes[1].trained / GB, abs=0.01)
    assert sizes[1].training_bytes < 4.5 * GB < 9 * GB < sizes[0].training_bytes
    spared = 2 * len(rows) * float(plan.train.sample_lengths().mean()) * sizes[1].blocks
    assert estimate._flops(exact, sizes[0]) - estimate._flops(rounded, sizes[1]) == pytest.approx(spared, rel=0.2)
    machine(*leaving(5 * sizes[1].states[0]))
    assert sizes[1].states[1] == pytest.approx(0.5)
    assert Footprint(replace(rounded, device=torch.device("cuda"))).quantize is None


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


def finish(engine, requests):
    """Returns the requests of each step."""
    engine.waiting += requests
    steps = []
    while len(engine):
        steps.append(engine.step())
    return steps


def size_of(request, steps):
    lm = request.runtime.model.lm
    slots, logits = request.source_slots + request.batch_rows * steps, request.batch_rows * lm.vocabulary_size
    return slots * memory.slot_bytes(lm, lm.dtype) + 4 * budget.LOGIT_COPIES * logits


@pytest.mark.parametrize(("engine", "serving"), [("auto", False), ("auto", True), ("static", True), ("plain", False)])
def test_a_batch_fits_the_free_memory_with_its_padding(writer, engine, serving, machine):
    (model, rows), settings, room = writer, Decoding(beams=2, min_new_tokens=4, max_new_tokens=4), 1 << 18
    runtime = runtime_of(model, engine)
    roomy, tight = ([Request(runtime, row, settings) for row in rows] for _ in range(2))
    assert len(finish(Engine(64, serving), roomy)[0]) == len(rows)
    machine(*leaving(3 * room + 10))
    sizes = [[size_of(request, 4) for request in step] for step in finish(Engine(64, serving), tight)]
    taken = [sum(step) if engine == "auto" else len(step) * max(step) for step in sizes]
    assert room - max(map(max, sizes)) < max(taken) <= room and 1 < len(sizes[0]) < len(rows)
    assert [each.results()[0].tokens for each in tight] == [each.results()[0].tokens for each in roomy]
    machine(*leaving(1))
    assert [len(step) for step in finish(Engine(64, serving), [replace(each, outcome=None) for each in tight[:2]])] == [
        1
    ] * 8


def test_a_large_lm_on_a_cpu_keeps_to_a_small_batch_unless_a_server_is_told_to_fill_it(writer, machine, monkeypatch):
    (model, rows), runtime = writer, runtime_of(writer[0], "auto")
    monkeypatch.setattr(model.lm, "shape", families.shape_of(config_of("SmolLM2-1.7B")))
    monkeypatch.setattr(model.lm, "weight_bytes", memory.weight_bytes(model.lm.shape, torch.float32, None, "int8"))
    monkeypatch.setattr(runtime.backend.kernel, "slot_bytes", 2 * model.lm.shape.slot)

    def admitted(fills_room=False, **settings):
        engine = Engine(128, fills_room=fills_room)
        engine.waiting += [Request(runtime, rows[2], Decoding(beams=8, **settings)) for _ in range(16)]
        return engine._admissible()

    usual = model.spec.decoding.max_new_tokens
    each = (budget.source_slots(runtime, rows[2]) + 8 * usual) * runtime.backend.kernel.slot_bytes
    assert 1 < admitted(max_new_tokens=usual) == 0.35 * GB // each < 16 == admitted(True, max_new_tokens=usual)
    # A generous limit costs nothing, unless the texts are sure to reach it.
    assert admitted(max_new_tokens=200) == admitted(max_new_tokens=usual)
    assert admitted(max_new_tokens=200, min_new_tokens=200) == 1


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


def failing_once(monkeypatch, after):
    """Memory runs out in the search, rather than in the model."""
    calls, step = count(), SearchState.step

    def limited(search, *scores):
        if next(calls) == after:
            raise MemoryError
        step(search, *scores)

    monkeypatch.setattr(SearchState, "step", limited)


@pytest.mark.parametrize("engine", ["auto", "static"])
def test_a_server_starts_its_texts_again_as_they_were_and_then_recovers(writer, engine, monkeypatch):
    (model, rows), settings = writer, Decoding(temperature=5.0, min_new_tokens=6, max_new_tokens=6)
    runtime, server = runtime_of(model, engine), Engine(4, serving=True)
    server.waiting += (requests := [Request(runtime, row, settings, stream=True) for row in rows])
    failing_once(monkeypatch, 3)
    assert [len(server.step()) for _ in range(4)] == [4, 4, 4, 0]
    streamed = [tuple(request.settled[0]) for request in requests[:4]]
    assert all(request.outcome is None for request in requests) and len(set(streamed)) == 4
    steps = finish(server, [])
    assert (steps[0], len(steps[6])) == (requests[:2], 4)
    assert [request.results()[0].tokens[:3] for request in requests[:4]] == streamed


def test_a_stream_that_starts_again_repeats_nothing(writer, monkeypatch):
    (model, rows), settings = writer, Decoding(temperature=1.0, seed=1, min_new_tokens=8, max_new_tokens=8)
    expected = list(stream(runtime_of(model), rows[0], settings, True))
    failing_once(monkeypatch, 5)
    assert list(stream(runtime_of(model), rows[0], settings, True)) == expected and len(expected) > 3


def test_in_a_server_only_the_request_that_cannot_fit_alone_fails(writer, monkeypatch):
    (model, rows), add = writer, RunningBatch.add
    runtime, server = runtime_of(model, "auto"), Engine(8, serving=True)
    requests = [Request(runtime, row, Decoding(min_new_tokens=3, max_new_tokens=3)) for row in rows[:6]]

    def limited(batch, new):
        if new == [requests[2]]:
            raise torch.OutOfMemoryError
        add(batch, new)

    monkeypatch.setattr(RunningBatch, "add", limited)
    steps = finish(server, requests)
    assert "Lower --beams" in str(requests[2].outcome) and steps[-1] == requests[3:]
    assert [request.steps for request in requests] == [3, 3, 0, 3, 3, 3]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_scoring_fits_the_free_memory_and_halves_its_batches(writer, engine, machine, monkeypatch):
    (model, rows), sizes, most, run = writer, [], 100, score._token_logprobs
    runtime, targets = runtime_of(model, engine), [[[5, 6, 7 + number], [8]] if number else [] for number in range(12)]

    def limited(runtime, rows, targets, *rest):
        if len(targets.ids) > most:
            raise MemoryError
        sizes.append(len(targets.ids))
        return run(runtime, rows, targets, *rest)

    def scores():
        sizes.clear()
        found = score.score_targets(runtime, rows, targets)
        assert [list(map(len, row)) for row in found] == [list(map(len, row)) for row in targets]
        return [value for row in found for text in row for value in text]

    monkeypatch.setattr(score, "_token_logprobs", limited)
    expected = pytest.approx(scores(), abs=1e-4)
    assert sizes == [22]
    most = 5
    assert scores() == expected and sum(sizes) == 22 and max(sizes) > 2
    most = 100
    machine(*leaving(1))
    assert scores() == expected and max(sizes) == (2 if engine == "auto" else 1)
    most = 0
    with pytest.raises(GraftError, match="ran out of memory"):
        scores()

    # A process that made more passes of a sharded LM than the others would wait for them for ever.
    monkeypatch.setattr(type(model.lm), "is_sharded", True)
    most = 100
    assert scores() == expected and sizes == [22]
    most = 5
    with pytest.raises(GraftError, match="ran out of memory"):
        scores()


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
