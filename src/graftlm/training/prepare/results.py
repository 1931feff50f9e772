"""A preparation's result as JSON, and back.

Whatever the preparation was given is stored as its place among those things. So pictures and arrays need no JSON, and a
stopped run's folder does not spell out the table.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graftlm.core.errors import DataError
from graftlm.tables.examples import Example, rows_digest
from graftlm.training.plan import Plan
from graftlm.training.prepare.base import Examples, Preparation, RunContext, TrainingSet

SAME_AS = "same_as_row"  # A stored cell with this key is that of a row which the preparation was given.
_WORDS = re.compile(r"\w+|\W+")


def result_of(step: Preparation, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    given, rows, pieces = _given(step, data, context.plan)
    row_places = {id(row.inputs): place for place, row in enumerate(rows)}
    cell_places = {(name, id(cell)): {SAME_AS: at} for at, row in enumerate(rows) for name, cell in row.inputs.items()}
    places = {piece: place for place, piece in enumerate(pieces)}

    def text_of(text: str) -> list[int | str]:
        return [places[text]] if text in places else [places.get(word, word) for word in _WORDS.findall(text)]

    def stored(example: Example) -> dict[str, Any]:
        cells = {name: cell_places.get((name, id(cell)), cell) for name, cell in example.inputs.items()}
        carried = {name: text_of(text) for name, text in example.carried.items()}
        texts = {"references": list(map(text_of, example.references)), "carried": carried}
        return {"inputs": row_places.get(id(example.inputs), cells), "place": example.place, **texts}

    made = step.make(given, context)
    train = [stored(example) for example in made.train if example.references]
    examples = {"train": train, "valid": list(map(stored, made.valid)), "given": rows_digest(rows)}
    return context.plan.distributed.on_main_process(lambda: {**made.measured, "examples": examples})


def with_result(step: Preparation, result: Mapping[str, Any], data: TrainingSet, plan: Plan) -> TrainingSet:
    """Every run reads a result from its stored form, so a resumed run trains on just what the first did."""
    _, rows, pieces = _given(step, data, plan)
    if result["examples"].get("given") not in (None, rows_digest(rows)):
        fix = "To resume, give the rows and the judge that it had. To start again, use --overwrite instead of --resume."
        raise DataError("The run prepared its examples from other rows than these.", fix)

    def text_of(stored: list[int | str]) -> str:
        return "".join(pieces[piece] if isinstance(piece, int) else piece for piece in stored)

    def cell_of(name: str, stored: Any) -> Any:
        return rows[stored[SAME_AS]].inputs[name] if isinstance(stored, dict) and SAME_AS in stored else stored

    def restored(stored: Mapping[str, Any]) -> Example:
        cells = stored["inputs"]
        inputs = rows[cells].inputs if isinstance(cells, int) else {name: cell_of(name, cells[name]) for name in cells}
        carried = {name: text_of(text) for name, text in stored.get("carried", {}).items()}
        return Example(inputs, list(map(text_of, stored["references"])), stored["place"], carried=carried)

    train, valid = (list(map(restored, result["examples"][part] or ())) for part in ("train", "valid"))
    measured = {key: value for key, value in result.items() if key != "examples"}
    data = replace(data, measured={**data.measured, **measured})
    return step.training_set(data, Examples(train, valid, measured), plan)


def _given(step: Preparation, data: TrainingSet, plan: Plan) -> tuple[Examples, list[Example], list[str]]:
    """Returns what the preparation gets, all the examples in that, and their texts and words."""
    unwritten = plan.dataset.unwritten if step.unwritten else []
    plan.dataset.columns.prepare_text([example.inputs for example in unwritten])
    given = replace(data.examples, train=[*data.train.examples, *unwritten])
    rows = [*given.train, *given.valid]
    cells = (cell for row in rows for cell in (*row.references, *row.carried.values(), *row.inputs.values()))
    texts = [cell for cell in cells if isinstance(cell, str)]
    return given, rows, [*texts, *dict.fromkeys(word for text in texts for word in _WORDS.findall(text))]
