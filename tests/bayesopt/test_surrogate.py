"""The surrogate and the acquisition functions, against scikit-learn, BoTorch's own GP, and Monte Carlo."""

import numpy as np
import pytest
import scipy.stats
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from pai_torch.bayesopt import BayesianOptimizer, FloatParameter, OutcomeConstraint
from pai_torch.bayesopt.acquisition import build_acquisition
from pai_torch.bayesopt.kernel import SpaceKernel
from pai_torch.bayesopt.search import generate_candidates, rank_candidates

SQUARE = {"x": FloatParameter(0, 1), "y": FloatParameter(0, 1)}
POINTS = torch.from_numpy(np.random.default_rng(1).random((40, 2)))


def build_optimizer(noise_std=0.0, **options):
    optimizer, generator = BayesianOptimizer(SQUARE, seed=0, device="cpu", **options), np.random.default_rng(0)
    for x, y in generator.random((11, 2)).tolist():
        value = np.sin(6 * x) + np.cos(5 * y) + noise_std * generator.standard_normal()
        optimizer.add_trial({"x": x, "y": y}, {"value": value, "other": np.cos(7 * x) + y})
    return optimizer


def predict_jointly(surrogate, points):
    """Return scikit-learn's posterior mean and covariance under the surrogate's hyperparameters."""
    prior, data = surrogate.prior, surrogate.observations
    kernel = float(prior.kernel.log_variance.exp()) * kernels.Matern(
        prior.kernel.log_length_scales.exp().numpy(), nu=2.5
    )
    oracle = GaussianProcessRegressor(kernel, alpha=prior.compute_noise_variance(data.points).numpy(), optimizer=None)
    oracle.fit(data.points.numpy(), (data.targets - prior.mean.constant).numpy())
    mean, covariance = oracle.predict(points.numpy(), return_cov=True)
    return mean + float(prior.mean.constant), covariance


def predict_marginals(surrogate):
    mean, covariance = predict_jointly(surrogate, POINTS)
    return scipy.stats.norm(mean, np.sqrt(covariance.diagonal()))


def compute_expected_improvement(normal, best):
    z = (normal.mean() - best) / normal.std()
    return normal.std() * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z))


def test_kernel_and_its_gradients_equal_gpytorch():
    kernel = SpaceKernel(torch.arange(2), torch.tensor([-1.0, 0.3], dtype=torch.float64))
    oracle = ScaleKernel(MaternKernel(ard_num_dims=2)).double()
    oracle.base_kernel.lengthscale, oracle.outputscale = kernel.log_length_scales.detach().exp(), 1.0
    torch.testing.assert_close(kernel.forward(POINTS, POINTS[:5]), oracle(POINTS, POINTS[:5]).to_dense())
    parameters = dict(kernel.named_parameters())

    def evaluate(*values):
        with torch.nn.utils.stateless._reparametrize_module(kernel, dict(zip(parameters, values, strict=True))):
            return kernel.forward(POINTS[:6], POINTS[:4])

    assert torch.autograd.gradcheck(evaluate, tuple(parameters.values()))


@pytest.mark.parametrize("name", ["log_ei", "ucb", "pi"])
def test_acquisition_equals_its_formula(name):
    problem = build_optimizer(noisy=False)._build_problem()
    normal, best = predict_marginals(problem.objectives[0]), float(problem.objectives[0].observations.targets.max())
    expected = {
        "log_ei": compute_expected_improvement(normal, best),
        "ucb": np.exp(normal.mean() + 2 * normal.std()),
        "pi": normal.sf(best + 0.01),
    }
    np.testing.assert_allclose(build_acquisition(problem, name)(POINTS[:, None]).exp(), expected[name], 1e-6, 1e-12)


