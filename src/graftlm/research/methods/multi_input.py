"""The multi-input model (Golovanov et al. 2019): the LM reads each input alone, and attends to each apart."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from graftlm.core.encoded import Encoded
from graftlm.core.errors import DataError, SettingError
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import Prefill
from graftlm.lm.kv_cache import AttentionMode, SourceKV
from graftlm.methods.base import InputSpec, MethodSpec, methods
from graftlm.methods.lm_decoder import Attending, predict_after, room_after
from graftlm.methods.prefix import Mapper, SegmentOptions, Segments
from graftlm.search.interface import Prediction, Source, Targets


@methods.register("multi-input")
class MultiInput(Attending):
    Options = SegmentOptions

    @classmethod
    def method_spec(cls, options: SegmentOptions) -> MethodSpec:
        return MethodSpec(
            seam=True, vectors_take_positions=True, spare_positions=8, named_columns=options.named_columns
        )

    def __init__(self, lm: LanguageModel, options: SegmentOptions, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.reader, self.segments = Prefill(lm), Segments(lm, input_spec, options.turns)
        self.mapper = Mapper(lm) if input_spec.has_vectors else None
        self.embed = partial(self.segments, lm)

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        return self.segments.annotate(source)

    def contexts(self, source: Source) -> list[list[Tensor]]:
        """Returns each example's contexts as embeddings [S, D]: one for each read column, and one for all vectors."""
        lm, contexts = self.lm, []
        long = partial(torch.tensor, dtype=torch.long, device=lm.device)
        for marks, ids in zip(source.segments, source.ids, strict=True):
            marks = marks[: -source.cue_length]
            states = self.segments(lm, long(ids[: len(marks)]), long([segment for _, segment in marks]))
            names = dict.fromkeys(name for name, _ in marks if name)
            # What belongs to no column, such as BOS and the prompt, opens every context.
            contexts.append([states[[i for i, mark in enumerate(marks) if mark[0] in (None, name)]] for name in names])
        if self.mapper and source.vectors:
            mapped = Encoded(self.mapper(source.vectors.states).to(lm.dtype), source.vectors.mask).rows()
            for example, vectors, ids in zip(contexts, mapped, source.bodies, strict=True):
                head = long(ids[: source.bos_length] if example else ids)
                example += [torch.cat([self.segments(lm, head), vectors])] if len(vectors) else []
        return contexts

    def encode_source(self, source: Source) -> SourceKV | None:
        contexts = self.contexts(source)
        if not (most := max(map(len, contexts))):
            return None
        nothing = next(filter(None, contexts))[0][:0]
        padded = Encoded.pad([row for example in contexts for row in example + [nothing] * (most - len(example))])
        if (taken := padded.mask.shape[1] + len(source.decoder_start)) > self.lm.context:
            raise DataError(
                f"A row's vectors take {taken} positions with the cue, and the LM has {self.lm.context}.",
                "Give fewer, or use --method psa, whose vectors take none.",
            )
        read = self.reader(self.lm, padded.states, padded.mask)
        keys, values = (
            [layer.unflatten(0, (-1, most)).transpose(1, 2).flatten(2, 3) for layer in part]
            for part in (read.keys, read.values)
        )
        mask, positions = (part.reshape(len(contexts), -1) for part in (read.mask, read.positions))
        return replace(read, keys=keys, values=values, mask=mask, positions=positions, contexts=most)

    def predict(self, source: Source, targets: Targets, mode: AttentionMode = None) -> Prediction:
        source_kv = self.encode_source(source)
        room = self.room(source, source_kv)
        if any(len(ids) > room[example] for example, ids in zip(targets.examples, targets.ids, strict=True)):
            raise SettingError("A text does not fit the LM after its row's vectors.", "Lower --max-target-tokens.")
        return predict_after(self.lm, source_kv, source.decoder_starts, targets, embed=self.embed)

    def attention(self, source: Source, targets: Targets) -> None:
        """Each context has a softmax of its own, so their weights cannot be compared."""

    def room(self, source: Source, source_kv: SourceKV | None) -> list[int]:
        longest = source_kv.read_lengths.tolist() if source_kv else [0] * len(source.ids)
        return room_after(self.lm, [length + len(source.decoder_start) for length in longest])
