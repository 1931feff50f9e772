import random

import pytest
import torch
from support import assert_equal, full_pass, overfit, random_targets, untrained
from tiny_lms import WORDS, make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM

from graftlm.core.sequences import word_numbers
from graftlm.research.methods.copying import selected_words
from graftlm.search.interface import Targets

pytestmark = pytest.mark.slow

TARGETS = random_targets(3, 6)


@pytest.mark.parametrize("method", ["psa:copy", "context-attn:lm-copy", "transformer:copy"])
@torch.no_grad()
def test_the_head_matches_a_loop_over_a_source_with_repeats(lm, method):
    model, rows = untrained(lm, method)
    source = model.double().encode_rows(rows[2:])
    tokens = source.lines[0]
    assert len(set(tokens)) < len(tokens)
    plain = model.method.predict(source, Targets(TARGETS[:1], [0]), mode="copy")
    gate, attention = (
        model.method.copy_head.gate(plain.features[0]).sigmoid(),
        plain.attentions[:, : len(tokens)].softmax(-1),
    )
    expected = (1 - gate) * plain.head(*plain.features).softmax(-1)
    for place, token in enumerate(tokens):
        expected[:, token] += gate[:, 0] * attention[:, place]
    assert_equal(expected.sum(1), torch.ones(6))
    prediction = model.method.predict(model.encode_rows(rows), Targets(TARGETS[:1], [2]))
    assert_equal(prediction.head(*prediction.features).exp(), expected)


@torch.no_grad()
def test_psa_copies_by_the_first_head_of_the_last_block(lm):
    model, rows = untrained(lm, "psa:copy", as_text=True)
    source = model.encode_rows(rows[1:2])
    plain = AutoModelForCausalLM.from_pretrained(lm, attn_implementation="eager")
    weights = plain(torch.tensor([source.ids[0] + TARGETS[0][:-1]]), output_attentions=True).attentions[-1]
    weights = weights[0, 0, -6:, : len(source.bodies[0])]
    attentions = model.method.predict(source, Targets(TARGETS[:1], [0]), mode="copy").attentions
    assert_equal(attentions.softmax(-1), weights / weights.sum(1, keepdim=True))


@torch.no_grad()
def test_selection_scales_the_copies_and_does_not_renormalise(lm, monkeypatch):
    model, rows = untrained(lm, "psa:bottom-up")
    method, source = model.double().method, model.encode_rows(rows[1:2])
    size = len(source.lines[0])
    chosen = torch.arange(size) % 3 == 0
    monkeypatch.setattr(method.selector, "forward", lambda _: torch.where(chosen, 0.16, 0.14).logit()[None])
    plain = method.predict(source, Targets([[5]], [0]), mode="copy")
    gate, attention = method.copy_head.gate(plain.features[0]).sigmoid().item(), plain.attentions[0, :size].softmax(-1)
    state, plain = method.start(source, 1), full_pass(model, rows[1:2], [[5]])[0]
    assert_equal(state.scores.exp().sum(), 1 - gate + 2 * gate * attention[chosen].sum())
    assert_equal(state.logprobs, plain)
    method.options = method.options.replace(selection_threshold=0, selection_boost=1)
    assert_equal(method.start(source, 1).scores, plain)


def test_a_chat_templates_markers_are_not_copied(tmp_path):
    model, rows = untrained(save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True)), "psa:copy")
    ids, copyable = model.method.copy_head.tokens(model.encode_rows(rows[:1]))
    assert model.template.tokenizer.decode(ids[copyable].tolist(), markers=True) == "user\nnote: cat\nsize: small"


def test_the_first_occurrence_of_each_longest_span_is_selected():
    source, target = ["x", "a", "b", "c", "y", "a", "b", "c", "z", "b", "a"], ["a", "b", "c", "q", "b"]
    assert list(map(int, selected_words(source, target))) == [0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1]
    assert selected_words([], target) == []


def test_subwords_join_and_punctuation_stands_alone():
    numbers = word_numbers(["Ab", "er", "deen", " won", ",", "to", "o", "\n", "猫", "狗"])
    assert numbers == [0, 0, 0, 1, 2, 3, 3, 4, 5, 6]


def test_the_tagger_learns_which_words_are_used_and_leaves_the_model_alone(lm):
    rng, colours = random.Random(0), ["red", "blue", "green"]
    others = ["cat", "dog", "sky", "one", "two"]
    rows = [{"note": " ".join(rng.sample([c, *rng.sample(others, 3)], 4)), "text": c} for c in colours * 10]
    tagged, plain = (overfit(rows, lm, method, steps=15, input="note:text") for method in ("psa:bottom-up", "psa:copy"))
    source = tagged._model.encode_rows([{"note": "cat green dog"}])
    with torch.no_grad():
        chosen = tagged._model.method.selector(source)[0].sigmoid() > 0.15
    assert tagged._model.template.text(torch.tensor(source.bodies[0])[chosen].tolist()) == "green"
    assert [stage["train"] for stage in tagged._model.record["stages"]] == ["", "selector"]
    assert_equal(tagged.score(rows[0], "red").logprob, plain.score(rows[0], "red").logprob)


def test_the_head_copies_a_word_that_training_never_saw(lm):
    rng, seen = random.Random(0), WORDS.split()[:-1]
    rows = [{"note": note, "text": note} for note in (" ".join(rng.sample(seen, 2)) for _ in range(300))]
    model = overfit(rows, lm, "transformer:copy", steps=100, batch_size=16, input="note:text", ground=False)
    assert model.generate({"note": "cat down"}, beams=1).text.startswith("cat down")
