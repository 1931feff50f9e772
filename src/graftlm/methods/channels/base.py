"""What a channel gives, and the small vocabulary in which it writes a source."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from graftlm.decoding.interface import Source, Targets
from graftlm.decoding.scoring import spread

END, RARE = 0, 1  # END also starts a source
AT_ONCE = 64  # texts


class Prefixes(Protocol):
    """The channel's view of rows of text that grow."""

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """As `Judge.extend`: log-probabilities [C, cells]."""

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
