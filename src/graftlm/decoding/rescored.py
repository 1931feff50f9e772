"""Beam search in which the decoder only proposes tokens, and another model scores them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from graftlm.decoding.scoring import require_numbers
from graftlm.decoding.search import Hypothesis, SearchState, take_rows


class Rescorer(Protocol):
    """Follows the rows of a search, which it numbers from 0 across all examples."""

    def extend(self, rows: Tensor, tokens: Tensor, sums: Tensor) -> Tensor:
        """Scores C candidates, each a row, its next token, and the decoder's score with that token.

        It returns [C, K]. Each of the K scores keeps a beam of its own, and the last is that of the whole source.
        """

    def keep(self, candidates: Tensor) -> None:
        """Makes the candidates [B', G'] of the last `extend` the new rows."""


class RescoredBeamSearch(SearchState):
    """Its number of rows changes from step to step. Its results have no order, so give it a `rerank`."""

    def set_rescorer(self, rescorer: Rescorer, proposals: int, max_rows: int, patience: int) -> None:
        """An example ends when it has a beam of finished texts, and `patience` steps have passed since its best."""
        self.rescorer, self.proposals, self.max_rows, self.patience = rescorer, proposals, max_rows, patience
        self.rows = 1
        # Both go by an example's number. The second has the score of its best finished text, and that text's step.
        self.finished: dict[int, list[Hypothesis]] = defaultdict(list)
        self.best: dict[int, tuple[float, int]] = defaultdict(lambda: (-torch.inf, 0))

    def choose(self, logprobs: Tensor, scores: Tensor) -> None:
        require_numbers(scores)
        proposed, width, step = scores.topk(min(self.proposals, scores.shape[2])), self.settings.width, self.longest
        totals, tokens = (proposed.values + self.sums[..., None]).flatten(1), proposed.indices.flatten(1)
        parents = (torch.arange(tokens.shape[1], device=self.device) // proposed.indices.shape[2]).expand_as(tokens)
        texts, text_logprobs, ending = self.extend(parents, tokens, logprobs)
        examples, places = real = (totals > -torch.inf).nonzero(as_tuple=True)
        rescored = self.rescorer.extend(examples * self.rows + parents[real], tokens[real], totals[real]).cpu()
        owners, ends, kept = examples.tolist(), ending[real].tolist(), []
        for example, number in enumerate(self.number.tolist()):
            candidates = [index for index, owner in enumerate(owners) if owner == example]
            for rank in rescored[candidates, -1].argsort(descending=True)[:width].tolist():
                if ends[index := candidates[rank]]:
                    at = example, int(places[index])
                    self.finished[number].append(
                        self.hypothesis(texts[at], text_logprobs[at], step + 1, float(totals[at]))
                    )
                    self.best[number] = max(self.best[number], (float(rescored[index, -1]), step))
            goes_on = len(self.finished[number]) < width or step < self.best[number][1] + self.patience
            going = [index for index in candidates if goes_on and not ends[index]]
            # Each of the K beams gives its best candidate, then each its second best, and so on.
            by_rank = rescored[going].argsort(dim=0, descending=True)[:width].flip(1).flatten().tolist()
            kept.append([going[rank] for rank in dict.fromkeys(by_rank)][: self.max_rows])

        # An example with fewer rows than the others is filled up with copies that cannot be chosen.
        self.rows, counts = max(1, *map(len, kept)), places.new_tensor(list(map(len, kept)))
        chosen = places.new_tensor([(rows + (rows[:1] or [0]) * self.rows)[: self.rows] for rows in kept])
        self.done, going_on = counts == 0, places[chosen]
        if any(kept):
            self.rescorer.keep(chosen[~self.done])
        filler = torch.arange(self.rows, device=self.device) >= counts[:, None]
        self.sums = totals.gather(1, going_on).masked_fill(filler, -torch.inf)
        self.parents, self.last = parents.gather(1, going_on), tokens.gather(1, going_on)
        self.tokens, self.logprobs = take_rows(texts, going_on), take_rows(text_logprobs, going_on)

    def hypotheses(self, place: int) -> list[Hypothesis]:
        return self.finished[int(self.number[place])]

    def prefixes(self, place: int) -> list[Sequence[int]]:
        return [*self.tokens[place, :, : self.longest].tolist(), *(text.tokens for text in self.hypotheses(place))]
