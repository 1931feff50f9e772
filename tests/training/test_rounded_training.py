"""Training on a rounded LM, and the choice of the form that the model is saved for."""

from unittest.mock import Mock

import pytest
import torch
from support import COLOURS, objective_of, prepare, slow_except, train, write_csv
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.lm.dense import ACTIVATIONS
from graftlm.training import rounding
from graftlm.training.loop.step import TrainStep

WORDS = ["cat", "dog", "sky", "apple", "red", "blue", "one", "two"]
ROWS = [{"note": f"{a} {b}", "text": f"{b} is the {a}"} for a in WORDS for b in WORDS[:3]]
LEAN = {"tune": "lora", "tune_layers": 1, "as_text": True, "null_share": 0, "rename_share": 0, "batch_size": 8}
PROMPT = "one two three four five six " * 12


def gradient(lm, **settings):
    """Returns the loss and the gradient of a first batch, from adapters that already matter."""
    model, plan, _ = prepare(ROWS, lm, **LEAN, **settings)
    torch.manual_seed(0)
    for name, weight in model.lm.blocks[-1].named_parameters():
        if "lora" in name:
            weight.data.normal_(std=0.05)
    step = TrainStep(objective := objective_of(model, plan))
    with step.freeze_others():
        assert bool(model.predict) == ("quantize" in settings)
        loss = step.accumulate(next(objective.batches(0)))
    return loss, torch.cat([weight.grad.flatten() for weight in step.weights if weight.grad is not None])


@pytest.mark.parametrize(
    ("family", "settings"),
    slow_except(
        [
            *((family, {"prompt": PROMPT}) for family in ACTIVATIONS),
            ("mistral", {"gradient_checkpointing": True}),
            ("gpt2", {"method": "prefix", "lm_dropout": 0}),
        ],
        "llama",
    ),
)
def test_the_loss_and_the_gradient_are_nearly_those_of_the_plain_lm(tmp_path, family, settings):
    folder, settings = (
        save_tiny_lm(tmp_path, family, hidden_size=64, initializer_range=0.1),
        {"lm_dropout": 0} | settings,
    )
    (exact, wanted), (loss, found) = gradient(folder, **settings), gradient(folder, **settings, quantize="int8")
    assert loss == pytest.approx(exact, abs=0.02) and 0 < (found - wanted).norm() < 0.06 * wanted.norm()


@pytest.mark.slow
def test_lower_layers_read_a_row_once_and_keeping_it_changes_no_weight(tiny_lm, monkeypatch):
    def run(epochs):
        read.clear()
        model = train(ROWS, tiny_lm("llama"), **LEAN, quantize="int8", epochs=epochs, valid_share=0, summary_rows=0)
        return model._model.adapter_state_dict(), sum(read)

    def counting(self, caches, tokens, *rest, **options):
        read.append(sum(map(len, tokens)) if self.model.layers < self.lm.layers else 0)
        return prefill(self, caches, tokens, *rest, **options)

    read, prefill = [], Kernel.prefill
    monkeypatch.setattr(Kernel, "prefill", counting)
    (_, once), (kept, thrice) = run(1), run(3)
    monkeypatch.setattr("graftlm.training.loop.lower_layers.STATES_SHARE", 0)
    unkept, every_time = run(3)
    assert 0 < once == thrice < every_time / 2
    torch.testing.assert_close(kept, unkept, atol=0, rtol=0)


@pytest.fixture
def large(tiny_lm, monkeypatch):
    """Trains with the defaults of a large LM."""
    monkeypatch.setattr("graftlm.training.plan.presets.LARGE", 0)
    usual = {"precision": "auto", "summary_rows": 0, "valid_share": 0.25}
    return lambda rows=ROWS, **settings: train(rows, tiny_lm("llama"), **(usual | settings))


@pytest.mark.parametrize(
    ("chosen", "losses", "shown"),
    slow_except(
        [
            ("int4", {"int4": 2.019}, "in int4: on 6 validation rows the unrounded loss is 2.000, and int4 changes it"),
            ("int8", {"int4": 2.03, "int8": 1.99}, "int4 changes it by +1.5% and int8 changes it by -0.5%"),
            (None, {"int4": float("inf"), "int8": 2.04}, "The LM is unrounded: "),
        ],
        "int8",
    ),
)
def test_the_fastest_form_within_one_percent_is_saved_and_explained(
    large, tmp_path, monkeypatch, chosen, losses, shown
):
    monkeypatch.setattr(rounding, "validation_loss", lambda runtime, _: losses.get(runtime.model.lm.quantize, 2.0))
    trained = large(out=(out := tmp_path / "model"), steps=2, as_text=True)
    loaded = graftlm.load(out, device="cpu")
    assert loaded._model.lm.quantize == chosen and shown in loaded.explain() == trained.explain()
    ours, its = (model.generate(ROWS[0], max_new_tokens=3) for model in (trained, loaded))
    assert ours.token_logprobs == its.token_logprobs
    for options in ({"quantize": "none"}, {"dtype": "float32"}):
        assert "float32)" in graftlm.load(out, device="cpu", **options).explain()


