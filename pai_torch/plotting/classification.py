"""Plots of a classifier's predictions."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pai_torch.core.class_predictive import ClassPredictive

_GRID_SIZE = 80


def plot_uncertainties(axes: Axes, distribution: ClassPredictive) -> None:
    """Draw each row's confidence against the part of its entropy that more data would remove."""
    axes.plot(distribution.mean.amax(1), distribution.mutual_information, ".", markersize=4, alpha=0.5)
    axes.set(xlabel="Probability of the predicted class", ylabel="Mutual information (nats)")


def plot_decision_boundary(
    axes: Axes, predict: Callable[[np.ndarray], ClassPredictive], points: ArrayLike, y: ArrayLike
) -> None:
    """Draw the boundaries between classes over two features, on the mutual information, with the labeled `points`.

    Dashed lines are where a class has probability 0.9. The first ten classes are drawn.

    Args:
        predict: Maps a (row, 2) array to its distribution, as a classifier's `predict_distribution` does.
        points: Features, shaped (row, 2). They determine the drawn area.
        y: The label of each row.
    """
    values = np.asarray(points, dtype=float)
    margins = 0.3 * np.ptp(values, axis=0) + 1e-9
    grid = np.meshgrid(*np.linspace(values.min(0) - margins, values.max(0) + margins, _GRID_SIZE).T)
    distribution = predict(np.column_stack([coordinates.ravel() for coordinates in grid]))
    probabilities = distribution.mean.numpy().reshape(_GRID_SIZE, _GRID_SIZE, -1)
    image = axes.contourf(*grid, distribution.mutual_information.view(_GRID_SIZE, -1), 12, cmap="Greys", alpha=0.6)
    axes.figure.colorbar(image, ax=axes, label="Mutual information (nats)")
    handles = []
    for index, label in enumerate(distribution.classes[:10]):
        probability, others = probabilities[..., index], np.delete(probabilities, index, -1).max(-1)
        axes.contour(*grid, probability - others, [0], colors="black", linewidths=1)
        axes.contour(*grid, probability, [0.9], colors=f"C{index}", linewidths=1, linestyles="dashed")
        handles += axes.plot(*values[np.ravel(y) == label].T, ".", color=f"C{index}", markersize=4)
    for text in axes.legend(handles, list(map(str, distribution.classes[:10])), fontsize="small").get_texts():
        text.set_parse_math(False)
