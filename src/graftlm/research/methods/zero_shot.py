"""Zero-shot (Radford et al. 2019): the LM reads the row and a cue, and nothing trains."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from graftlm.core.errors import SettingError
from graftlm.core.messages import note, progress
from graftlm.core.views import sample
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import CustomStage, InputSpec, Method, MethodSpec, methods
from graftlm.methods.prefix import Prefix
from graftlm.methods.psa import PseudoSelfAttention
from graftlm.model.graft import Graft
from graftlm.search.interface import DecoderState, Prediction, PrefillInputs, Source, Targets
from graftlm.search.scoring import token_logprobs
from graftlm.training.prepare.base import RunContext, TrainingSet

MAX_CUE_TOKENS, CUES_AT_ONCE = 48, 16
MAX_PASSES = 3  # How often the cue search goes over the tokens of its best cue.
CUES = ("TL;DR:", "Summary:", "In short:", "Description:", "In other words:", "Answer:", "Translation:", "Reply:")
Cue = Annotated[str, Field(min_length=1)]


@methods.register("zero-shot")
class ZeroShot(Method):
    class Options(Method.Options):
        cue: Cue | None = None
        """The words after the row, such as "TL;DR:". By default the target column's name and a colon."""
        cue_search: bool = False
        """Choose the cue with the lowest validation loss: first among `cue` and `cues`, then by swapping tokens."""
        cues: list[Cue] = list(CUES)
        """The cues to start from."""
        cue_swaps: int = Field(default=8, ge=0)
        """How many other tokens are tried at each place: those whose embeddings are nearest."""
        cue_rows: int = Field(default=32, ge=1)
        """Validation rows that score a cue."""

        @model_validator(mode="after")
        def _for_search(self) -> Self:
            return self.only_with(self.cue_search, "cue_search=true", "cues", "cue_swaps", "cue_rows")

    cue: Tensor

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        return MethodSpec(
            stages=(CustomStage("search for a cue", search_cue),) if options.cue_search else (),
            tunings=("frozen",),
            perceives=True,
            spare_positions=MAX_CUE_TOKENS,
            kinds={"label": {"project": False}, "number": {"project": False}},
            decoding={"temperature": 1.0, "top_k": 2, "max_new_tokens": 100, "max_sentences": 3},
            why_no_fast_runner=None,
            why_not_exportable="zero-shot leaves the LM as it is, so there is nothing to export",
            all_read="nothing trains, so the LM can only read",
        )

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        # Both methods are the LM on a prompt. PSA reads a row once, however many cues and targets follow it.
        kind: type[Method] = Prefix if lm.seam_fault else PseudoSelfAttention
        self.prompted = kind(lm, kind.Options(), input_spec)
        template = input_spec.template
        self._newline, self._table_cue = template.tokenizer.encode("\n"), template.line_ids(template.frame.cue)
        self.register_buffer("cue", torch.full((MAX_CUE_TOKENS,), -1))
        self.set_cue(self.listed_cues()[0])

    @property
    def holds_beginning_once(self) -> bool:
        return self.prompted.holds_beginning_once

    def listed_cues(self) -> list[list[int]]:
        """Returns the cues to try, the user's first. After a chat template's user turn, the default cue is empty."""
        frame, encode = self.input_spec.template.frame, self.input_spec.template.tokenizer.encode
        first = self.options.cue or ("" if frame.chat else frame.cue)
        texts = [first, *self.options.cues] if self.options.cue_search else [first]
        if long := next((text for text in texts if len(encode(text)) >= MAX_CUE_TOKENS), None):
            fault = f"The cue {long!r} has over {MAX_CUE_TOKENS - 1} tokens."
            raise SettingError(fault, "Move most of it to --prompt.")
        return [self.input_spec.template.line_ids(text) for text in dict.fromkeys(texts)]

    def set_cue(self, ids: Sequence[int]) -> None:
        self.cue.copy_(self.cue.new_tensor([*ids, *[-1] * (MAX_CUE_TOKENS - len(ids))]))

    def _tail(self, source: Source, cue: Sequence[int]) -> list[int]:
        """Returns the ids that follow a row's lines."""
        if not self.input_spec.template.frame.chat:
            return list(cue)
        return [*(self._newline if cue else ()), *cue, *source.cues[0]]

    def _lines(self, source: Source) -> list[list[int]]:
        """Returns each row without the table's cue, which may have other ids after a line than it has alone."""
        cue = [] if self.input_spec.template.frame.chat else self._table_cue
        pairs = zip(source.ids, source.bodies, strict=True)
        return [ids[: -len(cue)] if cue and ids[-len(cue) :] == cue else body for ids, body in pairs]

    def _cued(self, source: Source) -> Source:
        tail = self._tail(source, self.cue[self.cue >= 0].tolist())
        return replace(source, ids=[row + tail for row in self._lines(source)], cue_length=len(tail))

    def cue_losses(self, source: Source, targets: Targets, cues: Sequence[Sequence[int]]) -> list[float]:
        """Returns the targets' total loss after each cue. Every row must have some input."""
        tails = [self._tail(source, cue) for cue in cues]
        pairs = list(zip(targets.examples, targets.ids, strict=True))
        joined = Targets([[*tail, *ids] for tail in tails for _, ids in pairs], [i for _ in tails for i, _ in pairs])
        prediction = self.prompted.predict(replace(source, ids=self._lines(source), cue_length=1), joined)
        scores = iter(token_logprobs(prediction, joined, self.lm.vocabulary_size).split(list(map(len, joined.ids))))
        return [-sum(float(next(scores)[len(tail) :].sum()) for _ in pairs) for tail in tails]

    def predict(self, source: Source, targets: Targets) -> Prediction:
        return self.prompted.predict(self._cued(source), targets)

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        return self.prompted.attention(self._cued(source), targets)

    def prefill_inputs(self, source: Source) -> PrefillInputs:
        return self.prompted.prefill_inputs(self._cued(source))

    def start(self, source: Source, steps: int) -> DecoderState:
        return self.prompted.start(self._cued(source), steps)


