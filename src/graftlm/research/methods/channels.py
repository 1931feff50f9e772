"""The noisy channel's channel models, which say how likely a row's inputs are, given a text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.research.methods.scratch import ScratchOptions
from graftlm.research.methods.transformer import EncoderBlocks, Transformer, embedded, embedding_table, initialise
from graftlm.search.interface import Prediction, Source, Targets
from graftlm.search.scoring import log_softmax, per_token, token_logprobs

END, RARE = 0, 1  # The classes of a source's end, which also starts it, and of all rare tokens.
BATCH_TEXTS = 64


class Channel(nn.Module):
    def forward(self, source: Source, targets: Targets) -> Tensor:
        """Returns log p(source | text) for each text, [N]."""
        raise NotImplementedError

    def sizes(self, source: Source) -> list[int]:
        """Returns how many tokens or labels `forward` predicts for each example."""
        raise NotImplementedError

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        """Sets buffers from the token ids of the training sources."""

    def prefix_scorer(self, source: Source, end_token: int) -> "PrefixScorer | LatentPrefixScorer":
        return PrefixScorer(self, source, end_token)

    def logprobs(self, source: Source, targets: Targets) -> Tensor:
        return per_token(self(source, targets), targets)

    def likelihoods(self, source: Source, targets: Targets) -> Tensor:
        """Runs `forward` on a few texts at a time."""
        parts = (slice(start, start + BATCH_TEXTS) for start in range(0, len(targets.ids), BATCH_TEXTS))
        return torch.cat([self(source, Targets(targets.ids[part], targets.examples[part])) for part in parts])


class PrefixScorer:
    """Scores growing texts. It scores the whole source again from each prefix and an end token (Yee et al. 2019)."""

    def __init__(self, channel: Channel, source: Source, end_token: int) -> None:
        self.channel, self.source, self.end_token = channel, source, end_token
        self.rows: list[tuple[int, list[int]]] = [(example, []) for example in range(len(source.ids))]

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Makes a candidate of each row and token, and returns their log-probabilities [C, 1]."""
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

    def to_classes(self, source: Source, examples: Iterable[int]) -> list[list[int]]:
        """Returns the sources of `examples` as classes, each followed by END."""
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
        rows = self.to_classes(source, targets.examples)
        ids, mask = pad_ids([[END, *row[:-1]] for row in rows], device)
        prediction = Prediction((model.decode(model.embed(ids), source_kv)[mask],), model.logits)
        scores = token_logprobs(prediction, Targets(rows, range(len(rows))), self.class_count)
        return scores.new_zeros(len(rows)).index_add(0, mask.nonzero()[:, 0], scores)


EMPTY, UNSEEN = 0, 1


class LabelChannel(Channel):
    def __init__(self, vocabulary: int, labels: Mapping[str, Sequence[str]], size: ScratchOptions) -> None:
        super().__init__()
        self.labels = {name: {value: i for i, value in enumerate(values, 2)} for name, values in labels.items()}
        self.embedding = embedding_table(vocabulary, size.width)
        self.blocks = EncoderBlocks(size.width, size.heads, size.layers, size.dropout)
        self.norm = nn.LayerNorm(size.width)
        self.heads = nn.ModuleList(nn.Linear(size.width, len(values) + 2) for values in labels.values())
        initialise(self)

    def sizes(self, source: Source) -> list[int]:
        return [len(self.labels)] * len(source.ids)

    def forward(self, source: Source, targets: Targets) -> Tensor:
        ids, mask = pad_ids(targets.ids, self.norm.weight.device)
        states = self.blocks(embedded(self.embedding, ids, 0), mask)
        pooled = self.norm(states).masked_fill(~mask[..., None], -torch.inf).amax(1)
        rows, scores = [source.cells[example] for example in targets.examples], []
        for (name, values), head in zip(self.labels.items(), self.heads, strict=True):
            truth = ids.new_tensor([values.get(row[name], UNSEEN) if name in row else EMPTY for row in rows])
            scores.append(log_softmax(head(pooled)).gather(1, truth[:, None])[:, 0])
        # A row with no inputs says nothing about its text.
        return torch.stack(scores).sum(0) * ids.new_tensor([bool(row) for row in rows])


NEVER = -1e4  # The log-probability of an impossible event. Unlike -inf, it gives finite gradients.


def column(arriving: Tensor, emit: Tensor, word: Tensor) -> Tensor:
    """Returns the log-probability of having emitted i = 0..I source tokens at one text position, [N, I + 1].

    `arriving` is the same on first reading that position. `emit` and `word` [N, I] are the log-probabilities of
    choosing to emit, and of each source token.
    """
    paths = functional.pad((emit + word).cumsum(1), (1, 0))
    return paths + (arriving - paths).logcumsumexp(1)


