import subprocess
import sys

import gpytorch
import numpy as np
import pytest
import scipy.stats
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st
from sklearn import gaussian_process
from sklearn.datasets import make_friedman1

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.scores import compute_coverage, compute_nll
from pai_torch.models import BayesianLinearRegression, GPRegressor
from pai_torch.models.gp import optimization, regressor
from pai_torch.models.gp.marginal_likelihood import Observations, compute_loss
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.profiles import InputWarp, LogScaleProfile
from pai_torch.models.kernels import BrownianKernel, NonstationaryKernel


def build_textbook_gp(kernel=None, **options):
    if kernel is None:
        kernel = RBFKernel().double()
        kernel.lengthscale = 1.0
    return GPRegressor(kernel, fit_hyperparameters=False, standardize=False, **options)


def get_moments(model, X):
    distribution = model.predict_distribution(X)
    return np.stack([distribution.mean, distribution.epistemic_variance])


def generate_sine(num_rows, seed=0, noise_std=0.1):
    random = np.random.default_rng(seed)
    x = random.uniform(-3, 3, (num_rows, 1))
    return x, np.sin(2 * x[:, 0]) + noise_std * random.normal(size=num_rows)


def test_repeated_input():
    model = build_textbook_gp(noise_std=0.5**0.5).fit([[0], [0]], [1, 3])
    np.testing.assert_allclose(get_moments(model, [[0]]), [[1.6], [0.2]])


def test_known_noise_for_each_row_is_not_reused_by_index():
    stds = np.sqrt([0.5, 2])
    for model in (
        build_textbook_gp(noise_std=stds).fit([[0], [0]], [1, 3]),
        build_textbook_gp().fit([[0], [0]], [1, 3], stds),
    ):
        np.testing.assert_allclose(get_moments(model, [[0], [0]]), [[1, 1], [2 / 7, 2 / 7]])
        np.testing.assert_allclose(model.predict_distribution([[0], [0]]).aleatoric_variance, [1.25, 1.25])
        np.testing.assert_allclose(model.predict_distribution([[0], [0]], [3, 0]).aleatoric_variance, [9, 0])


