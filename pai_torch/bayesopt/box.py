"""The ranges of all parameters as arrays. A row has one number for each parameter, in the user's units."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pai_torch.bayesopt.parameters import CategoricalParameter, Parameter

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]


class Box:
    """Maps rows to and from the unit cube, in which each grid value and each choice has a cell around it."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        ranges = [
            (0, len(x.choices) - 1, 1, 0, 1)
            if isinstance(x, CategoricalParameter)
            else (x.low, x.high, x.step or 0, x.log, 0)
            for x in parameters
        ]
        self.lows, highs, self.steps, is_log, is_categorical = np.array(ranges, dtype=float).T
        self.is_log, self.is_categorical, self.is_discrete = is_log > 0, is_categorical > 0, self.steps > 0
        self._divisors = np.where(self.is_discrete, self.steps, 1)
        self._num_steps = np.floor((highs - self.lows) / self._divisors + 1e-9)
        self.highs = np.where(self.is_discrete, self.lows + self._num_steps * self.steps, highs)
        self._origins = self._apply_log(self.lows - self.steps / 2)
        self._spans = self._apply_log(self.highs + self.steps / 2) - self._origins
        self.num_settings = math.prod((self._num_steps + 1).tolist()) if self.is_discrete.all() else math.inf

    def convert_to_unit(self, rows: Array) -> Array:
        return (self._apply_log(rows) - self._origins) / self._spans

    def convert_from_unit(self, coordinates: Array) -> Array:
        rows = self._origins + coordinates.clip(0, 1) * self._spans
        rows[..., self.is_log] = np.exp(rows[..., self.is_log])
        return self.snap(np.where(coordinates <= 0, self.lows, np.where(coordinates >= 1, self.highs, rows)))

    def snap(self, rows: Array) -> Array:
        """Return the nearest rows that are within the ranges and on the grids."""
        if self.is_discrete.any():
            on_grid = self.lows + np.round((rows - self.lows) / self._divisors) * self.steps
            rows = np.where(self.is_discrete, on_grid, rows)
        return rows.clip(self.lows, self.highs)

    def enumerate_grid(self) -> Array:
        """Return all `num_settings` rows."""
        counts = self._num_steps.astype(int) + 1
        indices = np.arange(self.num_settings, dtype=int)[:, None] // (np.cumprod(counts) // counts) % counts
        return self.lows + indices * self.steps

    def _apply_log(self, rows: Array) -> Array:
        scaled = rows.copy()
        scaled[..., self.is_log] = np.log(rows[..., self.is_log])
        return scaled
