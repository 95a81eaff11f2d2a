"""Quasi-Newton optimization of a GP prior's hyperparameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch
from gpytorch.constraints import GreaterThan
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

from pai_torch.core.errors import NumericalError
from pai_torch.models.gp.prior import GPPrior

type Array = NDArray[np.float64]

_MAX_NUM_ITERATIONS = 500


@dataclass(frozen=True)
class Coordinate:
    """A parameter, with a Gaussian penalty around its first value. A positive one is searched by its logarithm."""

    name: str
    parameter: Parameter
    is_logarithmic: bool
    penalty_precision: float
    curvature: float | Tensor


class HyperparameterSearch:
    """Minimizes losses one after another, each from the last one's optimum and curvature.

    `describe` maps a parameter's name to its penalty's precision and to a guess of the loss's second derivative.
    A coordinate that moves over `max_distance` meets a quadratic barrier.
    """

    def __init__(
        self, prior: GPPrior, describe: Callable[[str], tuple[float, float | Tensor]], max_distance: float
    ) -> None:
        self._prior, self._max_distance = prior, max_distance
        self._coordinates = [
            Coordinate(name, parameter, _is_softplus(constraint), *describe(name))
            for name, parameter, constraint in prior.named_parameters_and_constraints()
            if parameter.requires_grad
        ]
        self._user_priors = list(prior.named_priors())

        def repeat(get_value: Callable[[Coordinate], float | Tensor]) -> Array:
            parts = [(torch.zeros_like(x.parameter) + get_value(x)).flatten().cpu().numpy() for x in self._coordinates]
            return np.concatenate([np.empty(0), *parts])

        self._is_logarithmic = repeat(lambda x: x.is_logarithmic).astype(bool)
        self._precisions = repeat(lambda x: x.penalty_precision)
        self._initial_inverse_hessian = np.diag(1 / repeat(lambda x: x.curvature + x.penalty_precision))
        self._inverse_hessian = self._initial_inverse_hessian
        self._origin = self._read_position() if self._coordinates else np.empty(0)
        self.converged = True

    def export_state(self) -> dict[str, Array]:
        return {"position": self._read_position(), "inverse_hessian": self._inverse_hessian}

    def restore_state(self, state: dict[str, Array]) -> None:
        """Continue from where a search over the same parameters ended. The penalties keep their centers."""
        self._write_position(state["position"])
        self._inverse_hessian = state["inverse_hessian"]

    def minimize(
        self, compute_loss: Callable[[], tuple[float, Tensor]], tolerance: float, num_stalled_iterations: int = 2
    ) -> float:
        """Return the least loss. `compute_loss` returns the loss, and a scalar that has the loss's gradient.

        The search ends when `num_stalled_iterations` together gain less than `tolerance`.
        """
        if not self._coordinates:
            return compute_loss()[0]
        losses: list[float] = []

        def stop_if_stalled(intermediate_result: scipy.optimize.OptimizeResult) -> None:
            losses.append(intermediate_result.fun)
            if len(losses) > num_stalled_iterations and losses[-1 - num_stalled_iterations] - losses[-1] < tolerance:
                raise StopIteration

        def search(position: Array, inverse_hessian: Array) -> scipy.optimize.OptimizeResult:
            options = {"hess_inv0": inverse_hessian, "maxiter": _MAX_NUM_ITERATIONS, "gtol": 1e-6}
            with np.errstate(all="ignore"):
                return scipy.optimize.minimize(
                    self._evaluate,
                    position,
                    (compute_loss,),
                    "BFGS",
                    jac=True,
                    callback=stop_if_stalled,
                    options=options,
                )

        result = search(self._read_position(), self._inverse_hessian)
        if result.status in (1, 2):
            # The iteration limit, or a failed line search: the curvature may be stale.
            result = search(result.x, self._initial_inverse_hessian)
        if not math.isfinite(result.fun):
            raise NumericalError("the marginal likelihood is not finite at the kernel's initial hyperparameters")
        self._write_position(result.x)
        inverse_hessian = (result.hess_inv + result.hess_inv.T) / 2
        if np.isfinite(inverse_hessian).all() and np.linalg.eigvalsh(inverse_hessian)[0] > 1e-10:
            self._inverse_hessian = inverse_hessian
        self.converged = result.status != 1
        return float(result.fun)

    def _read_position(self) -> Array:
        raw: Array = torch.cat([x.parameter.detach().flatten() for x in self._coordinates]).cpu().numpy()
        raw[self._is_logarithmic] = np.log(np.logaddexp(0, raw[self._is_logarithmic]))
        return raw

    @torch.no_grad()
    def _write_position(self, position: Array) -> Array:
        """Set the parameters, and return their derivatives with respect to `position`."""
        raw, derivatives = position.copy(), np.ones_like(position)
        values = np.exp(position[self._is_logarithmic].clip(-300, 300))
        raw[self._is_logarithmic] = values + np.log(-np.expm1(-values))
        derivatives[self._is_logarithmic] = values / -np.expm1(-values)
        parts = torch.from_numpy(raw).split([x.parameter.numel() for x in self._coordinates])
        for coordinate, part in zip(self._coordinates, parts, strict=True):
            coordinate.parameter.copy_(part.view_as(coordinate.parameter))
        return derivatives

    def _evaluate(self, position: Array, compute_loss: Callable[[], tuple[float, Tensor]]) -> tuple[float, Array]:
        derivatives = self._write_position(position)
        try:
            with torch.enable_grad():
                loss, surrogate = compute_loss()
                for _, module, density, get_value, _ in self._user_priors:
                    log_density = density.log_prob(get_value(module)).sum()
                    loss, surrogate = loss - float(log_density.detach()), surrogate - log_density
            parameters = [x.parameter for x in self._coordinates]
            gradients = torch.autograd.grad(surrogate, parameters, materialize_grads=True)
        except NumericalError:
            return math.inf, np.zeros_like(position)
        offset = position - self._origin
        excess = offset - offset.clip(-self._max_distance, self._max_distance)
        loss += (self._precisions * offset @ offset + excess @ excess) / 2
        gradient = torch.cat([x.flatten() for x in gradients]).cpu().numpy() * derivatives
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return math.inf, np.zeros_like(position)
        return loss, gradient + self._precisions * offset + excess


def _is_softplus(constraint: object) -> bool:
    return isinstance(constraint, GreaterThan) and isinstance(constraint._transform, torch.nn.Softplus)
