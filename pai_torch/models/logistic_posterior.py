"""Gaussian posteriors of logistic regression by Newton's method: the Laplace one, and the variational one.

Both solve mean: E[∇ log p] = 0 and precision = −E[∇² log p]. Laplace takes the expectations at the mean alone, and is
far too wide where classes are nearly separable. The variational posterior takes them over itself.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.devices import generate_stratified_normal
from pai_torch.core.gaussians import compute_cholesky, invert_from_cholesky, solve_lower

_MAX_NUM_ITERATIONS = 300
_NUM_SAMPLE_PAIRS = 32
_NUM_BLOCK_VALUES = 2**17
# A fit on every so many rows starts the fit on a large table.
_STRIDE, _MIN_NUM_ROWS_PER_WEIGHT = 8, 30
# The learned prior's scale is log-normal around 1, which keeps it finite and positive on any data.
_LOG_PRIOR_STD_PRECISION = 1.0


@dataclass(frozen=True)
class LogisticPosterior:
    """The weights are (feature and intercept, logit). Flattened, they have the precision `factor` `factor`ᵀ."""

    mean: Tensor
    factor: Tensor
    prior_stds: Tensor
    converged: bool = False

    def sample(self, noise: Tensor) -> Tensor:
        """Return an antithetic pair of samples for each row of standard normal `noise`."""
        deviations = solve_lower(self.factor, noise.T.to(self.mean), transpose=True).T.reshape(-1, *self.mean.shape)
        return self.mean + torch.cat([deviations, -deviations])


def compute_probabilities(logits: Tensor) -> Tensor:
    """Map (..., logit) to (..., class). One logit is that of the second of two classes."""
    return torch.cat([-logits, logits], -1).sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)


def fit_logistic_posterior(
    design: Tensor, labels: Tensor, prior_stds: Tensor, *, learn_prior: bool, is_variational: bool
) -> LogisticPosterior:
    """`design` ends with the intercept's column. `learn_prior` fits one factor for the other `prior_stds`."""
    posterior = LogisticPosterior(torch.zeros_like(prior_stds), (1 / prior_stds).flatten().diag(), prior_stds)
    is_subsampled = not is_variational and len(design) > _STRIDE * _MIN_NUM_ROWS_PER_WEIGHT * prior_stds.numel()
    if is_subsampled or is_variational:
        rows = slice(None, None, 1 if is_variational else _STRIDE)
        posterior = fit_logistic_posterior(
            design[rows], labels[rows], prior_stds, learn_prior=learn_prior and is_subsampled, is_variational=False
        )
    targets = torch.nn.functional.one_hot(labels, max(2, prior_stds.shape[1]))[:, -prior_stds.shape[1] :].to(design)
    mean, stds, precision = posterior.mean, posterior.prior_stds, posterior.factor @ posterior.factor.T
    if is_subsampled:
        # The subsample's curvature suffices for a first step.
        residuals = targets - compute_probabilities(design @ mean)[:, -mean.shape[1] :]
        gradient = design.T @ residuals - mean / stds**2
        step = torch.cholesky_solve(gradient.reshape(-1, 1), posterior.factor).view_as(mean) / _STRIDE
        mean = mean + step * _search_line(design, labels, stds, mean, step)
    # After a Newton step, the distance is about its square over the root of the row count.
    tolerance = 0.02 if is_variational else max(0.02, 0.001 * len(design) ** 0.5)
    damping, last_step = 0.5 if is_variational else 1.0, torch.zeros_like(mean)
    noise = generate_stratified_normal(_NUM_SAMPLE_PAIRS, mean.numel()) if is_variational else None
    for _ in range(_MAX_NUM_ITERATIONS):
        samples = mean[None] if noise is None else posterior.sample(noise)
        gradient, hessian = _compute_derivatives(design, targets, samples)
        precision = precision.lerp(hessian + (stds**-2).flatten().diag(), damping)
        factor = compute_cholesky(precision)
        whitened = solve_lower(factor, (gradient - mean / stds**2).flatten())
        step = solve_lower(factor, whitened, transpose=True).view_as(mean)
        if is_variational and (step * last_step).sum() < -0.5 * step.norm() * last_step.norm():
            damping *= 0.8
        distance, last_step = float(whitened.square().mean().sqrt()), step
        if not is_variational and distance > 0.1:
            step = step * _search_line(design, labels, stds, mean, step)
        mean = mean + damping * step
        change = _update_prior(mean, factor, stds, prior_stds) if learn_prior and distance < 1 else 0.0
        stds = torch.cat([stds[:-1] * math.exp(damping * change), stds[-1:]])
        posterior = LogisticPosterior(mean, factor, stds, max(distance, 2 * abs(change)) < tolerance)
        if posterior.converged:
            break
    return posterior


def _compute_derivatives(design: Tensor, targets: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient and the negative Hessian of the log-likelihood, averaged over `samples`."""
    num_samples, num_features, num_logits = samples.shape
    gradient = torch.zeros_like(samples[0])
    hessian = samples.new_zeros(num_logits, num_features, num_logits * num_features)
    num_rows = max(256, _NUM_BLOCK_VALUES // (num_logits * max(num_features, num_samples)))
    stacked = samples.transpose(0, 1).flatten(1)
    for block, block_targets in zip(design.split(num_rows), targets.split(num_rows), strict=True):
        logits = (block @ stacked).view(len(block), num_samples, num_logits)
        probabilities = logits.sigmoid() if num_logits == 1 else logits.softmax(-1)
        mean = probabilities.mean(1)
        gradient.addmm_(block.T, block_targets - mean)
        curvatures = mean.diag_embed() - probabilities.mT @ probabilities / num_samples
        for index, row in enumerate(hessian):
            row.addmm_(block.T, (block[..., None] * curvatures[:, None, index]).flatten(1))
    return gradient, hessian.transpose(0, 1).flatten(0, 1)


def _search_line(design: Tensor, labels: Tensor, stds: Tensor, mean: Tensor, step: Tensor) -> float:
    """Return the first of 1, 1/2, ... at which the posterior density is higher than at `mean`."""
    logits, slopes = (design @ torch.cat([mean, step], 1)).tensor_split(2, 1)

    def compute_loss(fraction: float) -> float:
        moved = logits + fraction * slopes
        if moved.shape[1] == 1:
            loss = torch.nn.functional.softplus((1 - 2 * labels) * moved[:, 0]).sum()
        else:
            loss = torch.nn.functional.cross_entropy(moved, labels, reduction="sum")
        return float(loss + ((mean + fraction * step) / stds).square().sum() / 2)

    initial_loss = compute_loss(0)
    return next((2.0**-power for power in range(30) if compute_loss(2.0**-power) < initial_loss), 0.0)


def _update_prior(mean: Tensor, factor: Tensor, stds: Tensor, initial_stds: Tensor) -> float:
    """Return MacKay's change of the log of the prior's scale, with its log-normal hyperprior."""
    variances = invert_from_cholesky(factor.clone()).diagonal().view_as(mean)
    num_determined = max(0.0, float((1 - variances / stds**2)[:-1].sum()))
    energy, offset = float((mean / stds)[:-1].square().sum()), float((stds / initial_stds)[0, 0].log())
    slope = energy - num_determined - _LOG_PRIOR_STD_PRECISION * offset
    return slope / (energy + num_determined + _LOG_PRIOR_STD_PRECISION)
