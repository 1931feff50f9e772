"""Generating on the C kernel. While few rows run, each pass also tries the tokens that are likely to follow."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graftlm.engine.runners.native.kernel import Kernel, SequenceCache
from graftlm.methods.base import Method
from graftlm.search.drafting import Draft, Drafter
from graftlm.search.interface import Source

# A pass must read every weight, which takes as long as multiplying this many tokens for each byte that a weight has.
TOKENS_PER_BYTE = 2.0


@dataclass
class _Running:
    cache: SequenceCache
    room: int  # How many steps it may take.
    draft: Draft | None  # Only a sequence of one row has any.
    # The drafted tokens that are in the cache already, each with the log-probabilities after it.
    ahead: deque[tuple[int, Tensor]] = field(default_factory=deque)

    def take_ahead(self, token: int | None) -> Tensor | None:
        """Returns the log-probabilities after `token` if that was drafted. Otherwise the whole draft is dropped."""
        if self.ahead and self.ahead[0][0] == token:
            return self.ahead.popleft()[1]
        self.cache.steps -= len(self.ahead)
        self.ahead.clear()
        return None


class NativeRunner:
    """Each sequence has a cache of its own size, so a batch has no padding and no idle places.

    The search knows nothing of drafts. It chooses a token as ever, and if that was drafted, the answer is ready. A
    token's result does not depend on the others in its pass, so drafts change no bit of any text or score.
    """

    steps_per_poll = 1  # A cache has no slot for a finished text to go on in.

    def __init__(self, kernel: Kernel, drafter: Drafter | None) -> None:
        self.kernel, self.drafter = kernel, drafter
        self.sequences: list[_Running] = []
        self.free_tokens = TOKENS_PER_BYTE * kernel.weights.bytes / kernel.weights.count

    def add(self, method: Method, source: Source, rows: int, steps: int) -> tuple[list[int], list[int]]:
        inputs = method.prefill_inputs(source)
        caches = self.kernel.start(method, inputs, rows, steps, [0] * len(inputs.cues))
        for cache, room, ids in zip(caches, inputs.room, source.ids, strict=True):
            draft = Draft(self.drafter, ids[:-1]) if self.drafter and rows == 1 else None
            self.sequences.append(_Running(cache, min(room, steps), draft))
        return [cue[-1] for cue in inputs.cues], inputs.room

    def keep(self, places: Sequence[int]) -> None:
        for place in set(range(len(self.sequences))) - set(places):
            if draft := self.sequences[place].draft:
                draft.finish()
        self.sequences = [self.sequences[place] for place in places]

    def step(self, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        # A drafted token pays if its chance to spare a pass outweighs what it adds to this one.
        least_chance = len(tokens) / (self.free_tokens + len(tokens))
        if len(tokens) < self.free_tokens and all(each.draft for each in self.sequences):
            logprobs = self._step_with_drafts(tokens.tolist(), least_chance)
        else:
            self._note(tokens, [[]] * len(self.sequences))
            logprobs = self.kernel.logprobs(self.kernel.step([each.cache for each in self.sequences], tokens, parents))
        return logprobs, logprobs

    def _step_with_drafts(self, tokens: list[int], least_chance: float) -> Tensor:
        found, fed = dict[int, Tensor](), dict[int, list[int]]()
        for place, (each, token) in enumerate(zip(self.sequences, tokens, strict=True)):
            assert each.draft
            each.draft.append(token, recorded=True)
            if (ready := each.take_ahead(token)) is None:
                fed[place] = [token, *each.draft.propose(each.room - each.cache.steps - 1, least_chance)]
            else:
                found[place] = ready
        if fed:
            ids = torch.tensor([token for run in fed.values() for token in run], device="cpu")
            caches = [self.sequences[place].cache for place, run in fed.items() for _ in run]
            logprobs = self.kernel.logprobs(self.kernel.step(caches, ids, torch.zeros_like(ids)))
            for (place, run), part in zip(fed.items(), logprobs.split(list(map(len, fed.values()))), strict=True):
                found[place] = part[0]
                self.sequences[place].ahead.extend(zip(run[1:], part[1:], strict=True))
        return torch.stack([found[place] for place in range(len(tokens))])

    def _note(self, tokens: Tensor, runs: Sequence[Sequence[int]]) -> None:
        """Before a pass without drafts, it drops the earlier ones, and adds the pass's tokens to the texts."""
        ids, start = tokens.tolist(), 0
        for each, run in zip(self.sequences, runs, strict=True):
            if each.draft:
                each.take_ahead(None)
                for token in (ids[start], *run):
                    each.draft.append(token, recorded=False)
            start += each.cache.rows

    def jump_sizes(self, wanted: Sequence[int]) -> list[int]:
        return list(wanted)

    def jump(self, tokens: Tensor, parents: Tensor, runs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        self._note(tokens, [run[0].tolist() for run in runs])
        rows = [each.cache.rows for each in self.sequences]
        caches = [each.cache for each, run in zip(self.sequences, runs, strict=True) for _ in range(1 + run.shape[1])]
        fed = [torch.cat([last, run.T.flatten()]) for last, run in zip(tokens.split(rows), runs, strict=True)]
        lines = [
            torch.cat([first, torch.arange(len(run), device="cpu").repeat(run.shape[1])])
            for first, run in zip(parents.split(rows), runs, strict=True)
        ]
        logprobs = self.kernel.logprobs(self.kernel.step(caches, torch.cat(fed), torch.cat(lines)))
        pieces = logprobs.split(list(map(len, fed)))
        parts = [piece.unflatten(0, (-1, count)) for piece, count in zip(pieces, rows, strict=True)]
        forced = [part[:-1].gather(2, run.T[..., None])[..., 0].T for part, run in zip(parts, runs, strict=True)]
        return torch.cat([part[-1] for part in parts]), forced
