"""Plots of a smoothed series and of a track in the plane. Users' names are never parsed as mathematics."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from pai_torch.core.errors import InputError
from pai_torch.core.predictive import GaussianMixturePredictive
from pai_torch.core.validation import TensorLike, check_probability, convert_to_tensor
from pai_torch.filtering.series import SeriesAnalysis
from pai_torch.plotting.regression import plot_bands

_MAX_NUM_POINTS, _MAX_NUM_ELLIPSES = 20_000, 40


def plot_track(
    axes: Axes,
    means: TensorLike,
    covariances: TensorLike,
    observations: ArrayLike | None = None,
    probability: float = 0.9,
) -> None:
    """Draw the first two entries of the state as a path, with up to 40 ellipses.

    Args:
        means: Shaped (time, state), with at least 2 states.
        covariances: Shaped (time, state, state).
        observations: Points to draw, shaped (time, 2 or more).
        probability: The probability inside each ellipse.
    """
    check_probability(probability, "probability")
    centers = convert_to_tensor(means, "means").cpu().numpy()
    matrices = convert_to_tensor(covariances, "covariances").cpu().numpy()
    if centers.ndim != 2 or centers.shape[1] < 2 or matrices.shape != (*centers.shape, centers.shape[1]):
        raise InputError(
            "means and covariances must have shapes (time, state) and (time, state, state), with at least 2 states; "
            f"got {centers.shape} and {matrices.shape}"
        )
    is_finite = np.isfinite(matrices[:, :2, :2]).all((1, 2))
    centers, matrices = centers[is_finite, :2], matrices[is_finite, :2, :2]
    shown = slice(None, None, max(1, math.ceil(len(centers) / _MAX_NUM_ELLIPSES)))
    variances, directions = np.linalg.eigh(matrices[shown])
    # The squared Mahalanobis distance in two dimensions is exponential, with mean 2.
    squared_radius = -2 * math.log1p(-probability)
    widths, heights = 2 * np.sqrt(squared_radius * variances.clip(0)).T
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
    style: dict[str, Any] = {"facecolor": ("C0", 0.15), "edgecolor": ("C0", 0.6), "linewidth": 0.7}
    axes.add_collection(
        EllipseCollection(
            widths, heights, angles, units="xy", offsets=centers[shown], offset_transform=axes.transData, **style
        ),
        autolim=False,
    )
    extents = np.sqrt(squared_radius * matrices[shown].diagonal(0, 1, 2))
    axes.update_datalim(np.concatenate([centers[shown] - extents, centers[shown] + extents]))
    axes.fill([], [], label=f"{probability:.0%} region", **style)
    if observations is not None:
        axes.plot(*np.asarray(observations)[:, :2].T, ".", color="0.3", markersize=3, label="Observed")
    axes.plot(*centers.T, color="C0", label="Mean")
    axes.set_aspect("equal", "datalim")
    axes.legend()


def plot_series(
    axes: Axes, times: NDArray[Any], values: NDArray[Any], analysis: SeriesAnalysis, probability: float = 0.9
) -> None:
    """Draw the values, the bands of the signal and of a new reading, and the outliers.

    Args:
        times: Numbers or datetime64 values, one for each row of `analysis`.
        values: The series, with NaN where it is missing.
        analysis: The result of `analyze_series`.
        probability: The probability of each central interval.
    """
    rows, distribution = _select_rows(len(times)), analysis.distribution
    if rows.step > 1 or not distribution.std.isfinite().all():
        mean = distribution.mean.where(distribution.std.isfinite(), math.nan)
        distribution = GaussianMixturePredictive(
            mean[rows], distribution.epistemic_variance[rows], distribution.aleatoric_variance[rows]
        )
    plot_bands(axes, times[rows], distribution, probability)
    _plot_points(axes, times, values, analysis)


def plot_innovations(axes: Axes, times: NDArray[Any], analysis: SeriesAnalysis) -> None:
    """Draw the standardized one-step forecast errors at `times`, the outlier threshold, and the outliers."""
    for sign in (-1, 1):
        axes.axhline(sign * analysis.outlier_threshold, color="C3", linewidth=0.8, linestyle="--")
    _plot_points(axes, times, analysis.innovations.numpy(), analysis)
    axes.set_ylabel("Innovation / std")


def build_series_figure(
    times: NDArray[Any],
    values: NDArray[Any],
    analysis: SeriesAnalysis,
    num_forecasts: int,
    labels: tuple[str, str],
    probability: float,
) -> Figure:
    """Return `plot_series` above `plot_innovations`, as `pai-torch smooth` writes them.

    Args:
        num_forecasts: The number of final rows that are shaded as a forecast.
        labels: The names of the time axis and of the value axis.
    """
    figure = Figure((11, 6), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    plot_series(upper, times, values, analysis, probability)
    plot_innovations(lower, times, analysis)
    if num_forecasts:
        upper.axvspan(times[-num_forecasts - 1], times[-1], color="0.93", zorder=0, label="Forecast")
    if times.dtype.kind == "M":
        formatter = ConciseDateFormatter(lower.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
        lower.xaxis.set_major_formatter(formatter)
    upper.set_title(analysis.description)
    lower.set_xlabel(labels[0][:80], parse_math=False)
    upper.set_ylabel(labels[1][:50], parse_math=False)
    figure.legend(*upper.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _select_rows(num_rows: int) -> slice:
    return slice(None, None, math.ceil(num_rows / _MAX_NUM_POINTS))


def _plot_points(axes: Axes, times: NDArray[Any], values: NDArray[Any], analysis: SeriesAnalysis) -> None:
    rows, is_outlier = _select_rows(len(times)), analysis.is_outlier.numpy()
    color, size = ("0.15", 4) if len(times) < 300 else ("0.45", 1.5)
    axes.plot(times[rows], values[rows], ".", color=color, markersize=size, zorder=1.5, label="Observed")
    if is_outlier.any():
        axes.plot(times[is_outlier], values[is_outlier], "o", color="C3", fillstyle="none", label="Outlier")
