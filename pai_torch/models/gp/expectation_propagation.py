"""Parallel expectation propagation for p(sign | f) = Φ(sign · f), with f = φᵀu + an independent residual."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.gaussians import compute_cholesky, solve_lower

_MAX_NUM_SWEEPS = 200
_NUM_CHUNK_COLUMNS = 4096


@dataclass(frozen=True)
class Sites:
    """Each row's likelihood is approximated by exp(shift · f − precision · f²/2)."""

    precisions: Tensor
    shifts: Tensor


@dataclass(frozen=True)
class PropagationResult:
    """u is N(`weights`, (P Pᵀ)⁻¹) for P = `precision_factor`. Given the other rows, a sign is + with Φ(`margins`)."""

    sites: Sites
    weights: Tensor
    precision_factor: Tensor
    margins: Tensor
    log_evidence: float
    converged: bool


@torch.no_grad()
def propagate_expectations(
    features: Tensor, residual_variances: Tensor, signs: Tensor, sites: Sites | None, tolerance: float
) -> PropagationResult:
    """`features` is (num_features, num_rows) and u ~ N(0, I). It stops when no mean moves by `tolerance` deviations."""
    sites = sites or Sites(torch.zeros_like(signs), torch.zeros_like(signs))
    chunks, step_size, last_change = features.split(_NUM_CHUNK_COLUMNS, 1), 0.8, math.inf
    for sweep in range(_MAX_NUM_SWEEPS):
        precision = torch.eye(len(features)).to(features)
        for chunk, site_precisions in zip(chunks, sites.precisions.split(_NUM_CHUNK_COLUMNS), strict=True):
            precision.addmm_(chunk * site_precisions, chunk.T)
        factor = compute_cholesky(precision)
        whitened = solve_lower(factor, features @ sites.shifts)
        weights = solve_lower(factor, whitened, transpose=True)
        means = weights @ features
        variances = torch.cat([solve_lower(factor, chunk).square_().sum(0) for chunk in chunks])

        remainders = (1 - sites.precisions * variances).clamp(min=1e-12)
        cavity_means, cavity_variances = (means - variances * sites.shifts) / remainders, variances / remainders
        stds = (1 + residual_variances + cavity_variances).sqrt()
        margins = signs * cavity_means / stds
        log_likelihoods = torch.special.log_ndtr(margins)
        hazards = (-margins.square() / 2 - log_likelihoods).exp() / math.sqrt(2 * math.pi)
        slopes, curvatures = signs * hazards / stds, hazards * (margins + hazards) / stds**2
        moves = (cavity_means + cavity_variances * slopes - means) / (1 + variances).sqrt()
        change = float(moves.abs().max())
        if change < tolerance or sweep == _MAX_NUM_SWEEPS - 1:
            break
        step_size, last_change = max(0.05, step_size * 0.7) if change > last_change else step_size, change
        shrinkage = 1 - curvatures * cavity_variances
        sites = Sites(
            sites.precisions.lerp(curvatures / shrinkage, step_size),
            sites.shifts.lerp((slopes + cavity_means * curvatures) / shrinkage, step_size),
        )

    exponents = sites.shifts * (sites.shifts * cavity_variances + 2 * cavity_means) - sites.precisions * cavity_means**2
    log_site_integrals = (remainders.log() + remainders * exponents) / 2
    log_evidence = (
        (log_likelihoods - log_site_integrals).sum() + whitened @ whitened / 2 - factor.diagonal().log().sum()
    )
    return PropagationResult(sites, weights, factor, signs * margins, float(log_evidence), change < tolerance)


def compute_kernel_sensitivity(features: Tensor, result: PropagationResult) -> Tensor:
    """Return the derivative of −log evidence with respect to K = φᵀφ, at a fixed point."""
    precisions = result.sites.precisions
    weights = result.sites.shifts - precisions * (result.weights @ features)
    whitened = solve_lower(result.precision_factor, features) * precisions
    return (precisions.diag() - whitened.T @ whitened - weights.outer(weights)) / 2
