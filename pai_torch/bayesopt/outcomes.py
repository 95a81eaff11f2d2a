"""What a trial measures: the objectives, the outcome constraints, and Pareto dominance."""

__lazy_modules__ = ["pai_torch.bayesopt.botorch_imports"]

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from pai_torch.bayesopt.botorch_imports import DominatedPartitioning, is_non_dominated
from pai_torch.bayesopt.box import Array, Mask
from pai_torch.bayesopt.linear_constraints import resolve_bounds
from pai_torch.bayesopt.parameters import is_finite_number
from pai_torch.core.errors import InputError

_SIGNS = {"minimize": -1.0, "maximize": 1.0}
_MAX_NUM_OBJECTIVES = 4


@dataclass(frozen=True)
class OutcomeConstraint:
    """A trial is feasible if its outcome `name` is from `lower` to `upper`, inclusive. One bound may be None.

    The outcome is an objective, or another value that each trial reports. A GP models it, so a suggestion can
    turn out to be infeasible.
    """

    name: str
    _: KW_ONLY
    lower: float | None = None
    upper: float | None = None


class Outcomes:
    """`names` lists the objectives and then the other constrained outcomes: the columns of an array of values."""

    def __init__(self, direction: str | Mapping[str, str], constraints: Sequence[OutcomeConstraint]) -> None:
        self.directions = dict(direction) if isinstance(direction, Mapping) else {"value": direction}
        if not 1 <= len(self.directions) <= _MAX_NUM_OBJECTIVES:
            raise InputError(f"there must be from 1 to {_MAX_NUM_OBJECTIVES} objectives, got {len(self.directions)}")
        for name, choice in self.directions.items():
            if not (isinstance(choice, str) and choice in _SIGNS):
                raise InputError(f"the direction of {name!r} must be 'minimize' or 'maximize', got {choice!r}")
        self.constraints, self.num_objectives = tuple(constraints), len(self.directions)
        names = [*self.directions, *(constraint.name for constraint in self.constraints)]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise InputError(f"the names of outcomes must be nonempty strings, got {names}")
        self.names, self.signs = list(dict.fromkeys(names)), np.array([_SIGNS[x] for x in self.directions.values()])
        self.constraint_columns = [self.names.index(constraint.name) for constraint in self.constraints]
        bounds = [resolve_bounds(x.lower, x.upper, f"the constraint on {x.name!r}") for x in self.constraints]
        self.bounds = np.array(bounds, dtype=float).reshape(-1, 2)
        for constraint in self.constraints:
            if constraint.lower == constraint.upper:
                raise InputError(
                    f"the constraint on {constraint.name!r} needs lower < upper, got {constraint.lower} twice"
                )

    def parse_result(self, result: Any) -> Array:
        """Return one value for each name, or NaN for all if the result is None or has a value that is not finite."""
        if isinstance(result, Mapping):
            if missing := [name for name in self.names if name not in result]:
                raise InputError(f"the result lacks the outcome {missing[0]!r}; it has {list(result)}")
            result = [result[name] for name in self.names]
        items = result.tolist() if isinstance(result, np.ndarray | torch.Tensor) else result
        try:
            values = np.array([_convert_outcome(x) for x in (items if isinstance(items, list | tuple) else [items])])
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"the result must be numbers or None, got {result!r}") from None
        is_failed = not np.isfinite(values).all()
        if len(values) != len(self.names) and not (is_failed and len(values) == 1):
            raise InputError(f"the result must have one value for each of {self.names}, got {result!r}")
        return np.full(len(self.names), np.nan) if is_failed else values

    def parse_reference_point(self, point: Mapping[str, float] | Sequence[float]) -> Array:
        values = [point.get(name) for name in self.directions] if isinstance(point, Mapping) else np.ravel(point)
        if len(values) != self.num_objectives or not all(map(is_finite_number, values)):
            raise InputError(
                f"reference_point must have a finite number for each of {list(self.directions)}, got {point!r}"
            )
        return np.array(values, dtype=float)

    def find_feasible(self, values: Array) -> Mask:
        """Return which rows are completed and satisfy the constraints."""
        constrained = values[:, self.constraint_columns]
        is_within = (self.bounds[:, 0] <= constrained) & (constrained <= self.bounds[:, 1])
        return is_within.all(1) & ~np.isnan(values[:, 0])

    def compute_gains(self, values: Array) -> Array:
        """Return the objectives, with signs such that more is better."""
        return values[..., : self.num_objectives] * self.signs

    def find_pareto_front(self, values: Array) -> list[int]:
        """Return the indices of the feasible rows that no feasible row dominates."""
        indices = np.flatnonzero(self.find_feasible(values))
        is_optimal = is_non_dominated(torch.from_numpy(self.compute_gains(values[indices])), deduplicate=False)
        return indices[is_optimal.numpy()].tolist()

    def compute_hypervolume(self, values: Array, reference_point: Array) -> float:
        gains = self.compute_gains(values[self.find_pareto_front(values)]) - self.compute_gains(reference_point)
        gains = gains[(gains > 0).all(1)]
        if not len(gains) or self.num_objectives == 1:
            return float(gains.max(initial=0))
        points = torch.from_numpy(gains)
        return float(DominatedPartitioning(torch.zeros_like(points[0]), points).compute_hypervolume())


def _convert_outcome(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return math.nan if value is None else float(value.detach() if isinstance(value, torch.Tensor) else value)
