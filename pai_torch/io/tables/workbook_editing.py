"""Fill empty cells of an Excel sheet, in its XML.

Saving through openpyxl would drop charts, images and the stored results of formulas.
"""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any
from xml.dom import minidom

from openpyxl.utils import column_index_from_string, get_column_letter

from pai_torch.core.errors import InputError
from pai_torch.io.tables.workbooks import WorkbookReader


class WorkbookEditor:
    """Edits `content`, the bytes that `reader` has read. Cells are keyed by their position in the row."""

    def __init__(self, content: bytes, reader: WorkbookReader) -> None:
        self._archive, self._reader = zipfile.ZipFile(io.BytesIO(content)), reader
        self._workbook, relationships = map(self._parse_part, ("xl/workbook.xml", "xl/_rels/workbook.xml.rels"))
        sheet = next(x for x in _find_all(self._workbook, "sheet") if x.getAttribute("name") == reader.sheet_name)
        identifier = next(value for (_, name), value in sheet.attributes.itemsNS() if name == "id")
        targets = {x.getAttribute("Id"): x.getAttribute("Target") for x in _find_all(relationships, "Relationship")}
        self._sheet_path = targets[identifier][1:] if targets[identifier][0] == "/" else f"xl/{targets[identifier]}"
        self._sheet = self._parse_part(self._sheet_path)
        (self._data,) = _find_all(self._sheet, "sheetData")
        if not all(x.hasAttribute("r") for name in ("row", "c") for x in _find_all(self._data, name)):
            raise InputError("its cells have no references; save it again with Excel or LibreOffice")

    def fill_cells(self, row_number: int, cells: Mapping[int, Any], *, is_new_row: bool = False) -> None:
        """Set `cells` in a 1-based row. A formula, or with `is_new_row` any value, there is an `InputError`."""
        row = self._get_child(self._data, "row", str(row_number))
        if row.hasAttribute("spans"):
            row.removeAttribute("spans")
        for position, value in cells.items():
            cell = self._get_child(row, "c", reference := f"{get_column_letter(position + 1)}{row_number}")
            if _find_all(cell, "f") or (is_new_row and any(x.firstChild for x in cell.childNodes)):
                raise InputError(f"cell {reference} has a formula or a value; insert empty rows below the last row")
            for child in list(cell.childNodes):
                cell.removeChild(child)
            # An inline string is never a formula.
            is_number = type(value) in (int, float)
            cell.setAttribute("t", "n" if is_number else "inlineStr")
            parent = cell
            for name in ("v",) if is_number else ("is", "t"):
                parent = parent.appendChild(self._create_element(name))
            parent.appendChild(self._sheet.createTextNode(str(value)))

    def insert_rows(self, previous_row_number: int | None, rows: Sequence[Mapping[int, Any]]) -> None:
        """Fill the rows after a data row, or after the last row with a value. No cell moves."""
        if previous_row_number is None:
            filled = [x for x in _find_all(self._data, "row") if _find_all(x, "v") or _find_all(x, "t")]
            previous_row_number = (self._reader.header.first_data_row or int(filled[-1].getAttribute("r")) + 1) - 1
        for number, cells in enumerate(rows, previous_row_number + 1):
            self.fill_cells(number, cells, is_new_row=True)
        # An Excel table that ended at the previous row keeps its range. The sheet's own range is optional.
        for dimension in _find_all(self._sheet, "dimension"):
            dimension.parentNode.removeChild(dimension)

    def serialize(self) -> bytes:
        """Return the edited workbook, marked for recalculation when it is opened."""
        for settings in _find_all(self._workbook, "calcPr"):
            settings.setAttribute("fullCalcOnLoad", "1")
        parts, output = {self._sheet_path: self._sheet, "xl/workbook.xml": self._workbook}, io.BytesIO()
        with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in self._archive.namelist():
                archive.writestr(name, parts[name].toxml("utf-8") if name in parts else self._archive.read(name))
        return output.getvalue()

    def _parse_part(self, name: str) -> Any:
        # Unlike ElementTree, minidom keeps the namespace declarations that Excel requires.
        return minidom.parseString(self._archive.read(name))

    def _create_element(self, name: str) -> Any:
        return self._sheet.createElementNS(self._data.namespaceURI, self._data.tagName.replace("sheetData", name))

    def _get_child(self, parent: Any, name: str, reference: str) -> Any:
        """Return the row or the cell with `reference`, which is inserted in order if it does not exist."""

        def get_index(text: str) -> int:
            return int(text) if name == "row" else column_index_from_string(re.sub(r"\d", "", text))

        siblings = (x for x in parent.childNodes if x.localName == name)
        following = next((x for x in siblings if get_index(x.getAttribute("r")) >= get_index(reference)), None)
        if following is not None and following.getAttribute("r") == reference:
            return following
        child = self._create_element(name)
        child.setAttribute("r", reference)
        return parent.insertBefore(child, following)


def _find_all(node: Any, name: str) -> list[Any]:
    return node.getElementsByTagNameNS("*", name)
