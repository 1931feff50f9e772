"""Searches over three tokens, where every string can be scored."""

import itertools
from unittest import mock

import torch
from support import runtime_of

from graftlm.engine.generate import generate
from graftlm.search import processors as rules

END, TOKENS, LONGEST = 0, [0, 10, 11], 4
STRINGS = [(*ids, END) for length in range(LONGEST) for ids in itertools.product(TOKENS[1:], repeat=length)]
STRINGS += itertools.product(TOKENS[1:], repeat=LONGEST)


def three_tokens(scores, search):
    return torch.full_like(scores, -torch.inf).index_copy(2, torch.tensor(TOKENS), scores[..., TOKENS])


def searched(model, rows, settings):
    """Each row's best strings."""
    with mock.patch.object(rules, "RULES", [three_tokens]):
        return [[text._ids for text in result.candidates] for result in generate(runtime_of(model), rows, settings)]


def total(logprobs, ids):
    return sum(logprobs[place, token].item() for place, token in enumerate(ids))
