"""Smooth functions of the input that make the noise, the amplitude and the length scale of a GP vary."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pai_torch.models.standardization import compute_center_and_scale, find_varying_columns

_MAX_NUM_FREQUENCIES, _MAX_NUM_WEIGHTS = 8, 48
_SPECTRAL_DECAY = 1.5
# The warp is logarithmic from this fraction of a feature's range above its minimum.
_WARP_OFFSET = 0.01


class LogScaleProfile(Module):
    """A sum over the features of cosine series in Φ((x − center)/scale), so it is bounded far from the data.

    `weights` have the prior N(0, I). `stds` (feature, frequency) scale them.
    """

    center: Tensor
    scale: Tensor
    stds: Tensor

    def __init__(self, center: Tensor, scale: Tensor, stds: Tensor) -> None:
        super().__init__()
        for name, values in (("center", center), ("scale", scale), ("stds", stds)):
            self.register_buffer(name, values)
        self.weights = Parameter(torch.zeros_like(stds))

    @classmethod
    def from_features(cls, features: Tensor, prior_std: float = 1.0) -> Self:
        num_frequencies = min(_MAX_NUM_FREQUENCIES, max(1, _MAX_NUM_WEIGHTS // features.shape[1]))
        frequencies = torch.arange(1, num_frequencies + 1).to(features)
        stds = prior_std * find_varying_columns(features)[:, None] * frequencies**-_SPECTRAL_DECAY
        return cls(*compute_center_and_scale(features), stds)

    def compute_basis(self, features: Tensor) -> Tensor:
        ranks = torch.special.ndtr((features - self.center) / self.scale)
        frequencies = math.pi * torch.arange(1, self.stds.shape[1] + 1).to(features)
        basis: Tensor = ((ranks[..., None] * frequencies).cos_() * self.stds).flatten(-2)
        return basis

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_basis(features) @ self.weights.flatten()


class InputWarp(Module):
    """Moves each feature toward its logarithm, scaled to the same spread, by the fraction sin²(`angles`)."""

    minimum: Tensor
    offset: Tensor
    gain: Tensor

    def __init__(self, minimum: Tensor, offset: Tensor, gain: Tensor) -> None:
        super().__init__()
        for name, values in (("minimum", minimum), ("offset", offset), ("gain", gain)):
            self.register_buffer(name, values)
        self.angles = Parameter(torch.full_like(minimum, 0.3))

    @classmethod
    def from_features(cls, features: Tensor) -> Self:
        minimum, maximum = features.aminmax(dim=0)
        offset = (_WARP_OFFSET * (maximum - minimum)).where(maximum > minimum, 1.0)
        stds = ((features - minimum) / offset).asinh().std(0, correction=0)
        return cls(minimum, offset, compute_center_and_scale(features)[1] / stds.where(stds > 0, 1.0))

    def forward(self, features: Tensor) -> Tensor:
        logarithms = ((features - self.minimum) / self.offset).asinh() * self.gain
        return features.lerp(logarithms, self.angles.sin().square())
