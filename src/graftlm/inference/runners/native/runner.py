"""Generating and scoring on the kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.decoding.interface import Prediction, PrefillInputs, Source, Targets
from graftlm.inference.runners.native.kernel import Kernel, SequenceCache
from graftlm.methods.base import Method


def _new_sequence(
    kernel: Kernel, inputs: PrefillInputs, example: int, rows: int, steps: int
) -> tuple[SequenceCache, Tensor]:
    """Returns an example's cache, and the embeddings to prefill it with: all but the last token of its cue."""
    lm, prompt, cue = kernel.lm, inputs.prompts[example], inputs.cues[example][:-1]
    cache = SequenceCache(lm, inputs.source_kv, example, len(prompt) + len(cue), rows, steps)
    cache.blind = cache.read + len(prompt)
    return cache, torch.cat([lm.embed(prompt), lm.embed(torch.tensor(cue, dtype=torch.long, device=lm.device))])


class NativeRunner:
    """Each sequence has a cache of its own size, so a batch has no padding and no idle places."""

    steps_per_poll = 1  # A cache has no slot for a finished text to go on in.

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.sequences: list[SequenceCache] = []

    def add(self, method: Method, source: Source, rows: int, steps: int) -> tuple[list[int], list[int]]:
        inputs = method.prefill_inputs(source)
        new = [_new_sequence(self.kernel, inputs, example, rows, steps) for example in range(len(inputs.cues))]
        self.kernel.prefill([cache for cache, _ in new], [embeddings for _, embeddings in new])
        self.sequences += [cache for cache, _ in new]
        return [cue[-1] for cue in inputs.cues], inputs.room

    def keep(self, places: Sequence[int]) -> None:
        self.sequences = [self.sequences[place] for place in places]

    def step(self, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self.kernel.logprobs(self.kernel.step(self.sequences, tokens, parents))
        return logprobs, logprobs


def predict(kernel: Kernel, inputs: PrefillInputs, targets: Targets) -> Prediction:
    """Does what `Method.predict` does, with the kernel's weights. A source is read once for all its targets."""
    states = [torch.empty(0)] * len(targets.ids)
    for example, cue in enumerate(inputs.cues):
        indices = [index for index, owner in enumerate(targets.examples) if owner == example]
        longest = max((len(targets.ids[index]) for index in indices), default=0)
        cache, embeddings = _new_sequence(kernel, inputs, example, 1, longest)
        kernel.prefill([cache], [embeddings])
        start = cache.read
        for index in indices:  # Each target overwrites the one before.
            cache.read, ids = start, torch.tensor([cue[-1], *targets.ids[index][:-1]], device="cpu")
            states[index] = kernel.prefill([cache], [kernel.lm.embed(ids)], return_states=True)
    return Prediction((torch.cat(states),), kernel.logprobs)
