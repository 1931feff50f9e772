"""Back-translation (Sennrich et al. 2016): a reverse model generates inputs for texts that have none."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.config.rules import RULES
from graftlm.config.settings import Running, TrainSettings
from graftlm.core.cells import SYNTHETIC, Inputs, Origin, is_empty
from graftlm.core.errors import DataError, SettingError
from graftlm.core.messages import note, shorten, warn
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_rows, report_broken
from graftlm.tables.examples import Example
from graftlm.tables.io.readers import read_lines
from graftlm.tables.shaping import open_table
from graftlm.tables.table import match_column
from graftlm.tables.values.texts import target_texts
from graftlm.training.clock import OTHER_STAGE
from graftlm.training.dataset import read_dataset
from graftlm.training.loop.stages import run_stages
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.prepare.base import Examples, RunContext, TrainingSet, Unpaired, preparation
from graftlm.training.tokens import TokenizedDataset

# These settings describe the user's table, so the reverse model does not take them over.
TABLE_SETTINGS = {"kind", "ignore", "group", "columns", "prompt", "decoding", "strip_html", "from_", "must_state"}
TABLE_SETTINGS |= {"task", "examples", "teacher"}
SYNTHETIC_PLACE = "a back-translated row"


def read_unpaired(data: Any, plan: Plan) -> Unpaired:
    dataset, settings = plan.dataset, plan.settings
    _check_reversible(plan)
    target = dataset.schema.target
    if isinstance(data, str | os.PathLike) and ".txt" in Path(data).suffixes[-2:]:
        table = read_lines(Path(data), target, settings)
        for message in table.notes:
            note(message)
    else:
        plain = isinstance(data, list | tuple) and all(isinstance(item, str) for item in data)
        data = [{target: text} for text in data] if plain else data
        table = open_table(data, settings.for_other_tables(), [target], dataset.recipe)
    by_row = target_texts(table, table.find(target), settings.strip_html)
    blank = [index for index, texts in enumerate(by_row) if not texts]
    rows, broken = parse_rows(table, dataset.columns, Origin(table.folder, settings.download), blank)
    report_broken(broken, settings.skip_broken)
    sources = [row for row in rows.values() if row]
    inputs = [found for name in dataset.columns.names if (found := match_column(name, table.columns))]
    has_inputs = [not all(is_empty(row.get(name)) for name in inputs) for row in table.rows]
    if paired := [index for index, texts in enumerate(by_row) if texts and has_inputs[index]]:
        warn(
            f"{len(paired)} unpaired row(s) have both inputs and a text; the first is {table.where(paired[0])}. "
            "Only the text is used. Real pairs belong in the training table."
        )
    held = {text for example in dataset.valid for text in example.references}
    texts = [text for row in by_row for text in row if text not in held]
    if leaked := sum(map(len, by_row)) - len(texts):
        note(f"{table.name}: left out {leaked} text(s) that validation rows have too.")
    if not texts:
        raise DataError(f"{table.name} has no text in {target!r} to back-translate.", "Give texts that lack inputs.")
    if settings.unpaired_rounds > 1 and not sources:
        raise DataError(
            f"unpaired_rounds={settings.unpaired_rounds} also trains the reverse model on inputs that lack a text, and "
            f"{table.name} has none.",
            f"Add rows with inputs and a blank {target!r}, or drop the setting.",
        )
    if sources and settings.unpaired_rounds == 1:
        note(f"{table.name}: {len(sources)} row(s) have inputs and no text. Only unpaired_rounds above 1 uses them.")
    return Unpaired(texts, sources)


def _check_reversible(plan: Plan) -> None:
    if not plan.spec.codec.is_bare:
        raise SettingError(
            "Back-translation is for one target that is a text.", "Drop --unpaired, or the other targets."
        )
    if plan.spec.tune == "none":
        raise SettingError("With tune none, nothing trains.", "Give --tune lora, or drop --unpaired.")
    if not plan.method_spec.trains:
        raise SettingError(f"The method {plan.spec.method} trains nothing.", "Drop --unpaired.")
    for spec, encoder in plan.dataset.columns:
        if not encoder.has_text_form:
            raise SettingError(
                f"A reverse model writes the inputs as text, which the {spec.kind} column {spec.name!r} is not.",
                "Drop --unpaired, or --ignore the column.",
            )
    if plan.settings.unpaired_tag and not any(encoder.reads for _, encoder in plan.dataset.columns):
        raise SettingError("Synthetic rows are tagged, and no input is read.", "Add --set unpaired_tag=false.")


def with_synthetic(real: TrainingSet, made: Examples, plan: Plan) -> TrainingSet:
    """Returns the real rows, repeated, with the synthetic ones."""
    if not made.train:
        return real
    tag = {SYNTHETIC: True} if plan.settings.unpaired_tag else {}
    tagged = [replace(example, inputs={**example.inputs, **tag}) for example in made.train]
    synthetic, count = TokenizedDataset.in_memory(real.train.preprocessor, tagged), len(real.train.target_lengths)
    synthetic.preprocessor.report_cuts(synthetic.cut())
    repeats = plan.settings.unpaired_upsample or max(1, round(len(tagged) / count))
    train = TokenizedDataset.concatenate([real.train] * repeats + [synthetic])
    schedule = plan.schedule_for(train)
    note(f"{count} real pairs, {repeats} time(s) each, and {len(tagged)} synthetic ones; {schedule.steps} steps")
    return replace(real, train=train, schedule=schedule)


@preparation(
    "back-translation",
    order=60,
    applies=lambda _, context: context.plan.settings.unpaired_rounds if context.unpaired else 0,
    needs="model",
    training_set=with_synthetic,
    title="train the reverse model, and back-translate",
    time=1,
)
def back_translate(examples: Examples, context: RunContext) -> Examples:
    assert context.unpaired
    plan, texts, made, faults = context.plan, context.unpaired.texts, [], []
    reverse, stages = _train_reverse(examples, context)
    chunks = context.deadline.chunks([{plan.spec.target: text} for text in texts], 8)
    outputs = [output for chunk in chunks for output in _generate(reverse, chunk, plan.settings)]
    if len(outputs) < len(texts):
        warn(f"There was no time to back-translate {len(texts) - len(outputs)} of {len(texts)} texts.")
    for text, output in zip(texts, outputs, strict=False):
        try:
            made.append(Example(parse_inputs(plan.dataset.columns, output), [text], SYNTHETIC_PLACE))
        except ValueError as error:
            faults.append(f"{shorten(output)!r}: {getattr(error, 'fault', str(error)).split('. ')[0].rstrip('.')}")
    if not made:
        fault = f"The reverse model wrote no usable inputs; the first is {faults[0]}."
        raise DataError(fault, "Give more pairs, or more epochs.")
    if faults:
        warn(f"Left out {len(faults)} of {len(outputs)} unpaired texts, for unusable inputs; the first is {faults[0]}.")
    inputs = format_inputs(plan.dataset.columns, made[0].inputs)
    note(f"  {shorten(made[0].references[0], 160)}\n  <- {shorten(inputs, 200)}")
    return Examples(made, measured={"reverse": stages, "back_translated": len(made), "left_out": len(faults)})


def _train_reverse(examples: Examples, context: RunContext) -> tuple[Runtime, list[dict[str, Any]]]:
    """Returns a model of the same method from the target to the inputs, and what its stages measured."""
    assert context.model and context.unpaired
    model, plan = context.model, context.plan
    columns, source = model.columns, model.spec.target
    target = columns.names[0] if len(columns.names) == 1 else "inputs_" if source == "inputs" else "inputs"

    def reverse_rows(some: Sequence[Example]) -> list[dict[str, str]]:
        pairs = ((example.inputs, text) for example in some for text in example.references)
        return [{source: text, target: format_inputs(columns, inputs)} for inputs, text in pairs if inputs]

    # The two limits swap places, unless the target's would then leave too little room for the other side.
    limit = plan.settings.max_target_tokens
    args = {key: value for key, value in plan.settings.explicit().items() if key not in (*TABLE_SETTINGS, *RULES)}
    args["max_source_tokens"] = limit if limit and limit <= model.lm.context // 2 else None
    args["max_target_tokens"] = plan.settings.max_source_tokens
    args |= {"for_facts": False, "ground": None, "teach": None}
    settings = TrainSettings.parse(args | {"target": target, "input": [f"{source}:text"], "valid_share": 0})
    settings = settings.for_other_tables().replace(as_is="all", media=None)  # The rows have been read already.
    train, valid = reverse_rows(examples.train), reverse_rows(examples.valid)
    dataset = read_dataset(train, valid or None, settings, overlap_known=True)
    options = model.method.options.replace(**dict.fromkeys(model.method_spec.named_columns))
    reverse_plan = make_plan(dataset, settings, options, plan.distributed, must_train=True)
    data = TrainingSet.of(reverse_plan)
    if context.round:
        rows = context.unpaired.sources
        pairs = zip(_generate(Runtime.of(model, distributed=plan.distributed), rows, plan.settings), rows, strict=True)
        made = [Example({source: text}, [format_inputs(columns, row)], SYNTHETIC_PLACE) for text, row in pairs if text]
        data = with_synthetic(data, Examples(made), reverse_plan)
    checkpointer = context.checkpointer.nested(f"reverse-{context.round + 1}")
    own = RunContext(reverse_plan, checkpointer, context.deadline.share(1 - OTHER_STAGE))
    reverse = build(reverse_plan, data.train)
    stages = run_stages(reverse, data, own, save_last=True)
    return Runtime.of(reverse, Running(), plan.distributed), stages


def format_inputs(columns: Columns, inputs: Inputs) -> str:
    """Returns the reverse model's target: a lone input as it is, and several as `name: value` lines."""
    cells = columns.all_to_text(inputs)
    return "\n".join(text if len(columns.names) == 1 else f"{name}: {text}" for name, text in cells.items())


def parse_inputs(columns: Columns, text: str) -> dict[str, Any]:
    """Undoes `format_inputs`. It raises ValueError if the text is not a row."""
    cells = {columns.names[0]: text}
    if len(columns.names) > 1:
        before, *parts = re.split(rf"^({'|'.join(map(re.escape, columns.names))}):", text, flags=re.MULTILINE)
        cells = {} if before.strip() else dict(zip(parts[::2], parts[1::2], strict=True))
    cells = {name: cell.strip() for name, cell in cells.items()}
    row = {spec.name: encoder.from_text(cells[spec.name]) for spec, encoder in columns if cells.get(spec.name)}
    if not row:
        raise ValueError("it names no input")
    return row


def _generate(runtime: Runtime, rows: Sequence[Inputs], settings: TrainSettings) -> list[str]:
    runtime.model.prepare(rows, runtime.distributed)
    search = {"temperature": 1.0} if settings.unpaired_search == "sample" else {"beams": settings.unpaired_beams}
    decoding = runtime.model.spec.decoding.without_rules()
    decoding = decoding.overridden(search | {"seed": settings.seed, "n": 1, "check": False})
    return [result.text.strip() for result in generate(runtime, rows, decoding)]
