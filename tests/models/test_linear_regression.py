import math
from fractions import Fraction

import numpy as np
import pyro
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st

from pai_torch.core.errors import InputError
from pai_torch.models import BayesianLinearRegression

X, Y = np.array([[1.0, 0], [1, 1], [1, 2]]), np.array([1.0, 2, 2])


def generate_data(num_rows, num_features, seed=0):
    random = np.random.default_rng(seed)
    features = random.normal(3, 1, (num_rows, num_features)) * random.uniform(0.5, 3, num_features)
    return features, 5 + features @ random.normal(size=num_features) + random.normal(size=num_rows)


def test_worked_example():
    model = BayesianLinearRegression(noise_std=0.5, prior_std=2, fit_intercept=False).fit(X, Y)
    distribution = model.predict_distribution([[1, 3]])
    assert model.coef_ == pytest.approx([1.124324, 0.518919], abs=1e-6)
    assert float(distribution.mean) == pytest.approx(2.681081, abs=1e-6)
    assert float(distribution.epistemic_variance) == pytest.approx(0.562162, abs=1e-6)
    assert float(distribution.aleatoric_variance) == 0.25
    assert model.log_marginal_likelihood_ == pytest.approx(-4.915894, abs=1e-6)
    assert model.set_params(prior_mean=[1, -1]).fit(X, Y).coef_ == pytest.approx([1.201802, 0.460661], abs=1e-6)


def test_observation_noise_widens_the_band_and_is_on_the_diagonal_alone():
    model = BayesianLinearRegression(noise_std=0.5, prior_std=2, fit_intercept=False).fit(X, Y)
    distribution = model.predict_distribution([[1, 3], [1, 3]])
    lower, upper = distribution.compute_interval(0.9)
    np.testing.assert_allclose((upper - lower) / 2, 1.644854 * (0.562162 + 0.25) ** 0.5, rtol=1e-6)
    # The standard error of each covariance is 0.004.
    samples = model.sample_function_values([[1, 3], [1, 3]], 40_000, seed=0)
    np.testing.assert_allclose(samples.T.cov(), np.full((2, 2), 0.562162), atol=0.016)


@given(st.integers(1, 12), st.integers(1, 8), st.integers(1, 8), st.booleans(), st.integers(0, 1000))
def test_any_prior_matches_function_space_conditioning(num_rows, num_features, rank, fit_intercept, seed):
    """The flat intercept is the limit of a wide one. The covariance may be singular."""
    (features, y), random = generate_data(num_rows + 3, num_features, seed), np.random.default_rng(seed + 1)
    mean, root = random.normal(size=num_features), random.normal(size=(num_features, rank))
    model = BayesianLinearRegression(mean, None, root @ root.T, 0.7, fit_intercept).fit(features[3:], y[3:])
    kernel = features @ root @ root.T @ features.T + 1e9 * fit_intercept
    covariance = kernel[3:, 3:] + 0.49 * np.eye(num_rows)
    gain, residuals = np.linalg.solve(covariance, kernel[3:, :3]).T, y[3:] - features[3:] @ mean
    distribution = model.predict_distribution(features[:3])
    np.testing.assert_allclose(distribution.mean, features[:3] @ mean + gain @ residuals, atol=1e-3)
    expected = np.diag(kernel[:3, :3] - gain @ kernel[3:, :3])
    np.testing.assert_allclose(distribution.epistemic_variance, expected, rtol=1e-4, atol=1e-5)
    loss = np.linalg.slogdet(2 * np.pi * covariance)[1] + residuals @ np.linalg.solve(covariance, residuals)
    expected = (fit_intercept * np.log(2e9 * np.pi) - loss) / 2
    assert model.log_marginal_likelihood_ == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("known", [{}, {"noise_std": 0.8}, {"prior_std": 0.6}])
def test_free_scales_maximize_the_marginal_likelihood(known):
    features, y = generate_data(30, 4)
    features = features / np.sqrt(np.mean(features**2, 0))

    def compute_loss(log_stds):
        stds = dict(zip(("prior_std", "noise_std"), np.exp(log_stds), strict=True)) | known
        covariance = stds["prior_std"] ** 2 * features @ features.T + stds["noise_std"] ** 2 * np.eye(30)
        return -scipy.stats.multivariate_normal(cov=covariance).logpdf(y)

    model = BayesianLinearRegression(fit_intercept=False, **known).fit(features, y)
    assert model.log_marginal_likelihood_ == pytest.approx(-scipy.optimize.minimize(compute_loss, [1, 0]).fun, abs=1e-6)


def test_flat_prior_equals_ordinary_least_squares():
    features, y = generate_data(20, 3)
    model = BayesianLinearRegression(prior_std=math.inf).fit(features, y)
    expected = sm.OLS(y, sm.add_constant(features)).fit()
    np.testing.assert_allclose(model.coef_covariance_, expected.cov_params()[1:, 1:])
    np.testing.assert_allclose(model.coef_std_, expected.bse[1:])
    np.testing.assert_allclose(model.predict(features, return_std=True)[1], expected.get_prediction().se_obs)


