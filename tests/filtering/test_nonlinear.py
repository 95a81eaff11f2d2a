import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pai_torch.core.errors import ConvergenceWarning, InputError, NonFiniteError
from pai_torch.filtering import (
    LinearGaussianStateSpaceModel,
    NonlinearStateSpaceModel,
    run_extended_filter,
    run_extended_smoother,
    run_kalman_smoother,
    run_particle_filter,
    run_particle_smoother,
    run_unscented_filter,
    run_unscented_smoother,
)
from pai_torch.filtering.nonlinear import NonlinearSystem

MOMENT_NAMES = "filtered_means", "filtered_covariances", "smoothed_means", "smoothed_covariances"


def convert_to_functions(model):
    return NonlinearStateSpaceModel(
        lambda state, control: model.transition_matrix @ state + model.control_matrix @ control,
        model.transition_covariance,
        lambda state: model.observation_matrix @ state,
        model.observation_covariance,
        model.initial_mean,
        model.initial_covariance,
    )


@pytest.mark.parametrize("run_smoother", [run_extended_smoother, run_unscented_smoother])
@pytest.mark.parametrize(
    ("num_steps", "state_size", "size", "noise_rank"), [(12, 3, 2, 1), (9, 2, 3, None), (1, 1, 1, None)]
)
def test_linear_model_equals_kalman_smoother(sample_problem, run_smoother, num_steps, state_size, size, noise_rank):
    arguments, y, controls = sample_problem(0, num_steps, state_size, size, has_controls=True, noise_rank=noise_rank)
    arguments["observation_covariance"] = (
        np.arange(1, num_steps + 1)[:, None, None] * arguments["observation_covariance"]
    )
    model, y = LinearGaussianStateSpaceModel(**arguments), np.stack([y, y[::-1]])
    expected, actual = run_kalman_smoother(model, y, controls), run_smoother(convert_to_functions(model), y, controls)
    for name in (*MOMENT_NAMES, "log_likelihood"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)


def test_particles_approach_kalman_smoother(sample_problem):
    arguments, y, controls = sample_problem(0, 8, 2, 2, has_controls=True)
    arguments["observation_covariance"] *= 8
    model, num_runs = LinearGaussianStateSpaceModel(**arguments), 24
    expected = run_kalman_smoother(model, y, controls)
    actual = run_particle_smoother(
        convert_to_functions(model), np.stack([y] * num_runs), controls, num_particles=1000, num_samples=100, seed=0
    )
    assert actual.samples.shape == (100, num_runs, 8, 2)
    for name in (*MOMENT_NAMES, "log_likelihood"):
        runs = getattr(actual, name)
        standard_errors = runs.std(0) / math.sqrt(num_runs)
        assert standard_errors.max() < 0.1
        assert ((runs.mean(0) - getattr(expected, name)).abs() < 5 * standard_errors).all()


def test_extended_filter_matches_analytic_jacobians():
    def swing(x):
        return torch.stack([x[0] + 0.1 * x[1], x[1] - x[0].sin()])

    y, mean, covariance = np.cos(np.arange(10.0)), np.array([1.0, 0.0]), np.eye(2)
    result = run_extended_filter(
        NonlinearStateSpaceModel(swing, 0.01 * covariance, lambda x: x[0].sin(), 0.1, mean, covariance), y
    )
    for step, value in enumerate(y):
        row = np.array([math.cos(mean[0]), 0])
        gain = covariance @ row / (row @ covariance @ row + 0.1)
        mean, covariance = mean + gain * (value - math.sin(mean[0])), covariance - np.outer(gain, row @ covariance)
        assert_allclose(result.filtered_means[step], mean, atol=1e-12)
        assert_allclose(result.filtered_covariances[step], covariance, atol=1e-12)
        jacobian = np.array([[1, 0.1], [-math.cos(mean[0]), 1]])
        mean, covariance = swing(torch.tensor(mean)).numpy(), jacobian @ covariance @ jacobian.T + 0.01 * np.eye(2)


@pytest.mark.parametrize("alpha", [1.0, 0.01])
def test_unscented_moments_of_a_square_are_exact(alpha):
    model = NonlinearStateSpaceModel(torch.square, 0, lambda x: x, 1, 3, 4)
    result = run_unscented_filter(model, [np.nan, np.nan], alpha=alpha)
    assert_allclose([result.filtered_means[1, 0], result.filtered_covariances[1, 0, 0]], [9 + 4, 4 * 9 * 4 + 2 * 16])


