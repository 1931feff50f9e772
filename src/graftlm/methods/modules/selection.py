"""Bottom-up content selection (Gehrmann et al. 2018): a tagger for the source words that the target will use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from graftlm.core.encoded import pad_ids
from graftlm.core.sequences import shared_length, word_numbers, words_of
from graftlm.decoding.interface import Source, Targets
from graftlm.decoding.scoring import spread
from graftlm.lm.causal import LanguageModel

UNITS, LAYERS, DROPOUT = 256, 2, 0.3


def selected_words(source: Sequence[str], target: Sequence[str]) -> list[bool]:
    """Left to right, each longest run of source words that the target has is selected where it first occurs."""
    places: dict[str, list[int]] = {}
    for place, word in enumerate(target):
        places.setdefault(word, []).append(place)
    labels: list[bool] = []
    seen = set()
    while (start := len(labels)) < len(source):
        size = max(
            (shared_length(source[start:], target[place:]) for place in places.get(source[start], ())), default=0
        )
        span = tuple(source[start : start + size])
        labels += [span not in seen] * size or [False]
        seen.add(span)
    return labels


class Selector(nn.Module):
    """Two BiLSTM layers over the LM's token embeddings and its states. It leaves the LM as it is."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self._lm = [lm]  # no submodule: its weights are not the tagger's
        features = lm.width * (1 + lm.separate_head)
        self.lstm = nn.LSTM(features, UNITS, LAYERS, batch_first=True, dropout=DROPOUT, bidirectional=True)
        self.output = nn.Linear(2 * UNITS, 1)

    def forward(self, source: Source) -> Tensor:
        """Logits [B, S] for the tokens before the cue. The tokens of a word share theirs."""
        lm, width = self._lm[0], max(map(len, source.bodies))
        ids, mask = pad_ids(source.ids, lm.device)
        with torch.no_grad():
            parts = [embedded := lm.embed(ids)]
            if lm.separate_head:
                parts.append(torch.zeros_like(embedded).index_put((mask,), lm(ids, mask).to(embedded.dtype)))
        inputs = torch.cat([functional.layer_norm(part, part.shape[-1:]) for part in parts], -1)
        with torch.autocast(ids.device.type, enabled=False):
            packed = pack_padded_sequence(inputs.to(self.output.weight.dtype), mask.sum(1).cpu(), True, False)
            logits = self.output(pad_packed_sequence(self.lstm(packed)[0], True)[0])[..., 0]
        words = pad_ids([word_numbers([source.token_texts[i] for i in row]) for row in source.ids], ids.device)[0]
        words = words.masked_fill(~mask, mask.shape[1] - 1)  # a row with padding has no word of that number
        means = torch.zeros_like(logits).scatter_reduce(1, words, logits, "mean", include_self=False)
        return means.gather(1, words)[:, :width]

    def logprobs(self, source: Source, targets: Targets) -> Tensor:
        logits, totals = self(source), []
        for example, target in zip(targets.examples, targets.ids, strict=True):
            words, starts = self._words(source, source.bodies[example])
            labels = logits.new_tensor(selected_words(words, self._words(source, target)[0]))
            totals.append(
                -functional.binary_cross_entropy_with_logits(logits[example, starts], labels, reduction="sum")
            )
        return spread(torch.stack(totals), targets)

    def _words(self, source: Source, ids: Sequence[int]) -> tuple[list[str], list[int]]:
        """The words in lower case, and each one's first token."""
        pieces = [source.token_texts[token] for token in ids]
        groups = words_of(pieces)
        return ["".join(pieces[index] for index in own).strip().lower() for own in groups], [own[0] for own in groups]
