"""Read, parse and write CSV, TSV, Excel and Parquet tables."""

from pai_torch.io.tables.names import find_column
from pai_torch.io.tables.options import TableOptions
from pai_torch.io.tables.parser import ColumnParser
from pai_torch.io.tables.table import Table, open_table
from pai_torch.io.tables.writing import check_output_suffix, write_table

__all__ = ["ColumnParser", "Table", "TableOptions", "check_output_suffix", "find_column", "open_table", "write_table"]
