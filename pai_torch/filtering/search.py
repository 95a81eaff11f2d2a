"""Minimization of a loss over a model's parameters."""

import math
from collections.abc import Callable
from itertools import batched
from typing import Any

import numpy as np
import scipy.optimize
import torch
from numpy.typing import NDArray
from torch import Tensor

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.filtering.parameters import ParameterSpace, compute_scale_coordinate

type Array = NDArray[np.float64]

_NUM_ROUNDS = 6
# The gain in log-likelihood that is negligible.
_TOLERANCE = 1e-6
_PROBED_FRACTIONS = 0.003, 0.03, 0.3, 3.0, 1e2, 1e4, 1e6
_MAX_NUM_BATCH_VALUES = 10_000_000


def compute_batch_size(num_values: int) -> int:
    """Return the positions to evaluate at once, for `num_values` observations times the squared state size."""
    return max(1, _MAX_NUM_BATCH_VALUES // num_values)


class LossSearch:
    """BFGS, restarted from a better value of any one std. Near zero a std has almost no gradient, so BFGS can stall.

    `compute_loss` takes one position or, with a `batch_size` above 1, up to that many along a leading axis.
    """

    def __init__(
        self, compute_loss: Callable[[Tensor], Tensor], space: ParameterSpace, max_num_iterations: int, batch_size: int
    ) -> None:
        self._compute_loss, self._space, self._max_num_iterations = compute_loss, space, max_num_iterations
        self._batch_size = batch_size

    def find_minimum(self) -> tuple[Array, float, bool]:
        """Return the position, its loss, and whether the search converged."""
        position = self._space.origin.numpy()
        if not len(position):
            return position, float(self._evaluate(position[None])[0]), True
        for _ in range(_NUM_ROUNDS):
            result = self._descend(position)
            if not math.isfinite(result.fun):
                raise NonFiniteError("the log-likelihood or its gradient is not finite at the initial parameters")
            position, loss = self._probe_scales(result.x, result.fun)
            gain = abs(result.jac @ result.hess_inv @ result.jac) / 2
            if result.status != 1 and loss == result.fun and gain < 100 * _TOLERANCE:
                return position, loss, True
        return position, loss, False

    def _descend(self, position: Array) -> Any:
        losses: list[float] = []

        def stop_if_stalled(intermediate_result: Any) -> None:
            losses.append(intermediate_result.fun)
            if len(losses) > 2 and losses[-3] - losses[-1] < _TOLERANCE:
                raise StopIteration

        options = {"maxiter": self._max_num_iterations, "gtol": 1e-5}
        with np.errstate(all="ignore"):
            return scipy.optimize.minimize(
                self._differentiate, position, method="BFGS", jac=True, callback=stop_if_stalled, options=options
            )

    def _probe_scales(self, position: Array, loss: float) -> tuple[Array, float]:
        for index in self._space.scale_indices:
            candidates = np.tile(position, (len(_PROBED_FRACTIONS), 1))
            candidates[:, index] = list(map(compute_scale_coordinate, _PROBED_FRACTIONS))
            losses = np.concatenate([self._evaluate(np.array(x)) for x in batched(candidates, self._batch_size)])
            if losses.min() < loss - 10 * _TOLERANCE:
                position, loss = candidates[losses.argmin()], float(losses.min())
        return position, loss

    @torch.no_grad()
    def _evaluate(self, positions: Array) -> Array:
        try:
            losses = self._compute_loss(torch.from_numpy(positions).squeeze(0)).reshape(-1).numpy()
        except InputError:
            return np.full(len(positions), np.inf)
        return np.where(np.isnan(losses), np.inf, losses)

    @torch.enable_grad()
    def _differentiate(self, position: Array) -> tuple[float, Array]:
        variable = torch.tensor(position, requires_grad=True)
        try:
            loss = self._compute_loss(variable)
        except InputError:
            return math.inf, np.zeros_like(position)
        if not loss.requires_grad:
            raise InputError("model must compute its matrices from its parameters with torch operations")
        gradient = torch.autograd.grad(loss, variable)[0].numpy()
        return (
            (loss.item(), gradient)
            if math.isfinite(loss.item() + gradient.sum())
            else (math.inf, np.zeros_like(position))
        )
