"""Bring images (channel, height, width) to a prior's size and channels."""

__lazy_modules__ = ["torchvision.transforms", "torchvision.transforms.v2"]

from collections.abc import Sequence

from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional


def resize_to_cover(pixels: Tensor, size: Sequence[float], max_length_ratio: float = 1.0) -> Tensor:
    """Resize to the smallest image that covers `size` (height, width), with the same aspect ratio.

    The longer side is first cropped about its center to `max_length_ratio` times what `size` needs.
    """
    lengths = pixels.shape[1:]
    scale = max(target / length for target, length in zip(size, lengths, strict=True))
    output_size = [
        round(min(length * scale, target * max_length_ratio)) for target, length in zip(size, lengths, strict=True)
    ]
    crop_size = [
        min(length, max(1, round(output / scale))) for output, length in zip(output_size, lengths, strict=True)
    ]
    cropped = functional.center_crop(pixels, crop_size)
    resized: Tensor = functional.resize(cropped, output_size, InterpolationMode.BICUBIC)
    return resized.clamp(0, 1)


def convert_channels(pixels: Tensor, num_channels: int) -> Tensor:
    """Convert RGB to luma for one channel, and repeat gray for three."""
    if len(pixels) > num_channels:
        pixels = functional.rgb_to_grayscale(pixels)
    return pixels.expand(num_channels, -1, -1)
