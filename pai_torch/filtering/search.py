"""Minimization of a loss over a model's parameters."""

import math
from collections.abc import Callable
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


class LossSearch:
    """BFGS, restarted from a better value of any one std. Near zero a std has almost no gradient, so BFGS can stall."""

    def __init__(
        self, compute_loss: Callable[[Tensor], Tensor], space: ParameterSpace, max_num_iterations: int
    ) -> None:
        self._compute_loss, self._space, self._max_num_iterations = compute_loss, space, max_num_iterations

    def find_minimum(self) -> tuple[Array, float, bool]:
        """Return the position, its loss, and whether the search converged."""
        position = self._space.origin.numpy()
        loss = self._evaluate(position)
        if not len(position):
            return position, loss, True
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
            for fraction in _PROBED_FRACTIONS:
                candidate = position.copy()
                candidate[index] = compute_scale_coordinate(fraction)
                if (candidate_loss := self._evaluate(candidate)) < loss - 10 * _TOLERANCE:
                    position, loss = candidate, candidate_loss
        return position, loss

    @torch.no_grad()
    def _evaluate(self, position: Array) -> float:
        try:
            return float(self._compute_loss(torch.from_numpy(position)))
        except InputError:
            return math.inf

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
