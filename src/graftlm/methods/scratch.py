"""A conditional model with no pretraining, over the LM's vocabulary: the part that fusion methods train."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.decoding.interface import Prediction, Source, State, Targets
from graftlm.decoding.scoring import normalise
from graftlm.layers.memory import Memory, TargetCache, kept_examples
from graftlm.layers.transformer import Transformer
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Method, owners


class ScratchOptions(Method.Options):
    width: int = Field(default=512, ge=2)
    """Width of the model that is trained from scratch."""
    heads: int = Field(default=8, ge=1)
    """Its attention heads."""
    layers: int = Field(default=3, ge=1)
    """Its encoder's layers, and its decoder's."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """Its dropout."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        return self


class Scratch(nn.Module):
    """A `Decoder`. Its encoder takes the source's tokens and vectors; its decoder starts from the cue's last token."""

    def __init__(self, lm: LanguageModel, options: ScratchOptions, has_vectors: bool) -> None:
        super().__init__()
        self.transformer = Transformer(
            lm.vocabulary_size, options.width, options.heads, options.layers, options.dropout
        )
        self.bridge = nn.Sequential(nn.LayerNorm(lm.width), nn.Linear(lm.width, options.width)) if has_vectors else None

    @property
    def device(self) -> torch.device:
        return self.transformer.embedding.weight.device

    def remember(self, source: Source) -> Memory:
        ids, mask = pad_ids(source.ids, self.device)
        states = self.transformer.embed(ids)
        if self.bridge and source.vectors:
            states = torch.cat([states, self.bridge(source.vectors.states)], 1)
            mask = torch.cat([mask, source.vectors.mask], 1)
        return self.transformer.encode(Encoded(states, mask))

    def predict(self, source: Source, targets: Targets) -> Prediction:
        memory = self.remember(source)
        if (examples := owners(targets, len(source.ids), self.device)) is not None:
            memory = memory.select(examples)
        rows = [[source.ids[i][-1], *row[:-1]] for i, row in zip(targets.examples, targets.ids, strict=True)]
        ids, mask = pad_ids(rows, self.device)
        return Prediction((self.transformer.decode(ids, memory)[mask],), self.transformer.logits)

    def start(self, source: Source, steps: int) -> State:
        first = torch.tensor([row[-1] for row in source.ids], device=self.device)
        return ScratchState(self.transformer, self.remember(source), first, steps)


class ScratchState:
    def __init__(self, transformer: Transformer, memory: Memory, first: Tensor, steps: int) -> None:
        self.transformer, self.memory, self.cache = transformer, memory, TargetCache(steps + 1)
        self.room, self.rows = [steps] * len(first), len(first)
        self.step(first)

    def select(self, rows: Tensor) -> None:
        if (examples := kept_examples(rows, len(self.memory.mask), self.rows)) is not None:
            self.memory = self.memory.select(examples)
        self.cache.select(rows.flatten())
        self.rows = rows.numel()

    def step(self, tokens: Tensor) -> None:
        hidden = self.transformer.decode(tokens[:, None], self.memory, self.cache)[:, 0]
        self.logprobs = self.scores = normalise(self.transformer.logits(hidden))