def test_constrained_improvement_is_weighted_by_feasibility():
    optimizer = build_optimizer(noisy=False, constraints=[OutcomeConstraint("other", lower=0.2, upper=1.2)])
    problem, frame = optimizer._build_problem(), optimizer.to_frame()
    best = float(problem.objectives[0].observations.targets[frame.other.between(0.2, 1.2).tolist()].max())
    lower, upper = (np.array([0.2, 1.2]) - frame.other.mean()) / frame.other.std(ddof=0)
    constraint = predict_marginals(problem.constraints[0])
    expected = compute_expected_improvement(predict_marginals(problem.objectives[0]), best)
    expected *= constraint.cdf(upper) - constraint.cdf(lower)
    np.testing.assert_allclose(build_acquisition(problem, "auto")(POINTS[:, None]).exp(), expected, 1e-4, 1e-9)


@pytest.mark.parametrize("num_pending", [0, 2])
def test_noisy_improvement_converges_to_monte_carlo(monkeypatch, num_pending):
    monkeypatch.setattr("pai_torch.bayesopt.acquisition._NUM_FANTASIES", 2048)
    optimizer = build_optimizer(noise_std=0.4, noisy=True)
    for _ in range(num_pending):
        optimizer.ask()
    problem = optimizer._build_problem()
    mean, covariance = predict_jointly(
        problem.objectives[0], torch.cat([POINTS, problem.points, problem.pending_points])
    )
    samples = np.random.default_rng(0).multivariate_normal(mean, covariance, 40_000)
    improvements = (samples[:, :40] - samples[:, 40:].max(1, keepdims=True)).clip(min=0)
    errors = build_acquisition(problem, "auto")(POINTS[:, None]).exp().numpy() - improvements.mean(0)
    assert improvements.mean(0).max() > 0.01
    assert (np.abs(errors) < 5 * scipy.stats.sem(improvements) + 2e-4).all()


def test_hypervolume_improvement_equals_monte_carlo():
    directions = {"value": "minimize", "other": "maximize"}
    optimizer = build_optimizer(direction=directions, noisy=False, reference_point=[2, -1])
    problem, generator = optimizer._build_problem(), np.random.default_rng(0)
    front, reference = problem.estimate_values().numpy(), problem.reference_point.numpy()
    # The expected improvement is the integral, over the region not yet dominated, of the probability of dominating.
    cells = generator.uniform(reference, 6, (60_000, 2))
    is_open = ~(front[:, None] >= cells).all(2).any(0)
    x, y = (
        predict_marginals(surrogate).sf(cells[is_open][:, [index]])
        for index, surrogate in enumerate(problem.objectives)
    )
    expected = (x * y).sum(0) / len(cells) * np.prod(6 - reference)
    np.testing.assert_allclose(build_acquisition(problem, "auto")(POINTS[:, None]).exp(), expected, 0.15, 0.01)


def test_search_reaches_the_maximum_of_a_dense_grid():
    optimizer, generator = build_optimizer(noisy=False), np.random.default_rng(0)
    acquisition = build_acquisition(optimizer._build_problem(), "log_ei")
    rows = generate_candidates(optimizer.space, POINTS[:2].numpy(), generator)
    best = rank_candidates(optimizer.space, acquisition, rows, generator, torch.device("cpu"))[:1]
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 200, dtype=torch.float64)] * 2)
    assert acquisition(torch.from_numpy(best)[:, None]) > acquisition(grid[:, None]).max() - 1e-4


def test_warp_is_fitted_and_predictions_are_in_the_users_units():
    optimizer, xs = BayesianOptimizer({"x": FloatParameter(0, 1)}, seed=0), np.linspace(0, 1, 16)
    optimizer.add_trials({"x": x, "value": np.exp(6 * np.sin(5 * x))} for x in xs)
    midpoints = (xs[1:] + xs[:-1]) / 2
    prediction = optimizer.predict({"x": x} for x in midpoints)
    # The values span five orders of magnitude, so only a warped GP has a small relative error everywhere.
    np.testing.assert_allclose(prediction.value, np.exp(6 * np.sin(5 * midpoints)), rtol=0.25)
    assert (prediction.value_lower < prediction.value).all()
    assert (prediction.value < prediction.value_upper).all()
