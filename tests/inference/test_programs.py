"""The density of a program, its errors, and the uses of a posterior."""

import multiprocessing

import arviz_stats
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroModule, PyroSample

from pai_torch.core.errors import InputError
from pai_torch.inference import infer_posterior, methods, sample_prior_predictive
from pai_torch.inference.density import ProgramDensity
from pai_torch.inference.preconditioning import Preconditioner
from pai_torch.inference.program import BoundProgram
from pai_torch.inference.target import Target

X = torch.linspace(-1, 1, 5, dtype=torch.float64)
ONE = X[-1]


def run_line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.deterministic("line", slope * x), 0.5), obs=y)


def run_common_likelihoods():
    weight, std = pyro.sample("weight", dist.Normal(0 * ONE, 1.0)), pyro.sample("std", dist.HalfCauchy(ONE))
    with pyro.plate("rows", 5), pyro.poutine.scale(scale=0.7):
        pyro.sample("a", dist.Normal(weight * X, std), obs=X**2)
        pyro.sample("b", dist.Normal(weight, std + X**2), obs=X)
        pyro.sample("c", dist.Bernoulli(logits=20 * weight * X), obs=(X < 0.2).double())
    pyro.factor("penalty", -(weight**4))


def run_matrix_program():
    root = pyro.sample("root", dist.LKJCholesky(3, 2 * ONE))
    covariance = root @ root.mT + 0.1 * torch.eye(3)
    pyro.sample("y", dist.MultivariateNormal(0 * X[:3], covariance), obs=X[:3])


def run_in_place_recursion():
    steps, level = pyro.sample("steps", dist.Laplace(0 * X, 1.0).to_event(1)), 0 * ONE
    for index in pyro.plate("time", 5):
        level = 0.5 * level + steps[index]
        level *= 0.9
        pyro.sample(f"y_{index}", dist.StudentT(3.0, level, 1.0), obs=X[index])


def run_buffer_program():
    values = torch.zeros(2, dtype=torch.float64)
    values[1] = pyro.sample("x", dist.Normal(0 * ONE, 1.0))
    pyro.sample("y", dist.Normal(values.sum(), 1.0), obs=ONE)


def run_value_dependent_indexing():
    values = pyro.sample("values", dist.Normal(0 * X, 1.0).to_event(1))
    pyro.sample("y", dist.Normal(values.sort().values[1] + values[X > 0].sum() + values.max(), 1.0), obs=ONE)


@pytest.mark.parametrize(
    ("program", "is_vectorized"),
    [
        (run_common_likelihoods, True),
        (run_matrix_program, True),
        (run_in_place_recursion, True),
        (run_buffer_program, False),
        (run_value_dependent_indexing, True),
    ],
)
def test_replayed_density_equals_that_of_pyro(program, is_vectorized, generator):
    target = Target(ProgramDensity(BoundProgram(program, (), {}, torch.device("cpu"))))
    _, potential, _, _ = initialize_model(program)
    assert target.is_vectorized == is_vectorized
    for _ in range(3):
        positions = torch.randn(4, target.size, generator=generator, dtype=torch.float64).requires_grad_()
        sites = target.density.structure.latents.items()
        expected = -torch.stack(
            [potential({name: x[site.span].view(site.shape) for name, site in sites}) for x in positions]
        )
        expected = expected.detach(), torch.autograd.grad(expected.sum(), positions)[0]
        torch.testing.assert_close(target.evaluate(positions.detach()), expected, rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(target.compute_values(positions.detach()), expected[0], rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(target.compute_gradients(positions.detach()), expected[1], rtol=1e-6, atol=1e-6)


@given(st.integers(1, 6), st.integers(0, 1000))
def test_metric_recovers_a_gaussian_from_points_out_of_equilibrium(size, seed):
    random = np.random.default_rng(seed)
    root = torch.from_numpy(
        (random.normal(size=(size, size)) + 3 * np.eye(size)) * 10 ** random.uniform(-2, 2, (size, 1))
    )
    covariance, metric = root @ root.T, Preconditioner(torch.eye(size, dtype=torch.float64))
    for _ in range(8):
        positions = 7 + metric.apply(torch.from_numpy(random.uniform(size=(200, size))))
        metric = metric.refine(positions, -positions @ covariance.inverse())
    np.testing.assert_allclose(torch.linalg.svdvals(torch.linalg.solve(root, metric.factor)), 1, atol=0.01)


@pytest.fixture(scope="module")
def posterior():
    return infer_posterior(run_line, (X, 2 * X), num_chains=4, seed=0)


def test_deterministic_site_is_recomputed_for_new_arguments(posterior):
    predictive = posterior.sample_predictive(model_args=(X.numpy() + 10, None), seed=0)
    torch.testing.assert_close(predictive["line"], posterior.samples["slope"][..., None] * (X + 10))
    torch.testing.assert_close(posterior.samples["line"], posterior.samples["slope"][..., None] * X)
    assert float((predictive["y"] - predictive["line"]).std()) == pytest.approx(0.5, rel=0.03)


def test_prior_predictive_samples_every_site():
    samples = sample_prior_predictive(run_line, (X, X), num_samples=4000, seed=0)
    np.testing.assert_allclose(samples["y"].var(0), 4 * X**2 + 0.25, rtol=0.1)
    assert samples.keys() == {"slope", "line", "y"}


def test_summary_equals_that_of_the_arviz_export(posterior):
    tree, summary = posterior.convert_to_arviz(), posterior.compute_summary()
    assert list(summary.index) == ["slope", *(f"line[{index}]" for index in range(5))]
    assert summary.ess_bulk["slope"] == pytest.approx(float(arviz_stats.ess(tree).slope))
    assert summary.r_hat["slope"] == pytest.approx(float(arviz_stats.rhat(tree).slope))
    assert summary["mean"]["slope"] == pytest.approx(20 / 10.25, abs=0.04)
    np.testing.assert_array_equal(tree.observed_data.y, 2 * X)


def test_large_deterministic_site_is_available_but_not_summarized():
    x = torch.linspace(-1, 1, 200, dtype=torch.float64)
    posterior = infer_posterior(run_line, (x, x), method="laplace", num_samples=50, seed=0)
    assert list(posterior.compute_summary().index) == ["slope"]
    torch.testing.assert_close(dict(posterior.samples)["line"], posterior.samples["slope"][..., None] * x)


def test_seed_repeats_a_result_and_no_global_state_changes():
    def program():
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(pyro.param("center", ONE), 1.0)), 1.0), obs=ONE)

    state = torch.get_rng_state()
    first, second = (infer_posterior(program, seed=3).samples["x"] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.get_default_dtype(), list(pyro.get_param_store()), dist.is_validation_enabled()) == (
        torch.float32,
        [],
        True,
    )


