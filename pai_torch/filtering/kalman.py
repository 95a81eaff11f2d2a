"""The Kalman filter and smoother, and the likelihood, forecasts and samples that follow from them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, sample_standard_normal
from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.core.validation import TensorLike, check_count, check_seed
from pai_torch.filtering.arguments import convert_sequence
from pai_torch.filtering.factors import compute_lower_root
from pai_torch.filtering.initial_state import augment_system, integrate_likelihood
from pai_torch.filtering.model import LinearGaussianStateSpaceModel, split_diffuse_part
from pai_torch.filtering.results import KalmanFilterResult, KalmanSmootherResult, Signal
from pai_torch.filtering.solvers import requires_gradient, solve_system
from pai_torch.filtering.system import Layout, Output, System, build_system, detach_system

type Device = str | torch.device


def run_kalman_filter(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> KalmanFilterResult:
    """Return the distribution of each state given the observations up to it.

    `observations` is (..., time, size), with NaN where missing. `controls[..., t, :]` drives the step from t to t + 1.
    """
    return _run_solver(KalmanFilterResult, *build_system(model, observations, controls, device))


def run_kalman_smoother(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> KalmanSmootherResult:
    """Return the results of `run_kalman_filter`, and the distribution of each state given all observations."""
    return _run_solver(KalmanSmootherResult, *build_system(model, observations, controls, device))


def compute_log_likelihood(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> Tensor:
    """Return the differentiable log density of each series, which is NaN if the model gives it none."""
    system, layout = build_system(model, observations, controls, device)
    system, prior_root = augment_system(system)
    return layout.restore(integrate_likelihood(system, solve_system(system, Output.INNOVATIONS), prior_root)[0])


@dataclass(frozen=True)
class Forecast:
    """The states at the steps after the observations, and the observations there."""

    state_means: Tensor
    state_covariances: Tensor
    signal: Signal


def forecast_series(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    num_steps: int,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> Forecast:
    """Forecast `num_steps` steps. `controls` and the matrices that vary with time must cover those steps too."""
    check_count(num_steps, "num_steps")
    y = convert_sequence(observations, "observations", None, allow_missing=True)
    padded = torch.nn.functional.pad(y, (0, 0, 0, num_steps), value=torch.nan)
    result, future = run_kalman_smoother(model, padded, controls, device=device), slice(-num_steps, None)
    means, covariances = result.smoothed_means[..., future, :], result.smoothed_covariances[..., future, :, :]
    return Forecast(means.clone(), covariances.clone(), result.smoothed_signal.select_steps(future))


@torch.no_grad()
def sample_trajectories(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    num_samples: int = 1,
    controls: TensorLike | None = None,
    *,
    seed: int | None = None,
    device: Device = "auto",
) -> Tensor:
    """Return (num_samples, ..., time, state) samples of the joint posterior.

    Each is the smoothed mean after the initial mean, the transitions and the observations get noise of their own
    covariances. The samples share one covariance recursion.
    """
    check_count(num_samples, "num_samples")
    check_seed(seed)
    system, layout = build_system(model, observations, controls, device)
    generator, (num_series, num_steps) = (
        create_generator(seed, system.observations.device),
        system.observations.shape[:2],
    )

    def sample_noise(covariance: Tensor, length: int) -> Tensor:
        shape = num_series, length, covariance.shape[-1], num_samples
        return compute_lower_root(covariance) @ sample_standard_normal(shape, generator)

    system = system._replace(
        initial_means=system.initial_means + sample_noise(split_diffuse_part(system.initial_covariance)[0], 1),
        offsets=sample_noise(system.transition_covariance, num_steps)
        + (0 if system.offsets is None else system.offsets),
        observations=system.observations + sample_noise(system.observation_covariance, num_steps) * system.is_observed,
    )
    samples, covariances = _run_solver(KalmanSmootherResult, system, layout).marginalize_smoothed()
    if covariances.isinf().any():
        raise InputError("the observations leave a diffuse state undetermined; give it a finite initial_covariance")
    return layout.restore(samples).movedim(-1, 0)


def _run_solver[Result: KalmanFilterResult](result_type: type[Result], system: System, layout: Layout) -> Result:
    system, prior_root = augment_system(system)
    differentiable = None
    if requires_gradient(system):
        differentiable = integrate_likelihood(system, solve_system(system, Output.INNOVATIONS), prior_root)[0]
    system = detach_system(system)
    solution = solve_system(system, Output.SMOOTHED if result_type is KalmanSmootherResult else Output.FILTERED)
    log_likelihood, posterior = integrate_likelihood(system, solution, prior_root)
    if not math.isfinite(log_likelihood.sum()):
        raise NonFiniteError(
            "an observation has a zero or infinite variance given the earlier ones; "
            "make observation_covariance positive definite, and check that transition_matrix does not overflow"
        )
    log_likelihood = log_likelihood if differentiable is None else differentiable
    return result_type(layout.restore(log_likelihood), system, solution, prior_root, posterior, layout)
