"""An encoder-decoder from scratch, and its forms with an LM's states as embeddings (Edunov et al. 2019)."""

from typing import Literal, Self

from pydantic import model_validator

from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.copying import Copying
from graftlm.methods.needs import Needs
from graftlm.methods.representation import Representation
from graftlm.methods.scratch import OnScratch, Scratch, ScratchOptions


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
    def needs(cls, options: Options) -> Needs:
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

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout, options.width)
        inputs = None
        if options.target_lm:
            inputs = Representation(lm, "top" if options.target_lm == "ft" else "elmo", options.width, options.dropout)
        self.model = Scratch(lm, options, layout, False, options.share_embeddings, inputs)
