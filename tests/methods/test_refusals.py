"""What a method cannot do is refused, with the reason, before any weights load."""

import pytest
import torch
from support import full_pass, random_targets, step_by_step, train, untrained

from graftlm import GraftError

ROWS = [{"x": [1.0, 2.0], "note": "cat", "text": "a"}, {"x": [2.0, 1.0], "note": "dog", "text": "b"}]


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("zero-shot", {}, "cannot take the vector column 'x': nothing trains.*--ignore"),
        ("zero-shot", {"input": "note:label", "columns": {"note": {"project": True}}}, "cannot take the label column"),
        ("noisy-channel", {}, "cannot take the vector column 'x': the channel gives a probability"),
        ("psa:copy", {"input": "x"}, "No input is read as text, and the copy head copies tokens"),
        ("psa:copy", {"label_smoothing": 0.1}, "label_smoothing cannot be used here"),
        ("psa", {"selection_boost": 3}, "selection_boost has no effect without bottom_up=true"),
        ("zero-shot", {"cue_swaps": 2}, "no effect without cue_search"),
        (
            "transformer",
            {"source_lm": "elmo", "input": "note:label"},
            "source_lm encodes text inputs, and there is none",
        ),
        ("transformer", {"source_lm": "ft", "as_text": True}, "as_text allows no encoder"),
        ("psa:new-encoder", {"source_layers": 1}, "Give encoder_layers, not source_layers"),
        ("prefix", {"copy_head": True}, "belongs to --method context-attn or psa or repr or transformer"),
        ("repr", {"tune": "full"}, "keeps the LM frozen"),
        ("transformer:tgt-ft", {"tune": "frozen"}, "trains the LM with these settings"),
        ("psa", {"unpaired": ["a"]}, "the vector column 'x' is not"),
        ("zero-shot", {"unpaired": ["a"], "input": "note"}, "trains nothing"),
        ("psa", {"unpaired_rounds": 2}, "is for back-translation"),
        ("psa", {"unpaired": ["a"], "input": "note", "unpaired_rounds": 2}, "Add rows with inputs and a blank 'text'"),
        ("psa", {"unpaired": [{"other": "a"}], "input": "note"}, "has no column 'text'"),
        ("psa", {"unpaired": "absent.txt", "input": "note"}, "absent.txt does not exist"),
        ("psa", {"resume": True}, "resume needs out"),
    ],
)
def test_it_is_refused_with_the_reason(lm, method, settings, message, monkeypatch):
    monkeypatch.setattr("graftlm.model.graft.load_lm", None)
    with pytest.raises(GraftError, match=message):
        train(ROWS, lm, method, **settings)


def test_vectors_beyond_the_context_are_refused(tiny_lm):
    with pytest.raises(GraftError, match="vectors take 304 positions with the cue, and the LM has 256"):
        train([{"x": [[1.0, 2.0]] * 300, "text": "a"}], tiny_lm("gpt2"), "multi-input", input="x:vector", null_share=0)


@pytest.mark.parametrize("method", ["context-attn", "multi-input", "repr", "transformer:tgt-elmo"])
def test_an_lm_without_the_seam_is_refused_where_it_is_needed(tiny_lm, method):
    with pytest.raises(GraftError, match=r"falcon.*cannot be used with the method"):
        train(ROWS, tiny_lm("falcon"), method)


@pytest.mark.parametrize(
    ("family", "method"),
    [("falcon", "transformer:copy"), ("mamba", "deep-fusion"), ("falcon", "noisy-channel"), ("mamba", "zero-shot")],
)
def test_the_others_take_any_causal_lm(tiny_lm, family, method):
    (model, rows), targets = untrained(tiny_lm(family), method), random_targets(3, 3)
    torch.testing.assert_close(step_by_step(model, rows, targets), full_pass(model, rows, targets), atol=2e-4, rtol=0)
