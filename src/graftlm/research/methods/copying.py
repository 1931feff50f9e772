"""The copy head (See et al. 2017), and the tagger that selects the words it may copy (Gehrmann et al. 2018)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.core.hardware import at_least_float32
from graftlm.core.sequences import shared_length, word_numbers, words_of
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import AttentionMode
from graftlm.methods.base import InputSpec
from graftlm.methods.lm_decoder import Attending, HeadState
from graftlm.methods.options import EncoderOptions
from graftlm.methods.psa import PseudoSelfAttention
from graftlm.research.methods.transformer import NewEncoder
from graftlm.search.interface import DecoderState, Prediction, Source, Targets
from graftlm.search.scoring import per_token

UNITS, LAYERS, DROPOUT = 256, 2, 0.3


def selected_words(source: Sequence[str], target: Sequence[str]) -> list[bool]:
    """Labels the source's words. Each longest run of them that the target has is selected where it first occurs."""
    places: dict[str, list[int]] = {}
    for place, word in enumerate(target):
        places.setdefault(word, []).append(place)
    labels: list[bool] = []
    seen = set()
    while (start := len(labels)) < len(source):
        matches = (shared_length(source[start:], target[place:]) for place in places.get(source[start], ()))
        size = max(matches, default=0)
        span = tuple(source[start : start + size])
        labels += [span not in seen] * size or [False]
        seen.add(span)
    return labels


class Selector(nn.Module):
    """The tagger: two BiLSTM layers over the LM's token embeddings and hidden states. It does not train the LM."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self._lm = [lm]  # The list keeps the LM from becoming a submodule of the tagger.
        features = lm.width * (1 + lm.separate_head)
        self.lstm = nn.LSTM(features, UNITS, LAYERS, batch_first=True, dropout=DROPOUT, bidirectional=True)
        self.output = nn.Linear(2 * UNITS, 1)

    def forward(self, source: Source) -> Tensor:
        """Returns logits [B, S] for the tokens before the cue. The tokens of a word share theirs."""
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
        words = words.masked_fill(~mask, mask.shape[1] - 1)  # A row with padding has no word of that number.
        means = torch.zeros_like(logits).scatter_reduce(1, words, logits, "mean", include_self=False)
        return means.gather(1, words)[:, :width]

    def logprobs(self, source: Source, targets: Targets) -> Tensor:
        logits, losses = self(source), []
        for example, target in zip(targets.examples, targets.ids, strict=True):
            words, starts = _words(source, source.bodies[example])
            labels = logits.new_tensor(selected_words(words, _words(source, target)[0]))
            losses.append(functional.binary_cross_entropy_with_logits(logits[example, starts], labels, reduction="sum"))
        return per_token(-torch.stack(losses), targets)


def _words(source: Source, ids: Sequence[int]) -> tuple[list[str], list[int]]:
    """Returns the words of `ids` in lower case, and the place of each one's first token."""
    texts = [source.token_texts[token] for token in ids]
    words = words_of(texts)
    return ["".join(texts[place] for place in word).strip().lower() for word in words], [word[0] for word in words]


class CopyHead(nn.Module):
    def __init__(self, width: int, markers: Iterable[int]) -> None:
        super().__init__()
        self.markers = list(markers)
        self.gate = nn.Linear(width, 1)
        nn.init.zeros_(self.gate.weight)  # An LM's states have outliers, which would saturate a random gate.
        nn.init.constant_(self.gate.bias, -1.0)

    def tokens(self, source: Source) -> tuple[Tensor, Tensor]:
        """Returns the ids before the cue, and which may be copied: all but padding, BOS and special tokens."""
        ids, mask = pad_ids(source.bodies, self.gate.weight.device)
        mask[:, : source.bos_length] = False
        return ids, mask & ~torch.isin(ids, ids.new_tensor(self.markers))

    def shares(self, hidden: Tensor, attentions: Tensor | None, copyable: Tensor) -> Tensor:
        """Returns the probability [N, S] of copying each source token, which is the gate times the attention."""
        gate = at_least_float32(self.gate(hidden.to(self.gate.weight.dtype))).sigmoid()
        if attentions is None:
            return gate * copyable
        scores = at_least_float32(attentions[:, : copyable.shape[1]])
        return gate * copyable * scores.masked_fill(~copyable, torch.finfo(scores.dtype).min).softmax(-1)


