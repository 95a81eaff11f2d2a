"""Plots of a classifier's predictions."""

from matplotlib.axes import Axes

from pai_torch.core.class_predictive import ClassPredictive


def plot_uncertainties(axes: Axes, distribution: ClassPredictive) -> None:
    """Draw each row's confidence against the part of its entropy that more data would remove."""
    axes.plot(distribution.mean.amax(1), distribution.mutual_information, ".", markersize=4, alpha=0.5)
    axes.set(xlabel="Probability of the predicted class", ylabel="Mutual information (nats)")
