"""Solvers for S(t) w = r, where S(t) = A (Λ⁻¹ + t I)⁻¹ Aᵀ + σ² I, at any precision t ≥ 0."""

from collections.abc import Callable

from torch import Tensor

from pai_torch.core.devices import generate_probes
from pai_torch.core.errors import ConvergenceError
from pai_torch.diffusion.bases import CosineBasis
from pai_torch.diffusion.covariance import Covariance
from pai_torch.diffusion.measurement import BoundMeasurement
from pai_torch.diffusion.solvers.dense import MAX_BLOCK_SIZE, build_dense_solver
from pai_torch.diffusion.solvers.diagonal import build_diagonal_solver
from pai_torch.diffusion.solvers.iterative import build_iterative_solver

type Solver = Callable[[Tensor, float], Tensor]

# On a CPU, factorizing for a 32x32 image takes as long as about this many iterations in each step of a default run.
_MAX_NUM_TRIAL_ITERATIONS = 80
_MAX_SIZE_WITHOUT_TRIAL = 3 * 16**2
_MAX_CUDA_BLOCK_SIZE = 4096


def build_solver(covariance: Covariance, measurement: BoundMeasurement, relative_nugget: float = 0.0) -> Solver:
    """Return the fastest solver that applies, as a function from (a batch of r, t) to w."""
    solver = build_diagonal_solver(covariance, measurement)
    # Without a nugget all solvers agree, and a GPU factorizes where it can, because iterations synchronize it. Only
    # the iterative solver applies a nugget, so with one the choice changes the result and is the same on every device.
    prefers_factorization = covariance.variances.is_cuda and not relative_nugget
    if solver is None and prefers_factorization:
        solver = build_dense_solver(covariance, measurement, _MAX_CUDA_BLOCK_SIZE)
    elif solver is None and not _is_iteration_faster(covariance, measurement):
        solver = build_dense_solver(covariance, measurement)
    return solver or build_iterative_solver(covariance, measurement, relative_nugget=relative_nugget)


def _is_iteration_faster(covariance: Covariance, measurement: BoundMeasurement) -> bool:
    """Try one solve at a typical precision."""
    variances = covariance.variances
    is_image = isinstance(covariance.basis, CosineBasis)
    if not is_image or not _MAX_SIZE_WITHOUT_TRIAL < variances.numel() <= 3 * MAX_BLOCK_SIZE:
        return False
    signal = covariance.apply_root(generate_probes((1, *variances.shape), variances.device))
    solve = build_iterative_solver(covariance, measurement, _MAX_NUM_TRIAL_ITERATIONS)
    try:
        solve(measurement.operator.apply(signal), 1 / float(variances.mean()))
    except ConvergenceError:
        return False
    return True
