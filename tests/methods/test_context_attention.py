import pytest
import torch
from support import assert_equal, full_pass, lm_alone, random_targets, step_by_step, untrained
from transformers import AutoModelForCausalLM

from graftlm import GraftError

pytestmark = pytest.mark.slow

TARGETS = random_targets(3, 12)


def silenced(model):
    for cross in model.method.crosses:
        cross.attention.output.weight.data.zero_()
    return model


@pytest.mark.parametrize("family", ["gpt_neox", "opt", "gemma2", "olmo2"])
def test_the_fair_wiring_with_a_zero_output_map_is_the_lm(tiny_lm, family):
    model, rows = untrained(tiny_lm(family), "context-attn")
    plain, with_source = lm_alone(tiny_lm(family), model, TARGETS), torch.stack(full_pass(model, rows, TARGETS))
    torch.testing.assert_close(torch.stack(step_by_step(model, rows, TARGETS)), with_source, atol=2e-4, rtol=0)
    torch.testing.assert_close(torch.stack(full_pass(silenced(model), rows, TARGETS)), plain, atol=2e-4, rtol=0)
    assert (with_source - plain).abs().max() > 1e-3


@pytest.mark.parametrize(("family", "norm"), [("gpt2", ".ln_2."), ("llama", ".post_attention_layernorm.")])
def test_the_reference_wiring_with_a_zero_output_map_resets_the_second_norms(tiny_lm, family, norm):
    model, rows = untrained(tiny_lm(family), "context-attn:reference")
    for name, weight in model.lm.named_parameters():
        if norm in name:  # the tiny LM's are already at gain 1 and bias 0
            weight.data.uniform_(2, 3)
    assert_equal(torch.stack(full_pass(silenced(model), rows, TARGETS)), lm_alone(tiny_lm(family), model, TARGETS))


@pytest.mark.parametrize("wiring", ["fair", "reference"])
@torch.no_grad()
def test_a_block_computes_what_its_wiring_says(tiny_lm, wiring):
    model, rows = untrained(tiny_lm("gpt2"), "context-attn", wiring=wiring)
    plain = AutoModelForCausalLM.from_pretrained(tiny_lm("gpt2"), attn_implementation="sdpa").transformer
    for ours, theirs, cross in zip(model.lm.blocks, plain.h, model.method.crosses, strict=True):
        theirs.ln_2.weight.copy_(ours.ln_2.weight.uniform_(0.5, 2))
        cross.norm.weight.uniform_(0.5, 2)
        cross.attention.output.weight.normal_()
    source = model.encode_rows(rows[:1])
    source_kv, ids = model.method.encode_source(source), torch.tensor([source.decoder_starts[0] + TARGETS[0][:-1]])
    hidden = plain.wte(ids) + plain.wpe.weight[: ids.shape[1]]
    for block, cross, keys, values in zip(plain.h, model.method.crosses, source_kv.keys, source_kv.values, strict=True):
        first, second = (cross.norm, block.ln_2) if wiring == "fair" else (block.ln_2, cross.norm)
        hidden = hidden + block.attn(block.ln_1(hidden))[0]
        query = cross.attention.query(first(hidden))
        hidden = hidden + cross.attention.output((query @ keys[:, 0].mT / 32**0.5).softmax(-1) @ values[:, 0])
        hidden = hidden + block.mlp(second(hidden))
    expected = (plain.ln_f(hidden) @ plain.wte.weight.T).log_softmax(-1)[0, -12:]
    torch.testing.assert_close(full_pass(model, rows[:1], TARGETS[:1])[0], expected, atol=1e-4, rtol=0)


def test_the_reference_wiring_is_refused_where_there_is_no_second_norm(tiny_lm):
    with pytest.raises(GraftError, match="no norm of their own before the MLP"):
        untrained(tiny_lm("phi"), "context-attn:reference")
