"""Beam search in which the decoder only proposes tokens, and a judge ranks them."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.decoding.interface import DecoderState, Detokenizer
from graftlm.decoding.search import Hypothesis, Search


class Judge(Protocol):
    """It follows the rows of a `State`."""

    def extend(self, rows: Tensor, tokens: Tensor, sums: Tensor) -> Tensor:
        """Scores [C, cells] for C candidates: a row, its next token, and the decoder's score with that token.

        Each cell keeps a beam of its own. The last one judges the text by the whole source.
        """

    def keep(self, candidates: Tensor) -> None:
        """Makes the candidates [B', G'] of the last `extend` the new rows."""


class Judged(Search):
    """Its results are unordered and may be too many: give it a `rerank`."""

    def __init__(
        self,
        state: DecoderState,
        settings: Decoding,
        spelling: Detokenizer,
        judge: Judge,
        proposals: int,
        most_rows: int,
        patience: int,
    ) -> None:
        """An example ends when it has a beam of finished texts, and `patience` steps have passed since its best."""
        super().__init__(state, settings, spelling)
        self.judge, self.proposals = judge, proposals
        self.width = settings.width
        self.patience, self.best = patience, dict.fromkeys(self.live, (-torch.inf, 0))  # a score, and its step
        self.most_rows = max(most_rows, self.width)

    def choose(self, scores: Tensor) -> dict[int, list[tuple[int, Hypothesis]]]:
        parents = [(example, item) for example, group in self.live.items() for item in group]
        best = scores.topk(min(self.proposals, scores.shape[1]))
        totals = best.values + scores.new_tensor([item.score for _, item in parents])[:, None]
        rows, places = (totals > -torch.inf).nonzero(as_tuple=True)
        tokens, sums = best.indices[rows, places], totals[rows, places]
        cells = self.judge.extend(rows, tokens, sums).cpu()
        origins, logprobs = rows.tolist(), self.state.logprobs[rows, tokens].tolist()
        candidates = [
            self.extend(*parents[row], *values)
            for row, *values in zip(origins, tokens.tolist(), logprobs, sums.tolist(), strict=True)
        ]
        kept, step = {}, self.written.shape[1]
        for example in self.live:
            own = [index for index, row in enumerate(origins) if parents[row][0] == example]
            leading = [own[place] for place in cells[own, -1].argsort(descending=True)[: self.width].tolist()]
            finished = self.results[example]
            for index in (index for index in leading if candidates[index].finish_reason):
                finished.append(candidates[index])
                self.best[example] = max(self.best[example], (float(cells[index, -1]), step))
            going = [index for index in own if candidates[index].finish_reason is None]
            if going and (len(finished) < self.width or step < self.best[example][1] + self.patience):
                by_rank = cells[going].argsort(dim=0, descending=True)[: self.width].flip(1).flatten().tolist()
                kept[example] = [going[place] for place in dict.fromkeys(by_rank)][: self.most_rows]
        if not kept:
            return {}
        size = max(map(len, kept.values()))
        self.judge.keep(rows.new_tensor([own + own[:1] * (size - len(own)) for own in kept.values()]))
        return {
            example: [(origins[index], candidates[index]) for index in own]
            + [(origins[own[0]], replace(candidates[own[0]], score=-torch.inf))] * (size - len(own))
            for example, own in kept.items()
        }
