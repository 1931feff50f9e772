"""Generating and scoring on the C kernel, which is checked at load to give the LM's own log-probabilities."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graftlm.decoding.interface import Prediction, PrefillInputs, Source, Targets
from graftlm.decoding.scoring import log_softmax
from graftlm.inference.runners.native import library
from graftlm.inference.runners.native.library import Unsuitable, Weights, buffer, pointer
from graftlm.lm import families
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import why_not_dense
from graftlm.lm.kv_cache import NO_POSITION, SourceKV
from graftlm.methods.base import Method

PREFILL_TOKENS = 256  # A prefill goes through the kernel in passes of this many.
PROBE_TOKENS = 16


class SequenceCache:
    """One sequence's keys and values, allocated once.

    It starts with those that `source_kv` has for `example`. It has room for `unread` more tokens of the source, and
    then for `steps` tokens in each of `rows` rows. `Sequence` in attention.h explains the other attributes.
    """

    def __init__(
        self, lm: LanguageModel, source_kv: SourceKV | None, example: int, unread: int, rows: int, steps: int
    ) -> None:
        copied = buffer(0, dtype=torch.long)
        self.projected, self.offsets = 0, None
        if source_kv is not None:
            real, unplaced = source_kv.mask[example], source_kv.positions[example] == NO_POSITION
            copied = torch.cat([(real & unplaced).nonzero()[:, 0], (real & ~unplaced).nonzero()[:, 0]])
            self.projected = int((real & unplaced).sum())
            offsets = source_kv.offsets
            self.offsets = buffer(lm.layers).zero_() if offsets is None else offsets.detach().float()
        heads, width, _ = lm.slot_shapes[0]
        self.cache = buffer(lm.layers, 2, heads, len(copied) + unread + rows * steps, width)
        for layer, pair in enumerate(zip(source_kv.keys, source_kv.values, strict=True) if source_kv else ()):
            for part, slots in enumerate(pair):
                self.cache[layer, part, :, : len(copied)] = slots[example][:, copied]
        self.rows, self.parents = rows, buffer(steps, rows, dtype=torch.long)
        self.read, self.blind, self.steps = len(copied) - self.projected, 0, 0

    def sequence(self, count: int, step: int) -> library.Sequence:
        pointers = pointer(self.cache), pointer(self.offsets), pointer(self.parents, torch.long)
        return library.Sequence(*pointers, self.cache.shape[3], self.projected, self.read, count, step, self.blind)


class Kernel:
    def __init__(self, lm: LanguageModel, int8: bool, variant: str) -> None:
        if reason := why_not_dense(lm):
            raise Unsuitable(reason)
        self.lm, self.int8, self.variant, self.library = lm, int8, variant, library.load(variant)
        if not (int8 or self.library.graftlm_has_threads() or torch.get_num_threads() == 1):
            raise Unsuitable("it was built without OpenMP, and has only one thread")
        self.rotations = buffer(0, 0)
        size = min(PROBE_TOKENS, lm.context)
        ids = buffer(size, dtype=torch.long).random_(lm.vocabulary_size, generator=torch.Generator().manual_seed(0))
        states = lm(ids[None], ids[None] >= 0)
        self.weights = Weights(lm, int8, states.float().median(0).values)
        expected = log_softmax(lm.logits(states))
        cache = SequenceCache(lm, None, 0, size, 1, 0)
        ours = self.logprobs(self.prefill([cache], [lm.embed(ids)], return_states=True))
        wrong = (expected[1:] - expected[:-1]).abs().mean()  # The error of another position's answer sets the scale.
        if not (ours - expected).abs().mean() <= wrong * (1 / 3 if int8 else 1e-3):
            raise Unsuitable("in a trial, its log-probabilities were not the LM's")

    def prefill(
        self, caches: Sequence[SequenceCache], embeddings: Sequence[Tensor], return_states: bool = False
    ) -> Tensor:
        """Appends the tokens [S, D] to each cache's source. With `return_states`, it returns their final states."""
        chunks = [
            (cache, chunk)
            for cache, tokens in zip(caches, embeddings, strict=True)
            for chunk in tokens.split(PREFILL_TOKENS)
            if len(chunk)
        ]
        states = [buffer(0, self.lm.width)]
        while chunks:
            sequences, positions, inputs = [], list[int](), []
            while chunks and len(positions) + len(chunks[0][1]) <= PREFILL_TOKENS:
                cache, chunk = chunks.pop(0)
                sequences.append(cache.sequence(len(chunk), -1))
                positions += range(cache.read, cache.read + len(chunk))
                inputs.append(chunk)
                cache.read += len(chunk)
            final = self._run(sequences, torch.cat(inputs), positions, None, return_states)
            states += [final] * return_states
        return torch.cat(states)

    def step(self, caches: Sequence[SequenceCache], tokens: Tensor, parents: Tensor) -> Tensor:
        """Takes a token and a parent for each of the sequences' N rows, and returns their final states [N, D].

        A cache that is listed several times takes as many steps, since a layer stores all keys before it attends.
        """
        sequences, positions = [], list[int]()
        for cache in caches:
            assert cache.steps < len(cache.parents)
            sequences.append(cache.sequence(cache.rows, cache.steps))
            positions += [cache.read + cache.steps] * cache.rows
            cache.steps += 1
        assert len(positions) == len(tokens) == len(parents)
        return self._run(sequences, self.lm.embed(tokens), positions, parents.contiguous(), True)

    def logprobs(self, states: Tensor) -> Tensor:
        states, out = states.contiguous(), buffer(len(states), self.lm.vocabulary_size)
        if len(states):
            self._call(self.library.graftlm_head, pointer(states), len(states), pointer(out))
        return out

    def _run(
        self,
        sequences: list[library.Sequence],
        inputs: Tensor,
        positions: list[int],
        parents: Tensor | None,
        return_states: bool,
    ) -> Tensor:
        places, rotations, states = torch.tensor(positions, device="cpu"), None, inputs.float().contiguous()
        if (table := families.position_embedding(self.lm.backbone)) is not None:
            states = states + table(places).float()
        else:
            rotations = self._rotations(max(positions) + 1)[places]
        pointers = pointer(states), pointer(rotations), pointer(parents, torch.long)
        array = (library.Sequence * len(sequences))(*sequences)
        self._call(self.library.graftlm_blocks, array, len(sequences), *pointers, return_states)
        return states

    def _rotations(self, positions: int) -> Tensor:
        """Returns the cosines and sines of at least this many positions, from the LM's own rotary embedding."""
        if len(rotations := self.rotations) < positions:
            places = torch.arange(min(max(2 * positions, 1024), self.lm.context), device="cpu")[None]
            both = self.lm.backbone.get_submodule("rotary_emb")(rotations, places)
            self.rotations = rotations = torch.cat([part[0].chunk(2, 1)[0] for part in both], 1)
        return rotations

    def _call(self, function: Any, *arguments: Any) -> None:
        if not function(ctypes.byref(self.weights.model), *arguments, torch.get_num_threads()):
            raise torch.OutOfMemoryError("The kernel could not allocate its workspace.")


