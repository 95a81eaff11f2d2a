"""The rewriting of a vector observation as independent scalar ones."""

import torch
from torch import Tensor

from pai_torch.filtering.arguments import can_inspect_values
from pai_torch.filtering.factors import can_skip_factorization, factor_ldl, mask_covariance
from pai_torch.filtering.system import System


def decorrelate_observations(system: System) -> tuple[Tensor, Tensor, Tensor]:
    """Return L⁻¹ H, D and L⁻¹ y, where L D Lᵀ is the covariance of each step's observed entries."""
    design, covariance, y = system.observation_matrix, system.observation_covariance, system.observations
    if y.shape[2] == 1:
        return design, covariance, y
    if can_skip_factorization(covariance):
        return design, covariance.diagonal(0, -2, -1)[..., None], y
    lower, variances = _factor_observed_parts(covariance, system.is_observed)
    rows = [list(x.unbind(2)) for x in (design, y)]
    for row in range(1, y.shape[2]):
        for column in range(row):
            for values in rows:
                values[row] = torch.addcmul(values[row], lower[:, :, row, column, None], values[column], value=-1)
    design, y = (torch.stack(torch.broadcast_tensors(*values), 2) for values in rows)
    return design, variances[..., None], y


def _factor_observed_parts(covariance: Tensor, is_observed: Tensor) -> tuple[Tensor, Tensor]:
    if can_inspect_values() and (is_observed == is_observed[:, :, :1]).all():
        return factor_ldl(covariance)
    num_series, num_steps, size, _ = is_observed.shape
    if covariance.shape[:2] != (1, 1) or 2**size > num_series * num_steps:
        return factor_ldl(mask_covariance(covariance, is_observed))
    # There are fewer patterns of missing entries than steps, so factor each pattern once.
    bits = 2 ** torch.arange(size, device=covariance.device)
    patterns = torch.arange(2**size, device=covariance.device)[:, None] & bits > 0
    lower, variances = factor_ldl(mask_covariance(covariance[0], patterns[..., None]))
    indices = (is_observed[..., 0] * bits).sum(-1)
    return lower[indices], variances[indices]
