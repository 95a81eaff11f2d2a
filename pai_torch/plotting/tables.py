"""The figures of the commands `fit`, `predict` and `compare`."""

__lazy_modules__ = ["pai_torch.models.tables.comparison"]

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.scores import Predictive
from pai_torch.io.tables import ColumnParser
from pai_torch.models.base import Classifier, Regressor
from pai_torch.models.linear_regression import BayesianLinearRegression
from pai_torch.models.tables.comparison import CrossValidation
from pai_torch.models.tables.model import TableModel
from pai_torch.plotting.classification import plot_decision_boundary, plot_uncertainties
from pai_torch.plotting.regression import (
    plot_bands,
    plot_calibration,
    plot_function_samples,
    plot_interval_outline,
    plot_predictions,
    plot_weights,
)

_MAX_NUM_ROWS = 1000


def build_fit_figure(model: TableModel, frame: pd.DataFrame, parser: ColumnParser) -> Figure:
    """Return a figure of up to 1,000 training rows, a linear model's weights, and the function of the main features.

    Args:
        model: A fitted model.
        frame: Its training table.
        parser: The parser of the cells of `frame`.
    """
    targets, has_target = model.parse_targets(frame, parser)
    rows = np.random.default_rng(0).permutation(len(targets))[:_MAX_NUM_ROWS]
    frame, targets, estimator = frame.iloc[np.flatnonzero(has_target)[rows]], targets[rows], model.estimator
    features, distribution = model.encode(frame, parser), model.predict_distribution(frame, parser)
    has_boundary = isinstance(estimator, Classifier) and features.shape[1] > 1
    has_third_panel = has_boundary or isinstance(estimator, BayesianLinearRegression)
    figure, panels = _create_figure(3 if has_third_panel else 2)
    figure.suptitle(f"{model.target}: {estimator.get_summary()['description']}", parse_math=False)
    if isinstance(distribution, ClassPredictive):
        plot_uncertainties(panels[0], distribution)
        plot_calibration(panels[1], distribution, targets)
        panels[1].set_title("Calibration on the training rows")
    else:
        plot_predictions(panels[0], distribution, targets)
    panels[0].set_title("Training rows")
    if isinstance(estimator, Regressor):
        _plot_main_feature(panels[1], model, estimator, features, targets)
    elif has_boundary:
        _plot_main_plane(panels[2], model, estimator, features, targets)
    if isinstance(estimator, BayesianLinearRegression):
        _plot_effects(panels[2], model, estimator, features)
    return figure


def build_prediction_figure(distribution: Predictive, target: str) -> Figure:
    """Return each row's interval, or a classifier's `plot_uncertainties`, titled with the column name `target`."""
    figure, (axes,) = _create_figure(1)
    if isinstance(distribution, ClassPredictive):
        plot_uncertainties(axes, distribution)
    else:
        plot_predictions(axes, distribution)
    axes.set_title(f"{target}: the first {len(distribution):,} rows", parse_math=False)
    return figure


def build_comparison_figure(results: Mapping[str, CrossValidation], target: str) -> Figure:
    """Return the NLL and the calibration of each named model, and the held-out predictions of the best one."""
    figure, panels = _create_figure(3)
    figure.suptitle(f"{target}: cross-validation", parse_math=False)
    for index, (name, result) in enumerate(results.items()):
        panels[0].errorbar(result.scores["nll"], index, xerr=result.scores["nll_standard_error"], fmt="o", capsize=3)
        plot_calibration(panels[1], result.distribution, result.targets, name)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].set(xlabel="NLL ± standard error (lower is better)", ylim=(len(results) - 0.5, -0.5))
    panels[1].legend()
    name, best = min(results.items(), key=lambda item: item[1].scores["nll"])
    if isinstance(best.distribution, ClassPredictive):
        plot_uncertainties(panels[2], best.distribution)
    else:
        plot_predictions(panels[2], best.distribution, best.targets)
    panels[2].set_title(f"Held-out rows: {name}")
    return figure


