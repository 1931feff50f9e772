"""An encoder-decoder that is trained from scratch, and its variants that take an LM's states as embeddings."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator

from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import AttentionMode
from graftlm.methods.base import InputSpec, MethodSpec, methods
from graftlm.methods.modules.copying import Copying
from graftlm.methods.modules.lm_decoder import HeadState
from graftlm.methods.modules.scratch import Representation, Scratch, ScratchOptions
from graftlm.methods.modules.transformer import head_count


class OnScratch(Copying):
    """A method whose decoder is a `Scratch` model."""

    model: Scratch

    def predict_without_copying(self, source: Source, targets: Targets, mode: AttentionMode) -> Prediction:
        return self.model.predict(source, targets, mode)

    def start_without_copying(self, source: Source, steps: int, mode: AttentionMode) -> HeadState:
        return self.model.start(source, steps, mode)


@methods.register("transformer")
class FromScratch(OnScratch):
    class Options(Copying.Options, ScratchOptions):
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
        return cls.with_copying(
            options,
            seam=options.target_lm is not None,
            tunings=("full", "lora") if options.target_lm == "ft" else ("frozen",),
            scratch_width=options.width,
            some_kind=("text", "source_lm") if options.source_lm else None,
            vector_width=options.width,
            kinds={"text": {"model": options.source_model, "mix": elmo, "tune": not elmo}} if options.source_lm else {},
        )

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec, options.width)
        inputs = None
        if options.target_lm:
            inputs = Representation(lm, "top" if options.target_lm == "ft" else "elmo", options.width, options.dropout)
        self.model = Scratch(lm, options, input_spec, False, options.share_embeddings, inputs)


@methods.register("repr")
class ReprTransformer(OnScratch):
    """Repr-Transformer (Ziegler et al. 2019): a new encoder-decoder on a mix of the frozen LM's layers."""

    class Options(Copying.Options):
        heads: int | None = Field(default=None, ge=1)
        """The new model's attention heads. By default each is 64 wide."""
        layers: int = Field(default=3, ge=1)
        """Its encoder's layers, and its decoder's."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """Its dropout."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        return cls.with_copying(options, seam=True, tunings=("frozen",), scratch_width=0)

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec, lm.width)
        heads = head_count(lm.width, options.heads, "heads")
        size = ScratchOptions(width=lm.width, heads=heads, layers=options.layers, dropout=options.dropout)
        inputs = Representation(lm, "raw", lm.width, options.dropout)
        self.model = Scratch(lm, size, input_spec, bridge=False, representation=inputs)
        # One trained copy of the LM's token embedding feeds its blocks and the encoder, and is the output matrix.
        embedding = self.model.transformer.embedding
        with torch.no_grad():
            embedding.weight.copy_(lm.embed(torch.arange(lm.vocabulary_size, device=lm.device)))
        inputs.embed = lambda ids: embedding(ids).to(lm.dtype)
