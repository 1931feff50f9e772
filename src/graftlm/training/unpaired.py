"""The rows of `--unpaired`: texts without inputs, and inputs without texts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.cells import Inputs, is_empty
from graftlm.core.console import note, warn
from graftlm.core.errors import GraftError
from graftlm.data.readers.text import read_lines
from graftlm.data.table import match_column
from graftlm.data.targets import target_texts
from graftlm.methods.base import MethodSpec
from graftlm.model.parsing import open_table, origin_of, parse_rows, report_broken
from graftlm.training.dataset import Dataset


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
