"""Segment embeddings (Golovanov et al. 2019): each token is marked with its column, or its speaker."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from graftlm.core.cells import Inputs
from graftlm.decoding.interface import Source
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, Method

REPLY = 0  # also of the tokens that belong to no column: BOS, the prompt and the cue


class SegmentOptions(Method.Options):
    turns: str | None = None
    """A column with a turn of a dialogue on each line. Its two speakers get a segment each."""

    @property
    def named_columns(self) -> dict[str, str]:
        return {"turns": self.turns} if self.turns else {}


class Segments(nn.Module):
    def __init__(self, lm: LanguageModel, layout: Layout, turns: str | None) -> None:
        super().__init__()
        self.layout, self.turns = layout, turns
        self.other_speaker = len(layout.names) + 1  # the last turn's speaker has the column's own segment
        self.embedding = nn.Embedding(self.other_speaker + 1, lm.width)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def annotate(self, source: Source) -> Source:
        return replace(source, segments=list(map(self._segments, source.cells, source.ids)))

    def _segments(self, cells: Inputs, ids: list[int]) -> list[tuple[str | None, int]]:
        """For each of a row's tokens, its column and its segment."""
        layout = self.layout
        marks: list[tuple[str | None, int]] = [(None, REPLY)] * len(ids)
        for name, spans in layout.template.line_spans(layout.to_text(cells), layout.max_source_tokens).items():
            for later, span in enumerate(reversed(spans)):
                segment = self.other_speaker if name == self.turns and later % 2 else layout.names.index(name) + 1
                for place in span:
                    marks[place] = name, segment
        return marks

    def forward(self, embeddings: Tensor, segments: Tensor | None = None) -> Tensor:
        """Without `segments`, the embeddings are the reply's."""
        index = torch.tensor(REPLY, device=embeddings.device) if segments is None else segments
        return embeddings + self.embedding(index).to(embeddings.dtype)