def test_brownian_bridge():
    model = GPRegressor(BrownianKernel(), noise_std=0, fit_hyperparameters=False).fit([[0], [1]], [0, 2])
    np.testing.assert_allclose(get_moments(model, [[0.5], [3]]), [[1, 2], [0.25, 2]])
    samples = model.sample_function_values([[0], [0.25], [0.5], [1]], 20_000, seed=0)
    expected = [[0, 0, 0, 0], [0, 3 / 16, 1 / 8, 0], [0, 1 / 8, 1 / 4, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(samples.T.cov(), expected, atol=0.01)
    with pytest.raises(InputError, match="not negative, got -1"):
        model.predict([[-1]])


def test_prior_samples_before_a_fit():
    model = GPRegressor(BrownianKernel(), mean_function=lambda x: 3 * x[:, 0])
    samples = model.sample_prior_function_values([[1], [2]], 20_000, seed=0)
    np.testing.assert_allclose(samples.mean(0), [3, 6], atol=0.04)
    np.testing.assert_allclose(samples.T.cov(), [[1, 1], [1, 2]], atol=0.06)
    assert not hasattr(model, "n_features_in_")


def test_diffusion_rate_is_fitted_in_the_units_of_the_data():
    steps = np.random.default_rng(0).normal(0, 3000, 200)
    times = 4.0 * np.arange(1, 201)[:, None]
    model = GPRegressor(ScaleKernel(BrownianKernel()), gpytorch.means.ZeroMean(), noise_std=0).fit(
        times, steps.cumsum()
    )
    assert model.kernel_.outputscale.item() == pytest.approx(np.mean(steps**2) / 4, rel=0.01)


@pytest.mark.parametrize("num_rows", [800, 801, 3000])
def test_large_fit_matches_a_dense_solve_under_any_gpytorch_settings(num_rows):
    (x, y), grid = generate_sine(num_rows), np.linspace(-4, 4, 9)[:, None]
    cross = np.exp(-((x - grid.T) ** 2) / 2)
    gain = np.linalg.solve(np.exp(-((x - x.T) ** 2) / 2) + 0.01 * np.eye(num_rows), cross)
    with gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(0):
        actual = get_moments(build_textbook_gp(noise_std=0.1).fit(x, y), grid)
    np.testing.assert_allclose(actual, [y @ gain, 1 - (cross * gain).sum(0)], rtol=1e-6)


def test_importing_botorch_changes_no_result():
    program = """
import numpy as np
from pai_torch.models import GPRegressor
x = np.random.default_rng(0).uniform(size=(801, 1))
y = np.sin(9 * x[:, 0]) + np.random.default_rng(1).normal(size=801)
before = GPRegressor().fit(x, y).predict(x, return_std=True)
import botorch
np.testing.assert_allclose(GPRegressor().fit(x, y).predict(x, return_std=True), before, rtol=1e-9)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_million_rows_are_predicted():
    model, X = build_textbook_gp(noise_std=1).fit([[0]], [2]), np.ones((1_000_000, 1))
    np.testing.assert_allclose(get_moments(model, X), np.tile([[0.606531], [0.816060]], len(X)), atol=1e-6)


@given(st.integers(1, 10), st.integers(1, 5), st.integers(0, 1000))
def test_linear_kernel_reproduces_the_weight_space_posterior(num_rows, num_features, seed):
    random, kernel = np.random.default_rng(seed), LinearKernel().double()
    X, y, new = (
        random.normal(size=(num_rows, num_features)),
        random.normal(size=num_rows),
        random.normal(size=(4, num_features)),
    )
    kernel.variance = 4.0
    gp = build_textbook_gp(kernel, noise_std=0.5).fit(X, y)
    linear = BayesianLinearRegression(prior_std=2, noise_std=0.5, fit_intercept=False).fit(X, y)
    np.testing.assert_allclose(get_moments(gp, new), get_moments(linear, new), atol=1e-9)
    assert gp.log_marginal_likelihood_ == pytest.approx(linear.log_marginal_likelihood_)


def test_loss_gradient_equals_autograd_through_a_dense_gaussian(generator):
    points = torch.rand(500, 2, generator=generator, dtype=torch.float64)
    base = ScaleKernel(MaternKernel(ard_num_dims=2)) + PeriodicKernel(active_dims=[1])
    kernel = NonstationaryKernel(base, InputWarp.from_features(points), LogScaleProfile.from_features(points))
    prior = GPPrior(gpytorch.means.ConstantMean(), kernel).double()
    prior.noise_profile = LogScaleProfile.from_features(points)
    for parameter in prior.parameters():
        parameter.detach().normal_(0, 0.3, generator=generator)
    y = points.sum(1).sin()
    loss, surrogate = compute_loss(prior, [Observations(points, y)])
    covariance = kernel(points).to_dense() + prior.compute_noise_variance(points).diag()
    expected = -torch.distributions.MultivariateNormal(prior.mean(points), covariance).log_prob(y)
    assert loss == pytest.approx(expected.item())
    torch.testing.assert_close(*(torch.autograd.grad(x, list(prior.parameters())) for x in (surrogate, expected)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_marginal_likelihood_reaches_that_of_scikit_learn():
    X, y = make_friedman1(150, n_features=5, noise=1, random_state=0)
    kernels = gaussian_process.kernels
    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(5), nu=2.5) + kernels.WhiteKernel(0.1)
    peer = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)
    model = GPRegressor(heteroscedastic=False, nonstationary=False).fit(X, y)
    assert -0.02 <= model.log_marginal_likelihood_ + 150 * np.log(y.std()) - peer.log_marginal_likelihood_value_ < 3


def test_fine_structure_is_not_taken_for_noise():
    x, y = generate_sine(300)
    assert GPRegressor().fit(x, y + np.sin(25 * x[:, 0])).noise_std_ == pytest.approx(0.1, rel=0.2)


def test_stated_values_apply_in_the_units_of_the_data():
    """The period and the mean function are stated, the period is frozen, and the user's kernel is left unchanged."""
    x = np.arange(60.0)[:, None]
    kernel = ScaleKernel(PeriodicKernel())
    kernel.base_kernel.period_length = 12
    kernel.base_kernel.raw_period_length.requires_grad_(False)

    def compute_truth(t):
        return 0.5 * t[:, 0] + 40 * np.sin(np.pi * t[:, 0] / 6)

    model = GPRegressor(kernel, lambda t: 0.5 * t[:, 0]).fit(
        x, compute_truth(x) + np.random.default_rng(0).normal(size=60)
    )
    np.testing.assert_allclose(model.predict(x + 120), compute_truth(x + 120), atol=1)
    assert kernel.raw_outputscale == 0


def test_linear_mean_extrapolates():
    x, y = generate_sine(80)
    model = GPRegressor(mean_function=gpytorch.means.LinearMean(1)).fit(1e9 + 1e6 * x, y + 30 * x[:, 0])
    assert model.predict([[1e9 + 2e7]]) == pytest.approx([600], rel=0.03)


def test_prior_on_a_hyperparameter_is_honored():
    kernel = ScaleKernel(RBFKernel(lengthscale_prior=gpytorch.priors.NormalPrior(1.5, 0.001)))
    assert GPRegressor(kernel).fit(*generate_sine(40)).kernel_.base_kernel.lengthscale.item() == pytest.approx(
        1.5, 0.01
    )


def test_noise_of_two_groups_is_learned_by_default():
    random = np.random.default_rng(0)
    X = np.column_stack([np.arange(1500) % 2, random.uniform(size=1500)])
    model = GPRegressor().fit(X, 3 * X[:, 1] + (1 + 4 * X[:, 0]) * random.normal(size=1500))
    lower, upper = model.predict_distribution([[0, 0.5], [1, 0.5]]).compute_interval(0.9)
    np.testing.assert_allclose((upper - lower) / 2, [1.645, 8.224], rtol=0.1)
    assert "heteroscedastic" in model.get_summary()["description"]


def test_outliers_give_heavy_tails():
    x, y = generate_sine(2400, noise_std=0)
    y += 0.1 * np.random.default_rng(1).standard_t(3, 2400)
    distribution = GPRegressor().fit(x[2000:], y[2000:]).predict_distribution(x[:2000])
    assert compute_nll(distribution, y[:2000]) < scipy.stats.t(3, scale=0.1).entropy() + 0.08
    # With 400 training rows and 2,000 test rows, the standard error of the coverage is 0.027.
    assert compute_coverage(distribution, y[:2000], 0.5) == pytest.approx(0.5, abs=0.08)


def test_noise_profile_is_recovered():
    x, y = generate_sine(600, noise_std=0)
    stds = 0.1 + 0.5 * np.exp(-(x[:, 0] ** 2))
    model = GPRegressor(heteroscedastic=True).fit(x, y + stds * np.random.default_rng(1).normal(size=600))
    assert np.abs(np.log(model.predict_distribution(x).aleatoric_variance.numpy() ** 0.5 / stds)).mean() < 0.15


@pytest.mark.parametrize("num_rows", [25, 250])
def test_default_intervals_are_calibrated(num_rows):
    coverages = []
    for seed in range(10):
        X, y = make_friedman1(num_rows + 300, noise=1, random_state=seed)
        coverages.append(compute_coverage(GPRegressor().fit(X[300:], y[300:]).predict_distribution(X[:300]), y[:300]))
    assert 0.85 < np.mean(coverages) < 0.95


def test_sparse_gp_with_enough_inducing_points_equals_the_exact_one():
    (x, y), grid = generate_sine(500), np.linspace(-3, 3, 9)[:, None]
    exact, sparse = (build_textbook_gp(noise_std=0.1, method=method).fit(x, y) for method in ("exact", "sparse"))
    np.testing.assert_allclose(get_moments(sparse, grid), get_moments(exact, grid), rtol=1e-4)
    assert sparse.log_marginal_likelihood_ == pytest.approx(exact.log_marginal_likelihood_)


def test_sparse_evidence_is_the_collapsed_bound():
    x, y = generate_sine(60)
    model = build_textbook_gp(noise_std=0.3, method="sparse", num_inducing_points=5).fit(x, y)
    z = model.model_.variational_strategy.inducing_points.numpy()
    cross = np.exp(-((z - x.T) ** 2) / 2)
    low_rank = cross.T @ np.linalg.solve(np.exp(-((z - z.T) ** 2) / 2), cross)
    expected = scipy.stats.multivariate_normal(cov=low_rank + 0.09 * np.eye(60)).logpdf(y)
    assert model.log_marginal_likelihood_ == pytest.approx(expected - (60 - low_rank.trace()) / 0.18)


def test_large_table_gets_a_sparse_gp_and_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(regressor, "_MAX_NUM_AUTO_EXACT_ROWS", 500)
    model = GPRegressor(num_inducing_points=40, random_state=0).fit(*generate_sine(600))
    assert model.get_summary()["description"] == "Sparse variational GP on 40 inducing points"
    x, y = generate_sine(3000, seed=1)
    assert compute_nll(model.predict_distribution(x), y) == pytest.approx(scipy.stats.norm(0, 0.1).entropy(), abs=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"nonstationary": True, "heteroscedastic": True}, {"method": "sparse", "num_inducing_points": 9}]
)
def test_gpytorch_model_has_the_same_posterior(options):
    model, grid = (
        GPRegressor(**options, random_state=0).fit(*generate_sine(50)),
        torch.linspace(-4, 4, 7).double()[:, None],
    )
    units = model.standardization_
    with torch.no_grad():
        expected = model.model_(units.transform_features(grid))
        variances = model.variance_inflation_ * units.target_scale**2 * expected.variance
        np.testing.assert_allclose(get_moments(model, grid), [units.restore_targets(expected.mean), variances], 1e-5)


