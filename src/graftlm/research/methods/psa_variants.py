"""Pseudo-self attention with the parts of its paper: a new text encoder, the copy head and the tagger."""

from graftlm.core.encoded import Encoded, joined
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import InputSpec
from graftlm.methods.options import EncoderOptions
from graftlm.methods.psa import PseudoSelfAttention
from graftlm.research.methods.copying import Copying
from graftlm.research.methods.transformer import NewEncoder
from graftlm.search.interface import Source


class WithEncoder(Copying):
    def __init__(self, lm: LanguageModel, options: EncoderOptions, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.encoder = NewEncoder(lm, options) if input_spec.has_text and options.text_encoder == "new" else None

    def vectors(self, source: Source) -> Encoded | None:
        return joined(self.encoder(self.lm, source) if self.encoder else None, source.vectors)


class PaperPsa(PseudoSelfAttention, WithEncoder):
    """The order of its bases decides that of a seed's draws: the copy head's, the encoder's and the projection's."""
