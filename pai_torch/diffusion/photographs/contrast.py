"""The gain that gives the surroundings of a hole the contrast of a prior's training images.

A prior of small pictures of objects draws an object of its usual contrast in any large hole, even in a clear sky.
"""

import scipy.ndimage
import torch
from torch import Tensor

from pai_torch.diffusion.measurement import BoundMeasurement
from pai_torch.diffusion.photographs.windows import Window

_REFERENCE_STD = 0.2
_MAX_GAIN = 64.0
# No amplified pixel is farther than this from the mean color.
_MAX_DEVIATION = 2.0
_MIN_BORDER_WIDTH = 8


def fit_contrast_gain(measurement: BoundMeasurement, mean: Tensor, window: Window) -> float:
    """Return a gain of at least 1, from the observed pixels within half of the hole's radius of it."""
    is_observed = measurement.is_observed[0]
    width = max(_MIN_BORDER_WIDTH, int(window.radius) // 2)
    is_near = torch.from_numpy(scipy.ndimage.maximum_filter(window.target.numpy(), 2 * width + 1))
    border = measurement.y[..., is_observed & is_near.to(is_observed.device)]
    if border.shape[-1] < 2:
        return 1.0
    std, deviation = border.var(-1).mean().sqrt(), (measurement.y - mean)[..., is_observed].abs().max()
    return float(torch.minimum(_REFERENCE_STD / std, _MAX_DEVIATION / deviation).clamp(1, _MAX_GAIN))
