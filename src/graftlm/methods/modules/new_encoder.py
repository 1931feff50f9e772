"""The paper's text encoder: a new bidirectional transformer on the LM's own embeddings."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.decoding.interface import Source
from graftlm.lm import families
from graftlm.lm.attention import hide
from graftlm.lm.causal import LanguageModel
from graftlm.methods.modules.copying import Copying
from graftlm.methods.modules.transformer import Block, head_count, initialise, sinusoids


class EncoderOptions(Copying.Options):
    text_encoder: Literal["lm", "new"] = "lm"
    """What encodes the inputs that are read: the LM itself, or a new transformer."""
    encoder_layers: int = Field(default=4, ge=1)
    """The new transformer's layers."""
    encoder_heads: int | None = Field(default=None, ge=1)
    """Its attention heads. By default each is 64 wide."""
    encoder_dropout: float = Field(default=0.1, ge=0, lt=1)
    """Its dropout."""

    @model_validator(mode="after")
    def _for_a_new_encoder(self) -> Self:
        names = ("encoder_layers", "encoder_heads", "encoder_dropout")
        return self.only_with(self.text_encoder == "new", "text_encoder=new", *names)


class NewEncoder(nn.Module):
    def __init__(self, lm: LanguageModel, options: EncoderOptions) -> None:
        super().__init__()
        heads = head_count(lm.width, options.encoder_heads, "encoder_heads")
        self.blocks = nn.ModuleList(
            Block(lm.width, heads, options.encoder_dropout, decoder=False) for _ in range(options.encoder_layers)
        )
        # Pretrained embeddings are small beside what a new block adds, and would be drowned without the first norm.
        self.first_norm, self.last_norm = nn.LayerNorm(lm.width), nn.LayerNorm(lm.width)
        initialise(self)

    def forward(self, lm: LanguageModel, source: Source) -> Encoded:
        """A vector for each of the source's tokens. The cue is among them, so that no row is empty."""
        ids, mask = pad_ids(source.ids, lm.device)
        states = lm.embed(ids).to(self.first_norm.weight.dtype)
        if (positions := families.position_embedding(lm.backbone)) is not None:
            states = self.first_norm(states + positions(torch.arange(ids.shape[1], device=ids.device)))
        else:
            states = self.first_norm(states) + sinusoids(0, ids.shape[1], states)
        bias = hide(mask)[:, None]
        for block in self.blocks:
            states = block(states, bias)
        return Encoded(self.last_norm(states), mask)
