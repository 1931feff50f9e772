"""Self-training: the model learns from its own verified texts for rows that the table does not have.

The rows are recombined from the table's cells, and fuller than most of its own. Steered search writes their texts,
and only those that pass the check are kept. Plain search then states more.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.settings import STEERED, Running
from graftlm.core.cells import Inputs
from graftlm.core.messages import note
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.tables.examples import Example
from graftlm.training.plan import Plan, Schedule
from graftlm.training.prepare.base import Examples, RunContext, TrainingSet, preparation

ROWS = 120
MOST_REAL_TEXTS = 1500  # A larger table shows enough combinations by itself.
SWAPPED, FILLED = 0.3, 0.7  # The chances that a cell comes from another row, and that an empty one is filled.
RATE = 1 / 6  # Of the first stage's.


def teaches(examples: Examples, context: RunContext) -> bool:
    """Rows can be recombined if they have several columns to state, all with values that a checkpoint can hold."""
    plan, teach = context.plan, context.plan.settings.teach
    if context.unpaired or plan.settings.carried:  # A recombined row would lack the carried cells.
        return False
    plain = all(encoder.values_are in ("text", "label", "number", "date") for _, encoder in plan.dataset.columns)
    one_stage = plan.method_spec.trains and len(plan.method_spec.stages) == 1
    if not (plain and one_stage and len(_stated_columns(plan)) > 1):
        if teach:
            note("Nothing is taught: that needs a method of one stage, no media, and several columns to state.")
        return False
    if teach is not None:
        return teach
    # Steered search already states the facts, so by default only a model that will search plainly is taught.
    helps = plan.settings.for_facts and not plan.spec.decoding.steers and len(examples.train) <= MOST_REAL_TEXTS
    return helps and examples.measured.get("grounded", False)


def one_gentle_pass(real: TrainingSet, made: Examples, plan: Plan) -> TrainingSet:
    """If no text passed, it is one step on a real row."""
    own, before = real.replaced_by(Examples(made.train or [real.train.examples[0]]), plan), real.schedule
    steps = math.ceil(len(own.train.target_lengths) / before.batch_size)
    return replace(own, schedule=Schedule(before.batch_size, steps, 1, steps, RATE * before.lr, RATE * before.new_lr))


@preparation(
    "self-teaching",
    order=70,
    applies=teaches,
    needs="trained model",
    training_set=one_gentle_pass,
    title="write texts for recombined rows, and keep those that pass",
)
def self_teach(examples: Examples, context: RunContext) -> Examples:
    plan, model = context.plan, context.model
    assert model is not None
    # The table's own rows still have the cells that grounding took out.
    rows = recombine([example.inputs for example in plan.dataset.train], plan, random.Random(plan.settings.seed))
    decoding = model.spec.decoding.without_rules().overridden(STEERED | {"n": 1, "check": False})
    runtime = Runtime.of(model, Running(), plan.distributed, plan.settings.judging)
    assessor, chunks = runtime.assessor(decoding), context.deadline.share(0.7).chunks(rows, 4)
    results = [result for chunk in chunks for result in generate(runtime, chunk, decoding)]

    def verify(indices: Sequence[int]) -> dict[int, bool]:
        return {index: not assessor.result(rows[index], results[index]).problems for index in indices}

    passed = plan.distributed.split_between_processes(range(len(results)), verify)
    kept = []
    for index in filter(passed.get, range(len(results))):
        text = plan.spec.codec.join({name: written.text for name, written in results[index]._texts.items()})
        kept.append(Example(rows[index], [text], "a recombined row"))
    note(f"{len(kept)} of {len(results)} texts pass.")
    return Examples(kept, measured={"self_labelled": len(kept), "left_out": len(results) - len(kept)})


def _stated_columns(plan: Plan) -> list[str]:
    stated = {name for lexicon in plan.spec.lexicons.values() for name in lexicon.must_state or ()}
    return [name for name in plan.dataset.columns.names if name in stated]


def recombine(rows: Sequence[Inputs], plan: Plan, rng: random.Random) -> list[Inputs]:
    values = {name: [row[name] for row in rows if name in row] for name in _stated_columns(plan)}
    made: list[Inputs] = []
    for row in rng.choices(rows, k=ROWS):
        changed = (name for name in values if values[name] and rng.random() < (SWAPPED if name in row else FILLED))
        made.append({**row, **{name: rng.choice(values[name]) for name in changed}})
    return made
