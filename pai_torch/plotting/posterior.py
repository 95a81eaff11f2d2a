"""Plots of a posterior's samples."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from pai_torch.inference import Posterior

_MAX_NUM_TRACES, _MAX_NUM_PAIRED, _MAX_NUM_CHECKS = 8, 5, 4
_MAX_NUM_CHAINS, _MAX_NUM_POINTS, _NUM_REPLICATIONS = 8, 2000, 50


def plot_trace(axes: Axes, samples: ArrayLike, name: str) -> None:
    """Draw the first 2,000 samples of the first eight chains of (chain, sample) values, labeled `name`."""
    axes.plot(np.asarray(samples)[:_MAX_NUM_CHAINS, :_MAX_NUM_POINTS].T, linewidth=0.5, alpha=0.7)
    axes.set_ylabel(name, parse_math=False)


def plot_pairs(
    axes: Sequence[Sequence[Axes]], samples: ArrayLike, names: Sequence[str], is_divergent: ArrayLike
) -> None:
    """Draw a histogram of each column and a scatter plot of each pair, with the divergent samples in red.

    Args:
        axes: A square grid, with a row for each column of `samples`.
        samples: Shaped (sample, column).
        names: The name of each column.
        is_divergent: One Boolean for each sample.
    """
    values = np.asarray(samples)
    points, divergent = values[:: 1 + len(values) // _MAX_NUM_POINTS], values[np.ravel(is_divergent)][:_MAX_NUM_POINTS]
    for row, row_axes in enumerate(axes):
        row_axes[row].hist(values[:, row], bins=40)
        row_axes[row].set_yticks([])
        row_axes[0].set_ylabel(names[row], parse_math=False)
        axes[-1][row].set_xlabel(names[row], parse_math=False)
        for column in range(row):
            row_axes[column].plot(points[:, column], points[:, row], ".", markersize=2, alpha=0.4)
            row_axes[column].plot(divergent[:, column], divergent[:, row], ".", color="C3", markersize=4)
            axes[column][row].set_axis_off()


def plot_predictive_check(axes: Axes, observed: ArrayLike, replications: ArrayLike, name: str) -> None:
    """Draw the empirical distribution function of the observations, over those of replications of them.

    Args:
        observed: The values of one site, of any shape.
        replications: Samples of the posterior predictive distribution, shaped (replication, ...).
        name: The label of the horizontal axis.
    """

    def plot_distribution(values: ArrayLike, **style: str | float) -> None:
        finite = np.asarray(values, dtype=float)
        probabilities = np.linspace(0, 1, min(finite.size + 1, 200))
        quantiles = np.nanquantile(finite, probabilities, method="inverted_cdf")
        axes.plot(quantiles, probabilities, drawstyle="steps-pre", **style)  # type: ignore[arg-type]

    for index, replication in enumerate(np.asarray(replications)):
        plot_distribution(replication, color="C0", alpha=0.25, linewidth=0.8, label="" if index else "Replicated")
    plot_distribution(observed, color="black", label="Observed")
    axes.set_xlabel(name, parse_math=False)
    axes.set_ylabel("Fraction of the values")
    axes.legend(loc="lower right")


def build_trace_figure(posterior: Posterior) -> Figure:
    """Return the traces and histograms of up to eight values, titled with the convergence diagnostics."""
    values, names = _select_columns(posterior, _MAX_NUM_TRACES)
    figure = Figure(figsize=(10, 0.8 + 1.3 * len(names)), layout="constrained")
    figure.suptitle(posterior.describe_convergence(), wrap=True)
    for index, (left, right) in enumerate(
        figure.subplots(len(names), 2, squeeze=False, sharey="row", width_ratios=(4, 1))
    ):
        plot_trace(left, values[..., index], names[index])
        right.hist(values[..., index].ravel(), bins=40, orientation="horizontal")
        right.set_xticks([])
    return figure


def build_pair_figure(posterior: Posterior) -> Figure:
    """Return `plot_pairs` of up to five values of the posterior."""
    values, names = _select_columns(posterior, _MAX_NUM_PAIRED)
    figure = Figure(figsize=(1.5 + 1.8 * len(names),) * 2, layout="constrained")
    axes = figure.subplots(len(names), len(names), squeeze=False).tolist()
    plot_pairs(axes, values.reshape(-1, len(names)), names, posterior.is_divergent)
    return figure


def build_predictive_figure(posterior: Posterior, seed: int | None = None) -> Figure:
    """Return `plot_predictive_check` of up to four observed sites. `posterior` must have at least one."""
    observations = list(posterior.observations.items())[:_MAX_NUM_CHECKS]
    predictive = posterior.sample_predictive(
        num_samples=1 + _NUM_REPLICATIONS // len(posterior.is_divergent), seed=seed
    )
    figure = Figure(figsize=(1 + 4.5 * len(observations), 4), layout="constrained")
    for axes, (name, observed) in zip(
        figure.subplots(1, len(observations), squeeze=False)[0], observations, strict=True
    ):
        plot_predictive_check(axes, observed, predictive[name].flatten(0, 1)[:_NUM_REPLICATIONS], name)
    return figure


def _select_columns(posterior: Posterior, count: int) -> tuple[np.ndarray, list[str]]:
    """Take the first value of each site, then the second, and so on."""
    sizes = [posterior.samples[name][0, 0].numel() for name in posterior.samples.summarized_names]
    columns = np.sort(np.argsort(np.concatenate([np.arange(size) for size in sizes]), stable=True)[:count])
    names = posterior.get_column_names()
    return posterior.samples.stack_columns().numpy()[..., columns], [names[column] for column in columns]
