"""Generates the text of a table's rows a batch at a time, and writes the table with that text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import Inputs
from graftlm.core.messages import note, progress, warn
from graftlm.core.result import GAPS, VERDICT_COLUMNS, Assessment, Result
from graftlm.core.views import CHUNK_ROWS, DiskList, View, mapped
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.engine.journal import Journal
from graftlm.engine.rows import read_rows
from graftlm.model.parsing import field_texts
from graftlm.model.spec import Spec
from graftlm.tables.destination import Destination
from graftlm.tables.io.formats.base import OutputTable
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
    distributed, spec, length = runtime.distributed, runtime.model.spec, (table.source or table).length
    destination: Destination  # Only the main process has one.

    def open_destination(path: Path) -> None:
        nonlocal destination
        destination = Destination(table, path, overwrite, spec.strip_html)

    def write() -> None:
        path = destination.write(new.spread(new_cells, indices))
        filled = ", ".join(map(repr, new.names))
        note(f"Wrote {path}, with text in {filled} for {len(rows)} of {length} rows.")
        if decoding.check:
            passes = sum(cells[new.verdicts["verdict"]] == "pass" for cells in new_cells)
            note(f"{passes} of {len(rows)} texts pass, and {len(rows) - passes} need a review.")

    if out:
        distributed.on_main_process(partial(open_destination, out))
    indices, rows = _select_rows(runtime, table, reading, decoding, only_missing, bool(out) or first_row is not None)
    new = NewColumns(table, spec, decoding, only_missing, first_row)
    if out:
        trial = {new.names[0]: _spread(View(len(rows), lambda _: "x"), indices, length)}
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
            places = [index + new.first_row for index in batch]
            results = generate(runtime, list(batch.values()), decoding, places, journal)
            if out and not distributed.rank:
                new_cells.extend(map(new.cells, results))
    if journal:
        distributed.on_main_process(write)
        journal.remove()
    yield from results


def _select_rows(
    runtime: Runtime, table: Table, reading: Reading, decoding: Decoding, only_missing: bool, skip_blank: bool
) -> tuple[Sequence[int], Sequence[Inputs]]:
    """With `only_missing`, it picks the rows that have a blank target."""
    spec, missing = runtime.model.spec, 0
    found = {field.name: match_column(field.name, table.columns) for field in spec.fields if only_missing}
    if absent := [repr(name) for name in found if not found[name]]:
        tell = note if any(found.values()) else warn
        tell(f"{table.name} has no column {' or '.join(absent)}, so every row counts as missing its text.")

    def has_all(texts: Mapping[str, list[str]], cells: Mapping[str, Any]) -> bool:
        return all(own or is_only_markup(cells.get(found[name] or "")) for name, own in texts.items())

    def select(chunk: Table) -> list[int]:
        nonlocal missing
        wanted: Sequence[int] = range(len(chunk.rows))
        if only_missing and not absent:
            texts = field_texts(chunk, spec.fields, spec.strip_html)[0]
            wanted = [index for index in wanted if not has_all(texts[index], chunk.rows[index])]
        missing += len(wanted)
        return [index for index in wanted if not chunk.is_blank(index)]

    selecting = select if only_missing or skip_blank else None
    selected = read_rows(runtime, table, reading, selecting, decoding, only_missing)
    if only_missing and not missing:
        note(f"No row of {table.name} has a blank {' or '.join(map(repr, found.values()))}.")
    return selected


def _batches(indices: Sequence[int], rows: Sequence[Inputs]) -> Iterator[dict[int, Inputs]]:
    """Yields the rows by index. Rows that are in memory anyway are one batch, which the engine sorts by length."""
    pairs = zip(indices, rows, strict=True)
    while batch := dict(islice(pairs, len(rows) if isinstance(rows, list) else CHUNK_ROWS)):
        yield batch


class NewColumn(list[Any]):
    has_numbers = False  # Whether the whole column holds numbers, even if this piece of it has none.


class NewColumns:
    """The columns that results add to a table or fill in it: one for each target and candidate, and the verdicts."""

    def __init__(
        self, table: Table, spec: Spec, decoding: Decoding, only_missing: bool, first_row: int | None = None
    ) -> None:
        self.table = table
        self.spec = spec
        self.is_checked = decoding.check
        self.first_row = first_row or 0
        # All pieces of a larger table must get the same columns, so there any rule gives those of the verdicts.
        self.expects_problems = first_row is not None and (decoding.trim or spec.is_constrained(decoding))
        self.by_field = {each.name: _text_columns(table, each.name, decoding.n, only_missing) for each in spec.fields}
        self.names = [name for names in self.by_field.values() for name in names]
        self.keeps_markup = only_missing and spec.strip_html
        parts = ("unsupported", *VERDICT_COLUMNS) if self.is_checked else ("verdict", "problems")
        self.verdicts = {part: free_names(table, f"{self.names[0]}_{part}", 1)[0] for part in parts}
        labels = (field.name for field in spec.fields if field.kind == "label" and self.is_checked)
        self.probabilities = {name: free_names(table, f"{self.by_field[name][0]}_probability", 1)[0] for name in labels}

    @cached_property
    def kept(self) -> set[tuple[int, str]]:
        """The cells of markup without words, which stay as they are while their rows' other targets are filled."""
        return {
            (number - 1 + self.first_row, name)
            for number, _, cells in (self.table.placed_rows() if self.keeps_markup else ())
            for name in self.names
            if is_only_markup(cells.get(name))
        }

    def cells(self, result: Result) -> dict[str, Any]:
        """Without a check, a row gets a verdict only if it breaks a rule, or if trimming has left a fault."""
        cells: dict[str, Any] = {}
        for field in self.spec.fields:
            for place, (name, candidate) in enumerate(zip(self.by_field[field.name], result.candidates, strict=False)):
                written = candidate._texts[field.name]
                if place or not (written.is_given or (result.row, name) in self.kept):
                    cells[name] = written.text if self.spec.codec.is_bare else field.cell(written.text)
        for target, name in self.probabilities.items():
            if not result._texts[target].is_given:
                cells[name] = round(result._texts[target].probability, 4)
        # A broken rule in a further candidate's column must not go unseen either.
        problems = [*(result.problems or ())]
        for number, other in enumerate(result.alternatives, 2):
            problems += [replace(each, message=f"Candidate {number}: {each.message}") for each in other._broken]
        if self.is_checked or any(each.kind not in GAPS for each in problems):
            score = result.score if result.score and problems == result.problems else 0.0
            found = Assessment(score, problems).as_cells() | {"unsupported": "; ".join(result.unsupported or ())}
            cells |= {name: found[part] for part, name in self.verdicts.items()}
        return cells

    def spread(self, rows: Sequence[Mapping[str, Any]], indices: Sequence[int]) -> dict[str, Sequence[Any]]:
        """Turns the `cells` of the rows at `indices` into whole columns."""
        names = [*self.names, *self.probabilities.values()]
        length = (self.table.source or self.table).length
        if self.is_checked or self.expects_problems or any(self.verdicts["verdict"] in cells for cells in rows):
            names += self.verdicts.values()
        return {name: _spread(mapped(rows, methodcaller("get", name)), indices, length) for name in names}

    def in_file(self, results: Sequence[Result]) -> dict[str, NewColumn]:
        """Returns the whole columns that these results would add or fill in the table's file."""
        table, fields = self.table, self.spec.fields
        spread = self.spread(list(map(self.cells, results)), [result.row - self.first_row for result in results])
        rows = list(output := OutputTable(table.source or table, as_in_file(table, spread, self.spec.strip_html)))
        columns = {name: NewColumn(row.cells.get(name) for row in rows) for name in output.new_columns}
        numbers = (field for field in fields if field.kind == "number" and (field.number_format or not any(field.unit)))
        numeric = [name for field in numbers for name in self.by_field[field.name]]
        for name in columns.keys() & {*self.probabilities.values(), self.verdicts.get("score"), *numeric}:
            columns[name].has_numbers = True
        return columns


def verdict_columns(table: Table, output: str, found: Mapping[int, Assessment]) -> dict[str, NewColumn]:
    """Returns the new columns for the verdicts on the texts in `output`, which are given by their rows' indices."""
    cells = {index: each.as_cells() for index, each in found.items()}
    columns = {}
    for part in VERDICT_COLUMNS:
        column = NewColumn(cells.get(index, {}).get(part) for index in range((table.source or table).length))
        column.has_numbers = part == "score"
        columns[free_names(table, f"{output}_{part}", 1)[0]] = column
    return columns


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
    return list(islice((name for name in numbered(base) if match_column(name, table.columns) is None), wanted))


def numbered(base: str) -> Iterator[str]:
    return (f"{base}_{number}" if number > 1 else base for number in count(1))
