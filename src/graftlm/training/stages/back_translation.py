"""Back-translation (Sennrich et al. 2016): a reverse model generates inputs for texts that have none."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graftlm.config.running import Running
from graftlm.config.training import TrainSettings
from graftlm.core.cells import SYNTHETIC, Inputs, is_empty
from graftlm.core.console import note, shorten, warn
from graftlm.core.distributed import team
from graftlm.core.errors import GraftError
from graftlm.data.examples import Example
from graftlm.data.readers.text import read_lines
from graftlm.data.table import match_column
from graftlm.data.targets import target_texts
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import generate
from graftlm.methods.base import MethodSpec
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft
from graftlm.model.parsing import open_table, origin_of, parse_rows, report_broken
from graftlm.model.preprocessor import TokenizedExample
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.tokens import Tokens


@dataclass(frozen=True)
class Unpaired:
    texts: list[str]
    sources: list[Inputs]


def read_unpaired(data: Any, dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec) -> Unpaired | None:
    if data is None:
        if stray := next((key for key in settings.model_fields_set if key.startswith("unpaired_")), None):
            raise GraftError(f"The setting {stray!r} is for back-translation. Give --unpaired FILE, or drop it.")
        return None
    _check(dataset, settings, method_spec)
    target = dataset.schema.target
    if isinstance(data, str | os.PathLike) and ".txt" in Path(data).suffixes[-2:]:
        table = read_lines(Path(data), target, settings.encoding)
        for message in table.notes:
            note(message)
    else:
        plain = isinstance(data, list | tuple) and all(isinstance(item, str) for item in data)
        table = open_table([{target: text} for text in data] if plain else data, settings, [target])
    own = target_texts(table, table.find(target), settings.strip_html)
    parsed = parse_rows(
        table, dataset.columns, origin_of(table, settings), [index for index, texts in enumerate(own) if not texts]
    )
    report_broken(parsed.broken, settings.skip_broken)
    sources = [row for row in parsed.rows.values() if row]
    inputs = [found for name in dataset.columns.names if (found := match_column(name, table.columns))]
    if paired := [i for i, row in enumerate(table.rows) if own[i] and not all(is_empty(row.get(n)) for n in inputs)]:
        warn(
            f"{len(paired)} unpaired row(s) have both inputs and a text; the first is {table.where(paired[0])}. "
            "Only the text is used. Real pairs belong in the training table."
        )
    held = {text for example in dataset.valid for text in example.references}
    texts = [text for row in own for text in row if text not in held]
    if leaked := sum(map(len, own)) - len(texts):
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


def _check(dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec) -> None:
    if not method_spec.trains:
        raise GraftError(f"--method {settings.method} trains nothing, so it has no use for --unpaired.")
    for spec, encoder in dataset.columns:
        if not encoder.has_text_form:
            raise GraftError(
                f"--unpaired has a reverse model write the inputs as text, which the {spec.kind} column {spec.name!r} "
                "is not. Drop the flag, or --ignore the column."
            )
    if settings.unpaired_tag and not any(encoder.reads for _, encoder in dataset.columns):
        raise GraftError("The tag of synthetic rows is a token, and no input is read. Add --set unpaired_tag=false.")


Pairs = Sequence[tuple[Inputs, str]]


@dataclass(frozen=True)
class BackTranslate:
    round: int
    unpaired: Unpaired

    def __str__(self) -> str:
        return "train the reverse model, and back-translate"


def spell_inputs(columns: Columns, inputs: Inputs) -> str:
    """What the reverse model writes: a lone input as it is, and several as `name: value` lines."""
    cells = columns.all_to_text(inputs)
    return "\n".join(text if len(columns.names) == 1 else f"{name}: {text}" for name, text in cells.items())


def read_inputs(columns: Columns, text: str) -> dict[str, Any]:
    """The inverse of `spell_inputs`. It raises ValueError for a text that spells no row."""
    cells = {columns.names[0]: text}
    if len(columns.names) > 1:
        before, *parts = re.split(rf"^({'|'.join(map(re.escape, columns.names))}):", text, flags=re.MULTILINE)
        cells = {} if before.strip() else dict(zip(parts[::2], parts[1::2], strict=True))
    row = {
        spec.name: encoder.from_text(cell) for spec, encoder in columns if (cell := cells.get(spec.name, "").strip())
    }
    if not row:
        raise ValueError("it names no input")
    return row


def with_synthetic(plan: Plan, pairs: Pairs, settings: TrainSettings) -> Plan:
    """The real rows, repeated, and the synthetic ones."""
    if not pairs:
        return plan
    tag = {SYNTHETIC: True} if settings.unpaired_tag else {}
    synthetic = [Example({**row, **tag}, [text], "a back-translated row") for row, text in pairs]
    plan.preprocessor.report_cuts(map(plan.preprocessor.example, synthetic))
    real = len(plan.train.target_lengths)
    repeats = settings.unpaired_upsample or max(1, round(len(synthetic) / real))
    schedule = plan.schedule_for(repeats * real + len(synthetic))
    note(f"{real} real pairs, {repeats} time(s) each, and {len(synthetic)} synthetic ones; {schedule.steps} steps")
    train = Tokens.held(plan.preprocessor, list(plan.train.examples) * repeats + synthetic)
    return replace(plan, train=train, schedule=schedule)


def make_reverse(
    model: Graft, stage: BackTranslate, plan: Plan, settings: TrainSettings
) -> tuple[Graft, Plan, TrainSettings]:
    """An untrained model of the same method, from the target to the inputs."""
    columns, given = model.columns, model.spec.target
    written = columns.names[0] if len(columns.names) == 1 else "inputs" + "_" * (given == "inputs")

    def turned(spelled: Sequence[TokenizedExample]) -> list[dict[str, str]]:
        examples = [item.example for item in spelled if item.example.inputs]
        return [
            {given: text, written: spell_inputs(columns, own.inputs)} for own in examples for text in own.references
        ]

    longest = settings.max_target_tokens  # a limit that leaves no room for the other side gives way to the default
    fits = longest is not None and longest <= model.lm.context // 2
    limits = {"max_source_tokens": longest if fits else None, "max_target_tokens": settings.max_source_tokens}
    kept = {key: value for key, value in settings.given().items() if key not in _OF_THE_TABLE}
    own = TrainSettings.parse(kept | limits | {"target": written, "input": [f"{given}:text"], "valid_share": 0})
    dataset = read_dataset(turned(plan.train), turned(plan.valid) or None, own, overlap_known=True)
    own_plan = make_plan(dataset, own, model.method.options.replace(**dict.fromkeys(model.method_spec.named_columns)))
    if stage.round:
        texts = _generate(Runtime.of(model, distributed=team()), stage.unpaired.sources, settings)
        pairs = zip(texts, stage.unpaired.sources, strict=True)
        own_plan = with_synthetic(own_plan, [({given: t}, spell_inputs(columns, row)) for t, row in pairs if t], own)
    return build(dataset, own_plan, own, model.device), own_plan, own


_OF_THE_TABLE = ("kind", "ignore", "group", "columns", "prompt", "decoding", "strip_html", "from_")


def back_translate(reverse: Graft, model: Graft, stage: BackTranslate, settings: TrainSettings) -> dict[str, Any]:
    texts, pairs, faults = stage.unpaired.texts, [], []
    rows = [{model.spec.target: text} for text in texts]
    for text, written in zip(texts, _generate(Runtime.of(reverse, Running(), team()), rows, settings), strict=True):
        try:
            pairs.append((read_inputs(model.columns, written), text))
        except ValueError as error:
            faults.append(f"{shorten(written)!r}: {str(error).split('. ')[0]}")
    if not pairs:
        raise GraftError(
            f"The reverse model wrote no usable inputs; the first is {faults[0]}. Give more pairs, or more epochs."
        )
    if faults:
        warn(f"Left out {len(faults)} of {len(texts)} unpaired texts, for unusable inputs; the first is {faults[0]}.")
    note(f"  {shorten(pairs[0][1], 160)}\n  <- {shorten(spell_inputs(model.columns, pairs[0][0]), 200)}")
    return {"back_translated": len(pairs), "left_out": len(faults), "pairs": pairs}


def _generate(runtime: Runtime, rows: Sequence[Inputs], settings: TrainSettings) -> list[str]:
    runtime.model.columns.prepare(rows, runtime.distributed)
    search = {"temperature": 1.0} if settings.unpaired_search == "sample" else {"beams": settings.unpaired_beams}
    decoding = runtime.model.spec.decoding.overridden(search | {"seed": settings.seed, "n": 1, "check": False})
    return [result.text.strip() for result in generate(runtime, rows, decoding)]
