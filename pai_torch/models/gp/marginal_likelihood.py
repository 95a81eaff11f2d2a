"""The marginal likelihood of GP regression, and its approximation by independent blocks of neighboring rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.gaussians import compute_cholesky, invert_from_cholesky, solve_lower
from pai_torch.models.gp.prior import GPPrior


@dataclass(frozen=True)
class Observations:
    """`noise_variances` is None where the prior's noise applies."""

    points: Tensor
    targets: Tensor
    noise_variances: Tensor | None = None

    def __len__(self) -> int:
        return len(self.points)

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device) for name, x in vars(self).items() if x is not None})

    def select(self, rows: Tensor | slice) -> Self:
        noise_variances = None if self.noise_variances is None else self.noise_variances[rows]
        return type(self)(self.points[rows], self.targets[rows], noise_variances)

    def compute_noise_variances(self, prior: GPPrior) -> Tensor:
        return prior.compute_noise_variance(self.points) if self.noise_variances is None else self.noise_variances

    def split_into_neighborhoods(self, max_num_rows: int) -> list[Self]:
        """Halve the rows along their principal axis until each part is small enough."""
        if len(self) <= max_num_rows:
            return [self]
        centered = self.points - self.points.mean(0)
        axis = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
        halves = (centered @ axis).argsort(stable=True).tensor_split(2)
        return [part for rows in halves for part in self.select(rows).split_into_neighborhoods(max_num_rows)]


@torch.no_grad()
def factorize(prior: GPPrior, observations: Observations) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factor L of K + noise, and L⁻¹ (y − mean)."""
    covariance = prior.compute_lower_covariance(observations.points)
    covariance.diagonal().add_(observations.compute_noise_variances(prior))
    factor = compute_cholesky(covariance)
    residuals = observations.targets - prior.compute_mean(observations.points)
    return factor, solve_lower(factor, residuals)


def compute_log_density(factor: Tensor, whitened_residuals: Tensor) -> float:
    return -float(whitened_residuals.square().sum() / 2 + (math.sqrt(2 * math.pi) * factor.diagonal()).log().sum())


def compute_loss(prior: GPPrior, blocks: list[Observations]) -> tuple[float, Tensor]:
    """Return −log p(y) summed over `blocks`, and a scalar with its gradient.

    With C = K + noise and α = C⁻¹ (y − mean), the derivative with respect to C is (C⁻¹ − α αᵀ)/2. Autograd passes
    through the prior and the targets alone, and not through the factorization.
    """
    loss, terms = 0.0, []
    for block in blocks:
        parts = list(prior.iterate_lower_blocks(block.points))
        noise_variances, means = block.compute_noise_variances(prior), prior.compute_mean(block.points)
        with torch.no_grad():
            covariance = block.points.new_empty(len(block), len(block))
            for rows, part in parts:
                covariance[rows, : rows.stop] = part
            covariance.diagonal().add_(noise_variances)
            factor = compute_cholesky(covariance)
            whitened = solve_lower(factor, block.targets - means)
            weights = solve_lower(factor, whitened, transpose=True)
            loss -= compute_log_density(factor, whitened)
            # An entry below the diagonal stands for its mirror image too.
            sensitivity = invert_from_cholesky(factor).addr_(weights, weights, alpha=-1).tril_()
            sensitivity.diagonal().div_(2)
        terms.append(noise_variances @ sensitivity.diagonal() + (block.targets - means) @ weights)
        terms += [(part * sensitivity[rows, : rows.stop]).sum() for rows, part in parts]
    return loss, torch.stack(terms).sum()


def compute_leave_one_out_scores(prior: GPPrior, observations: Observations) -> Tensor:
    """Return each row's residual from the prediction by the other rows, in standard deviations."""
    factor, whitened = factorize(prior, observations)
    weights = solve_lower(factor, whitened, transpose=True)
    return weights / invert_from_cholesky(factor).diagonal().sqrt()
