"""Beam search on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.decoding.search import Hypothesis, common_start
from graftlm.inference.texts import Texts


def _rows(texts: Tensor, rows: Tensor) -> Tensor:
    return texts.gather(1, rows[..., None].expand(-1, -1, texts.shape[2]))


class Beamed(Texts):
    # Each example's best finished texts, the best first. An empty place has the rank -inf.
    ranks: Tensor
    best_lengths: Tensor
    best_tokens: Tensor
    best_logprobs: Tensor

    def fresh(self, indices: Sequence[int]) -> dict[str, Tensor]:
        new = super().fresh(indices)
        new["sums"][:, 1:] = -torch.inf  # an example's rows start out equal
        best = {"best_tokens": new["tokens"].clone(), "best_logprobs": new["logprobs"].clone()}
        return new | best | {"ranks": torch.full_like(new["sums"], -torch.inf), "best_lengths": new["parents"] * 0}

    def choose(self, logprobs: Tensor, scores: Tensor) -> None:
        width, length = self.rows, self.length[:, None] + 1
        each = scores.topk(min(2 * width, scores.shape[2]))  # enough to go on, even if every beam ends here
        totals, places = (each.values + self.sums[..., None]).flatten(1).topk(min(2 * width, each.values[0].numel()))
        parents, tokens = places // each.values.shape[2], each.indices.flatten(1).gather(1, places)
        texts = self.appended(_rows(self.tokens, parents), tokens)
        own = self.appended(
            _rows(self.logprobs, parents), logprobs.flatten(1).gather(1, parents * scores.shape[2] + tokens)
        )
        ending = (tokens == self.spelling.end_token) | (length >= self.limit[:, None])
        penalty = length.to(totals.dtype) ** self.settings.length_penalty

        ranks = (totals / penalty).where(ending & ~self.done[:, None], -torch.inf)[:, :width]
        ranks, best = (part[:, :width] for part in torch.cat([self.ranks, ranks], 1).sort(descending=True, stable=True))
        self.ranks, self.best_lengths = (
            ranks,
            torch.cat([self.best_lengths, length.expand(-1, width)], 1).gather(1, best),
        )
        self.best_tokens = _rows(torch.cat([self.best_tokens, texts[:, :width]], 1), best)
        self.best_logprobs = _rows(torch.cat([self.best_logprobs, own[:, :width]], 1), best)

        self.sums, going = (
            part[:, :width] for part in totals.masked_fill(ending, -torch.inf).sort(descending=True, stable=True)
        )
        self.parents, self.last = parents.gather(1, going), tokens.gather(1, going)
        self.tokens, self.logprobs = _rows(texts, going), _rows(own, going)
        self.done = self.done | ~(self.sums[:, 0] / penalty[:, 0] > ranks[:, -1])

    def results(self, place: int) -> list[Hypothesis]:
        count = min(self.settings.n, int((self.ranks[place] > -torch.inf).sum()))
        lengths = self.best_lengths[place, :count].tolist()
        return list(map(self.hypothesis, self.best_tokens[place].cpu(), self.best_logprobs[place].cpu(), lengths))

    def settled(self, place: int) -> list[Sequence[int]]:
        going = self.tokens[place, self.sums[place] > -torch.inf, : int(self.length[place])].tolist()
        real = self.ranks[place] > -torch.inf
        best = zip(self.best_tokens[place, real].tolist(), self.best_lengths[place, real].tolist(), strict=True)
        return [common_start(going + [ids[:length] for ids, length in best])]
