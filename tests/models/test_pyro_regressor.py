import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

from pai_torch import load_model, save_model
from pai_torch.core.errors import InputError
from pai_torch.core.scores import compute_coverage
from pai_torch.models import BayesianLinearRegression, PyroRegressor

X = np.array([[1.0], [2], [3]])


def run_one_weight(X, y=None):
    pyro.sample("y", dist.Normal(X * pyro.sample("weight", dist.Normal(0.0, 1.0)), 1.0).to_event(2), obs=y)


def test_program_matches_the_closed_form_and_loads_with_the_program(tmp_path):
    model = PyroRegressor(run_one_weight, num_samples=1000, random_state=0).fit(X, 2 * X[:, 0])
    PyroRegressor(run_one_weight, method="laplace").fit(X, -X[:, 0])
    distribution = model.predict_distribution([[1], [10]])
    np.testing.assert_allclose(distribution.mean, [28 / 15, 280 / 15], rtol=0.02)
    np.testing.assert_allclose(distribution.epistemic_variance, [1 / 15, 100 / 15], rtol=0.15)
    save_model(model, tmp_path / "model")
    with pytest.raises(InputError, match="run_one_weight: pass it"):
        load_model(tmp_path / "model")
    np.testing.assert_array_equal(load_model(tmp_path / "model", program=run_one_weight).predict(X), model.predict(X))


def test_count_likelihood_gives_the_negative_binomial_predictive():
    def program(X, y=None):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", len(X)):
            pyro.sample("count", dist.Poisson(rate * X[:, 0]), obs=y)

    distribution = (
        PyroRegressor(program, num_samples=1000, random_state=0).fit(X, [3, 7, 9]).predict_distribution([[2]])
    )
    expected = scipy.stats.nbinom(21, 7 / 9)
    assert float(distribution.variance) == pytest.approx(expected.var(), rel=0.05)
    assert float(distribution.log_prob(4)) == pytest.approx(expected.logpmf(4), abs=0.05)
    assert float(distribution.compute_cdf(5)) == pytest.approx(expected.cdf(5), abs=0.04)
    assert distribution.log_prob(4.5) == -math.inf
    np.testing.assert_array_equal(torch.cat(distribution.compute_interval(0.8)), expected.interval(0.8))


def test_latent_value_of_a_row_is_not_reused_by_index():
    def program(X, y=None):
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, 2.0)), 0.1), obs=y)

    mean, std = PyroRegressor(program, "laplace", random_state=0).fit(X, [5, -5, 5]).predict(X, return_std=True)
    np.testing.assert_allclose([mean, std], [[0] * 3, [2] * 3], atol=0.4)


def test_default_program_ignores_outliers():
    random = np.random.default_rng(0)
    x = random.uniform(size=(2200, 1))
    y = 1000 * x[:, 0] + 50 * random.standard_t(4, 2200)
    y[-3:] = 1e4
    model = PyroRegressor(random_state=0).fit(x[2000:], y[2000:])
    np.testing.assert_allclose(model.predict([[0], [1]]), [0, 1000], atol=25)
    assert compute_coverage(model.predict_distribution(x[:2000]), y[:2000]) == pytest.approx(0.9, abs=0.04)


def test_program_must_observe_the_targets():
    with pytest.raises(InputError, match="observe y, unchanged"):
        PyroRegressor(lambda X, y: run_one_weight(X, y.log()), "laplace").fit(X, [1, 2, 3])


@pytest.mark.parametrize("method", ["hmc", "nuts", "laplace", "svi", "sgld", "sghmc"])
def test_approximate_linear_regression_matches_the_closed_form(method):
    random = np.random.default_rng(0)
    features = random.normal(100, [1, 30], (400, 2))
    y = features @ [3, -0.1] + random.normal(size=400)
    model = BayesianLinearRegression(method=method, random_state=0).fit(features, y)
    actual, expected = (
        x.predict_distribution(features[:20]) for x in (model, BayesianLinearRegression().fit(features, y))
    )
    assert (model.converged_, model.posterior_.method) == (True, method)
    assert ((actual.mean - expected.mean).abs() < 0.15 * expected.epistemic_variance.sqrt()).all()
    np.testing.assert_allclose(actual.epistemic_variance, expected.epistemic_variance, rtol=0.2)
    np.testing.assert_allclose(model.build_exact_model().predict(features[:20]), expected.mean)
