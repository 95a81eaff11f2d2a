"""Simulated measurements for the tasks of Dou and Song (2024)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.diffusion.operators import BlurOperator, DownsamplingOperator
from pai_torch.diffusion.tasks import build_central_box

TASK_NAMES = ("box", "random", "sr4", "gaussian-blur", "motion-blur")
MIN_IMAGE_SIZE = 8
_HIDDEN_FRACTION = 0.92
_FACTOR = 4
_GAUSSIAN_STD = 3.0
_MAX_MOTION_KERNEL_SIZE = 61
_NUM_MOTION_POINTS = 256
# The standard deviation of the change of direction over the entire path, in radians.
_MOTION_ANGLE_STD = 2.0


@dataclass(frozen=True)
class Degradation:
    """`measurement` is not clipped to [0, 1], and is 0 in the `hole`. `options` are arguments of `restore_image`."""

    truth: Tensor
    measurement: Tensor
    options: dict[str, Any]
    hole: Tensor | None = None


def degrade_image(truth: Tensor, task: str, noise_std: float, generator: torch.Generator) -> Degradation:
    """Simulate y = A x + noise_std · ε. For "sr4", `truth` is first cropped to a multiple of 4 pixels."""

    def add_noise(values: Tensor) -> Tensor:
        return (values + noise_std * sample_standard_normal(values.shape, generator)).float()

    _, height, width = truth.shape
    if task == "sr4":
        truth = truth[:, : height - height % _FACTOR, : width - width % _FACTOR]
        measurement = add_noise(DownsamplingOperator(_FACTOR, "bicubic").apply(truth.double()))
        return Degradation(truth, measurement, {"factor": _FACTOR, "downsampling_kernel": "bicubic"})
    if task == "gaussian-blur":
        measurement = add_noise(BlurOperator.from_gaussian(_GAUSSIAN_STD).apply(truth.double()))
        return Degradation(truth, measurement, {"blur_kernel": _GAUSSIAN_STD})
    if task == "motion-blur":
        kernel = sample_motion_kernel(min(_MAX_MOTION_KERNEL_SIZE, min(height, width) // 4 | 1), generator)
        return Degradation(truth, add_noise(BlurOperator(kernel).apply(truth.double())), {"blur_kernel": kernel})
    if task == "random":
        hole = torch.randperm(height * width, generator=generator).view(height, width)
        hole = hole < round(_HIDDEN_FRACTION * height * width)
    else:
        hole = build_central_box(height, width)
    return Degradation(truth, add_noise(truth).masked_fill(hole, 0), {"mask": Image.fromarray(hole.numpy())}, hole)


def sample_motion_kernel(size: int, generator: torch.Generator) -> Tensor:
    """Return a (size, size) kernel with sum 1: a centered path of length size − 1 whose direction is a random walk."""
    turns = sample_standard_normal((_NUM_MOTION_POINTS,), generator) * _MOTION_ANGLE_STD / _NUM_MOTION_POINTS**0.5
    angles = turns.cumsum(0) + 2 * math.pi * torch.rand((), generator=generator)
    points = torch.stack([angles.sin(), angles.cos()]).cumsum(1) * (size - 1) / _NUM_MOTION_POINTS
    # No point of a path is farther from its centroid than half of its length, so the path is inside the kernel.
    points += (size - 1) / 2 - points.mean(1, keepdim=True)
    row_weights, column_weights = (1 - (points[:, None] - torch.arange(size)[:, None]).abs()).clamp(min=0)
    kernel: Tensor = row_weights @ column_weights.T / _NUM_MOTION_POINTS
    return kernel
