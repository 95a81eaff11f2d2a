"""Maximization of the likelihood, or of the posterior density, over a model's parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
import torch
from numpy.typing import NDArray
from torch import Tensor

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.filtering.gradient import Likelihood
from pai_torch.filtering.parameters import ParameterSpace, compute_scale_coordinate

type Array = NDArray[np.float64]

_NUM_ROUNDS = 8
# The gain in log-likelihood that is negligible.
_TOLERANCE = 1e-6
_PROBED_FRACTIONS = 0.003, 0.03, 0.3, 3.0, 1e2, 1e4, 1e6
_MAX_NUM_BATCH_VALUES = 10_000_000


def compute_batch_size(num_values: int) -> int:
    """Return the positions to evaluate at once, for `num_values` observations times the squared state size."""
    return max(1, _MAX_NUM_BATCH_VALUES // num_values)


@dataclass(frozen=True)
class ParameterSearch:
    """BFGS, restarted from a better value of any one std, or of its ratio to the others.

    Near zero a std has almost no gradient, so BFGS can stall. There can also be a mode for each component that could
    explain the same variation. `compute_likelihood` takes one position, or up to `batch_size` along a leading axis.
    """

    compute_likelihood: Callable[[Tensor], Likelihood]
    space: ParameterSpace
    batch_size: int
    max_num_iterations: int = 500
    has_prior: bool = False

    def find_maximum(self) -> tuple[Tensor, float, bool]:
        """Return the position, its log density, and whether the search converged."""
        position = self.space.origin
        if not len(position):
            return position, -float(self._evaluate(position)[0]), True
        for _ in range(_NUM_ROUNDS):
            result = self._descend(position.numpy())
            if not math.isfinite(result.fun):
                raise NonFiniteError("the log-likelihood or its gradient is not finite at the initial parameters")
            position, loss = self._probe_scales(torch.from_numpy(result.x), result.fun)
            gain = abs(result.jac @ result.hess_inv @ result.jac) / 2
            if result.status != 1 and loss == result.fun and gain < 100 * _TOLERANCE:
                return position, -loss, True
        return position, -loss, False

    def _descend(self, position: Array) -> Any:
        losses: list[float] = []

        def stop_if_stalled(intermediate_result: Any) -> None:
            losses.append(intermediate_result.fun)
            if len(losses) > 2 and losses[-3] - losses[-1] < _TOLERANCE:
                raise StopIteration

        options = {"maxiter": self.max_num_iterations, "gtol": 1e-5}
        with np.errstate(all="ignore"):
            return scipy.optimize.minimize(
                self._differentiate, position, method="BFGS", jac=True, callback=stop_if_stalled, options=options
            )

    @torch.no_grad()
    def _probe_scales(self, position: Tensor, loss: float) -> tuple[Tensor, float]:
        indices = self.space.scale_indices
        if not indices:
            return position, loss
        probes = position.repeat(len(indices), len(_PROBED_FRACTIONS), 1)
        coordinates = position.new_tensor([compute_scale_coordinate(x) for x in _PROBED_FRACTIONS])
        probes[range(len(indices)), :, indices] = coordinates
        probes = probes.flatten(0, 1)
        results = torch.cat([self._evaluate(x.squeeze(0)).view(3, -1) for x in probes.split(self.batch_size)], 1)
        # If the stds are the model's only scales, the best factor for all of them has a closed form.
        losses, squares, counts = results
        rescaled_losses = losses - squares / 2 + counts / 2 * (1 + (squares / counts).log())
        index = int(rescaled_losses.nan_to_num(math.inf, math.inf, math.inf).argmin())
        candidates = [(position, loss - 10 * _TOLERANCE), (probes[losses.argmin()], float(losses.min()))]
        if rescaled_losses[index] < loss - 10 * _TOLERANCE:
            rescaled = self.space.multiply_stds(probes[index], float(squares[index] / counts[index]) ** 0.5)
            candidates.append((rescaled, float(self._evaluate(rescaled)[0])))
        best, best_loss = min(candidates, key=lambda pair: pair[1])
        return best, loss if best is position else best_loss

    def _evaluate(self, position: Tensor) -> Tensor:
        """Return the loss, the squares and the count of forecasts, summed over the series, along the first axis."""
        try:
            parts = self.compute_likelihood(position)
        except InputError:
            return position.new_full((3, *position.shape[:-1]), math.inf)
        log_density, *rest = (x.reshape(*position.shape[:-1], -1).sum(-1).to(position) for x in parts)
        loss = -log_density - (self.space.compute_log_prior(position) if self.has_prior else 0)
        return torch.stack([loss.where(loss.isfinite(), math.inf), *rest])

    @torch.enable_grad()
    def _differentiate(self, position: Array) -> tuple[float, Array]:
        variable = torch.tensor(position, requires_grad=True)
        loss = self._evaluate(variable)[0]
        if loss.isfinite():
            if not loss.requires_grad:
                raise InputError("model must compute its matrices from its parameters with torch operations")
            gradient = torch.autograd.grad(loss, variable)[0].numpy()
            if np.isfinite(gradient).all():
                return loss.item(), gradient
        return math.inf, np.zeros_like(position)