@pytest.mark.parametrize(
    ("run", "options", "tolerance"),
    [
        (run_extended_smoother, {}, 1e-9),
        (run_unscented_smoother, {}, 1e-9),
        (run_particle_smoother, {"num_particles": 20_000, "num_samples": 10_000, "seed": 0}, 0.15),
    ],
)
def test_angles_wrap(run, options, tolerance):
    angles = {"angular_states": [0], "angular_observations": [0], "angle_period": 360}
    result = run(NonlinearStateSpaceModel(lambda x: x, 1, lambda x: x, 4, 179, 4, **angles), [-177], **options)
    assert_allclose([getattr(result, name).item() for name in MOMENT_NAMES], [-179, 2, -179, 2], atol=tolerance)


def test_smoothing_across_the_wrap_equals_smoothing_unwrapped():
    y = 170 + 3 * np.arange(8.0)
    expected = run_kalman_smoother(LinearGaussianStateSpaceModel(1, 9, 1, 4, 170, 4), y).smoothed_means
    angles = {"angular_states": [0], "angular_observations": [0], "angle_period": 360}
    model, wrapped = NonlinearStateSpaceModel(lambda x: x, 9, lambda x: x, 4, 170, 4, **angles), (y + 180) % 360 - 180
    assert_allclose(run_unscented_smoother(model, wrapped).smoothed_means % 360, expected)
    assert_allclose(run_particle_smoother(model, wrapped, seed=0).smoothed_means % 360, expected, atol=0.6)


def test_collapsed_weights_get_more_particles_or_a_warning():
    model, state = NonlinearStateSpaceModel(lambda x: x, 1, lambda x: x, 1e-5, 0, 1), torch.get_rng_state()
    result = run_particle_filter(model, [0.5], seed=0)
    assert result.converged
    assert result.num_particles > 1000
    assert torch.equal(result.filtered_means, run_particle_filter(model, [0.5], seed=0).filtered_means)
    with pytest.warns(ConvergenceWarning, match="num_particles"):
        assert not run_particle_filter(model, [0.5], num_particles=100, seed=0).converged
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"transition_function": lambda x: x[:1]}, InputError, "transition_function must return"),
        ({"transition_function": lambda x: x if x[0] > 0 else -x}, InputError, "no branch"),
        ({"observation_function": lambda x: (x - 99).log()}, NonFiniteError, "observation_function"),
        ({"transition_covariance": np.diag([1, 0])}, InputError, "transition_covariance must be positive definite"),
        ({"initial_covariance": np.eye(3)}, InputError, "initial_covariance"),
        ({"angular_states": [2]}, InputError, "angular_states"),
    ],
)
def test_invalid_model_is_explained(changes, error, message):
    arguments = dict.fromkeys(["transition_covariance", "observation_covariance", "initial_covariance"], np.eye(2))
    arguments |= {"transition_function": torch.sin, "observation_function": torch.sin, "initial_mean": [0, 0]}
    with pytest.raises(error, match=message):
        run_particle_smoother(NonlinearStateSpaceModel(**arguments | changes), np.zeros((3, 2)))


@pytest.mark.parametrize("run_smoother", [run_extended_smoother, run_unscented_smoother])
@pytest.mark.parametrize("kind", ["forgetting", "constant", "restricted domain"])
def test_blocks_equal_the_sequential_run(monkeypatch, run_smoother, kind):
    random, batch_sizes = np.random.default_rng(0), set()
    controls, level = random.normal(size=(2, 301, 1)), np.arange(301.0)
    if kind == "forgetting":
        functions, y = (lambda x, u: 0.5 * x.sin() + u, lambda x: x + 0.2 * x**3), controls + 0.1
    elif kind == "constant":
        functions, y = (lambda x, u: x + 0 * u, torch.tanh), 0.1 * controls
    else:
        # The root is defined near the true state, and not at the initial one.
        functions = lambda x, u: x + 1 + 0 * (x - u + 5).sqrt(), lambda x: x
        controls = y = np.tile(level[:, None], (2, 1, 1))
    y = np.where(random.random(y.shape) < 0.1, np.nan, y) if kind != "restricted domain" else y
    model = NonlinearStateSpaceModel(functions[0], 0.0 if kind == "constant" else 0.1, functions[1], 0.05, 0.0, 1.0)
    observe = NonlinearSystem.observe
    monkeypatch.setattr(NonlinearSystem, "observe", lambda s, x, step: batch_sizes.add(len(x)) or observe(s, x, step))
    actual = run_smoother(model, y, controls)
    assert batch_sizes == {2, 34}
    monkeypatch.setattr("pai_torch.filtering.shooting._MIN_NUM_SWEEPS", math.inf)
    for name, expected in vars(run_smoother(model, y, controls)).items():
        assert_allclose(getattr(actual, name), expected, rtol=1e-7, atol=1e-8, err_msg=name)
