"""A model whose LM is rounded: the kernel against torch, and the flag from the outside."""

import json

import pytest
import torch
from support import COLOURS, MIXED, overfit, random_targets, runtime_of, slow_except, train, untrained, write_csv
from test_runners import ROWS, lively
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.config.settings import Decoding, Running
from graftlm.engine.generate import generate
from graftlm.engine.journal import _weights
from graftlm.engine.score import score_targets, top_logprobs
from graftlm.lm.dense import ACTIVATIONS
from graftlm.server.models import load_models

PROMPT = "one two three four five six " * 7 + "up"
SIZES = {"hidden_size": 64, "initializer_range": 0.1}


def scores_of(runtime, rows):
    return score_targets(runtime, rows, [[ids] for ids in random_targets(len(rows), 12)])


def scores(model, engine):
    return torch.tensor(scores_of(runtime_of(model, engine), ROWS)).flatten()


@pytest.mark.parametrize("family", slow_except(ACTIVATIONS, "qwen3"))
def test_the_kernel_agrees_with_torch_and_both_are_near_the_unrounded_lm(tmp_path, family):
    folder = save_tiny_lm(tmp_path, family, spare_rows=5, **SIZES)
    model = lively(untrained(folder, tune="lora", lora_rank=5, prompt=PROMPT, quantize="int8")[0])
    model.lm.round_to(None)
    exact = scores(model, "plain")
    for form, tolerance in (("int8", 0.03), ("int4", 0.35)):
        model.lm.round_to(form)
        assert runtime_of(model, "auto").backend.explain().endswith(f"{form})")
        assert (scores(model, "auto") - scores(model, "plain")).abs().mean() < 0.03
        assert 0 < (scores(model, "auto") - exact).abs().mean() < tolerance < 0.6 * exact.std()


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_no_bit_depends_on_the_batch_or_on_a_shared_beginning(tmp_path, form):
    folder = save_tiny_lm(tmp_path, "llama", **SIZES)
    model = lively(untrained(folder, tune="lora", prompt=PROMPT, as_text=True, quantize=form)[0])

    def written(rows):
        texts = generate(runtime_of(model, "auto"), rows, Decoding(beams=2, min_new_tokens=5, max_new_tokens=5))
        return [(text._ids, text.token_logprobs) for text in texts]

    together = written(ROWS)
    assert together[:2] == [*written(ROWS[:1]), *written(ROWS[1:2])]
    vars(model.template)["beginning"] = []
    assert written(ROWS) == together


@pytest.mark.slow
def test_the_flag_reaches_writing_and_scoring(colours, cli, tmp_path):
    table, perplexities = write_csv(tmp_path / "rows.csv", COLOURS), []
    for form, shown in (("none", "float32"), ("int8", "int8"), ("int4", "int4")):
        status, text, log = cli("generate", colours, "colour=red", "--quantize", form, "--explain")
        assert (status, text) == (0, "apple\n") and "Engine: kernel (" in log and f"{shown})" in log
        report = json.loads(cli("evaluate", colours, table, "--json", "--quantize", form)[1])
        perplexities.append(report["metrics"]["perplexity"])
    assert len(set(perplexities)) == 3 and perplexities[1] == pytest.approx(perplexities[0], rel=0.015)


@pytest.mark.parametrize("engine", ["plain", "static"])
def test_the_other_runners_take_a_rounded_lm(colours, engine):
    model = graftlm.load(colours, device="cpu", quantize="int8", engine=engine)
    assert model.generate(COLOURS[0]).text == "apple" and model.explain().startswith(f"{engine} (int8), because")


def test_the_likeliest_tokens_are_those_of_the_rounded_model(colours):
    rounded = graftlm.load(colours, device="cpu", quantize="int8")
    text = rounded.generate(COLOURS[0], beams=1)
    best, exact = (
        [tokens[0][1] for tokens in top_logprobs(model._runtime, {"colour": "red"}, text._ids, 1)]
        for model in (rounded, graftlm.load(colours, device="cpu"))
    )
    assert exact != pytest.approx(text.token_logprobs, abs=2e-6) == best


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_saving_keeps_the_exact_weights(tiny_lm, tmp_path, tune):
    model = train(MIXED, tiny_lm("gpt2"), steps=2, out=tmp_path / "first", tune=tune, summary_rows=0)
    loaded = graftlm.load(tmp_path / "first", device="cpu", quantize="int8")
    loaded.generate(MIXED, max_new_tokens=2)
    loaded.save(tmp_path / "copy")
    copy = graftlm.load(tmp_path / "copy", device="cpu")
    torch.testing.assert_close(copy._model.state_dict(), model._model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_model_that_cannot_be_quantised_says_so_and_still_writes(tiny_lm, tmp_path, capsys):
    overfit(COLOURS, tiny_lm("phi"), out=tmp_path, steps=25)
    assert graftlm.load(tmp_path, device="cpu", quantize="int8").generate(COLOURS[0]).text == "apple"
    assert "The LM is not quantised, and runs as it was saved: the C kernel cannot" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_journal_knows_a_rounded_lm_by_its_stored_weights_as_the_release_did(tmp_path, dtype):
    lm = save_tiny_lm(tmp_path / "lm", "llama", dtype=torch.bfloat16)
    overfit(COLOURS, lm, out=tmp_path / "model", steps=1, tune="lora")
    exact, int8, int4 = (
        _weights(graftlm.load(tmp_path / "model", device="cpu", dtype=dtype, quantize=form)._runtime)
        for form in ("none", "int8", "int4")
    )
    assert int8 == [f"torch.{dtype}", True, exact[2]] and int4 not in (exact, int8)


@pytest.mark.slow
def test_grafts_share_one_rounded_lm_and_keep_their_own_lora(tiny_lm, tmp_path):
    folders = {name: tmp_path / name for name in ("first", "second")}
    for seed, folder in enumerate(folders.values()):
        train(MIXED, tiny_lm("llama"), out=folder, steps=3, seed=seed, as_text=True, summary_rows=0, quantize="int8")
    served, row = load_models(folders, Running(device="cpu")), {"note": "cat"}
    assert served["first"].runtime.backend is served["second"].runtime.backend
    shared = [scores_of(each.runtime, [row]) for each in served.values()]
    alone = [scores_of(graftlm.load(folder, device="cpu")._runtime, [row]) for folder in folders.values()]
    assert shared == alone and shared[0] != shared[1]