def test_longley_has_twelve_digits():
    """The oracle solves the normal equations in rational arithmetic."""
    data = sm.datasets.longley.load_pandas()
    rows = np.vectorize(lambda x: Fraction(str(x)))(np.column_stack([np.ones(16), data.exog, data.endog]))
    system = rows[:, :-1].T @ rows
    for index, pivot_row in enumerate(system):
        pivot_row /= pivot_row[index]
        system -= np.outer(system[:, index] * (np.arange(7) != index), pivot_row)
    model = BayesianLinearRegression(prior_std=math.inf).fit(data.exog, data.endog)
    np.testing.assert_allclose([model.intercept_, *model.coef_], system[:, -1].astype(float), rtol=1e-12)


def test_epistemic_variance_is_least_at_the_center_and_includes_the_intercept():
    x, grid = np.linspace(100, 110, 21)[:, None], np.linspace(0, 200, 201)[:, None]
    model = BayesianLinearRegression().fit(x, 2 * x[:, 0] + np.random.default_rng(0).normal(size=21))
    variances = model.predict_distribution(grid).epistemic_variance
    assert variances.argmin() == 105
    assert float(variances[105]) == pytest.approx(model.noise_std_**2 / 21)


@given(st.lists(st.integers(1, 29), max_size=5, unique=True), st.sampled_from([None, 2.0, math.inf]), st.booleans())
def test_partial_fit_equals_the_batch_fit(cuts, prior_std, fit_intercept):
    features, y = generate_data(30, 4)
    batch, online = (BayesianLinearRegression(prior_std=prior_std, fit_intercept=fit_intercept) for _ in range(2))
    for rows in np.split(np.arange(30), sorted(cuts)):
        online.partial_fit(features[rows], y[rows])
    np.testing.assert_allclose(online.predict(features, True), batch.fit(features, y).predict(features, True), 1e-6)


def test_rows_in_several_blocks_equal_least_squares():
    features, y = generate_data(30_000, 6)
    model = BayesianLinearRegression(prior_std=1e8, noise_std=1).fit(features, y)
    expected = np.linalg.lstsq(sm.add_constant(features), y)[0]
    np.testing.assert_allclose([model.intercept_, *model.coef_], expected, rtol=1e-9)


@pytest.mark.parametrize(("num_rows", "num_features", "signal"), [(20, 100, 1), (40, 25, 1), (40, 5, 0), (20, 100, 0)])
def test_default_intervals_are_calibrated(num_rows, num_features, signal):
    random, is_covered = np.random.default_rng(0), []
    for _ in range(40):
        features = random.normal(size=(num_rows + 100, num_features))
        y = signal * features @ random.normal(size=num_features) + random.normal(size=len(features))
        model = BayesianLinearRegression().fit(features[100:], y[100:])
        mean, std = model.predict(features[:100], return_std=True)
        is_covered.append(np.abs(mean - y[:100]) < 1.645 * std)
        assert model.coef_std_.min() > 1e-3
    assert 0.83 < np.mean(is_covered) < 0.95


@pytest.mark.parametrize("prior_std", [None, math.inf])
def test_pyro_program_has_the_closed_form_posterior(prior_std):
    features, y = map(torch.from_numpy, generate_data(15, 2))
    model = BayesianLinearRegression(prior_std=prior_std).fit(features, y)

    def trace_program(latent):
        program = pyro.condition(model.model_, {"z": latent[:2], "offset": latent[2]})
        return pyro.poutine.trace(program).get_trace(features, y)

    origin, functional = torch.zeros(3, dtype=torch.float64), torch.autograd.functional
    covariance = -functional.hessian(lambda x: trace_program(x).log_prob_sum(), origin).inverse()
    mode = covariance @ functional.jacobian(lambda x: trace_program(x).log_prob_sum(), origin)
    jacobian = functional.jacobian(lambda x: trace_program(x).nodes["coef"]["value"], origin)
    np.testing.assert_allclose(trace_program(mode).nodes["coef"]["value"], model.coef_)
    np.testing.assert_allclose(trace_program(mode).nodes["intercept"]["value"], model.intercept_)
    np.testing.assert_allclose(jacobian @ covariance @ jacobian.T, model.coef_covariance_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"prior_std": -1}, "prior_std must be positive"),
        ({"prior_mean": [1, 2, 3]}, "prior_mean must be one value or 2"),
        ({"prior_covariance": [[1, 2], [2, 1]]}, "positive semi-definite"),
        ({"prior_covariance": np.eye(2), "prior_std": 1}, "not both"),
        ({"noise_std": 0}, "noise_std must be"),
        ({"method": "magic"}, "method must be"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(InputError, match=message):
        BayesianLinearRegression(**parameters).fit(X, Y)
