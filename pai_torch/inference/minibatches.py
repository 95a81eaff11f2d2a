"""What the stochastic-gradient methods share: a starting approximation, and gradients with a control variate."""

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.inference.hmc import EnsembleHMC
from pai_torch.inference.laplace import GaussianApproximation, find_mode, fit_laplace
from pai_torch.inference.preconditioning import MAX_DENSE_SIZE
from pai_torch.inference.target import Target

_NUM_FALLBACK_CHAINS = 8


def find_starting_approximation(target: Target, generator: torch.Generator) -> GaussianApproximation:
    """Return the Laplace approximation if it is cheap and fits, and otherwise the moments of a short run of HMC."""
    if target.size <= MAX_DENSE_SIZE:
        laplace = fit_laplace(target, find_mode(target, generator))
        noise = sample_standard_normal((16, target.size), generator)
        values = target.compute_values(
            laplace.mean + laplace.root.apply(torch.cat([noise, torch.zeros_like(noise[:1])]))
        )
        if laplace.converged and (values[-1] - values[:-1]).median() < 2 + target.size:
            return laplace
    ensemble = EnsembleHMC(target, target.draw_starting_points(_NUM_FALLBACK_CHAINS, generator), generator)
    ensemble.approach()
    return GaussianApproximation(
        ensemble.state.positions[ensemble.state.values.argmax()], ensemble.metric, converged=False
    )


class GradientEstimator:
    """g(x) ≈ g_batch(x) − g_batch(anchor) + g(anchor), whose noise vanishes near the anchor however large the data."""

    def __init__(self, target: Target, anchor: Tensor, generator: torch.Generator) -> None:
        self._target, self._generator, self._anchor = target, generator, anchor[None]
        self._anchor_gradient = target.evaluate(self._anchor)[1]

    def estimate(self, positions: Tensor) -> Tensor:
        if not (rows := self._target.sample_rows(self._generator)):
            return self._target.compute_gradients(positions)
        gradients = self._target.compute_gradients(torch.cat([positions, self._anchor]), rows)
        return gradients[:-1] - gradients[-1] + self._anchor_gradient
