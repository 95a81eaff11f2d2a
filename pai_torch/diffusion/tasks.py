"""Restoration tasks: from a user's image and options to a linear measurement."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace

import scipy.ndimage
import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.diffusion.operators import BlurOperator, DownsamplingOperator, InpaintingOperator, Operator
from pai_torch.io.images import MAX_NUM_PIXELS, DecodedImage, ImageSource, read_image
from pai_torch.io.kernels import read_kernel
from pai_torch.io.masks import find_transparent_pixels, read_mask

type BlurKernel = float | str | os.PathLike[str] | TensorLike

_MAX_BOX_SIZE = 64
# Inverting a blur amplifies the rounding and compression errors that every image file has.
_DEFAULT_NOISE_STDS = {"inpaint": 0.0, "super-resolve": 0.005, "deblur": 0.01}


@dataclass(frozen=True)
class RestorationTask:
    """`observation` is the input, black in the `hole`. `truth` is the input where the task hid a part of it itself."""

    name: str
    observation: DecodedImage
    operator: Operator
    noise_std: float
    output_size: tuple[int, int]
    hole: Tensor | None = None
    truth: Tensor | None = None

    def build_image(self, pixels: Tensor) -> DecodedImage:
        """Return `pixels` with the input's bit depth, color profile and alpha."""
        alpha = self.observation.alpha
        if alpha is not None and alpha.shape != self.output_size:
            alpha = torch.nn.functional.interpolate(alpha[None, None], self.output_size, mode="bilinear")[0, 0]
        return replace(self.observation, pixels=pixels, alpha=alpha)


def build_task(
    image: ImageSource | DecodedImage,
    *,
    mask: ImageSource | None = None,
    invert_mask: bool = False,
    dilate_mask: int = 0,
    factor: int | None = None,
    downsampling_kernel: str = "bicubic",
    blur_kernel: BlurKernel | None = None,
    noise_std: float | None = None,
) -> RestorationTask:
    """See `restore_image` for the arguments."""
    if sum(option is not None for option in (mask, factor, blur_kernel)) > 1:
        raise InputError("give one of mask, factor and blur_kernel; run_fps_smc takes a composition of operators")
    name = "super-resolve" if factor is not None else "deblur" if blur_kernel is not None else "inpaint"
    noise_std = _DEFAULT_NOISE_STDS[name] if noise_std is None else noise_std
    check_pixel_noise_std(noise_std)
    source = image if isinstance(image, DecodedImage) else read_image(image)
    _, height, width = source.pixels.shape
    hole = truth = None
    if mask is not None:
        hole = read_mask(mask, (height, width), invert=invert_mask, dilation=dilate_mask)
    elif name == "inpaint":
        hole = find_transparent_pixels(source, invert=invert_mask, dilation=dilate_mask)
    if hole is None and (invert_mask or dilate_mask):
        raise InputError("inverting or dilating needs a mask, or an image to inpaint that has transparent pixels")
    if name != "inpaint":
        source = _extend_visible_colors(source)
    if factor is not None:
        operator = DownsamplingOperator(factor, downsampling_kernel)
        if factor**2 * height * width > MAX_NUM_PIXELS:
            raise InputError(
                f"the result would be {factor * width}x{factor * height}, above the limit of "
                f"{MAX_NUM_PIXELS / 1e6:.0f} megapixels: lower the factor"
            )
        return RestorationTask(name, source, operator, noise_std, (factor * height, factor * width))
    if blur_kernel is not None:
        # The inverse of a blur would amplify the file's rounding error without bound.
        noise_std = max(noise_std, 1 / (math.sqrt(12) * (2**source.bit_depth - 1)))
        return RestorationTask(name, source, _build_blur(blur_kernel), noise_std, (height, width))
    if hole is None:
        hole, truth = build_central_box(height, width, _MAX_BOX_SIZE), source.pixels
    # What the hole held must reach no output, through the alpha channel either.
    alpha = None if source.alpha is None else source.alpha.masked_fill(hole, 1.0)
    observation = replace(source, pixels=source.pixels.masked_fill(hole, 0.0), alpha=alpha)
    return RestorationTask(name, observation, InpaintingOperator(~hole), noise_std, (height, width), hole, truth)


def check_pixel_noise_std(noise_std: float) -> None:
    if not 0 <= noise_std < 1:
        hint = f"; {noise_std:g} of 255 levels is {noise_std / 255:.3f}" if 1 <= noise_std < 255 else ""
        raise InputError(f"noise_std is on the 0-1 scale of pixel values, got {noise_std:g}{hint}")


def build_central_box(height: int, width: int, max_size: int | None = None) -> Tensor:
    """Return a Boolean mask of the central square whose side is half of the shorter side, and at most `max_size`."""
    if height * width == 1:
        raise InputError("the image is 1x1, so a central box would leave no observed pixel")
    size = max(1, min(height // 2, width // 2, max_size or height))
    top, left = (height - size) // 2, (width - size) // 2
    hole = torch.zeros(height, width, dtype=torch.bool)
    hole[top : top + size, left : left + size] = True
    return hole


def _extend_visible_colors(image: DecodedImage) -> DecodedImage:
    """Give each transparent pixel the nearest visible color, since its own is arbitrary and would bleed."""
    if image.alpha is None or image.alpha.all() or not image.alpha.any():
        return image
    nearest = scipy.ndimage.distance_transform_cdt(
        image.alpha.numpy() == 0, return_distances=False, return_indices=True
    )
    return replace(image, pixels=image.pixels[:, *torch.from_numpy(nearest)])


def _build_blur(kernel: BlurKernel) -> BlurOperator:
    if isinstance(kernel, str):
        with suppress(ValueError):
            kernel = float(kernel)
    values = read_kernel(kernel) if isinstance(kernel, str | os.PathLike) else convert_to_float64(kernel, "blur_kernel")
    if values.ndim == 0:
        return BlurOperator.from_gaussian(float(values))
    if values.sum() <= 1e-6 * values.abs().sum():
        raise InputError(f"a blur kernel must have a positive sum, got {values.sum():.3g}")
    return BlurOperator(values / values.sum())
