"""The linear map that makes a posterior resemble a standard normal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MAX_DENSE_SIZE = 256
_MAX_SCALE_CHANGE = 1e3


@dataclass(frozen=True)
class Preconditioner:
    """position = center + `factor` · whitened. `factor` is a matrix, or a vector for a diagonal one."""

    factor: Tensor

    @classmethod
    def build_identity(cls, positions: Tensor) -> Self:
        ones = torch.ones_like(positions[0])
        return cls(ones.diag() if len(ones) <= MAX_DENSE_SIZE else ones)

    def apply(self, whitened: Tensor) -> Tensor:
        return whitened * self.factor if self.factor.ndim == 1 else whitened @ self.factor.T

    def apply_transpose(self, gradients: Tensor) -> Tensor:
        return gradients * self.factor if self.factor.ndim == 1 else gradients @ self.factor

    def apply_inverse(self, offsets: Tensor) -> Tensor:
        return offsets / self.factor if self.factor.ndim == 1 else torch.linalg.solve(self.factor, offsets.T).T

    def refine(self, positions: Tensor, gradients: Tensor) -> Self:
        """Return the map under which the positions and the gradients have equal covariance.

        It minimizes the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter), and is exact for a
        Gaussian posterior even from chains that are far from equilibrium.
        """
        x, g = self.apply_inverse(positions - positions.mean(0)), self.apply_transpose(gradients - gradients.mean(0))
        scales = (x.norm(dim=0) / g.norm(dim=0)).sqrt().nan_to_num(1.0).clamp(1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)
        if self.factor.ndim == 1:
            return type(self)(self.factor * scales)
        x, g = x / scales, g * scales
        position_covariance, gradient_covariance = x.T @ x, g.T @ g
        ridge = (1e-4 + 0.3 * (x.shape[1] / len(x)) ** 2) * (position_covariance + gradient_covariance).diagonal() / 2
        position_covariance, gradient_covariance = (
            c + (ridge + 1e-100).diag() for c in (position_covariance, gradient_covariance)
        )
        if not (position_covariance + gradient_covariance).isfinite().all():
            return self
        inverse_root = apply_to_eigenvalues(
            gradient_covariance, lambda values: values.clamp(min=1e-12 * values[-1]) ** -0.5
        )
        root = inverse_root @ gradient_covariance
        inner = apply_to_eigenvalues(
            root @ position_covariance @ root, lambda values: values.clamp(min=1e-24 * values[-1]).sqrt()
        )
        change = apply_to_eigenvalues(
            inverse_root @ inner @ inverse_root, lambda values: values.clamp(1e-4, 1e4).sqrt()
        )
        return type(self)((self.factor * scales) @ change)


def apply_to_eigenvalues(symmetric: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh(symmetric)
    return eigenvectors * function(eigenvalues) @ eigenvectors.T
