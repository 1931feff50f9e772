"""Self-training: the model learns from its own verified texts for rows that the table does not have.

The rows are recombined from the table's cells, and fuller than most of its own. Steered search writes their texts,
and only those that pass the check are kept. Plain search then states more.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graftlm.config.settings import STEERED, Running
from graftlm.core.cells import Inputs
from graftlm.core.messages import note
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.model.graft import Graft
from graftlm.tables.examples import Example
from graftlm.training.plan import Plan
from graftlm.training.tokens import TokenizedDataset

ROWS = 120
MOST_REAL_TEXTS = 1500  # A larger table shows enough combinations by itself.
SWAPPED, FILLED = 0.3, 0.7  # The chances that a cell comes from another row, and that an empty one is filled.
RATE = 1 / 6  # Of the first stage's.


@dataclass(frozen=True)
class SelfLabel:
    """A stage: writes and verifies the texts. The stage after it trains on them."""

    def __str__(self) -> str:
        return "write texts for recombined rows, and keep those that pass"

    def run(self, model: Graft, plan: Plan) -> dict[str, Any]:
        rows = recombine([example.inputs for example in plan.dataset.train], plan, random.Random(plan.settings.seed))
        decoding = model.spec.decoding.without_rules().overridden(STEERED | {"n": 1, "check": False})
        runtime = Runtime.of(model, Running(), plan.distributed, plan.settings.judging)
        assessor, chunks = runtime.assessor(decoding), plan.deadline.share(0.7).chunks(rows, 4)
        results = [result for chunk in chunks for result in generate(runtime, chunk, decoding)]
        rows = rows[: len(results)]

        def verify(indices: Sequence[int]) -> dict[int, bool]:
            return {index: not assessor.result(rows[index], results[index]).problems for index in indices}

        passed = plan.distributed.split_between_processes(list(range(len(rows))), verify)
        pairs = [(row, results[index].text) for index, row in enumerate(rows) if passed[index]]
        note(f"{len(pairs)} of {len(rows)} texts pass.")
        return {"self_labelled": len(pairs), "left_out": len(rows) - len(pairs), "pairs": pairs}


def teaches(plan: Plan) -> bool:
    """Rows can be recombined if they have several columns to state, all with values that a checkpoint can hold."""
    settings, stages = plan.settings, plan.method_spec.stages
    plain = all(encoder.values_are in ("text", "label", "number", "date") for _, encoder in plan.dataset.columns)
    possible = plain and len(_stated_columns(plan)) > 1 and plan.method_spec.trains and len(stages) == 1
    possible = possible and plan.spec.codec.is_bare
    if settings.teach and not possible:
        note("Nothing is taught: that needs one target, a method of one stage, no media, and several columns to state.")
    # Steered search already states the facts, so by default only a model that will search plainly is taught.
    helps = (
        settings.for_facts and plan.grounded and not plan.spec.decoding.steers and len(plan.train) <= MOST_REAL_TEXTS
    )
    return possible and (helps if settings.teach is None else settings.teach)


def _stated_columns(plan: Plan) -> list[str]:
    return [name for name in plan.dataset.columns.names if name in (plan.spec.main_lexicon.must_state or ())]


def recombine(rows: Sequence[Inputs], plan: Plan, rng: random.Random) -> list[Inputs]:
    values = {name: [row[name] for row in rows if name in row] for name in _stated_columns(plan)}
    made: list[Inputs] = []
    for row in rng.choices(rows, k=ROWS):
        changed = (name for name in values if values[name] and rng.random() < (SWAPPED if name in row else FILLED))
        made.append({**row, **{name: rng.choice(values[name]) for name in changed}})
    return made


def with_own_texts(plan: Plan, pairs: Sequence[tuple[Inputs, str]]) -> Plan:
    """Returns a plan for one pass over these pairs. If no text passed, it is one step on a real row."""
    examples = [Example(row, [text], "a recombined row") for row, text in pairs] or [plan.train.examples[0]]
    train, before = TokenizedDataset.in_memory(plan.train.preprocessor, examples), plan.schedule
    steps = math.ceil(len(train.target_lengths) / before.batch_size)
    rates = {"lr": RATE * before.lr, "new_lr": RATE * before.new_lr, "batch_size": before.batch_size}
    settings = plan.settings.replace(epochs=None, steps=steps, validate_every=steps, **rates)
    return replace(plan, train=train, settings=settings)
