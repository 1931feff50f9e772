"""An example of an objective: a row's text must be likelier than its rejected one, by a margin."""

from dataclasses import dataclass, replace

import torch

from graftlm.config.settings import OwnSettings
from graftlm.search.interface import Targets
from graftlm.training.objectives.base import Objective, Sample, objectives


class Preferring(OwnSettings):
    lesser: str | None = None  # The column of the rejected texts.
    margin: float = 1.0

    def carried(self):
        return [self.lesser] if self.lesser else []


@dataclass(frozen=True)
class Pair(Sample):
    texts: tuple[list[int], list[int]]  # The chosen and the rejected one.


@objectives.register("margin")
class Margin(Objective):
    own_settings = Preferring

    @classmethod
    def applies(cls, plan):
        return bool(plan.settings.of(Preferring).lesser)

    def pair(self, item, reference=0):
        other = replace(item.example, references=[item.example.carried[self.plan.settings.of(Preferring).lesser]])
        chosen, [rejected] = item.targets[reference], self.data.train.preprocessor.example(other).targets
        return Pair(item.example.inputs, item.source_length + len(chosen + rejected), (chosen, rejected))

    def draw(self, index, rng):
        return self.pair(*self.data.train.locate(index))

    def collate(self, samples):
        texts = [text for pair in samples for text in pair.texts]
        rows = [index // 2 for index in range(len(texts))]
        return self.model.collate([pair.inputs for pair in samples], Targets(texts, rows))

    def losses(self, batch):
        by_text = self.model(batch, self.stage.part).split(list(map(len, batch.targets.ids)))
        means = torch.stack([logprobs.mean() for logprobs in by_text])
        return (self.plan.settings.of(Preferring).margin - means[::2] + means[1::2]).relu()

    def validate(self, rows):
        with self.model.running():
            losses = self.losses(self.collate(list(map(self.pair, self.data.valid[:rows]))).to(self.model.device))
        return {"valid_loss": losses.mean().item(), "clear": (losses == 0).float().mean().item()}
