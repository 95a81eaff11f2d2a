"""The time axis of a series: the length of one step, the steps that the file omits, and the seasons to try."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

type Array = NDArray[Any]

_MICROSECONDS = {"day": 86_400_000_000, "hour": 3_600_000_000, "minute": 60_000_000, "second": 1_000_000}
_DAYS_PER_CYCLE = 1, 7, 365.25
# In steps. It absorbs rounding, as in decimal years.
_GRID_TOLERANCE = 0.02
_MAX_GRID_GROWTH, _MIN_GAP_LENGTH = 10, 5


@dataclass(frozen=True)
class TimeAxis:
    """`positions` are the ascending times in steps from the first, and `convert` maps positions back to times."""

    positions: Array
    convert: Callable[[Array], Array]
    step_description: str
    candidate_periods: tuple[float, ...] = ()

    @property
    def is_grid(self) -> bool:
        return not (self.positions % 1).any() and self.positions[-1] <= _MAX_GRID_GROWTH * len(self.positions)

    def find_missing_positions(self) -> Array:
        """Return the omitted steps of a grid, or else evenly spaced positions in each long gap."""
        if self.is_grid:
            return np.setdiff1d(np.arange(self.positions[-1]), self.positions)
        lengths = np.diff(self.positions)
        counts = np.where(lengths >= _MIN_GAP_LENGTH, np.round(lengths) - 1, 0)
        counts //= max(1, np.ceil(counts.sum() / len(self.positions)))
        gaps = [
            np.linspace(self.positions[i], self.positions[i + 1], int(counts[i]) + 2)[1:-1]
            for i in np.flatnonzero(counts)
        ]
        positions = np.concatenate([np.empty(0), *gaps])
        return positions if (self.positions % 1).any() else positions.round()


def build_number_axis(times: Array, *, are_years: bool = False) -> TimeAxis:
    positions, step = _measure_positions(times)
    periods = (_round_if_close(1 / step),) if are_years else ()
    return TimeAxis(positions, lambda x: times[0] + step * x, f"{step:.6g}", periods)


def build_date_axis(dates: Array) -> TimeAxis:
    """Dates that are on about the same day of different months count in calendar months."""
    months = dates.astype("datetime64[M]")
    days = (dates.astype("datetime64[D]") - months).astype(int)
    is_month_end = (dates + np.timedelta64(1, "D")).astype("datetime64[M]") > months
    if np.ptp(days) <= 6 and 1 < len(np.unique(months)) == len(np.unique(dates)):
        positions, step = _measure_positions(months.astype(float))
        day = np.timedelta64(30 if is_month_end.all() else int(np.median(days)), "D")
        time_of_day = dates[-1] - dates[-1].astype("datetime64[D]")

        def convert_months(positions: Array) -> Array:
            starts = months[0] + np.round(step * positions).astype("timedelta64[M]")
            return np.minimum(starts + day, starts + np.timedelta64(1, "M") - np.timedelta64(1, "D")) + time_of_day

        return TimeAxis(positions, convert_months, _format_amount(step, "month"), (12 / step,))
    positions, step = _measure_positions((dates - dates[0]).astype(float))
    resolution = max(1, np.gcd.reduce((dates - dates[0]).astype(np.int64)))
    unit = next((name for name, length in _MICROSECONDS.items() if step >= length), "second")
    return TimeAxis(
        positions,
        lambda x: dates[0] + (np.round(step * x / resolution) * resolution).astype("timedelta64[us]"),
        _format_amount(step / _MICROSECONDS[unit], unit),
        tuple(count * _MICROSECONDS["day"] / step for count in _DAYS_PER_CYCLE),
    )


def convert_days(days: Array) -> Array:
    """Return the datetime64 values of days since 1970, to the 10 microseconds that a float64 holds for certain."""
    return pd.to_datetime(np.round(days * (_MICROSECONDS["day"] / 10)).astype(np.int64) * 10, unit="us").to_numpy()


def _measure_positions(times: Array) -> tuple[Array, float]:
    """The step is the least difference if all times are on its grid, and otherwise the median difference."""
    offsets = times - times[0]
    differences = np.diff(np.unique(offsets))
    if not len(differences):
        return offsets, 1.0
    median = float(np.quantile(differences, 0.5, method="lower"))
    for estimate in (median, max(differences.min(), median / _MAX_GRID_GROWTH)):
        step = float(offsets[-1] / np.round(differences / estimate).sum())
        positions = np.round(offsets / step)
        if np.abs(offsets / step - positions).max() <= _GRID_TOLERANCE and len(np.unique(positions)) > len(differences):
            return positions, step
    return offsets / median, median


def _round_if_close(value: float) -> float:
    return float(round(value)) if abs(value - round(value)) < 1e-3 * value else value


def _format_amount(amount: float, unit: str) -> str:
    return f"{amount:.6g} {unit}{'s' * (amount != 1)}"
