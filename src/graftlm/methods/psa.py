"""Pseudo-self attention (Ziegler et al. 2019): the source is extra keys and values in every layer."""

import torch
from pydantic import Field
from torch import nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.decoding.interface import Prediction, Source, State, Targets
from graftlm.layers.memory import NO_POSITION, Memory, join
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import SeamContinuation
from graftlm.lm.reader import Reader
from graftlm.methods.base import LMState, Method, methods, owners, target_states


class Projection(nn.Module):
    """Encoder states to slots, through each layer's Uk and Uv."""

    def __init__(self, lm: LanguageModel, offset: float) -> None:
        super().__init__()
        self.heads = [heads for heads, _, _ in lm.slot_shapes]
        self.norm = nn.LayerNorm(lm.width)
        self.key_maps = nn.ModuleList(nn.Linear(lm.width, heads * size) for heads, size, _ in lm.slot_shapes)
        self.value_maps = nn.ModuleList(nn.Linear(lm.width, heads * size) for heads, _, size in lm.slot_shapes)
        self.offsets = nn.Parameter(torch.full((len(self.heads),), offset))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, vectors: Encoded) -> Memory:
        states = self.norm(vectors.states)
        keys, values = (
            [
                linear(states).unflatten(-1, (heads, -1)).transpose(1, 2).contiguous()
                for linear, heads in zip(maps, self.heads, strict=True)
            ]
            for maps in (self.key_maps, self.value_maps)
        )
        positions = torch.full_like(vectors.mask, NO_POSITION, dtype=torch.long)
        return Memory(keys, values, vectors.mask, positions, self.offsets)


@methods.register("psa")
class PseudoSelfAttention(Method):
    class Options(Method.Options):
        source_layers: int | None = Field(default=None, ge=1)
        """Read the source with only this many of the LM's layers."""
        source_offset: float = -4.0
        """Where the learned offset of projected slots' scores starts. Low, training starts near the intact LM."""

    needs_seam = True

    def __init__(self, lm: LanguageModel, options: Options, has_vectors: bool) -> None:
        super().__init__(lm, options, has_vectors)
        self.reader = Reader(lm, options.source_layers, own_maps=lm.tuned)
        self.projection = Projection(lm, options.source_offset) if has_vectors else None

    def remember(self, source: Source) -> Memory | None:
        """The source without its cue, which starts the target and so always passes through every layer."""
        read = self.reader(self.lm, *pad_ids([row[: -source.cue_length] for row in source.ids], self.lm.device))
        return join(read, self.projection(source.vectors) if self.projection and source.vectors else None)

    def predict(self, source: Source, targets: Targets) -> Prediction:
        memory = self.remember(source)
        if memory and (examples := owners(targets, len(source.ids), self.lm.device)) is not None:
            memory = memory.select(examples)
        rows = [
            [*source.ids[example][-source.cue_length :], *row[:-1]]
            for example, row in zip(targets.examples, targets.ids, strict=True)
        ]
        ids, mask = pad_ids(rows, self.lm.device)
        return Prediction((target_states(self.lm(ids, mask, memory), mask, targets),), self.lm.logits)

    def start(self, source: Source, steps: int) -> State:
        cue = torch.tensor([row[-source.cue_length :] for row in source.ids], device=self.lm.device)
        rows = SeamContinuation(self.lm, self.remember(source), cue, steps)
        return LMState(self.lm, rows, [len(row) for row in source.ids])
