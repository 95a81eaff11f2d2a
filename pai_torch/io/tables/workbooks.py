"""Read one sheet of an Excel workbook."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from pai_torch.core.errors import InputError
from pai_torch.io.tables.header import Row, count_matches, find_header, read_head
from pai_torch.io.tables.names import format_names, normalize_name
from pai_torch.io.tables.options import TableOptions

_NUM_BLOCK_CELLS = 200_000


class WorkbookReader:
    """Read a sheet in blocks of dtype object. A formula cell has its stored result."""

    separator: str | None = None

    def __init__(self, path: Path, options: TableOptions, expected_columns: Sequence[str]) -> None:
        self._path = path
        with _open_workbook(path) as workbook, warnings.catch_warnings(action="ignore", category=UserWarning):
            heads = {
                sheet.title: read_head(_iterate_rows(sheet, 1), options.header_row)
                for sheet in _list_sheets(workbook, options.sheet)
            }
        self.sheet_name = _select_sheet(heads, expected_columns)
        head = heads[self.sheet_name]
        # Rows omit their trailing empty cells.
        num_cells = max((len(row.cells) for row in head), default=0)
        head = [Row(row.number, row.cells + [""] * (num_cells - len(row.cells))) for row in head]
        self.header = find_header(head, options.header_row, expected_columns)
        self.columns, self.notes = list(self.header.names.values()), self.header.notes
        if len(heads) > 1:
            self.notes.insert(0, f"The table is read from sheet {self.sheet_name!r}.")

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the data rows, indexed by row number."""
        if self.header.first_data_row is None:
            return
        with _open_workbook(self._path) as workbook:
            records = _iterate_rows(workbook[self.sheet_name], self.header.first_data_row)
            while True:
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    rows = {
                        number: self.header.select_cells(number, cells)
                        for number, cells in islice(records, max(100, _NUM_BLOCK_CELLS // len(self.columns)))
                    }
                if not rows:
                    return
                yield pd.DataFrame(list(rows.values()), index=list(rows), columns=self.columns, dtype=object)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    with path.open("rb") as file:
        try:
            # openpyxl warns about styles and extensions that it would drop on saving.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield workbook
        except (InputError, MemoryError):
            raise
        except Exception as error:
            # A damaged workbook fails in the ZIP, XML or openpyxl layer, with no common exception type.
            raise InputError(f"it is damaged, password-protected or not an .xlsx workbook ({error})") from None


def _iterate_rows(sheet: Any, first_row: int) -> Iterator[tuple[int, Sequence[Any]]]:
    # Some writers declare wrong dimensions, which would truncate the sheet.
    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows(min_row=first_row, values_only=True), first_row)
    return ((number, cells) for number, cells in rows if cells.count(None) < len(cells))


def _list_sheets(workbook: Any, name: str | int | None) -> list[Any]:
    """Return the sheet with the title or 1-based number `name`, or all visible sheets if `name` is None."""
    sheets = list(workbook.worksheets)
    if name is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    matches = [sheet for sheet in sheets if normalize_name(sheet.title) == normalize_name(str(name))]
    matches += [sheet for number, sheet in enumerate(sheets, 1) if str(number) == str(name)]
    if not matches:
        raise InputError(f"--sheet is {name!r}, but the sheets are {format_names(sheet.title for sheet in sheets)}")
    return matches[:1]


def _select_sheet(heads: dict[str, list[Row]], expected_columns: Sequence[str]) -> str:
    """Return the only sheet with the most expected columns. A sheet of data outranks a sheet of notes."""
    scores = {
        name: (
            max((count_matches(row, expected_columns) for row in head), default=0),
            sum(row.num_filled > 1 and row.has_values for row in head) > 1,
            any(row.num_filled > 1 for row in head),
            bool(head),
        )
        for name, head in heads.items()
    }
    if not scores:
        raise InputError("it has no worksheet")
    names = [name for name, score in scores.items() if score == max(scores.values())]
    if len(names) > 1 and heads[names[0]]:
        raise InputError(f"the sheets {format_names(names)} each have a table; select one with --sheet")
    return names[0]
