"""Plots of a Bayesian optimizer's progress and surrogate. Users' names are never parsed as mathematics."""

from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pai_torch.bayesopt import BayesianOptimizer, CategoricalParameter, NoFeasibleTrialError, Trial
from pai_torch.bayesopt.box import Array, Mask
from pai_torch.bayesopt.trials import Params
from pai_torch.core.errors import InputError

_NUM_LINE_POINTS, _NUM_SLICE_POINTS = 200, 40
_MAX_LABEL_LENGTH = 40
# A value this many interquartile ranges beyond a quartile is an outlier.
_MAX_NUM_QUARTILE_RANGES = 3


def plot_best_so_far(axes: Axes, optimizer: BayesianOptimizer, objective: str | None = None) -> None:
    """Draw each trial's objective, the best feasible observation up to it, and a noisy recommendation's interval.

    Args:
        objective: The name of the objective. Default: the first.
    """
    outcomes, trials = optimizer.outcomes, optimizer.trials
    column = _find_objective(optimizer, objective)
    values, numbers = _collect_values(optimizer), np.arange(1.0, len(trials) + 1)
    is_feasible, sign = outcomes.find_feasible(values), outcomes.signs[column]
    _scatter_trials(axes, numbers, values[:, column], is_feasible)
    best = sign * np.fmax.accumulate(np.where(is_feasible, sign * values[:, column], np.nan))
    axes.step(numbers, best, where="post", color="C1", label="Best observation")
    if failed := [trial.number + 1 for trial in trials if trial.status == "failed"]:
        axes.plot(failed, [0.97] * len(failed), "x", color="C3", transform=axes.get_xaxis_transform(), label="Failed")
    if outcomes.num_objectives == 1 and is_feasible.any():
        with suppress(NoFeasibleTrialError):
            if (x := optimizer.recommend()).is_noisy:
                errors = [[x.value - x.lower], [x.upper - x.value]]
                axes.errorbar(x.trial.number + 1, x.value, errors, fmt="D", color="C2", label="Recommended, 90%")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_ylabel(outcomes.names[column][:_MAX_LABEL_LENGTH], parse_math=False)
    axes.set(xlabel="Trial", title="Best value so far")
    axes.legend(fontsize="small")


def plot_surrogate(
    axes: Axes, optimizer: BayesianOptimizer, name: str, objective: str | None = None, fixed: Params | None = None
) -> None:
    """Draw the noise-free objective along one parameter, with its 90% interval and all completed trials.

    The vertical axis fits the estimate and the trials that are not outliers. A triangle at its edge marks each trial
    beyond it, and the interval may be cut off.

    Args:
        name: The parameter on the horizontal axis.
        objective: The name of the objective. Default: the first.
        fixed: Values of the other parameters. Default: those of the best trial.
    """
    outcome = optimizer.outcomes.names[_find_objective(optimizer, objective)]
    positions, settings = _vary_parameter(
        axes, "x", optimizer, name, _NUM_LINE_POINTS, _resolve_setting(optimizer, fixed)
    )
    prediction = optimizer.predict(settings)
    estimate, lower, upper = (prediction[outcome + suffix].to_numpy() for suffix in ("", "_lower", "_upper"))
    if isinstance(optimizer.space.parameters[name], CategoricalParameter):
        axes.errorbar(positions, estimate, [estimate - lower, upper - estimate], fmt="_", capsize=8, label="90%")
    else:
        axes.fill_between(positions, lower, upper, color="C0", alpha=0.3, linewidth=0, label="90%, epistemic")
        axes.plot(positions, estimate, color="C0", label="Estimate")
    trials = _get_completed(optimizer)
    locations, values = (
        np.array(_locate_trials(optimizer, trials, name)),
        np.array([x.outcomes[outcome] for x in trials]),
    )
    axes.plot(locations, values, "k.", label="Trials")
    bottom, top = _compute_limits(values, estimate, lower, upper)
    axes.set_ylim(bottom, top)
    for is_outside, limit, marker, side in ((values > top, top, "^", "above"), (values < bottom, bottom, "v", "below")):
        if count := is_outside.sum():
            axes.plot(
                locations[is_outside], [limit] * count, f"k{marker}", clip_on=False, label=f"Trials {side} the range"
            )
    axes.set_ylabel(outcome[:_MAX_LABEL_LENGTH], parse_math=False)
    axes.set_title("Surrogate")
    axes.legend(fontsize="small")


