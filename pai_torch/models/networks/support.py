"""The uncertainty of a network away from its training rows, which held-out rows cannot calibrate.

Members, dropout masks and factorized Gaussians often agree in a gap of the data, and beyond it. So the outputs get an
independent residual, whose standard deviation is zero near the rows and grows with the distance from them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_MAX_NUM_ANCHORS, _MAX_NUM_VALUES = 256, 200_000
_COVERED_FRACTION = 0.98


@dataclass(frozen=True)
class SupportResidual:
    """std(x) = `slope` · max(0, distance from x to the nearest of `anchors` − `radius`), in standardized features.

    Attributes:
        radius: Within it lie 98% of the training rows, with each row's own anchor left out.
        slope: The root mean square change of the outputs between anchors, over their distance.
    """

    anchors: Tensor
    radius: float
    slope: float

    @classmethod
    def from_features(
        cls, features: Tensor, standardize: Callable[[Tensor], Tensor], predict: Callable[[Tensor], Tensor]
    ) -> Self:
        """`predict` maps features to mean outputs. Each anchor is the row farthest from the earlier anchors."""
        features = features[:: math.ceil(len(features) / max(2048, _MAX_NUM_VALUES // features.shape[1]))]
        points, indices = standardize(features), [0]
        distances = torch.full_like(points[:, 0], math.inf)
        while len(indices) < min(len(points), _MAX_NUM_ANCHORS):
            distances = distances.minimum((points - points[indices[-1]]).norm(dim=1))
            if not distances.any():
                break
            indices.append(int(distances.argmax()))
        anchors, outputs = points[indices], predict(features[indices])
        distances = torch.cdist(points, anchors)
        distances[indices, range(len(indices))] = math.inf
        radius = float(distances.amin(1).nan_to_num(posinf=0).quantile(_COVERED_FRACTION))
        lengths = torch.pdist(anchors)
        slopes = (torch.pdist(outputs) / lengths)[lengths >= max(radius / 2, 1e-6)]
        return cls(anchors, radius, float(slopes.square().mean().nan_to_num(1.0).sqrt()) / outputs.shape[1] ** 0.5)

    def compute_stds(self, points: Tensor) -> Tensor:
        distances = torch.cdist(points, self.anchors, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
        return self.slope * (distances - self.radius).clamp(min=0)
