"""A search space: validation of settings, random candidates, and the features that a GP sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from pai_torch.bayesopt.box import Array, Box, Mask
from pai_torch.bayesopt.linear_constraints import LinearConstraint, Polytope
from pai_torch.bayesopt.parameters import PARAMETER_TYPES, Parameter
from pai_torch.bayesopt.trials import Params
from pai_torch.core.errors import InputError

_MAX_NUM_FEATURES = 500
# Continuous values that are closer than this fraction of their range are the same.
_MIN_DISTANCE = 1e-6


class SearchSpace:
    """A feature is a numeric parameter's coordinate in the unit cube, or the indicator of one choice."""

    def __init__(self, parameters: Mapping[str, Parameter], constraints: Sequence[LinearConstraint] = ()) -> None:
        if not (isinstance(parameters, Mapping) and parameters):
            raise InputError(f"space must be a nonempty mapping from names to parameters, got {parameters!r}")
        for name, parameter in parameters.items():
            if not (isinstance(name, str) and name.strip() and type(parameter) in PARAMETER_TYPES.values()):
                raise InputError(
                    f"parameter {name!r} must be a string that maps to a FloatParameter, IntParameter or "
                    f"CategoricalParameter, got {parameter!r}"
                )
            try:
                parameter.validate()
            except InputError as error:
                raise InputError(f"parameter {name!r}: {error}") from None
        self.parameters, self.constraints, self.box = dict(parameters), tuple(constraints), Box(parameters.values())
        widths = np.where(self.box.is_categorical, self.box.highs + 1, 1).astype(int)
        if widths.sum() > _MAX_NUM_FEATURES:
            raise InputError(
                f"space has {widths.sum():,} numeric parameters and choices; the limit is {_MAX_NUM_FEATURES}"
            )
        self.feature_columns = np.repeat(np.arange(len(widths)), widths)
        self.is_indicator = self.box.is_categorical[self.feature_columns]
        self._choice_indices = np.concatenate([np.arange(width) for width in widths])
        self.polytope = Polytope(self.constraints, list(parameters), self.box) if self.constraints else None

    def encode(self, params: Mapping[str, Any], *, check_constraints: bool = True) -> Array:
        """Return the row of a valid setting."""
        if not isinstance(params, Mapping):
            raise InputError(f"params must be a mapping from names to values, got {params!r}")
        for name in params.keys() ^ self.parameters.keys():
            raise InputError(f"parameter {name!r} is {'not in the space' if name in params else 'missing'}")
        row = np.empty(len(params))
        for index, (name, parameter) in enumerate(self.parameters.items()):
            try:
                row[index] = parameter.encode(params[name])
            except InputError as error:
                raise InputError(f"parameter {name!r}: {error}") from None
        if self.polytope and check_constraints:
            self.polytope.check_row(row)
        return row

    def decode(self, row: Array, *, snap: bool = True) -> Params:
        """Return the setting of a row. Without `snap`, a float may be between two steps."""
        return {
            name: number if not snap and type(x) is PARAMETER_TYPES["float"] else x.decode(number)
            for (name, x), number in zip(self.parameters.items(), row.tolist(), strict=True)
        }

    def compute_features(self, rows: Array, device: torch.device) -> Tensor:
        features = self.box.convert_to_unit(rows)
        if self.box.is_categorical.any():
            indicators = (rows[:, self.feature_columns] == self._choice_indices) * 0.5**0.5
            features = np.where(self.is_indicator, indicators, features[:, self.feature_columns])
        return torch.from_numpy(features).to(device)

    def build_rows(self, coordinates: Array, generator: np.random.Generator, *, spread: bool = False) -> Array:
        """Return valid rows near points of the unit cube. Linear constraints can make them fewer than the points."""
        rows = self.box.convert_from_unit(coordinates)
        return self.polytope.repair(rows, generator, spread=spread) if self.polytope else rows

    def sample_rows(self, num_rows: int, generator: np.random.Generator) -> Array:
        """Return at most `num_rows` + 1 valid rows in random order. A smaller space gives all of its rows."""
        if self.box.num_settings <= num_rows:
            rows = generator.permutation(self.box.enumerate_grid())
            return rows[self.polytope.contains(rows)] if self.polytope else rows
        rows = self.build_rows(generator.random((num_rows, len(self.parameters))), generator, spread=True)
        if self.polytope:
            rows = np.vstack([rows, self.polytope.repair(self.polytope.feasible_row[None], generator)])
        return rows

    def find_untried(self, rows: Array, tried_rows: Array) -> Mask:
        """Return which of `rows` differ from all `tried_rows`."""
        box = self.box

        def rescale(values: Array) -> Array:
            on_grid = (values - box.lows) / np.where(box.is_discrete, box.steps, 1)
            return np.where(box.is_discrete, on_grid, box.convert_to_unit(values))

        return (cdist(rescale(rows), rescale(tried_rows), "chebyshev") > _MIN_DISTANCE).all(1)
