"""Prefix: the source precedes the target in the LM's input embeddings. It works with any causal LM."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from graftlm.core.cells import Inputs
from graftlm.core.encoded import Encoded, pad_ids, send_ids
from graftlm.core.errors import SettingError
from graftlm.core.records import instruction_of
from graftlm.lm.beginnings import read_after
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import IncrementalDecoder, Prefill, SeamDecoder, start_decoding
from graftlm.lm.kv_cache import SourceKV
from graftlm.methods.base import InputSpec, Method, MethodSpec, methods
from graftlm.methods.lm_decoder import HeadState, predict_after, room_after, target_states
from graftlm.search.interface import DecoderState, Prediction, PrefillInputs, Source, Targets

TARGET = 0  # The segment of the target, and of the tokens that belong to no column: BOS, the prompt and the cue.


class SegmentOptions(Method.Options):
    turns: str | None = None
    """A column with a turn of a dialogue on each line. Its two speakers get a segment each."""

    @property
    def named_columns(self) -> dict[str, str]:
        return {"turns": self.turns} if self.turns else {}


class Segments(nn.Module):
    """Segment embeddings (Golovanov et al. 2019), which mark each token with its column or its speaker."""

    def __init__(self, lm: LanguageModel, input_spec: InputSpec, turns: str | None) -> None:
        super().__init__()
        self.input_spec, self.turns = input_spec, turns
        self.other_speaker = len(input_spec.names) + 1  # The last turn's speaker has the column's segment.
        self.embedding = nn.Embedding(self.other_speaker + 1, lm.width)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def annotate(self, source: Source) -> Source:
        return replace(source, segments=list(map(self._segments, source.cells, source.ids)))

    def _segments(self, cells: Inputs, ids: list[int]) -> list[tuple[str | None, int]]:
        """Returns the column and the segment of each of a row's tokens."""
        spec = self.input_spec
        marks: list[tuple[str | None, int]] = [(None, TARGET)] * len(ids)
        template = spec.template.instructed(*instruction_of(cells))
        for name, spans in template.line_spans(spec.to_text(cells), spec.max_source_tokens).items():
            for later, span in enumerate(reversed(spans)):
                segment = self.other_speaker if name == self.turns and later % 2 else spec.names.index(name) + 1
                for place in span:
                    marks[place] = name, segment
        return marks

    def forward(self, lm: LanguageModel, ids: Tensor, segments: Tensor | None = None) -> Tensor:
        """Returns the tokens' embeddings plus their segments'. By default every token is in the target's segment."""
        index = ids.new_tensor(TARGET) if segments is None else segments
        return lm.embed(ids) + self.embedding(index).to(lm.dtype)


class Mapper(nn.Module):
    """Maps the encoders' vectors to input embeddings, which start at the scale of the LM's token embeddings."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        width = lm.width
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        with torch.no_grad():
            sample = lm.embed(torch.arange(min(lm.vocabulary_size, 1000), device=lm.device))
        # The layers' output starts with a deviation near 1/4.
        self.scale = nn.Parameter(sample.float().std().cpu() * 4)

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
            soft_prompt=True,
            needs_embeddings=True,
            vectors_take_positions=True,
            named_columns=options.named_columns,
            why_no_fast_runner=marked,
        )

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.mapper: nn.Module | None = Mapper(lm) if input_spec.has_vectors else None
        self.segments = Segments(lm, input_spec, options.turns) if options.segments or options.turns else None

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        return self.segments.annotate(source) if self.segments else source

    def embed(self, source: Source, examples: Sequence[int], tails: Sequence[Sequence[int]]) -> Encoded:
        """Returns the LM's input for each of `examples`: BOS, the mapped vectors, the text, and the tail's tokens."""
        ids, mask = pad_ids([[*source.ids[i], *tail] for i, tail in zip(examples, tails, strict=True)], self.lm.device)
        if self.segments:
            marks = [[segment for _, segment in row] for row in source.segments]
            rows = [marks[i] + [TARGET] * len(tail) for i, tail in zip(examples, tails, strict=True)]
            joined = Encoded(self.segments(self.lm, ids, pad_ids(rows, ids.device)[0]), mask)
        else:
            joined = Encoded(self.lm.embed(ids), mask)
        if self.mapper and source.vectors:
            mapped = Encoded(self.mapper(source.vectors.states).to(joined.states.dtype), source.vectors.mask).rows()
            split = source.bos_length
            pairs = zip(examples, joined.rows(), strict=True)
            joined = Encoded.pad([torch.cat([row[:split], mapped[i], row[split:]]) for i, row in pairs])
        if joined.mask.shape[1] > self.lm.context:
            raise SettingError(
                f"A row takes {joined.mask.shape[1]} positions with its prefix, and the LM has {self.lm.context}.",
                "Lower --max-source-tokens or --max-target-tokens, or use --method psa, whose vectors take none.",
            )
        return joined

    @property
    def holds_beginning_once(self) -> bool:
        """Vectors precede the prompt, and segments change its embeddings. Only the seam can go on from slots."""
        return not (self.mapper or self.segments or self.lm.seam_fault)

    def _read(self, source: Source) -> SourceKV | None:
        """Returns the slots of all but each row's last token, if the beginning need not be read again for them."""
        if not (source.beginnings and self.holds_beginning_once):
            return None
        known = source.beginnings.read(self, self.lm, reader := Prefill(self.lm), source.beginning)
        return known and read_after(self.lm, reader, [ids[:-1] for ids in source.ids], source.beginning, known)

    def predict(self, source: Source, targets: Targets) -> Prediction:
        if source_kv := self._read(source):
            return predict_after(self.lm, source_kv, [ids[-1:] for ids in source.ids], targets)
        joined = self.embed(source, targets.examples, [row[:-1] for row in targets.ids])
        return Prediction((target_states(self.lm(joined.states, joined.mask), joined.mask, targets),), self.lm.logits)

    def prefill_inputs(self, source: Source) -> PrefillInputs:
        if self.holds_beginning_once:
            rows, beginning = [send_ids(ids, self.lm.device) for ids in source.ids], source.beginning
        else:
            rows, beginning = self.embed(source, range(len(source.ids)), [()] * len(source.ids)).rows(), ()
        room = room_after(self.lm, list(map(len, rows)))
        return PrefillInputs(None, [row[:-1] for row in rows], [ids[-1:] for ids in source.ids], room, beginning)

    def start(self, source: Source, steps: int) -> DecoderState:
        if source_kv := self._read(source):
            last, lengths = send_ids([ids[-1] for ids in source.ids], self.lm.device), list(map(len, source.ids))
            decoder: IncrementalDecoder = SeamDecoder(self.lm, source_kv, last[:, None], steps)
        else:
            joined = self.embed(source, range(len(source.ids)), [()] * len(source.ids))
            decoder, lengths = start_decoding(self.lm, joined.states, joined.mask, steps), joined.mask.sum(1).tolist()
        room = room_after(self.lm, lengths)
        return HeadState(self.lm.logits, [decoder], room, embed=self.segments and partial(self.segments, self.lm))
