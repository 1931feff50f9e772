"""From a table with targets to examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graftlm.config.training import Reading
from graftlm.core.cells import fingerprint, is_empty, spell
from graftlm.core.console import Advance, note, progress
from graftlm.data.examples import Example
from graftlm.data.spool import Spool
from graftlm.data.survey import LargeTable
from graftlm.data.table import Table, match_column
from graftlm.data.targets import target_texts
from graftlm.errors import GraftError
from graftlm.model.columns import Columns
from graftlm.model.parsing import Broken, origin_of, parse_rows, report_broken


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
        return None if is_empty(cell) else spell(cell)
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
        whole.examples = Spool(examples(advance))
    return whole
