"""The runner for every method: it steps the method's own `DecoderState`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftlm.core.encoded import send_ids
from graftlm.methods.base import Method
from graftlm.search.interface import DecoderState, Source


@dataclass
class _Admission:
    """The sequences of one call of `add`."""

    state: DecoderState
    kept: list[int]  # The state's examples that are still wanted. It drops the others at its next step.
    rows: int = 1  # How many rows the state has for each example.
    started: bool = False


class PlainRunner:
    """A state cannot take in more examples or reorder them, so the engine uses a new runner for each admission."""

    steps_per_poll = 1  # A state has no room for a finished text to go on in.

    def __init__(self) -> None:
        self.groups: list[_Admission] = []

    def add(self, method: Method, source: Source, rows: int, steps: int) -> tuple[list[int], list[int]]:
        self.groups.append(_Admission(state := method.start(source, steps), list(range(len(source.ids)))))
        return [0] * len(source.ids), state.room  # The state has already read its whole cue.

    def keep(self, places: Sequence[int]) -> None:
        start, wanted = 0, set(places)
        for group in self.groups:
            count = len(group.kept)
            group.kept = [example for place, example in enumerate(group.kept, start) if place in wanted]
            start += count

    def step(self, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [len(group.kept) for group in self.groups]
        parts = (tensor.view(sum(sizes), -1).split(sizes) for tensor in (tokens, parents))
        outputs = list(map(_step, self.groups, *parts))
        logprobs, scores = (torch.cat(part) if len(part) > 1 else part[0] for part in zip(*outputs, strict=True))
        return logprobs, scores

    def jump_sizes(self, wanted: Sequence[int]) -> list[int]:
        return [0] * len(wanted)  # A state takes one token at a time.

    def jump(self, tokens: Tensor, parents: Tensor, runs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self.step(tokens, parents)[0], [run.float() for run in runs]


def _step(group: _Admission, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """`tokens` and `parents` are [B, G]."""
    state, kept = group.state, send_ids(group.kept, parents.device)
    rows = kept[:, None] * group.rows + parents.clamp(max=group.rows - 1)
    if not group.started:  # Until the first token is chosen, all of an example's rows are the same.
        group.started = True
        return state.logprobs[rows.flatten()], state.scores[rows.flatten()]
    # Looking at a GPU's rows would cost a wait, so there any that may have changed places are selected.
    may_move = rows.shape[1] > 1 and not (rows.is_cpu and torch.equal(rows.flatten(), torch.arange(rows.numel())))
    if may_move or rows.numel() != len(state.scores):
        state.select(rows)
    group.kept, group.rows = list(range(len(rows))), rows.shape[1]
    state.step(tokens.flatten())
    return state.logprobs, state.scores
