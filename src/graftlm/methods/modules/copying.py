"""The copy head (See et al. 2017), and the base of the methods that can have one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from graftlm.core.encoded import pad_ids
from graftlm.core.hardware import at_least_float32
from graftlm.decoding.interface import DecoderState, Prediction, Source, Targets
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Watch, kept_examples
from graftlm.methods.base import Layout, Method, MethodSpec, Train
from graftlm.methods.modules.lm_decoder import HeadState
from graftlm.methods.modules.selection import Selector


class CopyHead(nn.Module):
    def __init__(self, width: int, markers: Iterable[int]) -> None:
        super().__init__()
        self.markers = list(markers)
        self.gate = nn.Linear(width, 1)
        nn.init.zeros_(self.gate.weight)  # a pretrained LM's states have outliers, which would shut or open it
        nn.init.constant_(self.gate.bias, -1.0)

    def tokens(self, source: Source) -> tuple[Tensor, Tensor]:
        """The source's ids before its cue, and which may be copied: not padding, BOS or a chat template's markers."""
        ids, mask = pad_ids(source.bodies, self.gate.weight.device)
        mask[:, : source.bos_length] = False
        return ids, mask & ~torch.isin(ids, ids.new_tensor(self.markers))

    def shares(self, hidden: Tensor, focus: Tensor | None, copyable: Tensor) -> Tensor:
        """[N, S]: the probability of copying each source token, which is the gate times the attention."""
        gate = at_least_float32(self.gate(hidden.to(self.gate.weight.dtype))).sigmoid()
        if focus is None:
            return gate * copyable
        scores = at_least_float32(focus[:, : copyable.shape[1]])
        return gate * copyable * scores.masked_fill(~copyable, torch.finfo(scores.dtype).min).softmax(-1)


def mix(logits: Tensor, shares: Tensor, ids: Tensor, boosts: Tensor | None = None) -> Tensor:
    """The log of the vocabulary's and the copies' probabilities together. `boosts` scale the copies alone."""
    written = at_least_float32(logits).softmax(-1) * (1 - shares.sum(1, keepdim=True)).clamp(min=0)
    both = written.scatter_add(1, ids, (shares if boosts is None else shares * boosts).to(written.dtype))
    return both.clamp(min=torch.finfo(both.dtype).tiny).log()


class CopyingState:
    def __init__(self, inner: HeadState, head: CopyHead, source: Source, boosts: Tensor | None) -> None:
        self.inner, self.head, self.room, self.boosts = inner, head, inner.room, boosts
        self.ids, self.copyable = head.tokens(source)
        self.rows = len(self.ids)
        self._mix()

    def _mix(self) -> None:
        part, copies = self.inner.parts[0], self.rows // len(self.ids)
        ids, copyable = (tensor.repeat_interleave(copies, 0) for tensor in (self.ids, self.copyable))
        shares = self.head.shares(
            part.hidden, None if part.activations.focus is None else part.activations.focus[:, -1], copyable
        )
        self.logprobs = self.scores = mix(self.inner.logprobs, shares, ids)
        if self.boosts is not None:
            self.scores = mix(self.inner.logprobs, shares, ids, self.boosts.repeat_interleave(copies, 0))

    def select(self, rows: Tensor) -> None:
        if (examples := kept_examples(rows, len(self.ids), self.rows)) is not None:
            self.ids, self.copyable = self.ids[examples], self.copyable[examples]
            self.boosts = None if self.boosts is None else self.boosts[examples]
        self.inner.select(rows)
        self.rows = rows.numel()

    def step(self, tokens: Tensor) -> None:
        self.inner.step(tokens)
        self._mix()


class Copying(Method):
    """A subclass gives its own prediction and state, with its attention over the source's tokens when asked."""

    class Options(Method.Options):
        copy_head: bool = False
        """Add a head that copies tokens from the inputs."""
        bottom_up: bool = False
        """Also train a tagger, and copy only the words that it selects. It implies copy_head."""
        selection_threshold: float = Field(default=0.15, ge=0, lt=1)
        """A word is selected if the tagger gives it more than this probability."""
        selection_boost: float = Field(default=2.0, gt=0)
        """Multiplies the probability of copying a selected word."""

        @property
        def copies(self) -> bool:
            return self.copy_head or self.bottom_up

        @model_validator(mode="after")
        def _head_for_selection(self) -> Self:
            return self.only_with(self.bottom_up, "bottom_up=true", "selection_threshold", "selection_boost")

    @staticmethod
    def with_copying(options: Any, **method_spec: Any) -> MethodSpec:
        if options.copies:
            method_spec |= {"some_read": "the copy head copies tokens", "no_smoothing": "the copy head's loss has none"}
            method_spec["beyond_lm"] = "the copy head needs the LM's attention"
        return MethodSpec(stages=(Train(), Train("selector", only="selector"))[: 1 + options.bottom_up], **method_spec)

    def __init__(self, lm: LanguageModel, options: Any, layout: Layout, width: int) -> None:
        """`width` is that of the decoder's final state."""
        super().__init__(lm, options, layout)
        self.copy_head = CopyHead(width, layout.template.tokenizer.markers.values()) if options.copies else None
        self.selector = Selector(lm) if options.bottom_up else None

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        if self.selector is None:
            return source
        tokens = list(set[int]().union(*source.ids, *(targets.ids if targets else ())))
        texts = self.layout.template.tokenizer.token_texts(tokens)
        return replace(source, token_texts=dict(zip(tokens, texts, strict=True)))

    def predict_own(self, source: Source, targets: Targets, watch: Watch) -> Prediction:
        raise NotImplementedError

    def start_own(self, source: Source, steps: int, watch: Watch) -> HeadState:
        raise NotImplementedError

    def predict(self, source: Source, targets: Targets) -> Prediction:
        own = self.predict_own(source, targets, "copy" if self.copy_head else None)
        if self.copy_head is None:
            return own
        ids, copyable = self.copy_head.tokens(source)
        owners = ids.new_tensor([i for i, row in zip(targets.examples, targets.ids, strict=True) for _ in row])
        shares = self.copy_head.shares(own.features[0], own.focus, copyable[owners])
        return Prediction((*own.features, shares, ids[owners]), lambda *all: mix(own.head(*all[:-2]), *all[-2:]))

    def start(self, source: Source, steps: int) -> DecoderState:
        own = self.start_own(source, steps, "copy" if self.copy_head else None)
        if self.copy_head is None:
            return own
        boosts = None
        if self.selector is not None:
            boosts = self.options.selection_boost * (self.selector(source).sigmoid() > self.options.selection_threshold)
        return CopyingState(own, self.copy_head, source, boosts)

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        return self.predict_own(source, targets, "all").focus

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        return [(self.copy_head, self.lm.layers)] if self.copy_head else []
