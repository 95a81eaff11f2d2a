"""Hamiltonian Monte Carlo on many chains as one batch, with one shared step size, metric and trajectory length."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.inference.preconditioning import Preconditioner
from pai_torch.inference.target import Target

_MAX_NUM_STEPS = 256
# For a standard normal, a length of π/2 gives independent samples, and a little more gives antithetic ones.
_MAX_STEP_SIZE, _MIN_LENGTH = 0.9, 1.9
_DIVERGENT_ENERGY_ERROR = 1000.0
# One for each round: divergences and slow mixing are met with smaller steps.
_TARGET_ACCEPTANCE_RATES = (0.8, 0.92, 0.97, 0.99)
_WINDOW_LENGTH, _MAX_NUM_APPROACH_WINDOWS = 4, 100
# The windows before the step size settles, and its iterations.
_NUM_METRIC_WINDOWS, _NUM_FINAL_ITERATIONS = 4, 12


class DifferentiableDensity(Protocol):
    def evaluate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density of each chain, and its gradient."""

    def compute_gradients(self, positions: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ChainState:
    positions: Tensor
    values: Tensor
    gradients: Tensor

    def select(self, chains: Tensor) -> "ChainState":
        return ChainState(self.positions[chains], self.values[chains], self.gradients[chains])


@dataclass(frozen=True)
class Transition:
    """`proposals` and their whitened `momenta` are the ends of the trajectories, accepted or not."""

    state: ChainState
    proposals: Tensor
    momenta: Tensor
    acceptance_rates: Tensor
    is_divergent: Tensor


def step_hmc(
    target: DifferentiableDensity,
    state: ChainState,
    metric: Preconditioner,
    step_sizes: Tensor,
    num_steps: int,
    generator: torch.Generator,
) -> Transition:
    """`step_sizes` is (chain, 1). Only the last leapfrog step needs the density's value."""
    initial_momenta = sample_standard_normal(state.positions.shape, generator)
    momenta = initial_momenta.addcmul(step_sizes, metric.apply_transpose(state.gradients), value=0.5)
    positions = state.positions.addcmul(step_sizes, metric.apply(momenta))
    for _ in range(num_steps - 1):
        momenta.addcmul_(step_sizes, metric.apply_transpose(target.compute_gradients(positions)))
        positions = positions.addcmul(step_sizes, metric.apply(momenta))
    values, gradients = target.evaluate(positions)
    momenta.addcmul_(step_sizes, metric.apply_transpose(gradients), value=0.5)
    kinetic_decrease = (initial_momenta.square() - momenta.square()).sum(1) / 2
    log_ratios = (values - state.values + kinetic_decrease).nan_to_num(-math.inf)
    rates = log_ratios.clamp(max=0).exp()
    is_accepted = torch.rand(len(rates), generator=generator, dtype=rates.dtype, device=rates.device) < rates
    mask = is_accepted[:, None]
    state = ChainState(
        positions.where(mask, state.positions),
        values.where(is_accepted, state.values),
        gradients.where(mask, state.gradients),
    )
    return Transition(state, positions, momenta, rates, log_ratios < -_DIVERGENT_ENERGY_ERROR)


class EnsembleHMC:
    def __init__(self, target: Target, positions: Tensor, generator: torch.Generator) -> None:
        self._target, self._generator = target, generator
        self.state = ChainState(positions, *target.evaluate(positions))
        self.metric = Preconditioner.build_identity(positions)
        self._step_size, self._length, self.num_gradients = 0.5, _MIN_LENGTH, 0
        self._divergent_step_size = math.inf

    def warm_up(self, round_index: int) -> None:
        if round_index == 0:
            self.approach()
        target_rate = _TARGET_ACCEPTANCE_RATES[min(round_index, len(_TARGET_ACCEPTANCE_RATES) - 1)]
        scale = math.ceil(2**round_index * max(1, 32 / len(self.state.values), self._target.size**0.5 / 5))
        for _ in range(_NUM_METRIC_WINDOWS):
            self._refine_metric([self._adapt(target_rate, gain=1.0) for _ in range(scale * _WINDOW_LENGTH)])
        self._divergent_step_size = math.inf
        for index in range(scale * _NUM_FINAL_ITERATIONS):
            self._adapt(target_rate, gain=2 / (2 + index))
        # A step size that diverged in so few iterations would diverge often in a whole run.
        self._step_size = min(self._step_size, self._divergent_step_size / 2)

    def sample(self, num_samples: int) -> tuple[Tensor, Tensor]:
        """Return positions (chain, sample, size), and whether each transition diverged."""
        positions = self.state.positions.new_empty(len(self.state.values), num_samples, self._target.size)
        is_divergent = torch.empty_like(positions[..., 0], dtype=torch.bool)
        for index in range(num_samples):
            transition = self._advance()
            positions[:, index], is_divergent[:, index] = transition.state.positions, transition.is_divergent
        return positions, is_divergent

    def approach(self) -> None:
        """Bring the chains to the posterior's bulk. Each has its own step size, since their curvatures differ."""
        size, num_chains = self._target.size, len(self.state.values)
        step_sizes = 1 / (1 + self.state.gradients.norm(dim=1, keepdim=True)).sqrt()
        last_level, num_stationary_windows = -math.inf, 0
        for _ in range(_MAX_NUM_APPROACH_WINDOWS):
            states = []
            for _ in range(_WINDOW_LENGTH):
                transition = step_hmc(self._target, self.state, self.metric, step_sizes, 4, self._generator)
                self.state, rates = transition.state, transition.acceptance_rates[:, None]
                step_sizes = step_sizes * torch.where(
                    transition.is_divergent[:, None], 0.1, (1.5 * (rates - 0.6)).exp()
                )
                states.append(self.state)
            # A chain this far below the median is in a region with no mass.
            level = float(self.state.values.median())
            is_outlier = self.state.values < level - 15 - size
            donors = torch.multinomial((~is_outlier).double(), num_chains, replacement=True, generator=self._generator)
            chains = donors.where(is_outlier, torch.arange(num_chains, device=donors.device))
            self.state, states = self.state.select(chains), [state.select(~is_outlier) for state in states]
            momentum_scales = self.metric.apply_transpose(self.state.gradients).norm()
            self._refine_metric(states)
            ratio = (momentum_scales / self.metric.apply_transpose(self.state.gradients).norm()).nan_to_num(1.0)
            step_sizes = (step_sizes[chains] * ratio).clamp(1e-100, 1.0)
            is_stationary = level - last_level < 1 + 2 * (size / num_chains) ** 0.5 and not is_outlier.any()
            last_level, num_stationary_windows = level, num_stationary_windows + 1 if is_stationary else 0
            if num_stationary_windows == 2:
                break
        self._step_size = float(step_sizes.median())

    def _refine_metric(self, states: list[ChainState]) -> None:
        self.metric = self.metric.refine(
            torch.cat([x.positions for x in states]), torch.cat([x.gradients for x in states])
        )

    def _advance(self) -> Transition:
        """A random length breaks periodic orbits, and random step sizes free a chain from a narrow region."""
        uniform = torch.rand(
            1 + len(self.state.values), 1, generator=self._generator, dtype=torch.float64, device=self._target.device
        )
        num_steps = min(_MAX_NUM_STEPS, max(2, round(self._length * (0.7 + 0.6 * float(uniform[0])) / self._step_size)))
        step_sizes = self._step_size * (0.7 + 0.6 * uniform[1:])
        transition = step_hmc(self._target, self.state, self.metric, step_sizes, num_steps, self._generator)
        self.state, self.num_gradients = transition.state, self.num_gradients + num_steps
        return transition

    def _adapt(self, target_rate: float, gain: float) -> ChainState:
        """Take one step, and follow the gradient of the ChEES criterion (Hoffman, Radul and Sountsov, 2021)."""
        previous, transition = self.state.positions, self._advance()
        rates, center = transition.acceptance_rates, previous.mean(0)
        error = float(rates.mean()) - target_rate
        self._step_size = min(
            _MAX_STEP_SIZE, self._step_size * math.exp(gain * min(0.25, max(-0.7, 0.25 * error / (1 - target_rate))))
        )
        if transition.is_divergent.any():
            self._divergent_step_size = min(self._divergent_step_size, self._step_size)
        before, after = (
            self.metric.apply_inverse((x - center).nan_to_num(0, 0, 0)) for x in (previous, transition.proposals)
        )
        change = after.square().sum(1) - before.square().sum(1)
        slopes = (rates * change * (after * transition.momenta).sum(1)).nan_to_num(0, 0, 0)
        # The second term is the cost of the longer trajectory.
        slopes -= (rates * change.square()).nan_to_num(0, 0, 0) / (8 * self._length)
        direction = float(slopes.sum() / (slopes.abs().sum() + 1e-100))
        self._length = min(
            max(self._length * math.exp(0.3 * gain * direction), _MIN_LENGTH), _MAX_NUM_STEPS * self._step_size
        )
        return self.state
