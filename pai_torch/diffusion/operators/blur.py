"""Convolution with a blur kernel."""

import math
from typing import Self

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.diffusion.operators.base import Operator

_MAX_GAUSSIAN_STD = 256


def reflect_indices(positions: Tensor, size: int) -> Tensor:
    """Map any positions into range(size), as in an image that is mirrored at its edges."""
    positions = positions % (2 * size)
    return torch.minimum(positions, 2 * size - 1 - positions)


class BlurOperator(Operator):
    """Convolves each channel with a 2-D `kernel`, which is not normalized. The image is mirrored at its edges.

    Equals scipy.ndimage.convolve(channel, kernel, mode="reflect"). Input and output have the shape
    (batch, channel, height, width).
    """

    def __init__(self, kernel: TensorLike) -> None:
        self.kernel = convert_to_float64(kernel, "kernel")
        if self.kernel.ndim != 2 or not self.kernel.any():
            raise InputError(f"kernel must have two axes and a nonzero value, got shape {tuple(self.kernel.shape)}")

    @classmethod
    def from_gaussian(cls, std: float) -> Self:
        """Build a Gaussian blur with a standard deviation of `std` pixels, truncated at 4 · std."""
        if not 0 < std <= _MAX_GAUSSIAN_STD:
            raise InputError(f"the std of a Gaussian blur must be in (0, {_MAX_GAUSSIAN_STD}] pixels, got {std}")
        radius = math.floor(4 * std + 0.5)
        weights = (-0.5 * (torch.arange(-radius, radius + 1, dtype=torch.float64) / std) ** 2).softmax(0)
        return cls(torch.outer(weights, weights))

    def apply(self, signals: Tensor) -> Tensor:
        rows, columns = self._compute_padding_indices(signals)
        padded = signals.index_select(-2, rows).index_select(-1, columns)
        convolved = self._convolve(padded, self.kernel, len(rows), len(columns))
        return convolved[..., self.kernel.shape[0] - 1 :, self.kernel.shape[1] - 1 :]

    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        rows, columns = self._compute_padding_indices(measurements)
        padded = self._convolve(measurements, self.kernel.flip(0, 1), len(rows), len(columns))
        folded = padded.new_zeros(*padded.shape[:-2], measurements.shape[-2], len(columns)).index_add_(-2, rows, padded)
        return torch.zeros_like(measurements).index_add_(-1, columns, folded)

    def _compute_padding_indices(self, images: Tensor) -> list[Tensor]:
        """Return the source row and the source column of each position in the padded image."""
        if images.ndim < 3:
            raise InputError(f"a blur needs images, but the signal has shape {tuple(images.shape[1:])}")
        indices = []
        for size, kernel_size in zip(images.shape[-2:], self.kernel.shape, strict=True):
            positions = torch.arange(-((kernel_size - 1) // 2), size + kernel_size // 2, device=images.device)
            indices.append(reflect_indices(positions, size))
        return indices

    @staticmethod
    def _convolve(images: Tensor, kernel: Tensor, height: int, width: int) -> Tensor:
        """Return the first `height` rows and `width` columns of a circular convolution of at least that size."""
        shape = next_fast_len(height, real=True), next_fast_len(width, real=True)
        spectrum = torch.fft.rfft2(images, shape).mul_(torch.fft.rfft2(kernel.to(images), shape))
        convolved: Tensor = torch.fft.irfft2(spectrum, shape)
        return convolved[..., :height, :width]
