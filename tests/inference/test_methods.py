"""Each method against closed forms and numerical integration."""

import contextlib
import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

from pai_torch.inference import METHODS, ConvergenceWarning, infer_posterior, methods, sample_prior_predictive

pytestmark = pytest.mark.filterwarnings("error::pai_torch.inference.ConvergenceWarning")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def infer(program, *arguments, method="hmc", **options):
    defaults = {"min_ess": 200, "num_chains": 2, "num_samples": 300} if method == "nuts" else {}
    return infer_posterior(program, arguments, method=method, seed=0, **defaults | options)


def assert_moments(posterior, name, mean, std):
    """The tolerance is four Monte Carlo standard errors."""
    samples, diagnostics = posterior.samples[name].flatten(0, 1).double().numpy(), posterior.diagnostics
    error = 4 / min(diagnostics.ess_bulk or 2000, diagnostics.ess_tail or 2000) ** 0.5
    np.testing.assert_allclose((samples.mean(0) - mean) / std, 0, atol=error)
    np.testing.assert_allclose(samples.std(0), std, rtol=error)


def compute_grid_moments(grid, log_density):
    weights = scipy.special.softmax(log_density)
    mean = (weights * grid).sum()
    return mean, (weights * (grid - mean) ** 2).sum() ** 0.5


def build_regression(num_rows, batch_size=None):
    """Return a program, its arguments, and its exact posterior, whose scales differ 1,000 times and correlate."""
    random = np.random.default_rng(0)
    X = np.column_stack([np.ones(num_rows), 1000 * random.normal(3, 1, num_rows)])
    y = X @ [1, 0.002] + random.normal(size=num_rows)

    def program(X, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 3.0).to_event(1))
        with pyro.plate("rows", len(X), subsample_size=batch_size) as rows:
            pyro.sample("y", dist.Normal(X[rows] @ weights, 1.0), obs=y[rows])

    covariance = np.linalg.inv(X.T @ X + np.eye(2) / 9)
    return program, (X, y), covariance @ X.T @ y, covariance


@pytest.mark.parametrize(("method", "batch_size"), [*itertools.product(METHODS, [64]), ("svi", None), ("sgld", None)])
def test_linear_regression_matches_the_closed_form(method, batch_size):
    program, arguments, mean, covariance = build_regression(500, batch_size)
    posterior = infer(program, *arguments, method=method)
    assert posterior.method == method
    assert_moments(posterior, "weights", mean, np.diag(covariance) ** 0.5)


def test_mean_field_has_the_conditional_variances_and_reports_the_misfit():
    program, arguments, mean, covariance = build_regression(500)
    with pytest.warns(ConvergenceWarning, match="Pareto k"):
        posterior = infer(program, *arguments, method="svi", guide="mean_field")
    assert_moments(posterior, "weights", mean, np.diag(np.linalg.inv(covariance)) ** -0.5)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@pytest.mark.parametrize("has_plate", [False, True])
def test_column_of_observations_does_not_broadcast(shape, has_plate):
    def program(x, y):
        mean = x * pyro.sample("weight", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3) if has_plate else contextlib.nullcontext():
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x = torch.tensor([1.0, 2, 3])
    assert_moments(infer(program, x, 2 * x.view(shape), method="laplace"), "weight", 28 / 15, 15**-0.5)


@pytest.mark.parametrize("method", ["hmc", "nuts", "sghmc"])
def test_support_that_depends_on_a_latent_value(method):
    def program():
        bound = pyro.sample("bound", dist.Uniform(1.0, 4.0))
        pyro.sample("y", dist.Normal(pyro.sample("inner", dist.Uniform(0.0, bound)), 0.5), obs=torch.tensor(2.5))

    bound, inner = np.meshgrid(np.linspace(1, 4, 600), np.linspace(0, 4, 800))
    log_density = np.where(inner < bound, -np.log(bound) - 2 * (inner - 2.5) ** 2, -np.inf)
    posterior = infer(program, method=method)
    assert_moments(posterior, "bound", *compute_grid_moments(bound, log_density))
    assert_moments(posterior, "inner", *compute_grid_moments(inner, log_density))


