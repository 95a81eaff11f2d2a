"""Plots that compare networks' uncertainty, and the figure of an image classifier."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.scores import Predictive
from pai_torch.models.base import Regressor
from pai_torch.plotting.classification import plot_uncertainties
from pai_torch.plotting.regression import plot_bands, plot_calibration

_NUM_SHOWN_IMAGES = 6


def plot_families(panels: Sequence[Axes], models: Mapping[str, Regressor], x: ArrayLike, y: ArrayLike) -> None:
    """Draw each model of one feature on its own axes, with equal limits, and beyond the range of the data.

    Args:
        panels: One axes for each model.
        models: Fitted regressors, by title.
        x: The feature of each training row.
        y: The target of each training row.
    """
    points, targets = np.ravel(x), np.ravel(y)
    grid = np.linspace(points.min() - 0.3 * np.ptp(points), points.max() + 0.3 * np.ptp(points), 300)
    limits = targets.min() - 0.8 * np.ptp(targets), targets.max() + 0.8 * np.ptp(targets)
    for axes, (name, model) in zip(panels, models.items(), strict=True):
        plot_bands(axes, grid, model.predict_distribution(grid[:, None]))
        axes.plot(points, targets, ".", color="0.2", markersize=3)
        axes.set(xlim=grid[[0, -1]], ylim=limits)
        axes.set_title(name, parse_math=False)
    panels[0].legend(fontsize="small")


def plot_reliability(axes: Axes, distributions: Mapping[str, Predictive], y: ArrayLike) -> None:
    """Draw the reliability diagram of each model's predictions for the same rows."""
    for name, distribution in distributions.items():
        plot_calibration(axes, distribution, y, name)
    _add_legend(axes)


def plot_shift(axes: Axes, shifts: ArrayLike, distributions: Mapping[str, Sequence[Predictive]]) -> None:
    """Draw each model's mean uncertainty at each shift of the inputs: total (solid) and epistemic (dashed).

    Args:
        shifts: The size of each shift, such as an angle of rotation.
        distributions: For each model's name, its predictive distribution at each shift.
    """
    for name, series in distributions.items():
        parts = [
            (x.entropy, x.mutual_information)
            if isinstance(x, ClassPredictive)
            else (x.std, x.epistemic_variance.sqrt())
            for x in series
        ]
        total, epistemic = np.transpose([[float(x.mean()) for x in pair] for pair in parts])
        (line,) = axes.plot(shifts, total, "o-", markersize=3, label=name)
        axes.plot(shifts, epistemic, "--", color=line.get_color())
        unit = "Entropy (nats)" if isinstance(series[0], ClassPredictive) else "Standard deviation"
        axes.set(xlabel="Shift", ylabel=unit, title="Total (solid) and epistemic (dashed)")
    _add_legend(axes)


def build_image_figure(
    distribution: ClassPredictive, pixels: Tensor, history: Sequence[Sequence[float]] = ()
) -> Figure:
    """Return a figure of the uncertainty of all images, and of the most and the least certain ones.

    Args:
        distribution: A classifier's prediction for `pixels`.
        pixels: Shaped (image, channel, height, width), in [0, 1].
        history: Pairs of a step and its validation loss, as in a network's `history_`.
    """
    figure = Figure(figsize=(10, 7), layout="constrained")
    top, *rows = figure.subfigures(3, squeeze=False, height_ratios=[2, 1, 1])[:, 0]
    panels = top.subplots(1, 1 + bool(history), squeeze=False)[0]
    plot_uncertainties(panels[0], distribution)
    if history:
        panels[1].plot(*np.transpose(history), ".-")
        panels[1].set(xlabel="Step", ylabel="Validation loss (nats)")
    order = distribution.entropy.argsort().tolist()
    for row, title, indices in zip(rows, ("Most certain", "Least certain"), (order, order[::-1]), strict=True):
        row.suptitle(title)
        panels = row.subplots(1, min(len(order), _NUM_SHOWN_IMAGES), squeeze=False)[0]
        for axes, index in zip(panels, indices, strict=False):
            probability, label = distribution.mean[index].max(0)
            axes.imshow(pixels[index].permute(1, 2, 0).numpy(), cmap="gray")
            axes.set_title(
                f"{str(distribution.classes[label])[:16]}: {probability:.0%}", size="small", parse_math=False
            )
            axes.set_axis_off()
    return figure


def _add_legend(axes: Axes) -> None:
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