def mix(logits: Tensor, shares: Tensor, ids: Tensor, boosts: Tensor | None = None) -> Tensor:
    """Returns the log of the sum of the generated and the copied probabilities. `boosts` scale the copied alone."""
    generated = at_least_float32(logits).softmax(-1) * (1 - shares.sum(1, keepdim=True)).clamp(min=0)
    both = generated.scatter_add(1, ids, (shares if boosts is None else shares * boosts).to(generated.dtype))
    return both.clamp(min=torch.finfo(both.dtype).tiny).log()


class CopyingState:
    """A `DecoderState` that adds the copied probabilities to those of `inner`."""

    def __init__(self, inner: HeadState, head: CopyHead, source: Source, boosts: Tensor | None) -> None:
        self.inner, self.head, self.room, self.boosts = inner, head, inner.room, boosts
        self.ids, self.copyable = head.tokens(source)
        self._mix()

    def _mix(self) -> None:
        decoder = self.inner.parts[0]
        attentions = decoder.activations.attentions
        shares = self.head.shares(decoder.hidden, None if attentions is None else attentions[:, -1], self.copyable)
        self.logprobs = mix(self.inner.logprobs, shares, self.ids)
        self.scores = self.logprobs if self.boosts is None else mix(self.inner.logprobs, shares, self.ids, self.boosts)

    def select(self, rows: Tensor) -> None:
        self.ids, self.copyable = self.ids[rows.flatten()], self.copyable[rows.flatten()]
        self.boosts = None if self.boosts is None else self.boosts[rows.flatten()]
        self.inner.select(rows)

    def step(self, tokens: Tensor) -> None:
        self.inner.step(tokens)
        self._mix()


class Copying(Attending):
    """Adds the copy head and the tagger, if the options ask for them, to the decoder of a later base class."""

    def __init__(self, lm: LanguageModel, options: Any, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        width = getattr(options, "width", lm.width)  # That of the decoder's final state.
        self.copy_head = CopyHead(width, input_spec.template.tokenizer.markers.values()) if options.copies else None
        self.selector = Selector(lm) if options.bottom_up else None

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        if self.selector is None:
            return source
        tokens = list(set[int]().union(*source.ids, *(targets.ids if targets else ())))
        texts = self.input_spec.template.tokenizer.token_texts(tokens)
        return replace(source, token_texts=dict(zip(tokens, texts, strict=True)))

    def predict(self, source: Source, targets: Targets, mode: AttentionMode = None) -> Prediction:
        """With a `mode`, it is the decoder's own prediction."""
        if mode or self.copy_head is None:
            return super().predict(source, targets, mode)
        plain = super().predict(source, targets, "copy")
        ids, copyable = self.copy_head.tokens(source)
        owners = ids.new_tensor([i for i, row in zip(targets.examples, targets.ids, strict=True) for _ in row])
        shares = self.copy_head.shares(plain.features[0], plain.attentions, copyable[owners])
        return Prediction((*plain.features, shares, ids[owners]), lambda state, *rest: mix(plain.head(state), *rest))

    def start(self, source: Source, steps: int) -> DecoderState:
        if self.copy_head is None:
            return super().start(source, steps)
        boosts = None
        if self.selector is not None:
            boosts = self.options.selection_boost * (self.selector(source).sigmoid() > self.options.selection_threshold)
        return CopyingState(self.start_decoder(source, steps, "copy"), self.copy_head, source, boosts)

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        return [(self.copy_head, self.lm.layers)] if self.copy_head else []


class WithEncoder(Copying):
    """Also adds the new text encoder of Ziegler et al. 2019."""

    def __init__(self, lm: LanguageModel, options: EncoderOptions, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.encoder = NewEncoder(lm, options) if input_spec.has_text and options.text_encoder == "new" else None

    def vectors(self, source: Source) -> Encoded | None:
        return joined(self.encoder(self.lm, source) if self.encoder else None, source.vectors)


class PaperPsa(PseudoSelfAttention, WithEncoder):
    """The order of its bases decides that of a seed's draws: the copy head's, the encoder's and the projection's."""
