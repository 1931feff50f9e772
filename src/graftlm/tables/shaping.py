"""Opens a table as examples: recognises its layout or applies a model's, and picks the rows of --where."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graftlm.config.settings import Reading
from graftlm.core.errors import SettingError
from graftlm.core.messages import note
from graftlm.core.paths import user_path
from graftlm.core.views import View
from graftlm.tables.io.first_pass import first_pass
from graftlm.tables.io.media_finder import MediaFinder
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.sources.find import names_in
from graftlm.tables.io.sources.remote import is_remote, mirror
from graftlm.tables.layouts.base import Layout, Wanted, in_turn
from graftlm.tables.layouts.chat import Chat
from graftlm.tables.layouts.nested import Nested
from graftlm.tables.layouts.packed import Packed
from graftlm.tables.layouts.shop import Shop
from graftlm.tables.layouts.spans import Spans
from graftlm.tables.layouts.where import parse_where
from graftlm.tables.recipe import Recipe
from graftlm.tables.table import PlacedRow, Table, check_width, match_column

# Each is recognised in the rows that those before it give.
LAYOUTS: dict[Any, type[Layout]] = {"shop": Shop, "chat": Chat, "nested": Nested, "packed": Packed, "spans": Spans}


def open_table(
    data: Any, reading: Reading, expect: Sequence[str], how: Recipe | Wanted, whole: bool = True, split: str = "train"
) -> Table:
    """Reads a table and shows its notes. With `whole=False`, a large one is not held in memory.

    `how` is a model's recipe, or else the named columns by which the layout is recognised.
    """
    if isinstance(data, Table):
        return data
    stored = how if isinstance(how, Recipe) else Recipe()
    reading = reading.replace(as_is=[*stored.as_is, *reading.as_is])
    table = read_table(data, reading, [*expect, *stored.sources], whole, split=split, recipe=stored)
    for message in table.notes:
        note(message)
    table.recipe = stored.replace(as_is=reading.as_is)
    table.media = _media_finder(table, reading, names_in(data))
    table = _with_layouts(table, expect) if isinstance(how, Recipe) else _recognised(table, reading, expect, how)
    return _picked(table, reading.where, expect)


def shape_row(table: Table, reading: Reading, recipe: Recipe) -> Table:
    """Applies a model's recipe to a table that holds one row from Python, the command line or a request."""
    table.recipe = recipe.replace(as_is=[*recipe.as_is, *reading.as_is])
    table.media = _media_finder(table, reading, names=[])
    return _picked(_with_layouts(table, (), silent=True), reading.where, ())


def layouts_of(recipe: Recipe) -> dict[str, Layout]:
    return {name: LAYOUTS[name].parse(options) for name, options in recipe.layouts.items() if name not in recipe.as_is}


def _media_finder(table: Table, reading: Reading, names: list[str]) -> MediaFinder:
    """`names` are the paths or addresses that the table was read from."""
    given: Path | None = None
    if reading.media is not None:
        given = mirror(reading.media)[0] if is_remote(reading.media) else user_path(reading.media)
        if not given.is_dir():
            fix = "Give --media the folder that holds the pictures or sounds."
            raise SettingError(f"{reading.media} is no folder.", fix)
    named = next((path for path in map(user_path, names[:1]) if path.is_dir()), None)
    searches = table.recognises("media")
    return MediaFinder(given, table.recipe.media, searches, searches and bool(names), reading.download, named)


def _recognised(table: Table, reading: Reading, expect: Sequence[str], wanted: Wanted) -> Table:
    own_columns = table.columns
    targets = {"target": wanted.target, "more_targets": list(wanted.more_targets)}
    if header := list(table.sides.values()) or reading.header:
        table.recipe = table.recipe.replace(header=header, sides=table.sides, separator=table.delimiter, **targets)
    for name, kind in LAYOUTS.items():
        if table.recognises(name) and (layout := kind.recognise(table, wanted)):
            table.recipe = table.recipe.replace(layouts=table.recipe.layouts | {name: layout.model_dump()})
            table = _with_layout(table, name, layout, expect, silent=False)
    if table.recipe.layouts:  # A new table's header is known by the columns that the inputs are made from.
        table.recipe = table.recipe.replace(sources=[name for name in own_columns if name in table.set_aside][:20])
    return table


