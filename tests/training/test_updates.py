"""The loss and its gradients."""

import pytest
import torch
from support import (
    COLOURS,
    MIXED,
    MIXED_INPUTS,
    TRAINED,
    assert_equal,
    full_pass,
    objective_of,
    overfit,
    prepare,
    train,
)
from tiny_lms import save_tiny_lm
from transformers import AutoModelForCausalLM

from graftlm import GraftError
from graftlm.search import scoring
from graftlm.training.loop.step import TrainStep
from graftlm.training.objectives.cross_entropy import TextSample

EOS = 0


def make_step(lm, method, **settings):
    model, plan, _ = prepare(MIXED, lm, method, input=MIXED_INPUTS, **settings)
    model.double().train().columns.eval()  # labels are replaced by "unknown" at random in training
    rows = [item.example.inputs for item in plan.train]
    batch = [
        TextSample(rows[0], 10, [5, EOS]),
        TextSample(rows[1], 40, [*range(10, 29), EOS]),
        TextSample({}, 6, [7, 8, EOS]),
    ]
    return TrainStep(objective_of(model, plan)), batch


def gradients(update, batch):
    update.model.zero_grad()
    update.accumulate(batch)
    return {name: weight.grad for name, weight in update.model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("method", TRAINED)
def test_the_loss_is_the_cross_entropy_and_no_split_of_a_batch_changes_its_gradients(lm, method, monkeypatch):
    update, batch = make_step(lm, method)
    decoder = update.model.method.get_submodule(update.part)
    logprobs = full_pass(
        update.model, [sample.inputs for sample in batch], [sample.target for sample in batch], decoder
    )
    picked = [
        row[i, token] for row, sample in zip(logprobs, batch, strict=True) for i, token in enumerate(sample.target)
    ]
    assert update.accumulate(batch) == pytest.approx(-sum(picked).item() / 25, abs=1e-6)
    whole, sizes = gradients(update, batch), []
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "CHUNK_LOGITS", 4 * update.model.lm.vocabulary_size)
        patch.setattr(scoring, "at_least_float32", lambda logits: sizes.append(len(logits)) or logits)
        assert_equal(gradients(update, batch), whole)
    assert sizes[:7] == [1, 4, 4, 4, 4, 4, 4]  # Only the 25 target tokens get logits. The rest is the backward pass.
    update.counters.pass_tokens = 1
    assert_equal(gradients(update, batch), whole)


def test_labels_are_the_target_and_one_end_token(lm):
    model, plan, _ = prepare([{"note": "cat", "text": "one two"}], lm)
    assert plan.train[0].targets == [[*model.template.tokenizer.encode(" one two"), EOS]]


@pytest.mark.parametrize(
    ("family", "method", "tune"),
    [
        ("gpt2", "psa", "full"),
        ("llama", "psa", "frozen"),
        ("llama", "prefix", "lora"),
        ("gpt2", "psa:copy", "lora"),
        ("llama", "context-attn:reference", "full"),
        ("gpt2", "multi-input", "frozen"),
    ],
)
def test_checkpointing_keeps_the_gradients_of_the_source(tiny_lm, family, method, tune):
    update, batch = make_step(tiny_lm(family), method, tune=tune, gradient_checkpointing=True)
    blocks = update.model.lm.backbone.get_submodule(update.model.lm.blocks_path)
    calls = []
    blocks[-1].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    checkpointed = gradients(update, batch)
    assert len(calls) == 2, "the block was not run again"
    assert_equal(checkpointed, gradients(*make_step(tiny_lm(family), method, tune=tune)))
    assert checkpointed["columns.encoders.1.embedding.weight"].abs().max() > 0


def test_a_shallow_reader_trains_maps_of_its_own(tiny_lm):
    found = gradients(*make_step(tiny_lm("llama"), "psa", source_layers=1))
    names = {name.split("block.")[1] for name in found if name.startswith("method.reader.upper.1.")}
    assert names == {"input_layernorm.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}


@pytest.mark.parametrize(("tune", "changes"), [("full", True), ("lora", False), ("frozen", False)])
def test_only_full_tuning_changes_the_pretrained_weights(lm, tune, changes):
    model = train(
        COLOURS, lm, tune=tune, as_text=True, summary_rows=0, validate_every=60, steps=60 if tune == "frozen" else 20
    )
    ours = {name.replace(".base_layer", ""): w for name, w in model._model.lm.model.state_dict().items()}
    theirs = AutoModelForCausalLM.from_pretrained(lm).state_dict()
    assert any(not torch.equal(ours[name], weight) for name, weight in theirs.items()) == changes
    assert [result.text for result in model.generate(COLOURS[:2])] == ["apple", "sky"]


@pytest.mark.parametrize(("tune", "precision"), [("full", "float16"), ("lora", "bfloat16")])
def test_trainable_weights_stay_float32_in_mixed_precision(tmp_path, tune, precision):
    folder = save_tiny_lm(tmp_path / "lm", "llama", dtype=torch.bfloat16, num_hidden_layers=2)
    dtype = precision if tune == "lora" else "auto"
    model = train(COLOURS, folder, tune=tune, precision=precision, dtype=dtype, summary_rows=0, validate_every=60)
    assert {weight.dtype for weight in model._model.parameters() if weight.requires_grad} == {torch.float32}
    assert model.generate({"colour": "red"}).text == "apple"


def test_a_float16_step_that_overflows_is_retried_at_a_lower_scale(lm):
    model, plan, _ = prepare(COLOURS, lm, precision="float16")
    update = TrainStep(objective_of(model.train(), plan))
    update.counters.scale = 2.0**30
    assert update(next(update.objective.batches())) > 0
    assert 1 < update.counters.scale < 2.0**30
    assert {int(state["step"]) for state in update.optimizer.state.values()} == {1}


@pytest.mark.parametrize("method", ["psa", "noisy-channel"])
def test_infinite_activations_are_never_saved(lm, method, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.encoders.label.LabelEncoder.forward", lambda _, v: torch.full((len(v), 32), torch.inf))
    with pytest.raises(GraftError, match=r"infinite or NaN.*Nothing was saved"):
        train(COLOURS, lm, method, steps=3, null_share=0, out=tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("method", ["psa", "noisy-channel"])
def test_infinite_activations_are_an_error_and_not_empty_text(lm, method):
    model = overfit(COLOURS, lm, method, steps=1)
    model._model.columns.encoders[0].embedding.weight.data.fill_(torch.inf)
    for use in (model.generate, lambda row: model.score(row, "apple"), lambda row: list(model.stream(row))):
        with pytest.raises(GraftError, match="not numbers"):
            use({"colour": "red"})
