"""A small pretrained model that says whether one text follows from another (natural language inference)."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graftlm.core.messages import warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.threads import on_free_cores
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, Judges

MAX_TOKENS = 512
_loading = threading.Lock()


class Judgement(NamedTuple):
    """Two probabilities. The rest is that the premise leaves the hypothesis open."""

    entailed: float
    contradicted: float


class _PositionCache(nn.Module):
    """DeBERTa sends its whole table of positions through a projection in every pass, which takes half of the time."""

    def __init__(self, projection: nn.Module, positions: int) -> None:
        super().__init__()
        self.projection, self.positions = projection, positions
        self.known: tuple[Tensor, Tensor] | None = None

    def forward(self, states: Tensor) -> Tensor:
        if states.shape[-2] != self.positions:
            return self.projection(states)
        if self.known is None or not torch.equal(states, self.known[0]):
            self.known = states, self.projection(states)
        return self.known[1]


class Entailment:
    """It runs on the CPU, one pair at a time, so that a judgement does not depend on the texts beside it."""

    def __init__(self, reference: Reference) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        with torch.random.fork_rng(devices=[]):
            self.model = reference.load_model(AutoModelForSequenceClassification, dtype=torch.float32).eval()
        for attention in [module for module in self.model.modules() if getattr(module, "share_att_key", False)]:
            for name in ("query_proj", "key_proj"):
                setattr(attention, name, _PositionCache(getattr(attention, name), 2 * attention.pos_ebd_size))
        self.tokenizer, self._lock = reference.load(AutoTokenizer), threading.Lock()
        classes = {name.lower(): index for index, name in self.model.config.id2label.items()}
        if not {"entailment", "contradiction"} <= classes.keys():
            raise Unavailable(f"{reference.name!r} does not have the classes entailment and contradiction.")
        self.classes = [classes["entailment"], classes["contradiction"]]

    def __call__(self, premise: str, hypothesis: str) -> Judgement | None:
        """Returns None if the pair is too long to read whole."""
        with self._lock, torch.inference_mode(), on_free_cores():
            pair = self.tokenizer(premise, hypothesis, return_tensors="pt", split_special_tokens=True, verbose=False)
            if pair["input_ids"].shape[1] > min(MAX_TOKENS, self.tokenizer.model_max_length):
                return None
            return Judgement(*self.model(**pair).logits[0].softmax(0)[self.classes].tolist())


def load_entailment(english: bool, judges: Judges = DEFAULT_JUDGES) -> Entailment | None:
    """Returns the judge for the language. It is None if that cannot be had."""
    reference = judges.reference("english" if english else "multilingual")
    with _loading:
        return _load(reference) if reference else None


@cache
def _load(reference: Reference) -> Entailment | None:
    try:
        return Entailment(reference)
    except Unavailable as error:
        warn(f"Texts cannot be checked by meaning, so none will pass. {error} GRAFTLM_CHECKER names the model.")
        return None


def closest(passages: Sequence[str], overlaps: Sequence[float], budget: int) -> str:
    """Joins the passages with the most overlap and their neighbours, in order, up to `budget` characters."""
    chosen: set[int] = set()
    for best in sorted(range(len(passages)), key=lambda index: -overlaps[index]):
        for index in (best, best + 1, best - 1):
            if 0 <= index < len(passages) and index not in chosen and (not chosen or len(passages[index]) <= budget):
                chosen.add(index)
                budget -= len(passages[index]) + 1
    return " ".join(passages[index] for index in sorted(chosen))
