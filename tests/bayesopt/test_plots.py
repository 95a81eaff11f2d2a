import numpy as np
import pytest
from matplotlib.figure import Figure

from pai_torch.bayesopt import BayesianOptimizer, CategoricalParameter, FloatParameter, OutcomeConstraint, minimize
from pai_torch.plotting import optimization
from pai_torch.plotting.files import write_figure

LINE = {"x": FloatParameter(0, 1)}


def get_line(axes, label):
    return next(line for line in axes.lines if line.get_label() == label).get_xydata()


def test_best_so_far_skips_failed_and_infeasible_trials():
    optimizer, axes = BayesianOptimizer(LINE, "maximize", constraints=[OutcomeConstraint("c", upper=0)]), Figure().gca()
    for index, result in enumerate([(9, 1), (2, 0), None, (1, 0), (4, 0)]):
        optimizer.add_trial({"x": index / 5}, result)
    optimization.plot_best_so_far(axes, optimizer)
    np.testing.assert_equal(get_line(axes, "Best observation")[:, 1], [np.nan, 2, 2, 2, 4])


def test_surrogate_follows_the_objective_and_acquisition_peaks_at_the_suggestion():
    optimizer, axes = minimize(lambda x: np.sin(6 * x), LINE, 6, seed=0), Figure().subplots(2)
    optimization.plot_surrogate(axes[0], optimizer, "x")
    optimization.plot_acquisition(axes[1], optimizer, "x")
    x, estimates = get_line(axes[0], "Estimate").T
    assert np.median(np.abs(estimates - np.sin(6 * x))) < 0.1
    assert abs(x[axes[1].lines[0].get_ydata().argmax()] - optimizer.ask().params["x"]) < 0.01


@pytest.mark.parametrize(("direction", "sign", "side"), [("minimize", 1, "above"), ("maximize", -1, "below")])
def test_surrogate_axis_fits_the_good_trials_and_marks_the_outlier(direction, sign, side):
    space = LINE | {"kind": CategoricalParameter(["good", "bad"])}
    optimizer, axes = BayesianOptimizer(space, direction, noisy=False, seed=0), Figure().gca()
    good_values = sign * (0.02 + (np.linspace(0.3, 0.7, 9) - 0.5) ** 2)
    for x, value in zip(np.linspace(0.3, 0.7, 9), good_values, strict=True):
        optimizer.add_trial({"x": x, "kind": "good"}, value)
    optimizer.add_trial({"x": 0.525, "kind": "bad"}, sign * 50)
    optimization.plot_surrogate(axes, optimizer, "x")
    bottom, top = axes.get_ylim()
    assert bottom < good_values.min() < good_values.max() < top < bottom + 1
    assert get_line(axes, f"Trials {side} the range").tolist() == [[0.525, top if sign > 0 else bottom]]


def test_slice_has_its_parameters_on_the_right_axes():
    optimizer, axes = minimize(lambda x, y: x, LINE | {"y": FloatParameter(0, 1)}, 10, seed=0), Figure().gca()
    optimization.plot_slice(axes, optimizer, "x", "y")
    np.testing.assert_allclose(axes.collections[0].get_array(), np.tile(np.linspace(0, 1, 40), (40, 1)), atol=0.15)


def test_pareto_figure_keeps_users_text(tmp_path):
    space = {"$a^$": CategoricalParameter(["$_$", "b"]), "$\\x$": CategoricalParameter([1, 2])}
    optimizer = BayesianOptimizer(space, {"$^$": "minimize", "yield": "maximize"}, seed=0)
    for result in [(1, 2), (2, 4), (3, 3)]:
        optimizer.tell(optimizer.ask(), result)
    write_figure(figure := optimization.build_optimization_figure(optimizer), tmp_path / "figure.png")
    assert get_line(figure.axes[0], "Pareto front").tolist() == [[1, 2], [2, 4]]