@pytest.fixture
def spoiling(monkeypatch):
    """Every rounding raises the loss too much."""
    monkeypatch.setattr(rounding, "validation_loss", lambda runtime, _: 3.0 if runtime.model.lm.quantize else 2.0)


@pytest.mark.slow
def test_a_model_that_ends_unrounded_keeps_its_tuned_encoder(large, spoiling, tiny_encoder):
    options = {"input": "note:text", "columns": {"note": {"model": tiny_encoder("bert"), "tune": True}}, "steps": 2}
    rounded, unrounded = (large(**options, quantize=form)._model for form in ("int8", "auto"))
    assert unrounded.lm.rounded is None
    torch.testing.assert_close(unrounded.trainable_state_dict(), rounded.trainable_state_dict(), atol=0, rtol=0)


def test_it_stays_in_int8_if_the_unrounded_lm_does_not_fit(large, spoiling, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.lm.memory.weight_bytes", lambda shape, dtype, bits, form=None: 1 if form else 1e15)
    trained = large(out=tmp_path / "model", steps=1, as_text=True)
    assert "int8 changes it by +50.0%, but the unrounded LM does not fit" in trained.explain()
    assert trained._model.lm.quantize == graftlm.load(tmp_path / "model", device="cpu")._model.lm.quantize == "int8"


def test_a_stop_during_the_choice_leaves_the_trained_model(large, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "validation_loss", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        large(out=tmp_path / "model", steps=2, as_text=True)
    model = graftlm.load(tmp_path / "model", device="cpu")._model
    assert (model.lm.quantize, model.record["stopped_at"]) == ("int8", 2)


@pytest.mark.slow
def test_the_tuning_for_an_export_keeps_the_lm_rounded(large, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.core.hardware._best_device", lambda: "cpu")
    table, options = write_csv(tmp_path / "rows.csv", ROWS), {"input": "note:label", "quantize": "int8", "steps": 1}
    large(table, out=(model := tmp_path / "model"), **options, columns={"note": {"read": True}})
    status, _, log = cli("export", model, "--out", tmp_path / "plain", "--steps", "1")
    assert status == 0 and "without them" in log and "cpu, int8" in log


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"as_text": True}, {"input": "colour:label", "tune": "frozen", "steps": 60}])
def test_a_large_lm_learns_in_int8_by_default(large, settings):
    model = large(COLOURS, **settings)
    assert [text.text for text in model.generate([{"colour": "red"}, {"colour": "blue"}])] == ["apple", "sky"]
    assert model._model.lm.quantize and "int4 changes it by" in model.explain()


@pytest.mark.parametrize(
    "settings", [{"quantize": "none"}, {"dtype": "float32"}, {"tune": "full"}, {"copy_head": True}]
)
def test_the_default_gives_way(large, tiny_lm, settings):
    assert prepare(ROWS, tiny_lm("llama"), precision="auto")[1].spec.quantize == "int8"
    assert prepare(ROWS, tiny_lm("llama"), precision="auto", **settings)[1].spec.quantize is None


def test_a_form_that_cannot_be_had_is_refused(tiny_lm):
    with pytest.raises(graftlm.GraftError, match="cannot train in int4: the C kernel cannot run this LM: it takes"):
        prepare(ROWS, tiny_lm("phi"), quantize="int4")
    with pytest.raises(graftlm.GraftError, match="Rounded weights cannot be tuned"):
        prepare(ROWS, tiny_lm("llama"), quantize="int8", tune="full")


def test_a_large_lm_reads_labels_without_vectors_unless_they_are_asked_for(large, tiny_lm):
    def projecting(**settings):
        rows = [row | {"size": ("small", "large")[index % 2]} for index, row in enumerate(ROWS)]
        plan = prepare(rows, tiny_lm("llama"), input=["note:text", "size:label"], **settings)[1]
        return [column.name for column, _ in plan.dataset.columns.projecting]

    assert projecting() == []
    assert projecting(columns={"size": {"project": True}}) == projecting(quantize="none") == ["size"]
