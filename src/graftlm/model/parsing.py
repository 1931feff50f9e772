"""From a table's cells to checked values, and from a table with targets to examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graftlm.config.training import Reading
from graftlm.core.cells import MAX_DEPTH, Inputs, Limits, Origin, check_length, fingerprint, is_empty, to_text, too_deep
from graftlm.core.console import Advance, note, progress, warn
from graftlm.core.errors import GraftError, first_line
from graftlm.data.disk_list import DiskList
from graftlm.data.examples import Example
from graftlm.data.numbers import Ambiguous, canonical_numbers
from graftlm.data.profile import LargeTable
from graftlm.data.readers import read_table
from graftlm.data.table import Table, match_column
from graftlm.data.targets import target_texts
from graftlm.encoders.base import Encoder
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
    if not encoder.has_text_form:
        return
    if too_deep(cell):
        raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
    check_length(cell if isinstance(cell, str) else to_text(cell), limits.characters)


def _cells(table: Table, column: str, spec: ColumnSpec, encoder: Encoder) -> list[Any]:
    if spec.kind == "number":
        return canonical_numbers(table, column, spec.decimal_mark)
    cells = table.cells(column)
    # An empty list of files or numbers, as a CSV file holds it.
    return cells if encoder.has_text_form else [None if isinstance(c, str) and c.strip() == "[]" else c for c in cells]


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


@dataclass
class Labelled:
    examples: Sequence[Example] = ()  # one for each usable row
    broken: list[Broken] = field(default_factory=list)
    rows: int = 0  # that have any cell
    blank: int = 0  # of those, the ones without a target
    first_blank: str = ""  # its place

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
    except ValueError:  # such as a picture
        return fingerprint(cell)


def parse_examples(
    table: Table, columns: Columns, reading: Reading, target: str, strip: bool, group: str | None = None
) -> Labelled:
    target = table.find(target)
    texts = target_texts(table, target, strip)
    parsed = parse_rows(table, columns, origin_of(table, reading), [index for index, own in enumerate(texts) if own])
    group = group and match_column(group, table.columns)
    groups = [_group_of(cell) for cell in table.cells(group)] if group else None
    examples = [
        Example(row, texts[index], table.where(index), groups[index] if groups else None)
        for index, row in parsed.rows.items()
    ]
    blank = [index for index, own in enumerate(texts) if not own and not table.is_blank(index)]
    if spacers := sum(not own for own in texts) - len(blank):
        table.tell(f"{table.name}: skipped {'the' if table.numbers else spacers} blank row(s).")
    return Labelled(examples, parsed.broken, len(texts) - spacers, len(blank), table.where(blank[0]) if blank else "")


def parse_pieces(table: LargeTable, parse: Callable[[Table], Labelled]) -> Labelled:
    """The examples go to the disk."""
    whole = Labelled()

    def examples(advance: Advance) -> Iterator[Example]:
        for piece in table.pieces():
            own = parse(piece)
            whole.rows, whole.blank = whole.rows + own.rows, whole.blank + own.blank
            whole.first_blank = whole.first_blank or own.first_blank
            whole.broken += own.broken
            yield from (example for example in own.examples if example.key)  # the key is kept with it
            advance(len(piece.rows))

    with progress("Checking rows", table.length) as advance:
        whole.examples = DiskList(examples(advance))
    return whole
