"""The affine maps between the user's units and a model's."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A column whose standard deviation is below this fraction of its mean varies only by rounding error.
MIN_RELATIVE_STD = 1e-15


def find_varying_columns(values: Tensor) -> Tensor:
    return values.amax(0) > values.amin(0)


def compute_center_and_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation. A constant column has its magnitude, or 1, as its scale."""
    # torch.std is slower along the first axis.
    mean = values.mean(0)
    std = torch.stack([(block - mean).square_().sum(0) for block in values.split(4096)]).sum(0).div(len(values)).sqrt()
    is_varying = find_varying_columns(values) & (std > MIN_RELATIVE_STD * mean.abs())
    return mean.where(is_varying, values[0]), std.where(is_varying, values[0].abs().where(values[0] != 0, 1.0))


@dataclass(frozen=True)
class Standardization:
    """A model sees (value − center)/scale."""

    feature_center: Tensor
    feature_scale: Tensor
    target_center: float = 0.0
    target_scale: float = 1.0

    @classmethod
    def from_data(cls, features: Tensor, targets: Tensor | None = None) -> Self:
        target_statistics = () if targets is None else map(float, compute_center_and_scale(targets))
        return cls(*compute_center_and_scale(features), *target_statistics)

    @classmethod
    def build_identity(cls, features: Tensor) -> Self:
        return cls(torch.zeros_like(features[0]), torch.ones_like(features[0]))

    def transform_features(self, features: Tensor) -> Tensor:
        return (features - self.feature_center).div_(self.feature_scale)

    def transform_targets(self, targets: Tensor) -> Tensor:
        return (targets - self.target_center) / self.target_scale

    def restore_targets(self, values: Tensor) -> Tensor:
        return self.target_center + self.target_scale * values.cpu()
