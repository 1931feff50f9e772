"""What every registered method must do."""

import itertools
import shutil

import pytest
import torch
from support import (
    COLOURS,
    METHODS,
    VARIANTS,
    assert_equal,
    full_pass,
    random_targets,
    runtime_of,
    step_by_step,
    train,
    untrained,
)

import graftlm
from graftlm.config.settings import Decoding
from graftlm.engine.generate import generate
from graftlm.methods.base import methods
from graftlm.search import processors as rules
from graftlm.search.interface import Targets

TARGETS = random_targets(3, 6)
every_method = pytest.mark.parametrize("method", [*methods.all(), *VARIANTS])
either_position_scheme = pytest.mark.parametrize("family", ["gpt2", "llama"])


def test_the_suite_knows_every_method():
    assert METHODS.keys() == methods.all().keys()


@every_method
@either_position_scheme
def test_cached_equals_uncached_and_batched_equals_single(tiny_lm, family, method):
    model, rows = untrained(tiny_lm(family), method)
    model, rows = model.double(), [*rows[:2], {}, rows[2]]
    targets = random_targets(4, 6)
    together = full_pass(model, rows, targets)
    assert_equal(step_by_step(model, rows, targets), together)
    assert_equal([full_pass(model, [row], [ids])[0] for row, ids in zip(rows, targets, strict=True)], together)


@every_method
def test_the_source_changes_the_scores_and_later_tokens_do_not(lm, method):
    model, rows = untrained(lm, method)
    first, other_source, other_end = full_pass(
        model.double(), [rows[0], rows[1], rows[0]], [TARGETS[0], TARGETS[0], TARGETS[0][:3] + TARGETS[1][3:]]
    )
    assert (first - other_source).abs().max() > 1e-6
    torch.testing.assert_close(first[:4], other_end[:4], atol=1e-7, rtol=0)
    assert (first[4] - other_end[4]).abs().max() > 1e-6


@every_method
def test_references_may_share_one_source(lm, method):
    model, rows = untrained(lm, method)
    with torch.no_grad():
        shared = model.double()(model.collate(rows[:2], Targets(TARGETS, [1, 0, 1])))
        assert_equal(shared, model(model.collate([rows[1], rows[0], rows[1]], Targets(TARGETS, range(3)))))


@every_method
@either_position_scheme
@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"beams": 3, "guidance": 2}])
def test_search_is_the_same_alone_and_together(tiny_lm, family, method, settings):
    model, rows = untrained(tiny_lm(family), method)
    decoding = Decoding(max_new_tokens=8, **settings)
    for row, result in zip(rows, generate(runtime_of(model.double()), rows, decoding), strict=True):
        alone = generate(runtime_of(model), [row], decoding)[0]
        assert alone.tokens == result.tokens
        assert_equal(alone.token_logprobs, result.token_logprobs)


class Recomputed:
    """A state with no cache."""

    def __init__(self, model, rows):
        self.model, self.texts, self.room = model, [(row, []) for row in rows], [100] * len(rows)
        self._run()

    def _run(self):
        logprobs = full_pass(self.model, [row for row, _ in self.texts], [[*ids, 0] for _, ids in self.texts])
        self.scores = self.logprobs = torch.stack([row[-1] for row in logprobs])

    def select(self, rows):
        self.texts = [self.texts[index] for index in rows.flatten()]

    def step(self, tokens):
        self.texts = [(row, [*ids, int(token)]) for (row, ids), token in zip(self.texts, tokens, strict=True)]
        self._run()


@every_method
def test_reordered_rows_keep_their_own_cache(lm, method):
    model, rows = untrained(lm, method)
    tokens = itertools.count(10)
    with torch.no_grad():
        cached, plain = model.double().method.start(model.encode_rows(rows), 8), Recomputed(model, rows)
        for kept in ([[0, 0], [1, 1], [2, 2]], [[1, 0], [2, 2], [5, 4]], [[1, 1], [5, 4]], [[3, 2]]):
            step = torch.tensor([next(tokens) for group in kept for _ in group])
            for state in (cached, plain):
                state.select(torch.tensor(kept))
                state.step(step)
            assert_equal(cached.logprobs, plain.logprobs)


@pytest.mark.parametrize("method", ["psa", "prefix"])
def test_beams_are_the_same_without_the_cache(lm, method, monkeypatch):
    model, rows = untrained(lm, method)
    decoding = Decoding(beams=3, n=3, max_new_tokens=6)
    cached = generate(runtime_of(model.double()), rows[:2], decoding)
    for row, result in zip(rows, cached, strict=False):
        monkeypatch.setattr(model.method, "start", lambda source, steps, row=row: Recomputed(model, [row]))
        plain = generate(runtime_of(model), [row], decoding)[0]
        assert [item.tokens for item in plain.candidates] == [item.tokens for item in result.candidates]


@pytest.mark.parametrize("method", [name for name in [*methods.all(), *VARIANTS] if "postnorm" not in name])
def test_a_toy_task_is_learned_and_survives_saving(lm, method, tmp_path):
    if method == "zero-shot":  # it learns nothing, so it gets an LM that knows the task
        train(COLOURS, lm, "prefix", as_text=True, out=tmp_path / "knowing")
        lm = next((tmp_path / "knowing").glob("*/lm"))
        shutil.copytree(lm.parent / "tokenizer", lm, dirs_exist_ok=True)
    weight = {"lm_weight": 0.05} if method == "shallow-fusion" else {}
    model = train(COLOURS, lm, method, out=tmp_path / "model", decoding={"beams": 1}, **weight)
    loaded = graftlm.load(tmp_path / "model", device="cpu")
    results = loaded.generate(COLOURS[:2])
    assert [(result.text, result.finish_reason) for result in results] == [("apple", "stop"), ("sky", "stop")]
    assert_equal(results[0].token_logprobs, model.score(COLOURS[0], "apple").token_logprobs)
    report = loaded.evaluate(COLOURS)
    assert report["input_use"]["colour"] > 0.5
    assert not report["warnings"]


@every_method
def test_guidance_lies_on_the_line_through_the_null_source(lm, method, monkeypatch):
    model, rows = untrained(lm, method)
    with_inputs, null = (torch.cat(full_pass(model.double(), [row], TARGETS[:1]))[0] for row in (rows[0], {}))
    searched = []
    monkeypatch.setattr(rules, "RULES", [lambda scores, _: searched.append(scores[0, 0].log_softmax(-1)) or scores])
    for strength, expected in ((1, with_inputs), (0, null), (2, (2 * with_inputs - null).log_softmax(-1))):
        generate(runtime_of(model), rows[:1], Decoding(guidance=strength, max_new_tokens=1))
        if strength == 0 or "bottom-up" not in method:  # Its selection changes the scores of search alone.
            assert_equal(searched.pop(), expected)
