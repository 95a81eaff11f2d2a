"""One column of a table as a series: in time order, with rows for the omitted times and for the forecast."""

from pathlib import Path

import numpy as np
import pandas as pd

from pai_torch.cli.series_times import Array, TimeAxis, build_date_axis, build_number_axis, convert_days
from pai_torch.core.errors import InputError
from pai_torch.io.tables import ColumnParser, TableOptions, find_column, open_table
from pai_torch.io.tables.cells import build_cell_error, format_cell, format_column
from pai_torch.io.tables.dates import match_date
from pai_torch.io.tables.names import format_names, normalize_name

# In order of preference, for a table with no column of dates.
_TIME_NAMES = "date", "datetime", "timestamp", "time", "t", "year", "month", "week", "day", "hour", "seconds", "step"
_COMPACT_DATE = r"^\s*(1[89]\d\d|20\d\d)(0[1-9]|1[0-2])([0-3]\d)?\s*$"
# With more repeated times, the table probably holds several series.
_MAX_REPEATED_FRACTION = 0.1


class SeriesTable:
    """`frame`, `values`, `times` and `positions` have one entry for each output row. `values` is NaN where missing."""

    def __init__(
        self,
        path: Path,
        column: str,
        time_column: str | None,
        use_row_order: bool,
        num_forecasts: int,
        options: TableOptions,
    ) -> None:
        table = open_table(path, options, expected_columns=filter(None, [column, time_column]))
        self.column, self.separator = find_column(table.columns, column), table.separator
        self.parser, frame, self.notes = ColumnParser(options, table.separator), table.read_all(), table.notes
        kinds = self.parser.infer_kinds(frame)
        values = self.parser.parse_numbers(frame[self.column])
        if np.isnan(values).all():
            raise InputError(f"{path} has no numbers in the column {self.column!r}")
        self.time_column = time_column and find_column(table.columns, time_column)
        if self.time_column == self.column:
            raise InputError("--time-column must differ from --column")
        if not (time_column or use_row_order):
            self.time_column = _find_time_column({name: kind for name, kind in kinds.items() if name != self.column})
        if self.time_column:
            frame, values, times = self._sort_by_time(frame, values, kinds[self.time_column])
            self._check_repeats(times, is_chosen=bool(time_column))
        else:
            # With one column, an empty line is a missing value.
            times = np.array(frame.index - frame.index[0] if len(kinds) == 1 else range(len(frame)), float) + 1
        self.axis = self._build_axis(times)
        missing = self.axis.find_missing_positions()
        added = np.concatenate([missing, self.axis.positions[-1] + np.arange(1, num_forecasts + 1)])
        order = np.argsort(np.concatenate([self.axis.positions, added]), kind="stable")
        self.positions = np.concatenate([self.axis.positions, added])[order]
        self.times = np.concatenate([times, self.axis.convert(added)])[order]
        self.values = np.concatenate([values, np.full(len(added), np.nan)])[order]
        self.sources = np.where(np.isnan(self.values), "filled", "observed").astype(object)
        self.sources[len(order) - num_forecasts :] = "forecast"
        # Nullable types keep integers and Booleans intact in the added rows.
        dtypes = {name: x[:0].convert_dtypes().dtype for name, x in frame.items() if x.dtype.kind in "biu"}
        self.frame = frame.astype(dtypes).reset_index(drop=True).reindex(order)
        if self.time_column:
            self.frame[self.time_column] = self._format_times(frame[self.time_column])

    def _sort_by_time(self, frame: pd.DataFrame, values: Array, kind: str) -> tuple[pd.DataFrame, Array, Array]:
        cells = frame[self.time_column]
        times, are_dates = self._parse_times(cells, kind)
        if (has_no_time := np.isnan(times) & ~np.isnan(values)).any():
            raise build_cell_error(cells, int(has_no_time.argmax()), "is not a time, but the row has a value")
        order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        if (np.diff(order) < 0).any():
            self.notes.append(f"The rows are sorted by {self.time_column!r}.")
        return frame.iloc[order], values[order], convert_days(times[order]) if are_dates else times[order]

    def _parse_times(self, cells: pd.Series, kind: str) -> tuple[Array, bool]:
        """Return numbers, and whether they are days since 1970. Numbers such as 202401 and 20240131 are dates."""
        if kind == "date":
            return self.parser.parse_dates(cells), True
        numbers = self.parser.parse_numbers(cells)
        known = numbers[~np.isnan(numbers)]
        if _get_first_word(cells.name) in ("date", "datetime") and ((known > 10_000) & (known < 80_000)).all():
            # These are a spreadsheet's serial numbers, and the parser's error says so.
            return self.parser.parse_dates(cells), True
        if ((known > 180_000) & (known < 21_000_000)).all():
            fields = pd.Series(format_column(cells), cells.index, "str").str.extract(_COMPACT_DATE)
            if fields[0].count() == len(known):
                texts = fields[0] + "-" + fields[1] + "-" + fields[2].fillna("01")
                return self.parser.parse_dates(texts.rename(cells.name)), True
        return numbers, False

    def _check_repeats(self, times: Array, *, is_chosen: bool) -> None:
        count = len(times) - len(np.unique(times))
        problem = f"{count:,} of {len(times):,} rows repeat an earlier time in {self.time_column!r}"
        if count > _MAX_REPEATED_FRACTION * len(times) and not is_chosen:
            raise InputError(
                f"{problem}. If the table holds several series, keep one. Pass --time-column to take such rows as "
                "repeated readings, or --row-order to ignore the times."
            )
        if count:
            self.notes.append(f"{problem}. Each counts as a further reading.")

    def _build_axis(self, times: Array) -> TimeAxis:
        if times.dtype.kind == "M":
            return build_date_axis(times)
        return build_number_axis(times, are_years="year" in normalize_name(self.time_column or ""))

    def _format_times(self, cells: pd.Series) -> Array:
        """Dates are written in ISO 8601, and in UTC if the input states an offset."""
        if self.times.dtype.kind != "M":
            return self.times
        first_cell = format_cell(cells.iloc[0]).strip()
        is_utc = "offset" in (match_date(first_cell) or {}) or first_cell.upper().endswith(("Z", "UTC", "GMT"))
        units = ("s", "us") if is_utc else ("D", "s", "us")
        unit = next(x for x in units if (self.times.astype(f"datetime64[{x}]") == self.times).all())
        return np.datetime_as_string(self.times, unit, "UTC" if is_utc else "naive")  # type: ignore[call-overload]


def _find_time_column(kinds: dict[str, str]) -> str | None:
    if len(dates := [name for name, kind in kinds.items() if kind == "date"]) > 1:
        raise InputError(f"the columns {format_names(dates)} all hold dates; choose one with --time-column")
    numbers = [name for name, kind in kinds.items() if kind == "number"]
    named = [name for word in _TIME_NAMES for name in numbers if _get_first_word(name) == word]
    return next(iter(dates + named), None)


def _get_first_word(name: str) -> str:
    """A unit may follow a column's name, as in "time (s)" or "time_s"."""
    return normalize_name(name.replace("_", " ").replace("(", " ")).partition(" ")[0]
