"""Repr-Transformer (Ziegler et al. 2019): a new encoder-decoder on a mix of the frozen LM's layers."""

import torch
from pydantic import Field

from graftlm.layers.transformer import head_count
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.copying import Copying
from graftlm.methods.needs import Needs
from graftlm.methods.representation import Representation
from graftlm.methods.scratch import OnScratch, Scratch, ScratchOptions


@methods.register("repr")
class ReprTransformer(OnScratch):
    class Options(Copying.Options):
        heads: int | None = Field(default=None, ge=1)
        """The new model's attention heads. By default each is 64 wide."""
        layers: int = Field(default=3, ge=1)
        """Its encoder's layers, and its decoder's."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """Its dropout."""

    @classmethod
    def needs(cls, options: Options) -> Needs:
        return cls.with_copying(options, seam=True, tunings=("frozen",), scratch_width=0)

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout, lm.width)
        heads = head_count(lm.width, options.heads, "heads")
        size = ScratchOptions(width=lm.width, heads=heads, layers=options.layers, dropout=options.dropout)
        inputs = Representation(lm, "raw", lm.width, options.dropout)
        self.model = Scratch(lm, size, layout, bridge=False, representation=inputs)
        # One trained copy of the LM's token embedding feeds its blocks and the encoder, and is the output matrix.
        embedding = self.model.transformer.embedding
        with torch.no_grad():
            embedding.weight.copy_(lm.embed(torch.arange(lm.vocabulary_size, device=lm.device)))
        inputs.embed = lambda ids: embedding(ids).to(lm.dtype)
