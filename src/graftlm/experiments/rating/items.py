"""The texts to rate, and the order in which each rater gets them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.console import note
from graftlm.core.errors import GraftError
from graftlm.data.schema import choose_schema
from graftlm.data.targets import target_texts
from graftlm.model.columns import Columns
from graftlm.model.parsing import open_table, origin_of, parse_rows, report_broken
from graftlm.training.dataset import column_specs


@dataclass(frozen=True)
class Item:
    key: str  # of its inputs and text. Systems that wrote the same share one rating.
    inputs: Inputs
    text: str
    systems: Counter[str]  # the rows in which each wrote it


def read_items(data: Any, outputs: Sequence[str], settings: TrainSettings) -> tuple[list[Item], Columns]:
    """Of a cell with several texts, such as references, the first is rated."""
    table = open_table(data, settings, outputs)
    systems = list(dict.fromkeys(map(table.find, outputs)))
    named = settings.replace(target=systems[0], ignore=systems[1:])
    columns = Columns(column_specs(table, choose_schema(table, named), named) if settings.input else [])
    texts = {system: target_texts(table, system, strip=False) for system in systems}
    parsed = parse_rows(
        table, columns, origin_of(table, settings), [i for i in range(len(table.rows)) if not table.is_blank(i)]
    )
    report_broken(parsed.broken, settings.skip_broken)
    whole = {index: row for index, row in parsed.rows.items() if all(own[index] for own in texts.values())}
    if partial := [index for index in parsed.rows if index not in whole]:
        note(f"Left out {len(partial)} row(s) that lack some system's text; the first is {table.where(partial[0])}.")
    if not whole:
        raise GraftError(f"No row of {table.name} has a text in each of {', '.join(systems)}. Check --output.")
    items: dict[str, Item] = {}
    for index, row in whole.items():
        for system, own in texts.items():
            key = fingerprint([row, own[index][0]])
            item = items.setdefault(key, Item(key, row, own[index][0], Counter()))
            item.systems[system] += 1
    return list(items.values()), columns


def order_for(rater: str, items: Sequence[Item]) -> list[Item]:
    return random.Random(rater).sample(sorted(items, key=lambda item: item.key), len(items))
