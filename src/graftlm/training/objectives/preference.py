"""Learns a row's text, and that it is better than a rejected one.

The loss is ORPO (arXiv 2403.07691), which needs no second model. Its cross-entropy holds up the tokens that both texts
share. benchmarks/preference.py compares it with other losses, and with cross-entropy alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from graftlm.config.settings import OwnSettings
from graftlm.core.cells import Inputs
from graftlm.core.errors import SettingError
from graftlm.core.messages import note, warn
from graftlm.core.views import sample
from graftlm.model.batch import Batch
from graftlm.model.preprocessor import TokenizedExample
from graftlm.tables.examples import Example
from graftlm.training.objectives.base import objectives
from graftlm.training.objectives.cross_entropy import CrossEntropy, TextSample
from graftlm.training.plan import Plan

WEIGHT = 0.1  # Of the odds ratio, beside cross-entropy.
LEAST_DOUBT = 1e-5  # A text that the model is sure of would have infinite odds.


class Preferring(OwnSettings):
    rejected: str | None = None
    """A column with a worse text for the same row, which the model learns to avoid. It is never an input. A row whose
    cell is blank, or equal to its text, is learned as usual. The model must have one target, which is a text."""

    def carried(self) -> list[str]:
        return [self.rejected] if self.rejected else []


@dataclass(frozen=True)
class Pair(TextSample):
    rejected: list[int]


@dataclass(frozen=True)
class PairBatch(Batch):
    """Its targets are the samples' own, and then the rejected ones."""

    samples: Sequence[TextSample]


@objectives.register("preference")
class Preference(CrossEntropy):
    """Each token of a pair's better text also bears the pair's penalty. Validation reads only the better texts."""

    own_settings = Preferring

    @classmethod
    def applies(cls, plan: Plan) -> bool:
        return bool(plan.settings.of(Preferring).rejected)

    @classmethod
    def check(cls, plan: Plan) -> None:
        column = plan.settings.of(Preferring).rejected
        if not plan.spec.codec.is_bare:
            raise SettingError("rejected needs a model with one target, which is a text.", "Drop it, or the others.")
        if plan.spec.tune == "none" or not plan.method_spec.trains:
            raise SettingError("A model that does not train cannot learn from rejected texts.", "Drop rejected.")
        rows = sample(plan.dataset.train)
        if count := sum(bool(_rejected_text(plan, row)) for row in rows):
            note(f"{count:,} of {len(rows):,} rows have a text in {column!r} that the model learns to avoid.")
        else:
            warn(f"None of {len(rows):,} rows has a text in {column!r} that differs from its own.")

    def sample_of(self, inputs: Inputs, item: TokenizedExample, reference: int) -> TextSample:
        """A text is worse only for its row, so a sample that has lost its inputs gets none."""
        better = super().sample_of(inputs, item, reference)
        if not (inputs and (text := _rejected_text(self.plan, item.example))):
            return better
        [ids] = self.data.train.preprocessor.example(replace(item.example, references=[text])).targets
        if ids == better.target:  # They differ only beyond the limit on tokens.
            return better
        return Pair(inputs, better.length + item.source_length + len(ids), better.target, ids)

    def collate(self, samples: Sequence[TextSample]) -> PairBatch:
        worse = [replace(each, target=each.rejected) for each in samples if isinstance(each, Pair)]
        batch = super().collate([*samples, *worse])
        return PairBatch(batch.source, batch.columns, batch.targets, samples)

    def losses(self, batch: Batch) -> Tensor:
        assert isinstance(batch, PairBatch) and batch.targets
        texts = (-super().losses(batch)).split(list(map(len, batch.targets.ids)))
        worse, own = iter(texts[len(batch.samples) :]), zip(batch.samples, texts, strict=False)
        terms = [penalty(text, next(worse), each) - text if isinstance(each, Pair) else -text for each, text in own]
        return torch.cat(terms)


def penalty(better: Tensor, worse: Tensor, _: Pair) -> Tensor:
    """Takes the log-probabilities of both texts' tokens."""
    return WEIGHT * softplus(_log_odds(worse.mean()) - _log_odds(better.mean()))


def _log_odds(logprob: Tensor) -> Tensor:
    return logprob - (-logprob.expm1()).clamp(min=LEAST_DOUBT).log()


def _rejected_text(plan: Plan, example: Example) -> str:
    text = example.carried.get(plan.settings.of(Preferring).rejected or "", "")
    return "" if text in example.references else text
