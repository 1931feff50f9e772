"""Embedding prefix: the source precedes the target in the LM's input. It needs only `inputs_embeds`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.core.errors import GraftError
from graftlm.decoding.interface import DecoderState, Prediction, PrefillInputs, Source, Targets
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import Embedded, continue_after
from graftlm.methods.base import Layout, Method, MethodSpec, methods
from graftlm.methods.modules.lm_decoder import HeadState, room_after, target_states
from graftlm.methods.modules.segments import REPLY, SegmentOptions, Segments


class Mapper(nn.Module):
    """Encoder states to input embeddings, which start at the scale of the LM's own."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        width = lm.width
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        with torch.no_grad():
            sample = lm.embed(torch.arange(min(lm.vocabulary_size, 1000), device=lm.device))
        self.scale = nn.Parameter(sample.float().std().cpu() * 4)  # the layers' output starts near a quarter of unit

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states) * self.scale


@methods.register("prefix")
class Prefix(Method):
    class Options(SegmentOptions):
        segments: bool = False
        """Add a learned embedding to each token, for its column or for the target. `turns` implies it."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        marked = "each token gets a segment embedding" if options.segments or options.turns else None
        return MethodSpec(
            standing=True, vectors_take_positions=True, named_columns=options.named_columns, beyond_lm=marked
        )

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        self.mapper: nn.Module | None = Mapper(lm) if layout.has_vectors else None
        self.segments = Segments(lm, layout, options.turns) if options.segments or options.turns else None

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        return self.segments.annotate(source) if self.segments else source

    def embed(self, source: Source, examples: Sequence[int], tails: Sequence[Sequence[int]]) -> Encoded:
        """For each of `examples`: BOS, the mapped vectors, the read text, and its tail."""
        ids, mask = pad_ids([[*source.ids[i], *tail] for i, tail in zip(examples, tails, strict=True)], self.lm.device)
        joined = Encoded(self.lm.embed(ids), mask)
        if self.segments:
            marks = {i: [mark for _, mark in source.segments[i]] for i in set(examples)}
            rows = [marks[i] + [REPLY] * len(tail) for i, tail in zip(examples, tails, strict=True)]
            joined = Encoded(self.segments(joined.states, pad_ids(rows, ids.device)[0]), mask)
        if self.mapper and source.vectors:
            mapped = Encoded(self.mapper(source.vectors.states).to(joined.states.dtype), source.vectors.mask).rows()
            split = source.bos_length
            pairs = zip(examples, joined.rows(), strict=True)
            joined = Encoded.pad([torch.cat([row[:split], mapped[i], row[split:]]) for i, row in pairs])
        if joined.mask.shape[1] > self.lm.context:
            raise GraftError(
                f"A row takes {joined.mask.shape[1]} positions with its prefix, and the LM has {self.lm.context}. "
                "Lower --max-source-tokens or --max-target-tokens, or use --method psa, whose vectors take none."
            )
        return joined

    def predict(self, source: Source, targets: Targets) -> Prediction:
        joined = self.embed(source, targets.examples, [row[:-1] for row in targets.ids])
        return Prediction((target_states(self.lm(joined.states, joined.mask), joined.mask, targets),), self.lm.logits)

    def prefill_inputs(self, source: Source) -> PrefillInputs:
        rows = self.embed(source, range(len(source.ids)), [()] * len(source.ids)).rows()
        room = room_after(self.lm, list(map(len, rows)))
        return PrefillInputs(None, [row[:-1] for row in rows], [ids[-1:] for ids in source.ids], room)

    def start(self, source: Source, steps: int) -> DecoderState:
        joined = self.embed(source, range(len(source.ids)), [()] * len(source.ids))
        rows = continue_after(self.lm, joined.states, joined.mask, steps)
        if segments := self.segments:
            rows = Embedded(rows, lambda ids: segments(self.lm.embed(ids)))
        return HeadState(self.lm.logits, [rows], room_after(self.lm, joined.mask.sum(1).tolist()))