class Latent(TokenChannel):
    """A channel with a latent monotone alignment (Yu et al. 2017), which reads the text a token at a time.

    With i source tokens emitted and j text tokens read, it either emits the next source token or reads on. After the
    text's last token it can only emit. Each j is a column of the forward algorithm, made from the one before.
    """

    def __init__(self, vocabulary: int, common: int, width: int) -> None:
        super().__init__(vocabulary, common)
        self.text_embedding, self.embedding = nn.Embedding(vocabulary, width), nn.Embedding(self.class_count, width)
        self.text_lstm, self.lstm = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.text_output, self.output = nn.Linear(2 * width, self.class_count), nn.Linear(width, self.class_count)
        self.text_gate, self.gate = nn.Linear(2 * width, width), nn.Linear(width, width + 1)

    def text_states(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Returns the LSTM's states beside the embeddings, [N, J, 2D]. The embeddings teach word pairs early on."""
        embeddings = self.text_embedding(tokens)
        with torch.autocast(tokens.device.type, enabled=False):
            states, state = self.text_lstm(embeddings, state)
        return torch.cat([states, embeddings], -1), state

    def source_states(self, rows: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the padded sources [N, I], their mask, and the state before each token."""
        ids, mask = pad_ids(rows, self.classes.device)
        with torch.autocast(ids.device.type, enabled=False):
            return ids, mask, self.lstm(self.embedding(functional.pad(ids[:, :-1], (1, 0), value=END)))[0]

    def tables(self, text: Tensor, states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns two tables [N, J, I]: the logit of emitting, and each source token's log-probability."""
        with torch.autocast(ids.device.type, enabled=False):
            gate = self.gate(states)
            emit = self.text_gate(text) @ gate[..., 1:].mT / states.shape[-1] ** 0.5 + gate[:, None, :, 0]
            # The logits are a sum of a part for j and a part for i, so all the normalisers are one matrix product.
            first, second = self.text_output(text).log_softmax(-1), self.output(states).log_softmax(-1)
            total = (first.exp() @ second.exp().mT).clamp(min=1e-30).log()
        chosen = first.gather(2, ids[:, None].expand(-1, text.shape[1], -1)) + second.gather(2, ids[..., None]).mT
        return emit, chosen - total

    def forward(self, source: Source, targets: Targets) -> Tensor:
        text, text_mask = pad_ids(targets.ids, self.classes.device)
        ids, mask, states = self.source_states(self.to_classes(source, targets.examples))
        emit, word = self.tables(self.text_states(text)[0], states, ids)
        arriving, last, totals = first_arrival(word[:, 0]), text_mask.sum(1) - 1, []
        for position in range(text.shape[1]):
            reached, arriving = advance(arriving, emit[:, position], word[:, position], last == position)
            totals.append(reached.gather(1, mask.sum(1, keepdim=True))[:, 0])
        return torch.stack(totals, 1).masked_fill(~text_mask, NEVER).logsumexp(1)

    def prefix_scorer(self, source: Source, end_token: int) -> "LatentPrefixScorer":
        return LatentPrefixScorer(self, source, end_token)


def first_arrival(like: Tensor) -> Tensor:
    return functional.pad(torch.full_like(like, NEVER), (1, 0))


def advance(arriving: Tensor, emit: Tensor, word: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one text position's column, and what arrives at the next. A finished source goes no further."""
    reached = column(arriving, functional.logsigmoid(emit) * ~last[:, None], word)
    return reached, functional.pad(reached[:, :-1] + functional.logsigmoid(-emit), (0, 1), value=NEVER)


class LatentPrefixScorer:
    """Scores growing texts from each row's last column. A candidate's cell i scores the first i source tokens."""

    def __init__(self, channel: Latent, source: Source, end_token: int) -> None:
        self.channel, self.end_token = channel, end_token
        self.ids, mask, self.states = channel.source_states(channel.to_classes(source, range(len(source.ids))))
        self.lengths, self.examples = mask.sum(1), torch.arange(len(mask), device=mask.device)
        self.arriving, self.done = first_arrival(self.states[..., 0]), torch.full_like(self.states[:, 0, 0], NEVER)
        self.state: Any = None

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        examples = self.examples[rows]
        state = self.state and tuple(part[:, rows] for part in self.state)
        text, state = self.channel.text_states(tokens[:, None], state)
        emit, word = (text.new_empty(len(rows), self.ids.shape[1]) for _ in range(2))
        for example in examples.unique().tolist():  # An example's candidates take the place of text positions.
            chosen, row = examples == example, slice(example, example + 1)
            tables = self.channel.tables(text[chosen].transpose(0, 1), self.states[row], self.ids[row])
            emit[chosen], word[chosen] = (table[0] for table in tables)
        last, lengths = tokens == self.end_token, self.lengths[examples, None]
        reached, arriving = advance(self.arriving[rows], emit, word, last)
        cells = reached[:, :-1] + functional.logsigmoid(emit) * ~last[:, None] + word
        done = torch.logaddexp(self.done[rows], cells.gather(1, lengths - 1)[:, 0])
        self.candidates = examples, arriving, done, state
        return cells.where(torch.arange(1, cells.shape[1] + 1, device=rows.device) < lengths, done[:, None])

    def keep(self, candidates: Tensor) -> None:
        *tensors, state = self.candidates
        self.examples, self.arriving, self.done = (tensor[candidates.flatten()] for tensor in tensors)
        self.state = tuple(part[:, candidates.flatten()] for part in state)