def plot_acquisition(axes: Axes, optimizer: BayesianOptimizer, name: str, fixed: Params | None = None) -> None:
    """Draw the acquisition function along one parameter, scaled to a maximum of 1, and the pending trials.

    Args:
        name: The parameter on the horizontal axis.
        fixed: Values of the other parameters. Default: those of the best trial.
    """
    positions, settings = _vary_parameter(
        axes, "x", optimizer, name, _NUM_LINE_POINTS, _resolve_setting(optimizer, fixed)
    )
    scores = optimizer.compute_acquisition(settings)
    # All scores are logarithms but UCB's, which exp maps to the same order.
    style = "o" if isinstance(optimizer.space.parameters[name], CategoricalParameter) else "-"
    axes.plot(positions, np.exp(scores - scores.max()), style, color="C2")
    if pending := [trial for trial in optimizer.trials if trial.status == "pending"]:
        axes.vlines(_locate_trials(optimizer, pending, name), 0, 1, color="C1", linestyle="--", label="Pending")
        axes.legend(fontsize="small")
    axes.set(title="Acquisition function", ylabel="Relative to its maximum")


def plot_slice(
    axes: Axes,
    optimizer: BayesianOptimizer,
    x_name: str,
    y_name: str,
    objective: str | None = None,
    fixed: Params | None = None,
) -> None:
    """Draw the estimated objective over two parameters, with all trials projected onto them.

    Args:
        x_name: The parameter on the horizontal axis.
        y_name: The parameter on the vertical axis.
        objective: The name of the objective. Default: the first.
        fixed: Values of the other parameters. Default: those of the best trial.
    """
    if x_name == y_name:
        raise InputError(f"a slice needs two different parameters, got {x_name!r} twice")
    outcome, setting = (
        optimizer.outcomes.names[_find_objective(optimizer, objective)],
        _resolve_setting(optimizer, fixed),
    )
    xs, x_settings = _vary_parameter(axes, "x", optimizer, x_name, _NUM_SLICE_POINTS, setting)
    ys, y_settings = _vary_parameter(axes, "y", optimizer, y_name, _NUM_SLICE_POINTS, {})
    estimates = optimizer.predict([x | y for y in y_settings for x in x_settings])[outcome].to_numpy()
    mesh = axes.pcolormesh(xs, ys, estimates.reshape(len(ys), len(xs)), shading="nearest")
    axes.figure.colorbar(mesh, ax=axes).set_label(outcome[:_MAX_LABEL_LENGTH], parse_math=False)
    x_values, y_values = (_locate_trials(optimizer, _get_completed(optimizer), name) for name in (x_name, y_name))
    axes.scatter(x_values, y_values, s=14, color="white", edgecolors="black", linewidths=0.6)
    axes.set_title("Estimate, and the trials")


def plot_pareto_front(axes: Axes, optimizer: BayesianOptimizer, objectives: tuple[str, str] | None = None) -> None:
    """Draw the trials and the Pareto front over the two named `objectives`, by default the first two."""
    if optimizer.outcomes.num_objectives < 2:
        raise InputError("a Pareto front needs at least two objectives")
    x_name, y_name = objectives or optimizer.outcomes.names[:2]
    values = _collect_values(optimizer)
    points = values[:, [_find_objective(optimizer, x_name), _find_objective(optimizer, y_name)]]
    _scatter_trials(axes, points[:, 0], points[:, 1], optimizer.outcomes.find_feasible(values))
    axes.plot(*points[[trial.number for trial in optimizer.pareto_front]].T, "o", color="C1", label="Pareto front")
    for set_label, name in ((axes.set_xlabel, x_name), (axes.set_ylabel, y_name)):
        set_label(f"{name[:_MAX_LABEL_LENGTH]} ({optimizer.outcomes.directions[name]})", parse_math=False)
    axes.set_title("Pareto front")
    axes.legend(fontsize="small")


