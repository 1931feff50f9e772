"""Gives verdicts on texts that were written anywhere. A model's folder may say what they must state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from graftlm.checking.verdict import Checker
from graftlm.config.settings import TrainSettings
from graftlm.constraints.rules import TextRules
from graftlm.constraints.scopes import rules_by_target
from graftlm.core.cells import Inputs, Origin
from graftlm.core.messages import GraftError, note, progress
from graftlm.core.result import Problem, verdict_cells, verdict_json
from graftlm.data.destination import Destination
from graftlm.data.fields import Field
from graftlm.data.schema import choose_schema, wanted_columns
from graftlm.data.shaping import open_table
from graftlm.data.table import Table, match_column
from graftlm.evaluation.pages.render import render, shown_inputs, write_page
from graftlm.experiments.measure import output_text
from graftlm.facts.alignment import style_of
from graftlm.facts.rows import RowFacts
from graftlm.inference.rows import check_columns
from graftlm.inference.table_job import free_names
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_rows, report_broken, with_quoted
from graftlm.model.spec import Spec
from graftlm.training.dataset import column_specs
from graftlm.training.facts import named_fields

PUNCTUATED = 0.7  # Texts to check may be cut off, so fewer than in training need to end with a mark.
GENERATED = r"(_generated)?(_\d+)?"  # `generate --out` adds these to the target's name.


@dataclass(frozen=True)
class Checked:
    index: int  # The row's index in its file.
    place: str
    row: Inputs
    text: str
    problems: list[Problem]

    def as_json(self) -> dict[str, Any]:
        return {"row": self.index, "text": self.text, **verdict_json(self.problems)}


def check_table(
    data: Any,
    spec: Spec | None,
    settings: TrainSettings,
    out: Path | None,
    report: Path | None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """`settings.target` is the column with the texts."""
    # Any column may support a text, even one that is constant or holds the text.
    reading = settings.replace(as_is=[*settings.as_is, "columns"])
    how = spec.recipe if spec else wanted_columns(settings, trains=False)
    table = open_table(data, reading, settings.targets, how, split="test")
    file, destination = table.source or table, out and Destination(table, out, overwrite)
    output = table.find(settings.targets[0] if len(settings.targets) == 1 else "")
    columns = _model_columns(table, output, spec, settings) if spec else _table_columns(table, output, settings)
    rows, broken = parse_rows(table, columns, Origin(table.folder, settings.download), range(len(table.rows)))
    report_broken(broken, settings.skip_broken)
    texts = {index: output_text(table, index, output) for index in rows}
    rules = _rules(spec, output) if spec else TextRules(Field(name=output))
    rows, spec = (
        with_quoted(table, columns, rows, rules.cells),
        spec and spec.replace(lexicon=spec.lexicon_of(rules.field.name)),
    )
    checker = _checker(columns, list(rows.values()), list(texts.values()), spec, settings)
    names = [free_names(table, f"{output}_{part}", 1)[0] for part in ("verdict", "problems")]
    if destination:
        destination.try_out({})
    checked = []
    with progress("Checking", len(rows)) as advance:
        for index, row in rows.items():
            problems = rules.for_row(columns.named_cells(row, rules.cells)).broken(texts[index], is_foreign=True)
            problems += columns.problems(checker, row, texts[index])
            checked.append(Checked(table.number(index) - 1, table.where(index), row, texts[index], problems))
            advance()
    if destination:
        cells = {item.index: verdict_cells(item.problems) for item in checked}
        values = [cells.get(index, [None, None]) for index in range(file.length)]
        path = destination.write({name: [pair[part] for pair in values] for part, name in enumerate(names)})
        note(f"Wrote {path}, with the verdicts in {names[0]!r} and {names[1]!r}.")
    if report:
        kinds = Counter(kind for item in checked for kind in {problem.kind for problem in item.problems})
        shown = {"items": checked, "kinds": kinds.most_common(), "cells": lambda row: shown_inputs(columns, row)}
        write_page(report, render("experiments/check.html", output=output, **shown))
    return [item.as_json() for item in checked]


def _rules(spec: Spec, output: str) -> TextRules:
    """Returns the stored rules of the target that `output` is named after, or else of the first that is a text."""
    rules, texts = (
        rules_by_target(spec.decoding, spec.targets, spec.punctuated),
        [f.name for f in spec.targets if f.kind == "text"],
    )
    name = match_column(output, list(rules)) or match_column(regex.sub(rf"{GENERATED}\Z", "", output), list(rules))
    if (name := name or next(iter(texts), None)) not in texts:
        raise GraftError(f"check is for texts, and {output!r} is no text of the model. Use `graftlm evaluate`.")
    return rules[name or ""]


def _model_columns(table: Table, output: str, spec: Spec, settings: TrainSettings) -> Columns:
    if settings.input or settings.ignore:
        raise GraftError("With --model, the inputs are the model's. Drop --input and --ignore, or --model.")
    columns = Columns(spec.columns)
    columns.judges = spec.judges
    if match_column(output, columns.names):
        raise GraftError(f"{output!r} is an input of the model. Give --output the column with the texts.")
    check_columns(table, columns, [*spec.other_columns, output, *_other_texts(table, output)])
    return columns


def _table_columns(table: Table, output: str, settings: TrainSettings) -> Columns:
    others = [] if settings.input else _other_texts(table, output)
    schema = choose_schema(table, settings.replace(ignore=[*settings.ignore, *others]))
    if not settings.input:
        note(f"Checking against {', '.join(map(repr, schema.inputs))}. --input names other columns.")
    return Columns(column_specs(table, schema, settings))


def _other_texts(table: Table, output: str) -> list[str]:
    """Returns the row's other texts and any earlier verdicts. They repeat a text's claims, and are no evidence."""
    target = regex.escape(regex.sub(rf"{GENERATED}\Z", "", output))
    pattern = rf"{target}{GENERATED}(_(verdict|problems|unsupported)(_\d+)?)?"
    return [name for name in table.columns if name != output and regex.fullmatch(pattern, name)]


def _checker(
    columns: Columns, rows: Sequence[Inputs], texts: Sequence[str], spec: Spec | None, settings: TrainSettings
) -> Checker:
    facts = [RowFacts.of(columns.all_to_text(row)) for row in rows]
    if spec is None:
        columns.fit(rows)
    lexicon = spec.lexicon_or_default if spec else style_of(facts, [text for text in texts if text], PUNCTUATED)
    if settings.must_state:
        lexicon = lexicon.replace(must_state=named_fields(settings.must_state, facts, columns.names))
    return columns.checker(lexicon, spec.background if spec else "")
