"""The encoder-decoder that the baselines train from scratch: by itself, on an LM's states, or as a part of others."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.encoders.layers import LayerMix
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import IncrementalDecoder, SeamDecoder, start_decoding
from graftlm.lm.kv_cache import Activations, AttentionMode, SourceKV, TargetCache
from graftlm.methods.base import InputSpec, Method, MethodSpec, methods
from graftlm.methods.lm_decoder import (
    Attending,
    Embed,
    HeadState,
    for_targets,
    predict_after,
    room_after,
    target_states,
    teacher_ids,
)
from graftlm.methods.options import CopyOptions
from graftlm.research.methods.copying import Copying
from graftlm.research.methods.transformer import Transformer, head_count, sinusoids
from graftlm.search.interface import Prediction, Source, Targets


def prior_states(lm: LanguageModel, source: Source, targets: Targets) -> Tensor:
    """Returns the LM's states for the targets' tokens when it sees no input. Any causal LM can give them."""
    return predict_after(lm, None, source.decoder_starts, targets).features[0]


def start_prior(lm: LanguageModel, source: Source, steps: int) -> tuple[IncrementalDecoder, list[int]]:
    """Returns a decoder on the LM that sees no input, and how many tokens fit in each row."""
    ids, mask = pad_ids(source.decoder_starts, lm.device)
    return start_decoding(lm, ids, mask, steps), room_after(lm, mask.sum(1).tolist())


class Representation(nn.Module):
    """A decoder's input, made from the LM's last layer (top) or a mix of its layers, normalized (elmo) or not (raw)."""

    def __init__(self, lm: LanguageModel, form: Literal["top", "elmo", "raw"], width: int, dropout: float) -> None:
        super().__init__()
        self.lm, self.form = lm, form
        self.embed: Embed = lambda ids: lm.embed(ids)
        self.mix = None if form == "top" else LayerMix(lm.layers + 1, elmo=form == "elmo")
        lm_width = lm.width if form == "top" else lm.text_config.hidden_size
        self.projection = nn.Identity() if lm_width == width else nn.Linear(lm_width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        if self.mix:
            lm.add_hooks()

    def forward(self, source: Source, targets: Targets) -> Tensor:
        """Returns the inputs for whole targets, [N, T, width]."""
        ids, mask = teacher_ids(source.decoder_starts, targets, self.lm.device)
        activations = Activations()
        states = self.lm(self.embed(ids), mask, None, activations)
        states = target_states(self.mix(activations.layers()[0]) if self.mix else states, mask, targets)
        return self._finish(Encoded.pad(states.split([len(row) for row in targets.ids])).states, 0)

    def start(self, source: Source, steps: int) -> IncrementalDecoder:
        first = self.embed(torch.tensor(source.decoder_starts, device=self.lm.device))
        return SeamDecoder(self.lm, None, first, steps)

    def latest(self, decoder: IncrementalDecoder, position: int) -> Tensor:
        """Returns the input for each row's last token, [N, 1, width]."""
        states = self.mix(decoder.activations.layers()[:, -1:]) if self.mix else decoder.hidden[:, None]
        return self._finish(states, position)

    def _finish(self, states: Tensor, start: int) -> Tensor:
        states = self.projection(states)
        return self.dropout(states if self.form == "raw" else states + sinusoids(start, states.shape[1], states))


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
    """Its encoder takes the source's tokens and vectors, and its decoder starts from the cue's last token."""

    def __init__(
        self,
        lm: LanguageModel,
        options: ScratchOptions,
        input_spec: InputSpec,
        bridge: bool = True,
        tied: bool = True,
        representation: Representation | None = None,
    ) -> None:
        """Without `bridge`, the vectors must already have its width. A `representation` makes its decoder's input."""
        super().__init__()
        width = options.width
        self.transformer = Transformer(lm.vocabulary_size, width, options.heads, options.layers, options.dropout, tied)
        bridged = bridge and input_spec.has_vectors
        self.bridge = nn.Sequential(nn.LayerNorm(lm.width), nn.Linear(lm.width, width)) if bridged else None
        self.representation = representation
        self._room = room_after(lm, [len(input_spec.template.decoder_start)])[0]

    @property
    def device(self) -> torch.device:
        return self.transformer.embedding.weight.device

    def encode_source(self, source: Source) -> SourceKV:
        ids, mask = pad_ids(source.ids, self.device)
        vectors = source.vectors
        if self.bridge and vectors:
            vectors = Encoded(self.bridge(vectors.states), vectors.mask)
        text = Encoded(self.transformer.embed(ids), mask)
        return self.transformer.encode(joined(text, vectors) or text)

    def predict(self, source: Source, targets: Targets, mode: AttentionMode = None) -> Prediction:
        ids, mask = teacher_ids([row[-1:] for row in source.ids], targets, self.device)
        inputs = self.representation(source, targets) if self.representation else self.transformer.embed(ids)
        activations = Activations(mode)
        hidden = self.transformer.decode(inputs, for_targets(self.encode_source(source), targets), None, activations)
        attentions = None if activations.attentions is None else activations.attentions[mask]
        return Prediction((hidden[mask],), self.transformer.logits, attentions)

    def start(self, source: Source, steps: int, mode: AttentionMode = None) -> HeadState:
        decoder = ScratchDecoder(self, source, steps, mode)
        return HeadState(self.transformer.logits, [decoder], [self._room] * len(source.ids))


