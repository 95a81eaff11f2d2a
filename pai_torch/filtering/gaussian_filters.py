"""The extended and the unscented Kalman filter, and their smoothers, in square-root form.

Each approximates x and g(x) as jointly Gaussian: x = m + X ε and g(x) = μ + Y ε. They differ only in μ, X and Y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.core.validation import TensorLike
from pai_torch.filtering.backward import compute_backward_kernel, scan_backward
from pai_torch.filtering.factors import triangularize_root
from pai_torch.filtering.nonlinear import NonlinearStateSpaceModel, NonlinearSystem
from pai_torch.filtering.shooting import State, run_in_blocks
from pai_torch.filtering.system import pad_columns

type Function = Callable[[Tensor], Tensor]
type Linearizer = Callable[[Function, Function, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
type Device = str | torch.device


@dataclass(frozen=True)
class NonlinearResult:
    """The shapes are those of the Kalman filter's results. A filter leaves the smoothed moments None."""

    log_likelihood: Tensor
    filtered_means: Tensor
    filtered_covariances: Tensor
    smoothed_means: Tensor | None = None
    smoothed_covariances: Tensor | None = None


def run_extended_filter(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> NonlinearResult:
    """Linearize the model's functions at each mean, by autograd."""
    return _run_filter(NonlinearSystem(model, observations, controls, device), _differentiate, smooth=False)


def run_extended_smoother(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    device: Device = "auto",
) -> NonlinearResult:
    """Return the results of `run_extended_filter`, and the moments of each state given all observations."""
    return _run_filter(NonlinearSystem(model, observations, controls, device), _differentiate, smooth=True)


def run_unscented_filter(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    alpha: float = 1.0,
    device: Device = "auto",
) -> NonlinearResult:
    """Match moments at sigma points that are `alpha` √state_size stds from the mean, with β = 2 and κ = 0."""
    system = NonlinearSystem(model, observations, controls, device)
    return _run_filter(system, partial(_transform_sigma_points, alpha), smooth=False)


def run_unscented_smoother(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    alpha: float = 1.0,
    device: Device = "auto",
) -> NonlinearResult:
    """Return the results of `run_unscented_filter`, and the moments of each state given all observations."""
    system = NonlinearSystem(model, observations, controls, device)
    return _run_filter(system, partial(_transform_sigma_points, alpha), smooth=True)


def _differentiate(function: Function, wrap: Function, mean: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One copy of the mean for each output gives the whole Jacobian in one backward pass."""
    with torch.enable_grad():
        values = function(points := mean.expand(-1, mean.shape[-1], -1).clone().requires_grad_())
        if values.shape[-1] > points.shape[1]:
            values = function(points := mean.expand(-1, values.shape[-1], -1).clone().requires_grad_())
        total = values.diagonal(0, 1, 2).sum() + 0 * points.sum()
        jacobian = torch.autograd.grad(total, points)[0][:, : values.shape[-1]]
    return values[:, :1].detach(), root, jacobian @ root


def _transform_sigma_points(
    alpha: float, function: Function, wrap: Function, mean: Tensor, root: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Deviations are from the central point's value, which keeps every weight positive and lets angles wrap."""
    if not 0 < alpha <= 1:
        raise InputError(f"alpha must be above 0 and at most 1, got {alpha}")
    size = root.shape[-1]
    offsets = alpha * math.sqrt(size) * torch.cat([torch.zeros_like(mean), root.mT, -root.mT], 1)
    values, weight = function(mean + offsets), 1 / (2 * size * alpha**2)
    deviations = wrap(values[:, 1:] - values[:, :1])
    shift = weight * deviations.sum(1, keepdim=True)
    spread = torch.cat([math.sqrt(2 - alpha**2) * shift, math.sqrt(weight) * deviations], 1)
    return values[:, :1] + shift, math.sqrt(weight) * offsets.mT, spread.mT


def _run_steps(
    linearize: Linearizer, smooth: bool, system: NonlinearSystem, steps: range, state: State
) -> tuple[State, list[Tensor]]:
    (mean, root), size, records = state, system.model.observation_size, []
    for step in steps:
        prediction, root, spread = linearize(partial(system.observe, step=step), system.wrap_observations, mean, root)
        # The last step has no transition, and the smoother ignores these.
        joint_roots = [root, root]
        top = torch.cat([spread.where(system.is_observed[:, step].mT, 0.0), system.observation_roots[:, step]], -1)
        factor = triangularize_root(torch.cat([top, pad_columns(root, top.shape[-1])], -2))
        whitened, log_density = system.whiten_residuals(prediction, factor[:, :size, :size], step)
        if not math.isfinite(log_density.sum()):
            raise NonFiniteError(f"step {step} has a Jacobian that is not finite, or an observation with no variance")
        correction, root = whitened @ factor[:, size:, :size].mT, factor[:, size:, size:]
        mean = system.wrap_states(mean + correction)
        record = log_density, mean, root, correction
        if step + 1 < system.num_steps:
            mean, *joint_roots = linearize(partial(system.propagate, step=step), system.wrap_states, mean, root)
            root = triangularize_root(torch.cat([joint_roots[1], system.transition_roots[:, step]], -1))
        records.append((*record, *joint_roots) if smooth else record)
    return (mean, root), [torch.stack(x, 1) for x in zip(*records, strict=True)]


@torch.no_grad()
def _run_filter(system: NonlinearSystem, linearize: Linearizer, *, smooth: bool) -> NonlinearResult:
    log_densities, means, roots, corrections, *joint_roots = run_in_blocks(
        system, partial(_run_steps, linearize, smooth)
    )
    results = [log_densities.sum((1, 2)), means[:, :, 0], roots @ roots.mT]
    if smooth:
        gains, covariances = compute_backward_kernel(joint_roots[0], joint_roots[1], system.transition_roots)
        gains[:, -1], covariances[:, -1] = 0.0, results[2][:, -1]
        shifts, covariances = scan_backward(gains, gains @ corrections.roll(-1, 1).mT, covariances)
        covariances.diagonal(0, -2, -1).clamp_(min=0)
        results += [system.wrap_states(results[1] + shifts[..., 0]), (covariances + covariances.mT) / 2]
    return NonlinearResult(*map(system.layout.restore, results))
