"""Searches over three tokens, where every string can be scored."""

import itertools

import torch

END, TOKENS, LONGEST = 0, [0, 10, 11], 4
STRINGS = [(*ids, END) for length in range(LONGEST) for ids in itertools.product(TOKENS[1:], repeat=length)]
STRINGS += itertools.product(TOKENS[1:], repeat=LONGEST)


class ThreeTokens:
    """A state whose other tokens are impossible."""

    def __init__(self, state):
        self.state, self.room, self.select = state, state.room, state.select
        self._hide()

    def _hide(self):
        self.logprobs, self.scores = self.state.logprobs, torch.full_like(self.state.scores, -torch.inf)
        self.scores[:, TOKENS] = self.state.scores[:, TOKENS]

    def step(self, tokens):
        self.state.step(tokens)
        self._hide()


@torch.no_grad()
def searched(model, rows, settings):
    """Each row's best strings."""
    source = model.source(rows)
    search = model.method.search(ThreeTokens(model.method.start(source, LONGEST)), source, settings, range(len(rows)))
    while search.live:
        search.step()
    return [[item.tokens for item in found] for found in search.results]


def total(logprobs, ids):
    return sum(logprobs[place, token].item() for place, token in enumerate(ids))
