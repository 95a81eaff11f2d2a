import pytest
import scipy.fft
import torch

from pai_torch.core.errors import ConvergenceError
from pai_torch.diffusion import BlurOperator, DownsamplingOperator, InpaintingOperator, LinearMeasurement
from pai_torch.diffusion.bases import CosineBasis
from pai_torch.diffusion.covariance import Covariance, build_natural_image_covariance
from pai_torch.diffusion.operators.binding import bind_operator
from pai_torch.diffusion.solvers import build_solver
from pai_torch.diffusion.solvers.dense import build_dense_solver
from pai_torch.diffusion.solvers.diagonal import build_diagonal_solver
from pai_torch.diffusion.solvers.iterative import build_iterative_solver

CPU = torch.device("cpu")


def bind_random_measurement(operator, shape, noise_std):
    bound = bind_operator(operator, torch.Size(shape), torch.zeros(1, dtype=torch.float64), CPU)
    y = torch.randn(2, *bound.shapes[-1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return LinearMeasurement(operator, y, noise_std).bind(torch.Size(shape), CPU)


def assert_solves(solve, covariance, measurement, precision):
    operator, solutions = measurement.operator, solve(measurement.y, precision)
    product = operator.apply(covariance.add_precision(precision).apply(operator.apply_adjoint(solutions)))
    assert (product + measurement.noise_std**2 * solutions - measurement.y).norm() < 1.1e-5 * measurement.y.norm()


def test_cosine_basis_equals_scipy(generator):
    images = torch.randn(2, 3, 5, 8, generator=generator, dtype=torch.float64)
    expected = torch.from_numpy(scipy.fft.dctn(images.numpy(), axes=(1, 2, 3), norm="ortho"))
    torch.testing.assert_close(CosineBasis().to_coefficients(images), expected)
    torch.testing.assert_close(CosineBasis().from_coefficients(expected), images)


@pytest.mark.parametrize("build", [build_solver, build_dense_solver, build_iterative_solver])
def test_solver_equals_a_dense_solve(build, build_operator):
    shape = (3, 8, 12)
    covariance, measurement = (
        build_natural_image_covariance(shape),
        bind_random_measurement(build_operator(shape), shape, 0.02),
    )
    identity = torch.eye(288, dtype=torch.float64)
    matrix = measurement.operator.apply(identity.view(-1, *shape)).flatten(1).T
    prior_precision = covariance.apply(identity.view(-1, *shape)).flatten(1).inverse()
    solve = build(covariance, measurement)
    for precision in (0.0, 3.0, 2000.0):
        system = matrix @ (prior_precision + precision * identity).inverse() @ matrix.T
        expected = torch.linalg.solve(system + 0.02**2 * torch.eye(len(matrix)), measurement.y.flatten(1).T).T
        assert (solve(measurement.y, precision).flatten(1) - expected).norm() < 1e-3 * expected.norm()


def test_solution_with_a_nugget_is_the_same_under_the_solver_choice_of_a_gpu(monkeypatch):
    shape, observed = (1, 29, 29), torch.ones(29, 29, dtype=torch.bool)
    observed[10:12, 10:12] = False
    covariance = build_natural_image_covariance(shape)
    measurement = bind_random_measurement(InpaintingOperator(observed), shape, 0.0)
    expected = build_solver(covariance, measurement, relative_nugget=0.01)(measurement.y, 3.0)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(build_solver(covariance, measurement, 0.01)(measurement.y, 3.0), expected)
    assert_solves(build_solver(covariance, measurement), covariance, measurement, precision=3.0)


def test_every_operator_converges_above_the_dense_size(build_operator):
    shape = (3, 64, 64)
    covariance, measurement = (
        build_natural_image_covariance(shape),
        bind_random_measurement(build_operator(shape), shape, 0.02),
    )
    assert_solves(build_solver(covariance, measurement), covariance, measurement, precision=0.0)


@pytest.mark.parametrize(
    ("operator", "is_isotropic", "has_closed_form"),
    [
        (DownsamplingOperator(4, "box"), False, True),
        (BlurOperator.from_gaussian(2), False, True),
        (BlurOperator.from_gaussian(2), True, True),
        (InpaintingOperator(torch.eye(128, dtype=torch.bool)), True, True),
        (InpaintingOperator(torch.eye(128, dtype=torch.bool)), False, False),
        (DownsamplingOperator(4, "bicubic"), False, False),
        (BlurOperator(torch.eye(3)), True, False),
    ],
)
def test_diagonal_structure_is_detected(operator, is_isotropic, has_closed_form):
    shape = (3, 128, 128)
    covariance = Covariance.from_array(2.0, shape) if is_isotropic else build_natural_image_covariance(shape)
    measurement = bind_random_measurement(operator, shape, 0.01)
    solve = build_diagonal_solver(covariance, measurement)
    assert (solve is not None) == has_closed_form
    if has_closed_form:
        assert_solves(solve, covariance, measurement, precision=7.0)


def test_unconverged_solve_raises_and_names_the_noise():
    shape = (3, 48, 48)
    measurement = bind_random_measurement(BlurOperator(torch.eye(5)), shape, 0.0)
    solve = build_iterative_solver(build_natural_image_covariance(shape), measurement, max_num_iterations=5)
    with pytest.raises(ConvergenceError, match="noise_std=0"):
        solve(measurement.y, 0.0)
