"""How the exports of Shopify, WooCommerce and Magento tie variants to products, and which columns run the shop."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from graftlm.core.cells import is_empty, to_text
from graftlm.tables.layouts.packed import pack, unpack
from graftlm.tables.table import PlacedRow, Table, fold, match_column

Row = dict[str, Any]
Owners = dict[int, list[int]]  # By the number of each row that is no product itself: the main rows of its products.


class Platform:
    """The patterns are matched with a column's folded name."""

    record_keeping: ClassVar[str]
    pictures: ClassVar[str]
    descriptions: ClassVar[str]  # The columns that hold HTML.
    options: ClassVar[str] = ""  # The columns that hold sizes or colours.

    def __init__(self, table: Table) -> None:
        self.unescapes = table.recognises("escapes")
        self.columns = table.columns

    def made(self, table: Table, target: str) -> bool:
        """Whether the table is an export of this platform, and the target belongs to whole products."""
        raise NotImplementedError

    def owners(self, rows: Iterable[PlacedRow]) -> Owners:
        raise NotImplementedError

    def column(self, *names: str) -> str:
        return next(filter(None, (match_column(name, self.columns) for name in names)), "")

    def why_set_aside(self, column: str) -> str | None:
        return "it is for running the shop" if re.fullmatch(self.record_keeping, fold(column)) else None

    def is_pictures(self, column: str) -> bool:
        return bool(re.fullmatch(self.pictures, fold(column)))

    def is_option(self, column: str) -> bool:
        return bool(re.fullmatch(self.options, fold(column)))

    def is_packed(self, column: str) -> bool:
        return False

    def gathers(self, column: str) -> bool:
        """Whether the variants' cells count even if the main row has one."""
        return False

    def cleaned(self, cells: Row, targets: Sequence[str]) -> Row:
        """Undoes the export's own escapes and fillers in one row."""
        return cells

    def completed(self, cells: Row) -> Row:
        """Has the last word on a product's cells."""
        return cells

    @classmethod
    def holds_html(cls, column: str) -> bool:
        return bool(re.fullmatch(cls.descriptions, fold(column)))

    @staticmethod
    def escaped(description: str) -> str:
        return description


def _text(row: Row, column: str) -> str:
    return "" if is_empty(cell := row.get(column)) else to_text(cell)


class Shopify(Platform):
    """A product's rows share a handle, and only the first has its title. Both of Shopify's sets of names count."""

    record_keeping = (
        r"(url )?handle|published.*|status"
        r"|(variant )?(sku|barcodes?|inventory .*|fulfillment service|requires shipping)"
        r"|(variant )?(taxable|tax code)|charge tax|continue selling.*|cost per item|gift card|seo .*|image position"
        r"|image alt text|google shopping.*|(included|price|compare at price) / .*|option\d linked to|variant image.*"
        r"|(variant )?weight unit.*|unit price .*|.*product\.metafields\.shopify--discovery.*"
    )
    pictures = r"image src|product image url"
    descriptions = r"body \(html\)|description"
    options = r"option\d value"

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.handle, self.title = self.column("Handle", "URL handle"), self.column("Title")
        self.picture = self.column("Image Src", "Product image URL")
        self.variant_picture = self.column("Variant Image", "Variant image URL")

    def made(self, table: Table, target: str) -> bool:
        own = self.column("Body (HTML)", "Option1 Value", "Variant SKU", "Variant Price") or (
            self.title and self.picture
        )
        texts = defaultdict[str, set[str]](set)
        for row in table.rows if self.handle and own else ():
            texts[_text(row, self.handle)] |= {str(row.get(self.column(target)) or "").strip()} - {""}
        differing = 0 if self.holds_html(target) else sum(len(found) > 1 for found in texts.values())
        return bool(texts) and 10 * differing <= len(texts)

    def owners(self, rows: Iterable[PlacedRow]) -> Owners:
        """A row with a title of its own is another product, even under the same handle."""
        members, owners = defaultdict(list), Owners()
        for number, _, row in rows:
            members[_text(row, self.handle) or number].append((_text(row, self.title), number))
        for group in members.values():
            mains = {title: number for title, number in reversed(group) if title}
            first = min(mains.values(), default=group[0][1])
            owners |= {number: [main] for title, number in group if (main := mains.get(title, first)) != number}
        return owners

    def gathers(self, column: str) -> bool:
        return True  # The main row is the first variant too.

    def cleaned(self, cells: Row, targets: Sequence[str]) -> Row:
        if "Default Title" in (value for value in cells.values() if isinstance(value, str)):  # It has no options.
            cells = {name: cell for name, cell in cells.items() if not fold(name).startswith("option1 ")}
        if self.picture and self.variant_picture in cells:
            cells[self.picture] = "\n".join(
                filter(None, (_text(cells, self.picture), _text(cells, self.variant_picture)))
            )
        return cells


