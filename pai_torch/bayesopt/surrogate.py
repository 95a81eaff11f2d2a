"""The GP of one outcome. Its hyperparameters and the warp of its values maximize the penalized marginal likelihood."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from gpytorch.means import ConstantMean
from torch import Tensor
from torch.nn import Parameter

from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.kernel import SpaceKernel
from pai_torch.bayesopt.space import SearchSpace
from pai_torch.models.gp.calibration import INFLATION_PER_HYPERPARAMETER
from pai_torch.models.gp.marginal_likelihood import Observations, compute_loss
from pai_torch.models.gp.optimization import HyperparameterSearch
from pai_torch.models.gp.posterior import LatentPosterior, condition_exactly
from pai_torch.models.gp.prior import GPPrior

type WarmStart = dict[str, Any]

# Variances are in units of the standardized targets.
MIN_NOISE_VARIANCE = 1e-9
_NOISE_THRESHOLD = 1e-3
# The center and the standard deviation of the log noise variance's Gaussian prior, for each value of `noisy`.
_NOISE_PRIORS = {None: (-7.0, 4.0), True: (-2.5, 1.5), False: (-12.0, 4.0)}
_PRIOR_STDS = {"log_length_scales": 0.7, "log_variance": 1.5, "raw_constant": 1.0, "warp_strength": 2.0}
# The centers of priors. Length scales are in the unit cube, and grow with the square root of its dimension.
_LENGTH_SCALE, _CATEGORICAL_LENGTH_SCALE, _WARP_STRENGTH = 0.15, 1.0, 0.5
# In nats.
_TOLERANCE, _TOLERANCE_PER_POINT = 0.1, 0.003
# A warm start can stay in a local optimum, so the search restarts whenever the data have grown by this factor.
_RESTART_GROWTH = 1.3


@dataclass(frozen=True)
class OutputTransform:
    """Maps an outcome to a standardized target, for which more is better.

    With u = (y − `best`)/`span`, which is 0 at the best observation and 1 at the worst, the target is affine in
    w = log(1 + (exp(λ) − 1) u)/λ. A positive `strength` λ compresses the bad values, and a negative one the good ones.
    """

    best: float
    span: float
    strength: float = 0.0
    center: float = 0.0
    scale: float = 1.0

    def apply_linear(self, values: Array) -> Array:
        """Return the targets of a transform whose `strength` is 0."""
        return (self.center - (values - self.best) / self.span) / self.scale

    def invert(self, targets: Tensor) -> Array:
        warped = (self.center - self.scale * targets).cpu().numpy()
        fractions = np.expm1(self.strength * warped) / math.expm1(self.strength) if self.strength else warped
        return self.best + self.span * fractions


@dataclass(frozen=True)
class Surrogate:
    prior: GPPrior
    observations: Observations
    transform: OutputTransform
    is_noisy: bool
    warm_start: WarmStart

    @cached_property
    def posterior(self) -> LatentPosterior:
        return condition_exactly(self.prior, self.observations)[0]

    def add_observations(self, points: Tensor, target: float, noise_variance: float) -> Self:
        """Return the surrogate with the same hyperparameters, and `target` observed at each of `points`."""
        old, ones = self.observations, points.new_ones(len(points))
        observations = Observations(
            torch.cat([old.points, points]),
            torch.cat([old.targets, target * ones]),
            torch.cat([old.compute_noise_variances(self.prior), noise_variance * ones]),
        )
        return replace(self, observations=observations)

    def predict(self, points: Tensor, probability: float, widening: float = 1.0) -> Array:
        """Return the posterior median of the noise-free outcome and its central interval, with shape (3, point)."""
        means, variances = self.posterior.compute_marginals(self.prior, points)
        # Fitted hyperparameters make the variances too small, by the same factor as in GPRegressor.
        inflation = 1 + INFLATION_PER_HYPERPARAMETER * len(self.warm_start["position"]) / len(self.observations)
        half_widths = widening * NormalDist().inv_cdf((1 + probability) / 2) * (inflation * variances).sqrt()
        bounds = np.sort(self.transform.invert(torch.stack([means - half_widths, means + half_widths])), axis=0)
        return np.vstack([self.transform.invert(means), bounds])


@torch.inference_mode(False)
def fit_surrogate(
    space: SearchSpace,
    points: Tensor,
    values: Array,
    *,
    sign: float,
    warp: bool,
    noisy: bool | None,
    warm_start: WarmStart | None,
) -> Surrogate:
    """Fit `values`, of which more is better if `sign` is 1, and less if it is −1."""
    best, worst = sign * (sign * values).max(), sign * (sign * values).min()
    span = worst - best or -sign * (abs(best) or 1.0)
    # Rounding makes the search the same in all units.
    fractions = torch.from_numpy(((values - best) / span).round(10)).to(points)
    prior = _build_prior(space, noisy, warp).to(points.device)
    is_warped = warp and worst != best

    def warp_targets() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the targets, the log determinant of the map to them, and its center and scale."""
        warped, log_slopes = fractions, fractions.new_zeros(())
        if is_warped:
            growth = prior.warp_strength.expm1()
            logarithms = (growth * fractions).log1p()
            warped, log_slopes = logarithms / prior.warp_strength, (growth / prior.warp_strength).log() - logarithms
        scale, center = torch.std_mean(warped, correction=0) if worst != best else (1 + warped[0], warped[0])
        return (center - warped) / scale, len(points) * (log_slopes.mean() - scale.log()), center, scale

    def compute_warped_loss() -> tuple[float, Tensor]:
        targets, log_determinant, _, _ = warp_targets()
        loss, differentiable = compute_loss(prior, [Observations(points, targets)])
        return loss - float(log_determinant.detach()), differentiable - log_determinant

    def describe(name: str) -> tuple[float, float]:
        name = name.rpartition(".")[2]
        precision = _PRIOR_STDS.get(name, _NOISE_PRIORS[noisy][1]) ** -2
        curvatures = {"raw_constant": 1.0, "log_noise_variance": len(points) / 30}
        return precision, curvatures.get(name, max(len(points) ** 0.5, len(points) / 6))

    search = HyperparameterSearch(prior, describe, max_distance=15)
    num_restart_points = len(points)
    if warm_start and len(points) < _RESTART_GROWTH * warm_start["num_restart_points"]:
        search.restore_state(warm_start)
        num_restart_points = warm_start["num_restart_points"]
    # Equal values would fit a prior variance of zero, which ends the exploration.
    if worst != best:
        tolerance = max(_TOLERANCE, _TOLERANCE_PER_POINT * len(points))
        search.minimize(compute_warped_loss, tolerance, 1 if num_restart_points < len(points) else 2)
    state = {**search.export_state(), "num_restart_points": num_restart_points}
    prior.requires_grad_(False)
    targets, _, center, scale = warp_targets()
    transform = OutputTransform(best, span, float(prior.warp_strength) if is_warped else 0, float(center), float(scale))
    is_noisy = float(prior.log_noise_variance.exp()) > _NOISE_THRESHOLD if noisy is None else noisy
    return Surrogate(prior, Observations(points, targets), transform, is_noisy, state)


def _build_prior(space: SearchSpace, noisy: bool | None, warp: bool) -> GPPrior:
    """Return a prior whose hyperparameters are at the centers of their own priors."""
    length_scales = np.where(space.box.is_categorical, _CATEGORICAL_LENGTH_SCALE, _LENGTH_SCALE)
    length_scales *= len(space.parameters) ** 0.5
    kernel = SpaceKernel(torch.from_numpy(space.feature_columns), torch.from_numpy(np.log(length_scales)))
    prior = GPPrior(ConstantMean().double(), kernel, MIN_NOISE_VARIANCE)
    prior.log_noise_variance.detach().fill_(_NOISE_PRIORS[noisy][0])
    if warp:
        prior.warp_strength = Parameter(torch.tensor(_WARP_STRENGTH, dtype=torch.float64))
    return prior