@pytest.mark.parametrize("method", ["hmc", "svi", "sgld"])
def test_constrained_supports_match_conjugate_posteriors(method):
    def program(counts, labels):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Poisson(rate), obs=counts)
        pyro.sample("labels", dist.Categorical(shares), obs=labels)

    posterior = infer(program, np.array([20, 31, 27]), np.repeat([0, 1, 2], [30, 50, 70]), method=method)
    assert_moments(posterior, "rate", 20, 80**0.5 / 4)
    expected = scipy.stats.dirichlet([31, 51, 71])
    assert_moments(posterior, "shares", expected.mean(), expected.var() ** 0.5)
    assert posterior.sample_predictive(num_samples=3)["counts"].shape[1:] == (3, 3)


@pytest.mark.parametrize("method", ["hmc", "laplace", "svi", "sghmc"])
@pytest.mark.parametrize("style", ["handler", "distribution", "obs_mask"])
def test_masked_observations_are_left_out(method, style):
    def program(y):
        distribution, mask = dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), ~y.isnan()
        with pyro.plate("rows", 3), pyro.poutine.mask(mask=mask if style == "handler" else True):
            distribution = distribution.mask(mask) if style == "distribution" else distribution
            pyro.sample("y", distribution, obs=y, obs_mask=mask if style == "obs_mask" else None)

    assert_moments(infer(program, np.array([1, np.nan, 5]), method=method), "mean", 2, 3**-0.5)


def test_local_latent_values_are_subsampled():
    def program(y):
        with pyro.plate("rows", 6, subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    assert_moments(infer(program, np.arange(6.0), method="svi"), "z", np.arange(6) / 2, 0.5**0.5)


def test_control_flow_on_a_continuous_value_takes_the_slower_path():
    def program():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(3 * x if x > 0 else x, 1.0), obs=torch.tensor(0.5))

    grid, posterior = np.linspace(-6, 6, 2000), infer(program, min_ess=200, num_chains=2, num_samples=300)
    assert posterior.method == "nuts"
    assert_moments(
        posterior, "x", *compute_grid_moments(grid, -(grid**2 + (np.maximum(grid, 3 * grid) - 0.5) ** 2) / 2)
    )


def test_control_flow_on_a_discrete_value():
    def program():
        scale = 3.0 if pyro.sample("is_wide", dist.Bernoulli(0.3)) else 1.0
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), scale), obs=torch.tensor(2.0))

    weights = np.array([0.7, 0.3]) * scipy.stats.norm.pdf(2, 0, np.sqrt([2, 10]))
    probability = weights[1] / weights.sum()
    assert_moments(infer(program, method="nuts"), "is_wide", probability, (probability * (1 - probability)) ** 0.5)


def test_discrete_sites_in_a_plate_are_enumerated():
    y = np.array([-0.3, 0.2, 1.5, 2.4, 2.9, 3.3])

    def program(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Normal(3 * pyro.sample("z", dist.Bernoulli(share)), 1.0), obs=y)

    grid = np.linspace(1e-4, 1 - 1e-4, 1000)
    joint = np.stack([np.outer(1 - grid, scipy.stats.norm.pdf(y)), np.outer(grid, scipy.stats.norm.pdf(y - 3))])
    log_density = np.log(grid * (1 - grid)) + np.log(joint.sum(0)).sum(1)
    posterior = infer(program, y, method="nuts", min_ess=100, num_samples=200)
    assert_moments(posterior, "share", *compute_grid_moments(grid, log_density))
    expected = scipy.special.softmax(log_density) @ (joint[1] / joint.sum(0))
    np.testing.assert_allclose(posterior.samples["z"].mean((0, 1)), expected, atol=0.1)


