"""Sufficient statistics of linear regression, as a QR factor: normal equations would lose half of the digits."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A block of rows fits in the cache.
_NUM_BLOCK_VALUES = 2**16


@dataclass(frozen=True)
class LeastSquaresStatistics:
    """For Z = [X, y]: its column `means`, and a `factor` R with RᵀR = (Z − means)ᵀ (Z − means)."""

    num_rows: int
    means: Tensor
    factor: Tensor

    @classmethod
    def from_rows(cls, features: Tensor, targets: Tensor, device: torch.device) -> Self:
        # Subtracting a row first makes a constant column exactly zero.
        origin = torch.cat([features[0], targets[:1]])
        num_columns = len(origin)
        num_block_rows = max(8 * num_columns, _NUM_BLOCK_VALUES // num_columns) * (1 if device.type == "cpu" else 256)
        counts, means, factors = [], [], []
        for block_features, block_targets in zip(*(x.split(num_block_rows) for x in (features, targets)), strict=True):
            block = torch.column_stack([block_features, block_targets]).sub_(origin).to(device)
            counts.append(len(block))
            means.append(block.mean(0))
            factors.append(_triangularize(block.sub_(means[-1])))
        num_rows, mean, factor = _pool(counts, means, factors)
        return cls(num_rows, origin + mean.cpu(), factor.cpu())

    def merge(self, other: Self) -> Self:
        shifts = [torch.zeros_like(self.means), other.means - self.means]
        num_rows, shift, factor = _pool([self.num_rows, other.num_rows], shifts, [self.factor, other.factor])
        return type(self)(num_rows, self.means + shift, factor)

    def compute_uncentered_factor(self) -> Tensor:
        """Return R with RᵀR = ZᵀZ."""
        return _triangularize(torch.vstack([self.num_rows**0.5 * self.means, self.factor]))


def _triangularize(matrix: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.qr(matrix, mode="r").R
    return factor


def _pool(counts: list[int], means: list[Tensor], factors: list[Tensor]) -> tuple[int, Tensor, Tensor]:
    if len(counts) == 1:
        return counts[0], means[0], factors[0]
    weights, stacked_means = means[0].new_tensor(counts), torch.stack(means)
    mean = weights @ stacked_means / sum(counts)
    between = weights.sqrt()[:, None] * (stacked_means - mean)
    return sum(counts), mean, _triangularize(torch.cat([*factors, between]))
