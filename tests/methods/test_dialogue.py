"""Golovanov's single-input and multi-input models."""

from dataclasses import replace

import pytest
import torch
from support import assert_equal, full_pass, lm_alone, prepare, random_targets, step_by_step, untrained
from tiny_lms import make_tokenizer, save_tiny_lm

from graftlm import GraftError
from graftlm.lm import seam
from graftlm.lm.attention import KV

pytestmark = pytest.mark.slow

TARGETS = random_targets(3, 12)
TALK = [{"persona": "a small cat", "History": "one two\n\nthree\n\nfour five", "text": "six"}]
INPUTS = {"input": ["persona:text", "History:text"], "turns": "history"}


@pytest.mark.parametrize(("style", "chat"), [("bytes", False), ("pieces", False), ("bytes", True)])
def test_each_token_has_its_column_or_speaker(tmp_path, style, chat):
    folder = save_tiny_lm(tmp_path, "llama", make_tokenizer(style, chat))
    model, plan, _ = prepare(TALK, folder, "prefix", prompt="Answer", **INPUTS)
    row = plan.train[0].example.inputs
    ids = model.encode_rows([row]).ids[0]
    marks = [segment for _, segment in model.encode_rows([row]).segments[0]]
    texts = [[token for token, segment in zip(ids, marks, strict=True) if segment == mark] for mark in (1, 2, 3)]
    words = [" ".join(model.template.tokenizer.decode(text).split()) for text in texts]
    assert words == ["persona: a small cat", "History: one two four five", "three"]


def test_single_input_with_zero_segments_is_the_lm_on_the_joined_text(lm):
    (marked, rows), (plain, _) = (untrained(lm, method, as_text=True) for method in ("prefix:segments", "prefix"))
    expected = torch.cat(full_pass(plain, rows, TARGETS))
    assert (torch.cat(full_pass(marked, rows, TARGETS)) - expected).abs().max() > 1e-3
    marked.method.segments.embedding.weight.data.zero_()
    assert_equal(torch.cat(full_pass(marked, rows, TARGETS)), expected)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_multi_input_without_contexts_is_the_lm(tiny_lm, family):
    model, rows = untrained(tiny_lm(family), "multi-input", as_text=True)
    model.method.segments.embedding.weight.data.zero_()
    rows = [rows[1], {}, rows[2]]
    together = full_pass(model, rows, TARGETS)
    torch.testing.assert_close(together[1], lm_alone(tiny_lm(family), model, TARGETS)[1], atol=2e-4, rtol=0)
    torch.testing.assert_close(step_by_step(model, rows, TARGETS), together, atol=2e-4, rtol=0)


def test_the_order_of_contexts_does_not_matter(lm, monkeypatch):
    model, rows = untrained(lm, "multi-input")
    expected, contexts = full_pass(model.double(), rows, TARGETS), model.method.contexts
    assert [len(example) for example in contexts(model.encode_rows(rows))] == [3, 3, 1]
    monkeypatch.setattr(model.method, "contexts", lambda source: [example[::-1] for example in contexts(source)])
    assert_equal(full_pass(model, rows, TARGETS), expected)


def test_each_context_has_a_softmax_of_its_own_and_an_equal_share():
    values = torch.tensor([10.0, 20.0, 100.0, 0.0]).view(1, 1, 4, 1).expand(2, 1, 4, 1)
    bias = torch.tensor([[0, 0, 0, -torch.inf], [0, 0, -torch.inf, -torch.inf]])[:, None]
    source = KV(values, values, bias)
    target = replace(source, values=torch.ones(2, 1, 4, 1))
    mean = seam._averaged(lambda slots: slots.bias.softmax(-1)[:, None] @ slots.values, target, source, 2)
    assert_equal(mean.flatten(), torch.tensor([(1 + 15 + 100) / 3, (1 + 15) / 2]))


def test_turns_must_name_an_input(lm):
    with pytest.raises(GraftError, match=r"turns=histroy names no input that is read. Did you mean 'History'"):
        prepare(TALK, lm, "multi-input", **INPUTS | {"turns": "histroy"})
