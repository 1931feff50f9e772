"""Search as tensors that stay on the device. A step reads nothing back, and examples come and go between steps.

`decoding.search` is its plain twin.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.decoding.guidance import guide
from graftlm.decoding.interface import Detokenizer
from graftlm.decoding.scoring import require_numbers
from graftlm.decoding.search import Hypothesis, has_stop


class Texts:
    """G rows for each of B examples. Every tensor attribute has B first."""

    last: Tensor  # [B, G]: the token that each row goes on from
    parents: Tensor  # [B, G]: the row that it had before
    tokens: Tensor  # [B, G, steps + 1]; an example that is done idles in the last place
    logprobs: Tensor
    sums: Tensor  # [B, G]
    length: Tensor  # [B]
    limit: Tensor
    done: Tensor
    check: Tensor  # NaN once any of an example's scores were

    def __init__(self, settings: Decoding, spelling: Detokenizer, steps: int, device: torch.device) -> None:
        self.settings, self.spelling, self.steps, self.device = settings, spelling, steps, device
        self.rows = settings.width
        self.indices: list[int] = []  # the caller's name for each example
        self.ages: list[int] = []  # steps since each came in

    def fresh(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """The attributes of new examples."""
        count, rows = len(indices), self.rows
        return {
            "parents": torch.arange(rows).repeat(count, 1),
            "tokens": torch.zeros(count, rows, self.steps + 1, dtype=torch.long),
            "logprobs": torch.zeros(count, rows, self.steps + 1, dtype=torch.float32),
            "sums": torch.zeros(count, rows, dtype=torch.float32),
            "length": torch.zeros(count, dtype=torch.long),
            "done": torch.zeros(count, dtype=torch.bool),
            "check": torch.zeros(count, dtype=torch.float32),
        }

    def choose(self, logprobs: Tensor, scores: Tensor) -> None:
        """Sets everything but `length` from the next token's [B, G, V]."""
        raise NotImplementedError

    def results(self, place: int) -> list[Hypothesis]:
        raise NotImplementedError

    def settled(self, place: int) -> list[Sequence[int]]:
        """The tokens that an example's first results are certain to start with."""
        raise NotImplementedError

    def admit(self, indices: Sequence[int], first: Sequence[int], room: Sequence[int]) -> None:
        new = self.fresh(indices) | {"limit": torch.tensor(room).clamp(max=self.steps)}
        new["last"] = torch.tensor(first)[:, None].repeat(1, self.rows)
        for name, tensor in new.items():
            tensor = tensor.to(self.device)
            setattr(self, name, torch.cat([getattr(self, name), tensor]) if self.indices else tensor)
        self.indices, self.ages = [*self.indices, *indices], self.ages + [0] * len(indices)

    def keep(self, places: Sequence[int]) -> None:
        kept = torch.tensor(places, dtype=torch.long, device=self.device)
        vars(self).update({name: own[kept] for name, own in vars(self).items() if isinstance(own, Tensor)})
        self.indices, self.ages = ([own[place] for place in places] for own in (self.indices, self.ages))

    def step(self, logprobs: Tensor, null: Tensor | None = None) -> None:
        """Both are [B * G, V]. With guidance, `null` is what the rows get from the null source."""
        scores = logprobs if null is None else guide(logprobs, null, self.settings.guidance)
        logprobs, scores = (own.view(-1, self.rows, own.shape[-1]) for own in (logprobs, scores))
        self.check = self.check + scores[..., 0].clamp(-1, 0).sum(1)  # a softmax spreads NaN over its whole row
        self.choose(logprobs, self._allowed(scores))
        self.length = (self.length + 1).clamp(max=self.steps)
        self.ages = [age + 1 for age in self.ages]

    def finished(self) -> list[int]:
        """The places of the examples that are done. This waits for the device."""
        require_numbers(self.check)
        return self.done.nonzero()[:, 0].tolist()

    def appended(self, texts: Tensor, new: Tensor) -> Tensor:
        """[B, N, steps + 1] with `new` [B, N] written at each example's length, in place."""
        return texts.scatter_(2, self.length[:, None, None].expand(-1, new.shape[1], 1), new[..., None].to(texts.dtype))

    def hypothesis(self, tokens: Tensor, logprobs: Tensor, length: int) -> Hypothesis:
        ids, own = tuple(tokens[:length].tolist()), tuple(logprobs[:length].tolist())
        stopped = ids[-1] == self.spelling.end_token or has_stop(ids, self.settings, self.spelling)
        return Hypothesis(ids, own, sum(own), "stop" if stopped else "length")

    def _allowed(self, scores: Tensor) -> Tensor:
        settings, size, length = self.settings, self.settings.no_repeat_ngram, self.length[:, None, None]
        oldest, end = min(max(self.ages), self.steps), self.spelling.end_token
        penalised, blocked = settings.repetition_penalty != 1 and oldest, size and oldest >= size
        short = min(self.ages) < settings.min_new_tokens
        if not (penalised or blocked or short):
            return scores
        scores, written, places = scores.clone(), self.tokens[..., :oldest], torch.arange(oldest, device=self.device)
        if penalised:
            seen = written.where(places < length, written[..., :1])
            old = scores.gather(2, seen)
            scores.scatter_(2, seen, old.where(length == 0, old * settings.repetition_penalty))
        if blocked:
            grams = written.unfold(2, size, 1)  # [B, G, starts, size]
            tail = written.gather(2, (length - size + 1 + places[: size - 1]).clamp(min=0).expand(-1, self.rows, -1))
            repeats = (grams[..., :-1] == tail[:, :, None]).all(3) & (places[: grams.shape[2]] + size <= length)
            scores.scatter_add_(2, grams[..., -1], torch.where(repeats, -torch.inf, 0.0).to(scores.dtype))
        if short:
            ending = scores[..., end].clone()
            scores[..., end].fill_(-torch.inf)
            may_end = (length[..., 0] >= settings.min_new_tokens) | scores.amax(2).isinf()  # if nothing else is left
            scores[..., end] = ending.where(may_end, -torch.inf)
        return scores
