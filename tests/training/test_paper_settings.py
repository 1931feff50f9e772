"""The optimisation of Ziegler et al., as settings."""

import pytest
import torch
from support import MIXED, MIXED_INPUTS, full_pass, overfit, prepare

from graftlm.config.settings import TrainSettings
from graftlm.training.loop.optimizer import lr_factor, make_optimizer


def test_rates_decay_from_the_top_of_the_lm_to_its_embeddings(tiny_lm):
    settings = {"input": MIXED_INPUTS, "lr": 1e-3, "new_lr": 3e-3, "layer_decay": 2, "copy_head": True}
    model, plan, chosen = prepare(MIXED, tiny_lm("gpt2"), "psa:new-encoder", **settings)
    groups = make_optimizer(model, list(model.parameters()), chosen, plan.schedule).param_groups
    peaks = {weight: group["peak"] for group in groups for weight in group["params"]}
    expected = {
        "method.encoder.first_norm.weight": 3e-3,
        "method.copy_head.gate.weight": 1e-3,
        "lm.model.transformer.ln_f.weight": 1e-3,
        "lm.model.transformer.h.2.mlp.c_fc.weight": 1e-3 / 2,
        "method.projection.key_maps.2.weight": 1e-3 / 2,
        "method.projection.value_maps.0.bias": 1e-3 / 8,
        "lm.model.transformer.h.0.ln_1.bias": 1e-3 / 8,
        "lm.model.transformer.wte.weight": 1e-3 / 16,
        "lm.model.transformer.wpe.weight": 1e-3 / 16,
    }
    assert {name: peaks[model.get_parameter(name)] for name in expected} == expected


@pytest.mark.parametrize(
    ("schedule", "first", "at_four_warmups", "last"),
    [("linear", 0, 2 / 3, 0), ("triangular", 1 / 32, 65 / 96, 1 / 32), ("inverse-root", 1 / 5000, 1 / 2, 0.1**0.5)],
)
def test_each_schedule_peaks_when_the_warmup_ends(schedule, first, at_four_warmups, last):
    settings, steps = TrainSettings(schedule=schedule, warmup=0.1), 10**6
    shares = [lr_factor(step - 1, steps, settings) for step in (1, steps // 10, 4 * steps // 10, steps)]
    assert shares == pytest.approx([first, 1, at_four_warmups, last], abs=2e-5)


def test_label_smoothing_changes_the_training_loss_alone(lm):
    rows, settings = MIXED[:1], {"input": "note:text", "label_smoothing": 0.1}
    model, plan, _ = prepare(rows, lm, **settings)
    [target] = plan.train[0].targets
    logprobs = full_pass(model, [plan.train[0].example.inputs], [target])[0]
    plain = -logprobs[range(len(target)), target].mean().item()
    trained = overfit(rows, lm, steps=1, lr=1e-12, new_lr=1e-12, null_share=0, valid=rows, **settings)
    [losses] = trained._model.record["stages"][0]["history"]
    assert losses["train_loss"] == pytest.approx(0.9 * plain - 0.1 * logprobs.mean().item())
    assert losses["valid_loss"] == pytest.approx(plain)


def test_a_label_can_be_one_vector_and_nothing_else(lm):
    model = prepare(MIXED, lm, input="size:label", columns={"size": {"read": False, "vectors": 1}})[0]
    assert model.method.encode_source(model.encode_rows([{"size": "small"}])).mask.tolist() == [[True]]


def test_the_lms_dropout_can_be_replaced(tiny_lm):
    model, plan, _ = prepare(MIXED, tiny_lm("llama"), as_text=True, lm_dropout=0.5)
    first, second = (full_pass(model.train(), [plan.train[0].example.inputs], [[5, 6]])[0] for _ in range(2))
    assert not torch.allclose(first, second)
