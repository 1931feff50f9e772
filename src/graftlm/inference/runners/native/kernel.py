"""Calls into the kernel, and the check at load that it gives the LM's own log-probabilities."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graftlm.decoding.scoring import normalise
from graftlm.inference.runners.native import library
from graftlm.inference.runners.native.library import Unsuitable, Weights, buffer, pointer
from graftlm.lm import families
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import why_not_dense
from graftlm.lm.kv_cache import NO_POSITION, SourceKV

READ_AT_ONCE = 256  # tokens
PROBE_TOKENS = 16


class SequenceCache:
    """One example's keys and values, allocated once: the source's, and then `steps` for each of `rows` rows."""

    def __init__(
        self, lm: LanguageModel, source_kv: SourceKV | None, example: int, unread: int, rows: int, steps: int
    ) -> None:
        made = buffer(0, dtype=torch.long)
        self.projected, self.offsets = 0, None
        if source_kv is not None:
            real, unplaced = source_kv.mask[example], source_kv.positions[example] == NO_POSITION
            made = torch.cat([(real & unplaced).nonzero()[:, 0], (real & ~unplaced).nonzero()[:, 0]])
            self.projected = int((real & unplaced).sum())
            self.offsets = (
                buffer(lm.layers).zero_() if source_kv.offsets is None else source_kv.offsets.detach().float()
            )
        heads, width, _ = lm.slot_shapes[0]
        self.cache = buffer(lm.layers, 2, heads, len(made) + unread + rows * steps, width)
        for layer, pair in enumerate(zip(source_kv.keys, source_kv.values, strict=True) if source_kv else ()):
            for part, slots in enumerate(pair):
                self.cache[layer, part, :, : len(made)] = slots[example][:, made]
        self.rows, self.parents = rows, buffer(steps, rows, dtype=torch.long)
        self.read, self.blind, self.steps = len(made) - self.projected, 0, 0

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
        self.turns = buffer(0, 0)
        size = min(PROBE_TOKENS, lm.context)
        ids = buffer(size, dtype=torch.long).random_(lm.vocabulary_size, generator=torch.Generator().manual_seed(0))
        states = lm(ids[None], ids[None] >= 0)
        self.weights = Weights(lm, int8, states.float().median(0).values)
        expected = normalise(lm.logits(states))
        ours = self.logprobs(
            self.prefill([SequenceCache(lm, None, 0, size, 1, 0)], [lm.embed(ids)], return_states=True)
        )
        wrong = (expected[1:] - expected[:-1]).abs().mean()  # the error of an answer that is simply wrong
        if not (ours - expected).abs().mean() <= wrong * (1 / 3 if int8 else 1e-3):
            raise Unsuitable("in a trial, its log-probabilities were not the LM's")

    def prefill(
        self, examples: Sequence[SequenceCache], embeddings: Sequence[Tensor], return_states: bool = False
    ) -> Tensor:
        """Appends the tokens [S, D] to each cache's source. With `return_states`, it returns their final states."""
        pieces = [
            (slots, piece)
            for slots, own in zip(examples, embeddings, strict=True)
            for piece in own.split(READ_AT_ONCE)
            if len(piece)
        ]
        states = [buffer(0, self.lm.width)]
        while pieces:
            sequences, positions, inputs = [], list[int](), []
            while pieces and len(positions) + len(pieces[0][1]) <= READ_AT_ONCE:
                slots, piece = pieces.pop(0)
                sequences.append(slots.sequence(len(piece), -1))
                positions += range(slots.read, slots.read + len(piece))
                inputs.append(piece)
                slots.read += len(piece)
            own = self._run(sequences, torch.cat(inputs), positions, None, return_states)
            states += [own] * return_states
        return torch.cat(states)

    def step(self, examples: Sequence[SequenceCache], tokens: Tensor, parents: Tensor) -> Tensor:
        """`tokens` and `parents` are [N], for each row of each example. Returns the states [N, D]."""
        assert all(slots.steps < len(slots.parents) for slots in examples)
        sequences = [slots.sequence(slots.rows, slots.steps) for slots in examples]
        positions = [slots.read + slots.steps for slots in examples for _ in range(slots.rows)]
        assert len(positions) == len(tokens) == len(parents)
        for slots in examples:
            slots.steps += 1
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
        places, turns, states = torch.tensor(positions, device="cpu"), None, inputs.float().contiguous()
        if (table := families.position_embedding(self.lm.backbone)) is not None:
            states = states + table(places).float()
        else:
            turns = self._turns(max(positions) + 1)[places]
        pointers = pointer(states), pointer(turns), pointer(parents, torch.long)
        array = (library.Sequence * len(sequences))(*sequences)
        self._call(self.library.graftlm_blocks, array, len(sequences), *pointers, return_states)
        return states

    def _turns(self, positions: int) -> Tensor:
        """Each position's cosines and sines, from the LM's own rotary embedding."""
        if len(turns := self.turns) < positions:
            places = torch.arange(min(max(2 * positions, 1024), self.lm.context), device="cpu")[None]
            both = self.lm.backbone.get_submodule("rotary_emb")(turns, places)
            self.turns = turns = torch.cat([part[0].chunk(2, 1)[0] for part in both], 1)
        return turns

    def _call(self, function: Any, *arguments: Any) -> None:
        if not function(ctypes.byref(self.weights.model), *arguments, torch.get_num_threads()):
            raise torch.OutOfMemoryError("The kernel could not allocate its workspace.")
