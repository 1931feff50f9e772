"""The noisy channel's channel models, which say how likely a row's inputs are, given a text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.decoding.scoring import normalise, spread, token_logprobs
from graftlm.lm.attention import hide
from graftlm.methods.modules.scratch import ScratchOptions
from graftlm.methods.modules.transformer import Block, Transformer, embedded, embedding_table, initialise

END, RARE = 0, 1  # END also starts a source
AT_ONCE = 64  # texts


class Prefixes(Protocol):
    """The channel's view of rows of text that grow."""

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """As `Rescorer.extend`: log-probabilities [C, cells]."""

    def keep(self, candidates: Tensor) -> None: ...


class Channel(nn.Module):
    def forward(self, source: Source, targets: Targets) -> Tensor:
        """log p(source | text) for each text, [N]."""
        raise NotImplementedError

    def sizes(self, source: Source) -> list[int]:
        """For each example, how many things `forward` predicts."""
        raise NotImplementedError

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        """As `Method.calibrate`."""

    def prefixes(self, source: Source, end_token: int) -> Prefixes:
        return Rescored(self, source, end_token)

    def logprobs(self, source: Source, targets: Targets) -> Tensor:
        return spread(self(source, targets), targets)

    def likelihoods(self, source: Source, targets: Targets) -> Tensor:
        """`forward`, a few texts at a time."""
        parts = (slice(start, start + AT_ONCE) for start in range(0, len(targets.ids), AT_ONCE))
        return torch.cat([self(source, Targets(targets.ids[part], targets.examples[part])) for part in parts])


class Rescored:
    """Scores the whole source anew from each prefix and an end token (Yee et al. 2019)."""

    def __init__(self, channel: Channel, source: Source, end_token: int) -> None:
        self.channel, self.source, self.end_token = channel, source, end_token
        self.rows: list[tuple[int, list[int]]] = [(example, []) for example in range(len(source.ids))]

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        pairs = zip(map(self.rows.__getitem__, rows.tolist()), tokens.tolist(), strict=True)
        self.candidates = [(example, [*ids, token]) for (example, ids), token in pairs]
        texts = [ids if ids[-1] == self.end_token else [*ids, self.end_token] for _, ids in self.candidates]
        return self.channel.likelihoods(self.source, Targets(texts, [i for i, _ in self.candidates]))[:, None]

    def keep(self, candidates: Tensor) -> None:
        self.rows = [self.candidates[index] for index in candidates.flatten().tolist()]


class TokenChannel(Channel):
    """Predicts the source's tokens. Only the commonest have a class of their own, which keeps its softmax small."""

    classes: Tensor

    def __init__(self, vocabulary: int, common: int) -> None:
        super().__init__()
        self.class_count = min(common, vocabulary) + 2
        self.register_buffer("classes", torch.full((vocabulary,), RARE))

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        counts = Counter(token for ids in sources for token in ids)
        common = [token for token, _ in counts.most_common(self.class_count - 2)]
        self.classes[common] = torch.arange(2, 2 + len(common), device=self.classes.device)

    def sizes(self, source: Source) -> list[int]:
        return [len(row) + 1 for row in source.lines]

    def spelled(self, source: Source, examples: Iterable[int]) -> list[list[int]]:
        """The sources of `examples` as classes, each with END."""
        lines, examples = source.lines, list(examples)
        rows = {example: [*self.classes[lines[example]].tolist(), END] for example in set(examples)}
        return [rows[example] for example in examples]


class Seq2Seq(TokenChannel):
    def __init__(self, vocabulary: int, common: int, size: ScratchOptions) -> None:
        super().__init__(vocabulary, common)
        self.text_embedding = embedding_table(vocabulary, size.width)
        self.transformer = Transformer(self.class_count, size.width, size.heads, size.layers, size.dropout)

    def forward(self, source: Source, targets: Targets) -> Tensor:
        model, device = self.transformer, self.classes.device
        text, text_mask = pad_ids(targets.ids, device)
        source_kv = model.encode(Encoded(model.embed(text, table=self.text_embedding), text_mask))
        rows = self.spelled(source, targets.examples)
        ids, mask = pad_ids([[END, *row[:-1]] for row in rows], device)
        prediction = Prediction((model.decode(model.embed(ids), source_kv)[mask],), model.logits)
        scores = token_logprobs(prediction, Targets(rows, range(len(rows))), self.class_count)
        return scores.new_zeros(len(rows)).index_add(0, mask.nonzero()[:, 0], scores)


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
