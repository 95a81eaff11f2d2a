"""Downsampling by an integer factor."""

import functools

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_choice, check_count
from pai_torch.diffusion.operators.base import Operator

_KERNELS = {"box": Image.Resampling.BOX, "bicubic": Image.Resampling.BICUBIC, "lanczos": Image.Resampling.LANCZOS}


class DownsamplingOperator(Operator):
    """Maps (batch, channel, height, width) to (batch, channel, height / factor, width / factor).

    Args:
        factor: An integer that divides the height and the width.
        kernel: "box", "bicubic" or "lanczos". The result equals Pillow's resize of a float image with that filter.
    """

    def __init__(self, factor: int, kernel: str = "box") -> None:
        check_count(factor, "factor")
        check_choice(kernel.lower(), _KERNELS, "kernel")
        self.factor, self.kernel = factor, kernel.lower()

    def apply(self, signals: Tensor) -> Tensor:
        if signals.ndim < 3 or signals.shape[-2] % self.factor or signals.shape[-1] % self.factor:
            raise InputError(
                f"downsampling needs a height and a width divisible by factor={self.factor}, "
                f"but the signal has shape {tuple(signals.shape[1:])}"
            )
        row_matrix, column_matrix = (self._get_matrix(size // self.factor, signals) for size in signals.shape[-2:])
        return row_matrix @ (signals @ column_matrix.T)

    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        row_matrix, column_matrix = (self._get_matrix(size, measurements) for size in measurements.shape[-2:])
        return (row_matrix.T @ measurements) @ column_matrix

    def _get_matrix(self, output_size: int, images: Tensor) -> Tensor:
        return _get_resize_matrix(output_size * self.factor, output_size, self.kernel, images.dtype, images.device)


@functools.lru_cache(maxsize=16)
def _get_resize_matrix(size: int, output_size: int, kernel: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the (output_size, size) matrix of Pillow's resize along one axis."""
    identity = Image.fromarray(np.eye(size, dtype=np.float32))
    return torch.from_numpy(np.array(identity.resize((size, output_size), _KERNELS[kernel]))).to(device, dtype)
