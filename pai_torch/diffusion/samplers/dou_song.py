"""The filter of Dou and Song, "Diffusion Posterior Sampling for Linear Inverse Problem Solving", ICLR 2024.

The paper's variables are divided here by √ᾱ_k, so a particle is u_k = x + s_k z and the diffused measurement is
y_k = y + A w_k, where the particles of one run share the noise path w_k. From level s to level s′, with the DDIM
variance v and r = √(s′² − v)/s:

1. w′ = r w + √v z.
2. μ = D(u, s) + r (u − D(u, s)), with the weight N(y′; A μ, σ² I + v A Aᵀ). Resample.
3. u′ ~ N(μ, v I) conditioned on y′.

Each y_k counts as new evidence, so more particles make the result narrower than the posterior.
"""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.core.errors import InputError
from pai_torch.core.resampling import resample_systematic, select_particles
from pai_torch.core.validation import check_choice
from pai_torch.diffusion.bases import CosineBasis, StandardBasis
from pai_torch.diffusion.conditioning import Conditioner
from pai_torch.diffusion.covariance import Covariance
from pai_torch.diffusion.measurement import BoundMeasurement
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.samplers.base import RunContext

type VarianceSchedule = Literal["ddim", "marginal"]


def compute_dou_song_levels(prior: DiffusionPrior, num_steps: int) -> list[float]:
    if not 2 <= num_steps <= (num_timesteps := len(prior.schedule.noise_stds)):
        raise InputError(f"num_steps must be between 2 and {num_timesteps} for dou_song, got {num_steps}")
    return [prior.schedule_scale * level for level in prior.schedule.subsample(num_steps)]


@dataclass(frozen=True)
class DouSongState:
    particles: Tensor
    noise_path: Tensor


class DouSongSampler:
    def __init__(
        self,
        prior: DiffusionPrior,
        measurement: BoundMeasurement,
        num_steps: int,
        variance_schedule: VarianceSchedule,
        variance_scale: float,
    ) -> None:
        check_choice(variance_schedule, ("ddim", "marginal"), "variance_schedule")
        if not 0 < variance_scale <= 1:
            raise InputError(f"variance_scale must be in (0, 1], got {variance_scale}")
        self._variance_schedule, self._variance_scale = variance_schedule, variance_scale
        self._noise_stds = compute_dou_song_levels(prior, num_steps)
        self._prior_mean = prior.mean.to(measurement.y.device)
        self._initial_variance = prior.schedule_scale**2 + self._noise_stds[0] ** 2
        # Any basis diagonalizes an isotropic covariance. The solvers find an image operator's structure in this one.
        basis = CosineBasis() if len(prior.shape) == 3 else StandardBasis()
        covariance = Covariance(measurement.y.new_full(prior.shape, self._initial_variance), basis)
        self._conditioner = Conditioner(covariance, measurement)

    def initialize(self, context: RunContext) -> DouSongState:
        means = self._prior_mean.expand(len(context.y), context.num_particles, *self._prior_mean.shape)
        noise_path = self._sample_path_noise(self._noise_stds[0] ** 2, context)
        y = context.y + self._conditioner.apply_operator(noise_path)
        return DouSongState(self._conditioner.sample(means, y, 0.0, context.temperature, context.generator), noise_path)

    def step(self, state: DouSongState, index: int, context: RunContext) -> tuple[DouSongState, Tensor]:
        noise_std = self._noise_stds[index]
        denoised = context.denoise(state.particles, noise_std)
        log_weights = denoised.new_zeros(denoised.shape[:2])
        if index == len(self._noise_stds) - 1:
            return DouSongState(denoised, state.noise_path), log_weights

        next_noise_std = self._noise_stds[index + 1]
        variance = self._variance_scale * next_noise_std**2
        if self._variance_schedule == "ddim":
            variance *= self._variance_scale * (1 - (next_noise_std / noise_std) ** 2)
        ratio = math.sqrt(next_noise_std**2 - variance) / noise_std
        precision = 1 / variance - 1 / self._initial_variance
        noise_path = ratio * state.noise_path + self._sample_path_noise(variance, context)
        y = context.y + self._conditioner.apply_operator(noise_path)
        means = denoised + ratio * (state.particles - denoised)
        if context.num_particles > 1:
            log_weights = self._conditioner.compute_log_likelihood(means, y, precision)
            means = select_particles(means, resample_systematic(log_weights, context.generator))
        particles = self._conditioner.sample(means, y, precision, context.temperature, context.generator)
        return DouSongState(particles, noise_path), log_weights

    def finalize(self, state: DouSongState, context: RunContext) -> Tensor:
        log_weights = state.particles.new_zeros(state.particles.shape[:2])
        selected = resample_systematic(log_weights, context.generator, num_samples=1)
        return select_particles(state.particles, selected)[:, 0]

    def _sample_path_noise(self, variance: float, context: RunContext) -> Tensor:
        noise = sample_standard_normal((len(context.y), 1, *self._prior_mean.shape), context.generator)
        return math.sqrt(context.temperature * variance) * noise
