"""From a table's cells to checked values, and from a table with targets to examples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Self, TypeVar

from graftlm.config.settings import Reading
from graftlm.core.cells import MAX_DEPTH, Inputs, Origin, check_length, fingerprint, is_empty, to_text, too_deep
from graftlm.core.errors import DataError, GraftError, Remark, SettingError, choices, first_line
from graftlm.core.messages import note, progress, warn
from graftlm.core.records import Codec, Row
from graftlm.core.views import DiskList
from graftlm.encoders.base import Encoder, ScalarEncoder
from graftlm.facts.words import CELL_CHARACTERS
from graftlm.model.columns import Columns
from graftlm.model.spec import ColumnSpec
from graftlm.tables.examples import Example
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.layouts.chat import chat_of, last_answer
from graftlm.tables.layouts.ratings import bad_marks, is_marked
from graftlm.tables.schema.fields import Field, row_values
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.numbers import Ambiguous, canonical_numbers, without_gaps
from graftlm.tables.values.texts import decode_entities, target_texts, without_entities

T = TypeVar("T")


@dataclass(frozen=True)
class Broken:
    """A cell that its column's encoder refused."""

    row: int  # It counts from 1, as messages do.
    column: str
    message: str  # It starts with the cell's place, and may be a `Remark`.

    @classmethod
    def of(cls, table: Table, index: int, column: str, error: ValueError) -> Self:
        ours = error if isinstance(error, GraftError) else DataError(str(error))
        fault = f"{table.where(index, column)}: {ours.fault.rstrip('.')}."
        fix = ours.fix and f"{ours.fix.rstrip('.')}."
        return cls(table.number(index), column, Remark(fault, fix, ours.code))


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
    present = [(spec, found, encoder) for spec, encoder in columns if (found := match_column(spec.name, table.columns))]
    rows: dict[int, dict[str, Any]] = {index: {} for index in indices}
    faults = defaultdict[int, dict[str, ValueError]](dict)
    if not columns.cuts and origin.limits.characters > CELL_CHARACTERS:
        origin = replace(origin, limits=replace(origin.limits, characters=CELL_CHARACTERS))
    for spec, found, encoder in present:
        cells = _cells(table, found, spec, encoder, indices)
        parse = partial(_parse_cell, encoder, origin)
        # Labels and numbers repeat, and their encoders give equal values for equal text.
        parse_text = cache(parse) if isinstance(encoder, ScalarEncoder) else parse
        with nullcontext() if encoder.has_text_form else progress("Checking rows", len(indices)) as advance:
            for (index, row), cell in zip(rows.items(), cells, strict=True):
                try:
                    if isinstance(cell, Ambiguous) or not is_empty(cell):
                        row[spec.name] = parse_text(cell) if type(cell) is str else parse(cell)
                except ValueError as error:
                    faults[index][found] = error
                except Exception as error:  # A fault in a user's encoder keeps its traceback.
                    if origin.base is not None or not isinstance(error, TypeError | AttributeError | LookupError):
                        error.add_note(f"While parsing {table.where(index, found)}.")
                        raise
                    # A request's cell may be of a type that the encoder never met in a table.
                    faults[index][found] = ValueError(f"its encoder cannot take it ({first_line(error)})")
                if advance:
                    advance()
    for name in columns.constants:
        found = match_column(name, table.columns) or ""
        for index in (index for index in indices if found and found in table.rows[index]):
            rows[index] = row = Row(rows[index]).like(rows[index])
            row.constants = {**row.constants, name: _cell_text(table, index, found)}
    broken = [Broken.of(table, index, *fault) for index in sorted(faults) for fault in faults[index].items()]
    return {index: row for index, row in rows.items() if index not in faults}, broken


def _cell_text(table: Table, index: int, column: str) -> str:
    """Returns a cell that is no input as text."""
    text = "" if is_empty(cell := table.rows[index].get(column)) else table.convert(to_text, cell, index, column)
    return decode_entities(text) if table.recognises("entities") else text


def _other_answers(table: Table, column: str, strip: bool) -> list[str]:
    """Reads a column as a target is read. A conversation gives its last answer, and a list its first text."""
    chat = chat_of(table.recipe)
    read = partial(last_answer, is_transcript=bool(chat and chat.histories.get(column)))
    rows = [{column: table.convert(read, cell, index, column)} for index, cell in enumerate(table.cells(column))]
    return [texts[0] if texts else "" for texts in target_texts(replace(table, rows=rows), column, strip)]


