"""What greedy search, sampling and beam search share: their hypotheses and the rules on tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.core.result import FinishReason
from graftlm.core.sequences import shared_length
from graftlm.decoding.interface import DecoderState, Detokenizer
from graftlm.decoding.scoring import require_numbers
from graftlm.decoding.stopping import stop_at


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()  # with the end token, if it was written
    logprobs: tuple[float, ...] = ()
    score: float = 0.0  # the sum that search goes by
    finish_reason: FinishReason | None = None


def has_stop(tokens: Sequence[int], settings: Decoding, spelling: Detokenizer) -> bool:
    return bool(settings.stop or settings.max_sentences) and stop_at(spelling.text(tokens), settings) is not None


def common_start(texts: Sequence[Sequence[int]]) -> Sequence[int]:
    first, last = min(texts, key=tuple), max(texts, key=tuple)
    return first[: shared_length(first, last)]


class Search:
    """Advances a batch one token at a time, and drops examples from it as they finish."""

    def __init__(self, state: DecoderState, settings: Decoding, spelling: Detokenizer) -> None:
        self.state, self.settings, self.end_token, self.spelling = state, settings, spelling.end_token, spelling
        self.rerank: Callable[[int, list[Hypothesis]], list[Hypothesis]] | None = None  # each finished example's
        self.limits = [min(settings.max_new_tokens, room) for room in state.room]
        self.live = {example: [Hypothesis()] for example in range(len(state.room))}  # in the state's row order
        self.results: list[list[Hypothesis]] = [[] for _ in state.room]  # by example
        self.written = torch.zeros(len(state.room), 0, dtype=torch.long, device=state.scores.device)  # [N, t]

    def choose(self, scores: Tensor) -> dict[int, list[tuple[int, Hypothesis]]]:
        """For each example that goes on: its new rows, each as the row it comes from and its hypothesis."""
        raise NotImplementedError

    def settled(self, example: int) -> Sequence[int]:
        """The tokens that the example's best result is certain to start with."""
        texts = [item.tokens for item in self.results[example] + self.live.get(example, []) if item.score > -torch.inf]
        return common_start(texts)

    def step(self) -> None:
        require_numbers(self.state.scores)
        chosen = self.choose(self._allowed(self.state.scores))
        for example in self.live.keys() - chosen.keys():
            if self.rerank:
                self.results[example] = self.rerank(example, self.results[example])
        self.live = {example: [hypothesis for _, hypothesis in rows] for example, rows in chosen.items()}
        if not chosen:
            return
        parents = [[row for row, _ in rows] for rows in chosen.values()]
        device = self.written.device
        if [row for group in parents for row in group] != list(range(len(self.written))):
            rows = torch.tensor(parents, device=device)
            self.state.select(rows)
            self.written = self.written[rows.flatten()]
        tokens = torch.tensor([item.tokens[-1] for group in self.live.values() for item in group], device=device)
        self.written = torch.cat([self.written, tokens[:, None]], 1)
        self.state.step(tokens)

    def extend(self, example: int, parent: Hypothesis, token: int, logprob: float, score: float) -> Hypothesis:
        tokens = (*parent.tokens, token)
        reason: FinishReason | None = None
        if token == self.end_token or has_stop(tokens, self.settings, self.spelling):
            reason = "stop"
        elif len(tokens) >= self.limits[example]:
            reason = "length"
        return Hypothesis(tokens, (*parent.logprobs, logprob), score, reason)

    def _allowed(self, scores: Tensor) -> Tensor:
        """The scores under the repetition penalty, n-gram blocking and the minimum length."""
        settings, written, size = self.settings, self.written, self.settings.no_repeat_ngram
        length = written.shape[1]
        scores = scores.clone()
        if settings.repetition_penalty != 1:
            scores.scatter_(1, written, scores.gather(1, written) * settings.repetition_penalty)
        if size and length >= size:
            grams = written.unfold(1, size, 1)  # [N, length - size + 1, size]
            rows, starts = (grams[:, :, :-1] == written[:, None, length - size + 1 :]).all(-1).nonzero(as_tuple=True)
            scores[rows, grams[rows, starts, -1]] = -torch.inf
        if length < settings.min_new_tokens:
            ending = scores[:, self.end_token].clone()
            scores[:, self.end_token] = -torch.inf
            scores[:, self.end_token] = ending.where(scores.amax(1).isinf(), -torch.inf)  # if nothing else is left
        return scores
