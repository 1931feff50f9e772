"""Sets cells in one sheet of a workbook, and copies all its other parts byte for byte.

Saving with openpyxl instead would drop the stored results of formulas, shapes, and whatever else it does not model.
minidom is used because ElementTree renames namespace prefixes, which Excel refers to by name.
"""

import io
import posixpath
import re
import zipfile
from typing import Any, NamedTuple
from xml.dom import minidom

_WORKBOOK = "xl/workbook.xml"


class Cell(NamedTuple):
    type: str  # "s" for text, "n" for a number, "b" for true or false
    text: str


class Sheet:
    """Lines count from 1 and positions from 0."""

    def __init__(self, workbook: bytes, title: str) -> None:
        self.archive = zipfile.ZipFile(io.BytesIO(workbook))
        self.book = minidom.parseString(self.archive.read(_WORKBOOK))
        self.part = self._part_of(title)
        self.document = minidom.parseString(self.archive.read(self.part))
        self.data: Any = _children(self.document.documentElement, "sheetData")[0]
        self.rows: dict[int, Any] = {}
        self.width = line = 0
        for row in _children(self.data, "row"):
            line = int(row.getAttribute("r") or line + 1)
            row.setAttribute("r", str(line))
            self.rows[line] = row

    def has_formula(self, line: int, position: int) -> bool:
        cell = self._cells(line).get(position)
        return cell is not None and bool(_children(cell, "f"))

    def put(self, line: int, position: int, value: Cell, style_of: int | None = None) -> None:
        """Keeps the cell's format. One that has none takes that of the position `style_of` in its line."""
        cells = self._cells(line)
        row = self.rows[line]
        cell = self._element("c", r=_reference(line, position), t="inlineStr" if value.type == "s" else value.type)
        if (model := cells.get(position) or cells.get(-1 if style_of is None else style_of)) and model.hasAttribute(
            "s"
        ):
            cell.setAttribute("s", model.getAttribute("s"))
        if value.type == "s":
            holder = cell.appendChild(self._element("is")).appendChild(self._element("t"))
            holder.setAttribute("xml:space", "preserve")
        else:
            holder = cell.appendChild(self._element("v"))
        holder.appendChild(self.document.createTextNode(value.text))
        if position in cells:
            row.replaceChild(cell, cells[position])
        else:
            row.insertBefore(cell, next((cells[other] for other in cells if other > position), None))
        if row.hasAttribute("spans"):
            row.removeAttribute("spans")  # a hint about the row's extent, now out of date
        self.width = max(self.width, position + 1, max(cells, default=0) + 1)

    def save(self) -> bytes:
        # Streaming readers, pandas among them, trust this range and would not see cells outside it.
        for dimension in _children(self.document.documentElement, "dimension"):
            width = max(self.width, _position(dimension.getAttribute("ref").split(":")[-1]) + 1)
            dimension.setAttribute("ref", f"A1:{_reference(max(self.rows), width - 1)}")
        for calculation in _children(self.book.documentElement, "calcPr"):
            calculation.setAttribute("fullCalcOnLoad", "1")  # formulas may refer to the cells that changed
        changed = {self.part: self.document.toxml("utf-8"), _WORKBOOK: self.book.toxml("utf-8")}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in self.archive.namelist():
                archive.writestr(name, changed.get(name) or self.archive.read(name))
        return buffer.getvalue()

    def _part_of(self, title: str) -> str:
        sheet = next(
            node for node in self.book.getElementsByTagNameNS("*", "sheet") if node.getAttribute("name") == title
        )
        link = next(value for (_, name), value in sheet.attributes.itemsNS() if name == "id")
        links = minidom.parseString(self.archive.read("xl/_rels/workbook.xml.rels")).documentElement
        target = next(node for node in _children(links, "Relationship") if node.getAttribute("Id") == link)
        return posixpath.normpath(posixpath.join("/xl", target.getAttribute("Target"))).lstrip("/")

    def _cells(self, line: int) -> dict[int, Any]:
        if line not in self.rows:
            later = min((other for other in self.rows if other > line), default=0)
            self.rows[line] = self.data.insertBefore(self._element("row", r=str(line)), self.rows.get(later))
        cells, position = {}, -1
        for cell in _children(self.rows[line], "c"):
            position = _position(cell.getAttribute("r")) if cell.hasAttribute("r") else position + 1
            cells[position] = cell
        return cells

    def _element(self, name: str, **attributes: str) -> Any:
        prefix = f"{self.data.prefix}:" if self.data.prefix else ""
        element = self.document.createElementNS(self.data.namespaceURI, prefix + name)
        for key, value in attributes.items():
            element.setAttribute(key, value)
        return element


def _children(node: Any, name: str) -> list[Any]:
    return [child for child in node.childNodes if child.localName == name]


def _reference(line: int, position: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(position + 1)}{line}"


def _position(reference: str) -> int:
    number = 0
    for letter in re.sub(r"[^A-Z]", "", reference.upper()):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
