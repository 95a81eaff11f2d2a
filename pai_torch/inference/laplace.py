"""The Gaussian at the mode of the unconstrained density."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pai_torch.inference.preconditioning import Preconditioner
from pai_torch.inference.target import Target

_NUM_STARTING_POINTS = 8
_MAX_NUM_QUASI_NEWTON_ITERATIONS, _MAX_NUM_NEWTON_ITERATIONS = 300, 60
# In standard deviations.
_DIFFERENCE_STEP, _TOLERANCE = 3e-3, 1e-3


@dataclass(frozen=True)
class GaussianApproximation:
    mean: Tensor
    root: Preconditioner
    converged: bool


def find_mode(target: Target, generator: torch.Generator) -> Tensor:
    """Return the result of L-BFGS from the best starting point."""
    starts = target.draw_starting_points(_NUM_STARTING_POINTS, generator)

    def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = target.evaluate(torch.from_numpy(position[None]).to(starts))
        return min(-float(values), 1e100), -gradients[0].cpu().numpy()

    start = starts[target.compute_values(starts).argmax()].cpu().numpy()
    options = {"maxiter": _MAX_NUM_QUASI_NEWTON_ITERATIONS}
    return torch.from_numpy(
        scipy.optimize.minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options).x
    ).to(starts)


def fit_laplace(target: Target, mode: Tensor) -> GaussianApproximation:
    """Refine `mode` by Newton's method. Hessians are central differences along the axes of the last approximation."""
    root = (1e-2 * mode.abs().clamp(min=1)).diag()
    fractions = 4.0 ** torch.arange(1, -15, -1).to(mode)[:, None]
    for _ in range(_MAX_NUM_NEWTON_ITERATIONS):
        offsets = _DIFFERENCE_STEP * root.T
        values, gradients = target.evaluate(mode + torch.cat([offsets, -offsets, torch.zeros_like(offsets[:1])]))
        if not values.isfinite().all():
            root = root / 10
            continue
        forward, backward, gradient = (gradients @ root).split([len(mode), len(mode), 1])
        hessian = (backward - forward) / (2 * _DIFFERENCE_STEP)
        curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
        scales = curvatures.abs().clamp(1e-4, 1e30) ** -0.5
        root, step = root @ axes * scales, gradient[0] @ axes * scales
        if (curvatures - 1).abs().max() < 0.05 and step.norm() < _TOLERANCE * len(mode) ** 0.5:
            return GaussianApproximation(mode + root @ step, Preconditioner(root), converged=True)
        candidates = mode + fractions * (root @ step)
        best_value, best = target.compute_values(candidates).max(0)
        mode = candidates[best] if best_value >= values[-1] else mode
    return GaussianApproximation(mode, Preconditioner(root), converged=False)
