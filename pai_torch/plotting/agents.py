"""An agent's learning curve."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pai_torch.rl.runs import Episodes


def plot_learning_curve(axes: Axes, training: Episodes, evaluation: Episodes | None = None) -> None:
    """Draw each training episode's return at its last step, their moving mean, and the evaluation's mean return.

    Args:
        training: The result of `train_agent`.
        evaluation: The result of `evaluate_agent`, drawn with a band of two standard errors.
    """
    steps, returns = np.cumsum(training.lengths), np.asarray(training.returns, dtype=float)
    axes.plot(steps, returns, ".", color="C0", alpha=0.4, markersize=4, label="Training episode")
    if len(returns):
        width, sums = 1 + len(returns) // 20, np.cumulative_sum(returns, include_initial=True)
        starts, stops = (np.arange(len(returns)) - width // 2 + np.array([[0], [width]])).clip(0, len(returns))
        axes.plot(steps, (sums[stops] - sums[starts]) / (stops - starts), color="C0", label="Moving mean")
    if evaluation:
        mean, margin = evaluation.mean_return, 2 * evaluation.standard_error
        axes.axhline(mean, color="C1", label="Evaluation, ± 2 standard errors")
        if np.isfinite(margin):
            axes.axhspan(mean - margin, mean + margin, color="C1", alpha=0.2, linewidth=0)
    axes.set(xlabel="Step", ylabel="Return")
    axes.legend()


def build_learning_figure(training: Episodes, evaluation: Episodes, title: str) -> Figure:
    """Return a figure of `plot_learning_curve`, as `pai-torch train-agent` writes it."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    plot_learning_curve(figure.subplots(), training, evaluation)
    figure.suptitle(title, parse_math=False)
    return figure
