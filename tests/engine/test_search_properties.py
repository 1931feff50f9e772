"""Seeded properties of search under random settings, on every path."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from plain_search import plain_results
from support import runtime_of, untrained

from graftlm.config.settings import Decoding
from graftlm.engine.generate import generate, stream
from graftlm.engine.score import score_targets

SEARCH = some.one_of(
    some.fixed_dictionaries({"beams": some.integers(1, 4), "length_penalty": some.sampled_from([0, 1, 2])}),
    some.fixed_dictionaries({"temperature": some.sampled_from([0.5, 2]), "top_k": some.integers(1, 5)}),
)
RULES = some.fixed_dictionaries(
    {"max_new_tokens": some.integers(4, 9), "seed": some.integers(0, 99)},
    optional={
        "n": some.integers(1, 3),
        "min_new_tokens": some.integers(0, 4),
        "no_repeat_ngram": some.integers(1, 3),
        "repetition_penalty": some.just(1.5),
        "guidance": some.sampled_from([0, 2]),
        "stop": some.lists(some.sampled_from(["e", "o", " t"]), max_size=2),
    },
)


@cache
def runtime_on(lm, engine):
    model, rows = untrained(lm)
    return runtime_of(model, engine), rows


@pytest.mark.slow
@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(SEARCH, RULES)
def test_results_obey_their_settings_and_all_paths_agree(lm, search, rules):
    decoding, (runtime, rows) = Decoding().overridden(search | rules), runtime_on(lm, "plain")
    results = generate(runtime, rows, decoding)
    scores = score_targets(runtime, rows, [[text._ids for text in result.candidates] for result in results])
    for result, scored in zip(results, scores, strict=True):
        assert len(result.candidates) == decoding.n
        for text, logprobs in zip(result.candidates, scored, strict=True):
            assert text.token_logprobs == pytest.approx(logprobs, abs=1e-4)
            assert len(text.tokens) <= decoding.max_new_tokens
            assert decoding.stop or len(text.tokens) >= decoding.min_new_tokens
            assert text.finish_reason == "stop" or len(text.tokens) == decoding.max_new_tokens
            assert not any(stop in text.text for stop in decoding.stop)
            grams = list(zip(*(text._ids[start:] for start in range(decoding.no_repeat_ngram)), strict=False))
            assert len(grams) == len(set(grams))
    wanted = [[text.tokens for text in texts] for texts in plain_results(runtime.model, rows, decoding)]
    for engine in ("plain", "auto", "static"):
        fast = runtime_on(lm, engine)[0]
        assert [[text._ids for text in result.candidates] for result in generate(fast, rows, decoding)] == wanted
        assert "".join(piece for _, piece in stream(fast, rows[0], decoding, quiet=True)) == results[0].text
