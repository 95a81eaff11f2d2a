"""Find the header among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pai_torch.core.errors import InputError
from pai_torch.io.tables.cells import MISSING_MARKERS, format_cell
from pai_torch.io.tables.dates import match_date
from pai_torch.io.tables.names import format_names, normalize_name
from pai_torch.io.tables.numbers import UNIT, match_number

MAX_COLUMNS = 100_000
MAX_HEAD_ROWS = 200
_MAX_HEAD_CELLS = 200_000
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")


class Row(NamedTuple):
    """A row's 1-based number in the file, and the stripped text of its cells."""

    number: int
    cells: list[str]

    @property
    def num_filled(self) -> int:
        """The number of cells that are not empty."""
        return len(self.cells) - self.cells.count("")

    @property
    def has_values(self) -> bool:
        """Whether a cell is a number or a date."""
        return any(map(is_value, self.cells))


@dataclass(frozen=True)
class Header:
    """The column names by cell position, and the number of the first data row, or None if there is none."""

    names: dict[int, str]
    num_cells: int
    first_data_row: int | None
    notes: list[str]

    @cached_property
    def last_position(self) -> int:
        """The cell position of the last named column."""
        return max(self.names)

    def select_cells(self, row_number: int, cells: Sequence[Any]) -> Sequence[Any]:
        """Return the cells of the table's columns, padded with None. Every other cell must be blank."""
        if len(cells) == len(self.names) == self.last_position + 1:
            return cells
        for position, cell in enumerate(cells):
            if position not in self.names and (text := format_cell(cell).strip()):
                raise InputError(
                    f"row {row_number} has {text[:60]!r} in column {position + 1}, which has no name; "
                    "name the column or clear the cell"
                )
        return [cells[position] if position < len(cells) else None for position in self.names]


def is_value(text: str) -> bool:
    """Return whether `text` is a number or a date."""
    return bool(match_number(text) or match_date(text))


def is_comment(cells: Sequence[str]) -> bool:
    """Return whether `cells` is a code fence, or a one-cell line that starts with "# "."""
    return len(cells) == 1 and cells[0].startswith(("```", "~~~", "# "))


def read_head(records: Iterable[tuple[int, Sequence[Any]]], header_row: int | None) -> list[Row]:
    """Return the first nonblank rows of the numbered `records`, starting at `header_row` if it is given."""
    head: list[Row] = []
    for number, cells in records:
        if number < (header_row or 0):
            continue
        check_num_columns(len(cells))
        row = Row(number, [format_cell(cell).replace("\ufeff", "").strip() for cell in cells])
        if row.num_filled:
            head.append(row)
        if len(head) >= min(MAX_HEAD_ROWS, max(10, _MAX_HEAD_CELLS // (len(cells) + 1))):
            break
    return head


def check_num_columns(num_columns: int) -> None:
    """Raise `InputError` if `num_columns` exceeds the limit."""
    if num_columns > MAX_COLUMNS:
        raise InputError(f"it has {num_columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def check_unique_names(names: Iterable[str]) -> None:
    """Raise `InputError` if a column name is repeated."""
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the header repeats {format_names(duplicates)}; rename the columns or check --header-row")


def count_matches(row: Row, expected_columns: Sequence[str]) -> int:
    """Return how many of `expected_columns` are cells of `row`."""
    keys = {normalize_name(name) for name in expected_columns}
    return len(keys.intersection(map(normalize_name, row.cells))) if keys else 0


def find_header(head: list[Row], header_row: int | None, expected_columns: Sequence[str]) -> Header:
    """Return the header of the table that starts with the rows `head`."""
    if header_row is not None and (not head or head[0].number != header_row):
        raise InputError(f"--header-row is {header_row}, but that row is blank or past the end")
    if not head:
        raise InputError("it is empty")
    header, *body = head[0 if header_row else _locate_header(head, expected_columns) :]
    notes = [] if header is head[0] else [f"The header is row {header.number}; the rows above it are skipped."]
    if body and all(re.fullmatch(r"(:?-{3,}:?)?", cell) for cell in body[0].cells):
        del body[0]
    if len(body) > 1 and _is_units_row(body[0], body[1:]):
        notes.append(f"Row {body.pop(0).number} is skipped as a row of units.")
    filled_positions = {position for row in (header, *body) for position, cell in enumerate(row.cells) if cell}
    names = {
        position: name or f"Unnamed: {position}"
        for position, name in enumerate(header.cells)
        if position in filled_positions
    }
    check_unique_names(names.values())
    return Header(names, len(header.cells), body[0].number if body else None, notes)


def _locate_header(head: list[Row], expected_columns: Sequence[str]) -> int:
    """Return the index in `head` of the row with the expected names, or else of the first row as full as the data."""
    counts = Counter(row.num_filled for row in head[len(head) // 2 :])
    num_filled = max(counts, key=lambda count: (count > 1, counts[count], count))
    first_full = next(index for index, row in enumerate(head) if row.num_filled >= num_filled)
    num_matches = [count_matches(row, expected_columns) for row in head]
    if max_matches := max(num_matches):
        matching = [index for index, count in enumerate(num_matches) if count == max_matches]
        index = max(matching, key=lambda index: sum(bool(cell) and not is_value(cell) for cell in head[index].cells))
        is_title = head[index].num_filled == 1 < num_filled and head[index].cells[0]
        if not is_title and not (index > first_full and head[index].has_values):
            return index
    index = _skip_metadata(head, first_full)
    row = head[index]
    # A header with unnamed columns has fewer filled cells than the data.
    if index and not (above := head[index - 1]).has_values:
        is_data = row.has_values or not any(other.has_values for other in head[index:])
        if is_data and (not above.cells[0] or (row.has_values and above.num_filled > 1)):
            return index - 1
    if not row.has_values:
        return index
    values = [is_value(cell) for cell in row.cells]
    next_values = [is_value(cell) for cell in head[index + 1].cells] if index + 1 < len(head) else []
    if sum(values) == row.num_filled or values == next_values:
        raise InputError(
            f"it has no header: row {row.number} has the values {format_names(row.cells[:5])}; "
            f"add a row of column names, or pass --header-row {row.number} if these are the names"
        )
    return index


def _skip_metadata(head: list[Row], start: int) -> int:
    """Return the index of a later row of names, if the rows from `start` are metadata as full as the data."""
    max_filled = head[start].num_filled
    for index in range(start + 1, len(head) - 1):
        above, row, below = head[index - 1 : index + 2]
        is_fuller = row.num_filled > max_filled
        max_filled = max(max_filled, row.num_filled)
        if row.has_values and above.has_values:
            break
        if row.has_values or not below.has_values or row.num_filled < max_filled:
            continue
        if any(cell.lower() in MISSING_MARKERS for cell in row.cells if cell) or _is_units_row(row, head[index + 1 :]):
            continue
        if is_fuller or above.cells[0].startswith("# "):
            return index
        if above.number + 1 < row.number:
            raise InputError(f"the header is either row {head[start].number} or row {row.number}; pass --header-row")
    return start


def _is_units_row(row: Row, body: list[Row]) -> bool:
    """Return whether `row` has no value, and has a unit above a column of numbers."""
    has_unit = False
    for position, cell in enumerate(row.cells):
        if cell.lower() in MISSING_MARKERS:
            continue
        is_unit = bool(UNIT.fullmatch(cell) or _BRACKETED.fullmatch(cell))
        is_above_values = any(is_value(other.cells[position]) for other in body[:10] if position < len(other.cells))
        if is_value(cell) or not (is_unit or is_above_values):
            return False
        has_unit |= is_unit and is_above_values
    return has_unit
