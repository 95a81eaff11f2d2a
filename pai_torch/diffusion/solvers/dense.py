"""The closed form for any small problem, from one eigendecomposition that serves every precision.

With the gain K = Λ Aᵀ S(0)⁻¹ and the posterior covariance Λ − K A Λ = U diag(c) Uᵀ, Woodbury's identity gives
S(t)⁻¹ = S(0)⁻¹ + Kᵀ U diag(t / (1 + t c)) Uᵀ K.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.devices import generate_probes
from pai_torch.diffusion.bases import CosineBasis, get_dct_matrix
from pai_torch.diffusion.covariance import Covariance
from pai_torch.diffusion.measurement import BoundMeasurement

# Above this size of a block, the eigendecomposition takes longer on a CPU than conjugate gradients.
MAX_BLOCK_SIZE = 1024
# Added to S(0), relative to its diagonal, so that redundant noise-free measurements can be factorized.
_JITTER = 1e-11


@dataclass(frozen=True)
class _Blocks:
    """A Q as `matrices` of shape (block, observed value, coefficient), with the measurement's channels rotated."""

    matrices: Tensor
    channel_matrix: Tensor
    observed_indices: Tensor

    def gather(self, measurements: Tensor) -> Tensor:
        """Map (batch, *shape) to (block, observed value, batch)."""
        rotated = self.channel_matrix @ measurements.reshape(len(measurements), len(self.channel_matrix), -1)
        return rotated.index_select(-1, self.observed_indices).permute(1, 2, 0)

    def scatter(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The adjoint of `gather`."""
        rotated = values.new_zeros(shape).view(shape[0], len(values), -1)
        rotated.index_copy_(-1, self.observed_indices, values.permute(2, 0, 1))
        return (self.channel_matrix.T @ rotated).reshape(shape)


def build_dense_solver(
    covariance: Covariance, measurement: BoundMeasurement, max_block_size: int = MAX_BLOCK_SIZE
) -> Callable[[Tensor, float], Tensor] | None:
    blocks = None
    if isinstance(covariance.basis, CosineBasis):
        blocks = _build_blocks(covariance, measurement, max_block_size, num_blocks=len(covariance.variances))
    blocks = blocks or _build_blocks(covariance, measurement, max_block_size, num_blocks=1)
    if blocks is None:
        return None
    variances = covariance.variances.reshape(len(blocks.matrices), -1)
    cross_covariance = blocks.matrices * variances[:, None]
    innovation_covariance = cross_covariance @ blocks.matrices.mT
    innovation_covariance.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(measurement.noise_std**2)
    root = torch.linalg.cholesky(innovation_covariance)
    inverse_root = torch.linalg.solve_triangular(root, torch.eye(root.shape[-1]).to(root), upper=False)
    whitened = inverse_root @ cross_covariance
    eigenvalues, eigenvectors = torch.linalg.eigh(variances.diag_embed() - whitened.mT @ whitened)
    eigenvalues, factor = eigenvalues.clamp(min=0)[..., None], whitened @ eigenvectors

    def solve(residuals: Tensor, precision: float) -> Tensor:
        values = inverse_root @ blocks.gather(residuals)
        values = values + factor @ (precision / (1 + precision * eigenvalues) * (factor.mT @ values))
        return blocks.scatter(inverse_root.mT @ values, residuals.shape)

    return solve


def _build_blocks(
    covariance: Covariance, measurement: BoundMeasurement, max_block_size: int, num_blocks: int
) -> _Blocks | None:
    """Return A Q in blocks, or None if those are too large or A Q is not block diagonal.

    An operator that treats all channels alike has one block for each opponent color.
    """
    shape, device = covariance.variances.shape, covariance.variances.device
    if measurement.is_observed.numel() % num_blocks:
        return None
    block_size = shape.numel() // num_blocks
    observed_indices = measurement.is_observed.reshape(num_blocks, -1).any(0).nonzero()[:, 0]
    if max(block_size, len(observed_indices)) > max_block_size:
        return None
    layout = _Blocks(torch.empty(0), get_dct_matrix(num_blocks, device), observed_indices)

    def project(coefficients: Tensor) -> Tensor:
        return layout.gather(measurement.operator.apply(covariance.basis.from_coefficients(coefficients)))

    identity = torch.eye(block_size, dtype=torch.float64, device=device)
    chunks = identity.repeat(1, num_blocks).view(-1, *shape).split(128)
    matrices = torch.cat([project(chunk) for chunk in chunks], dim=-1)
    probe = generate_probes((1, *shape), device)
    expected = project(probe)
    if (matrices @ probe.view(num_blocks, -1, 1) - expected).norm() > 1e-6 * expected.norm():
        return None
    return _Blocks(matrices, layout.channel_matrix, observed_indices)