def _parse_cell(encoder: Encoder, origin: Origin, cell: Any) -> Any:
    """It checks the size of a cell that becomes text. Files and arrays are measured where they are decoded."""
    if isinstance(cell, Ambiguous):
        raise cell
    if encoder.has_text_form:
        if not isinstance(cell, str) and too_deep(cell):
            raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
        check_length(cell if isinstance(cell, str) else to_text(cell), origin.limits.characters)
    return encoder.parse(cell, origin)


def _cells(table: Table, column: str, spec: ColumnSpec, encoder: Encoder, indices: Sequence[int]) -> list[Any]:
    """Returns the cells at `indices` as the encoder is given them."""
    if not encoder.has_text_form:
        cells = located_cells(table, column, indices, is_media=encoder.values_are == "media")
        # A CSV file holds an empty list of files or numbers as "[]".
        return [None if isinstance(cell, str) and cell.strip() == "[]" else cell for cell in cells]
    if encoder.values_are == "number":
        cells = canonical_numbers(table, column, spec.decimal_mark)
    elif encoder.values_are == "date":
        cells = without_gaps(table, column, table.cells(column))
    else:
        cells = table.cells(column)
    if encoder.values_are in ("text", "label") and table.recognises("entities"):
        cells = without_entities(table, column, cells)
    return [cells[index] for index in indices]


def with_quoted(table: Table, columns: Columns, rows: Mapping[int, Inputs], names: Sequence[str]) -> dict[int, Inputs]:
    """Gives the rows the cells that rules name, where those are no inputs."""
    readable, others = [spec.name for spec, encoder in columns if encoder.has_text_form], {}
    for name in (name for name in names if not match_column(name, readable)):
        if match_column(name, columns.names) or (found := match_column(name, table.columns)) is None:
            raise SettingError(
                f"A required phrase names the cell {{{name}}}, and {table.name} has no such column of text.",
                f"{choices(name, dict.fromkeys([*readable, *table.columns]))} For a brace itself, write two.",
            )
        others[name] = found

    def quoting(index: int, inputs: Inputs) -> Row:
        row = Row(inputs).like(inputs)
        row.quoted = {name: text for name, found in others.items() if (text := _cell_text(table, index, found))}
        return row

    return {index: quoting(index, inputs) if others else inputs for index, inputs in rows.items()}


def field_texts(
    table: Table, fields: Sequence[Field], strip: bool, names: Sequence[str] = ()
) -> tuple[list[dict[str, list[str]]], dict[int, Broken]]:
    """Returns the texts of each row's targets, and the first broken cell of each row that has one."""
    if Codec.of(fields).is_bare:  # A column of references may be spelled as lists, and is never skipped as broken.
        name = fields[0].name
        if column := match_column(names[0] if names else name, table.columns):
            return [{name: texts} for texts in target_texts(table, column, strip)], {}
    rows, broken = row_values(table, fields, strip, names), {}
    for index, values in enumerate(rows):
        for name, fault in reversed(values.items()):
            if isinstance(fault, ValueError):
                broken[index] = Broken.of(table, index, name, fault)
    return [{name: texts for name, texts in values.items() if isinstance(texts, list)} for values in rows], broken


def report_broken(broken: Sequence[Broken], skip: bool, has_other_rows: bool = True) -> None:
    """Stops at broken cells, unless the user chose to skip their rows."""
    if not broken:
        return
    first = message if isinstance(message := broken[0].message, Remark) else Remark(message)
    if skip:
        return warn(f"Skipped the rows of {len(broken)} broken cell(s). The first: {first}")
    if len(broken) > 1:
        more = f"That is the first of {len(broken)} broken cells: "
        more += "`graftlm inspect` lists them, and --skip-broken skips their rows."
    else:
        more = "Or skip its row with --skip-broken." if has_other_rows else ""
    raise DataError(first.fault, f"{first.fix} {more}".strip(), first.code)