def build_optimization_figure(optimizer: BayesianOptimizer) -> Figure:
    """Return the progress or the Pareto front, and the surrogate over the first one or two parameters."""
    parameters = optimizer.space.parameters
    names = sorted(parameters, key=lambda name: isinstance(parameters[name], CategoricalParameter))
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = figure.subplot_mosaic("ab;ac" if len(names) == 1 else "ab;dc")
    (plot_pareto_front if optimizer.outcomes.num_objectives > 1 else plot_best_so_far)(panels["a"], optimizer)
    plot_surrogate(panels["b"], optimizer, names[0])
    plot_acquisition(panels["c"], optimizer, names[0])
    panels["c"].sharex(panels["b"])
    if len(names) > 1:
        plot_slice(panels["d"], optimizer, names[0], names[1])
        figure.suptitle("Parameters that are not on an axis are at those of the best trial", fontsize="medium")
    return figure


def _compute_limits(values: Array, estimate: Array, lower: Array, upper: Array) -> tuple[float, float]:
    """Return axis limits around `estimate` and the `values` that are not outliers, with part of the interval.

    The inverse of the objective's warp is exponential, so an interval far from the trials can exceed their range by
    orders of magnitude.
    """
    first, third = np.quantile(values, [0.25, 0.75])
    is_inlier = np.abs(values - np.clip(values, first, third)) <= _MAX_NUM_QUARTILE_RANGES * (third - first)
    typical_bounds = np.median([lower, upper], axis=1)
    if np.ptp(values):
        typical_bounds = typical_bounds.clip(values.min(), values.max())
    shown = np.concatenate([values[is_inlier], estimate, typical_bounds])
    span = np.ptp(shown) or abs(shown[0]) or 1.0
    bottom = np.clip(lower.min(), shown.min() - span / 2, shown.min())
    top = np.clip(upper.max(), shown.max(), shown.max() + span / 2)
    return float(bottom - 0.05 * span), float(top + 0.05 * span)


def _find_objective(optimizer: BayesianOptimizer, name: str | None) -> int:
    if name not in (None, *(names := list(optimizer.outcomes.directions))):
        raise InputError(f"objective must be one of {names}, got {name!r}")
    return 0 if name is None else names.index(name)


def _collect_values(optimizer: BayesianOptimizer) -> Array:
    return optimizer.to_frame()[optimizer.outcomes.names].to_numpy(dtype=float)


def _get_completed(optimizer: BayesianOptimizer) -> list[Trial]:
    if not (trials := [trial for trial in optimizer.trials if trial.status == "completed"]):
        raise InputError("the plot needs at least one completed trial")
    return trials


def _resolve_setting(optimizer: BayesianOptimizer, fixed: Params | None) -> Params:
    """Return the setting through which a slice passes."""
    params = (optimizer.pareto_front or _get_completed(optimizer))[0].params
    if optimizer.outcomes.num_objectives == 1:
        with suppress(NoFeasibleTrialError):
            params = optimizer.best_params
    return params | (fixed or {})


def _locate_trials(optimizer: BayesianOptimizer, trials: list[Trial], name: str) -> list[float]:
    return [optimizer.space.parameters[name].encode(trial.params[name]) for trial in trials]


def _scatter_trials(axes: Axes, x: Array, y: Array, is_feasible: Mask) -> None:
    axes.plot(x[is_feasible], y[is_feasible], ".", color="C0", label="Trials")
    if (is_infeasible := ~is_feasible & ~np.isnan(y)).any():
        axes.plot(x[is_infeasible], y[is_infeasible], "o", color="0.6", fillstyle="none", label="Infeasible")


def _vary_parameter(
    axes: Axes, axis_name: str, optimizer: BayesianOptimizer, name: str, num_points: int, setting: Params
) -> tuple[Array, list[Params]]:
    """Label an axis with a parameter, and return positions along it, and `setting` at each."""
    if (parameter := optimizer.space.parameters.get(name)) is None:
        raise InputError(f"the parameters are {list(optimizer.space.parameters)}, got {name!r}")
    axis = getattr(axes, f"{axis_name}axis")
    axis.set_label_text(name[:_MAX_LABEL_LENGTH], parse_math=False)
    if isinstance(parameter, CategoricalParameter):
        values = list(parameter.choices)
        axis.set_ticks(range(len(values)), [str(x)[:_MAX_LABEL_LENGTH] for x in values], parse_math=False)
    else:
        arguments = parameter.low, parameter.high, num_points
        grid = np.geomspace(*arguments) if parameter.log else np.linspace(*arguments)
        values = sorted(set(map(parameter.decode, grid.tolist())))
        if parameter.log:
            axes.set(**{f"{axis_name}scale": "log"})
    return np.array([parameter.encode(value) for value in values]), [setting | {name: value} for value in values]
