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
    overfit,
    random_targets,
    runtime_of,
    slow_except,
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
EVERY = [*methods.all(), *VARIANTS]
# GPT-2 learns its positions and Llama rotates them. The two main methods get both, and the others take turns.
CASES = [
    *zip(EVERY, itertools.cycle(["llama", "gpt2"])),
    ("psa", "gpt2"),
    ("psa", "llama"),
    ("prefix", "gpt2"),
    ("prefix", "llama"),
]
QUICK = ("psa", "prefix", "context-attn", "deep-fusion")
TIERED = [pytest.param(case, marks=() if case[0] in QUICK else pytest.mark.slow) for case in dict.fromkeys(CASES)]


@pytest.fixture(scope="module", params=TIERED, ids="-".join)
def case(request, tiny_lm):
    """An untrained model in float64, and its rows."""
    method, family = request.param
    model, rows = untrained(tiny_lm(family), method)
    return model.double(), rows


def test_the_suite_knows_every_method():
    assert METHODS.keys() == methods.all().keys()


def test_cached_equals_uncached_and_batched_equals_single(case):
    model, rows = case
    rows = [*rows[:2], {}, rows[2]]
    targets = random_targets(4, 6)
    together = full_pass(model, rows, targets)
    assert_equal(step_by_step(model, rows, targets), together)
    assert_equal([full_pass(model, [row], [ids])[0] for row, ids in zip(rows, targets, strict=True)], together)


def test_the_source_changes_the_scores_and_later_tokens_do_not(case):
    model, rows = case
    first, other_source, other_end = full_pass(
        model, [rows[0], rows[1], rows[0]], [TARGETS[0], TARGETS[0], TARGETS[0][:3] + TARGETS[1][3:]]
    )
    assert (first - other_source).abs().max() > 1e-6
    torch.testing.assert_close(first[:4], other_end[:4], atol=1e-7, rtol=0)
    assert (first[4] - other_end[4]).abs().max() > 1e-6


def test_references_may_share_one_source(case):
    model, rows = case
    with torch.no_grad():
        shared = model(model.collate(rows[:2], Targets(TARGETS, [1, 0, 1])))
        assert_equal(shared, model(model.collate([rows[1], rows[0], rows[1]], Targets(TARGETS, range(3)))))


def test_search_is_the_same_alone_and_together(case):
    (model, rows), decoding = case, Decoding(max_new_tokens=4, beams=3, guidance=2)
    for row, result in zip(rows[1:], generate(runtime_of(model), rows, decoding)[1:], strict=True):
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


def test_reordered_rows_keep_their_own_cache(case):
    model, rows = case
    tokens = itertools.count(10)
    with torch.no_grad():
        cached, plain = model.method.start(model.encode_rows(rows), 8), Recomputed(model, rows)
        for kept in ([[0, 0], [1, 1], [2, 2]], [[1, 0], [2, 2], [5, 4]], [[1, 1], [5, 4]], [[3, 2]]):
            step = torch.tensor([next(tokens) for group in kept for _ in group])
            for state in (cached, plain):
                state.select(torch.tensor(kept))
                state.step(step)
            assert_equal(cached.logprobs, plain.logprobs)


@pytest.mark.parametrize("method", slow_except(METHODS, "psa", "prefix", "deep-fusion"))
def test_a_toy_task_is_learned_and_survives_saving(lm, method, tmp_path):
    if method == "zero-shot":  # It learns nothing, so it gets an LM that knows the task.
        overfit(COLOURS, lm, "prefix", as_text=True, steps=30, out=tmp_path / "knowing")
        lm = next((tmp_path / "knowing").glob("*/lm"))
        shutil.copytree(lm.parent / "tokenizer", lm, dirs_exist_ok=True)
    weight = {"lm_weight": 0.05} if method == "shallow-fusion" else {}
    budget = {"steps": 30 if method in ("cold-fusion", "context-attn") else 20, "validate_every": 30, "summary_rows": 0}
    model = train(COLOURS, lm, method, out=tmp_path / "model", decoding={"beams": 1}, **budget | weight)
    loaded = graftlm.load(tmp_path / "model", device="cpu")
    results = loaded.generate(COLOURS[:2])
    assert [(result.text, result.finish_reason) for result in results] == [("apple", "stop"), ("sky", "stop")]
    assert_equal(results[0].token_logprobs, model.score(COLOURS[0], "apple").token_logprobs)
    report = loaded.evaluate(COLOURS)
    assert report["input_use"]["colour"] > 0.5
    assert not report["warnings"]


@pytest.mark.parametrize(
    "variant",
    ["psa:new-encoder", "psa:bottom-up", "transformer:tgt-ft", "noisy-channel:latent"],
)
def test_a_variants_own_weights_survive_saving(lm, variant, tmp_path):
    model = overfit(COLOURS, lm, variant, out=tmp_path, steps=1, decoding={"max_new_tokens": 2})
    assert_equal(graftlm.load(tmp_path, device="cpu")._model.state_dict(), model._model.state_dict())


def test_guidance_lies_on_the_line_through_the_null_source(case, monkeypatch):
    model, rows = case
    with_inputs, null = (torch.cat(full_pass(model, [row], TARGETS[:1]))[0] for row in (rows[0], {}))
    searched = []
    monkeypatch.setattr(rules, "RULES", [lambda scores, _: searched.append(scores[0, 0].log_softmax(-1)) or scores])
    for strength, expected in ((1, with_inputs), (0, null), (2, (2 * with_inputs - null).log_softmax(-1))):
        generate(runtime_of(model), rows[:1], Decoding(guidance=strength, max_new_tokens=1))
        if strength == 0 or not getattr(
            model.method, "selector", None
        ):  # Its selection changes the scores of search alone.
            assert_equal(searched.pop(), expected)
