"""The closed form of linear regression with z ~ N(0, s² I), t = A z + N(0, σ² I), through the SVD of A."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Values = float | NDArray[np.float64]

# The searched range of a variance, relative to the mean square of t.
_MIN_LOG_RATIO, _MAX_LOG_RATIO = math.log(1e-32), math.log(1e8)
# The last step is under 1e-7.
_GRID_SIZES = 400, 101, 101, 101, 101


@dataclass(frozen=True)
class WhitenedPosterior:
    """z has `variances` along the orthonormal columns of `basis`, and `prior_variance` orthogonal to them."""

    mean: Tensor
    basis: Tensor
    variances: Tensor
    prior_variance: float
    noise_variance: float
    log_marginal_likelihood: float


def solve_whitened_regression(
    design: Tensor,
    targets: Tensor,
    num_rows: int,
    prior_variance: float | None,
    noise_variance: float | None,
    default_variance: float,
) -> WhitenedPosterior:
    """Condition on `num_rows` observations that an orthogonal map has reduced to `design` and `targets`.

    A variance that is None maximizes the marginal likelihood. It is `default_variance` where the data say nothing
    about it. With an infinite `prior_variance`, directions that the data do not determine get that variance too.
    """
    left, singular_values, right = torch.linalg.svd(design, full_matrices=False)
    rank = min(num_rows, int((singular_values > singular_values[0] * 2.3e-16 * max(design.shape)).sum()))
    left, singular_values, basis = left[:, :rank], singular_values[:rank], right[:rank].T
    projections = left.T @ targets
    num_residuals = num_rows - rank
    residual_sum = float((targets - left @ projections).square().sum()) if num_residuals else 0.0
    gains, energies = singular_values.square().numpy(), projections.square().numpy()
    mean_square = float(targets.square().sum()) / max(1, num_rows) or default_variance
    min_variance = mean_square * math.exp(_MIN_LOG_RATIO)

    def compute_loss(prior: Values, noise: Values) -> Values:
        """Return −2 log p(t). A flat prior has density 1."""
        loss = num_residuals * np.log(2 * math.pi * noise) + residual_sum / noise
        if prior_variance == math.inf:
            return loss + np.log(gains).sum()
        variances = np.multiply.outer(prior, gains) + np.asarray(noise)[..., None]
        return loss + (np.log(2 * math.pi * variances) + energies / variances).sum(-1)

    def get_variances(log_ratio: Values) -> tuple[Values, Values]:
        """Map the searched value to (s², σ²). If both are free, it is log s²/σ², and σ² has a closed form."""
        ratio = np.exp(log_ratio)
        if prior_variance is not None:
            return prior_variance, ratio * mean_square
        if noise_variance is not None:
            signal = np.maximum(ratio * mean_square, noise_variance / max(1, num_rows))
            return signal * num_rows / gains.sum(), noise_variance
        # The signal's variance is at least that of a mean of the rows: at zero, the weights would be called certain.
        # Without residuals the two variances are barely identified, and the noise keeps a share of 1/num_rows.
        ratio = num_rows / gains.sum() / np.clip(ratio, 0.0 if num_residuals else 1 / num_rows, num_rows)
        squares = (energies / (1 + np.multiply.outer(ratio, gains))).sum(-1) + residual_sum
        noise = np.maximum(min_variance, squares / num_rows)
        return ratio * noise, noise

    if prior_variance is not None and noise_variance is not None:
        prior, noise = prior_variance, noise_variance
    elif prior_variance == math.inf or not rank:
        prior = prior_variance or mean_square
        noise = noise_variance or (max(min_variance, residual_sum / num_residuals) if num_residuals else mean_square)
    else:
        prior, noise = map(float, get_variances(_minimize_on_grids(lambda x: compute_loss(*get_variances(x)))))

    variances = noise / (singular_values.square() + noise / prior)
    mean = basis @ (variances * singular_values * projections / noise)
    finite_prior = mean_square if math.isinf(prior) else prior
    return WhitenedPosterior(mean, basis, variances, finite_prior, noise, -0.5 * float(compute_loss(prior, noise)))


def _minimize_on_grids(compute_losses: Callable[[Values], Values]) -> float:
    """Return the best point of a global grid, after each refinement around it. Ties go to the larger value."""
    center, radius = (_MAX_LOG_RATIO + _MIN_LOG_RATIO) / 2, (_MAX_LOG_RATIO - _MIN_LOG_RATIO) / 2
    for size in _GRID_SIZES:
        grid, step = np.linspace(center + radius, center - radius, size, retstep=True)
        center, radius = float(grid[np.argmin(compute_losses(grid))]), -float(step)
    return center
