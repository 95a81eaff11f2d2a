"""Stochastic variational inference with a Gaussian guide on the unconstrained space, by natural gradients."""

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.inference.laplace import GaussianApproximation
from pai_torch.inference.minibatches import GradientEstimator, find_starting_approximation
from pai_torch.inference.preconditioning import Preconditioner, apply_to_eigenvalues
from pai_torch.inference.target import Target

_NUM_PARTICLE_PAIRS = 8
_INITIAL_NUM_STEPS, _MAX_NUM_ROUNDS = 40, 14
# The root mean square change between two rounds, in standard deviations.
_TOLERANCE = 0.03


def fit_guide(target: Target, generator: torch.Generator, *, is_full_rank: bool) -> GaussianApproximation:
    """Average the iterates over rounds of growing length and falling step size, until two averages agree."""
    start = find_starting_approximation(target, generator)
    mean, factor = start.mean, start.root.factor
    if is_full_rank:
        factor = factor.diag() if factor.ndim == 1 else factor
    elif factor.ndim == 2:
        factor = 1 / factor.inverse().norm(dim=0)
    # A diagonal guide is a poor metric for its own mean where the posterior is correlated.
    has_fixed_metric = not is_full_rank and start.converged
    previous = GaussianApproximation(mean, Preconditioner(factor), converged=False)
    step_size = 0.3 / max(1, is_full_rank * target.size / 16)
    for round_index in range(_MAX_NUM_ROUNDS):
        estimator, num_steps = GradientEstimator(target, mean, generator), int(_INITIAL_NUM_STEPS * 1.4**round_index)
        mean_sum, factor_sum = torch.zeros_like(mean), torch.zeros_like(factor)
        for _ in range(num_steps):
            noise, root = sample_standard_normal((_NUM_PARTICLE_PAIRS, target.size), generator), Preconditioner(factor)
            noise = torch.cat([noise, -noise])
            gradients = estimator.estimate(mean + root.apply(noise)).nan_to_num(0, 0, 0)
            metric = start.root if has_fixed_metric else root
            mean = mean + metric.apply((step_size * metric.apply_transpose(gradients.mean(0))).clamp(-1, 1))
            factor = _update_factor(factor, root.apply_transpose(gradients) + noise, noise, step_size)
            mean_sum, factor_sum = mean_sum + mean, factor_sum + factor
        root = Preconditioner(factor_sum / num_steps)
        metric = start.root if has_fixed_metric else root
        shift = metric.apply_inverse((mean_sum / num_steps - previous.mean)[None]).square().mean()
        stds, previous_stds = (x.factor.view(target.size, -1).norm(dim=1) for x in (root, previous.root))
        change = float((shift + (stds / previous_stds).log().square().mean()).sqrt())
        previous = GaussianApproximation(mean_sum / num_steps, root, round_index > 0 and change < _TOLERANCE)
        if previous.converged:
            break
        step_size *= 0.75
    return previous


def _update_factor(factor: Tensor, residuals: Tensor, noise: Tensor, step_size: float) -> Tensor:
    """`residuals` are whitened gradients of log p − log q, which vanish where the guide is exact."""
    if factor.ndim == 1:
        return factor * (step_size / 2 * (residuals * noise).mean(0)).clamp(-0.5, 0.5).exp()
    slope = residuals.T @ noise * (step_size / 4 / len(noise))
    return factor @ apply_to_eigenvalues(slope + slope.T, lambda values: values.clamp(-0.5, 0.5).exp())
