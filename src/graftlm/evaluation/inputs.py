"""The inputs' side of an evaluation, and the classifier that judges labels."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.checking.claims import Claims
from graftlm.config.training import Reading
from graftlm.core.paths import user_path
from graftlm.data.examples import Example
from graftlm.data.readers.formats import named_format
from graftlm.data.table import match_column
from graftlm.evaluation.faithfulness import MetricInputs
from graftlm.model.columns import Columns
from graftlm.model.parsing import open_table, parse_examples


def metric_inputs(columns: Columns, examples: Sequence[Example], prompt: str) -> MetricInputs:
    kinds = {spec.name: spec.kind for spec, _ in columns}
    return MetricInputs(
        [columns.all_to_text(example.inputs) for example in examples], kinds, Claims(columns.labels, prompt)
    )


def with_classifier(
    given: MetricInputs, classifier: Any, columns: Columns, targets: Sequence[str], reading: Reading
) -> MetricInputs:
    """`classifier` is a table of real texts with their labels, or a model's name or folder.

    The texts are in the first of `targets` that the table has.
    """
    if classifier is None:
        return given
    if isinstance(classifier, str | os.PathLike) and not (
        named_format(Path(classifier)) or user_path(classifier).is_file()
    ):
        return replace(given, classifier=str(user_path(classifier) if user_path(classifier).is_dir() else classifier))
    table = open_table(classifier, reading, targets)
    target = next((name for name in targets if match_column(name, table.columns)), targets[0])
    labels = Columns([spec for spec in columns.specs() if spec.kind == "label"])
    labelled = parse_examples(table, labels, reading, target, strip=False)
    labelled.report(table, target, reading.skip_broken)
    return replace(given, labelled=[(own.inputs, text) for own in labelled.examples for text in own.references])
