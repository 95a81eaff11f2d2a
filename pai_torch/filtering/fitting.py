"""Maximum-likelihood fitting of a linear Gaussian state-space model."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
import torch
from numpy.typing import NDArray
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning, InputError, NonFiniteError
from pai_torch.core.validation import TensorLike, check_count
from pai_torch.filtering.arguments import convert_sequence
from pai_torch.filtering.kalman import compute_log_likelihood, run_kalman_filter
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.parameters import ParameterSpace, compute_scale_coordinate
from pai_torch.filtering.structural import StructuralModel

type Array = NDArray[np.float64]

# Steps times squared state size. Autograd keeps about 200 bytes for each.
MAX_NUM_FIT_VALUES = 30_000_000
_NUM_ROUNDS = 6
# The gain in log-likelihood that is negligible.
_TOLERANCE = 1e-6
_PROBED_FRACTIONS = 0.003, 0.03, 0.3, 3.0, 1e2, 1e4, 1e6


@dataclass(frozen=True)
class FitResult:
    """`parameters` has the learned values. `structural_model` is the fitted `StructuralModel`, if one was passed."""

    model: LinearGaussianStateSpaceModel
    parameters: dict[str, Tensor]
    log_likelihood: float
    converged: bool
    structural_model: StructuralModel | None


def fit_state_space_model(
    model: StructuralModel | Callable[..., LinearGaussianStateSpaceModel],
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    times: TensorLike | None = None,
    initial_parameters: Mapping[str, TensorLike] | None = None,
    max_num_iterations: int = 500,
    device: str | torch.device = "auto",
) -> FitResult:
    """Maximize the log-likelihood, summed over a batch of series. If that does not converge, warn and say so.

    Args:
        model: A `StructuralModel`, or a function from the tensors named in `initial_parameters` to a model.
        times: The observations' times, for a `StructuralModel`.
        initial_parameters: Names that end in `_std` or `_variance` stay positive, those that end in `_covariance` stay
            positive semi-definite, and `autoregressive_coefficients` stay stationary.
        max_num_iterations: Of each of up to six BFGS runs.
    """
    check_count(max_num_iterations, "max_num_iterations")
    y, values = convert_sequence(observations, "observations", None, allow_missing=True), dict(initial_parameters or {})
    build_model: Callable[..., LinearGaussianStateSpaceModel]
    if isinstance(model, StructuralModel):
        if times is not None and np.shape(times) != y.shape[-2:-1]:
            raise InputError(f"times must have shape ({y.shape[-2]},), like observations, got {np.shape(times)}")
        build_model, values = partial(model.build_state_space_model, times), model.guess_parameters(y, times) | values
    elif callable(model) and values and times is None:
        build_model = model
    else:
        raise InputError("model must be a StructuralModel, or a function with initial_parameters and without times")
    space = ParameterSpace(values)
    _check_problem(build_model(**space.compute_values(space.origin)), y, controls, len(space.origin), device)

    def compute_loss(position: Tensor) -> Tensor:
        return -compute_log_likelihood(build_model(**space.compute_values(position)), y, controls, device=device).sum()

    position, loss, converged = _Search(compute_loss, space, max_num_iterations).find_minimum()
    if not converged:
        message = "the likelihood's maximum was not reached; raise max_num_iterations, or change initial_parameters"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    parameters = space.compute_values(torch.from_numpy(position))
    fitted = None
    if isinstance(model, StructuralModel):
        fitted = model.replace_parameters(**{name: value.tolist() for name, value in parameters.items()})
    return FitResult(build_model(**parameters), parameters, -loss, converged, fitted)


def _check_problem(
    model: LinearGaussianStateSpaceModel, y: Tensor, controls: TensorLike | None, num_parameters: int, device: Any
) -> None:
    if (size := y.numel() * model.state_size**2) > MAX_NUM_FIT_VALUES:
        raise InputError(
            f"the count of observations times the squared state size is {size:,}, over the limit of "
            f"{MAX_NUM_FIT_VALUES:,} for fitting; fit a part of the series"
        )
    num_forecasts = int(run_kalman_filter(model, y, controls, device=device).standardized_innovations.isfinite().sum())
    if num_forecasts < num_parameters:
        raise InputError(
            f"observations has {num_forecasts} values beyond those that determine the diffuse initial state, "
            f"which is too few for {num_parameters} parameters"
        )


class _Search:
    """BFGS, restarted from a better value of any one std. Near zero a std has almost no gradient, so BFGS can stall."""

    def __init__(
        self, compute_loss: Callable[[Tensor], Tensor], space: ParameterSpace, max_num_iterations: int
    ) -> None:
        self._compute_loss, self._space, self._max_num_iterations = compute_loss, space, max_num_iterations

    def find_minimum(self) -> tuple[Array, float, bool]:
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
