"""An encoder-decoder from the text to the source's tokens (Yee et al. 2019)."""

from torch import Tensor

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.decoding.scoring import token_logprobs
from graftlm.layers.transformer import Transformer, embedding_table
from graftlm.methods.channels.base import END, TokenChannel
from graftlm.methods.scratch import ScratchOptions


class Seq2Seq(TokenChannel):
    def __init__(self, vocabulary: int, common: int, size: ScratchOptions) -> None:
        super().__init__(vocabulary, common)
        self.text_embedding = embedding_table(vocabulary, size.width)
        self.transformer = Transformer(self.class_count, size.width, size.heads, size.layers, size.dropout)

    def forward(self, source: Source, targets: Targets) -> Tensor:
        model, device = self.transformer, self.classes.device
        text, text_mask = pad_ids(targets.ids, device)
        memory = model.encode(Encoded(model.embed(text, table=self.text_embedding), text_mask))
        rows = self.spelled(source, targets.examples)
        ids, mask = pad_ids([[END, *row[:-1]] for row in rows], device)
        prediction = Prediction((model.decode(model.embed(ids), memory)[mask],), model.logits)
        scores = token_logprobs(prediction, Targets(rows, range(len(rows))), self.class_count)
        return scores.new_zeros(len(rows)).index_add(0, mask.nonzero()[:, 0], scores)
