"""PSA and prefix against each family's own forward pass."""

from dataclasses import replace

import pytest
import torch
from support import (
    MIXED,
    MIXED_INPUTS,
    assert_equal,
    full_pass,
    random_targets,
    slow_except,
    step_by_step,
    train,
    untrained,
)
from tiny_lms import HYBRIDS, PREFIX_ONLY, THROUGH_THE_SEAM, WINDOW
from transformers import AutoModelForCausalLM

import graftlm
from graftlm import GraftError
from graftlm.core.encoded import Encoded
from graftlm.search.interface import Source, Targets

CASES = [(family, "psa") for family in THROUGH_THE_SEAM | HYBRIDS]
CASES += [(family, "prefix") for family in (*PREFIX_ONLY, "stablelm", "opt", "mistral", "lfm2")]
# Between them, these have every way in which families place, hide, scale or cap their attention.
DISTINCT = ["gpt2", "opt", "gemma2", "gpt_oss"]
TARGETS = random_targets(3, 20)  # well beyond the window


@torch.no_grad()
def reference_logprobs(folder, texts):
    """Of each text's tokens after its first, from the unmodified LM."""
    options = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    plain = AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    return [plain(input_ids=torch.tensor([ids[:-1]]), use_cache=False).logits[0].log_softmax(-1) for ids in texts]


def in_float64(folder, method, **settings):
    model, rows = untrained(folder, method, **settings)
    model.lm.model.set_experts_implementation("eager")  # the grouped kernel takes no float64
    # Some of these round their mask to float32, where float64's lowest value makes left padding NaN.
    return model if model.lm.cache_argument else model.double(), rows


@pytest.mark.parametrize(("family", "method"), slow_except(CASES, *DISTINCT, "llama", "lfm2", "bloom"))
def test_a_read_source_gives_the_logits_of_the_joined_text(tiny_lm, family, method):
    model, rows = in_float64(tiny_lm(family), method, as_text=True)
    sources = model.encode_rows(rows).ids
    assert len(sources[2]) > 3 * WINDOW
    joined = reference_logprobs(
        tiny_lm(family), [[*ids, *target] for ids, target in zip(sources, TARGETS, strict=True)]
    )
    expected = [logprobs[-20:] for logprobs in joined]
    assert_equal(full_pass(model, rows, TARGETS), expected)
    assert_equal(step_by_step(model, rows, TARGETS), expected)


@pytest.mark.parametrize(
    ("family", "method"),
    slow_except([case for case in CASES if case[0] in (*DISTINCT, "lfm2", "bloom", "mamba")], "gemma2", "lfm2"),
)
def test_cache_batch_and_later_tokens_change_nothing(tiny_lm, family, method):
    model, rows = in_float64(tiny_lm(family), method, kinds={"label": {"vectors": 4}})
    together = full_pass(model, rows, TARGETS)
    assert_equal(step_by_step(model, rows, TARGETS), together)
    assert_equal([full_pass(model, [row], [ids])[0] for row, ids in zip(rows, TARGETS, strict=True)], together)
    shorter = [ids[:length] for ids, length in zip(TARGETS, (20, 1, 9), strict=True)]
    assert_equal(full_pass(model, rows, shorter), [a[: len(b)] for a, b in zip(together, shorter, strict=True)])


@pytest.mark.parametrize("family", DISTINCT)
def test_masking_the_whole_source_gives_the_lm(tiny_lm, family):
    model, rows = in_float64(tiny_lm(family), "psa")
    ids = torch.tensor(TARGETS)
    with torch.no_grad():
        source_kv = model.method.encode_source(model.encode_rows(rows))
        masked, unmasked = (
            model.lm.logits(model.lm(ids[:, :-1], ids[:, :-1] >= 0, kv)).log_softmax(-1)
            for kv in (replace(source_kv, mask=torch.zeros_like(source_kv.mask)), source_kv)
        )
    assert_equal(masked, torch.cat(reference_logprobs(tiny_lm(family), TARGETS)))
    assert (unmasked - masked).abs().max() > 0.01


