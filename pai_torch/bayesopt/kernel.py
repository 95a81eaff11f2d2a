"""The surrogate's kernel, in few tensor operations: on small matrices their count decides the time."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter


class SpaceKernel(Kernel):  # type: ignore[misc]
    """Matérn 5/2 with a length scale for each parameter. `feature_columns` maps each feature to its parameter."""

    def __init__(self, feature_columns: Tensor, log_length_scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("feature_columns", feature_columns)
        self.log_length_scales = Parameter(log_length_scales)
        self.log_variance = Parameter(log_length_scales.new_zeros(()))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if diag:
            return self.log_variance.exp().expand(len(x1))
        return _Matern.apply(x1, x2, self.log_length_scales[self.feature_columns], self.log_variance)


class _Matern(torch.autograd.Function):
    """k = v (1 + r + r²/3) exp(−r) for r² = 5 Σ ((x1 − x2)/ℓ)², with ∂k/∂r² = −v (1 + r) exp(−r)/6.

    Only the hyperparameters get gradients.
    """

    @staticmethod
    def forward(ctx: Any, x1: Tensor, x2: Tensor, log_length_scales: Tensor, log_variance: Tensor) -> Tensor:
        factors = log_length_scales.neg().exp_().mul_(5**0.5)
        a, b = (x1 - 0.5).mul_(factors), (x2 - 0.5).mul_(factors)
        squares = (a.square().sum(1, keepdim=True) + b.square().sum(1)).addmm_(a, b.T, alpha=-2).clamp_(min=1e-30)
        distances = squares.sqrt()
        decays = (log_variance - distances).clamp_(min=-100).exp_()
        slopes = distances.add_(1).mul_(decays)
        covariance = torch.addcmul(slopes, squares, decays, value=1 / 3, out=squares)
        ctx.save_for_backward(a, b, slopes, covariance)
        return covariance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, slopes, covariance = ctx.saved_tensors
        weights = (gradient * slopes).div_(3)
        b_gradient = weights.T @ a - weights.sum(0)[:, None] * b
        a_gradient = weights @ b - weights.sum(1, keepdim=True) * a
        scale_gradient = -(a * a_gradient).sum(0) - (b * b_gradient).sum(0)
        return None, None, scale_gradient, (gradient * covariance).sum()
