"""Speculative decoding: fewer passes, and not a bit changed."""

import random

import pytest
from support import runtime_of, untrained

from graftlm.config.settings import Decoding
from graftlm.engine.generate import generate
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.search.drafting import Draft, Drafter

ROWS = [{"note": "the dog is high up the sky", "size": "large"}, {"note": "a red apple"}, {"size": "small"}]


def replay(drafter, row, text):
    """Returns the passes that a text takes, and how many drafted tokens were wrong."""
    draft, ahead, passes, wasted = Draft(drafter, row), [], 0, 0
    for token in text:
        draft.append(token, recorded=True)
        if ahead[:1] == [token]:
            ahead.pop(0)
        else:
            passes, wasted, ahead = passes + 1, wasted + len(ahead), draft.propose(99, 0.15)
    draft.finish()
    return passes, wasted


def test_a_text_that_quotes_its_row_takes_few_passes():
    assert replay(Drafter(remembers=False), list(range(100)), [0, *range(20, 80)])[0] < 20


@pytest.mark.parametrize(("remembers", "passes"), [(True, range(5)), (False, range(20, 25))])
def test_finished_texts_draft_the_later_ones(remembers, passes):
    drafter = Drafter(remembers)
    counts = [replay(drafter, [name], [0, *range(1, 11), name, *range(11, 21)])[0] for name in range(100, 110)]
    assert counts[0] == 22 and counts[-1] in passes


def test_drafts_stop_where_they_miss():
    drafter, rng = Drafter(remembers=True), random.Random(0)
    wasted = [replay(drafter, rng.choices(range(30), k=50), rng.choices(range(30), k=100))[1] for _ in range(20)]
    assert wasted[0] > 10 > sum(wasted[-5:]) / 5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("mistral", {"temperature": 0.05, "seed": 1}),
        ("mistral", {"guidance": 2, "no_repeat_ngram": 6}),
        ("mistral", {"pattern": "[a-z]{9} and then [a-z ]{12}"}),
        ("gpt2", {"max_new_tokens": 10_000, "min_new_tokens": 10_000}),  # It ends where the context does.
    ],
)
def test_drafts_change_no_bit(tiny_lm, family, settings, monkeypatch):
    model, passes, step = untrained(tiny_lm(family))[0], [], Kernel.step
    monkeypatch.setattr(Kernel, "step", lambda *args: passes.append(1) or step(*args))
    decoding, found = Decoding(**{"max_new_tokens": 30} | settings), []
    for drafts in (False, True):
        runtime = runtime_of(model, "auto")
        runtime.backend.drafters = runtime.backend.drafters if drafts else {}
        passes.clear()
        results = [result for rows in (ROWS[:1], ROWS, ROWS[:1]) for result in generate(runtime, rows, decoding)]
        found.append(([(result._ids, result.token_logprobs) for result in results], len(passes)))
    assert found[0][0] == found[1][0]
    assert found[1][1] < found[0][1]
