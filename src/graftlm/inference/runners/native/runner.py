"""Writing and scoring on the kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.decoding.interface import PrefillInputs, Targets
from graftlm.decoding.scoring import CHUNK_LOGITS
from graftlm.inference.runners.native.kernel import Kernel, SequenceCache


def _slots(
    kernel: Kernel, opening: PrefillInputs, example: int, tail: Sequence[int], rows: int, steps: int
) -> tuple[SequenceCache, Tensor]:
    """An example's slots, and what is yet to be read into them: its source and then `tail`."""
    lm, unread = kernel.lm, opening.unread[example]
    slots = SequenceCache(lm, opening.source_kv, example, len(unread) + len(tail), rows, steps)
    slots.blind = slots.read + len(unread)
    return slots, torch.cat([lm.embed(unread), lm.embed(torch.tensor(tail, dtype=torch.long, device=lm.device))])


class NativeRunner:
    """Each example has its own number of rows and slots, so a batch has no padding and no idle places."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.examples: list[SequenceCache] = []

    def admit(self, opening: PrefillInputs, rows: int, steps: int) -> None:
        new = [_slots(self.kernel, opening, i, cue[:-1], rows, steps) for i, cue in enumerate(opening.cues)]
        self.kernel.read([slots for slots, _ in new], [unread for _, unread in new])
        self.examples += [slots for slots, _ in new]

    def keep(self, places: Sequence[int]) -> None:
        self.examples = [self.examples[place] for place in places]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        return self.kernel.logprobs(self.kernel.step(self.examples, tokens, parents))


def score(kernel: Kernel, opening: PrefillInputs, targets: Targets) -> Tensor:
    """The log-probability of every target token, [M]. An example's source is read once for all its targets."""
    scores = [torch.empty(0)] * len(targets.ids)
    for example, cue in enumerate(opening.cues):
        own = [index for index, owner in enumerate(targets.examples) if owner == example]
        longest = max((len(targets.ids[index]) for index in own), default=0)
        slots, source = _slots(kernel, opening, example, cue[:-1], 1, longest)
        kernel.read([slots], [source])
        start = slots.read
        for index in own:
            slots.read, ids = start, torch.tensor([cue[-1], *targets.ids[index]], device="cpu")
            states = kernel.read([slots], [kernel.lm.embed(ids[:-1])], whole=True)
            size = max(1, CHUNK_LOGITS // kernel.lm.vocabulary_size)
            pairs = zip(states.split(size), ids[1:, None].split(size), strict=True)
            scores[index] = torch.cat([kernel.logprobs(part).gather(1, labels)[:, 0] for part, labels in pairs])
    return torch.cat(scores)
