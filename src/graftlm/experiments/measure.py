"""Scores texts that were written elsewhere, with no model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.cells import is_empty, to_text
from graftlm.core.console import note, warn
from graftlm.core.errors import GraftError
from graftlm.data.examples import Example, has_few_inputs
from graftlm.data.schema import choose_schema
from graftlm.data.table import Table
from graftlm.data.targets import target_texts
from graftlm.evaluation.faithfulness import metric_inputs, with_classifier
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.model.columns import Columns
from graftlm.model.parsing import open_table, origin_of, parse_rows, report_broken
from graftlm.training.dataset import column_specs

MANY_ROWS = 20


def measure_table(data: Any, output: str, names: Sequence[str], classifier: Any, settings: TrainSettings) -> Report:
    """Only the columns that `settings.input` names are inputs."""
    if needy := next((name for name in names if name in OF_LIKELIHOOD), None):
        raise GraftError(f"The metric {needy} needs a model. Drop it, or use `graftlm evaluate`.")
    table = open_table(data, settings, [settings.target or "", output])
    target, output = table.find(settings.target or ""), table.find(output)
    if target == output:
        raise GraftError(f"{target!r} is both the references and the outputs. Name two columns.")
    columns = Columns(column_specs(table, choose_schema(table, settings), settings) if settings.input else [])
    references = target_texts(table, target, settings.strip_html)
    parsed = parse_rows(
        table, columns, origin_of(table, settings), [index for index, own in enumerate(references) if own]
    )
    report_broken(parsed.broken, settings.skip_broken)
    if not parsed.rows:
        raise GraftError(f"No row of {table.name} has a reference in {target!r}. Name the column that has them.")
    if blank := [index for index, own in enumerate(references) if not own and not table.is_blank(index)]:
        note(f"Skipped {len(blank)} row(s) with a blank {target!r}; the first is {table.where(blank[0])}.")
    columns.fit(list(parsed.rows.values()))
    examples = [Example(row, references[index], table.where(index)) for index, row in parsed.rows.items()]
    texts = [_text(table, index, output) for index in parsed.rows]
    listed = any(isinstance(table.rows[index].get(target), list) for index in parsed.rows)
    few_inputs = _row_by_row(examples, texts, listed, bool(columns.names))
    if empty := [example.place for example, text in zip(examples, texts, strict=True) if not text]:
        warn(f"{len(empty)} output(s) are blank, and are scored as empty texts; the first is {empty[0]}.")
    if not few_inputs:  # rows with equal inputs and one output are references of one example
        merged: dict[tuple[str, str], Example] = {}
        for example, text in zip(examples, texts, strict=True):
            merged.setdefault((example.key, text), replace(example, references=[])).references.extend(
                example.references
            )
        examples, texts = list(merged.values()), [text for _, text in merged]
    given = with_classifier(metric_inputs(columns, examples, ""), classifier, columns, [target], settings)
    own = [example.references for example in examples]
    names = names or [name for name in default_metrics(given.kinds, few_inputs, own) if name not in OF_LIKELIHOOD]
    names = settle_metrics(names, given, classifier)
    report = Report(len(examples))
    report.judge(names, texts, own, given)
    for message in report["warnings"]:
        warn(message)
    return report


def _row_by_row(examples: Sequence[Example], texts: Sequence[str], listed: bool, has_inputs: bool) -> bool:
    """Whether rows with equal inputs are examples of their own. `listed` says that cells hold lists of references."""
    inputs, pairs = {own.key for own in examples}, set(zip((own.key for own in examples), texts, strict=True))
    if not has_inputs:
        if len(pairs) < len(texts):
            note(
                "Each row is scored on its own. "
                "If rows with one input are references of one output, name it with --input."
            )
        return True
    if not has_few_inputs(examples):
        return False
    # A handful of inputs, each with one output and a few rows, may be a few labels or a small table with references.
    if listed or len(pairs) > len(inputs) or len(examples) >= MANY_ROWS * len(inputs):
        return True
    note(
        f"The {len(examples)} rows are scored as the references of {len(inputs)} example(s), since equal inputs have "
        "equal outputs. To score each on its own, drop --input."
    )
    return False


def _text(table: Table, index: int, column: str) -> str:
    cell = table.rows[index].get(column)
    if isinstance(cell, list | tuple | dict) and cell:
        raise GraftError(f"{table.where(index, column)}: an output is one text, not several. Give a text in each cell.")
    try:
        return "" if is_empty(cell) else to_text(cell)
    except ValueError as error:
        raise GraftError(f"{table.where(index, column)}: {error}.") from None