def test_module_with_float32_parameters():
    hidden, output = torch.nn.Linear(1, 1, bias=False), PyroModule[torch.nn.Linear](1, 1, bias=False)
    torch.nn.init.ones_(hidden.weight)
    output.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))

    def program(x, y):
        pyro.sample("y", dist.Normal(output(hidden(x)), 1.0).to_event(2), obs=y)

    samples = infer_posterior(program, (np.array([[1.0], [2], [3]]), np.array([2.0, 4, 6])), seed=0).samples["weight"]
    assert (float(samples.mean()), float(samples.var())) == pytest.approx((28 / 15, 1 / 15), rel=0.1)
    prior = sample_prior_predictive(program, (np.array([[2.0]]), None), num_samples=4000, seed=0)
    assert float(prior["y"].var()) == pytest.approx(5, rel=0.1)


@pytest.mark.filterwarnings("ignore::pai_torch.inference.ConvergenceWarning")
@pytest.mark.parametrize("method", ["hmc", "nuts"])
def test_four_chains_start_no_process_and_so_need_no_main_guard(method, monkeypatch):
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process was started"))
    monkeypatch.setattr(methods, "_MAX_NUM_GRADIENTS", 0)
    samples = infer_posterior(lambda: sample_x(), method=method, num_chains=4, num_samples=8, seed=0).samples["x"]
    assert samples.shape == (4, 8)
    assert len(samples[:, -1].unique()) == 4


def test_min_ess_of_zero_keeps_the_other_convergence_conditions():
    posterior = infer_posterior(run_line, (X, 2 * X), min_ess=0, seed=0)
    assert posterior.diagnostics.r_hat < 1.01
    assert float(posterior.samples["slope"].mean()) == pytest.approx(20 / 10.25, abs=0.04)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: infer_posterior(run_line, X), "model_args must be a tuple"),
        (lambda _: sample_prior_predictive(run_line, X[None]), "model_args must be a tuple"),
        (lambda posterior: posterior.sample_predictive(X), "model_args must be a tuple"),
        (lambda posterior: posterior.sample_predictive(num_samples=-1), "num_samples"),
        (lambda _: infer_posterior(run_line, (X, X), min_ess=float("nan")), "min_ess"),
        (lambda _: infer_posterior(run_line, (X, X), guide="diagonal"), "guide must be one of 'auto'"),
    ],
)
def test_invalid_argument_is_named(posterior, call, message):
    with pytest.raises(InputError, match=message):
        call(posterior)


def sample_x():
    return pyro.sample("x", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("program", "method", "message"),
    [
        (lambda: sample_x() / 0 + 1 // 0, "hmc", "ZeroDivisionError at or after site 'x' .line"),
        (lambda: pyro.sample("y", dist.Normal(sample_x() * X + X[:, None], 1.0), obs=X), "hmc", "site 'y' has obs"),
        (lambda: pyro.sample("y", dist.Normal(sample_x() * X, 1.0), obs=X[:3]), "hmc", "site 'y' has obs"),
        (lambda: pyro.sample("y", dist.Normal(sample_x(), -1.0), obs=X), "hmc", "site 'y'|parameter scale"),
        (lambda: pyro.sample("y", dist.Normal(sample_x(), 1.0), obs=X / 0), "svi", "site 'y'"),
        (lambda: pyro.sample("y", dist.Exponential(sample_x().exp()), obs=X), "hmc", "site 'y'"),
        (lambda: pyro.sample("y", dist.Bernoulli(logits=sample_x()), obs=2 * ONE), "hmc", "site 'y'"),
        (lambda: pyro.factor("wall", sample_x() - torch.inf), "laplace", "site 'wall' is not finite"),
        (lambda: pyro.sample("count", dist.Poisson(3.0)), "nuts", "'count' cannot be enumerated"),
        (lambda: sample_x() * pyro.sample("z", dist.Bernoulli(0.5)), "svi", "does not support the discrete site 'z'"),
        (lambda: sample_x() > 0 or pyro.sample("extra", dist.Normal(0.0, 1.0)), "hmc", "'extra' exists in some runs"),
        (lambda: pyro.factor("noise", sample_x() * torch.randn(())), "hmc", "random numbers"),
        (lambda: (sample_x(), sample_x()), "hmc", "two sites named 'x'"),
        (lambda: None, "hmc", "no latent site"),
        (sample_x, "magic", "method must be"),
    ],
)
def test_faulty_program_gets_an_error_that_names_the_cause(program, method, message):
    with pytest.raises(InputError, match=message):
        infer_posterior(program, method=method, seed=0)
