"""A conditional model with no pretraining, over the LM's vocabulary: the part that several methods train."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.layers.memory import Memory, Seen, TargetCache, Watch, kept_examples
from graftlm.layers.transformer import Transformer
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import Continuation
from graftlm.methods.base import Layout, Method
from graftlm.methods.copying import Copying
from graftlm.methods.representation import Representation
from graftlm.methods.running import Stepped, for_targets, room_after, teacher_ids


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

    def __init__(
        self,
        lm: LanguageModel,
        options: ScratchOptions,
        layout: Layout,
        bridge: bool = True,
        tied: bool = True,
        representation: Representation | None = None,
    ) -> None:
        """Without `bridge`, the vectors already have its width. A `representation` is its decoder's input."""
        super().__init__()
        width = options.width
        self.transformer = Transformer(lm.vocabulary_size, width, options.heads, options.layers, options.dropout, tied)
        bridged = bridge and layout.has_vectors
        self.bridge = nn.Sequential(nn.LayerNorm(lm.width), nn.Linear(lm.width, width)) if bridged else None
        self.representation = representation
        self._room = lambda source: room_after(lm, [len(row) for row in source.openings])

    @property
    def device(self) -> torch.device:
        return self.transformer.embedding.weight.device

    def remember(self, source: Source) -> Memory:
        ids, mask = pad_ids(source.ids, self.device)
        vectors = source.vectors
        if self.bridge and vectors:
            vectors = Encoded(self.bridge(vectors.states), vectors.mask)
        encoded = joined(Encoded(self.transformer.embed(ids), mask), vectors)
        assert encoded is not None
        return self.transformer.encode(encoded)

    def predict(self, source: Source, targets: Targets, watch: Watch = None) -> Prediction:
        ids, mask = teacher_ids([row[-1:] for row in source.ids], targets, self.device)
        inputs = self.representation(source, targets) if self.representation else self.transformer.embed(ids)
        seen = Seen(watch)
        hidden = self.transformer.decode(inputs, for_targets(self.remember(source), targets), None, seen)
        return Prediction((hidden[mask],), self.transformer.logits, None if seen.focus is None else seen.focus[mask])

    def rows(self, source: Source, steps: int, watch: Watch = None) -> Continuation:
        return ScratchRows(self, source, steps, watch)

    def start(self, source: Source, steps: int, watch: Watch = None) -> Stepped:
        return Stepped(self.transformer.logits, [self.rows(source, steps, watch)], self._room(source))


class OnScratch(Copying):
    """A method that is a `Scratch` model, and may copy."""

    model: Scratch

    def predict_own(self, source: Source, targets: Targets, watch: Watch) -> Prediction:
        return self.model.predict(source, targets, watch)

    def start_own(self, source: Source, steps: int, watch: Watch) -> Stepped:
        return self.model.start(source, steps, watch)


class ScratchRows:
    def __init__(self, model: Scratch, source: Source, steps: int, watch: Watch) -> None:
        self.model, self.memory, self.cache = model, model.remember(source), TargetCache(steps + 1)
        self.seen, self.rows = Seen(watch), len(source.ids)
        self.lm_rows = model.representation.start(source, steps) if model.representation else None
        self._decode(torch.tensor([row[-1] for row in source.ids], device=model.device))

    def _decode(self, tokens: Tensor) -> None:
        model, position = self.model, self.cache.length
        if model.representation and self.lm_rows:
            inputs = model.representation.latest(self.lm_rows, position)
        else:
            inputs = model.transformer.embed(tokens[:, None], position)
        self.hidden = model.transformer.decode(inputs, self.memory, self.cache, self.seen)[:, 0]

    def select(self, rows: Tensor) -> None:
        if (examples := kept_examples(rows, len(self.memory.mask), self.rows)) is not None:
            self.memory = self.memory.select(examples)
        self.cache.select(rows.flatten())
        self.rows = rows.numel()
        if self.lm_rows:
            self.lm_rows.select(rows)

    def step(self, tokens: Tensor) -> None:
        if self.lm_rows:
            self.lm_rows.step(tokens)
        self._decode(tokens)