class ScratchDecoder:
    def __init__(self, model: Scratch, source: Source, steps: int, mode: AttentionMode = None) -> None:
        self.model, self.source_kv, self.cache = model, model.encode_source(source), TargetCache(steps + 1)
        self.activations, self.rows = Activations(mode), len(source.ids)
        self.lm_decoder = model.representation.start(source, steps) if model.representation else None
        self._decode(torch.tensor([row[-1] for row in source.ids], device=model.device))

    def _decode(self, tokens: Tensor) -> None:
        model, position = self.model, self.cache.length
        if model.representation and self.lm_decoder:
            inputs = model.representation.latest(self.lm_decoder, position)
        else:
            inputs = model.transformer.embed(tokens[:, None], position)
        self.hidden = model.transformer.decode(inputs, self.source_kv, self.cache, self.activations)[:, 0]

    def select(self, rows: Tensor) -> None:
        self.source_kv = self.source_kv.for_rows(rows, self.rows)
        self.cache.select(rows.flatten())
        self.rows = rows.numel()
        if self.lm_decoder:
            self.lm_decoder.select(rows)

    def step(self, tokens: Tensor) -> None:
        if self.model.representation and self.lm_decoder:
            self.lm_decoder.step(self.model.representation.embed(tokens))
        self._decode(tokens)


class OnScratch(Attending):
    """A method whose decoder is a `Scratch` model."""

    model: Scratch

    @property
    def decoder(self) -> Scratch:
        return self.model

    def predict(self, source: Source, targets: Targets, mode: AttentionMode = None) -> Prediction:
        return self.decoder.predict(source, targets, mode)

    def start_decoder(self, source: Source, steps: int, mode: AttentionMode = None) -> HeadState:
        return self.decoder.start(source, steps, mode)


@methods.register("transformer")
class FromScratch(Copying, OnScratch):
    class Options(CopyOptions, ScratchOptions):
        source_lm: Literal["elmo", "ft"] | None = None
        """Embed text inputs with `source_model`: a mix of its frozen layers, or its tuned output."""
        source_model: str = "google-bert/bert-base-multilingual-cased"
        """A bidirectional LM."""
        target_lm: Literal["elmo", "ft"] | None = None
        """Embed the decoder's input with the LM: a mix of its frozen layers, or its tuned output."""
        share_embeddings: bool = True
        """Whether the token embedding is also the output matrix."""

        @model_validator(mode="after")
        def _for_a_source_lm(self) -> Self:
            return self.only_with(self.source_lm is not None, "source_lm", "source_model")

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        elmo = options.source_lm == "elmo"
        return options.method_spec(
            seam=options.target_lm is not None,
            hooks=options.target_lm == "elmo",
            tunings=("full", "lora") if options.target_lm == "ft" else ("frozen",),
            scratch_width=options.width,
            some_kind=("text", "source_lm") if options.source_lm else None,
            vector_width=options.width,
            kinds={"text": {"model": options.source_model, "mix": elmo, "tune": not elmo}} if options.source_lm else {},
        )

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        inputs = None
        if options.target_lm:
            inputs = Representation(lm, "top" if options.target_lm == "ft" else "elmo", options.width, options.dropout)
        self.model = Scratch(lm, options, input_spec, False, options.share_embeddings, inputs)


@methods.register("repr")
class ReprTransformer(Copying, OnScratch):
    """Repr-Transformer (Ziegler et al. 2019): a new encoder-decoder on a mix of the frozen LM's layers."""

    class Options(CopyOptions):
        heads: int | None = Field(default=None, ge=1)
        """The new model's attention heads. By default each is 64 wide."""
        layers: int = Field(default=3, ge=1)
        """Its encoder's layers, and its decoder's."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """Its dropout."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        return options.method_spec(seam=True, hooks=True, tunings=("frozen",), scratch_width=0)

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        heads = head_count(lm.width, options.heads, "heads")
        size = ScratchOptions(width=lm.width, heads=heads, layers=options.layers, dropout=options.dropout)
        inputs = Representation(lm, "raw", lm.width, options.dropout)
        self.model = Scratch(lm, size, input_spec, bridge=False, representation=inputs)
        # One trained copy of the LM's token embedding feeds its blocks and the encoder, and is the output matrix.
        embedding = self.model.transformer.embedding
        with torch.no_grad():
            embedding.weight.copy_(lm.embed(torch.arange(lm.vocabulary_size, device=lm.device)))
        inputs.embed = lambda ids: embedding(ids).to(lm.dtype)
