"""Hybrids, mixtures of experts, and families whose attention or blocks are not the usual ones."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    COLOURS,
    MIXED,
    MIXED_INPUTS,
    full_pass,
    prepare,
    random_targets,
    step_by_step,
    train,
    untrained,
)
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM

import graftlm
from graftlm import GraftError
from graftlm.core.paths import file_digest
from graftlm.core.pretrained import Reference
from graftlm.lm import families
from graftlm.storage.models import GRAFT_WEIGHTS
from graftlm.training.plan import build

pytestmark = pytest.mark.slow

SHORT = {"steps": 2, "summary_rows": 0, "validate_every": 2, "decoding": {"max_new_tokens": 4}, "input": MIXED_INPUTS}


@pytest.mark.parametrize("family", ["lfm2", "falcon_h1"])
def test_each_beam_of_a_hybrid_keeps_its_own_state_in_the_fast_engine(tiny_lm, family, tmp_path):
    train(MIXED, tiny_lm(family), tune="lora", out=tmp_path, **SHORT)
    plain, fast = (graftlm.load(tmp_path, device="cpu", engine=engine) for engine in ("plain", "auto"))
    assert fast._runtime.backend.explain().startswith("static")
    for row, result in zip(MIXED, fast.generate(MIXED, beams=3, max_new_tokens=6), strict=True):
        alone = plain.generate(row, beams=3, max_new_tokens=6)
        assert alone.tokens == result.tokens and alone.logprob == pytest.approx(result.logprob, abs=1e-3)


def test_a_hybrid_learns_from_vectors_alone(tiny_lm):
    model = train(COLOURS, tiny_lm("lfm2"), columns={"colour": {"read": False}}, summary_rows=0, validate_every=30)
    assert [result.text for result in model.generate(COLOURS[:2])] == ["apple", "sky"]


@pytest.mark.parametrize(("family", "method"), [("llama4_text", "prefix"), ("phimoe", "psa")])
def test_lora_trains_the_experts_and_leaves_the_routers(tiny_lm, family, method, tmp_path):
    model = train(MIXED, tiny_lm(family), method, tune="lora", out=tmp_path, **SHORT)
    moved = [name for name, weight in model._model.lm.added_weights().items() if "lora_B" in name and weight.any()]
    assert any("experts" in name for name in moved) and not any("router" in name for name in moved)
    assert graftlm.load(tmp_path).generate(MIXED[0]).tokens == model.generate(MIXED[0]).tokens


def test_granites_mixers_get_an_adapter_only_where_a_stored_model_or_run_has_one(tiny_lm):
    model, plan, _ = prepare(MIXED, tiny_lm("granitemoehybrid"), tune="lora")
    stored = build(replace(plan, spec=plan.spec.replace(lora_on_mixers=True)))
    added = stored.lm.added_weights().keys() - model.lm.added_weights().keys()
    assert added and all("mamba.out_proj" in name for name in added)


def test_a_folder_without_the_experts_adapters_gives_the_scores_that_it_did(tiny_lm, tmp_path):
    model, part = train(MIXED, tiny_lm("mixtral"), tune="lora", out=tmp_path, **SHORT), "experts"
    for name, weight in model._model.lm.added_weights().items():
        if part in name:
            weight.data.zero_()
    [path] = tmp_path.glob(f"*/{GRAFT_WEIGHTS}")
    stored = load_file(path)
    save_file(kept := {name: tensor.clone() for name, tensor in stored.items() if part not in name}, path)
    manifest = json.loads((tmp_path / "graftlm.json").read_text())
    manifest["sha256"][path.name] = file_digest(path)
    (tmp_path / "graftlm.json").write_text(json.dumps(manifest))
    scores = [each.score(MIXED[0], "one two").logprob for each in (model, graftlm.load(tmp_path, device="cpu"))]
    assert len(kept) < len(stored) and scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_lora_leaves_a_tower_alone(tiny_lm):
    names = prepare(COLOURS, tiny_lm("gemma3"), tune="lora")[0].lm.added_weights()
    assert names and not any("vision" in name for name in names)


@pytest.mark.parametrize(("family", "changes"), [("llama4_text", {"floor_scale": 4}), ("deepseek_v32", {})])
def test_prefix_is_exact_where_padding_would_change_the_attention(tmp_path, family, changes):
    folder, targets = save_tiny_lm(tmp_path, family, **changes), random_targets(3, 6)
    model, rows = untrained(folder, "prefix", as_text=True)
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        texts = [ids + target[:-1] for ids, target in zip(model.encode_rows(rows).ids, targets, strict=True)]
        expected = [plain(torch.tensor([ids]), use_cache=False).logits[0, -6:].log_softmax(-1) for ids in texts]
    for actual in (full_pass(model, rows, targets), step_by_step(model, rows, targets)):
        torch.testing.assert_close(list(actual), expected, atol=2e-4, rtol=1e-4)


def test_context_attention_names_its_obstacle_in_gemma_3n(tiny_lm):
    with pytest.raises(GraftError, match="cannot be used with the method context-attn"):
        untrained(tiny_lm("gemma3n_text"), "context-attn")


@pytest.mark.parametrize("method", ["shallow-fusion", "psa"])
def test_gemma_4_serves_the_methods_that_give_it_no_vectors_as_tokens(tiny_lm, method):
    (model, rows), targets = untrained(tiny_lm("gemma4_text"), method), random_targets(3, 3)
    torch.testing.assert_close(step_by_step(model, rows, targets), full_pass(model, rows, targets), atol=2e-4, rtol=0)


def test_the_cue_of_gpt_oss_opens_the_final_channel(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|channel|>", "<|message|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    model, _, _ = prepare(COLOURS, save_tiny_lm(tmp_path, "gpt_oss", tokenizer))
    assert model.spec.frame.cue.endswith("assistant<|channel|>final<|message|>")


def test_mxfp4_is_loaded_unrounded(tmp_path):
    config = families.load_config(Reference(str(save_tiny_lm(tmp_path, "gpt_oss"))))
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    assert families.load_config(Reference(str(tmp_path))).quantization_config["dequantize"] is True
