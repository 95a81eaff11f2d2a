"""The prior of a GP, and its evaluation as dense tensors."""

import copy
from collections.abc import Iterator
from typing import Self

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from linear_operator import to_dense
from torch import Tensor
from torch.nn import Parameter

from pai_torch.core.errors import InputError
from pai_torch.models.gp.profiles import LogScaleProfile

# A kernel's temporaries for a block of this many values stay in the cache.
_NUM_CPU_BLOCK_VALUES, _NUM_GPU_BLOCK_VALUES = 2**17, 2**25


class GPPrior(gpytorch.Module):  # type: ignore[misc]
    """A mean, a kernel, and a noise variance of `min_noise_variance` + exp(`log_noise_variance` + 2 profile(x))."""

    def __init__(self, mean: Mean, kernel: Kernel, min_noise_variance: float = 0.0) -> None:
        super().__init__()
        self.mean, self.kernel, self.min_noise_variance = mean, kernel, min_noise_variance
        self.log_noise_variance = Parameter(torch.zeros((), dtype=torch.float64))
        self.noise_profile: LogScaleProfile | None = None

    def copy_to(self, device: torch.device) -> Self:
        """Return a prior on `device`, and leave this one on the CPU."""
        prior: Self = self if device.type == "cpu" else copy.deepcopy(self).to(device)
        return prior

    def compute_mean(self, points: Tensor) -> Tensor:
        try:
            values: Tensor = self.mean(points)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"mean_function failed on X of shape {tuple(points.shape)}: {error}") from error
        if values.shape not in ((len(points),), (len(points), 1)):
            raise InputError(f"mean_function must return {len(points)} values, got shape {tuple(values.shape)}")
        return values.flatten()

    def compute_noise_variance(self, points: Tensor) -> Tensor:
        profile = points.new_zeros(len(points)) if self.noise_profile is None else self.noise_profile(points)
        return self.min_noise_variance + (self.log_noise_variance + 2 * profile).exp()

    def compute_covariance(self, points: Tensor, other_points: Tensor) -> Tensor:
        """Return the kernel matrix. It does not depend on GPyTorch's global settings."""
        if (columns := self.kernel.active_dims) is not None:
            points, other_points = points[:, columns], other_points[:, columns]
        covariance: Tensor = to_dense(self.kernel.forward(points, other_points))
        return covariance

    def compute_variance(self, points: Tensor) -> Tensor:
        variance: Tensor = self.kernel(points, diag=True)
        return variance

    def iterate_lower_blocks(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield (rows, K[rows, :rows.stop]), which together cover the lower triangle of the kernel matrix."""
        num_values = _NUM_CPU_BLOCK_VALUES if points.is_cpu else _NUM_GPU_BLOCK_VALUES
        start = 0
        while start < len(points):
            stop = min(len(points), max(start + 64, int(start + (start**2 + 4 * num_values) ** 0.5) // 2))
            yield slice(start, stop), self.compute_covariance(points[start:stop], points[:stop])
            start = stop

    @torch.no_grad()
    def compute_lower_covariance(self, points: Tensor) -> Tensor:
        """Return a matrix whose lower triangle is that of the kernel matrix."""
        covariance = points.new_zeros(len(points), len(points))
        for rows, block in self.iterate_lower_blocks(points):
            covariance[rows, : rows.stop] = block
        return covariance

    @torch.no_grad()
    def compute_cross_covariance(self, points: Tensor, other_points: Tensor) -> Tensor:
        num_values = _NUM_CPU_BLOCK_VALUES if points.is_cpu else _NUM_GPU_BLOCK_VALUES
        blocks = other_points.split(max(64, num_values // len(points)))
        return torch.cat([self.compute_covariance(points, block) for block in blocks], 1)