class WooCommerce(Platform):
    """A variation names its parent by SKU or as id:N. Headers follow the shop's language, but the types do not."""

    record_keeping = (
        r"id|type|sku|parent|gtin.*|published|is featured\?|visibility in catalog(ue)?"
        r"|date sale price .*|tax (status|class)"
        r"|in stock\?|stock|low stock amount|backorders allowed\?|sold individually\?|allow customer reviews\?|position"
        r"|purchase note|shipping class|download .*|grouped products|upsells|cross-sells|external url|button text"
        r"|attribute \d+ (visible|global|default)|meta: (_|rank math).*"
    )
    pictures = r"images|bilder|imágenes|immagini|imagens|afbeeldingen"
    descriptions = (
        r"(short )?description|(kurz)?beschreibung|descripción( corta)?|description courte"
        r"|(breve )?descrizione( breve)?|descrição( curta| breve)?|(korte )?(be|om)schrijving"
    )
    options = r"attribute \d+ value\(s\)"
    _TYPE = re.compile(
        r"(simple|variable|variation|grouped|external|[\w-]*subscription\w*)(, ?(downloadable|virtual))*"
    )

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.id, self.type = self.column("ID"), self.column("Type", "Typ", "Tipo")
        self.sku = self.column("SKU", "Artikelnummer", "UGS", *["COD", "REF"] * bool(self.column("Tipo")))
        self.parent = self.column("Parent", "Übergeordnetes Produkt", "Superior", "Genitore", "Ascendente", "Hoofd")

    def made(self, table: Table, target: str) -> bool:
        types = [text for row in table.rows if (text := _text(row, self.type))]
        if types and (self.sku or self.parent or self.column("Regular price")):
            return 2 * sum(bool(self._TYPE.fullmatch(text)) for text in types) > len(types)
        has_own = self.column("Short description", "Attribute 1 name", "In stock?", "Is featured?", "Tax status")
        return bool(has_own and self.column("Regular price") and (self.id or self.sku) and not self.type)

    def owners(self, rows: Iterable[PlacedRow]) -> Owners:
        numbers, parents = dict[str, int](), dict[int, str]()
        for number, _, row in rows:
            if (parent := _text(row, self.parent)) and "variation" in (_text(row, self.type) or "variation"):
                parents[number] = parent
            else:
                numbers |= {f"id:{_text(row, self.id)}": number, _text(row, self.sku): number}
        # The variations of a product that the export lacks still belong together.
        mains = {
            number: numbers.get(f"id:{parent}")
            if parent not in numbers and f"id:{parent}" in numbers
            else numbers.setdefault(parent, number)
            for number, parent in parents.items()
        }
        return {number: [main] for number, main in mains.items() if main and main != number}

    def why_set_aside(self, column: str) -> str | None:
        return (
            "it is for running the shop"
            if column in (self.type, self.sku, self.parent)
            else super().why_set_aside(column)
        )

    def cleaned(self, cells: Row, targets: Sequence[str]) -> Row:
        """The export puts an apostrophe before what a spreadsheet would run, and a backslash before an item's comma.

        In a description, it writes a line break as a backslash and an n, and doubles a real backslash before an n.
        """
        for name, cell in cells.items():
            if not isinstance(cell, str) or not ("\\" in cell or cell.startswith("'")):
                continue
            cell = re.sub(r"\A'(?=[-=+@\t\r])", "", cell) if self.unescapes else cell
            if self.holds_html(name):
                cell = "\\n".join(re.sub(r"(\r?\n|\r)?\\n", "\n", part) for part in cell.split("\\\\n"))
            elif self.unescapes and name not in targets:  # A list that is written needs them, to stay in its items.
                cell = cell.replace("\\,", ",")
            cells[name] = cell
        return cells

    @staticmethod
    def escaped(description: str) -> str:
        return description.replace("\\n", "\\\\n")  # The importer takes a real line break as it is.


class Magento(Platform):
    """A configurable product lists the SKUs of its variants. A store view's row overrides a product in that view."""

    record_keeping = (
        r"sku|store view code|product (type|websites|online|options container)|tax class name|visibility|url key"
        r"|meta .*|is in stock|gift message .*"
        r"|(created|updated) at|.* (from|to) date|.* image label|display product options in|map .*|msrp .*"
        r"|custom (design.*|layout update|options)|page layout|(.* )?qty( .*)?|use config .*|allow backorders"
        r"|notify on stock below|manage stock|is decimal divided|website id|configurable variation.*|bundle .*"
        r"|(related|crosssell|upsell|associated) (skus|position)|additional image labels|hide from product page"
        r"|deferred stock update|downloadable .*|(small|thumbnail|swatch) image"
    )
    pictures = r"(base|small|thumbnail|swatch) image|additional images"
    descriptions = r"(short )?description"
    _NO_ATTRIBUTES = ("sku", "price", "image", "display", "default", "has_options", "required_options")

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.sku, self.view = self.column("sku"), self.column("store_view_code")
        self.variations, self.attributes = self.column("configurable_variations"), self.column("additional_attributes")

    def made(self, table: Table, target: str) -> bool:
        return bool(
            self.sku and (self.variations or (self.column("product_type") and self.column("attribute_set_code")))
        )

    def owners(self, rows: Iterable[PlacedRow]) -> Owners:
        numbers, parents, views = dict[str, int](), defaultdict[str, list[int]](list), dict[int, str]()
        for number, _, row in rows:
            if _text(row, self.view):
                views[number] = _text(row, self.sku)
            elif sku := _text(row, self.sku):
                numbers.setdefault(sku, number)
            for child in () if number in views else (unpack(row.get(self.variations)) or {}).get("sku", ()):
                parents[child].append(number)
        owners = {numbers[sku]: mains for sku, mains in parents.items() if sku in numbers and numbers[sku] not in mains}
        # A store view's row is a product only where the export has no default row for it.
        return owners | {number: [] for number, sku in views.items() if numbers.setdefault(sku, number) != number}

    def is_packed(self, column: str) -> bool:
        return column == self.attributes

    def completed(self, cells: Row) -> Row:
        """The list of variants has their sizes and colours too, which counts where the export lacks their rows."""
        if (pairs := unpack(cells[self.attributes]) if self.attributes in cells else {}) is None or not self.attributes:
            return cells
        pairs |= {key: values for key, values in (unpack(cells.get(self.variations)) or {}).items() if key not in pairs}
        return cells | {self.attributes: pack({key: pairs[key] for key in pairs if key not in self._NO_ATTRIBUTES})}


PLATFORMS: dict[str, type[Platform]] = {"Shopify": Shopify, "Magento": Magento, "WooCommerce": WooCommerce}
