"""The gradient of the log-likelihood from one backward pass of the smoother (Koopman and Shephard, 1992).

Let r and −N be the gradient and the Hessian of the log-likelihood in a step's predicted mean, and u and −D those in its
observation offset. Then ∂/∂Q = (r rᵀ − N) / 2 and ∂/∂R = (u uᵀ − D) / 2. Unlike autograd through the recursion, this
stores no graph, and it has no second derivative.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pai_torch.core.validation import TensorLike
from pai_torch.filtering.factors import mask_covariance
from pai_torch.filtering.initial_state import augment_system, integrate_likelihood
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.solvers import requires_gradient, solve_system
from pai_torch.filtering.system import (
    Moments,
    Output,
    System,
    build_system,
    detach_system,
    pad_columns,
    predict_moments,
)


class Likelihood(NamedTuple):
    """For each series: the log-likelihood, and the sum and the expected sum of the squared whitened innovations."""

    log_likelihood: Tensor
    squares: Tensor
    num_forecasts: Tensor


def evaluate_likelihood(
    model: LinearGaussianStateSpaceModel, observations: Tensor, controls: TensorLike | None, device: str | torch.device
) -> Likelihood:
    """The log-likelihood has the value and the first derivative of `compute_log_likelihood`."""
    system, layout = build_system(model, observations, controls, device)
    system, prior_root = augment_system(system)
    constants = detach_system(system)
    solution = solve_system(constants, Output.ADJOINTS if requires_gradient(system) else Output.INNOVATIONS)
    log_likelihood, posterior = integrate_likelihood(constants, solution, prior_root)
    # The gradient is quadratic in δ, so its expectation sums over the columns of δ's mean and root.
    mixing = torch.eye(system.initial_means.shape[-1]).to(log_likelihood).repeat(len(log_likelihood), 1, 1, 1)
    if posterior is not None:
        mixing[..., 1:, :] = torch.cat([posterior.mean, posterior.root], -1)
    if solution.filtered is not None and solution.adjoints is not None:
        names = [name for name, x in system._asdict().items() if x is not None and x.requires_grad]
        gradients = _compute_gradients(constants, solution.filtered, solution.adjoints, mixing, names)
        linear_term = torch.stack([(getattr(system, x) * gradients[x]).sum((1, 2, 3)) for x in names]).sum(0)
        log_likelihood = log_likelihood + (linear_term - linear_term.detach())
    squares = (solution.innovations.flatten(1, 2) @ mixing[:, 0]).square().sum(1)
    num_forecasts = system.is_observed.sum((1, 2, 3)) - squares[:, 1:].sum(1)
    return Likelihood(*map(layout.restore, (log_likelihood, squares[:, 0], num_forecasts)))


def _compute_gradients(
    system: System, filtered: Moments, adjoints: Moments, mixing: Tensor, names: list[str]
) -> dict[str, Tensor]:
    """Return (series, time, row, column) gradients for at least the members of `system` in `names`."""
    predicted, (scores, information) = predict_moments(system, filtered), adjoints
    design, is_observed = system.observation_matrix * system.is_observed, system.is_observed
    cross = design @ predicted.covariances
    covariance = cross @ design.mT + mask_covariance(system.observation_covariance, is_observed)
    precision = torch.linalg.inv_ex(covariance).inverse * is_observed
    gain = precision @ cross
    residuals = pad_columns(system.observations, scores.shape[-1]) - design @ predicted.means
    weighted_gain = gain @ information
    u, d = (precision @ residuals - gain @ scores) @ mixing, precision + weighted_gain @ gain.mT
    r = scores @ mixing + design.mT @ u
    half = design.mT @ (d @ design / 2 - weighted_gain)
    n = information + half + half.mT
    covariance_gradients = (r @ r.mT - n) / 2
    gradients = {
        "observation_covariance": (u @ u.mT - d) / 2,
        "transition_covariance": _select_next(covariance_gradients),
        "initial_covariance": covariance_gradients[:, :1],
        "initial_means": pad_columns(r[:, :1, :, :1], scores.shape[-1]),
        "offsets": _select_next(r[..., :1]),
        "observations": -u[..., :1],
    }
    if "transition_matrix" in names or "observation_matrix" in names:
        means = ((filtered.means + filtered.covariances @ scores) @ mixing).mT
        propagated = system.transition_matrix @ filtered.covariances
        gradients["transition_matrix"] = _select_next(r) @ means - _select_next(n) @ propagated
        gradients["observation_matrix"] = u @ means - gain + weighted_gain @ filtered.covariances
    return gradients


def _select_next(values: Tensor) -> Tensor:
    """Return the values of step t + 1 at step t, and zeros at the last step."""
    return torch.nn.functional.pad(values[:, 1:], (0, 0, 0, 0, 0, 1))
