"""Back-translation (Sennrich et al. 2016): a reverse model generates inputs for texts that have none."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graftlm.config.rules import RULES
from graftlm.config.settings import Running, TrainSettings
from graftlm.core.cells import SYNTHETIC, Inputs, Origin, is_empty
from graftlm.core.errors import GraftError
from graftlm.core.messages import note, shorten, warn
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft
from graftlm.model.parsing import parse_rows, report_broken
from graftlm.model.preprocessor import TokenizedExample
from graftlm.tables.examples import Example
from graftlm.tables.io.readers import read_lines
from graftlm.tables.shaping import open_table
from graftlm.tables.table import match_column
from graftlm.tables.values.texts import target_texts
from graftlm.training.dataset import read_dataset
from graftlm.training.plan import Plan, make_plan
from graftlm.training.tokens import TokenizedDataset

# These settings describe the user's table, so the reverse model does not take them over.
TABLE_SETTINGS = ("kind", "ignore", "group", "columns", "prompt", "decoding", "strip_html", "from_", "must_state")


@dataclass(frozen=True)
class Unpaired:
    """The rows of `--unpaired`: texts without inputs, and inputs without texts."""

    texts: list[str]
    sources: list[Inputs]


def read_unpaired(data: Any, plan: Plan) -> Unpaired | None:
    dataset, settings = plan.dataset, plan.settings
    if data is None:
        if stray := next((key for key in settings.model_fields_set if key.startswith("unpaired_")), None):
            raise GraftError(f"The setting {stray!r} is for back-translation. Give --unpaired FILE, or drop it.")
        return None
    if not dataset.codec.is_bare:
        raise GraftError("Back-translation is for one target that is a text. Drop --unpaired, or the other targets.")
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
        raise GraftError(f"{table.name} has no text in {target!r} to back-translate. Give texts that lack inputs.")
    if settings.unpaired_rounds > 1 and not sources:
        raise GraftError(
            f"unpaired_rounds={settings.unpaired_rounds} also trains the reverse model on inputs that lack a text, and "
            f"{table.name} has none. Add rows with inputs and a blank {target!r}, or drop the setting."
        )
    if sources and settings.unpaired_rounds == 1:
        note(f"{table.name}: {len(sources)} row(s) have inputs and no text. Only unpaired_rounds above 1 uses them.")
    return Unpaired(texts, sources)


def _check_reversible(plan: Plan) -> None:
    if not plan.method_spec.trains:
        raise GraftError(f"--method {plan.spec.method} trains nothing, so it has no use for --unpaired.")
    for spec, encoder in plan.dataset.columns:
        if not encoder.has_text_form:
            raise GraftError(
                f"--unpaired has a reverse model write the inputs as text, which the {spec.kind} column {spec.name!r} "
                "is not. Drop the flag, or --ignore the column."
            )
    if plan.settings.unpaired_tag and not any(encoder.reads for _, encoder in plan.dataset.columns):
        raise GraftError("The tag of synthetic rows is a token, and no input is read. Add --set unpaired_tag=false.")


@dataclass(frozen=True)
class BackTranslate:
    """A stage: trains a reverse model of the same method, from the target to the inputs, and runs it on the texts."""

    round: int
    unpaired: Unpaired

    def __str__(self) -> str:
        return "train the reverse model, and back-translate"

    def plan_reverse(self, model: Graft, plan: Plan) -> Plan:
        columns, source = model.columns, model.spec.target
        target = columns.names[0] if len(columns.names) == 1 else "inputs" + "_" * (source == "inputs")

        def reverse_rows(items: Sequence[TokenizedExample]) -> list[dict[str, str]]:
            pairs = ((item.example.inputs, text) for item in items for text in item.example.references)
            return [{source: text, target: format_inputs(columns, inputs)} for inputs, text in pairs if inputs]

        # The two limits swap places, unless the target's would then leave too little room for the other side.
        limit = plan.settings.max_target_tokens
        args = {key: value for key, value in plan.settings.explicit().items() if key not in (*TABLE_SETTINGS, *RULES)}
        args["max_source_tokens"] = limit if limit and limit <= model.lm.context // 2 else None
        args["max_target_tokens"] = plan.settings.max_source_tokens
        args |= {"for_facts": False, "ground": None, "teach": None}
        settings = TrainSettings.parse(args | {"target": target, "input": [f"{source}:text"], "valid_share": 0})
        settings = settings.for_other_tables().replace(as_is="all", media=None)  # The rows have been read already.
        dataset = read_dataset(reverse_rows(plan.train), reverse_rows(plan.valid) or None, settings, overlap_known=True)
        options = model.method.options.replace(**dict.fromkeys(model.method_spec.named_columns))
        reverse_plan = make_plan(dataset, settings, options, plan.distributed)
        if not self.round:
            return reverse_plan
        rows = self.unpaired.sources
        pairs = zip(_generate(Runtime.of(model, distributed=plan.distributed), rows, plan.settings), rows, strict=True)
        synthetic = [({source: text}, format_inputs(columns, row)) for text, row in pairs if text]
        return with_synthetic(reverse_plan, synthetic)

    def back_translate(self, reverse: Graft, plan: Plan) -> dict[str, Any]:
        columns, texts, pairs, faults = plan.dataset.columns, self.unpaired.texts, [], []
        runtime = Runtime.of(reverse, Running(), plan.distributed)
        chunks = plan.deadline.chunks([{plan.spec.target: text} for text in texts], 8)
        outputs = [output for chunk in chunks for output in _generate(runtime, chunk, plan.settings)]
        if len(outputs) < len(texts):
            warn(f"There was no time to back-translate {len(texts) - len(outputs)} of {len(texts)} texts.")
            texts = texts[: len(outputs)]
        for text, output in zip(texts, outputs, strict=True):
            try:
                pairs.append((parse_inputs(columns, output), text))
            except ValueError as error:
                faults.append(f"{shorten(output)!r}: {str(error).split('. ')[0]}")
        if not pairs:
            advice = "Give more pairs, or more epochs."
            raise GraftError(f"The reverse model wrote no usable inputs; the first is {faults[0]}. {advice}")
        if faults:
            count = f"{len(faults)} of {len(texts)}"
            warn(f"Left out {count} unpaired texts, for unusable inputs; the first is {faults[0]}.")
        note(f"  {shorten(pairs[0][1], 160)}\n  <- {shorten(format_inputs(columns, pairs[0][0]), 200)}")
        return {"back_translated": len(pairs), "left_out": len(faults), "pairs": pairs}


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


def with_synthetic(plan: Plan, pairs: Sequence[tuple[Inputs, str]]) -> Plan:
    """Returns a plan that trains on the real rows, repeated, and on these synthetic pairs."""
    if not pairs:
        return plan
    tag = {SYNTHETIC: True} if plan.settings.unpaired_tag else {}
    examples = [Example({**row, **tag}, [text], "a back-translated row") for row, text in pairs]
    synthetic = TokenizedDataset.in_memory(plan.train.preprocessor, examples)
    synthetic.preprocessor.report_cuts(synthetic.cut())
    real = len(plan.train.target_lengths)
    repeats = plan.settings.unpaired_upsample or max(1, round(len(pairs) / real))
    plan = replace(plan, train=TokenizedDataset.concatenate([plan.train] * repeats + [synthetic]))
    note(f"{real} real pairs, {repeats} time(s) each, and {len(pairs)} synthetic ones; {plan.schedule.steps} steps")
    return plan


def _generate(runtime: Runtime, rows: Sequence[Inputs], settings: TrainSettings) -> list[str]:
    runtime.model.prepare(rows, runtime.distributed)
    search = {"temperature": 1.0} if settings.unpaired_search == "sample" else {"beams": settings.unpaired_beams}
    decoding = runtime.model.spec.decoding.without_rules()
    decoding = decoding.overridden(search | {"seed": settings.seed, "n": 1, "check": False})
    return [result.text.strip() for result in generate(runtime, rows, decoding)]
