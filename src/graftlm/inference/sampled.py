"""Greedy search and sampling on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftlm.decoding.sampling import probabilities, stream_of
from graftlm.decoding.search import Hypothesis, has_stop
from graftlm.inference.texts import Texts


class Sampled(Texts):
    ends: Tensor  # [B, G]: a finished row's length, and else 0
    draws: Tensor  # [B, steps + 1, G], in (0, 1]
    looked: Tensor  # [B]: the length up to which the texts were searched for stop strings

    def fresh(self, indices: Sequence[int]) -> dict[str, Tensor]:
        new = super().fresh(indices)
        new |= {"ends": torch.zeros_like(new["parents"]), "looked": torch.zeros_like(new["length"])}
        if self.settings.temperature:
            draws = [1 - stream_of(self.settings, index).random((self.steps + 1, self.rows)) for index in indices]
            new["draws"] = torch.tensor(np.stack(draws), dtype=torch.float32)
        return new

    def choose(self, logprobs: Tensor, scores: Tensor) -> None:
        if self.settings.temperature:
            cumulative = probabilities(scores, self.settings).cumsum(-1)
            points = self.draws.gather(1, self.length[:, None, None].expand(-1, 1, self.rows)).mT
            chosen = torch.searchsorted(cumulative, (points * cumulative[..., -1:]).contiguous())
            self.last = chosen[..., 0].clamp(max=scores.shape[2] - 1)  # NaN would point past the end
        else:
            self.last = scores.argmax(2)
        self.appended(self.tokens, self.last)
        self.appended(self.logprobs, logprobs.gather(2, self.last[..., None])[..., 0])
        length = self.length[:, None] + 1
        ending = (self.ends == 0) & ((self.last == self.spelling.end_token) | (length >= self.limit[:, None]))
        self.ends = length.where(ending, self.ends)
        self.done = self.ends.all(1)

    def finished(self) -> list[int]:
        if self.settings.stop or self.settings.max_sentences:
            self._cut_at_stops()
        return super().finished()

    def _cut_at_stops(self) -> None:
        """Only the host can spell, so a row may have run a few tokens past its stop."""
        ends, tokens = self.ends.tolist(), self.tokens[..., : max(self.ages)].tolist()
        for place, (looked, length) in enumerate(zip(self.looked.tolist(), self.length.tolist(), strict=True)):
            for row, ids in enumerate(tokens[place]):
                sizes = range(looked + 1, (ends[place][row] or length) + 1)
                stops = (size for size in sizes if has_stop(ids[:size], self.settings, self.spelling))
                ends[place][row] = next(stops, ends[place][row])
        self.ends, self.looked = self.ends.new_tensor(ends), self.length
        self.done = self.ends.all(1)

    def results(self, place: int) -> list[Hypothesis]:
        return list(
            map(self.hypothesis, self.tokens[place].cpu(), self.logprobs[place].cpu(), self.ends[place].tolist())
        )

    def settled(self, place: int) -> list[Sequence[int]]:
        length = int(self.length[place])
        rows = zip(self.tokens[place, :, :length].tolist(), self.ends[place].tolist(), strict=True)
        return [ids[: end or length] for ids, end in rows]
