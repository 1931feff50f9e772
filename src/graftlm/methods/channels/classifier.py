"""The channel of label inputs: a classifier of the text for each column."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from graftlm.core.encoded import pad_ids
from graftlm.decoding.interface import Source, Targets
from graftlm.decoding.scoring import normalise
from graftlm.layers.attention import hide
from graftlm.layers.transformer import Block, embedded, embedding_table, initialise
from graftlm.methods.channels.base import Channel
from graftlm.methods.scratch import ScratchOptions

EMPTY, UNSEEN = 0, 1


class Classifier(Channel):
    def __init__(self, vocabulary: int, labels: Mapping[str, Sequence[str]], size: ScratchOptions) -> None:
        super().__init__()
        self.labels = {name: {value: index for index, value in enumerate(own, 2)} for name, own in labels.items()}
        self.embedding = embedding_table(vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size.width, size.heads, size.dropout, False) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.heads = nn.ModuleList(nn.Linear(size.width, len(own) + 2) for own in labels.values())
        initialise(self)

    def sizes(self, source: Source) -> list[int]:
        return [len(self.labels)] * len(source.ids)

    def forward(self, source: Source, targets: Targets) -> Tensor:
        ids, mask = pad_ids(targets.ids, self.norm.weight.device)
        states = embedded(self.embedding, ids, 0)
        for block in self.blocks:
            states = block(states, hide(mask)[:, None])
        pooled = self.norm(states).masked_fill(~mask[..., None], -torch.inf).amax(1)
        rows, scores = [source.cells[example] for example in targets.examples], []
        for (name, values), head in zip(self.labels.items(), self.heads, strict=True):
            truth = ids.new_tensor([values.get(row[name], UNSEEN) if name in row else EMPTY for row in rows])
            scores.append(normalise(head(pooled)).gather(1, truth[:, None])[:, 0])
        # The null source of guidance says nothing of its text.
        return torch.stack(scores).sum(0) * ids.new_tensor([bool(row) for row in rows])
