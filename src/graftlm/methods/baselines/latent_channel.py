"""A channel with a latent monotone alignment (Yu et al. 2017), which reads the text a token at a time.

With i source tokens written and j text tokens read, it either writes the next source token or reads on. After the
text's last token it can only write. Each j is a column of the forward algorithm, made from the one before.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.encoded import pad_ids
from graftlm.decoding.interface import Source, Targets
from graftlm.methods.baselines.channels import END, Prefixes, TokenChannel

NEVER = -1e4  # a log-probability of nothing, whose gradient is still a number


def column(arriving: Tensor, emit: Tensor, word: Tensor) -> Tensor:
    """The log-probability of having written i = 0..I source tokens at one text position, [N, I + 1].

    `arriving` is the same on reading that position. `emit` and `word` [N, I] are those of writing on, and of the token.
    """
    paths = functional.pad((emit + word).cumsum(1), (1, 0))
    return paths + (arriving - paths).logcumsumexp(1)


class Latent(TokenChannel):
    def __init__(self, vocabulary: int, common: int, width: int) -> None:
        super().__init__(vocabulary, common)
        self.text_embedding, self.embedding = nn.Embedding(vocabulary, width), nn.Embedding(self.class_count, width)
        self.text_lstm, self.lstm = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.text_output, self.output = nn.Linear(2 * width, self.class_count), nn.Linear(width, self.class_count)
        self.text_gate, self.gate = nn.Linear(2 * width, width), nn.Linear(width, width + 1)

    def read(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """[N, J] to [N, J, 2D]. A token's own embedding beside the LSTM's state lets word pairs be learned early."""
        embedded = self.text_embedding(tokens)
        with torch.autocast(tokens.device.type, enabled=False):
            states, state = self.text_lstm(embedded, state)
        return torch.cat([states, embedded], -1), state

    def written(self, rows: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """The sources [N, I], their mask, and the state before each token."""
        ids, mask = pad_ids(rows, self.classes.device)
        with torch.autocast(ids.device.type, enabled=False):
            return ids, mask, self.lstm(self.embedding(functional.pad(ids[:, :-1], (1, 0), value=END)))[0]

    def tables(self, text: Tensor, states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """[N, J, I] twice: the logit of writing instead of reading on, and each source token's log-probability."""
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
        ids, mask, states = self.written(self.spelled(source, targets.examples))
        emit, word = self.tables(self.read(text)[0], states, ids)
        arriving, last, totals = first_arrival(word[:, 0]), text_mask.sum(1) - 1, []
        for position in range(text.shape[1]):
            reached, arriving = advance(arriving, emit[:, position], word[:, position], last == position)
            totals.append(reached.gather(1, mask.sum(1, keepdim=True))[:, 0])
        return torch.stack(totals, 1).masked_fill(~text_mask, NEVER).logsumexp(1)

    def prefixes(self, source: Source, end_token: int) -> Prefixes:
        return Columns(self, source, end_token)


def first_arrival(like: Tensor) -> Tensor:
    return functional.pad(torch.full_like(like, NEVER), (1, 0))


def advance(arriving: Tensor, emit: Tensor, word: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """For one text position: the column, and what arrives at the next. A finished source goes no further."""
    reached = column(arriving, functional.logsigmoid(emit) * ~last[:, None], word)
    return reached, functional.pad(reached[:, :-1] + functional.logsigmoid(-emit), (0, 1), value=NEVER)


class Columns:
    """Each row's last column. A candidate's cell i scores the first i source tokens, the last written just now."""

    def __init__(self, channel: Latent, source: Source, end_token: int) -> None:
        self.channel, self.end_token = channel, end_token
        self.ids, mask, self.states = channel.written(channel.spelled(source, range(len(source.ids))))
        self.lengths, self.examples = mask.sum(1), torch.arange(len(mask), device=mask.device)
        self.arriving, self.done = first_arrival(self.states[..., 0]), torch.full_like(self.states[:, 0, 0], NEVER)
        self.state: Any = None

    def extend(self, rows: Tensor, tokens: Tensor) -> Tensor:
        examples = self.examples[rows]
        text, state = self.channel.read(tokens[:, None], self.state and tuple(part[:, rows] for part in self.state))
        emit, word = (text.new_empty(len(rows), self.ids.shape[1]) for _ in range(2))
        for example in examples.unique().tolist():  # an example's candidates take the place of text positions
            own, row = examples == example, slice(example, example + 1)
            tables = self.channel.tables(text[own].transpose(0, 1), self.states[row], self.ids[row])
            emit[own], word[own] = (table[0] for table in tables)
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
