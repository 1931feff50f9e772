"""From a table's cells to checked values, and from a table with targets to examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graftlm.config.settings import Reading
from graftlm.core.cells import MAX_DEPTH, Inputs, Limits, Origin, check_length, fingerprint, is_empty, to_text, too_deep
from graftlm.core.messages import GraftError, first_line, note, progress, warn
from graftlm.core.views import DiskList
from graftlm.data.examples import Example
from graftlm.data.numbers import Ambiguous, canonical_numbers
from graftlm.data.readers import read_table
from graftlm.data.table import Table, match_column
from graftlm.data.targets import target_texts
from graftlm.encoders.base import Encoder
from graftlm.model.columns import Columns
from graftlm.model.spec import ColumnSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Broken:
    """A cell that its column's encoder refused."""

    row: int  # It counts from 1, as messages do.
    column: str
    message: str  # It starts with the cell's place.


def open_table(data: Any, reading: Reading, expect: Sequence[str], whole: bool = True) -> Table:
    """Reads a table and shows its notes. With `whole=False`, a large one is not held in memory."""
    table = read_table(data, reading, expect, whole)
    for message in table.notes:
        note(message)
    return table


def collect(table: Table, parse: Callable[[Table], Iterable[T]]) -> Sequence[T]:
    """Returns what `parse` gives for each chunk: as a list for a small table, and on the disk for a large one."""
    if not table.is_large:
        return list(parse(table))
    items = DiskList[T]()
    with progress("Checking rows", table.length) as advance:
        for chunk in table.chunks():
            items.extend(parse(chunk))
            advance(len(chunk.rows))
    return items


def parse_rows(
    table: Table, columns: Columns, origin: Origin, indices: Sequence[int]
) -> tuple[dict[int, Inputs], list[Broken]]:
    """Returns the sound rows among `indices`, by their index in the table, and the broken cells of the others."""
    sources = [
        (spec.name, found, encoder, _cells(table, found, spec, encoder))
        for spec, encoder in columns
        if (found := match_column(spec.name, table.columns)) is not None
    ]
    rows, broken = dict[int, Inputs](), list[Broken]()
    with progress("Checking rows", len(indices)) as advance:
        for index in indices:
            row, faults = {}, {}
            for name, found, encoder, cells in sources:
                try:
                    if isinstance(cells[index], Ambiguous):
                        raise cells[index]
                    if not is_empty(cells[index]):
                        _check_size(cells[index], encoder, origin.limits)
                        row[name] = encoder.parse(cells[index], origin)
                except ValueError as error:
                    faults[found] = str(error).rstrip(".")
                except Exception as error:  # A fault in a user's encoder keeps its traceback.
                    if origin.base is not None or not isinstance(error, TypeError | AttributeError | LookupError):
                        error.add_note(f"While parsing {table.where(index, found)}.")
                        raise
                    # A request's cell may be of a type that the encoder never met in a table.
                    faults[found] = f"its encoder cannot take it ({first_line(error)})"
            for column, fault in faults.items():
                broken.append(Broken(table.number(index), column, f"{table.where(index, column)}: {fault}."))
            if not faults:
                rows[index] = row
            advance()
    return rows, broken


def _check_size(cell: Any, encoder: Encoder, limits: Limits) -> None:
    """Checks a cell that becomes text. Files and arrays are measured where they are decoded."""
    if not encoder.has_text_form:
        return
    if too_deep(cell):
        raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
    check_length(cell if isinstance(cell, str) else to_text(cell), limits.characters)


def _cells(table: Table, column: str, spec: ColumnSpec, encoder: Encoder) -> list[Any]:
    if encoder.values_are == "number":
        return canonical_numbers(table, column, spec.decimal_mark)
    cells = table.cells(column)
    # A CSV file holds an empty list of files or numbers as "[]".
    return cells if encoder.has_text_form else [None if isinstance(c, str) and c.strip() == "[]" else c for c in cells]


def report_broken(broken: Sequence[Broken], skip: bool, has_other_rows: bool = True) -> None:
    """Stops at broken cells, unless the user chose to skip their rows."""
    if not broken:
        return
    if skip:
        warn(f"Skipped the rows of {len(broken)} broken cell(s). The first: {broken[0].message}")
    elif len(broken) == 1:
        raise GraftError(broken[0].message + " Or skip its row with --skip-broken." * has_other_rows)
    else:
        raise GraftError(
            f"{broken[0].message} That is the first of {len(broken)} broken cells: "
            "`graftlm inspect` lists them, and --skip-broken skips their rows."
        )


@dataclass
class ParsedExamples:
    """A table's examples, one for each usable row, and what was wrong with its other rows."""

    examples: Sequence[Example] = ()
    broken: list[Broken] = field(default_factory=list)
    rows: int = 0  # How many rows have any cell.
    blank: int = 0  # How many of those lack a target.
    first_blank: str = ""  # The place of the first of them.

    def report(self, table: Table, target: str, skip_broken: bool) -> None:
        report_broken(self.broken, skip_broken)
        if not self.examples:
            reason = "is broken" if self.broken else f"has a blank {target!r}"
            raise GraftError(f"Every row of {table.name} {reason}. Give rows with both inputs and a target.")
        if self.blank:
            note(f"Skipped {self.blank} row(s) with a blank {target!r}; the first is {self.first_blank}.")


def _group_of(cell: Any) -> str | None:
    try:
        return None if is_empty(cell) else to_text(cell)
    except ValueError:  # The cell has no text, as when it is a picture.
        return fingerprint(cell)


def parse_examples(
    table: Table, columns: Columns, reading: Reading, target: str, strip: bool, group: str | None = None
) -> ParsedExamples:
    """Takes a table of any size. The examples of a large one go to the disk."""
    target, group = table.find(target), group and match_column(group, table.columns)
    parsed = ParsedExamples()

    def parse(chunk: Table) -> Iterator[Example]:
        references = target_texts(chunk, target, strip)
        usable = [index for index, texts in enumerate(references) if texts]
        blank = [index for index, texts in enumerate(references) if not texts and not chunk.is_blank(index)]
        rows, broken = parse_rows(chunk, columns, Origin(chunk.folder, reading.download), usable)
        parsed.broken += broken
        parsed.rows += len(usable) + len(blank)
        parsed.blank += len(blank)
        parsed.first_blank = parsed.first_blank or (chunk.where(blank[0]) if blank else "")
        for index, row in rows.items():
            yield Example(row, references[index], chunk.where(index), group and _group_of(chunk.rows[index].get(group)))

    parsed.examples = collect(table, parse)
    if parsed.rows < table.length and (table.is_large or not table.numbers):  # A sample's count would mislead.
        table.note_once(f"{table.name}: skipped {table.length - parsed.rows} blank row(s).")
    return parsed
