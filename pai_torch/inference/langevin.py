"""Stochastic-gradient Langevin dynamics (SGLD) and Hamiltonian dynamics (SGHMC), on many chains as one batch.

Neither has a Metropolis correction. Their integrators, Leimkuhler and Matthews's and BAOAB, have no step size bias on
a Gaussian. On other posteriors, and with minibatch noise, the identity E[(x − E x) ∂log p/∂x] = −1 measures the bias.
"""

import math

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.inference.minibatches import GradientEstimator, find_starting_approximation
from pai_torch.inference.target import Target

_NUM_WARMUP_SAMPLES, _MAX_NUM_ATTEMPTS, _NUM_METRIC_ATTEMPTS = 20, 7, 3
MAX_TEMPERATURE_ERROR = 0.05
_MAX_WHITENED_GRADIENT = 1e3


def step_langevin(
    forces: Tensor, memory: Tensor, noise: Tensor, step_size: float, friction: float | None
) -> tuple[Tensor, Tensor]:
    """Return the whitened move, and the next `memory`: the momentum, or with no `friction` (SGLD) the noise."""
    if friction is None:
        return step_size * forces + math.sqrt(step_size / 2) * (noise + memory), noise
    momenta, decay = memory + step_size * forces, math.exp(-step_size * friction)
    memory = decay * momenta + math.sqrt(1 - decay**2) * noise
    return step_size / 2 * (momenta + memory), memory


class LangevinSampler:
    def __init__(self, target: Target, num_chains: int, generator: torch.Generator, *, has_momentum: bool) -> None:
        start = find_starting_approximation(target, generator)
        self._target, self._generator, self._has_momentum, self._metric = target, generator, has_momentum, start.root
        self._estimator = GradientEstimator(target, start.mean, generator)
        self._positions = start.mean + start.root.apply(sample_standard_normal((num_chains, target.size), generator))
        self._memory = sample_standard_normal(self._positions.shape, generator)
        self._step_size, self.num_gradients = 0.6 if has_momentum else 0.3, 0

    def warm_up(self, round_index: int) -> None:
        """Refine the metric, and then halve the step size, until the chains have the right temperature."""
        self._step_size /= 2 if round_index else 1
        for attempt in range(_MAX_NUM_ATTEMPTS):
            start = self._positions
            positions, is_divergent = self.sample(_NUM_WARMUP_SAMPLES)
            if is_divergent.any():
                self._positions = start
            else:
                positions = positions[:, _NUM_WARMUP_SAMPLES // 2 :]
                if self.measure_temperature_error(positions) < MAX_TEMPERATURE_ERROR:
                    return
                flat = positions.flatten(0, 1)
                self._metric = self._metric.refine(flat, self._target.evaluate(flat)[1])
            if is_divergent.any() or attempt >= _NUM_METRIC_ATTEMPTS:
                self._step_size /= 2

    def sample(self, num_samples: int) -> tuple[Tensor, Tensor]:
        """Keep one position for each two units of time. A step with a huge or undefined gradient is divergent."""
        positions = self._positions.new_empty(len(self._positions), num_samples, self._target.size)
        is_divergent = torch.zeros_like(positions[..., 0], dtype=torch.bool)
        for index in range(num_samples):
            for _ in range(math.ceil(2 / self._step_size)):
                is_divergent[:, index] |= self._advance()
            positions[:, index] = self._positions
        return positions, is_divergent

    def measure_temperature_error(self, positions: Tensor) -> float:
        """Return the error in the identity, averaged over the coordinates, beyond three standard errors."""
        flat = positions.flatten(0, 1)
        flat = flat[:: max(1, len(flat) // 1024)]
        temperatures = -((flat - flat.mean(0)) * self._target.evaluate(flat)[1]).mean(1)
        return float((temperatures.mean() - 1).abs() - 3 * min(float(temperatures.std()), 3) / len(flat) ** 0.5)

    def _advance(self) -> Tensor:
        step_size, noise = self._step_size, sample_standard_normal(self._positions.shape, self._generator)
        forces = self._metric.apply_transpose(self._estimator.estimate(self._positions))
        is_divergent = ~(forces.abs().amax(1) < _MAX_WHITENED_GRADIENT)
        forces = forces.nan_to_num(0, 0, 0).clamp(-_MAX_WHITENED_GRADIENT, _MAX_WHITENED_GRADIENT)
        move, self._memory = step_langevin(forces, self._memory, noise, step_size, 1.0 if self._has_momentum else None)
        self._positions, self.num_gradients = self._positions + self._metric.apply(move), self.num_gradients + 1
        return is_divergent
