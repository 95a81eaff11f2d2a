"""Figures of a restored image and its uncertainty."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.figure"]

import math
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pai_torch.diffusion import Restoration
from pai_torch.diffusion.photographs.windows import Area, find_bounding_area

_MAX_NUM_SAMPLES_SHOWN = 4
_MIN_ZOOM_SIZE, _MAX_ZOOM_SIZE = 64, 512
_HOLE_COLOR = (1.0, 0.0, 1.0)


def select_zoom_area(restoration: Restoration) -> Area:
    """Return the surroundings of the hole or, with no hole, the center. A large area is subsampled."""
    size, hole = restoration.task.output_size, restoration.task.hole
    if hole is None:
        centers, length = [value // 2 for value in size], _MAX_ZOOM_SIZE
    else:
        bounds = find_bounding_area(hole)
        centers = [(span.start + span.stop) // 2 for span in bounds]
        length = max(_MIN_ZOOM_SIZE, *(2 * (span.stop - span.start) for span in bounds))
    stride = math.ceil(min(length, max(size)) / (2 * _MAX_ZOOM_SIZE))
    top, left = (max(0, min(center - length // 2, value - length)) for center, value in zip(centers, size, strict=True))
    return slice(top, top + length, stride), slice(left, left + length, stride)


def compute_pixel_std(std: Tensor) -> Tensor:
    """Reduce (channel, height, width) to (height, width) by the root mean square."""
    return std.square().mean(0).sqrt()


def plot_image(axes: Axes, pixels: Tensor, title: str) -> None:
    """Draw `pixels`, shaped (1 or 3, height, width) and clamped to [0, 1]."""
    axes.imshow(pixels.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy())
    axes.set_title(title)
    axes.set_axis_off()


def plot_std(axes: Axes, std: Tensor) -> None:
    """Draw `std`, shaped (channel, height, width) and on the 0–1 scale, with a color bar in 8-bit levels."""
    image = axes.imshow(255 * compute_pixel_std(std).numpy(), cmap="magma", vmin=0)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0.0, 0.06, 1.0)), label="levels of 255")
    axes.set_title("Standard deviation")
    axes.set_axis_off()


def plot_restoration(summary_axes: Sequence[Axes], sample_axes: Sequence[Axes], restoration: Restoration) -> None:
    """Draw the area of `select_zoom_area` in the input, the result and the samples. The hole is magenta.

    Args:
        summary_axes: Up to four are used, in order: the original (where the task hid a box), the input, the result, the
            mean of the samples (where there is no original), and their standard deviation.
        sample_axes: Each shows one sample.
        restoration: The result of `restore_image`.
    """
    task, area = restoration.task, select_zoom_area(restoration)
    samples, observed = restoration.samples[..., *area], task.observation.pixels
    factor = task.output_size[0] // observed.shape[1]
    rows, columns = (torch.arange(size)[span] // factor for size, span in zip(task.output_size, area, strict=True))
    observed = observed[:, rows[:, None], columns]
    if task.hole is not None:
        observed = torch.where(task.hole[area], torch.tensor(_HOLE_COLOR)[:, None, None], observed)
    remaining_axes = iter(summary_axes)
    if task.truth is not None:
        plot_image(next(remaining_axes), task.truth[:, *area], "Original")
    plot_image(next(remaining_axes), observed, "Input")
    plot_image(next(remaining_axes), restoration.estimate[:, *area], "Restored")
    if task.truth is None and len(samples):
        plot_image(next(remaining_axes), samples.mean(0), "Mean of the samples")
    if restoration.std is not None:
        plot_std(next(remaining_axes), restoration.std[:, *area])
    for index, (axes, sample) in enumerate(zip(sample_axes, samples, strict=False)):
        plot_image(axes, sample, f"Sample {index + 1}")


def build_comparison_figure(restoration: Restoration) -> Figure:
    """Return a figure of `plot_restoration`, made without pyplot's global state."""
    num_rows = 2 if len(restoration.samples) else 1
    num_columns = _MAX_NUM_SAMPLES_SHOWN if num_rows == 2 else 2 + (restoration.task.truth is not None)
    figure = Figure(figsize=(10.7, num_rows * (10 / num_columns + 0.2)), layout="constrained")
    all_axes = list(figure.subplots(num_rows, num_columns, squeeze=False).flat)
    for axes in all_axes:
        axes.set_axis_off()
    plot_restoration(all_axes[:_MAX_NUM_SAMPLES_SHOWN], all_axes[_MAX_NUM_SAMPLES_SHOWN:], restoration)
    return figure
