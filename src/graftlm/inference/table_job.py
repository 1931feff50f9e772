"""Writes the text of a table's rows, and the table with that text."""

from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from graftlm.config.decoding import Decoding
from graftlm.config.training import Reading
from graftlm.core.console import note, warn
from graftlm.core.result import Result
from graftlm.data.table import Table, match_column
from graftlm.data.targets import target_texts
from graftlm.data.writers import write_table
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import generate
from graftlm.inference.journal import Journal
from graftlm.inference.rows import read_rows
from graftlm.model.graft import Graft


def fill(
    runtime: Runtime,
    table: Table,
    reading: Reading,
    decoding: Decoding,
    out: Path | None,
    only_missing: bool,
    resume: bool,
) -> list[Result]:
    """The results of the rows that were written, in order."""
    model, distributed = runtime.model, runtime.distributed
    indices = _missing(model, table) if only_missing else list(range(len(table.rows)))
    if out or only_missing:
        indices = [index for index in indices if not table.is_blank(index)]
    rows = read_rows(runtime, table, reading, indices)
    names = _new_columns(table, model.spec.target, decoding.n, only_missing)
    if out:  # a cell that the format cannot hold must show now, not after the slow work
        trial = {names[0]: ["x" if index in rows else None for index in range(len(table.rows))]}
        distributed.on_main_process(lambda: write_table(table, out, trial, trial=True))
    journal = Journal(out, runtime, resume) if out else None
    results = [
        replace(result, row=index, alternatives=[replace(other, row=index) for other in result.alternatives])
        for index, result in zip(
            rows, generate(runtime, list(rows.values()), decoding, list(rows), journal), strict=True
        )
    ]
    if out and journal:
        distributed.on_main_process(lambda: write_table(table, out, _cells(table, names, results, decoding.check)))
        journal.remove()
        note(f"Wrote {out}, with text in {', '.join(map(repr, names))} for {len(results)} of {len(table.rows)} rows.")
    return results


def _cells(table: Table, names: list[str], results: list[Result], checked: bool) -> dict[str, list[str | None]]:
    columns: dict[str, list[str | None]] = {name: [None] * len(table.rows) for name in names}
    for result in results:
        for name, candidate in zip(names, result.candidates, strict=False):
            columns[name][result.row] = candidate.text
    if checked:
        listed = {result.row: "; ".join(result.unsupported or ()) for result in results}
        columns[_free_names(table, f"{names[0]}_unsupported", 1)[0]] = list(map(listed.get, range(len(table.rows))))
    return columns


def _missing(model: Graft, table: Table) -> list[int]:
    """The rows that training would skip for a blank target."""
    if (target := match_column(model.spec.target, table.columns)) is None:
        warn(f"{table.name} has no column {model.spec.target!r}, so every row counts as missing its text.")
        return list(range(len(table.rows)))
    indices = [index for index, texts in enumerate(target_texts(table, target, model.spec.strip_html)) if not texts]
    if not indices:
        note(f"No row of {table.name} has a blank {target!r}.")
    return indices


def _new_columns(table: Table, target: str, candidates: int, only_missing: bool) -> list[str]:
    """A column for each candidate. None is one of the table's own, except the target when its gaps are filled."""
    present = match_column(target, table.columns)
    base = f"{target}_generated" if present and not only_missing else target
    names = [present] if present and only_missing else []
    return names + _free_names(table, base, candidates - len(names))


def _free_names(table: Table, base: str, wanted: int) -> list[str]:
    spellings = (f"{base}_{number}" if number > 1 else base for number in count(1))
    return list(islice((name for name in spellings if match_column(name, table.columns) is None), wanted))
