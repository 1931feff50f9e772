"""How often the host waits for a GPU, counted on the stand-in, and the attention that needs no mask."""

import threading
from dataclasses import replace

import pytest
import torch
from stand_in import stand_in
from support import MIXED, MIXED_INPUTS, objective_of, prepare, runtime_of, untrained
from torch.nn.attention import varlen

from graftlm.config.settings import Decoding
from graftlm.engine.engine import Engine, Request
from graftlm.engine.runners.waits import RefuseWaits
from graftlm.lm import packed
from graftlm.training.loop.step import TrainStep
from graftlm.training.plan import build


@pytest.mark.parametrize(
    "settings", [{}, {"beams": 3, "no_repeat_ngram": 2}, {"temperature": 1.0, "n": 2, "top_p": 0.9, "stop": ["§§"]}]
)
@pytest.mark.parametrize(("engine", "steps_per_wait"), [("plain", 1), ("static", 8)])
@pytest.mark.slow
def test_the_host_waits_once_for_all_streams_and_never_within_a_step(lm, engine, steps_per_wait, settings):
    with stand_in("cuda") as gpu:
        model, rows = untrained(lm)
        runtime, decoding = runtime_of(model.to("cuda"), engine), Decoding(min_new_tokens=40, **settings)
        requests, loop = [Request(runtime, row, decoding, stream=True) for row in rows], Engine(9)
        for request in requests:
            loop.add_request(request)
        loop.step()
        gpu.waits.clear()
        loop.step(), loop.step()
        assert len(gpu.waits) == 2, gpu.waits
        assert [request.steps for request in requests] == [3 * steps_per_wait] * 3


def update_on_a_gpu(lm, **settings):
    plan = prepare(MIXED, lm, input=MIXED_INPUTS, precision="bfloat16", null_share=0.3, **settings)[1]
    torch.manual_seed(0)
    model = build(plan := replace(plan, device=torch.device("cuda", 0))).train()
    return TrainStep(objective := objective_of(model, plan)), objective.batches()


@pytest.mark.parametrize("tokens", [1, 1000])
@pytest.mark.slow
def test_an_update_waits_only_for_its_loss_and_its_norm(lm, tokens):
    with stand_in("cuda") as gpu:
        update, stream = update_on_a_gpu(lm, micro_batch_tokens=tokens, as_text=True)
        update(next(stream))
        gpu.waits.clear()
        update(next(stream))
        assert gpu.waits == ["item", "__float__"]


@pytest.mark.parametrize("settings", [{"as_text": True}, {"source_offset": -1.0}, {"prompt": "one two " * 30}])
@pytest.mark.slow
def test_packed_attention_gives_the_gradients_of_the_masked_one(lm, settings, monkeypatch):
    found, calls = [], []
    for is_exact in (packed.is_exact, lambda *_: False):
        with stand_in("cuda"), monkeypatch.context() as patch:
            kernel = varlen.varlen_attn
            patch.setattr(varlen, "varlen_attn", lambda *a, kernel=kernel, **k: calls.append(1) or kernel(*a, **k))
            patch.setattr(packed, "is_exact", is_exact)
            update, stream = update_on_a_gpu(lm, **settings)
            calls.clear()
            update.accumulate(next(stream))
            found.append(
                (torch.cat([w.grad.flatten() for w in update.weights if w.grad is not None]).cpu(), len(calls))
            )
    (ours, count), (masked, none) = found
    assert count >= 3 and not none and 0 < (ours - masked).norm() < 0.03 * masked.norm()


def test_a_kernel_that_is_wrong_or_missing_is_not_used(monkeypatch):
    gpu = torch.device("cuda", 0)
    with stand_in("cuda"), monkeypatch.context() as patch:
        assert packed.is_exact.__wrapped__(gpu, torch.bfloat16) and packed.is_exact.__wrapped__(gpu, torch.float16)
        kernel = varlen.varlen_attn
        patch.setattr(varlen, "varlen_attn", lambda *args, **options: kernel(*args, **options | {"scale": 1.0}))
        assert not packed.is_exact.__wrapped__(gpu, torch.bfloat16)
        patch.setattr(varlen, "varlen_attn", lambda: None)
        assert not packed.is_exact.__wrapped__(gpu, torch.bfloat16)


@pytest.mark.parametrize("wait", [torch.Tensor.item, bool, torch.nonzero, lambda x: x[x > 0], lambda x: x.to("meta")])
@torch.inference_mode()
def test_the_trial_before_a_capture_refuses_waits_in_its_own_thread_alone(wait):
    values, elsewhere = torch.ones(1), []
    with RefuseWaits():
        thread = threading.Thread(target=lambda: elsewhere.append(wait(values)))
        thread.start(), thread.join()
        assert values[torch.zeros(1, dtype=torch.long)].double().shape == (1,)
        with pytest.raises(RuntimeError, match="makes the host wait"):
            wait(values)
    assert len(elsewhere) == 1


@pytest.mark.slow
def test_dropout_without_gradients_runs_on_an_apple_gpu(tiny_lm):
    with stand_in("mps"):
        model, plan, _ = prepare(MIXED, tiny_lm("gpt2"), "psa:bottom-up", input="note:text", lm_dropout=0.1)
        update = TrainStep(objective_of(model.to("mps").train(), plan))
        assert update.accumulate(next(update.objective.batches())) > 0
