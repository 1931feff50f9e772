"""Ways to run the LM over targets that several methods share: whole, and a token at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graftlm.core.encoded import length_mask, pad_ids
from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.decoding.scoring import normalise
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import Continuation, Embedded, SeamContinuation, continue_after
from graftlm.lm.kv_cache import Activations, SourceKV, Watch

Embed = Callable[[Tensor], Tensor]


class HeadState:
    """The `State` whose scores are a head on the hidden states of one or more continuations."""

    def __init__(
        self, head: Callable[..., Tensor], parts: Sequence[Continuation], room: list[int], normalised: bool = True
    ) -> None:
        """Unless `normalised`, search goes by the head's output as it is."""
        self.head, self.parts, self.room, self.normalised = head, parts, room, normalised
        self._score()

    def _score(self) -> None:
        logits = self.head(*(part.hidden for part in self.parts))
        self.logprobs = normalise(logits)
        self.scores = self.logprobs if self.normalised else logits

    def select(self, rows: Tensor) -> None:
        for part in self.parts:
            part.select(rows)

    def step(self, tokens: Tensor) -> None:
        for part in self.parts:
            part.step(tokens)
        self._score()


def room_after(lm: LanguageModel, lengths: Sequence[int]) -> list[int]:
    """The last token needs no position, since nothing follows it."""
    return [lm.context - length + 1 for length in lengths]


def target_states(hidden: Tensor, mask: Tensor, targets: Targets) -> Tensor:
    """Of the states at `mask`'s real positions, those that predict target tokens: the last ones of each row."""
    before = [int(total) - len(row) for total, row in zip(mask.sum(1).tolist(), targets.ids, strict=True)]
    skipped = length_mask([*before, mask.shape[1]], mask.device)[:-1]
    return hidden[~skipped[mask]]


def for_targets(source_kv: SourceKV, targets: Targets) -> SourceKV:
    """One row for each target."""
    if list(targets.examples) == list(range(len(source_kv.mask))):
        return source_kv
    return source_kv.select(torch.tensor(targets.examples, device=source_kv.mask.device))


def teacher_ids(openings: Sequence[Sequence[int]], targets: Targets, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each target after its example's opening, without its own last token; and the mask."""
    return pad_ids([[*openings[i], *row[:-1]] for i, row in zip(targets.examples, targets.ids, strict=True)], device)


def predict_after(
    lm: LanguageModel,
    source_kv: SourceKV | None,
    openings: Sequence[Sequence[int]],
    targets: Targets,
    watch: Watch = None,
    embed: Embed | None = None,
) -> Prediction:
    """The LM on each example's opening and targets. With `watch`, also where it looks in the memory."""
    ids, mask = teacher_ids(openings, targets, lm.device)
    activations = Activations(watch)
    hidden = lm(embed(ids) if embed else ids, mask, source_kv and for_targets(source_kv, targets), activations)
    focus = None if activations.focus is None else target_states(activations.focus[mask], mask, targets)
    return Prediction((target_states(hidden, mask, targets),), lm.logits, focus)


def start_after(
    lm: LanguageModel,
    source_kv: SourceKV | None,
    openings: Sequence[Sequence[int]],
    source: Source,
    steps: int,
    watch: Watch = None,
    embed: Embed | None = None,
) -> HeadState:
    """The twin of `predict_after`. The openings are of one length."""
    ids = torch.tensor(openings, device=lm.device)
    rows: Continuation = SeamContinuation(lm, source_kv, embed(ids) if embed else ids, steps, watch)
    room = room_after(lm, [len(row) for row in source.ids])
    return HeadState(lm.logits, [Embedded(rows, embed) if embed else rows], room)


def prior_states(lm: LanguageModel, source: Source, targets: Targets) -> Tensor:
    """The LM's states for the targets' tokens when it sees no input. Any causal LM can give them."""
    return predict_after(lm, None, source.openings, targets).features[0]


def start_prior(lm: LanguageModel, source: Source, steps: int) -> tuple[Continuation, list[int]]:
    """The twin of `prior_states`, and its room."""
    ids, mask = pad_ids(source.openings, lm.device)
    return continue_after(lm, lm.embed(ids), mask, steps), room_after(lm, mask.sum(1).tolist())
