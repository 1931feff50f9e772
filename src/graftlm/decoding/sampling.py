"""Greedy search and sampling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.decoding.interface import DecoderState, Detokenizer
from graftlm.decoding.search import Hypothesis, Search


def probabilities(scores: Tensor, settings: Decoding) -> Tensor:
    """[N, V] after the temperature, top-k and top-p; not normalised."""
    scores = (scores - scores.amax(-1, keepdim=True)) / max(settings.temperature, 1e-30)
    if 0 < settings.top_k < scores.shape[-1]:
        best = scores.topk(settings.top_k)
        scores = torch.full_like(scores, -torch.inf).scatter(-1, best.indices, best.values)
    weights = scores.softmax(-1)
    if settings.top_p < 1:
        ordered, order = weights.sort(descending=True)
        weights = weights.scatter(-1, order, ordered * (ordered.cumsum(-1) - ordered < settings.top_p))
    return weights


def stream_of(settings: Decoding, index: int) -> np.random.Generator:
    """Each example draws from a stream of its own, so its text does not depend on its batch."""
    return np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(index,)))


class Sampling(Search):
    def __init__(self, state: DecoderState, settings: Decoding, spelling: Detokenizer, indices: Sequence[int]) -> None:
        super().__init__(state, settings, spelling)
        self.streams = [stream_of(settings, index) for index in indices]

    def choose(self, scores: Tensor) -> dict[int, list[tuple[int, Hypothesis]]]:
        count = self.settings.n
        copies = count * len(self.live) // len(scores)  # n at the first step, where an example has one row
        tokens = self._draw(scores, copies) if self.settings.temperature else scores.argmax(-1, keepdim=True)
        logprobs = self.state.logprobs.gather(1, tokens).flatten().tolist()
        drawn = tokens.flatten().tolist()
        chosen = {}
        for place, (example, parents) in enumerate(self.live.items()):
            rows = []
            for index, parent in enumerate(parents * copies, place * count):
                if parent.finish_reason is None:  # a finished row idles until its example's others are done
                    parent = self.extend(example, parent, drawn[index], logprobs[index], parent.score + logprobs[index])
                rows.append((index // copies, parent))
            if all(hypothesis.finish_reason for _, hypothesis in rows):
                self.results[example] = [hypothesis for _, hypothesis in rows]
            else:
                chosen[example] = rows
        return chosen

    def _draw(self, scores: Tensor, copies: int) -> Tensor:
        cumulative = probabilities(scores, self.settings).cumsum(-1)
        draws = np.stack([1 - self.streams[example].random(self.settings.n) for example in self.live])  # in (0, 1]
        points = torch.as_tensor(draws, dtype=cumulative.dtype, device=scores.device).view(-1, copies)
        return torch.searchsorted(cumulative, points * cumulative[:, -1:])
