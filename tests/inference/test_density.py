"""Programs whose recorded density could differ silently from the one that they define."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam

from pai_torch.core.errors import InputError
from pai_torch.inference import infer_posterior
from pai_torch.inference.density import ProgramDensity
from pai_torch.inference.likelihoods import sum_log_density
from pai_torch.inference.program import BoundProgram
from pai_torch.inference.target import Target

Y = torch.linspace(1, 2, 4, dtype=torch.float64)
ONE = Y[0]


def build_target(program):
    return Target(ProgramDensity(BoundProgram(program, (), {}, torch.device("cpu"))))


def sample_location():
    return pyro.sample("x", dist.Normal(0 * ONE, 1.0))


def run_scaled_prior():
    with pyro.poutine.scale(scale=0.3):
        pyro.sample("x", dist.Gamma(3 * ONE, 1.0))


def run_soft_labels():
    pyro.sample("y", dist.Bernoulli(logits=sample_location(), validate_args=False), obs=Y / 3)


def run_aliased_buffer():
    values = sample_location() * Y
    buffer = torch.zeros_like(values)
    view = buffer[:2]
    buffer += values
    pyro.sample("y", dist.Normal(view, 1.0), obs=Y[:2])


class SupportlessDistribution(dist.TorchDistribution):
    def __init__(self, location):
        super().__init__(validate_args=False)
        self.location = location

    def log_prob(self, value):
        return -(value - self.location).abs()


def run_custom_likelihood():
    pyro.sample("y", SupportlessDistribution(sample_location()), obs=Y)


@pytest.mark.parametrize("program", [run_scaled_prior, run_soft_labels, run_aliased_buffer, run_custom_likelihood])
def test_density_matches_pyro(program):
    positions = torch.tensor([[-0.7], [0.9]], dtype=torch.float64)
    compute_potential = initialize_model(program)[1]
    expected = torch.stack([-compute_potential({"x": x[0]}) for x in positions])
    torch.testing.assert_close(build_target(program).compute_values(positions), expected)


@pytest.mark.parametrize(
    "observe",
    [
        lambda x: pyro.sample("y", dist.Exponential(ONE), obs=Y - x),
        lambda x: pyro.sample("y", dist.Pareto(x, 2.0), obs=Y),
        lambda x: pyro.sample(
            "y", dist.TransformedDistribution(dist.Exponential(ONE), [dist.transforms.AffineTransform(x, 1.0)]), obs=Y
        ),
    ],
)
def test_density_is_zero_outside_a_dependent_support(observe):
    target = build_target(lambda: observe(sample_location()))
    values = target.compute_values(torch.tensor([[0.5], [1.5]], dtype=torch.float64))
    assert target.is_vectorized
    assert values.isfinite().tolist() == [True, False]


def test_minibatch_scales_the_jacobian():
    def program():
        with pyro.plate("rows", 4, subsample_size=2):
            pyro.sample("x", dist.Gamma(3.0, 1.0))

    target, positions = build_target(program), torch.full((2, 4), 0.7, dtype=torch.float64)
    torch.testing.assert_close(target.evaluate(positions, [torch.tensor([0, 3])])[0], target.compute_values(positions))


def test_reparameterized_site_is_deterministic():
    program = pyro.poutine.reparam(lambda: pyro.sample("x", dist.Normal(3.0, 2.0)), {"x": LocScaleReparam(0.0)})
    posterior = infer_posterior(program, method="laplace", seed=0, show_progress=False)
    assert not posterior.observations
    torch.testing.assert_close(posterior.samples["x"], 3 + 2 * posterior.samples["x_decentered"])


def run_numpy_noise(generator):
    pyro.sample("y", dist.Normal(sample_location() + generator.normal(), 1.0), obs=Y)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (run_numpy_noise, "random numbers outside"),
        (lambda _: sample_location().add_(1), "site 'x'.*in-place"),
        (lambda _: pyro.sample("copy", dist.Delta(sample_location())), "'copy' is a Delta"),
    ],
)
def test_program_without_a_density_raises(program, message):
    with pytest.raises(InputError, match=message):
        infer_posterior(program, (np.random.default_rng(0),), seed=0, show_progress=False)


@pytest.mark.parametrize("scale_shape", [(), (5,), (3, 1)])
@pytest.mark.parametrize("degrees_shape", [(), (5,)])
def test_summed_student_density_and_gradient_match_log_prob(generator, degrees_shape, scale_shape):
    shapes = degrees_shape, (5,), scale_shape, (2, 3, 5)
    *parameters, value = (0.5 + 3 * torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    distribution = dist.StudentT(*(x.requires_grad_() for x in parameters))
    actual, expected = sum_log_density(distribution, value), distribution.log_prob(value).sum()
    results = [(x, torch.autograd.grad(x, parameters, retain_graph=True)) for x in (actual, expected)]
    torch.testing.assert_close(*results)
