import math

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.filtering import (
    LinearGaussianStateSpaceModel,
    OnlineKalmanFilter,
    compute_log_likelihood,
    forecast_series,
    run_kalman_filter,
    run_kalman_smoother,
    sample_trajectories,
    solvers,
)
from pai_torch.filtering.gradient import evaluate_likelihood

Model = LinearGaussianStateSpaceModel
TREND = [[1.0, 1.0], [0.0, 1.0]]


@pytest.fixture(params=["stepwise", "blocks", "one_block"], scope="module")
def solver(request):
    """Make short series take each solver in turn."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "stepwise":
            patch.setattr(solvers, "_MAX_NUM_STEPWISE_STEPS", 0)
            patch.setattr(solvers, "_MIN_NUM_BLOCKS", 2 if request.param == "blocks" else math.inf)
        yield


def filter_online(model, y, controls=None):
    online = OnlineKalmanFilter(model)
    states = [online.update(online.initial_state, y[0])]
    for step in range(1, len(y)):
        states.append(
            online.update(online.predict(states[-1], None if controls is None else controls[step - 1]), y[step])
        )
    return states


def assert_matches(result, expected, tolerance=1e-8):
    assert_allclose(result.smoothed_means, expected.means, atol=tolerance, rtol=tolerance)
    assert_allclose(result.smoothed_covariances, expected.covariances, atol=tolerance, rtol=tolerance)
    assert_allclose(result.log_likelihood, expected.log_likelihood, atol=tolerance, rtol=tolerance)


@given(
    shape=st.tuples(st.integers(0, 999), st.integers(1, 30), st.sampled_from([1, 2, 3, 8]), st.integers(1, 3)),
    is_varying=st.booleans(),
    has_controls=st.booleans(),
    noise_rank=st.sampled_from([None, 1]),
)
def test_matches_dense_gaussian(solver, sample_problem, condition_densely, shape, is_varying, has_controls, noise_rank):
    arguments, y, controls = sample_problem(
        *shape, is_varying=is_varying, has_controls=has_controls, noise_rank=noise_rank
    )
    result = run_kalman_smoother(Model(**arguments), y, controls)
    assert_matches(result, condition_densely(arguments, y, controls))
    assert torch.equal(result.smoothed_covariances, result.smoothed_covariances.mT)
    step = len(y) // 2
    for first_hidden, kind in ((step + 1, "filtered"), (step, "predicted")):
        expected = condition_densely(
            arguments, np.where(np.arange(len(y))[:, None] < first_hidden, y, np.nan), controls
        )
        assert_allclose(getattr(result, f"{kind}_means")[step], expected.means[step], atol=1e-8)
        assert_allclose(getattr(result, f"{kind}_covariances")[step], expected.covariances[step], atol=1e-8)


@given(seed=st.integers(0, 999), size=st.integers(1, 2), diffuse=st.sets(st.integers(0, 2), min_size=1))
def test_diffuse_start_matches_least_squares_and_online_steps(
    solver, sample_problem, condition_densely, seed, size, diffuse
):
    arguments, y, controls = sample_problem(seed, 21, 3, size, is_varying=True, has_controls=True)
    arguments["initial_covariance"][list(diffuse), list(diffuse)] = np.inf
    model = Model(**arguments)
    result, states = run_kalman_smoother(model, y, controls), filter_online(model, y, controls)
    assert_matches(result, condition_densely(arguments, y, controls), 1e-7)
    assert_allclose(result.log_likelihood, states[-1].log_likelihood)
    covariances = np.array([state.covariance for state in states])
    is_known = np.isfinite(covariances.diagonal(0, 1, 2))
    is_defined = (is_known[:, None] & is_known[..., None]) | np.eye(3, dtype=bool)
    assert_allclose(result.filtered_covariances[is_defined], covariances[is_defined], rtol=1e-6, atol=1e-8)
    assert_allclose(result.filtered_means[is_known], np.array([x.mean for x in states])[is_known], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("state_size", "size"), [(2, 1), (4, 2), (13, 3), (30, 2)])
def test_long_series_matches_statsmodels(sample_problem, state_size, size):
    arguments, y, _ = sample_problem(0, 1503, state_size, size)
    names = {"transition": "transition_matrix", "state_cov": "transition_covariance"}
    names |= {"design": "observation_matrix", "obs_cov": "observation_covariance"}
    peer = KalmanSmoother(size, state_size, selection=np.eye(state_size), **{k: arguments[v] for k, v in names.items()})
    peer.bind(y.copy())
    peer.initialize_known(arguments["initial_mean"], arguments["initial_covariance"])
    expected, result = peer.smooth(), run_kalman_smoother(Model(**arguments), y)
    assert_allclose(result.smoothed_means, expected.smoothed_state.T, atol=1e-7)
    assert_allclose(result.smoothed_covariances, expected.smoothed_state_cov.T, atol=1e-7)
    assert_allclose(result.filtered_covariances, expected.filtered_state_cov.T, atol=1e-7)
    assert_allclose(result.log_likelihood, expected.llf_obs.sum())


def test_batch_axes_of_model_and_data_broadcast(solver, sample_problem, condition_densely):
    arguments, _, controls = sample_problem(0, 13, 2, 2, has_controls=True)
    y = np.array([sample_problem(seed, 13, 2, 2)[1] for seed in range(3)])
    scales = np.array([1.0, 5.0])
    noise = scales.reshape(2, 1, 1, 1, 1) * arguments["transition_covariance"]
    result = run_kalman_smoother(Model(**arguments | {"transition_covariance": noise}), y, controls[:-1])
    for row, column in np.ndindex(2, 3):
        expected = condition_densely(arguments | {"transition_covariance": noise[row, 0, 0]}, y[column], controls)
        assert_allclose(result.smoothed_means[row, column], expected.means, atol=1e-9)
        assert_allclose(result.log_likelihood[row, column], expected.log_likelihood)


@pytest.mark.parametrize("initial_variance", [1.0, np.inf])
def test_series_with_equal_gaps_match_dense_gaussian(solver, sample_problem, condition_densely, initial_variance):
    arguments, y, controls = sample_problem(0, 17, 2, 2, has_controls=True)
    arguments["initial_covariance"][0, 0] += initial_variance
    y, controls = np.stack([y, y**2, 1 - y]), np.stack([controls, -controls, 2 * controls])
    result = run_kalman_smoother(Model(**arguments), y, controls)
    for index in range(3):
        expected = condition_densely(arguments, y[index], controls[index])
        assert_allclose(result.smoothed_means[index], expected.means, atol=1e-8)
        assert_allclose(result.smoothed_covariances[index], expected.covariances, atol=1e-8)
        assert_allclose(result.filtered_means[index, -1], expected.means[-1], atol=1e-8)
        assert_allclose(result.log_likelihood[index], expected.log_likelihood)


def test_state_that_is_never_observed_stays_diffuse(solver):
    random = np.random.default_rng(0)
    design, y = random.normal(size=(20, 1, 3)) * [0, 1, 1], random.normal(size=20)
    model = Model(np.eye(3), np.zeros((3, 3)), design, 1)
    result, state = run_kalman_filter(model, y), filter_online(model, y)[-1]
    for mean, covariance in (
        (result.filtered_means[-1], result.filtered_covariances[-1]),
        (state.mean, state.covariance),
    ):
        assert covariance[0, 0] == np.inf
        assert_allclose(mean[1:], np.linalg.lstsq(design[:, 0, 1:], y)[0])


def test_nile_figures(solver, nile):
    result = run_kalman_smoother(Model(1, 1469.1, 1, 15099), nile)
    actual = result.log_likelihood, result.filtered_means[-1], result.filtered_covariances[-1], result.smoothed_means[0]
    assert_allclose([x.item() for x in actual], [-632.545625, 798.370293, 4032.157942, 1111.668319], atol=1e-6, rtol=0)
    assert result.standardized_innovations[0].isnan()
    assert_allclose(result.standardized_innovations[1], (nile[1] - nile[0]) / math.sqrt(2 * 15099 + 1469.1))


def test_observed_half_of_a_row_counts(solver):
    result = run_kalman_filter(Model(1, 0, [[1], [1]], np.eye(2), 0, 1), [[2, np.nan]])
    actual = result.filtered_means, result.filtered_covariances, result.log_likelihood
    assert_allclose([x.item() for x in actual], [1, 0.5, -2.265512], atol=1e-6)


def test_control_drives_the_following_step(solver):
    result = run_kalman_smoother(Model(1, 1, 1, 1, 0, 1, control_matrix=1), [0, 10], controls=[10, 0])
    assert_allclose(result.smoothed_means.flatten(), [0, 10], atol=1e-12)
    assert_allclose(result.smoothed_covariances.flatten(), [0.4, 0.6])


def test_varying_noise_in_one_call_or_online(solver):
    result = run_kalman_filter(Model(1, 0, 1, [[[1]], [[4]]], 0, 1), [1, 2])
    online = OnlineKalmanFilter(Model(1, 0, 1, 1, 0, 1))
    state = online.update(online.predict(online.update(online.initial_state, 1)), 2, observation_covariance=4)
    for moments in ((result.filtered_means[-1], result.filtered_covariances[-1]), (state.mean, state.covariance)):
        assert_allclose([x.item() for x in moments], [2 / 3, 4 / 9])


def smooth_precisely(noise, observation_variance, initial_variance, y):
    """The textbook filter and smoother of a linear trend, with 60 digits."""
    with mpmath.workdps(60):
        transition, filtered = mpmath.matrix(TREND), []
        mean, covariance = mpmath.zeros(2, 1), initial_variance * mpmath.eye(2)
        for value in y:
            if not np.isnan(value):
                gain = covariance[:, 0] / (covariance[0, 0] + observation_variance)
                mean, covariance = mean + gain * (float(value) - mean[0]), covariance - gain * covariance[0, :]
            filtered.append((mean, covariance))
            mean, covariance = transition * mean, transition * covariance * transition.T + mpmath.diag(noise)
        smoothed = [filtered[-1]]
        for mean, covariance in reversed(filtered[:-1]):
            predicted = transition * covariance * transition.T + mpmath.diag(noise)
            gain, later = covariance * transition.T * predicted**-1, smoothed[0]
            smoothed.insert(
                0, (mean + gain * (later[0] - transition * mean), covariance + gain * (later[1] - predicted) * gain.T)
            )
        return [[np.array([x[i].tolist() for x in states], float) for i in (0, 1)] for states in (filtered, smoothed)]


@pytest.mark.parametrize(
    ("noise", "initial_variance", "gap"),
    [([0, 0], 1e12, 0), ([0, 1], 1e12, 0), ([1, 1e-4], 1e12, 3), ([1e10, 0], 1.0, 0), ([0, 1], 1.0, 400)],
)
def test_extreme_scales_match_high_precision(solver, noise, initial_variance, gap):
    y = np.insert(np.arange(20) + 1e-3 * np.random.default_rng(0).normal(size=20), 1, [np.nan] * gap)
    model = Model(TREND, np.diag(noise), [1, 0], 1e-6, None, initial_variance * np.eye(2))
    result, states = run_kalman_smoother(model, y), filter_online(model, y)
    filtered, smoothed = smooth_precisely(noise, 1e-6, initial_variance, y)
    for means, covariances, expected in (
        (result.filtered_means.numpy(), result.filtered_covariances.numpy(), filtered),
        (result.smoothed_means.numpy(), result.smoothed_covariances.numpy(), smoothed),
        (np.array([x.mean for x in states]), np.array([x.covariance for x in states]), filtered),
    ):
        stds = np.sqrt(expected[1].diagonal(0, 1, 2))[..., None]
        assert np.abs((means[..., None] - expected[0]) / stds).max() < 1e-5
        assert np.abs((covariances - expected[1]) / stds / stds.mT).max() < 1e-5
        assert np.linalg.eigvalsh(covariances / stds / stds.mT).min() > -1e-12
        assert_allclose(covariances, covariances.mT, rtol=1e-14)


@pytest.mark.parametrize("initial_covariance", [np.eye(2), np.diag([np.inf, np.inf])])
def test_noise_free_observations_are_interpolated(solver, condition_densely, initial_covariance):
    y = np.sin(np.arange(40.0))
    y[[5, 6, 20]] = np.nan
    result = run_kalman_smoother(Model(TREND, np.diag([0, 1]), [1, 0], 0, None, initial_covariance), y)
    assert_allclose(result.smoothed_means[~np.isnan(y), 0], y[~np.isnan(y)], atol=1e-9)
    # The second differences are independent, so one missing value has the precision 1 + 4 + 1.
    assert_allclose(result.smoothed_covariances[20, 0, 0], 1 / 6)
    assert result.smoothed_covariances.diagonal(0, 1, 2).min() >= 0


def test_undetermined_states_have_infinite_variance_and_their_sum_does_not(solver, nile):
    both = run_kalman_smoother(Model(np.eye(2), np.diag([1000, 469.1]), [1, 1], 15099), nile)
    single = run_kalman_smoother(Model(1, 1469.1, 1, 15099), nile)
    assert both.smoothed_covariances.diagonal(0, 1, 2).isinf().all()
    assert_allclose(both.smoothed_signal.covariances, single.smoothed_covariances)
    assert_allclose(both.standardized_innovations, single.standardized_innovations)
    assert_allclose(both.log_likelihood, single.log_likelihood - math.log(2) / 2)
    empty = run_kalman_smoother(Model(1, 1, 1, 1), [np.nan] * 9)
    assert empty.smoothed_covariances.isposinf().all()
    assert empty.log_likelihood == 0
    with pytest.raises(InputError, match="undetermined"):
        sample_trajectories(Model(1, 1, 1, 1), [np.nan])


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e11)])
def test_results_do_not_depend_on_units(solver, nile, scale, offset):
    expected, actual = (
        run_kalman_smoother(
            Model(TREND, factor**2 * np.diag([1400, 3]), [1, 0], factor**2 * 15000), factor * nile + shift
        )
        for factor, shift in ((1, 0), (scale, offset))
    )
    assert_allclose((actual.smoothed_means[:, 0] - offset) / scale, expected.smoothed_means[:, 0], atol=1e-3)
    assert_allclose(actual.smoothed_covariances / scale**2, expected.smoothed_covariances)
    assert_allclose(actual.log_likelihood + 98 * math.log(scale), expected.log_likelihood, atol=1e-4)


@pytest.mark.parametrize("initial_scale", [1.0, 1e5, math.inf])
def test_gradients_match_finite_differences(sample_problem, generator, initial_scale):
    arguments, y, controls = sample_problem(1, 18, 2, 2, has_controls=True)

    def compute(*values):
        matrices = {
            name: x @ x.mT if name.endswith("covariance") else x for name, x in zip(arguments, values, strict=True)
        }
        matrices["initial_covariance"] = matrices["initial_covariance"] + torch.tensor([initial_scale, 0]).diag()
        return run_kalman_filter(Model(**matrices), y, controls).log_likelihood

    values = [torch.tensor(x, requires_grad=True) for x in arguments.values()]
    for value, gradient in zip(values, torch.autograd.grad(compute(*values), values), strict=True):
        step = 1e-5 * torch.randn(value.shape, dtype=torch.float64, generator=generator)
        upper, lower = (
            compute(*(x.detach() + sign * step if x is value else x.detach() for x in values)) for sign in (1, -1)
        )
        assert_allclose((gradient * step).sum(), (upper - lower) / 2, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("initial_scale", [0, 1e9, np.inf])
@pytest.mark.parametrize(("is_varying", "num_series"), [(False, 1), (True, 1), (False, 3)])
def test_adjoint_gradients_match_autograd(solver, sample_problem, initial_scale, is_varying, num_series):
    arguments, y, controls = sample_problem(4, 40, 3, 2, is_varying=is_varying, has_controls=True, noise_rank=2)
    arguments["initial_covariance"] += np.diag([initial_scale, 0, 0])
    y = y + np.arange(num_series)[:, None, None]
    values = [torch.tensor(x, requires_grad=True) for x in (*arguments.values(), y, controls)]
    model, weights = Model(*values[:-2]), torch.arange(1.0, num_series + 1)
    actual = evaluate_likelihood(model, *values[-2:], "cpu").log_likelihood
    expected = compute_log_likelihood(model, *values[-2:])
    assert_allclose(actual.detach(), expected.detach())
    gradients = (torch.autograd.grad((weights * x).sum(), values, retain_graph=True) for x in (actual, expected))
    for name, *pair in zip([*arguments, "observations", "controls"], *gradients, strict=True):
        # Only the symmetric part of a covariance's gradient is defined.
        assert_allclose(*(x + x.mT if name.endswith("covariance") else x for x in pair), 1e-6, 1e-9, err_msg=name)


def test_forecast_matches_dense_gaussian(sample_problem, condition_densely):
    arguments, y, controls = sample_problem(2, 15, 3, 2, has_controls=True)
    y[10:] = np.nan
    expected, design = condition_densely(arguments, y, controls), arguments["observation_matrix"]
    forecast = forecast_series(Model(**arguments), y[:10], 5, controls)
    assert_allclose(forecast.state_means, expected.means[10:])
    covariances = design @ expected.covariances[10:] @ design.T + arguments["observation_covariance"]
    assert_allclose(forecast.signal.distribution.mean, (expected.means[10:] @ design.T).ravel())
    assert_allclose(forecast.signal.distribution.variance, covariances.diagonal(0, 1, 2).ravel())


@pytest.mark.parametrize("is_diffuse", [False, True])
def test_trajectories_have_the_joint_posterior(solver, sample_problem, condition_densely, is_diffuse):
    arguments, y, controls = sample_problem(3, 9, 2, 2, has_controls=True, noise_rank=1)
    arguments["initial_covariance"][0, 0] += np.inf if is_diffuse else 0
    expected, num_samples = condition_densely(arguments, y, controls), 4000
    samples = sample_trajectories(Model(**arguments), y, num_samples, controls, seed=0).flatten(1).numpy()
    stds = np.sqrt(expected.joint_covariance.diagonal())
    assert np.abs((samples.mean(0) - expected.means.ravel()) / stds).max() < 4.5 / math.sqrt(num_samples)
    errors = (np.cov(samples.T) - expected.joint_covariance) / np.outer(stds, stds)
    assert np.abs(errors).max() < 4.5 * math.sqrt(2 / num_samples)


def test_constant_state_equals_linear_regression():
    from pai_torch.models import BayesianLinearRegression

    random = np.random.default_rng(0)
    X, y = random.normal(size=(40, 3)), random.normal(size=40)
    expected = BayesianLinearRegression(prior_std=2.0, noise_std=0.5, fit_intercept=False).fit(X, y)
    result = run_kalman_filter(Model(np.eye(3), np.zeros((3, 3)), X[:, None], 0.25, None, 4 * np.eye(3)), y)
    assert_allclose(result.filtered_means[-1], expected.coef_)
    assert_allclose(result.filtered_covariances[-1], expected.coef_covariance_)
    assert_allclose(result.log_likelihood, expected.log_marginal_likelihood_)


def test_random_walk_at_uneven_times_equals_brownian_gp():
    from pai_torch.models import GPRegressor
    from pai_torch.models.kernels import BrownianKernel

    random = np.random.default_rng(0)
    times, y = np.sort(random.uniform(0.1, 5, 30)), random.normal(size=30)
    gp = GPRegressor(kernel=BrownianKernel(), noise_std=0.5, fit_hyperparameters=False, standardize=False)
    expected = gp.fit(times[:, None], y).predict_distribution(times[:, None])
    actual = run_kalman_smoother(Model(1, np.diff(times)[:, None, None], 1, 0.25, 0, times[0]), y).smoothed_signal
    assert_allclose(actual.distribution.mean, expected.mean, atol=1e-7)
    assert_allclose(actual.distribution.epistemic_variance, expected.epistemic_variance, atol=1e-7)


def test_missing_values_in_every_container_are_skipped():
    model = Model(1, 1, 1, 1)
    expected = compute_log_likelihood(model, [1, np.nan, 4])
    for y in ([1, None, 4], pd.Series([1, None, 4], dtype="Int64"), np.ma.masked_equal([1, -9, 4], -9)):
        assert compute_log_likelihood(model, y) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transition_matrix", np.ones((2, 3))),
        ("transition_matrix", np.full((2, 2), np.nan)),
        ("transition_matrix", np.ones((3, 2, 2))),
        ("transition_covariance", [[1, 2], [2, 1]]),
        ("transition_covariance", [[1, 0.5], [0, 1]]),
        ("transition_covariance", [1, 1]),
        ("observation_matrix", np.ones((1, 3))),
        ("observation_covariance", -1e-12),
        ("observation_covariance", np.ones((5, 1, 1))),
        ("initial_mean", [1, 2, 3]),
        ("initial_covariance", np.eye(3)),
        ("initial_covariance", [[np.inf, 0], [0, -1]]),
        ("initial_covariance", np.full((2, 2), np.nan)),
        ("control_matrix", np.ones((2, 1))),
        ("observations", np.ones((6, 2))),
        ("observations", []),
        ("observations", [1, np.inf]),
        ("observations", ["a", "b"]),
    ],
)
def test_invalid_argument_is_named(sample_problem, name, value):
    arguments, y, _ = sample_problem(0, 6, 2, 1)
    arguments = arguments | {"observations": y, name: value}
    y = arguments.pop("observations")
    with pytest.raises(InputError, match=name):
        run_kalman_smoother(Model(**arguments), y)


def test_observation_without_variance_is_an_error(solver):
    model = Model(1, 0, 1, 0, 0, 1)
    with pytest.raises(NonFiniteError, match="observation_covariance"):
        run_kalman_filter(model, [1.0, 2.0])
    with pytest.raises(NonFiniteError, match="observation_covariance"):
        filter_online(model, [1.0, 2.0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu(sample_problem):
    arguments, y, controls = sample_problem(0, 3000, 4, 2, has_controls=True)
    model = Model(**arguments | {"initial_covariance": None})
    expected = run_kalman_smoother(model, y, controls, device="cpu")
    actual = run_kalman_smoother(model, torch.tensor(y).cuda(), controls, device="cuda")
    assert actual.smoothed_means.is_cuda
    for name in ("smoothed_means", "smoothed_covariances", "filtered_covariances", "log_likelihood"):
        assert_allclose(getattr(actual, name).cpu(), getattr(expected, name), atol=1e-7)
    assert sample_trajectories(model, y, 2, controls, seed=0, device="cuda").shape == (2, 3000, 4)
