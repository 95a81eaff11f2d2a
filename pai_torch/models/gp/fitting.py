"""Hyperparameters of GP regression by marginal likelihood, from cheap approximations of it to the exact one."""

import math
from functools import partial

import torch
from torch import Tensor

from pai_torch.models.gp.marginal_likelihood import (
    Observations,
    compute_leave_one_out_scores,
    compute_log_density,
    compute_loss,
    factorize,
)
from pai_torch.models.gp.optimization import HyperparameterSearch
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.profiles import InputWarp, LogScaleProfile
from pai_torch.models.kernels import NonstationaryKernel
from pai_torch.models.standardization import find_varying_columns

# Up to this many rows, the search ends on the exact likelihood. Beyond, it ends on blocks of a random subset.
_MAX_NUM_EXACT_ROWS, _MAX_NUM_ROWS = 3072, 10_240
_BLOCK_SIZES = (256, 1280)
# In nats. The many weights of the profiles converge slowly, and their last nats do not improve predictions.
_COARSE_TOLERANCE, _TOLERANCE, _PROFILE_TOLERANCE = 1.0, 0.01, 1.0
_LENGTH_SCALE_FACTORS = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)
# With fewer rows for each hyperparameter, maximum likelihood overfits, and the hyperparameters get a prior.
MIN_NUM_ROWS_PER_HYPERPARAMETER = 15
_HYPERPRIOR_STDS = {"lengthscale": 1.5, "outputscale": 1.5, "log_noise_variance": 3.0}
_PROFILE_STDS = (0.05, 0.1, 0.2, 0.4, 0.8)
_MIN_LOG_BAYES_FACTOR = 3.0


def count_rows_per_hyperparameter(points: Tensor) -> float:
    return len(points) / (3 + int(find_varying_columns(points).sum()))


def describe_hyperparameter(
    name: str, prior: GPPrior, num_rows: int, has_hyperprior: bool
) -> tuple[float, float | Tensor]:
    """Return the precision of the parameter's prior, and a guess of the loss's curvature."""
    if isinstance(module := prior.get_submodule(name.rpartition(".")[0]), LogScaleProfile):
        return 1.0, 0.4 * num_rows * module.stds.square()
    precision = sum(std**-2 for suffix, std in _HYPERPRIOR_STDS.items() if has_hyperprior and name.endswith(suffix))
    if name.startswith("mean"):
        return precision, 1.0
    return precision, 1 + (num_rows / 8 if name == "log_noise_variance" else num_rows**0.5 / 2)


def fit_prior(
    prior: GPPrior,
    observations: Observations,
    generator: torch.Generator,
    *,
    is_standardized: bool,
    heteroscedastic: bool | None,
    nonstationary: bool | None,
) -> bool:
    """Optimize `prior` in place, and return whether the search converged. None leaves a choice to the data."""
    if len(observations) > _MAX_NUM_ROWS:
        observations = observations.select(torch.randperm(len(observations), generator=generator)[:_MAX_NUM_ROWS])
    sizes = [size for size in _BLOCK_SIZES if 1.5 * size < len(observations)]
    levels = [observations.split_into_neighborhoods(size) for size in sizes]
    if len(observations) <= _MAX_NUM_EXACT_ROWS:
        levels.append([observations])
    is_small = count_rows_per_hyperparameter(observations.points) < MIN_NUM_ROWS_PER_HYPERPARAMETER
    describe = partial(
        describe_hyperparameter, prior=prior, num_rows=len(observations), has_hyperprior=is_small and is_standardized
    )

    def minimize(search: HyperparameterSearch, blocks: list[Observations], tolerance: float) -> None:
        search.minimize(partial(compute_loss, prior, blocks), tolerance)

    if is_standardized:
        _scan_length_scales(prior, levels[0][:: 1 + len(levels[0]) // 8])
    max_distance = 12 if is_standardized else 60
    search, tolerance = HyperparameterSearch(prior, describe, max_distance), _TOLERANCE
    minimize(search, levels[0], _COARSE_TOLERANCE)

    if heteroscedastic is not False or nonstationary is not False:
        profile_std, is_significant = _test_heteroscedasticity(prior, levels[0])
        is_significant &= not is_small
        if heteroscedastic or (heteroscedastic is None and is_significant):
            prior.noise_profile = LogScaleProfile.from_features(observations.points, profile_std)
        if nonstationary or (nonstationary is None and is_significant):
            amplitude = LogScaleProfile.from_features(observations.points, profile_std)
            prior.kernel = NonstationaryKernel(prior.kernel, InputWarp.from_features(observations.points), amplitude)
        if prior.noise_profile is not None or isinstance(prior.kernel, NonstationaryKernel):
            search, tolerance = HyperparameterSearch(prior, describe, max_distance), _PROFILE_TOLERANCE
            if len(levels) > 1:
                minimize(search, levels[0], 2 * tolerance)

    for blocks in levels[1:-1]:
        minimize(search, blocks, _COARSE_TOLERANCE)
    minimize(search, levels[-1], tolerance)
    return search.converged


@torch.no_grad()
def _scan_length_scales(prior: GPPrior, blocks: list[Observations]) -> None:
    """Shorten all length scales by the best of a few factors: from long ones, fine structure passes for noise."""
    kernels = [(x, x.lengthscale) for x in prior.kernel.modules() if getattr(x, "has_lengthscale", False)]

    def evaluate(multiplier: float) -> float:
        for kernel, length_scale in kernels:
            kernel.lengthscale = multiplier * length_scale
        # The likelihood at the best common scale of the signal and the noise.
        parts = [factorize(prior, block) for block in blocks]
        scale = math.sqrt(1e-30 + float(torch.cat([whitened for _, whitened in parts]).square().mean()))
        return sum(compute_log_density(scale * factor, whitened / scale) for factor, whitened in parts)

    if kernels and all(x.raw_lengthscale.requires_grad for x, _ in kernels) and len(blocks[0]) > 10:
        evaluate(max(_LENGTH_SCALE_FACTORS, key=evaluate))


@torch.no_grad()
def _test_heteroscedasticity(prior: GPPrior, blocks: list[Observations]) -> tuple[float, bool]:
    """Return the best prior scale of a profile of the errors' log scale, and whether the evidence favors one.

    It regresses the log size of the leave-one-out errors on the profile's basis.
    """
    points = torch.cat([block.points for block in blocks])
    scores = torch.cat([compute_leave_one_out_scores(prior, block) for block in blocks])
    log_sizes = (scores.abs() + 0.1 * scores.abs().median() + 1e-100).log()
    basis = LogScaleProfile.from_features(points).compute_basis(points)
    basis = (basis - basis.mean(0)) / (log_sizes.std(correction=0) + 1e-3)
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ basis)
    projections = (log_sizes - log_sizes.mean()) / (log_sizes.std(correction=0) + 1e-3) @ basis @ eigenvectors

    def compute_log_bayes_factor(std: float) -> float:
        return float((projections.square() / (eigenvalues + std**-2) - (eigenvalues * std**2).log1p()).sum()) / 2

    best_std = max(_PROFILE_STDS, key=compute_log_bayes_factor)
    # The noise and the amplitude each explain a part.
    return best_std / 2, compute_log_bayes_factor(best_std) > _MIN_LOG_BAYES_FACTOR
