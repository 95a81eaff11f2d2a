"""Plots of a regression model's functions, weights and predictions. Users' names are never parsed as mathematics."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pai_torch.core.predictive import PredictiveDistribution
from pai_torch.core.scores import Predictive, compute_calibration_curve

_MAX_NUM_POINTS, _MAX_NUM_WEIGHTS = 400, 30


def plot_function_samples(axes: Axes, x: ArrayLike, samples: ArrayLike, label: str = "Samples") -> None:
    """Draw (sample, point) values of prior or posterior functions at the points `x`, which may be in any order."""
    order = np.argsort(np.ravel(x))
    lines = axes.plot(np.ravel(x)[order], np.asarray(samples).T[order], color="C2", linewidth=0.7, alpha=0.6)
    lines[0].set_label(label)


def plot_bands(axes: Axes, x: ArrayLike, distribution: PredictiveDistribution, probability: float = 0.9) -> None:
    """Draw the mean, the epistemic band, and the predictive interval, whose variance adds the aleatoric one.

    Args:
        x: The horizontal position of each row of `distribution`, in any order.
        distribution: The result of a regressor's `predict_distribution`.
        probability: The probability of each central interval.
    """
    order = np.argsort(np.ravel(x))
    points, mean = np.ravel(x)[order], distribution.mean[order]
    lower, upper = (bound[order] for bound in distribution.compute_interval(probability))
    half_width = _compute_multiplier(probability) * distribution.epistemic_variance[order].sqrt()
    axes.fill_between(points, lower, upper, color="C1", alpha=0.25, linewidth=0, label=f"{probability:.0%}, with noise")
    axes.fill_between(
        points,
        mean - half_width,
        mean + half_width,
        color="C0",
        alpha=0.4,
        linewidth=0,
        label=f"{probability:.0%}, epistemic",
    )
    axes.plot(points, mean, color="C0", label="Mean")


def plot_interval_outline(
    axes: Axes, x: ArrayLike, distribution: PredictiveDistribution, label: str, probability: float = 0.9
) -> None:
    """Draw the mean and the epistemic band as dashed lines, to compare them with those of `plot_bands`."""
    order = np.argsort(np.ravel(x))
    offsets = (
        torch.tensor([-1, 0, 1]) * _compute_multiplier(probability) * distribution.epistemic_variance.sqrt()[:, None]
    )
    lines = axes.plot(np.ravel(x)[order], (distribution.mean[:, None] + offsets)[order], "k--", linewidth=0.8)
    lines[0].set_label(label)


def plot_weights(axes: Axes, means: ArrayLike, stds: ArrayLike, names: Sequence[str], probability: float = 0.9) -> None:
    """Draw the Gaussian posterior interval of each weight, or of the 30 whose means are largest in magnitude.

    Args:
        means: The posterior mean of each weight, such as `coef_`.
        stds: The posterior standard deviation of each weight, such as `coef_std_`.
        names: The name of each weight.
        probability: The probability of each central interval.
    """
    centers, half_widths = np.asarray(means), _compute_multiplier(probability) * np.asarray(stds)
    shown = np.argsort(np.abs(centers))[-_MAX_NUM_WEIGHTS:]
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.errorbar(centers[shown], np.arange(len(shown)), xerr=half_widths[shown], fmt="o", markersize=4, capsize=2)
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    axes.set_yticks(range(len(shown)), [names[index][:40] for index in shown], parse_math=False)
    axes.set(title=f"Posterior weights, with {probability:.0%} intervals", ylim=(-0.7, len(shown) - 0.3))


def plot_predictions(
    axes: Axes, distribution: PredictiveDistribution, y: ArrayLike | None = None, probability: float = 0.9
) -> None:
    """Draw at most 400 rows with their intervals, against the observed `y` or else against the row number."""
    rows = torch.linspace(0, len(distribution) - 1, min(len(distribution), _MAX_NUM_POINTS)).long()
    lower, upper = (bound[rows] for bound in distribution.compute_interval(probability))
    x = rows + 1 if y is None else distribution.convert_targets(y)[rows]
    axes.vlines(x, lower, upper, color="C0", alpha=0.3, linewidth=1, label=f"{probability:.0%} interval")
    axes.plot(x, distribution.mean[rows], ".", color="C0", markersize=4, label="Mean")
    if y is None:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    else:
        axes.plot([x.min(), x.max()], [x.min(), x.max()], color="0.4", linewidth=0.8)
    axes.set(xlabel="Row" if y is None else "Observed", ylabel="Predicted")
    axes.legend(loc="upper left")


def plot_calibration(axes: Axes, distribution: Predictive, y: ArrayLike, label: str | None = None) -> None:
    """Draw the observed against the stated probability. A curve below the diagonal is overconfident.

    Args:
        distribution: A regressor's or a classifier's prediction.
        y: The true target of each row.
        label: The curve's entry in a legend.
    """
    stated, observed, _ = compute_calibration_curve(distribution, y)
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    axes.plot(stated, observed, "o-", markersize=4, label=label)
    axes.set(xlabel="Stated probability", ylabel="Observed frequency", title="Calibration")


def _compute_multiplier(probability: float) -> float:
    return float(torch.special.ndtri(torch.tensor((1 + probability) / 2, dtype=torch.float64)))
