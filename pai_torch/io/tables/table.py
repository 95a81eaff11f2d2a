"""Open a table file, and stream its data rows."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pai_torch.core.errors import InputError
from pai_torch.io.tables.cells import format_column
from pai_torch.io.tables.delimited import DelimitedReader
from pai_torch.io.tables.options import DEFAULT_OPTIONS, TableOptions
from pai_torch.io.tables.parquet import ParquetReader
from pai_torch.io.tables.totals import MAX_FOOTER_ROWS, find_footer
from pai_torch.io.tables.workbooks import WorkbookReader

MAX_CELLS_IN_MEMORY = 250_000_000
MAX_FILE_SIZE_IN_MEMORY = 4_000_000_000


class Table:
    """A table file whose header has been read. `open_table` creates it.

    Attributes:
        path: The file.
        reader: The reader of its format, which knows where the cells are in the file.
        columns: The column names, stripped.
        separator: The separator of a text file with several columns, or None.
        notes: Sentences for the user about the sheet and the skipped rows. A totals row is added when it is reached.
    """

    def __init__(self, path: Path, reader: DelimitedReader | WorkbookReader | ParquetReader) -> None:
        self.path = path
        self.columns = reader.columns
        self.separator = reader.separator
        self.notes = reader.notes
        self.reader = reader

    def iterate_chunks(self, num_rows: int = 50_000) -> Iterator[pd.DataFrame]:
        """Yield frames of at most `num_rows` rows, indexed by row number. With no data rows, yield one empty frame."""
        if num_rows < 1:
            raise InputError(f"num_rows must be at least 1, got {num_rows}.")
        blocks, num_buffered = [], 0
        for block in self._read_blocks():
            blocks.append(block)
            num_buffered += len(block)
            if num_buffered > num_rows:
                frame = pd.concat(blocks)
                while len(frame) > num_rows:
                    yield frame.iloc[:num_rows]
                    frame = frame.iloc[num_rows:]
                blocks, num_buffered = [frame], len(frame)
        yield pd.concat(blocks) if blocks else pd.DataFrame(columns=self.columns, dtype="str")

    def read_all(self) -> pd.DataFrame:
        """Return all data rows, indexed by row number."""
        max_rows = MAX_CELLS_IN_MEMORY // len(self.columns)
        with _report_errors(self.path):
            is_too_large = self.path.stat().st_size > MAX_FILE_SIZE_IN_MEMORY
        if not (is_too_large or (isinstance(self.reader, ParquetReader) and self.reader.num_rows > max_rows)):
            frame = next(self.iterate_chunks(max_rows + 1))
            if len(frame) <= max_rows:
                return frame
        raise InputError(
            f"The table {self.path} exceeds the in-memory limit of {MAX_CELLS_IN_MEMORY:,} cells and "
            f"{MAX_FILE_SIZE_IN_MEMORY / 1e9:g} GB; use a subset of its rows or columns."
        )

    def read_with_totals(self) -> pd.DataFrame:
        """Return the nonblank rows of a small table, including those that look like totals."""
        with _report_errors(self.path):
            blocks = list(map(_drop_blank_rows, self.reader.read_blocks()))
        return pd.concat(blocks) if blocks else pd.DataFrame(columns=self.columns, dtype="str")

    def _read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield nonempty blocks without blank and totals rows. One block is held back until the end is known."""
        previous = None
        with _report_errors(self.path):
            for block in self.reader.read_blocks():
                if not isinstance(self.reader, ParquetReader):
                    block = _drop_blank_rows(block)
                if block.empty:
                    continue
                if previous is not None and len(block) > MAX_FOOTER_ROWS:
                    yield previous
                elif previous is not None:
                    block = pd.concat([previous, block])
                previous = block
        if previous is not None:
            start = find_footer(previous)
            if start < len(previous):
                note = f"Row {previous.index[start]} and any rows below it are skipped as totals."
                self.notes.extend({note}.difference(self.notes))
            yield previous.iloc[:start]


def open_table(
    path: str | os.PathLike[str], options: TableOptions = DEFAULT_OPTIONS, *, expected_columns: Iterable[str] = ()
) -> Table:
    """Read the header of a text, Excel or Parquet table. `expected_columns` helps to find the sheet and the header.

    Raises:
        InputError: The file is unreadable or ambiguous. Reading the rows can raise it too.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with _report_errors(path):
        if path.is_dir():
            raise InputError("it is a directory")
        if suffix not in (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet"):
            raise InputError(f"the suffix {suffix!r} is not supported; save it as .csv, .tsv, .txt, .xlsx or .parquet")
        if not path.stat().st_size:
            raise InputError("it is empty")
        if suffix == ".parquet":
            return Table(path, ParquetReader(path))
        reader_type = WorkbookReader if suffix in (".xlsx", ".xlsm") else DelimitedReader
        return Table(path, reader_type(path, options, list(expected_columns)))


@contextmanager
def _report_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        cause = "it is not text in the given encoding; save it as UTF-8, or pass --encoding, such as cp1252 or utf-16"
    except OSError as error:
        cause = error.strerror or str(error)
    except (InputError, pa.ArrowException) as error:
        cause = str(error)
    else:
        return
    raise InputError(f"Cannot read the table {path}: {cause.rstrip('.')}.")


def _drop_blank_rows(block: pd.DataFrame) -> pd.DataFrame:
    positions = np.arange(len(block))
    for _, series in block.items():
        texts = pc.utf8_trim_whitespace(format_column(series.iloc[positions]))
        positions = positions[pc.equal(texts, "").to_numpy(zero_copy_only=False)]
        if not positions.size:
            return block
    return block.drop(block.index[positions])
