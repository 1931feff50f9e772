"""How the exports of Shopify, WooCommerce and Magento tie variants to products, and which columns run the shop."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from graftlm.tables.layouts.packed import pack, unpack
from graftlm.tables.table import Table, TableRow, fold, most
from graftlm.tables.values.plain import text_or_blank

Owners = dict[int, list[int]]  # By the number of each row that is no product itself: the main rows of its products.


class Platform:
    """The patterns are matched with a column's folded name."""

    record_keeping: ClassVar[str]
    pictures: ClassVar[str]
    descriptions: ClassVar[str]  # The columns that hold HTML.
    options: ClassVar[str] = ""  # The columns that hold sizes or colours.
    gathers: ClassVar[bool] = False  # Whether the variants' cells count even if the main row has one.
    attributes = ""  # The column that holds a list of key=value.

    def __init__(self, table: Table) -> None:
        self.table = table
        self.for_the_shop = self.matching(self.record_keeping)

    def made(self, target: str) -> bool:
        """Whether the table is an export of this platform, and the target belongs to whole products."""
        raise NotImplementedError

    def owners(self) -> Owners:
        raise NotImplementedError

    def column(self, *names: str) -> str:
        return next(iter(self.table.present(names)), "")

    def matching(self, pattern: str) -> list[str]:
        return [column for column in self.table.columns if re.fullmatch(pattern, fold(column))]

    def cleaned(self, cells: TableRow, targets: Sequence[str]) -> TableRow:
        """Undoes the export's own escapes and fillers in one row."""
        return cells

    def completed(self, cells: TableRow) -> TableRow:
        """Has the last word on a product's cells."""
        return cells

    @classmethod
    def holds_html(cls, column: str) -> bool:
        return bool(re.fullmatch(cls.descriptions, fold(column)))

    @staticmethod
    def escaped(description: str) -> str:
        return description


def _text(row: TableRow, column: str) -> str:
    return text_or_blank(row.get(column))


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
    gathers = True  # The main row is the first variant too.

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.handle = self.column("Handle", "URL handle")
        self.title = self.column("Title")
        self.picture = self.column("Image Src", "Product image URL")
        self.variant_picture = self.column("Variant Image", "Variant image URL")

    def made(self, target: str) -> bool:
        own = self.column("Body (HTML)", "Option1 Value", "Variant SKU", "Variant Price")
        texts = defaultdict[str, set[str]](set)
        for row in self.table.rows if self.handle and (own or (self.title and self.picture)) else ():
            texts[_text(row, self.handle)] |= {str(row.get(self.column(target)) or "").strip()} - {""}
        differing = 0 if self.holds_html(target) else sum(len(found) > 1 for found in texts.values())
        return bool(texts) and 10 * differing <= len(texts)

    def owners(self) -> Owners:
        """A row with a title of its own is another product, even under the same handle."""
        members = defaultdict(list)
        owners = Owners()
        for number, _, row in self.table.placed_rows():
            members[_text(row, self.handle) or number].append((_text(row, self.title), number))
        for group in members.values():
            mains = {title: number for title, number in reversed(group) if title}
            first = min(mains.values(), default=group[0][1])
            owners |= {number: [main] for title, number in group if (main := mains.get(title, first)) != number}
        return owners

    def cleaned(self, cells: TableRow, targets: Sequence[str]) -> TableRow:
        if "Default Title" in (value for value in cells.values() if isinstance(value, str)):  # It has no options.
            cells = {name: cell for name, cell in cells.items() if not fold(name).startswith("option1 ")}
        if self.picture and self.variant_picture in cells:
            pictures = _text(cells, self.picture), _text(cells, self.variant_picture)
            cells[self.picture] = "\n".join(filter(None, pictures))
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
        self.id = self.column("ID")
        self.type = self.column("Type", "Typ", "Tipo")
        self.sku = self.column("SKU", "Artikelnummer", "UGS", *(("COD", "REF") if self.column("Tipo") else ()))
        self.parent = self.column("Parent", "Übergeordnetes Produkt", "Superior", "Genitore", "Ascendente", "Hoofd")
        self.for_the_shop += filter(None, (self.type, self.sku, self.parent))
        self.unescapes = table.recognises("escapes")

    def made(self, target: str) -> bool:
        types = [text for row in self.table.rows if (text := _text(row, self.type))]
        if types and (self.sku or self.parent or self.column("Regular price")):
            return most(map(self._TYPE.fullmatch, types))
        has_own = self.column("Short description", "Attribute 1 name", "In stock?", "Is featured?", "Tax status")
        return bool(has_own and self.column("Regular price") and (self.id or self.sku) and not self.type)

    def owners(self) -> Owners:
        numbers = dict[str, int]()
        parents = dict[int, str]()
        for number, _, row in self.table.placed_rows():
            if (parent := _text(row, self.parent)) and "variation" in (_text(row, self.type) or "variation"):
                parents[number] = parent
            else:
                numbers |= {f"id:{_text(row, self.id)}": number, _text(row, self.sku): number}
        owners = Owners()
        for number, parent in parents.items():
            # The variations of a product that the export lacks still belong together.
            main = numbers.get(parent) or numbers.get(f"id:{parent}") or numbers.setdefault(parent, number)
            if main != number:
                owners[number] = [main]
        return owners

    def cleaned(self, cells: TableRow, targets: Sequence[str]) -> TableRow:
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
        self.sku = self.column("sku")
        self.view = self.column("store_view_code")
        self.variations = self.column("configurable_variations")
        self.attributes = self.column("additional_attributes")

    def made(self, target: str) -> bool:
        has_own = self.variations or (self.column("product_type") and self.column("attribute_set_code"))
        return bool(self.sku and has_own)

    def owners(self) -> Owners:
        numbers = dict[str, int]()
        parents = defaultdict[str, list[int]](list)
        views = dict[int, str]()
        for number, _, row in self.table.placed_rows():
            if _text(row, self.view):
                views[number] = _text(row, self.sku)
            elif sku := _text(row, self.sku):
                numbers.setdefault(sku, number)
            for child in () if number in views else (unpack(row.get(self.variations)) or {}).get("sku", ()):
                parents[child].append(number)
        owners = {numbers[sku]: mains for sku, mains in parents.items() if sku in numbers and numbers[sku] not in mains}
        # A store view's row is a product only where the export has no default row for it.
        return owners | {number: [] for number, sku in views.items() if numbers.setdefault(sku, number) != number}

    def completed(self, cells: TableRow) -> TableRow:
        """The list of variants has their sizes and colours too, which counts where the export lacks their rows."""
        if (pairs := unpack(cells[self.attributes]) if self.attributes in cells else {}) is None or not self.attributes:
            return cells
        pairs |= {key: values for key, values in (unpack(cells.get(self.variations)) or {}).items() if key not in pairs}
        return cells | {self.attributes: pack({key: pairs[key] for key in pairs if key not in self._NO_ATTRIBUTES})}


PLATFORMS: dict[str, type[Platform]] = {"Shopify": Shopify, "Magento": Magento, "WooCommerce": WooCommerce}
