"""Posterior sampling for a linear measurement under a diffusion prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, get_float64_device
from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.core.progress import track_progress
from pai_torch.core.resampling import compute_effective_sample_size
from pai_torch.core.validation import check_choice, check_count, check_nonnegative, check_seed
from pai_torch.diffusion.measurement import LinearMeasurement
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.samplers.base import RunContext, Sampler
from pai_torch.diffusion.samplers.dou_song import DouSongSampler, VarianceSchedule
from pai_torch.diffusion.samplers.twisted import TwistedSampler

type Variant = Literal["twisted", "dou_song"]

# Values in one tensor of particles. A step holds about 20 such tensors in float64, so about 1.3 GB.
_MAX_NUM_BATCH_VALUES = 2**23
# Values in the particles of one run, and in the returned samples.
_MAX_NUM_RUN_VALUES = 2**26
MAX_NUM_SAMPLE_VALUES = 2**30
_MAX_NUM_STEPS = 100_000
# Clamping a sample to [0, 1] by more than this would report a saturated image as a result.
_MAX_MEAN_CLAMPED_DISTANCE = 0.1


@dataclass(frozen=True)
class FPSSMCResult:
    """The result of `run_fps_smc`, in the signal's own units.

    Tensors have the prior's dtype and device. `batch` stands for the leading axes of a batched y.

    Attributes:
        samples: One sample from each independent run, of shape (num_samples, *batch, *signal_shape).
        effective_sample_size: Of each run's particles before resampling, of shape (num_samples, *batch, num_steps).
        num_denoiser_evaluations: Signals denoised, over all runs, particles and steps.
    """

    samples: Tensor
    effective_sample_size: Tensor
    num_denoiser_evaluations: int

    @property
    def mean(self) -> Tensor:
        """The mean of the samples, of shape (*batch, *signal_shape)."""
        return self.samples.mean(0)

    @property
    def std(self) -> Tensor:
        """The sample standard deviation. One sample says nothing about it, so it is then NaN."""
        return self.samples.std(0) if len(self.samples) > 1 else torch.full_like(self.samples[0], math.nan)


class FPSSMC:
    """A sampler for one prior and one measurement. Its runs share the validation and the factorizations.

    See `run_fps_smc` for the arguments.
    """

    @torch.no_grad()
    def __init__(
        self,
        prior: DiffusionPrior,
        measurement: LinearMeasurement,
        *,
        num_particles: int | None = None,
        num_steps: int | None = None,
        variant: Variant = "twisted",
        variance_schedule: VarianceSchedule = "ddim",
        variance_scale: float = 1.0,
    ) -> None:
        if not isinstance(prior, DiffusionPrior):
            raise InputError("prior must come from load_prior, GaussianMixturePrior or DiffusionPrior(denoiser, shape)")
        self.num_particles, self.num_steps = resolve_counts(prior, variant, num_particles, num_steps)
        self._prior = prior
        self._measurement = measurement.bind(prior.shape, get_float64_device(prior.device))
        if prior.is_image:
            self._measurement.check_pixel_range()
        self._sampler: Sampler[Any] = (
            TwistedSampler(prior, self._measurement, self.num_steps)
            if variant == "twisted"
            else DouSongSampler(prior, self._measurement, self.num_steps, variance_schedule, variance_scale)
        )

    @torch.no_grad()
    def run(
        self, num_samples: int, *, temperature: float = 1.0, seed: int | None = None, show_progress: bool = True
    ) -> FPSSMCResult:
        """Run `num_samples` independent filters. If a 16-bit network overflows, repeat them in float32."""
        check_seed(seed)
        check_count(num_samples, "num_samples")
        check_nonnegative(temperature, "temperature")
        if num_samples > (limit := MAX_NUM_SAMPLE_VALUES // (self._prior.shape.numel() * len(self._measurement.y))):
            raise InputError(f"num_samples must be at most {limit} for shape {tuple(self._prior.shape)}")
        try:
            return self._run(num_samples, temperature, seed, show_progress)
        except NonFiniteError as error:
            if not self._prior.increase_precision():
                raise NonFiniteError(f"the denoiser returned NaN or infinity in {self._prior.dtype}") from error
        return self.run(num_samples, temperature=temperature, seed=seed, show_progress=show_progress)

    def _run(self, num_samples: int, temperature: float, seed: int | None, show_progress: bool) -> FPSSMCResult:
        prior, y = self._prior, self._measurement.y
        # At temperature 0 all runs and all particles are equal.
        num_distinct_samples, num_particles = (num_samples, self.num_particles) if temperature else (1, 1)
        measurement_indices = torch.arange(len(y), device=y.device).repeat(num_distinct_samples)
        num_evaluations = len(measurement_indices) * num_particles * self.num_steps
        max_num_runs = max(1, _MAX_NUM_BATCH_VALUES // (num_particles * prior.shape.numel()))
        generator = create_generator(seed, y.device)
        prior.prepare(num_evaluations)
        description = "Sampling" if temperature else "Point estimate"
        with track_progress(description, num_evaluations, enabled=show_progress) as advance:
            batches = [
                self._run_batch(y[indices, None], num_particles, temperature, generator, advance)
                for indices in measurement_indices.split(max_num_runs)
            ]

        def concatenate(tensors: tuple[Tensor, ...]) -> Tensor:
            shape = *self._measurement.batch_shape, *tensors[0].shape[1:]
            return torch.cat(tensors).view(-1, *shape).expand(num_samples, *shape).contiguous()

        samples, effective_sample_size = map(concatenate, zip(*batches, strict=True))
        return FPSSMCResult(samples, effective_sample_size, num_evaluations)

    def _run_batch(
        self,
        y: Tensor,
        num_particles: int,
        temperature: float,
        generator: torch.Generator,
        advance: Callable[[int], None],
    ) -> tuple[Tensor, Tensor]:
        prior = self._prior
        # Resampling can drop a NaN particle, so all outputs are summed, and the sum is read once at the end.
        checksum = y.new_zeros(())

        def denoise(particles: Tensor, noise_std: float) -> Tensor:
            denoised = prior.denoise(particles.flatten(0, 1), noise_std)
            checksum.add_(denoised.sum())
            advance(len(denoised))
            return denoised.view(particles.shape)

        context = RunContext(y, num_particles, temperature, generator, denoise)
        state, sample_sizes = self._sampler.initialize(context), []
        for index in range(self.num_steps):
            state, log_weights = self._sampler.step(state, index, context)
            sample_sizes.append(compute_effective_sample_size(log_weights))
        samples = self._sampler.finalize(state, context)
        if not (checksum + samples.sum()).isfinite():
            raise NonFiniteError("the samples contain NaN or infinity")
        if prior.is_image:
            unclamped, samples = samples, samples.clamp(0, 1)
            if (samples - unclamped).abs().flatten(1).mean(1).max() > _MAX_MEAN_CLAMPED_DISTANCE:
                raise InputError(
                    f"no image in [0, 1] fits the measurement at noise_std={self._measurement.noise_std:g}: check the "
                    f"operator (--kernel) and the scale of y, and state its noise (--noise-std), rounding included"
                )
        return samples.to(prior.dtype).to(prior.device), torch.stack(sample_sizes, 1).to(prior.dtype).to(prior.device)


def resolve_counts(
    prior: DiffusionPrior, variant: Variant, num_particles: int | None = None, num_steps: int | None = None
) -> tuple[int, int]:
    """Return (num_particles, num_steps), validated, with the variant's default in place of None."""
    # On images, the weights of a few particles degenerate, and further steps are the better use of the network.
    defaults = {"twisted": (1, 20) if prior.is_image else (32, 100), "dou_song": (1, 1000)}
    check_choice(variant, defaults, "variant")
    num_particles = defaults[variant][0] if num_particles is None else num_particles
    num_steps = defaults[variant][1] if num_steps is None else num_steps
    check_count(num_particles, "num_particles")
    check_count(num_steps, "num_steps")
    if num_steps > _MAX_NUM_STEPS:
        raise InputError(f"num_steps must be at most {_MAX_NUM_STEPS}, got {num_steps}")
    if num_particles > (limit := _MAX_NUM_RUN_VALUES // prior.shape.numel()):
        raise InputError(f"num_particles must be at most {limit} for shape {tuple(prior.shape)}, got {num_particles}")
    return num_particles, num_steps


def run_fps_smc(
    prior: DiffusionPrior,
    measurement: LinearMeasurement,
    *,
    num_samples: int = 8,
    num_particles: int | None = None,
    num_steps: int | None = None,
    variant: Variant = "twisted",
    temperature: float = 1.0,
    seed: int | None = None,
    variance_schedule: VarianceSchedule = "ddim",
    variance_scale: float = 1.0,
    show_progress: bool = True,
) -> FPSSMCResult:
    """Sample x given y = A x + σ ε, with `num_samples` independent particle filters.

    Args:
        prior: From `load_prior`, or a `GaussianMixturePrior` or a `DiffusionPrior`. Its device is that of the run.
        measurement: The operator A, the data y and the noise σ.
        num_samples: Each filter gives one sample.
        num_particles: Particles in each filter. Default: 32 for "twisted" on a prior that is no image, and 1 otherwise.
        num_steps: Denoiser calls for each particle. Default: 20 for "twisted" on images, 100 on other signals, and
            1000 for "dou_song".
        variant: "twisted" converges to the posterior. "dou_song" is the published filter, which does not.
        temperature: Scales the variance of all sampled noise. 0 gives one deterministic point estimate.
        seed: Repeats a result on the same device. The global generators are never used.
        variance_schedule: For "dou_song": the paper's "ddim" variance c² β (1 − ᾱ′)/(1 − ᾱ), or the "marginal"
            variance c (1 − ᾱ′) of the authors' code.
        variance_scale: That c. The authors' code has 0.95 for inpainting, and 0.3 otherwise.
        show_progress: Whether to show a bar with the time remaining, on a terminal.

    Raises:
        InputError: Before sampling, for an invalid argument or a wrong adjoint.
        NumericalError: If a linear solve does not converge, or the denoiser's output is not finite in float32.
    """
    sampler = FPSSMC(
        prior,
        measurement,
        num_particles=num_particles,
        num_steps=num_steps,
        variant=variant,
        variance_schedule=variance_schedule,
        variance_scale=variance_scale,
    )
    return sampler.run(num_samples, temperature=temperature, seed=seed, show_progress=show_progress)
