"""Maximum-likelihood fitting of a linear Gaussian state-space model."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.validation import TensorLike, check_count
from pai_torch.filtering.arguments import convert_sequence
from pai_torch.filtering.gradient import Likelihood, evaluate_likelihood
from pai_torch.filtering.kalman import run_kalman_filter
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.parameters import ParameterSpace
from pai_torch.filtering.search import ParameterSearch, compute_batch_size
from pai_torch.filtering.structural import StructuralModel

# Steps times squared state size. A gradient takes 150 to 500 bytes for each.
MAX_NUM_FIT_VALUES = 30_000_000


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
        max_num_iterations: Of each of up to eight BFGS runs.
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
    first_model = build_model(**space.compute_values(space.origin))
    num_values = y.numel() * first_model.state_size**2
    if num_values > MAX_NUM_FIT_VALUES:
        raise InputError(
            f"the count of observations times the squared state size is {num_values:,}, over the limit of "
            f"{MAX_NUM_FIT_VALUES:,} for fitting; fit a part of the series"
        )
    _check_forecasts(first_model, y, controls, len(space.origin), device)
    series_axes = [1] * max(y.ndim - 2, len(first_model.batch_shape))

    def compute_likelihood(position: Tensor) -> Likelihood:
        values = space.compute_values(position.view(len(position), *series_axes, -1) if position.ndim > 1 else position)
        return evaluate_likelihood(build_model(**values), y, controls, device)

    # A user's function, or initial values for each series, need not broadcast over a further axis.
    can_batch = isinstance(model, StructuralModel) and not initial_parameters
    batch_size = compute_batch_size(num_values) if can_batch else 1
    search = ParameterSearch(compute_likelihood, space, batch_size, max_num_iterations)
    position, log_likelihood, converged = search.find_maximum()
    if not converged:
        message = "the likelihood's maximum was not reached; raise max_num_iterations, or change initial_parameters"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    parameters = space.compute_values(position)
    fitted = None
    if isinstance(model, StructuralModel):
        fitted = model.replace_parameters(**{name: value.tolist() for name, value in parameters.items()})
    return FitResult(build_model(**parameters), parameters, log_likelihood, converged, fitted)


def _check_forecasts(
    model: LinearGaussianStateSpaceModel, y: Tensor, controls: TensorLike | None, num_parameters: int, device: Any
) -> None:
    if y.isfinite().sum() - model.state_size * y.shape[:-2].numel() >= num_parameters:
        return
    num_forecasts = int(run_kalman_filter(model, y, controls, device=device).standardized_innovations.isfinite().sum())
    if num_forecasts < num_parameters:
        raise InputError(
            f"observations has {num_forecasts} values beyond those that determine the diffuse initial state, "
            f"which is too few for {num_parameters} parameters"
        )
