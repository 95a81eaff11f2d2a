"""Read text files with comma, semicolon, tab or pipe separators."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pai_torch.core.errors import InputError
from pai_torch.io.tables.cells import MISSING_MARKERS
from pai_torch.io.tables.header import MAX_HEAD_ROWS, find_header, is_comment, is_value, read_head
from pai_torch.io.tables.options import TableOptions

_SEPARATORS = "\t;|,"
# The delimiter of a one-column file, a control character that text does not contain.
_UNIT_SEPARATOR = "\x1f"
_BLOCK_SIZE = 1 << 23


class DelimitedReader:
    """Read a text file in blocks. Every cell stays text."""

    def __init__(self, path: Path, options: TableOptions, expected_columns: Sequence[str]) -> None:
        self._path, self._encoding = path, options.encoding
        num_skipped_lines = (options.header_row or 1) - 1
        with path.open(encoding=self._encoding, newline="") as file:
            directive = re.match(r'"?sep=([^\r\n"])', file.readline(100), re.IGNORECASE)
            file.seek(0)
            num_skipped_lines = max(num_skipped_lines, bool(directive))
            remaining_lines = islice(file, num_skipped_lines, None)
            lines = list(islice(remaining_lines, MAX_HEAD_ROWS))
            self.separator = directive[1] if directive else _detect_separator(lines)
            self.delimiter = self.separator or _UNIT_SEPARATOR
            # A quote after a separator and a space opens a quoted cell only if the padding is skipped.
            padded_quote = re.compile(rf'^[^"]*{re.escape(self.delimiter)} +"')
            self._skip_spaces = any(map(padded_quote.match, lines))
            records = self.split_records(chain(lines, remaining_lines), num_skipped_lines + 1, strict=False)
            head = read_head(records, options.header_row)
        self.header = find_header(head, options.header_row, expected_columns)
        self.columns, self.notes = list(self.header.names.values()), self.header.notes

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the data rows, indexed by line number."""
        if (line_number := self.header.first_data_row) is None:
            return
        with self._path.open(encoding=self._encoding, newline="") as file:
            for _ in islice(file, line_number - 1):
                pass
            while lines := file.readlines(_BLOCK_SIZE):
                block = self._parse_regular_lines(lines, line_number)
                if block is None:
                    block = self._parse_irregular_lines(lines, file, line_number)
                yield block
                line_number += len(lines)

    def split_records(self, lines: Iterable[str], first_line: int, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each record. A comment has no cells."""
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self._skip_spaces, strict=strict)
        line_number = first_line
        try:
            for cells in reader:
                yield line_number, [] if is_comment(cells) else cells
                line_number = first_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"line {line_number} has an unbalanced quote or an oversized cell ({error})") from None

    def _parse_regular_lines(self, lines: list[str], first_line: int) -> pd.DataFrame | None:
        """Parse at C speed if every line is one well-quoted record with the header's length. Return None otherwise."""
        names, text = self.header.names, "".join(lines)
        if self._skip_spaces or "```" in text or (self.separator is None and "#" in text):
            return None
        if '"' in text:
            delimiter = f"\\x{{{ord(self.delimiter):x}}}"
            cell = f'("([^"]|"")*"|[^"{delimiter}][^{delimiter}]*|)'
            if pc.match_substring_regex(pa.array(lines), f"^{cell}({delimiter}{cell})*[\r\n]*$").false_count:
                return None
        fields, data = [str(position) for position in range(self.header.num_cells)], text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=fields, block_size=len(data) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.large_string())),
            )
        except ValueError:
            return None
        unnamed = (column for position, column in enumerate(table.columns) if position not in names)
        if len(table) != len(lines) or any(pc.any(pc.not_equal(column, "")).as_py() for column in unnamed):
            return None
        block = table.select(list(names)).rename_columns(self.columns).to_pandas()
        return block.set_axis(pd.RangeIndex(first_line, first_line + len(lines)))

    def _parse_irregular_lines(self, lines: list[str], file: Iterable[str], first_line: int) -> pd.DataFrame:
        """Parse record by record. If the last record continues in `file`, its lines are appended to `lines`."""
        pending_lines = deque(lines)

        def iterate_lines() -> Iterator[str]:
            while pending_lines:
                yield pending_lines.popleft()
            for line in file:
                lines.append(line)
                yield line

        rows = {}
        for number, cells in self.split_records(iterate_lines(), first_line, strict=True):
            if "".join(cells).strip():
                if len(cells) <= self.header.last_position or "".join(cells[self.header.num_cells :]).strip():
                    raise InputError(
                        f"line {number} has {len(cells)} cells, but the header has {self.header.num_cells}; give "
                        f"every row one cell per column, quote cells that contain {self.delimiter!r}, "
                        "and remove notes, or check --header-row"
                    )
                rows[number] = self.header.select_cells(number, cells)
            if not pending_lines:
                break
        return pd.DataFrame(list(rows.values()), index=list(rows), columns=self.columns, dtype="str")


def _detect_separator(lines: list[str]) -> str | None:
    """Return the separator that splits the most lines into equally many cells, or None for a one-column file."""
    lines = [line for line in lines if line.strip() and not line.startswith(("```", "~~~"))]
    # Quoted text can contain any separator and line breaks.
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "x", "".join(lines))
    records = [record.strip(" ") for record in re.split(r"[\r\n]+", text) if record.strip()]
    scores = {}
    for separator in _SEPARATORS:
        counts = [record.count(separator) for record in records]
        if counts and (counts[0] or 2 * sum(map(bool, counts[len(counts) // 2 :])) > len(counts) - len(counts) // 2):
            scores[separator] = max(Counter(filter(None, counts)).values())
    is_number_column = (
        len(records) > 1
        and "," not in records[0]
        and all(is_value(record) or record.lower() in MISSING_MARKERS for record in records[1:])
    )
    if scores and not is_number_column:
        return max(scores, key=scores.__getitem__)
    words = records[-1].split() if records and not is_value(records[-1]) else []
    if len(words) > 1 and len(words) == len(records[0].split()) and all(map(is_value, words)):
        raise InputError("its cells are separated by spaces; separate them with commas, semicolons or tabs")
    return None
