"""Factorizations of batches of covariance matrices that may be singular."""

import torch
from torch import Tensor

from pai_torch.filtering.arguments import can_inspect_values

_MIN_RELATIVE_PIVOT = 1e-14


def factor_ldl(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit lower triangular L and the vector D with L diag(D) Lᵀ = `covariance`.

    It has no branch on values, so it is differentiable and works inside `torch.vmap`.
    """
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    columns, pivots, remainder = [], [], covariance
    for index, unit in enumerate(identity):
        column = remainder[..., index]
        pivot = column[..., index, None]
        is_positive = pivot > _MIN_RELATIVE_PIVOT * covariance[..., index, index, None]
        scaled = (column / pivot.where(is_positive, 1.0)).where(is_positive, unit)
        remainder = remainder - scaled[..., None] * column[..., None, :]
        columns.append(scaled)
        pivots.append(pivot.clamp(min=0))
    return torch.stack(columns, -1).tril(), torch.cat(pivots, -1)


def can_skip_factorization(covariance: Tensor) -> bool:
    """Return whether `covariance` is known to be diagonal, and needs no gradient for its other entries."""
    return can_inspect_values() and not covariance.requires_grad and not covariance.tril(-1).any()


def compute_lower_root(covariance: Tensor) -> Tensor:
    if can_skip_factorization(covariance):
        return covariance.diagonal(0, -2, -1).clamp(min=0).sqrt().diag_embed()
    lower, pivots = factor_ldl(covariance)
    return lower * pivots.sqrt()[..., None, :]


def triangularize_root(root: Tensor) -> Tensor:
    """Return the square lower triangular L with L Lᵀ = `root` `root`ᵀ. `root` has no fewer columns than rows."""
    return torch.linalg.qr(root.mT, mode="r").R.mT


def mask_covariance(covariance: Tensor, is_observed: Tensor) -> Tensor:
    """Replace the rows and columns of the missing entries, given as (..., size, 1), with those of the identity."""
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    return covariance.where(is_observed & is_observed.mT, identity)
