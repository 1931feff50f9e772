import math

import pytest
import torch
from enumeration import LONGEST, STRINGS, searched, total
from support import (
    COLOURS,
    assert_equal,
    full_pass,
    lm_alone,
    objective_of,
    overfit,
    prepare,
    random_targets,
    train,
    untrained,
)
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.config.settings import Decoding
from graftlm.training.loop.checkpointer import Checkpointer
from graftlm.training.loop.trainer import Trainer

pytestmark = pytest.mark.slow

TARGETS = random_targets(3, 6)


def test_a_weight_of_zero_gives_the_conditional_model(lm):
    model, rows = untrained(lm, "shallow-fusion", lm_weight=0)
    assert_equal(full_pass(model, rows, TARGETS), full_pass(model, rows, TARGETS, model.method.conditional))


def test_the_lm_sees_no_input_and_enters_with_its_weight(lm):
    model, rows = untrained(lm, "shallow-fusion", lm_weight=0.5)
    conditional = torch.stack(full_pass(model, rows, TARGETS, model.method.conditional))
    expected = (conditional + 0.5 * lm_alone(lm, model, TARGETS)).log_softmax(-1)
    assert_equal(torch.stack(full_pass(model, rows, TARGETS)), expected)


def test_the_weight_is_chosen_on_validation_data_and_the_lm_never_changes(lm):
    model = train(COLOURS, lm, "shallow-fusion", valid=COLOURS[:2], lm_weight=None, steps=5, summary_rows=0)
    losses = dict(model._model.record["stages"][1]["losses"])
    assert len(set(losses.values())) > 1
    assert_equal(model._model.method.lm_weight.item(), min(losses, key=losses.get))
    assert_equal(model._model.lm.model.state_dict(), AutoModelForCausalLM.from_pretrained(lm).state_dict())


def test_an_unpruned_shallow_beam_finds_the_best_unnormalised_sum(lm):
    model, rows = untrained(lm, "shallow-fusion", lm_weight=0.7)
    model.double()
    conditional = full_pass(model, [rows[0]] * len(STRINGS), STRINGS, model.method.conditional)
    prior = [lm_alone(lm, model, [list(ids)])[0] for ids in STRINGS]
    sums = {
        ids: total(direct + 0.7 * other, ids) for ids, direct, other in zip(STRINGS, conditional, prior, strict=True)
    }
    found = searched(model, rows[:1], Decoding(beams=31, n=5, max_new_tokens=LONGEST, length_penalty=0))[0]
    assert found == sorted(sums, key=sums.get, reverse=True)[:5]


def test_simple_fusion_with_zero_logits_is_the_lm(lm):
    model, rows = untrained(lm, "simple-fusion")
    model.method.conditional.transformer.decoder_norm.weight.data.zero_()
    assert_equal(torch.stack(full_pass(model, rows, TARGETS)), lm_alone(lm, model, TARGETS))


@pytest.mark.parametrize("method", ["simple-fusion", "simple-fusion:mlp"])
def test_the_sum_is_prenorm_and_the_mlp_starts_as_it(lm, method):
    model, rows = untrained(lm, method, noisy=False)
    prenorm = torch.stack(full_pass(model, rows, TARGETS, model.method.conditional)) + lm_alone(lm, model, TARGETS)
    assert_equal(torch.stack(full_pass(model, rows, TARGETS)), prenorm.log_softmax(-1))


def test_postnorm_has_the_best_token_of_prenorm_and_is_nearly_uniform(lm):
    (post, rows), (pre, _) = untrained(lm, "simple-fusion:postnorm"), untrained(lm, "simple-fusion")
    logprobs = torch.cat(full_pass(post.double(), rows, TARGETS))
    assert torch.equal(logprobs.argmax(-1), torch.cat(full_pass(pre.double(), rows, TARGETS)).argmax(-1))
    assert logprobs.exp().max() <= math.e / (math.e + post.lm.vocabulary_size - 1)


def test_postnorm_trains_and_survives_saving(lm, tmp_path):
    """It is not asked to learn the toy task: its loss rewards putting everything on one likely token."""
    models = (
        overfit(COLOURS, lm, "simple-fusion:postnorm", steps=1),
        overfit(COLOURS, lm, "simple-fusion:postnorm", steps=8, out=tmp_path),
    )
    early, late, loaded = (
        sum(result.logprob for result in model.score(COLOURS[:2], ["apple", "sky"]))
        for model in (*models, graftlm.load(tmp_path, device="cpu"))
    )
    assert early < late == pytest.approx(loaded, abs=1e-5)


def test_deep_fusion_starts_as_the_conditional_model(lm):
    model, rows = untrained(lm, "deep-fusion", noisy=False)
    assert_equal(full_pass(model, rows, TARGETS), full_pass(model, rows, TARGETS, model.method.conditional))


def test_deep_fusion_trains_only_its_joint_layer_at_the_end(lm):
    model, plan, _ = prepare(COLOURS, lm, "deep-fusion", steps=3)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    Trainer(objective_of(model, plan, stage=1)).fit(Checkpointer(None, {}))
    changed = {name.rsplit(".", 1)[0] for name, w in model.state_dict().items() if not torch.equal(w, before[name])}
    assert changed == {"method.joint.gate", "method.joint.output"}
    assert all(weight.requires_grad for weight in model.method.conditional.parameters())


def test_cold_fusion_ignores_a_constant_and_with_a_shut_gate_the_lm(lm, monkeypatch):
    model, rows = untrained(lm, "cold-fusion")
    plain, logits = full_pass(model.double(), rows, TARGETS), model.lm.logits

    def with_lm(change):
        monkeypatch.setattr(model.lm, "logits", lambda hidden: change(logits(hidden)))
        return torch.cat(full_pass(model, rows, TARGETS))

    assert_equal(with_lm(lambda logits: logits + 7), torch.cat(plain))
    assert (with_lm(torch.neg) - torch.cat(plain)).abs().max() > 1e-3
    model.method.gate.bias.data.fill_(-1000)
    assert_equal(with_lm(torch.neg), with_lm(torch.clone))
