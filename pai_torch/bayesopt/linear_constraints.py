"""Linear constraints on parameters, and the projection of candidates onto them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import scipy.optimize
import scipy.special

from pai_torch.bayesopt.box import Array, Box, Mask
from pai_torch.bayesopt.parameters import is_finite_number
from pai_torch.core.errors import InputError

# Relative to the largest term of a constraint. A measured mixture meets an equality only roughly.
_TOLERANCE, _MEASURED_TOLERANCE = 1e-12, 0.05
_MAX_NUM_NEWTON_STEPS, _MAX_NUM_GRID_MOVES = 30, 30


def resolve_bounds(lower: float | None, upper: float | None, description: str) -> tuple[float, float]:
    """Return the bounds of a constraint, with infinity in place of None."""
    given = [bound for bound in (lower, upper) if bound is not None]
    if not given or not all(map(is_finite_number, given)) or given != sorted(given):
        raise InputError(f"{description} needs a finite lower or upper bound, in order, got {lower!r} and {upper!r}")
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


@dataclass(frozen=True)
class LinearConstraint:
    """Σ coefficient × parameter is at least `lower`, at most `upper`, or exactly `equals`, in every suggestion.

    Args:
        coefficients: By the name of a float or an integer parameter. They apply to its value, also on a log scale.
    """

    coefficients: Mapping[str, float]
    _: KW_ONLY
    lower: float | None = None
    upper: float | None = None
    equals: float | None = None

    def __str__(self) -> str:
        return f"the linear constraint on {self.coefficients}"

    def get_bounds(self) -> tuple[float, float]:
        """Return the lower and the upper bound of the sum. A missing bound is infinite."""
        if self.equals is None:
            return resolve_bounds(self.lower, self.upper, str(self))
        if (self.lower, self.upper) != (None, None):
            raise InputError(f"{self} has both equals and a lower or upper bound")
        return resolve_bounds(self.equals, self.equals, str(self))


class Polytope:
    """The rows of a box with `lowers` ≤ `matrix` row ≤ `uppers`."""

    def __init__(self, constraints: Sequence[LinearConstraint], names: list[str], box: Box) -> None:
        numeric_names = [
            name for name, is_categorical in zip(names, box.is_categorical, strict=True) if not is_categorical
        ]
        for constraint in constraints:
            terms = constraint.coefficients
            if not (isinstance(terms, Mapping) and all(map(is_finite_number, terms.values())) and any(terms.values())):
                raise InputError(f"{constraint} needs a mapping from names to finite coefficients, not all zero")
            if unknown := [name for name in terms if name not in numeric_names]:
                raise InputError(f"{constraint} names {unknown[0]!r}, which is not a float or integer parameter")
        self._constraints, self._box, self._spans = constraints, box, np.maximum(box.highs - box.lows, 1e-300)
        matrix = np.array([[x.coefficients.get(name, 0) for name in names] for x in constraints], dtype=float)
        self._scales = (np.abs(matrix) * np.maximum(-box.lows, box.highs)).max(1)
        self.matrix = matrix / self._scales[:, None]
        self.lowers, self.uppers = np.array([x.get_bounds() for x in constraints]).T / self._scales
        self.feasible_row = self._find_feasible_row()

    def contains(self, rows: Array) -> Mask:
        return (np.abs(self._compute_residuals(rows)) <= _TOLERANCE).all(1)

    def check_row(self, row: Array) -> None:
        is_measured = (self.lowers == self.uppers) & self.matrix[:, ~self._box.is_discrete].any(1)
        is_violated = np.abs(self._compute_residuals(row)) > np.where(is_measured, _MEASURED_TOLERANCE, 1e-8)
        for index in np.flatnonzero(is_violated).tolist():
            total = self.matrix[index] @ row * self._scales[index]
            raise InputError(f"the setting violates {self._constraints[index]}: the sum is {total:.10g}")

    def repair(self, rows: Array, generator: np.random.Generator, *, spread: bool = False) -> Array:
        """Move rows into the polytope, and drop the rest. With `spread`, they do not collect on its faces."""
        box, slacks = self._box, generator.random((len(rows), len(self.matrix))) ** 3 * spread
        rows = box.snap(self._project(rows, np.ones_like(box.is_discrete), slacks))
        if self.matrix[:, box.is_discrete].any():
            rows = self._move_on_grid(self._project(rows, ~box.is_discrete, 0 * slacks), generator)
        return rows[self.contains(rows)]

    def _compute_residuals(self, rows: Array) -> Array:
        sums = rows @ self.matrix.T
        return sums.clip(self.lowers, self.uppers) - sums

    def _project(self, rows: Array, is_free: Mask, slacks: Array) -> Array:
        """Newton's method on the violated constraints. It steps in the logits of the ranges, so it stays in the box."""
        matrix, offsets = self.matrix * self._spans, self.matrix @ self._box.lows
        lowers = np.maximum(self.lowers - offsets, matrix.clip(max=0).sum(1))
        uppers = np.minimum(self.uppers - offsets, matrix.clip(min=0).sum(1))
        fractions = (rows - self._box.lows) / self._spans
        is_active, targets = np.zeros(slacks.shape, dtype=bool), np.zeros(slacks.shape)
        for _ in range(_MAX_NUM_NEWTON_STEPS):
            sums, margins = fractions @ matrix.T, slacks * (uppers - lowers)
            is_new = ~is_active & ((sums < lowers) | (sums > uppers) | (lowers == uppers))
            targets = np.where(is_new, np.where(sums < lowers, lowers + margins, uppers - margins), targets)
            is_active |= is_new
            residuals = (targets - sums) * is_active
            if not (moving := np.flatnonzero(np.abs(residuals).max(1) > _TOLERANCE / 100)).size:
                break
            current, jacobians = fractions[moving].clip(0, 1), matrix * is_active[moving, :, None] * is_free
            hessians = (jacobians * (current * (1 - current))[:, None]) @ jacobians.mT + 1e-12 * np.eye(len(matrix))
            steps = (jacobians.mT @ np.linalg.solve(hessians, residuals[moving, :, None]))[..., 0]
            steps /= np.maximum(1, np.abs(steps).max(1, keepdims=True) / 2)
            fractions[moving] = scipy.special.expit(scipy.special.logit(current) + steps)
        return np.where(is_free & self.matrix.any(0), self._box.lows + fractions * self._spans, rows)

    def _move_on_grid(self, rows: Array, generator: np.random.Generator) -> Array:
        """Solve each row's worst violation for one random parameter of it, and round; repeat."""
        for _ in range(_MAX_NUM_GRID_MOVES):
            if not (moving := np.flatnonzero(~self.contains(rows))).size:
                break
            residuals = self._compute_residuals(rows[moving])
            worst = np.abs(residuals).argmax(1)
            columns = ((self.matrix[worst] != 0) * generator.random(rows[moving].shape)).argmax(1)
            rows[moving, columns] += residuals[np.arange(len(moving)), worst] / self.matrix[worst, columns]
            rows = self._box.snap(rows)
        return rows

    def _find_feasible_row(self) -> Array:
        box, offsets = self._box, self.matrix @ self._box.lows
        units = np.where(box.is_discrete, box.steps, self._spans)
        result = scipy.optimize.milp(
            np.zeros(len(units)),
            integrality=box.is_discrete,
            bounds=(0, np.round(self._spans / units)),
            constraints=(self.matrix * units, self.lowers - offsets, self.uppers - offsets),
            options={"time_limit": 5},
        )
        if result.x is None:
            raise InputError(f"no setting within the ranges satisfies {' and '.join(map(str, self._constraints))}")
        return box.snap(box.lows + result.x * units)
