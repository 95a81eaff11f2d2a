"""Fill cells and insert rows in a delimited text file. Every other byte stays as it is."""

import codecs
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pai_torch.io.tables.delimited import DelimitedReader


class TextEditor:
    """Edits `content`, the bytes that `reader` has read. Cells are keyed by their position in the row."""

    def __init__(self, content: bytes, reader: DelimitedReader, encoding: str, decimal: str) -> None:
        # These codecs would add a byte order mark, or change the byte order. The others keep a mark as a character.
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        if self._encoding in ("utf-16", "utf-32"):
            self._encoding += "-le" if content.startswith(codecs.BOM_UTF16_LE) else "-be"
        self._reader, self._decimal = reader, decimal
        self._lines = io.StringIO(content.decode(self._encoding), newline="").readlines()

    def fill_cells(self, row_number: int, cells: Mapping[int, Any]) -> None:
        """Replace `cells` in the record that starts at the 1-based line `row_number`."""
        start, stop = row_number - 1, self._find_record_end(row_number)
        record = "".join(self._lines[start:stop])
        text, delimiter = record.rstrip("\r\n"), re.escape(self._reader.delimiter)
        texts = re.findall(rf'( *"(?:[^"]|"")*"|[^{delimiter}]*){delimiter}', text + self._reader.delimiter)
        for position, value in cells.items():
            texts[position] = self._format_cell(value)
        self._lines[start:stop] = [self._reader.delimiter.join(texts) + record[len(text) :]]

    def insert_rows(self, previous_row_number: int | None, rows: Sequence[Mapping[int, Any]]) -> None:
        """Insert `rows` after a data row, or at the end of the file."""
        index = len(self._lines) if previous_row_number is None else self._find_record_end(previous_row_number)
        newline = next(
            (match[0] for line in self._lines[index - 1 :: -1] if (match := re.search(r"[\r\n]+", line))), "\n"
        )
        if not self._lines[index - 1].endswith(("\r", "\n")):
            self._lines[index - 1] += newline
        positions = range(self._reader.header.num_cells)
        self._lines[index:index] = [
            self._reader.delimiter.join(self._format_cell(row.get(position, "")) for position in positions) + newline
            for row in rows
        ]

    def serialize(self) -> bytes:
        """Return the edited file, in its original encoding."""
        return "".join(self._lines).encode(self._encoding)

    def _find_record_end(self, row_number: int) -> int:
        """Return the index of the line after a record, which has several lines if a quoted cell has a line break."""
        lines = iter(self._lines[row_number - 1 :])
        next(self._reader.split_records(lines, row_number, strict=False))
        return len(self._lines) - len(list(lines))

    def _format_cell(self, value: Any) -> str:
        text = str(value)
        if isinstance(value, float):
            # A reader could take the mark in 1.234 for a thousands separator, but not the one in 1.2340.
            text = re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", text.removesuffix(".0")).replace(".", self._decimal)
        needs_quotes = any(character in text for character in f'"\r\n{self._reader.delimiter}')
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text
