"""Infer the kind of a column, and convert it to numbers, days or category keys."""

import re
from collections.abc import Hashable
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pai_torch.io.tables.cells import build_cell_error, format_column, mask_missing
from pai_torch.io.tables.dates import DateFormat, convert_timestamps, match_date
from pai_torch.io.tables.names import normalize_name
from pai_torch.io.tables.numbers import NumberFormat, cast_numbers, match_number
from pai_torch.io.tables.options import DEFAULT_OPTIONS, TableOptions

_NUM_SAMPLED_CELLS = 1000
_NUMBER_TYPES = (int, float, Decimal, np.integer, np.floating, np.bool_)


class ColumnParser:
    """Parse the columns of one table. It retains each column's decimal mark, unit and date order between chunks.

    The methods take a named Series of any dtype, and raise `InputError` with the row, the column and the value.
    """

    def __init__(self, options: TableOptions = DEFAULT_OPTIONS, separator: str | None = None) -> None:
        self._options = options
        self._separator = separator
        self._has_decimal_comma = False
        self._number_formats: dict[Hashable, NumberFormat] = {}
        self._date_formats: dict[Hashable, DateFormat] = {}

    @property
    def decimal(self) -> str:
        """The table's decimal mark, for `write_table`: "," if the options or a column seen so far have it."""
        return self._options.decimal or ("," if self._has_decimal_comma else ".")

    def infer_kind(self, series: pd.Series) -> Literal["number", "date", "text", "empty"]:
        """Return the kind of most non-missing cells. Booleans and codes with leading zeros are text."""
        if series.isna().all():
            return "empty"
        if series.dtype.kind in "iufM":
            return "date" if series.dtype.kind == "M" else "number"
        texts = mask_missing(format_column(series)).drop_null()
        if not texts:
            return "empty"
        # A fixed random sample, unlike a stride, cannot align with a period in the rows.
        positions = np.random.default_rng(0).choice(len(texts), min(len(texts), _NUM_SAMPLED_CELLS), replace=False)
        sample = texts.take(positions)
        if cast_numbers(sample) is None:
            cells = sample.to_pylist()
            numbers = list(filter(None, map(match_number, cells)))
            num_dates = len(list(filter(None, map(match_date, cells))))
            if 2 * (len(numbers) + num_dates) <= len(cells):
                return "text"
            if num_dates >= len(numbers):
                return "date"
            self._has_decimal_comma |= any("." not in number.values for number in numbers)
        has_codes = pc.match_substring_regex(texts.filter(pc.starts_with(texts, "0")), r"^0\d+$").true_count
        return "text" if has_codes and not pc.match_substring_regex(texts, r"^-|[.,]\d").true_count else "number"

    def infer_kinds(self, frame: pd.DataFrame) -> dict[str, str]:
        """Return each column's kind. Call it first, since any column can show that the table has decimal commas."""
        return {name: self.infer_kind(cells) for name, cells in frame.items()}

    def parse_numbers(self, series: pd.Series) -> NDArray[np.float64]:
        """Return the finite values of `series`, with NaN for missing cells."""
        values: NDArray[np.float64]
        if series.dtype.kind in "biuf":
            values = series.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
        elif isinstance(series.dtype, pd.StringDtype):
            values = self._parse_number_texts(series)
        else:
            # Typed numbers bypass the text parser, because the column's decimal mark does not apply to them.
            cells = series.to_numpy(dtype=object)
            is_number = np.array([isinstance(cell, _NUMBER_TYPES) for cell in cells], dtype=bool)
            values = np.empty(len(cells))
            values[is_number] = cells[is_number]
            values[~is_number] = self._parse_number_texts(series[~is_number])
        if (is_infinite := np.isinf(values)).any():
            problem = "is not a finite number; correct the cell or leave it empty"
            raise build_cell_error(series, int(is_infinite.argmax()), problem)
        return values

    def parse_dates(self, series: pd.Series) -> NDArray[np.float64]:
        """Return days since 1970-01-01 UTC, with NaN for missing cells. A time with no offset is taken as UTC."""
        if series.dtype.kind == "M":
            return convert_timestamps(pa.array(series))
        date_format = self._date_formats.setdefault(series.name, DateFormat(self._options.date_order))
        return date_format.parse_texts(series, mask_missing(format_column(series)))

    def parse_levels(self, series: pd.Series) -> pd.Series:
        """Return category keys that are equal across letter case, spacing, Unicode form and file format."""
        encoded = format_column(series).dictionary_encode()
        keys = pa.array([_normalize_level(text) for text in encoded.dictionary.to_pylist()], pa.large_string())
        return pd.Series(pd.array(keys.take(encoded.indices), dtype="str"), index=series.index, name=series.name)

    def _parse_number_texts(self, series: pd.Series) -> NDArray[np.float64]:
        number_format = self._number_formats.setdefault(series.name, NumberFormat(self._options.decimal))
        # In locales with semicolons and decimal commas, 1.234 can mean 1234.
        default_mark = None if self._separator == ";" or self._has_decimal_comma else "."
        values = number_format.parse_texts(series, mask_missing(format_column(series)), default_mark)
        self._has_decimal_comma |= number_format.mark == ","
        return values


def _normalize_level(text: str) -> str:
    """Return the key of `text`, without the ".0" of a whole number or the period after a word."""
    return re.sub(r"^(-?\d+)\.0+$|(?<=[^\W\d])\.$", r"\1", normalize_name(text))
