"""The inputs of a network, from a user's features."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pai_torch.models.standardization import compute_center_and_scale

_MAX_NUM_BINS, _MAX_NUM_QUANTILE_ROWS = 256, 20_000
_BIN_GAIN, _MAX_RANGE = 0.3, 5.0
# In standard deviations. Squares of activations must not overflow float32.
_MAX_MAGNITUDE = 1e8


@dataclass(frozen=True)
class FeatureEncoding:
    """Standardized features, and a ramp over each bin between their quantiles (Gorishniy et al., 2022).

    The ramps let a network fit fine structure along one feature. Ramp i is clamp(`slopes`·x + `offsets`, `minima`,
    `maxima`) of the standardized feature `columns[i]`.
    """

    center: Tensor
    scale: Tensor
    columns: Tensor
    slopes: Tensor
    offsets: Tensor
    minima: Tensor
    maxima: Tensor

    @classmethod
    def from_features(cls, features: Tensor, *, has_bins: bool) -> Self:
        center, scale = compute_center_and_scale(features)
        # A sparse feature, such as the indicator of a rare level, would otherwise have huge standard scores.
        scale = scale.maximum((features.amax(0) - features.amin(0)) / _MAX_RANGE)
        num_bins = min(math.isqrt(len(features)) // 3, _MAX_NUM_BINS // features.shape[1]) * has_bins
        columns, bounds = [], [features.new_empty(0, 2)]
        if num_bins > 1:
            ordered = ((features[:: math.ceil(len(features) / _MAX_NUM_QUANTILE_ROWS)] - center) / scale).sort(0).values
            for column, quantiles in enumerate(ordered[torch.linspace(0, len(ordered) - 1, num_bins + 1).long()].T):
                if len(edges := quantiles.round(decimals=4).unique()) > 2:
                    columns += [column] * (len(edges) - 1)
                    bounds.append(edges.unfold(0, 2, 1))
        lower, upper = torch.cat(bounds).T
        # Each ramp has a mean of about zero.
        means = ((ordered[:, columns] - lower) / (upper - lower)).clamp(0, 1).mean(0) if columns else lower
        slopes, minima = _BIN_GAIN / (upper - lower), -_BIN_GAIN * means
        indices = torch.tensor(columns, dtype=torch.long)
        return cls(center, scale, indices, slopes, minima - slopes * lower, minima, minima + _BIN_GAIN)

    @property
    def size(self) -> int:
        return len(self.center) + len(self.columns)

    def standardize(self, features: Tensor) -> Tensor:
        values = (features - self.center.to(features.device)) / self.scale.to(features.device)
        return values.clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)

    def __call__(self, features: Tensor) -> Tensor:
        values = self.standardize(features)
        slopes, offsets, minima, maxima = (x.to(values) for x in (self.slopes, self.offsets, self.minima, self.maxima))
        return torch.cat([values, offsets.addcmul(values[..., self.columns], slopes).clamp(minima, maxima)], -1)
