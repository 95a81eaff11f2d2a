"""The posterior of a GP's latent function: exact, or variational on inducing points."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.core.errors import InputError
from pai_torch.core.gaussians import compute_cholesky, solve_lower
from pai_torch.models.gp.marginal_likelihood import Observations, compute_log_density, factorize
from pai_torch.models.gp.prior import GPPrior

_NUM_CHUNK_VALUES = 2**22
_MAX_NUM_JOINT_ROWS = 10_000
_MAX_NUM_CANDIDATES = 16_384
# No inducing point is added where the others leave less than this fraction of the prior variance.
_MIN_RESIDUAL_FRACTION = 1e-10


@dataclass(frozen=True)
class LatentPosterior:
    """With φ(x) = `factor`⁻¹ k(`points`, x), the function is mean(x) + φ(x)ᵀ u + a residual of covariance k − φᵀφ.

    u is N(`weights`, (P Pᵀ)⁻¹) for P = `precision_factor`. In the exact GP, `factor` has the noise, and u is fixed.
    """

    points: Tensor
    factor: Tensor
    weights: Tensor
    precision_factor: Tensor | None = None

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device) for name, x in vars(self).items() if x is not None})

    def compute_features(self, prior: GPPrior, points: Tensor) -> Tensor:
        return solve_lower(self.factor, prior.compute_cross_covariance(self.points, points))

    @torch.no_grad()
    def compute_mean(self, prior: GPPrior, points: Tensor) -> Tensor:
        weights, means = solve_lower(self.factor, self.weights, transpose=True), prior.compute_mean(points).clone()
        for rows in self.split_rows(len(points)):
            means[rows] += weights @ prior.compute_cross_covariance(self.points, points[rows])
        return means

    @torch.no_grad()
    def compute_marginals(self, prior: GPPrior, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance at each point, in memory that is linear in their count."""
        means, variances = prior.compute_mean(points).clone(), points.new_empty(len(points))
        for rows in self.split_rows(len(points)):
            features = self.compute_features(prior, points[rows])
            means[rows] += self.weights @ features
            variances[rows] = (prior.compute_variance(points[rows]) - features.square().sum(0)).clamp(min=0)
            if self.precision_factor is not None:
                variances[rows] += solve_lower(self.precision_factor, features).square_().sum(0)
        return means, variances

    def split_rows(self, num_rows: int) -> list[slice]:
        size = _NUM_CHUNK_VALUES // max(64, len(self.points))
        return [slice(start, start + size) for start in range(0, num_rows, size)]


@torch.no_grad()
def sample_functions(
    prior: GPPrior,
    posterior: LatentPosterior | None,
    points: Tensor,
    num_samples: int,
    generator: torch.Generator,
    inflation: float = 1.0,
) -> Tensor:
    """Return (num_samples, num_points) joint samples, from the prior if `posterior` is None."""
    if len(points) > _MAX_NUM_JOINT_ROWS:
        raise InputError(f"joint samples need X with at most {_MAX_NUM_JOINT_ROWS:,} rows, got {len(points):,}")
    mean, covariance = prior.compute_mean(points), prior.compute_lower_covariance(points)
    rounding_error = 1e-14 * len(points) * float(covariance.diagonal().max())
    if posterior is not None:
        features = posterior.compute_features(prior, points)
        mean = mean + posterior.weights @ features
        covariance.addmm_(features.T, features, alpha=-1)
        if posterior.precision_factor is not None:
            features = solve_lower(posterior.precision_factor, features)
            covariance.addmm_(features.T, features)
    covariance.diagonal().clamp_(min=0).add_(rounding_error)
    noise = sample_standard_normal((num_samples, len(points)), generator).to(points.device)
    return mean + math.sqrt(inflation) * noise @ compute_cholesky(covariance).T


def condition_exactly(prior: GPPrior, observations: Observations) -> tuple[LatentPosterior, float]:
    """Return the posterior and the log marginal likelihood."""
    factor, whitened = factorize(prior, observations)
    return LatentPosterior(observations.points, factor, whitened), compute_log_density(factor, whitened)


@torch.no_grad()
def condition_on_inducing_points(
    prior: GPPrior, observations: Observations, inducing_points: Tensor
) -> tuple[LatentPosterior, float]:
    """Return Titsias's (2009) optimal variational posterior and its evidence lower bound, in one pass over the rows."""
    posterior = build_inducing_basis(prior, inducing_points)
    precision, projection = torch.eye(len(inducing_points)).to(inducing_points), posterior.weights.clone()
    loss = 0.0
    for rows in posterior.split_rows(len(observations)):
        block = observations.select(rows)
        noise_stds = block.compute_noise_variances(prior).clamp(min=prior.min_noise_variance).sqrt()
        features = posterior.compute_features(prior, block.points).div_(noise_stds)
        residuals = (block.targets - prior.compute_mean(block.points)) / noise_stds
        precision.addmm_(features, features.T)
        projection.addmv_(features, residuals)
        unexplained = (prior.compute_variance(block.points) / noise_stds**2 - features.square().sum(0)).clamp(min=0)
        loss += float((residuals.square() + unexplained + (2 * math.pi * noise_stds**2).log()).sum()) / 2
    precision_factor = compute_cholesky(precision)
    whitened = solve_lower(precision_factor, projection)
    loss += float(precision_factor.diagonal().log().sum() - whitened.square().sum() / 2)
    weights = solve_lower(precision_factor, whitened, transpose=True)
    return replace(posterior, weights=weights, precision_factor=precision_factor), -loss


def build_inducing_basis(prior: GPPrior, inducing_points: Tensor) -> LatentPosterior:
    factor = compute_cholesky(prior.compute_lower_covariance(inducing_points))
    return LatentPosterior(inducing_points, factor, factor.new_zeros(len(factor)))


@torch.no_grad()
def select_inducing_points(prior: GPPrior, points: Tensor, max_num_points: int, generator: torch.Generator) -> Tensor:
    """Add, one at a time, the point that the others explain least: a pivoted Cholesky factorization."""
    candidates = points[torch.randperm(len(points), generator=generator)[:_MAX_NUM_CANDIDATES]]
    prior_variances = prior.compute_variance(candidates).clamp(min=1e-300)
    residuals, pivots = prior_variances.clone(), list[int]()
    factor = candidates.new_empty(min(max_num_points, len(candidates)), len(candidates))
    for index, row in enumerate(factor):
        pivot = int((residuals / prior_variances).argmax())
        if pivots and residuals[pivot] < _MIN_RESIDUAL_FRACTION * prior_variances[pivot]:
            break
        pivots.append(pivot)
        column = prior.compute_covariance(candidates[pivot, None], candidates)[0]
        row.copy_((column - factor[:index, pivot] @ factor[:index]) / residuals[pivot].sqrt())
        residuals.sub_(row.square())[pivot] = 0
    return candidates[pivots]
