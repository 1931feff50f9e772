"""From a table's cells to checked values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graftlm.config.training import Reading
from graftlm.core.cells import Inputs, Origin, is_empty, spell
from graftlm.core.console import note, progress, warn
from graftlm.core.limits import MAX_DEPTH, Limits, check_length, too_deep
from graftlm.data.numbers import Ambiguous, canonical_numbers
from graftlm.data.readers import read_table
from graftlm.data.table import Table, match_column
from graftlm.encoders.base import Encoder
from graftlm.errors import GraftError, first_line
from graftlm.model.columns import Columns
from graftlm.model.spec import ColumnSpec


@dataclass(frozen=True)
class Broken:
    row: int  # from 1, as messages count
    column: str
    message: str  # with the place


@dataclass
class Parsed:
    rows: dict[int, Inputs] = field(default_factory=dict)  # by index in the table; broken rows are absent
    broken: list[Broken] = field(default_factory=list)


def open_table(data: Any, reading: Reading, expect: Sequence[str]) -> Table:
    table = read_table(data, sheet=reading.sheet, expect=expect, encoding=reading.encoding, separator=reading.separator)
    for message in table.notes:
        note(message)
    return table


def origin_of(table: Table, reading: Reading) -> Origin:
    return Origin(table.folder, reading.download)


def parse_rows(table: Table, columns: Columns, origin: Origin, indices: Sequence[int]) -> Parsed:
    sources = [
        (spec.name, found, encoder, _cells(table, found, spec, encoder))
        for spec, encoder in columns
        if (found := match_column(spec.name, table.columns)) is not None
    ]
    parsed = Parsed()
    with progress("Checking rows", len(indices)) as advance:
        for index in indices:
            row, faults = {}, len(parsed.broken)
            for name, found, encoder, cells in sources:
                try:
                    if isinstance(cells[index], Ambiguous):
                        raise cells[index]
                    if not is_empty(cells[index]):
                        _check_size(cells[index], encoder, origin.limits)
                        row[name] = encoder.parse(cells[index], origin)
                except ValueError as error:
                    message = f"{table.where(index, found)}: {str(error).rstrip('.')}."
                    parsed.broken.append(Broken(table.number(index), found, message))
                except Exception as error:  # a fault in a user's encoder keeps its traceback
                    if origin.base is not None or not isinstance(error, TypeError | AttributeError | LookupError):
                        error.add_note(f"While parsing {table.where(index, found)}.")
                        raise
                    # A request's cell may be of a type that the encoder never met in a table.
                    message = f"{table.where(index, found)}: its encoder cannot take it ({first_line(error)})."
                    parsed.broken.append(Broken(table.number(index), found, message))
            if len(parsed.broken) == faults:
                parsed.rows[index] = row
            advance()
    return parsed


def _check_size(cell: Any, encoder: Encoder, limits: Limits) -> None:
    """Of what will be spelled. Files and arrays are measured where they are decoded."""
    if not encoder.spellable:
        return
    if too_deep(cell):
        raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
    check_length(cell if isinstance(cell, str) else spell(cell), limits.characters)


def _cells(table: Table, column: str, spec: ColumnSpec, encoder: Encoder) -> list[Any]:
    if spec.kind == "number":
        return canonical_numbers(table, column, spec.decimal_mark)
    cells = table.cells(column)
    # An empty list of files or numbers, as a CSV file holds it.
    return cells if encoder.spellable else [None if isinstance(c, str) and c.strip() == "[]" else c for c in cells]


def report_broken(broken: Sequence[Broken], skip: bool, others: bool = True) -> None:
    """Stops at broken cells, unless the user chose to skip their rows. `others`: whether the table has more rows."""
    if not broken:
        return
    if skip:
        warn(f"Skipped the rows of {len(broken)} broken cell(s). The first: {broken[0].message}")
    elif len(broken) == 1:
        raise GraftError(broken[0].message + " Or skip its row with --skip-broken." * others)
    else:
        raise GraftError(
            f"{broken[0].message} That is the first of {len(broken)} broken cells: "
            "`graftlm inspect` lists them, and --skip-broken skips their rows."
        )
