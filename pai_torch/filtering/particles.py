"""The bootstrap particle filter, and the backward-sampling smoother of Godsill, Doucet and West (2004)."""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, sample_standard_normal
from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.resampling import (
    compute_effective_sample_size,
    resample_if_degenerate,
    resample_systematic,
    select_particles,
)
from pai_torch.core.validation import TensorLike, check_count, check_seed
from pai_torch.filtering.gaussian_filters import NonlinearResult
from pai_torch.filtering.nonlinear import NonlinearStateSpaceModel, NonlinearSystem

type History = list[tuple[Tensor, Tensor]]

_DEFAULT_NUM_PARTICLES = 1000, 8000, 64_000
_MIN_EFFECTIVE_SAMPLE_SIZE = 10
_MAX_NUM_STORED_VALUES, _MAX_NUM_PAIR_VALUES = 2**28, 2**20


@dataclass(frozen=True, kw_only=True)
class ParticleResult(NonlinearResult):
    """`converged` means that `effective_sample_size` never fell under 10. `samples` is (sample, ..., time, state)."""

    effective_sample_size: Tensor
    num_particles: int
    converged: bool
    samples: Tensor | None = None


@torch.no_grad()
def run_particle_filter(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    num_particles: int | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
) -> ParticleResult:
    """By default, run 1,000 particles, and again with up to 64,000 while the weights collapse at some step."""
    check_seed(seed)
    system = NonlinearSystem(model, observations, controls, device)
    return _filter_until_converged(system, num_particles, create_generator(seed, system.device), None)


@torch.no_grad()
def run_particle_smoother(
    model: NonlinearStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None = None,
    *,
    num_particles: int | None = None,
    num_samples: int = 200,
    seed: int | None = None,
    device: str | torch.device = "auto",
) -> ParticleResult:
    """Filter, then sample trajectories backward, at a cost of `num_samples` × `num_particles` densities a step."""
    check_seed(seed)
    check_count(num_samples, "num_samples")
    system = NonlinearSystem(model, observations, controls, device)
    _check_definite(system.transition_roots[:, :-1], "transition_covariance")
    generator = create_generator(seed, system.device)
    history: History = []
    result = _filter_until_converged(system, num_particles, generator, history)
    particles, log_weights = history.pop()
    states = [select_particles(particles, resample_systematic(log_weights, generator, num_samples))]
    for step, (particles, log_weights) in reversed(list(enumerate(history))):
        predictions, ancestors = system.propagate(particles, step)[:, None], []
        whitener = torch.linalg.inv(system.transition_roots[:, step]).mT
        for chunk in states[-1].split(max(1, _MAX_NUM_PAIR_VALUES // particles.numel()), 1):
            whitened = system.wrap_states(chunk[:, :, None] - predictions).flatten(1, 2) @ whitener
            logits = log_weights[:, None] - whitened.square_().sum(-1).unflatten(1, (chunk.shape[1], -1)) / 2
            ancestors.append(resample_systematic(logits.flatten(0, 1), generator, 1).view(chunk.shape[:2]))
        states.append(select_particles(particles, torch.cat(ancestors, 1)))
    samples, restore = torch.stack(states[::-1], 1), system.layout.restore
    means, covariances = map(restore, _compute_moments(system, samples, torch.zeros_like(samples[..., 0])))
    return replace(
        result, smoothed_means=means, smoothed_covariances=covariances, samples=restore(samples).movedim(-2, 0)
    )


def _filter_until_converged(
    system: NonlinearSystem, num_particles: int | None, generator: torch.Generator, history: History | None
) -> ParticleResult:
    _check_definite(system.observation_roots, "observation_covariance")
    counts = _DEFAULT_NUM_PARTICLES if num_particles is None else (num_particles,)
    check_count(counts[0], "num_particles")
    max_count = _MAX_NUM_STORED_VALUES // system.initial_mean.numel() // (8 if history is None else system.num_steps)
    if counts[0] > max_count:
        raise InputError(f"num_particles is limited to {max_count:,} for observations of this size, got {counts[0]:,}")
    for count in (x for x in counts if x <= max_count):
        if (result := _filter_particles(system, count, generator, history)).converged:
            return result
    warnings.warn(
        f"the effective sample size fell to {float(result.effective_sample_size.min()):.1f} of {count:,} particles, so "
        "the variances may be too small; raise num_particles, or check the model and the outliers",
        ConvergenceWarning,
        stacklevel=4,
    )
    return result


def _filter_particles(
    system: NonlinearSystem, num_particles: int, generator: torch.Generator, history: History | None
) -> ParticleResult:
    shape = len(system.initial_mean), num_particles, system.model.state_size
    means, root, steps = system.initial_mean, system.initial_root, []
    log_weights = means.new_zeros(shape[:2])
    if history:
        history.clear()
    for step in range(system.num_steps):
        particles = system.wrap_states(means + sample_standard_normal(shape, generator) @ root.mT)
        log_densities = system.whiten_residuals(
            system.observe(particles, step), system.observation_roots[:, step], step
        )[1]
        log_weights = log_weights.log_softmax(-1) + log_densities
        sample_size = compute_effective_sample_size(log_weights)
        steps.append((log_weights.logsumexp(-1), sample_size, *_compute_moments(system, particles, log_weights)))
        if history is not None:
            history.append((particles, log_weights))
        if step + 1 < system.num_steps:
            ancestors, log_weights = resample_if_degenerate(log_weights, generator)
            means, root = (
                system.propagate(select_particles(particles, ancestors), step),
                system.transition_roots[:, step],
            )
    increments, sample_sizes, *moments = (system.layout.restore(torch.stack(x, 1)) for x in zip(*steps, strict=True))
    return ParticleResult(
        increments.sum(-1),
        *moments,
        effective_sample_size=sample_sizes,
        num_particles=num_particles,
        converged=bool(sample_sizes.min() >= _MIN_EFFECTIVE_SAMPLE_SIZE),
    )


def _compute_moments(system: NonlinearSystem, particles: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """An angle's mean is its circular mean."""
    weights, indices = log_weights.softmax(-1)[..., None, :], system.model.angular_states
    mean = weights @ particles
    if indices:
        frequency = 2 * math.pi / system.model.angle_period
        radians = frequency * particles[..., indices]
        mean[..., indices] = torch.atan2(weights @ radians.sin(), weights @ radians.cos()) / frequency
    deviations = system.wrap_states(particles - mean) * weights.mT.sqrt()
    return mean[..., 0, :], deviations.mT @ deviations


def _check_definite(roots: Tensor, name: str) -> None:
    if not (roots.diagonal(0, -2, -1) > 0).all():
        raise InputError(f"{name} must be positive definite, since particles are weighted by its density")