@dataclass
class ParsedExamples:
    """A table's examples, one for each usable row, and what was wrong with its other rows."""

    examples: Sequence[Example] = ()
    broken: list[Broken] = field(default_factory=list)
    rows: int = 0  # How many rows have any cell.
    blank: int = 0  # How many of those lack a target.
    first_blank: str = ""  # The place of the first of them.
    bad: int = 0  # How many are left out because the data marks their target as bad.
    marked_by: Sequence[str] = ()  # The columns that do that.

    @property
    def why_bad(self) -> str:
        return f"marked as bad or cancelled in {', '.join(map(repr, self.marked_by))}; --as-is ratings keeps such rows"

    def report(self, table: Table, target: str, skip_broken: bool, other_fix: str = "") -> None:
        report_broken(self.broken, skip_broken)
        if not self.examples:
            reason = "is broken" if self.broken else f"has a blank {target!r}"
            reason = f"is {self.why_bad}" if self.bad else reason
            fix = f"Give rows with both inputs and a target. {other_fix}".strip()
            raise DataError(f"Every row of {table.name} {reason}.", fix)
        if self.blank:
            note(f"Skipped {self.blank} row(s) with a blank {target!r}; the first is {self.first_blank}.")
        if self.bad:
            note(f"Left out {self.bad} row(s) whose target is {self.why_bad}.")


def _references(values: Mapping[str, list[str]], fields: Sequence[Field], codec: Codec) -> list[str]:
    """A field that is not known has no line, and a row without any of several is blank."""
    known = {
        field.name: texts or [""]
        for field in fields
        if (texts := values.get(field.name)) or (texts == [] and field.blank == "empty")
    }
    count = max(map(len, values.values()), default=0) or (len(fields) == len(known) == 1)
    return [codec.join({name: texts[turn % len(texts)] for name, texts in known.items()}) for turn in range(count)]


def _group_of(cell: Any) -> str | None:
    try:
        return None if is_empty(cell) else to_text(cell)
    except ValueError:  # The cell has no text, as when it is a picture.
        return fingerprint(cell)


def parse_examples(
    table: Table,
    columns: Columns,
    reading: Reading,
    target: str | Sequence[str],
    strip: bool,
    group: str | None = None,
    take: Callable[[list[Example]], Iterable[Example]] = iter,
    fields: Sequence[Field] = (),
    quoted: Sequence[str] = (),
    carried: Sequence[str] = (),
    unwritten: bool = False,
) -> ParsedExamples:
    """Takes a table of any size. `take` is given each chunk's examples, and returns those to keep.

    `target` has the column of each of the `fields`, and the table needs only one of those. By default it is one text.
    Rules name the `quoted`. With `unwritten`, the examples are those of the rows that lack a target.
    """
    names, group = [target] if isinstance(target, str) else list(target), group and match_column(group, table.columns)
    fields = fields or [Field(name=names[0])]
    codec = Codec.of(fields)
    first = table.find(next((name for name in names if match_column(name, table.columns)), names[0]))
    # A model that has such a column as an input is told which kind of answer to write.
    marks = {name: bad for name, bad in bad_marks(table, [first, *names]).items() if name not in columns.names}
    parsed = ParsedExamples(marked_by=[name for name in marks if marks[name]])

    def parse(chunk: Table) -> Iterable[Example]:
        values, faults = field_texts(chunk, fields, strip, names)
        references = {at: _references(row, fields, codec) for at, row in enumerate(values) if not chunk.is_blank(at)}
        bad = {index for index, texts in references.items() if texts and is_marked(chunk.rows[index], marks)}
        faults = {index: fault for index, fault in faults.items() if index not in bad}
        usable = [index for index, texts in references.items() if texts and index not in faults and index not in bad]
        blank = [index for index, texts in references.items() if not texts and index not in faults]
        wanted = blank if unwritten else usable
        rows, broken = parse_rows(chunk, columns, Origin(chunk.folder, reading.download), wanted)
        rows = with_quoted(chunk, columns, rows, quoted) if quoted else rows
        parsed.broken += sorted([*broken, *faults.values()], key=lambda cell: cell.row)
        parsed.rows += len(references)
        parsed.bad += len(bad)
        parsed.blank += len(blank)
        parsed.first_blank = parsed.first_blank or (chunk.where(blank[0]) if blank else "")
        places = chunk.places()
        groups = list(map(_group_of, chunk.cells(group))) if group else [None] * len(places)
        others = {name: _other_answers(chunk, found, strip) for found, name in chunk.present(carried).items()}
        cells = {at: {name: texts[at] for name, texts in others.items() if texts[at]} for at in rows}
        return take([Example(row, references[at], places[at], groups[at], cells[at]) for at, row in rows.items()])

    parsed.examples = collect(table, parse)
    if parsed.rows < table.length and (table.is_large or not table.totals):  # A sample's count would mislead.
        table.note_once(f"{table.name}: skipped {table.length - parsed.rows} blank row(s).")
    return parsed
