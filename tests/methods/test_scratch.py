"""The transformer from scratch, and the forms of it that take an LM's states."""

import pytest
import torch
from media_samples import encode
from support import COLOURS, assert_equal, full_pass, overfit, prepare, random_targets, step_by_step, train, untrained
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import graftlm
from graftlm.core.encoded import Encoded, length_mask
from graftlm.research.methods.transformer import Transformer
from graftlm.search.interface import Targets

pytestmark = pytest.mark.slow

TARGETS = random_targets(3, 6)
NOTES = [{"note": "a small cat", "text": "apple"}, {"note": "the dog", "text": "sky"}] * 4


def copy_attention(ours, theirs):
    theirs.in_proj_weight.copy_(torch.cat([ours.query.weight, ours.key_value.weight]))
    theirs.in_proj_bias.copy_(torch.cat([ours.query.bias, ours.key_value.bias]))
    theirs.out_proj.load_state_dict(ours.output.state_dict())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@torch.no_grad()
def test_it_matches_pytorchs_prenorm_transformer():
    ours = Transformer(10, 16, 4, 2, 0.0).double()
    theirs = nn.Transformer(16, 4, 2, 2, 64, 0.0, batch_first=True, norm_first=True).double()
    for block, layer in zip(
        [*ours.encoder, *ours.decoder], [*theirs.encoder.layers, *theirs.decoder.layers], strict=True
    ):
        copy_attention(block.attention, layer.self_attn)
        if hasattr(block, "cross"):
            copy_attention(block.cross, layer.multihead_attn)
        layer.linear1.load_state_dict(block.feed_forward[1].state_dict())
        layer.linear2.load_state_dict(block.feed_forward[3].state_dict())
    source, target, mask = (
        torch.randn(2, 5, 16).double(),
        torch.randn(2, 4, 16).double(),
        length_mask([5, 2], torch.device("cpu")),
    )
    causal = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64)
    expected = theirs(source, target, tgt_mask=causal, src_key_padding_mask=~mask, memory_key_padding_mask=~mask)
    assert_equal(ours.decode(target, ours.encode(Encoded(source, mask))), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_a_one_hot_mix_is_that_layer_of_the_lm(tiny_lm, family):
    model, rows = untrained(tiny_lm(family), "repr")
    source, inputs = model.encode_rows(rows), model.method.model.representation
    plain = AutoModelForCausalLM.from_pretrained(tiny_lm(family)).base_model
    setattr(plain, "ln_f" if family == "gpt2" else "norm", nn.Identity())
    ids = torch.tensor([source.decoder_starts[0] + ids[:-1] for ids in TARGETS])
    for layer, expected in enumerate(plain(ids, output_hidden_states=True).hidden_states):
        inputs.mix.weights.fill_(-torch.inf)[layer] = 0
        torch.testing.assert_close(inputs(source, Targets(TARGETS, range(3))), expected[:, -6:], atol=1e-4, rtol=1e-5)
    assert layer == 3


@pytest.mark.parametrize("family", ["opt", "granite"])
def test_a_family_that_projects_or_scales_its_embeddings_gives_its_layers(tiny_lm, family):
    model, rows = untrained(tiny_lm(family), "repr")
    torch.testing.assert_close(step_by_step(model, rows, TARGETS), full_pass(model, rows, TARGETS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "changes"), [("repr", False), ("transformer:tgt-elmo", False), ("transformer:tgt-ft", True)]
)
def test_an_update_changes_the_lm_only_under_fine_tuning(lm, method, changes):
    ours, theirs = overfit(COLOURS, lm, method, steps=1)._model, AutoModelForCausalLM.from_pretrained(lm)
    after = ours.lm.model.state_dict()
    assert any(not torch.equal(after[name], weight) for name, weight in theirs.state_dict().items()) == changes
    if method == "repr":
        embedding = ours.method.model.transformer.embedding.weight
        assert 0 < (embedding - theirs.get_input_embeddings().weight).abs().max() < 0.01


@pytest.mark.parametrize(("form", "changes"), [("elmo", False), ("ft", True)])
def test_a_source_lm_embeds_the_text_and_changes_only_under_fine_tuning(lm, tiny_encoder, form, changes, tmp_path):
    settings = {"source_lm": form, "source_model": tiny_encoder("bert"), "input": "note:text", "width": 16}
    model = train(NOTES, lm, "transformer", out=tmp_path / "model", summary_rows=0, **settings)
    assert model._model.encode_rows([{"note": "the dog"}]).lines == [[]]
    after = model._model.columns.encoders[0].pretrained.backbone.loaded().network.state_dict()
    before = AutoModel.from_pretrained(tiny_encoder("bert")).state_dict()
    assert any(not torch.equal(weight, before[name]) for name, weight in after.items()) == changes
    results = graftlm.load(tmp_path / "model", device="cpu").generate(NOTES[:2])
    assert [result.text for result in results] == ["apple", "sky"]
    assert_equal(results[0].token_logprobs, model.score(NOTES[0], "apple").token_logprobs)


@torch.no_grad()
def test_the_source_mix_is_of_every_normalised_layer(lm, tiny_encoder):
    settings = {"source_lm": "elmo", "source_model": tiny_encoder("bert"), "input": "note:text"}
    encoder = prepare(NOTES, lm, "transformer", **settings)[0].columns.encoders[0]
    mix, projection = encoder.pretrained.projection
    mix.weights.normal_()
    loaded = encoder.pretrained.backbone.loaded()
    layers = loaded.network(**loaded.preprocessor("the dog", return_tensors="pt"), output_hidden_states=True)
    normed = [nn.functional.layer_norm(state, state.shape[-1:]) for state in layers.hidden_states]
    mixed = sum(share * state for share, state in zip(mix.weights.softmax(0), normed, strict=True))
    torch.testing.assert_close(encode(encoder, ["the dog"]).states, projection(mixed), atol=1e-2, rtol=0)


def test_shared_embeddings_save_one_matrix(lm):
    models = [untrained(lm, "transformer", share_embeddings=shared)[0] for shared in (False, True)]
    apart, shared = (sum(weight.numel() for weight in model.adapter_state_dict().values()) for model in models)
    assert apart - shared == models[0].lm.vocabulary_size * 32