def test_program_with_discrete_sites_alone():
    def program():
        pyro.sample("test", dist.Bernoulli(0.1 + 0.8 * pyro.sample("ill", dist.Bernoulli(0.1))), obs=torch.tensor(1.0))

    assert_moments(infer(program, num_samples=2000), "ill", 0.5, 0.5)


@pytest.mark.parametrize(("center", "scale"), [(1e6, 1e4), (0.0, 1e-6)])
def test_posterior_far_from_the_starting_points(center, scale):
    y = center + scale * np.random.default_rng(0).normal(size=30)

    def program(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1e8))
        pyro.sample("y", dist.Normal(mean, pyro.sample("log_std", dist.Normal(0.0, 100.0)).exp()), obs=y)

    assert_moments(infer(program, y), "mean", y.mean(), scipy.stats.sem(y) * (29 / 27) ** 0.5)


def test_simulation_based_calibration():
    """A plate holds 150 independent problems, which also exercises the diagonal metric."""

    def program(y=None):
        with pyro.plate("problems", 150):
            mean, std = pyro.sample("mean", dist.Normal(0.0, 1.0)), pyro.sample("std", dist.LogNormal(0.0, 0.3))
            with pyro.plate("rows", 5):
                pyro.sample("y", dist.Normal(mean, std), obs=y)

    truth = sample_prior_predictive(program, num_samples=1, seed=0)
    samples = infer(program, truth["y"][0]).samples
    for name in ("mean", "std"):
        assert scipy.stats.kstest((samples[name] < truth[name]).double().mean((0, 1)), "uniform").pvalue > 0.01


def test_centered_funnel_is_not_called_converged(monkeypatch):
    def program():
        log_variance = pyro.sample("log_variance", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(torch.zeros(9), (log_variance / 2).exp()).to_event(1))

    monkeypatch.setattr(methods, "_MAX_NUM_GRADIENTS", 500)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        posterior = infer(program)
    assert not posterior.converged
    assert posterior.num_divergences == posterior.is_divergent.sum() > 0


def test_separated_modes_are_not_called_converged(monkeypatch):
    def program():
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 3.0)) ** 2, 0.1), obs=torch.tensor(4.0))

    monkeypatch.setattr(methods, "_MAX_NUM_GRADIENTS", 500)
    with pytest.warns(ConvergenceWarning, match="chains disagree"):
        assert infer(program).diagnostics.nested_r_hat > 1.1


@pytest.mark.parametrize("method", ["hmc", "laplace", "svi"])
def test_improper_posterior_is_not_called_converged(method, monkeypatch):
    def program():
        pair = pyro.sample("pair", dist.Normal(torch.zeros(2), 1.0).to_event(1).mask(False))
        pyro.sample("y", dist.Normal(pair[0], 1.0), obs=torch.tensor(1.0))

    monkeypatch.setattr(methods, "_MAX_NUM_GRADIENTS", 500)
    with pytest.warns(ConvergenceWarning):
        assert not infer(program, method=method).converged


@requires_cuda
@pytest.mark.parametrize("method", METHODS)
def test_cuda_matches_the_closed_form(method):
    program, arguments, mean, covariance = build_regression(500, 64)
    posterior = infer(program, *arguments, method=method, device="cuda")
    assert posterior.method == method
    assert_moments(posterior, "weights", mean, np.diag(covariance) ** 0.5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_program_runs_on_the_device_of_its_arguments(device):
    devices = set()

    def program(y):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", 3) as rows:
            devices.update([rate.device.type, rows.device.type])
            pyro.sample("y", dist.Poisson(rate), obs=y.index_select(0, rows))

    y = torch.tensor([20.0, 31, 27], device=device)
    posterior = infer(program, y)
    assert_moments(posterior, "rate", 20, 80**0.5 / 4)
    assert posterior.sample_predictive(seed=0)["y"].numpy().var() == pytest.approx(25, rel=0.1)
    assert sample_prior_predictive(program, (y,), seed=0)["y"].numpy().mean() == pytest.approx(2, rel=0.1)
    assert devices == {device}