def _create_figure(num_panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(1.5 + 4.5 * num_panels, 4.5), layout="constrained")
    return figure, list(figure.subplots(1, num_panels, squeeze=False)[0])


def _plot_effects(axes: Axes, model: TableModel, estimator: BayesianLinearRegression, features: np.ndarray) -> None:
    """A text column's indicators sum to the intercept's, so the data determine only contrasts between levels."""
    scales, start = features.std(0), 0
    means, stds = estimator.coef_ * scales, estimator.coef_std_ * scales
    for column in model.columns_:
        size = len(column.feature_names)
        indices, start = slice(start, start + size), start + size
        if column.kind == "text":
            contrasts = np.zeros((size, features.shape[1]))
            contrasts[:, indices] = np.eye(size) - features[:, indices].mean(0)
            means[indices], stds[indices] = contrasts @ estimator.coef_, estimator.compute_contrast_stds(contrasts)
    plot_weights(axes, means, stds, model.feature_names_)
    has_levels = any(column.kind == "text" for column in model.columns_)
    axes.set_xlabel("Effect of one standard deviation" + ",\nor of a level relative to the mean" * has_levels)


def _label_feature_axis(axis: Axis, model: TableModel, name: str) -> None:
    if any(column.name == name and column.kind == "date" for column in model.columns_):
        axis.axis_date()
        axis.set_tick_params(rotation=30)
    axis.set_label_text(name, parse_math=False)


def _plot_main_feature(
    axes: Axes, model: TableModel, estimator: Regressor, features: np.ndarray, y: np.ndarray
) -> None:
    """Vary the feature that correlates most with y, around the row that is nearest to the center of the others."""
    standardized = (features - features.mean(0)) / (features.std(0) + 1e-300)
    is_continuous = [len(np.unique(values)) > 2 for values in features.T]
    index = int(np.lexsort((np.abs((y - y.mean()) @ standardized), is_continuous))[-1])
    name, values = model.feature_names_[index], features[:, index]
    grid = np.tile(features[np.square(np.delete(standardized, index, 1)).sum(1).argmin()], (200, 1))
    grid[:, index] = np.linspace(values.min() - 0.15 * np.ptp(values), values.max() + 0.15 * np.ptp(values), len(grid))
    plot_bands(axes, grid[:, index], estimator.predict_distribution(grid))
    plot_function_samples(axes, grid[:, index], estimator.sample_function_values(grid, 4, seed=0))
    if isinstance(estimator, BayesianLinearRegression) and estimator.method != "exact":
        plot_interval_outline(
            axes, grid[:, index], estimator.build_exact_model().predict_distribution(grid), "Closed form"
        )
    if features.shape[1] == 1:
        axes.plot(values, y, ".", color="0.2", markersize=3)
    else:
        axes.set_title("With the other features of a central row")
    _label_feature_axis(axes.xaxis, model, name)
    axes.legend(fontsize="small")


def _plot_main_plane(axes: Axes, model: TableModel, estimator: Classifier, features: np.ndarray, y: np.ndarray) -> None:
    """Vary the two features whose class means differ most, with the others at their means."""
    separations = (pd.DataFrame(features).groupby(y).transform("mean").std() / (features.std(0) + 1e-300)).to_numpy()
    columns = np.lexsort((separations, [len(np.unique(values)) > 2 for values in features.T]))[:-3:-1]

    def predict(points: np.ndarray) -> ClassPredictive:
        grid = np.tile(features.mean(0), (len(points), 1))
        grid[:, columns] = points
        return estimator.predict_distribution(grid)

    plot_decision_boundary(axes, predict, features[:, columns], y)
    _label_feature_axis(axes.xaxis, model, model.feature_names_[columns[0]])
    _label_feature_axis(axes.yaxis, model, model.feature_names_[columns[1]])
    axes.set_title("With the other features at their means" * (features.shape[1] > 2))
