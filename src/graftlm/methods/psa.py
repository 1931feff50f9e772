"""Pseudo-self attention (Ziegler et al. 2019): the source is extra keys and values in every layer."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import nn

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.decoding.interface import Prediction, PrefillInputs, Source, Targets
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import SourceKV, Watch, join
from graftlm.lm.prefill import Prefill
from graftlm.methods.base import Layout, MethodSpec, methods
from graftlm.methods.modules.copying import Copying
from graftlm.methods.modules.lm_decoder import HeadState, predict_after, room_after, start_after
from graftlm.methods.modules.new_encoder import EncoderOptions, NewEncoder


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

    def forward(self, vectors: Encoded) -> SourceKV:
        states = self.norm(vectors.states)
        keys, values = (
            [
                linear(states).unflatten(-1, (heads, -1)).transpose(1, 2).contiguous()
                for linear, heads in zip(maps, self.heads, strict=True)
            ]
            for maps in (self.key_maps, self.value_maps)
        )
        return SourceKV.unplaced(list(zip(keys, values, strict=True)), vectors.mask, offsets=self.offsets)


@methods.register("psa")
class PseudoSelfAttention(Copying):
    class Options(EncoderOptions):
        source_layers: int | None = Field(default=None, ge=1)
        """Read the source with only this many of the LM's layers."""
        source_offset: float = -4.0
        """Where the learned offset of projected slots' scores starts. Low, training starts near the intact LM."""

        @model_validator(mode="after")
        def _one_reader(self) -> Self:
            if self.source_layers and self.text_encoder == "new":
                raise ValueError("With text_encoder=new the LM reads nothing. Give encoder_layers, not source_layers.")
            return self

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        reads = options.text_encoder == "lm"
        other = None if reads and not options.source_layers else "the inputs do not go through all of the LM's layers"
        # A sentiment changes the loss so little that a short run would hardly raise a low offset's slots.
        loud = {"source_offset": 0.0}
        return cls.with_copying(
            options, seam=True, standing=reads, beyond_lm=None, beyond_prompt=other, with_few_inputs=loud
        )

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout, lm.width)
        reads = options.text_encoder == "lm"
        self.reader = Prefill(lm, options.source_layers, own_maps=lm.tuned) if reads else None
        self.encoder = NewEncoder(lm, options) if layout.has_text and not reads else None
        self.projection = Projection(lm, options.source_offset) if layout.has_vectors or self.encoder else None

    def encode_source(self, source: Source) -> SourceKV | None:
        """The LM reads the source without its cue, which starts the target and so passes through every layer."""
        read = self.reader(self.lm, *pad_ids(source.bodies, self.lm.device)) if self.reader else None
        return join(read, self._projected(source))

    def _projected(self, source: Source) -> SourceKV | None:
        vectors = joined(self.encoder(self.lm, source) if self.encoder else None, source.vectors)
        return self.projection(vectors) if self.projection and vectors else None

    def prefill_inputs(self, source: Source) -> PrefillInputs:
        whole = self.reader is not None and (self.options.source_layers or self.lm.layers) >= self.lm.layers
        unread = [torch.tensor(row * whole, dtype=torch.long, device=self.lm.device) for row in source.bodies]
        source_kv = self._projected(source) if whole else self.encode_source(source)
        return PrefillInputs(source_kv, unread, self._openings(source), room_after(self.lm, list(map(len, source.ids))))

    def predict_own(self, source: Source, targets: Targets, watch: Watch) -> Prediction:
        return predict_after(self.lm, self.encode_source(source), self._openings(source), targets, watch)

    def start_own(self, source: Source, steps: int, watch: Watch) -> HeadState:
        return start_after(self.lm, self.encode_source(source), self._openings(source), source, steps, watch)

    def _openings(self, source: Source) -> list[list[int]]:
        return source.cues if self.reader else source.openings

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        maps = (self.projection.key_maps, self.projection.value_maps) if self.projection else ()
        return [*super().by_depth(), *((linear, layer) for own in maps for layer, linear in enumerate(own))]