def test_iteration_limit_is_reported(monkeypatch):
    monkeypatch.setattr(optimization, "_MAX_NUM_ITERATIONS", 1)
    with pytest.warns(ConvergenceWarning):
        assert not GPRegressor().fit(*generate_sine(50)).converged_


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be"),
        ({"kernel": RBFKernel(ard_num_dims=3)}, "does not accept X with 1 features"),
        ({"mean_function": lambda x: x.sum()}, "mean_function must return"),
        ({"noise_std": [1, 2]}, "one value or 5 values"),
        ({"noise_std": -1}, "not be negative"),
        ({"noise_std": 1, "heteroscedastic": True}, "noise_std must be None"),
        ({"standardize": "yes"}, "standardize must be"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(InputError, match=message):
        GPRegressor(**parameters).fit(*generate_sine(5))


@pytest.mark.parametrize("function", [np.sin, np.sqrt, lambda x: np.maximum(x - 5, 0)], ids=["sin", "sqrt", "relu"])
def test_noise_free_fit_is_uncertain_outside_the_training_range(function):
    X = np.random.default_rng(0).uniform(0, 10, (150, 1))
    model = GPRegressor(random_state=0).fit(X, function(X[:, 0]))
    mean, std = model.predict([[12.0]], return_std=True)
    assert abs(mean - function(12.0)) < 5 * std
    assert float(model.sample_function_values([[12.0]], 2000, seed=0).std()) == pytest.approx(std[0], rel=0.1)


def test_noise_free_duplicates_must_agree():
    model = GPRegressor(noise_std=0)
    with pytest.raises(InputError, match="rows 0 and 2 have equal X and different y"):
        model.fit([[0], [1], [0]], [1, 2, 3])
    assert model.fit([[0], [1], [0]], [1, 2, 1]).predict([[0]]) == pytest.approx([1], abs=1e-3)
    assert model.fit([[0], [1], [0]], [1, 2, 3], noise_std=[0, 0, 1]).predict([[0]]) == pytest.approx([1], abs=1e-3)


def test_mean_function_with_the_wrong_feature_count_is_refused():
    with pytest.raises(InputError, match=r"mean_function failed on X of shape \(3, 1\)"):
        GPRegressor(mean_function=gpytorch.means.LinearMean(2)).fit([[0], [1], [2]], [1, 2, 3])


@pytest.mark.parametrize("model", [GPRegressor(), BayesianLinearRegression()], ids=repr)
def test_column_that_varies_by_rounding_error_is_constant(model):
    random = np.random.default_rng(0)
    x = random.uniform(size=40)
    y = 3 * x + random.normal(0, 0.1, 40)
    expected = model.fit(np.column_stack([x, np.full(40, 0.3)]), y).predict([[0.5, 0.31]], return_std=True)
    actual = model.fit(np.column_stack([x, [0.3, 0.1 + 0.2] * 20]), y).predict([[0.5, 0.31]], return_std=True)
    np.testing.assert_allclose(actual, expected, rtol=0.1)
