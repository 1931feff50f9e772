"""A shop's export, in which a product has a row for each variant or picture. Together they make one example."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Self

from graftlm.core.cells import is_empty, to_text
from graftlm.media.files import split_names
from graftlm.tables.layouts.base import Filling, Layout, Wanted
from graftlm.tables.layouts.packed import pack, pairs_of
from graftlm.tables.layouts.platforms import PLATFORMS, Platform
from graftlm.tables.table import PlacedRow, Table, TableRow
from graftlm.tables.values.numbers import is_gap, number_of


class Shop(Layout):
    platform: str
    target: str  # A product's text is that of its main row alone.
    named: list[str] = []  # The variants' cells count in these columns, even if they run the shop.
    more_targets: list[str] = []

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        for name, kind in PLATFORMS.items():
            if (platform := kind(table)).made(wanted.target):
                named = list(filter(wanted.is_named, table.columns))
                target, *more = (platform.column(each) or each for each in wanted.targets)
                return cls(platform=name, target=target, named=named, more_targets=more)
        return None

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        """One pass finds which rows belong together, and a second gathers them. Only the products are held."""
        platform = PLATFORMS[self.platform](table)
        shaped.set_aside |= dict.fromkeys(platform.for_the_shop, "it is for running the shop")
        shaped.never_numbers.update(platform.matching(platform.options))
        owners = platform.owners()
        pictures = platform.matching(platform.pictures)
        targets = list(table.present([self.target, *self.more_targets]))
        products = defaultdict[int, _Product](_Product)
        other_texts = Counter[str]()
        unused = {*targets, *shaped.set_aside} - table.present(self.named).keys()
        for number, line, row in table.placed_rows():
            cells = platform.cleaned({name: cell for name, cell in row.items() if not is_empty(cell)}, targets)
            for owner in owners.get(number, [number]) if cells else ():
                if owner == number:
                    products[owner].line = line
                    products[owner].main = cells
                else:
                    products[owner].add({name: cell for name, cell in cells.items() if name not in unused})
                    products[owner].texts |= {(name, hash(str(cells[name]))) for name in targets if name in cells}
        for number in sorted(products):
            product = products.pop(number)
            other_texts.update(name for name, text in product.texts if text != hash(str(product.main.get(name))))
            yield number, product.line, platform.completed(product.merged(platform, pictures, shaped.never_numbers))
        for target, count in other_texts.items():
            table.note_once(
                f"{table.name}: skipped {count} text(s) in the {target!r} of variants, since a product's text is "
                "that of its main row. --as-is shop makes each row an example."
            )

    def describe(self, table: Table, shaped: Table) -> str:
        return f"read as a {self.platform} export, whose {table.length} rows are {shaped.length} products"

    def filling(self, column: str, is_plain_text: bool) -> Filling | None:
        platform = PLATFORMS[self.platform]
        return (column, partial(_description, platform, is_plain_text)) if platform.holds_html(column) else None


def _description(platform: type[Platform], is_plain_text: bool, text: str, _: Any) -> str:
    """The shop shows the cell as HTML, so plain text needs its escapes and line breaks there."""
    text = html.escape(text, quote=False).replace("\n", "<br>\n") if is_plain_text else text
    # An importer would keep the apostrophe that stops a spreadsheet from running such a text. An entity needs none.
    return platform.escaped(re.sub(r"\A\s*([-=+@])", lambda sign: f"&#{ord(sign[1])};", text))


class _Product:
    def __init__(self) -> None:
        self.line = 0
        self.main = TableRow()
        self.variants = defaultdict[str, dict[str, Any]](dict)  # By column: the other rows' distinct cells.
        self.texts = set[tuple[str, int]]()  # The hashes of those rows' texts, each with its column.

    def add(self, cells: TableRow) -> None:
        for name, cell in cells.items():
            self.variants[name].setdefault(str(cell), cell)

    def merged(self, platform: Platform, pictures: Collection[str], options: Collection[str]) -> TableRow:
        cells = dict(self.main)
        for name, others in self.variants.items():
            own = [self.main[name]] if name in self.main else []
            if name in pictures:
                files = (split_names(str(cell), platform.table.folder) for cell in (*own, *others.values()))
                cells[name] = list(dict.fromkeys(chain.from_iterable(files)))
            elif name == platform.attributes:  # A key that the main row has keeps its value.
                cells[name] = pack(_merged_pairs(others.values()) | (pairs_of(own[0]) if own else {}))
            elif not own or platform.gathers:
                cells[name] = _joined([*own, *others.values()], as_range=name not in options)
        return cells


def _merged_pairs(cells: Iterable[Any]) -> dict[str, list[str]]:
    pairs = defaultdict[str, list[str]](list)
    for cell in cells:
        for key, values in pairs_of(cell).items():
            pairs[key] += values
    return {key: list(dict.fromkeys(values)) for key, values in pairs.items()}


def _joined(cells: list[Any], as_range: bool) -> Any:
    """Several prices or weights become a range, which still counts as a number."""
    distinct = {to_text(cell): cell for cell in cells if not (as_range and is_gap(cell))}
    if len(distinct) < 2:
        return next(iter(distinct.values()), cells[0])
    numbers = {text: number_of(cell) for text, cell in distinct.items()}
    if as_range and None not in numbers.values():
        low, *_, high = sorted(numbers, key=lambda text: numbers[text] or 0)
        return low if numbers[low] == numbers[high] else f"{low} to {high}"
    return "; ".join(distinct)
