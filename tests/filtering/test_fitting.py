import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.filtering import (
    LinearGaussianStateSpaceModel,
    build_autoregressive,
    build_constant_velocity,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
    compute_log_likelihood,
    fit_state_space_model,
    run_kalman_smoother,
)
from pai_torch.inference import infer_posterior


def test_nile_variances(nile):
    fit = fit_state_space_model(build_local_level(), nile)
    assert fit.converged
    assert_allclose([x**2 for x in fit.structural_model.parameters.values()], [15099, 1469.1], rtol=0.01)
    assert fit.log_likelihood >= -632.545626


def test_co2_reaches_the_likelihood_of_statsmodels():
    y = co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
    fit = fit_state_space_model(build_local_linear_trend() + build_seasonal(12), y)
    peer = UnobservedComponents(y, "lltrend", seasonal=12, use_exact_diffuse=True)
    with warnings.catch_warnings(action="ignore"):
        optimum = peer.fit(disp=False).params
    ours = peer.loglikeobs([float(x) ** 2 for x in fit.parameters.values()]).sum()
    assert fit.converged
    assert ours >= peer.loglikeobs(optimum).sum() - 1e-6
    # statsmodels counts a normalizing constant for each of the 13 diffuse states.
    assert_allclose(fit.log_likelihood, ours + 13 * math.log(2 * math.pi) / 2)


def test_composition_matches_statsmodels(nile):
    structure = build_local_linear_trend(30, 2) + build_seasonal(4, 3) + build_seasonal(7.5, 5, num_harmonics=2)
    structure += build_autoregressive(2, [0.5, -0.3], 40)
    assert {"seasonal_std", "seasonal_std_2"} < structure.parameters.keys()
    options = {"seasonal": 4, "freq_seasonal": [{"period": 7.5, "harmonics": 2}], "autoregressive": 2}
    peer = UnobservedComponents(nile, "lltrend", use_exact_diffuse=True, **options)
    expected = peer.smooth([100**2, 30**2, 2**2, 3**2, 5**2, 40**2, 0.5, -0.3])
    result = run_kalman_smoother(structure.build_state_space_model(observation_std=100), nile)
    assert_allclose(result.smoothed_means, expected.smoothed_state.T, atol=1e-5)
    assert_allclose(result.smoothed_covariances, expected.smoothed_state_cov.T, atol=1e-2)


@pytest.mark.parametrize(
    ("structure", "step"),
    [
        (build_local_level(2), 0.3),
        (build_local_linear_trend(1, 0.5), 1),
        (build_local_linear_trend(1, 0.5), 0.3),
        (build_local_level(1) + build_seasonal(6, 0.5, num_harmonics=3), 1),
        (build_constant_velocity(2, 0.7), 0.3),
    ],
)
def test_uneven_times_equal_a_grid_with_gaps(condition_densely, structure, step):
    random = np.random.default_rng(0)
    rows, model = (
        np.append(0, 1 + np.flatnonzero(random.random(29) < 0.75)),
        structure.build_state_space_model([0, step], observation_std=1),
    )
    y = np.full((30, model.observation_size), np.nan)
    y[rows] = random.normal(size=y[rows].shape)
    arguments = {name: x.numpy().reshape(x.shape[-2:]) for name, x in model.export_state().items()}
    expected = condition_densely(arguments, y)
    result = run_kalman_smoother(structure.build_state_space_model(step * rows, observation_std=1), y[rows])
    assert_allclose(result.smoothed_means, expected.means[rows], atol=1e-7)
    assert_allclose(result.smoothed_covariances, expected.covariances[rows], atol=1e-7)


def test_noise_free_autoregression_matches_statsmodels(nile):
    y = (nile - nile.mean()) / 100
    fit = fit_state_space_model(build_autoregressive(2).replace_parameters(observation_std=0), y)
    expected = SARIMAX(y, order=(2, 0, 0)).fit(disp=False)
    assert_allclose(fit.log_likelihood, expected.llf, atol=1e-5)
    assert_allclose(fit.parameters["autoregressive_coefficients"], expected.params[:2], atol=1e-3)


def test_function_of_parameters_reaches_the_closed_form():
    """With a known state of zero, the estimates are the sample mean and covariance of all series."""
    y = np.random.default_rng(0).multivariate_normal([3, -1], [[2, 1], [1, 4]], (4, 20))

    def build_model(initial_mean, observation_covariance):
        zeros = np.zeros((2, 2))
        return LinearGaussianStateSpaceModel(np.eye(2), zeros, np.eye(2), observation_covariance, initial_mean, zeros)

    fit = fit_state_space_model(
        build_model, y, initial_parameters={"initial_mean": [0, 0], "observation_covariance": np.eye(2)}
    )
    assert_allclose(fit.model.initial_mean, y.mean((0, 1)), atol=1e-3)
    assert_allclose(fit.model.observation_covariance, np.cov(y.reshape(-1, 2).T, bias=True), atol=1e-3)


