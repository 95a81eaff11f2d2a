"""The loss curve of a training run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot_losses(axes: Axes, losses: Sequence[float]) -> None:
    """Draw the loss of each step, and its means over at most 50 consecutive ranges of steps."""
    steps, values = np.arange(1, len(losses) + 1), np.asarray(losses)
    ranges = np.array_split(steps - 1, min(50, len(losses)))
    axes.plot(steps, values, color="C0", alpha=0.3, linewidth=0.6, label="Each step")
    centers, means = ([array[indices].mean() for indices in ranges] for array in (steps, values))
    axes.plot(centers, means, ".-", color="C0", label="Mean")
    axes.set(xlabel="Step", ylabel="Mean squared error", yscale="log", title="Training loss")
    axes.legend()


def build_loss_figure(losses: Sequence[float]) -> Figure:
    """Return a figure of `plot_losses`, as `pai-torch train-prior` writes it."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot_losses(figure.subplots(), losses)
    return figure
