"""Stream frames to a CSV, TSV, Excel or Parquet file."""

__lazy_modules__ = ["pyarrow.parquet"]

import datetime
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pai_torch.core.errors import InputError
from pai_torch.io.atomic import write_atomically
from pai_torch.io.tables.cells import format_cell, format_column
from pai_torch.io.tables.names import format_names

MAX_EXCEL_ROWS = 1_048_576
_MAX_EXCEL_COLUMNS = 16_384
_MAX_EXCEL_TEXT_LENGTH = 32_767
_ILLEGAL_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def check_output_suffix(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless `write_table` supports the suffix of `path`."""
    if Path(path).suffix.lower() not in (".csv", ".tsv", ".txt", ".xlsx", ".parquet"):
        raise InputError(f"Cannot write the table {path}: its suffix must be .csv, .tsv, .txt, .xlsx or .parquet.")


def write_table(
    path: str | os.PathLike[str],
    chunks: Iterable[pd.DataFrame],
    *,
    separator: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
) -> None:
    """Write `chunks`, which have equal columns, atomically and without the index, in the format of the suffix.

    The keyword arguments apply to text files. `separator` defaults to a comma, and is always a tab for `.tsv`.
    `decimal` is the decimal mark of floats; text cells are written unchanged.
    """
    path = Path(path)
    check_output_suffix(path)
    suffix = path.suffix.lower()
    try:
        with write_atomically(path) as temporary_path:
            if suffix == ".xlsx":
                _write_workbook(temporary_path, _check_chunks(chunks))
            elif suffix == ".parquet":
                _write_parquet(temporary_path, _check_chunks(chunks))
            else:
                separator = "\t" if suffix == ".tsv" else separator or ","
                _write_text(temporary_path, _check_chunks(chunks), separator, decimal, encoding)
    except (OSError, UnicodeEncodeError) as error:
        raise InputError(f"Cannot write the table {path}: {getattr(error, 'strerror', None) or error}.") from None


def _check_chunks(chunks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    columns = None
    for chunk in chunks:
        columns = chunk.columns if columns is None else columns
        if duplicates := list(columns[columns.duplicated()]):
            raise InputError(f"The output repeats the columns {format_names(duplicates)}; rename them.")
        if not chunk.columns.equals(columns):
            raise InputError(f"A chunk has the columns {format_names(chunk.columns)}, not {format_names(columns)}.")
        yield chunk


def _write_text(path: Path, chunks: Iterable[pd.DataFrame], separator: str, decimal: str, encoding: str) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        for index, chunk in enumerate(chunks):
            if index == 0:
                names = _quote_texts(pa.array(map(str, chunk.columns), pa.string()), separator)
                file.write(separator.join(names.to_pylist()) + "\n")
            columns = [_format_output(series, separator, decimal) for _, series in chunk.items()]
            lines = pc.binary_join_element_wise(*columns, separator).to_pylist()
            file.writelines(f"{line}\n" if line else '""\n' for line in lines)


def _format_output(series: pd.Series, separator: str, decimal: str) -> pa.Array:
    if series.dtype.kind == "f":
        texts = pa.array(series, from_pandas=True).cast(pa.string()).fill_null("")
        if decimal == ".":
            return texts
        return _quote_texts(pc.replace_substring(texts, ".", decimal), separator)
    if series.dtype == object and decimal != ".":
        series = series.map(lambda cell: format_cell(cell).replace(".", decimal) if isinstance(cell, float) else cell)
    return _quote_texts(format_column(series).cast(pa.string()), separator)


def _quote_texts(texts: pa.Array, separator: str) -> pa.Array:
    needs_quotes = pc.match_substring_regex(texts, f'["\r\n\\x{{{ord(separator):x}}}]')
    if not pc.any(needs_quotes).as_py():
        return texts
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, texts)


def _write_workbook(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    import openpyxl

    def convert_cell(value: Any) -> Any:
        if pd.isna(value) is True or (isinstance(value, str) and not value):
            return None
        if _is_excel_value(value):
            return value
        text = _ILLEGAL_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", format_cell(value))
        if len(text) > _MAX_EXCEL_TEXT_LENGTH:
            raise InputError(f"The cell {text[:40]!r}... is too long for Excel; write .csv or .parquet.")
        cell = openpyxl.cell.WriteOnlyCell(sheet, text)
        # openpyxl would store "=1+1" as a formula and "#N/A" as an error.
        cell.data_type = "s"
        return cell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet1")
    num_rows = 1
    try:
        for index, chunk in enumerate(chunks):
            num_rows += len(chunk)
            if num_rows > MAX_EXCEL_ROWS or chunk.shape[1] > _MAX_EXCEL_COLUMNS:
                raise InputError(
                    f"An Excel sheet is limited to {MAX_EXCEL_ROWS:,} rows and {_MAX_EXCEL_COLUMNS:,} columns; "
                    "write .csv or .parquet."
                )
            if index == 0:
                sheet.append([convert_cell(str(name)) for name in chunk.columns])
            for row in zip(*(series.tolist() for _, series in chunk.items()), strict=True):
                sheet.append([convert_cell(value) for value in row])
    finally:
        # Saving is also what closes and deletes openpyxl's temporary file.
        workbook.save(path)


def _is_excel_value(value: Any) -> bool:
    """Return whether Excel can store `value` as a number, a Boolean or a date."""
    if isinstance(value, float | Decimal):
        return math.isfinite(value)
    if isinstance(value, int):
        return abs(value) < 10**15
    is_temporal = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return is_temporal and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900


def _write_parquet(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    """Spool the chunks to disk first, because a column's type is known only after the last chunk."""
    schemas = []
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for chunk in chunks:
            table = pa.table({str(name): _convert_series(series) for name, series in chunk.items()})
            with pa.ipc.new_stream(spool, table.schema) as stream:
                stream.write_table(table)
            schemas.append(table.schema)
        spool.seek(0)
        schema = pa.schema(_unify_fields(fields) for fields in zip(*schemas, strict=True))
        with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for _ in schemas:
                writer.write_table(pa.ipc.open_stream(spool).read_all().cast(schema, safe=False))


def _convert_series(series: pd.Series) -> pa.Array:
    series = series.astype(object) if isinstance(series.dtype, pd.CategoricalDtype) else series
    # Arrow would coerce some mixtures, such as a number among dates.
    if series.dtype != object or pd.api.types.infer_dtype(series) not in ("mixed", "mixed-integer"):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(series, from_pandas=True)
    return pc.if_else(series.isna().to_numpy(), None, format_column(series))


def _unify_fields(fields: tuple[pa.Field, ...]) -> pa.Field:
    try:
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive").field(0)
    except pa.ArrowException:
        return fields[0].with_type(pa.large_string())