@pytest.mark.parametrize("family", ["gemma", "bloom"])
def test_a_mapper_that_returns_embeddings_is_a_prompt(tiny_lm, family):
    model, _ = in_float64(tiny_lm(family), "prefix")
    model.method.mapper = torch.nn.Identity()
    prompt, cue, target = [11, 12, 13, 14], [20], TARGETS[0]
    with torch.no_grad():
        source = Source([cue], 0, 1, Encoded.pad([model.lm.embed(torch.tensor(prompt))]))
        prediction = model.method.predict(source, Targets([target], [0]))
        actual = prediction.head(*prediction.features).log_softmax(-1)
    assert_equal(actual, reference_logprobs(tiny_lm(family), [prompt + cue + target])[0][-20:])


@pytest.mark.parametrize("family", slow_except(["gpt2", "olmo2", "falcon_h1"], "gpt2"))
def test_a_shallow_reader_keeps_the_lower_slots_and_decodes(tiny_lm, family):
    (deep, rows), (shallow, _) = (in_float64(tiny_lm(family), "psa", source_layers=depth) for depth in (None, 1))
    with torch.no_grad():
        full, cheap = (model.method.encode_source(model.encode_rows(rows)).keys for model in (deep, shallow))
    assert_equal(cheap[:2], full[:2])
    assert (cheap[2] - full[2]).abs().max() > 0.01
    assert_equal(step_by_step(shallow, rows, TARGETS), full_pass(shallow, rows, TARGETS))


def test_projected_slots_are_seen_beyond_the_window(tiny_lm):
    model, _ = in_float64(tiny_lm("mistral"), "psa", columns={"size": {"read": False}})
    target = random_targets(1, 5 * WINDOW)  # further than three layers of windows can carry anything
    small, large = full_pass(model, [{"size": "small"}, {"size": "large"}], target * 2)
    assert (small[-1] - large[-1]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("family", "tune"),
    slow_except([("gpt2", "lora"), ("gpt_oss", "full"), ("gemma2", "frozen"), ("mamba", "lora")], "gpt2", "mamba"),
)
def test_a_family_trains_reloads_and_searches(tiny_lm, family, tune, tmp_path):
    method = "psa" if family in THROUGH_THE_SEAM else "prefix"
    short = {"steps": 2, "summary_rows": 0, "validate_every": 2, "decoding": {"max_new_tokens": 4}}
    model = train(MIXED, tiny_lm(family), method, input=MIXED_INPUTS, tune=tune, out=tmp_path, **short)
    together = model.generate(MIXED, beams=3)
    loaded = graftlm.load(tmp_path, device="cpu")
    for row, result in zip(MIXED, together, strict=True):
        alone = loaded.generate(row, beams=3)
        assert alone.tokens == result.tokens
        assert alone.logprob == pytest.approx(result.logprob, abs=1e-3)


@pytest.mark.parametrize("family", ["falcon", "mamba"])
def test_an_lm_that_the_seam_cannot_reach_is_refused_by_name(tiny_lm, family):
    with pytest.raises(GraftError, match=rf"\({family}\) cannot be used with the method psa.*--method prefix"):
        untrained(tiny_lm(family))


def test_the_probe_catches_an_lm_that_drops_our_argument(lm, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward
    monkeypatch.setattr(LlamaDecoderLayer, "forward", lambda *args, graft=None, **rest: forward(*args, **rest))
    with pytest.raises(GraftError, match="do not pass extra arguments"):
        untrained(lm)


def test_the_probe_catches_a_hybrid_whose_recurrent_layers_are_not_found(tiny_lm, monkeypatch):
    monkeypatch.setattr("graftlm.lm.probe.find_mixers", lambda backbone: [])
    with pytest.raises(GraftError, match=r"lfm2.*--method prefix"):
        untrained(tiny_lm("lfm2"))


def test_an_encoder_is_no_lm(tiny_encoder):
    with pytest.raises(GraftError, match="bert model, not a causal language model"):
        untrained(tiny_encoder("bert"))
