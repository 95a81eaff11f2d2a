"""GPyTorch kernels that GPyTorch lacks."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.models.gp.profiles import InputWarp, LogScaleProfile


class BrownianKernel(Kernel):  # type: ignore[misc]
    """k(s, t) = min(s, t): Brownian motion from W(0) = 0, or a Brownian sheet for several features.

    A `ScaleKernel` around it sets the variance for each unit of time. An exact observation gives the bridge.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if (earliest := min(float(x1.min()), float(x2.min()))) < 0:
            raise InputError(f"BrownianKernel needs times that are not negative, got {earliest:g}")
        return (torch.minimum(x1, x2) if diag else torch.minimum(x1[..., None, :], x2[..., None, :, :])).prod(-1)


class NonstationaryKernel(Kernel):  # type: ignore[misc]
    """a(x) a(x′) k(w(x), w(x′)), for k = `base_kernel`, w = `warp` and an amplitude a = exp(`log_amplitude`).

    It is the `kernel_` of a `GPRegressor` whose fit is nonstationary.
    """

    def __init__(self, base_kernel: Kernel, warp: InputWarp, log_amplitude: LogScaleProfile) -> None:
        super().__init__()
        self.base_kernel, self.warp, self.log_amplitude = base_kernel, warp, log_amplitude

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        both, sizes = torch.cat([x1, x2], -2), [x1.shape[-2], x2.shape[-2]]
        amplitude1, amplitude2 = self.log_amplitude(both).exp().split(sizes, -1)
        values: Tensor = to_dense(self.base_kernel.forward(*self.warp(both).split(sizes, -2), diag=diag, **params))
        return values * amplitude1 * amplitude2 if diag else values * amplitude1[..., None] * amplitude2[..., None, :]
