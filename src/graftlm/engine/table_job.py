"""Generates the text of a table's rows a batch at a time, and writes the table with that text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import Inputs
from graftlm.core.messages import note, progress, warn
from graftlm.core.result import VERDICT_COLUMNS, Assessment, Result
from graftlm.core.views import CHUNK_ROWS, DiskList, View, mapped
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.engine.journal import Journal
from graftlm.engine.rows import read_rows
from graftlm.model.parsing import field_texts
from graftlm.model.spec import Spec
from graftlm.tables.io.destination import Destination
from graftlm.tables.io.formats.base import Output
from graftlm.tables.shaping import as_in_file
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.texts import is_only_markup

USUAL_TEXT_BYTES = 200


def generate_table(
    runtime: Runtime,
    table: Table,
    reading: Reading,
    decoding: Decoding,
    out: Path | None,
    only_missing: bool,
    resume: bool,
    first_row: int | None = None,
    overwrite: bool = False,
) -> Iterator[Result]:
    """Yields the results in order. Every row is checked first, and the last batch comes once `out` is written.

    If the table is a piece of a larger one, `first_row` is its place there, by which its rows are numbered and seeded.
    """
    distributed, file, is_plain_text = runtime.distributed, table.source or table, runtime.model.spec.strip_html
    destination: Destination  # Only the main process has one.

    def open_destination(path: Path) -> None:
        nonlocal destination
        destination = Destination(table, path, overwrite, is_plain_text)

    def write(columns: Mapping[str, Sequence[Any]]) -> None:
        path, filled = destination.write(columns), ", ".join(map(repr, names))
        note(f"Wrote {path}, with text in {filled} for {len(rows)} of {file.length} rows.")
        if new.is_checked:
            note(f"{len(rows) - new.reviews} of {len(rows)} texts pass, and {new.reviews} need a review.")

    if out:
        distributed.on_main_process(partial(open_destination, out))
    indices, rows = _select_rows(runtime, table, reading, decoding, only_missing, bool(out) or first_row is not None)
    new = _NewColumns(table, runtime.model.spec, decoding, only_missing, first_row)
    names = new.names
    if out:
        trial = {names[0]: _spread(View(len(rows), lambda _: "x"), indices, file.length)}
        text_bytes = len(rows) * decoding.n * min(2 * decoding.max_new_tokens, USUAL_TEXT_BYTES)
        distributed.on_main_process(lambda: destination.try_out(trial, text_bytes))
    journal = Journal(out, runtime, resume, indices) if out else None
    finished = journal.report_finished(_batches(indices, rows), decoding) if journal else 0

    new_cells: Any = DiskList() if table.is_large else []
    results: list[Result] = []
    share = (len(rows) - finished) // distributed.world_size
    with progress("Writing", share) if table.is_large else nullcontext():
        for batch in _batches(indices, rows):
            yield from results
            places = [index + (first_row or 0) for index in batch]
            results = generate(runtime, list(batch.values()), decoding, places, journal)
            if out and not distributed.rank:
                new_cells.extend(map(new.cells, results))
    if out and journal:
        values = {name: mapped(new_cells, methodcaller("get", name)) for name in names + new.checks}
        columns = {name: _spread(cells, indices, file.length) for name, cells in values.items()}
        distributed.on_main_process(partial(write, columns))
        journal.remove()
    yield from results


class Cells(list[Any]):
    """A column of a table."""

    has_numbers = False  # Whether it holds numbers, even if this part of it has none.


def new_columns(
    table: Table,
    spec: Spec,
    decoding: Decoding,
    only_missing: bool,
    results: Sequence[Result],
    first_row: int | None = None,
) -> dict[str, Cells]:
    """Returns the whole columns that these results would add or fill in the table's file.

    All pieces of a larger table must get the same, so with `first_row`, any rule gives the columns of the verdicts.
    """
    file, new = table.source or table, _NewColumns(table, spec, decoding, only_missing, first_row)
    new.has_problems = first_row is not None and bool(decoding.rules or not spec.codec.is_bare)
    cells, indices = list(map(new.cells, results)), [result.row - (first_row or 0) for result in results]
    spread = {name: _spread([row.get(name) for row in cells], indices, file.length) for name in new.names + new.checks}
    rows = list(output := Output(file, as_in_file(table, spread, spec.strip_html)))
    columns = {name: Cells(row.cells.get(name) for row in rows) for name in output.new_columns}
    bare = (field for field in spec.fields if field.kind == "number" and (field.number_format or not any(field.unit)))
    numeric = [name for field in bare for name in new.by_field[field.name]]
    for name in (*new.probabilities.values(), new.verdicts.get("score", ""), *numeric):
        columns.get(name, Cells()).has_numbers = True
    return columns


def _select_rows(
    runtime: Runtime, table: Table, reading: Reading, decoding: Decoding, only_missing: bool, skip_blank: bool
) -> tuple[Sequence[int], Sequence[Inputs]]:
    """With `only_missing`, it picks the rows that have a blank target."""
    spec, missing = runtime.model.spec, 0
    found = {field.name: match_column(field.name, table.columns) for field in spec.fields if only_missing}
    if absent := [repr(name) for name in found if not found[name]]:
        tell = note if any(found.values()) else warn
        tell(f"{table.name} has no column {' or '.join(absent)}, so every row counts as missing its text.")

    def have_all(chunk: Table) -> list[bool]:
        if not (found and all(found.values())):
            return [False] * len(chunk.rows)
        rows = field_texts(chunk, spec.fields, spec.strip_html)[0]
        return [
            all(texts or is_only_markup(cells.get(found[name] or "")) for name, texts in row.items())
            for row, cells in zip(rows, chunk.rows, strict=True)
        ]

    def select(chunk: Table) -> list[int]:
        nonlocal missing
        missing += (are_full := have_all(chunk)).count(False)
        return [index for index, is_full in enumerate(are_full) if not is_full and not chunk.is_blank(index)]

    selected = read_rows(
        runtime, table, reading, select if only_missing or skip_blank else None, decoding, only_missing
    )
    if only_missing and not missing:
        note(f"No row of {table.name} has a blank {' or '.join(map(repr, found.values()))}.")
    return selected


def _batches(indices: Sequence[int], rows: Sequence[Inputs]) -> Iterator[dict[int, Inputs]]:
    """Yields the rows by index. Rows that are in memory anyway are one batch, which the engine sorts by length."""
    pairs = zip(indices, rows, strict=True)
    while batch := dict(islice(pairs, len(rows) if isinstance(rows, list) else CHUNK_ROWS)):
        yield batch


class _NewColumns:
    """A column for each target and candidate, and those of the verdicts."""

    def __init__(self, table: Table, spec: Spec, decoding: Decoding, only_missing: bool, first_row: int | None) -> None:
        fields = spec.fields
        self.fields, self.is_checked, self.has_problems, self.reviews = fields, decoding.check, False, 0
        self.by_field = {field.name: _text_columns(table, field.name, decoding.n, only_missing) for field in fields}
        self.names = [name for names in self.by_field.values() for name in names]
        # While a row's other targets are filled, a cell of markup without words stays as it is.
        self.kept = {
            (number - 1 + (first_row or 0), name)
            for number, _, cells in (table.placed_rows() if only_missing and spec.strip_html and fields[1:] else ())
            for name in self.names
            if is_only_markup(cells.get(name))
        }
        parts = ("unsupported", *VERDICT_COLUMNS) if self.is_checked else ("verdict", "problems")
        self.verdicts = {part: free_names(table, f"{self.names[0]}_{part}", 1)[0] for part in parts}
        labels = (field.name for field in fields if field.kind == "label")
        self.probabilities = {name: free_names(table, f"{self.by_field[name][0]}_probability", 1)[0] for name in labels}

    @property
    def checks(self) -> list[str]:
        """Without a check, there are verdicts only if some text breaks a rule, and only for such texts."""
        if self.is_checked:
            return [*self.probabilities.values(), *self.verdicts.values()]
        return list(self.verdicts.values()) if self.has_problems else []

    def cells(self, result: Result) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for field in self.fields:
            for place, (name, candidate) in enumerate(zip(self.by_field[field.name], result.candidates, strict=False)):
                written = candidate._texts[field.name]
                if candidate.fields is None:
                    cells[name] = candidate.text
                elif place or not (written.is_given or (result.row, name) in self.kept):
                    cells[name] = field.cell(written.text)
        cells |= {
            self.probabilities[name]: round(p, 4)
            for name, p in (result.probabilities or {}).items()
            if not result._texts[name].is_given
        }
        # A broken rule in a further candidate's column must not go unseen either.
        problems = [*(result.problems or ())]
        for number, other in enumerate(result.alternatives, 2):
            problems += [replace(each, message=f"Candidate {number}: {each.message}") for each in other._broken]
        if problems or self.is_checked:
            self.has_problems, self.reviews = True, self.reviews + bool(problems)
            score = result.score if result.score and problems == result.problems else 0.0
            found = Assessment(score, problems).as_cells() | {"unsupported": "; ".join(result.unsupported or ())}
            cells |= {name: found[part] for part, name in self.verdicts.items()}
        return cells


def _spread(values: Sequence[Any], indices: Sequence[int], length: int) -> Sequence[Any]:
    """Returns a whole column that has `values` in the rows at `indices`, and None in the others."""
    positions = np.full(length, -1)
    positions[np.asarray(indices, int)] = np.arange(len(indices))
    return View(length, lambda index: values[positions[index]] if positions[index] >= 0 else None)


def _text_columns(table: Table, target: str, candidates: int, only_missing: bool) -> list[str]:
    """Names a column for each candidate. All are new, except the target column when its gaps are filled."""
    present = match_column(target, table.columns)
    base = f"{target}_generated" if present and not only_missing else target
    names = [present] if present and only_missing else []
    return names + free_names(table, base, candidates - len(names))


def free_names(table: Table, base: str, wanted: int) -> list[str]:
    numbered = (f"{base}_{number}" if number > 1 else base for number in count(1))
    return list(islice((name for name in numbered if match_column(name, table.columns) is None), wanted))