def test_fit_leaves_the_plateau_near_zero_and_reports_an_early_stop(nile):
    fit = fit_state_space_model(build_local_level(), nile, initial_parameters={"level_std": 1e-4})
    assert_allclose(fit.log_likelihood, -632.545625, atol=1e-4)
    with pytest.warns(ConvergenceWarning):
        assert not fit_state_space_model(build_local_level(), nile, max_num_iterations=1).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_state_space_model(build_local_level(), [3, 3, 3, 3]), "two different values"),
        (lambda: fit_state_space_model(build_local_linear_trend(), [1, 2, 4]), "too few"),
        (lambda: fit_state_space_model(build_local_level(), [1, 2, 4], times=[0, 2, 1]), "ascending"),
        (lambda: fit_state_space_model(build_local_level(), [1, 2, 4], times=[0, 1]), "times must have shape"),
        (lambda: fit_state_space_model(build_seasonal(300), np.arange(999)), "limit"),
        (lambda: fit_state_space_model(build_seasonal(2), [1, 2, 4], times=[0, 1, 3]), "1 apart"),
        (lambda: build_local_level().build_state_space_model(observation_std=1), "level_std has no value"),
        (lambda: build_local_level(-1).build_state_space_model(observation_std=1), "level_std must be"),
        (lambda: build_local_level().replace_parameters(slope_std=1), "no parameter slope_std"),
        (lambda: build_autoregressive(1, [1.1], 1).build_state_space_model(observation_std=1), "stationary"),
        (lambda: build_seasonal(52.18), "num_harmonics"),
    ],
)
def test_invalid_request_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_posterior_matches_quadrature(nile):
    def program(y):
        level_std = pyro.sample("level_std", dist.LogNormal(4.0, 1.0))
        model = build_local_level(level_std).build_state_space_model(observation_std=120)
        pyro.sample("y", model.build_distribution(len(y)), obs=y)

    posterior = infer_posterior(program, (nile[:40],), num_chains=64, min_ess=400, seed=0, show_progress=False)
    grid = torch.linspace(0, 7, 200, dtype=torch.float64)
    log_likelihoods = compute_log_likelihood(
        build_local_level(grid.exp()).build_state_space_model(observation_std=120), nile[:40]
    )
    weights = (log_likelihoods - (grid - 4) ** 2 / 2).softmax(0)
    mean, samples = weights @ grid, posterior.samples["level_std"].log()
    std = (weights @ (grid - mean) ** 2).sqrt()
    assert posterior.converged
    assert posterior.method == "hmc"
    assert_allclose([samples.mean(), samples.std()], [mean, std], atol=4 * std / math.sqrt(400))


def test_log_prob_under_vmap_equals_single_evaluations(nile):
    def compute(parameters):
        structure = build_local_level(parameters[0]) + build_autoregressive(1, parameters[1:2], 50)
        return (
            structure.build_state_space_model(observation_std=parameters[2])
            .build_distribution(100)
            .log_prob(torch.tensor(nile))
        )

    parameters = torch.tensor([[30, 0.5, 100], [1, -0.9, 0], [30, 1.5, 100]], dtype=torch.float64)
    values = torch.vmap(compute)(parameters)
    assert_allclose(values[:2], [compute(x) for x in parameters[:2]])
    assert values[2].isnan()


def test_distribution_samples_the_prior(sample_problem, condition_densely):
    arguments, _, controls = sample_problem(0, 4, 2, 1, has_controls=True)
    distribution = LinearGaussianStateSpaceModel(**arguments).build_distribution(4, controls)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        samples = distribution.sample((4000,))[..., 0].numpy()
    prior, design = (
        condition_densely(arguments, np.full((4, 1), np.nan), controls),
        np.kron(np.eye(4), arguments["observation_matrix"]),
    )
    covariance = design @ prior.joint_covariance @ design.T + arguments["observation_covariance"] * np.eye(4)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (samples - design @ prior.means.ravel()).T)
    assert_allclose(whitened @ whitened.T / 4000, np.eye(4), atol=4.5 * math.sqrt(2 / 4000))
    with pytest.raises(InputError, match="diffuse"):
        LinearGaussianStateSpaceModel(1, 1, 1, 1).build_distribution(3).sample()


@pytest.mark.parametrize("seed", range(4))
def test_fit_finds_the_higher_of_two_modes(seed):
    """Either std can explain a cycle that the model lacks. The oracle is a grid over both."""
    random, times = np.random.default_rng(seed), np.arange(400)
    y = random.normal(0, 0.3, 400).cumsum() + 2 * np.sin(2 * np.pi * times / 7) + random.normal(0, 1, 400)
    stds = torch.linspace(0.05, 2.5, 30)
    grid = build_local_level().build_state_space_model(level_std=stds, observation_std=stds[:, None])
    fit = fit_state_space_model(build_local_level(), y)
    assert fit.converged
    assert fit.log_likelihood >= compute_log_likelihood(grid, y).max()
