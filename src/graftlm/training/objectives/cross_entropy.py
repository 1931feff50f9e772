"""The usual objective. Where texts must state facts, it keeps the weights that state the most."""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from torch import Tensor

from graftlm.core.cells import Inputs
from graftlm.core.distributed import ALONE
from graftlm.core.messages import note, show_sample, shows_samples
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import search
from graftlm.evaluation.evaluate import losses, per_token
from graftlm.facts.words import words
from graftlm.model.batch import Batch
from graftlm.model.preprocessor import TokenizedExample, TokenizedRow
from graftlm.search.interface import Scorer, Targets
from graftlm.search.scoring import NotNumbers
from graftlm.training.objectives.base import Objective, Sample, objectives
from graftlm.training.objectives.renaming import Renamer

REORDERED = 0.2  # This share of rows has some fields first, as the filled cells come first with --only-missing.
FACT_ROWS = 40  # Facts are counted in the greedy texts of this many validation rows.
FACT_WEIGHT = 2.0  # Missing every fact is as bad as this much more loss, in nats per token.
SHOWN_TOKENS = 48


@dataclass(frozen=True)
class TextSample(Sample):
    target: list[int]  # The token ids of one of the row's references.


@objectives.register("cross-entropy")
class CrossEntropy(Objective[TextSample]):
    """Its terms are the negative log-probabilities of the target tokens."""

    @cached_property
    def rename(self) -> Renamer:
        renamer = Renamer(self.data.train.preprocessor, self.data.train.examples, self.plan.settings.rename_share)
        if names := ", ".join(map(repr, renamer.columns)):
            note(f"Targets quote {names}: some rows get made-up values, to teach copying.")
        return renamer

    def draw(self, index: int, rng: random.Random) -> TextSample:
        preprocessor, codec = self.data.train.preprocessor, self.plan.spec.codec
        item, reference = self.data.train.locate(index)
        inputs: Inputs = {}
        # Some rows lose all their inputs at once. Dropping single inputs would teach the model to invent facts.
        if rng.random() >= self.plan.settings.null_share:
            if renamed := self.rename(item.example, item.example.references[reference], rng):
                item, reference = renamed, 0
            if len(codec.breaks) > 1 and rng.random() < REORDERED:
                values = codec.split(item.example.references[reference])
                text = codec.join(dict(sorted(values.items(), key=lambda _: rng.random() < 0.5)))
                item, reference = preprocessor.example(replace(item.example, references=[text])), 0
            row = item.example.inputs  # Augmenting changes only what the encoders get, and not the row's token ids.
            inputs = drawn = TokenizedRow(
                preprocessor.columns.augment(row, rng), preprocessor, *preprocessor.source(row)
            )
            if pieces := preprocessor.pieces(drawn):
                drawn.pieces = pieces.learning(self.plan.micro_batch_tokens, rng)
        return self.sample_of(inputs, item, reference)

    def sample_of(self, inputs: Inputs, item: TokenizedExample, reference: int) -> TextSample:
        """`inputs` are those of `item` as they were drawn, which may be none."""
        return TextSample(inputs, item.source_length + len(item.targets[reference]), item.targets[reference])

    def count(self, samples: Sequence[TextSample]) -> int:
        return sum(len(sample.target) for sample in samples)

    def collate(self, samples: Sequence[TextSample]) -> Batch:
        """Samples with the very same cells share one pass over them."""
        cells = [tuple((name, id(value)) for name, value in sample.inputs.items()) for sample in samples]
        rows = dict(zip(cells, (sample.inputs for sample in samples), strict=True))
        targets = Targets([sample.target for sample in samples], list(map(list(rows).index, cells)))
        return self.model.collate(list(rows.values()), targets)

    def losses(self, batch: Batch) -> Tensor:
        return -self.model(batch, self.stage.part, self.plan.settings.label_smoothing)

    def validate(self, rows: int) -> dict[str, float]:
        valid, distributed, sharded = self.data.valid, self.plan.distributed, self.model.lm.is_sharded
        valid = random.Random(0).sample(valid, rows) if rows < len(valid) else valid
        # Shards need every process in every pass, so then each process scores all the rows.
        runtime = Runtime.of(self.model, distributed=ALONE if sharded else distributed)
        own_loss = validation_loss(runtime, valid, self.stage.part)
        loss = distributed.on_main_process(lambda: own_loss)
        if self.plan.states_facts and math.isfinite(loss) and not (sharded or self.stage.part):
            return {"valid_loss": loss, "facts": share_of_facts(runtime, valid)}
        return {"valid_loss": loss}

    def score(self, measured: Mapping[str, Any]) -> float:
        return measured["valid_loss"] + FACT_WEIGHT * (1 - measured.get("facts", 1))

    def describe(self, measured: Mapping[str, Any]) -> str:
        facts = f", {measured['facts']:.0%} of facts stated without steering" if "facts" in measured else ""
        return super().describe(measured) + facts

    def validation_cost(self) -> float:
        references = fmean([len(item.targets) for item in self.data.valid] or [1])
        return references * (1 if self.plan.states_facts else 0.5)

    def show_progress(self, step: int) -> None:
        model, part, examples = self.model, self.stage.part, self.data.valid or self.data.train
        if not shows_samples() or model.lm.is_sharded or isinstance(model.method.get_submodule(part), Scorer):
            return
        row = examples[step // self.data.schedule.validate_every * 7 % len(examples)].example
        decoding, limit = model.spec.decoding.without_rules(), min(model.spec.decoding.max_new_tokens, SHOWN_TOKENS)
        quick = decoding.replace(beams=1, n=1, seed=step, min_new_tokens=0, max_new_tokens=limit)
        cells = "; ".join(f"{name}: {value}" for name, value in model.columns.to_text(row.inputs).items())
        with suppress(NotNumbers):
            found = search(Runtime.of(model), {0: row.inputs}, quick, part)[0][0]
            show_sample(cells or row.place, model.template.text(found.tokens))


def validation_loss(runtime: Runtime, valid: Sequence[TokenizedExample], part: str = "") -> float:
    try:
        return per_token(losses(runtime, valid, part=part).sum(0))
    except NotNumbers:
        return math.inf


def share_of_facts(runtime: Runtime, valid: Sequence[TokenizedExample]) -> float:
    """Returns the share of the required facts that greedy search states, less one for each wrong phrase."""
    model, rows = runtime.model, dict(enumerate(item.example.inputs for item in valid[:FACT_ROWS]))
    found = search(runtime, rows, model.spec.decoding.without_rules().replace(beams=1, n=1), title="Counting facts")
    faults = required = 0.0
    for index, row in rows.items():
        texts = model.spec.codec.split(model.template.text(found[index][0].tokens))
        for name, reader in model.reader(row).readers.items():
            faults += sum(reader.count(words(texts.get(name, ""))))
            required += len(reader.required)
    return max(0.0, 1 - faults / max(1, required))
