"""Scores texts that were written elsewhere, with no model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from graftlm.checking.check import output_text, table_columns
from graftlm.checking.outside_texts import standard_of
from graftlm.checking.tables import target_column
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Origin
from graftlm.core.errors import DataError
from graftlm.core.messages import note, quiet, warn
from graftlm.core.result import Assessment
from graftlm.evaluation.faithfulness import MOST_BY_DEFAULT, metric_inputs, with_classifier
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.model.column_specs import column_specs
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_examples, parse_rows
from graftlm.tables.examples import Example, has_few_inputs
from graftlm.tables.schema.inputs import choose_schema
from graftlm.tables.table import Table

MANY_ROWS = 20  # With this many rows for each distinct input, the inputs are labels and the rows are examples.


def measure_table(table: Table, output: str, names: Sequence[str], classifier: Any, settings: TrainSettings) -> Report:
    """Scores the column `output` by the metrics `names`. Only the columns in `settings.input` count as inputs."""
    target, output = target_column(table, settings), table.find(output)
    columns = Columns(column_specs(table, choose_schema(table, settings), settings) if settings.input else [])
    parsed = parse_examples(table, columns, settings, target, settings.strip_html)
    if not parsed.examples and not parsed.broken:
        raise DataError(f"No row of {table.name} has a reference in {target!r}.", "Name the column that has them.")
    parsed.report(table, target, settings.skip_broken)
    examples, index_of = list(parsed.examples), {table.where(index): index for index in range(len(table.rows))}
    columns.fit([example.inputs for example in examples])
    texts = [output_text(table, index_of[example.place], output) for example in examples]
    listed = any(isinstance(table.rows[index_of[example.place]].get(target), list) for example in examples)
    few_inputs = _row_by_row(examples, texts, listed, bool(columns.names))
    if empty := [example.place for example, text in zip(examples, texts, strict=True) if not text]:
        warn(f"{len(empty)} output(s) are blank, and are scored as empty texts; the first is {empty[0]}.")
    if not few_inputs:  # Rows with equal inputs and equal outputs are the references of one example.
        merged: dict[tuple[str, str], Example] = {}
        for example, text in zip(examples, texts, strict=True):
            first = merged.setdefault((example.key, text), replace(example, references=[]))
            first.references.extend(example.references)
        examples, texts = list(merged.values()), [text for _, text in merged]
    references, places = [each.references for each in examples], [index_of[each.place] for each in examples]

    @cache
    def standard() -> Callable[[int, str], Assessment]:
        """The judge reads the cells as `check` gives them. Whatever is wrong with them has been reported already."""
        with quiet(warnings_too=True):
            typed = table_columns(table, output, settings, ())
            rows = parse_rows(table, typed, Origin(table.folder, settings.download), places)[0]
        typed.fit(list(rows.values()))
        return standard_of(typed, [rows[place] for place in places], references, settings, {})

    inputs = with_classifier(metric_inputs(columns, examples), classifier, columns, [target], settings)
    most = None if names else MOST_BY_DEFAULT
    inputs = replace(inputs, assess=lambda index, text: standard()(index, text), most_assessed=most)
    usual = [name for name in default_metrics(inputs.kinds, few_inputs, references) if name not in OF_LIKELIHOOD]
    report = Report(len(examples))
    report.judge(settle_metrics(names or usual, inputs, classifier), texts, references, inputs)
    for message in report["warnings"]:
        warn(message)
    return report


def _row_by_row(examples: Sequence[Example], texts: Sequence[str], listed: bool, has_inputs: bool) -> bool:
    """Returns whether rows with equal inputs are separate examples. `listed` is true if cells hold lists of texts."""
    keys = [example.key for example in examples]
    inputs, pairs = set(keys), set(zip(keys, texts, strict=True))
    if not has_inputs:
        if len(pairs) < len(texts):
            advice = "If rows with one input are references of one output, name it with --input."
            note(f"Each row is scored on its own. {advice}")
        return True
    if not has_few_inputs(len(examples), len(inputs)):
        return False
    # A handful of inputs, each with one output and a few rows, may be a few labels or a small table with references.
    if listed or len(pairs) > len(inputs) or len(examples) >= MANY_ROWS * len(inputs):
        return True
    note(
        f"The {len(examples)} rows are scored as the references of {len(inputs)} example(s), since equal inputs have "
        "equal outputs. To score each on its own, drop --input."
    )
    return False