def _new_sequence(
    kernel: Kernel, inputs: PrefillInputs, example: int, rows: int, steps: int
) -> tuple[SequenceCache, Tensor]:
    """Returns an example's cache, and the embeddings to prefill it with: all but the last token of its cue."""
    lm, prompt, cue = kernel.lm, inputs.prompts[example], inputs.cues[example][:-1]
    cache = SequenceCache(lm, inputs.source_kv, example, len(prompt) + len(cue), rows, steps)
    cache.blind = cache.read + len(prompt)  # The prompt's tokens do not attend to the projected slots.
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

    def leaps(self, wanted: Sequence[int]) -> list[int]:
        return list(wanted)

    def leap(self, tokens: Tensor, parents: Tensor, runs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        rows = [cache.rows for cache in self.sequences]
        caches = [cache for cache, run in zip(self.sequences, runs, strict=True) for _ in range(1 + run.shape[1])]
        fed = [torch.cat([last, run.T.flatten()]) for last, run in zip(tokens.split(rows), runs, strict=True)]
        lines = [
            torch.cat([first, torch.arange(len(run), device="cpu").repeat(run.shape[1])])
            for first, run in zip(parents.split(rows), runs, strict=True)
        ]
        logprobs = self.kernel.logprobs(self.kernel.step(caches, torch.cat(fed), torch.cat(lines)))
        parts = [
            part.unflatten(0, (-1, count))
            for part, count in zip(logprobs.split(list(map(len, fed))), rows, strict=True)
        ]
        forced = [part[:-1].gather(2, run.T[..., None])[..., 0].T for part, run in zip(parts, runs, strict=True)]
        return torch.cat([part[-1] for part in parts]), forced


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
