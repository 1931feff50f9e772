"""Scoring on the C kernel. A source is read once, and so is the beginning that several of its targets share."""

import torch
from torch import Tensor

from graftlm.core.sequences import shared_length
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.methods.base import Method
from graftlm.search.interface import Source, Targets

HEAD_LOGITS = 1 << 22  # The head takes this many at once, which stay in the processor's cache.


def final_states(kernel: Kernel, method: Method, source: Source, targets: Targets) -> tuple[Tensor, Tensor]:
    """Returns the distinct states that predict the targets' M tokens, and the index [M] of each token's state."""
    inputs = method.prefill_inputs(source)
    owned = [list[int]() for _ in inputs.cues]
    for index in sorted(range(len(targets.ids)), key=lambda index: tuple(targets.ids[index])):
        owned[targets.examples[index]].append(index)
    longest = [max((len(targets.ids[index]) for index in indices), default=0) for indices in owned]
    caches = kernel.start(method, inputs, 1, 0, longest)
    starts, states, count = [cache.read for cache in caches], [], 0
    places: dict[int, list[int]] = {}
    for turn in range(max(map(len, owned))):  # In each turn, an example's next target overwrites the one before it.
        fed = {}
        for example, indices in enumerate(owned):
            if turn < len(indices):
                ids = [inputs.cues[example][-1], *targets.ids[indices[turn]][:-1]]
                before = [ids[0], *targets.ids[indices[turn - 1]][:-1]] if turn else []
                shared = shared_length(ids, before)
                caches[example].read = starts[example] + shared
                fed[caches[example]] = kernel.embed(ids[shared:])
                known = places[indices[turn - 1]][:shared] if turn else []
                places[indices[turn]] = [*known, *range(count, count := count + len(ids) - shared)]
        states.append(kernel.prefill(list(fed), list(fed.values()), return_states=True))
    return torch.cat(states), torch.tensor([place for index in sorted(places) for place in places[index]], device="cpu")


def token_logprobs(kernel: Kernel, method: Method, source: Source, targets: Targets) -> Tensor:
    """Returns [M]."""
    states, places = final_states(kernel, method, source, targets)
    labels = torch.tensor([token for ids in targets.ids for token in ids], device="cpu")
    found = states.new_empty(len(labels))
    size = max(64, HEAD_LOGITS // kernel.lm.vocabulary_size)
    for first in range(0, len(states), size):
        inside = (places >= first) & (places < first + size)
        found[inside] = kernel.logprobs(states[first : first + size])[places[inside] - first, labels[inside]]
    return found