def search_cue(model: Graft, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    """Finds the best listed cue, and then better ones that differ from it in a single token."""
    method: Any = model.method
    rows = [item for item in data.valid or sample(data.train) if item.example.inputs]  # Nothing has trained on them.
    rows = random.Random(0).sample(rows, min(len(rows), method.options.cue_rows))
    tokens = max(1, sum(len(item.targets[0]) for item in rows))
    losses: dict[tuple[int, ...], float] = {}

    def best_of(cues: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        new = [cue for cue in dict.fromkeys(cues) if cue not in losses]
        losses.update(dict.fromkeys(new, 0.0))
        with progress("Trying cues", len(rows)) as advance, model.running():
            for item in rows:
                source, targets = model.encode_rows([item.example.inputs]), Targets(item.targets[:1], [0])
                for some in (new[start : start + CUES_AT_ONCE] for start in range(0, len(new), CUES_AT_ONCE)):
                    for cue, loss in zip(some, method.cue_losses(source, targets, some), strict=True):
                        losses[cue] += loss / tokens
                advance()
        return min(cues, key=losses.__getitem__)

    listed = [tuple(cue) for cue in method.listed_cues()]
    best = best_of(listed)
    for _ in range(MAX_PASSES if method.options.cue_swaps else 0):
        start = best
        for place in (place for place in range(len(best)) if context.deadline.left()):
            others = _neighbours(model, best[place], method.options.cue_swaps)
            best = best_of([best, *((*best[:place], token, *best[place + 1 :]) for token in others)])
        if best == start:
            break
    method.set_cue(best)
    to_text = model.template.tokenizer.decode
    note(f"Chose the cue {to_text(best)!r} of {len(losses)} tried, with loss {losses[best]:.3f}.")
    return {"cue": to_text(best), "loss": losses[best], "listed": {to_text(cue): losses[cue] for cue in listed}}


@torch.no_grad()
def _neighbours(model: Graft, token: int, count: int) -> list[int]:
    """Returns the ordinary tokens whose embeddings are nearest to that of `token`."""
    table = model.lm.model.get_input_embeddings().weight[: model.lm.vocabulary_size]
    nearness = (table @ table[token]).float() / table.norm(dim=1).float().clamp(min=1e-9)
    barred = {token, *model.template.tokenizer.markers.values()}
    nearest = nearness.topk(min(count + len(barred), len(table))).indices.tolist()
    return [other for other in nearest if other not in barred][:count]
