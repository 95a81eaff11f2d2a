"""Read Parquet files."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pai_torch.core.errors import InputError
from pai_torch.io.tables.header import check_num_columns, check_unique_names

_NUM_BLOCK_CELLS = 1_000_000


class ParquetReader:
    """Read a Parquet file in blocks. A named pandas index is a column, and an unnamed one is dropped."""

    separator: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            parquet_file = pq.ParquetFile(file)
            names, self.num_rows = parquet_file.schema_arrow.names, parquet_file.metadata.num_rows
        self._positions = [position for position, name in enumerate(names) if not name.startswith("__index_level_")]
        self.columns: list[str] = [names[position].strip() for position in self._positions]
        self.notes: list[str] = []
        if not self.columns:
            raise InputError("it has no columns")
        check_num_columns(len(self.columns))
        check_unique_names(self.columns)

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the rows, indexed from 1."""
        first_row = 1
        with self._path.open("rb") as file:
            # Without a buffer size, a whole row group is loaded at once.
            parquet_file = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            for batch in parquet_file.iter_batches(max(100, _NUM_BLOCK_CELLS // len(self.columns)), use_threads=False):
                batch = batch.select(self._positions).rename_columns(self.columns)
                block = batch.to_pandas(ignore_metadata=True, types_mapper=_get_nullable_dtype)
                yield block.set_axis(pd.RangeIndex(first_row, first_row + len(block)))
                first_row += len(block)


def _get_nullable_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """Return a dtype that keeps integers exact beside nulls, or None for the default conversion."""
    return pd.ArrowDtype(arrow_type) if pa.types.is_integer(arrow_type) else None