def _with_layouts(table: Table, expect: Sequence[str], silent: bool = False) -> Table:
    for name, layout in layouts_of(table.recipe).items():
        if layout.applies_to(table):
            table = _with_layout(table, name, layout, expect, silent)
    return table


def _with_layout(table: Table, name: str, layout: Layout, expect: Sequence[str], silent: bool) -> Table:
    def renumbered(shaped: Table) -> Iterator[PlacedRow]:
        return ((number, line, cells) for number, (_, line, cells) in enumerate(layout.rows(table, shaped), 1))

    if isinstance(layout, Nested) and layout.unrolled:  # Its rows are a table of their own.
        shaped = replace(_derived(table, renumbered, expect), source=None, file=None, layout=None, shards=[])
        shaped.unrolled_from = table.source or table, partial(layout.rolled_up, table)
    else:
        shaped = _derived(table, partial(layout.rows, table), expect)
    if not silent:
        shaped.note_once(f"{table.name}: {layout.describe(table, shaped)}. --as-is {name} turns that off.")
    return shaped


def _derived(table: Table, rows: Callable[[Table], Iterator[PlacedRow]], expect: Sequence[str]) -> Table:
    """Returns the table of `rows`, which is large if `table` is and they are still many."""

    def start() -> Table:
        copies: Any = {name: getattr(table, name).copy() for name in ("columns", "set_aside", "never_numbers")}
        return replace(table.with_placed([]), totals={}, source=table.source or table, **copies)

    def with_columns() -> Iterator[PlacedRow]:
        known = set[str]()
        for row in rows(shaped):
            if not known.issuperset(row[2]):
                shaped.add_columns(row[2])
                known.update(shaped.columns)
                check_width(len(known), table.name)
            yield row

    shaped = start()
    if table.is_large:
        return first_pass(shaped, with_columns(), lambda: rows(start()), expect)
    return shaped.with_placed(list(with_columns()))


def _picked(table: Table, condition: str | None, expect: Sequence[str]) -> Table:
    if condition is None:
        return table
    test = parse_where(condition, table)
    picked = _derived(table, lambda _: (row for row in table.placed_rows() if row[2] and test(row)), expect)
    if not picked.length:
        fix = "Check the spelling and the case of the values in --where."
        raise SettingError(f"No row of {table.name} meets the condition {condition!r}.", fix)
    picked.note_once(f"{table.name}: --where picked {picked.length} of {table.length} rows.")
    return picked


def as_in_file(table: Table, columns: Mapping[str, Sequence[Any]], is_plain_text: bool) -> dict[str, Sequence[Any]]:
    """Returns new `columns` as they go into the table's own file, where a text may be part of a larger cell."""
    file = table.source or table
    written = dict[str, Sequence[Any]]()
    layouts = layouts_of(table.recipe).values() if table.source else ()
    fills: dict[str, list[Any]] = {}  # Several targets may be fields of one cell.
    for name, values in columns.items():
        fillings = (layout.filling(name, is_plain_text) for layout in layouts if name in table.columns)
        if (filling := next(filter(None, fillings), None)) and (column := match_column(filling[0], file.columns)):
            fills.setdefault(column, []).append((filling[1], values))
            written[column] = View(len(values), partial(_filler, fills[column]))
        else:
            written[name] = values
    return written


def _filler(fills: list[tuple[Callable[[str, Any], Any], Sequence[Any]]], index: int) -> Callable[[Any], Any] | None:
    return in_turn([partial(fill, texts[index]) for fill, texts in fills if texts[index] is not None])
