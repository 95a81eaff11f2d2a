"""FPS-SMC for a restoration task of any size, one window at a time."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, get_float64_device
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.diffusion.fps_smc import Variant, resolve_counts, run_fps_smc
from pai_torch.diffusion.measurement import LinearMeasurement
from pai_torch.diffusion.operators import BlurOperator, ComposedOperator, InpaintingOperator
from pai_torch.diffusion.operators.base import OperatorLike
from pai_torch.diffusion.photographs.contrast import fit_contrast_gain
from pai_torch.diffusion.photographs.multiscale import MultiscalePrior
from pai_torch.diffusion.photographs.spectrum_fitting import fit_gaussian
from pai_torch.diffusion.photographs.tiling import plan_tiling
from pai_torch.diffusion.photographs.windows import Window, plan_windows
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.samplers.dou_song import compute_dou_song_levels
from pai_torch.diffusion.samplers.twisted import compute_twisted_levels
from pai_torch.diffusion.tasks import RestorationTask

_MIN_NOISE_STD = 0.01
# The highest noise level, for each pixel of a window's radius and at least.
_NOISE_STD_PER_PIXEL = 0.5
_MIN_HIGHEST_NOISE_STD = 0.5
# On a CPU, a job over more pixels takes fewer steps by default: half of them keep most of the gain.
_NUM_STEPS, _NUM_STEPS_FOR_LARGE_JOBS, _MAX_NUM_SMALL_JOB_PIXELS = 12, 6, 1024**2
_MAX_NUM_WINDOW_PIXELS = 4096**2


class PhotographSampler:
    """Restores `task` with `prior`: directly if their sizes are equal, and otherwise through `MultiscalePrior`.

    A window is conditioned on the pixels that earlier windows filled, so a sample is coherent along a long hole.
    """

    def __init__(
        self,
        task: RestorationTask,
        prior: DiffusionPrior,
        variant: Variant,
        num_particles: int | None,
        num_steps: int | None,
    ) -> None:
        if len(prior.shape) != 3 or prior.shape[0] not in (1, 3):
            raise InputError(f"the prior must be over gray or RGB images, but has shape {tuple(prior.shape)}")
        if len(task.observation.pixels) > prior.shape[0]:
            raise InputError("the image is in color, but the prior is for gray images")
        self._task, self._prior, self._variant = task, prior, variant
        self._is_native = task.output_size == prior.shape[1:]
        if self._is_native:
            height, width = task.output_size
            target = torch.ones(height, width, dtype=torch.bool) if task.hole is None or task.noise_std else task.hole
            self._windows = [Window((slice(0, height), slice(0, width)), target, radius=0)]
        else:
            self._windows = plan_windows(task, max(prior.shape[1:]))
            if (num_pixels := max(window.target.numel() for window in self._windows)) > _MAX_NUM_WINDOW_PIXELS:
                raise InputError(
                    f"the hole or the kernel needs a window of {num_pixels / 1e6:.0f} megapixels, above the limit of "
                    f"{_MAX_NUM_WINDOW_PIXELS / 1e6:.0f}: shrink the image"
                )
            if num_steps is None and variant == "twisted":
                is_large = sum(int(window.target.sum()) for window in self._windows) > _MAX_NUM_SMALL_JOB_PIXELS
                num_steps = _NUM_STEPS_FOR_LARGE_JOBS if is_large and prior.device.type == "cpu" else _NUM_STEPS
        self.num_particles, self.num_steps = resolve_counts(prior, variant, num_particles, num_steps)
        self.num_evaluations_per_particle = sum(map(self._count_tiles, self._windows))

    def count_evaluations(self, num_samples: int, temperature: float) -> int:
        return self.num_evaluations_per_particle * (num_samples * self.num_particles if temperature else 1)

    def run(self, num_samples: int, temperature: float, seed: int | None, show_progress: bool) -> Tensor:
        """Return float32 samples on the CPU, with the input's channels."""
        task, pixels = self._task, self._task.observation.pixels
        if task.hole is None:
            samples, is_known = torch.empty(num_samples, len(pixels), *task.output_size), None
        else:
            samples, is_known = pixels.repeat(num_samples, 1, 1, 1), ~task.hole
        seeds = torch.randint(2**62, (len(self._windows),), generator=create_generator(seed, torch.device("cpu")))
        num_evaluations = self.count_evaluations(num_samples, temperature)
        self._prior.prepare(num_evaluations)
        description = "Sampling" if temperature else "Point estimate"
        with track_progress(description, num_evaluations, enabled=show_progress) as advance:
            for window, window_seed in zip(self._windows, seeds.tolist(), strict=True):
                canvas = samples[:, :, *window.area]
                if is_known is None:
                    measurement = self._measure_input(window, num_samples)
                else:
                    measurement = self._build_measurement(InpaintingOperator(is_known[window.area]), canvas)
                    is_known[window.area] |= window.target
                result = run_fps_smc(
                    self._build_prior(window, measurement, advance),
                    measurement,
                    num_samples=1,
                    num_particles=self.num_particles,
                    num_steps=self.num_steps,
                    variant=self._variant,
                    temperature=temperature,
                    seed=window_seed,
                    show_progress=False,
                )
                restored = result.samples[0].cpu().float()
                restored = restored.mean(1, keepdim=True) if len(pixels) == 1 else restored
                canvas.copy_(torch.where(window.target, restored, canvas))
        return samples

    def _measure_input(self, window: Window, num_samples: int) -> LinearMeasurement:
        operator, pixels = self._task.operator, self._task.observation.pixels
        factor = self._task.output_size[0] // pixels.shape[1]
        y = pixels[:, *(slice(span.start // factor, span.stop // factor) for span in window.area)]
        y = y.expand(num_samples, -1, -1, -1)
        if not isinstance(operator, BlurOperator) or y.shape[2:] == pixels.shape[1:]:
            return self._build_measurement(operator, y)
        # Near a cut, y depends on pixels outside the window, so it is left out.
        is_valid = torch.zeros(y.shape[2:], dtype=torch.bool)
        valid_area = (
            slice(size // 2 * (span.start > 0), span.stop - span.start - size // 2 * (span.stop < limit))
            for span, size, limit in zip(window.area, operator.kernel.shape, pixels.shape[1:], strict=True)
        )
        is_valid[*valid_area] = True
        return self._build_measurement(ComposedOperator(operator, InpaintingOperator(is_valid)), y)

    def _build_measurement(self, operator: OperatorLike, y: Tensor) -> LinearMeasurement:
        # A gray image fills each channel of an RGB prior. The copies together must weigh as one measurement.
        noise_std = self._task.noise_std * math.sqrt(self._prior.shape[0] / y.shape[1])
        return LinearMeasurement(operator, y.expand(-1, self._prior.shape[0], -1, -1), noise_std)

    def _build_prior(
        self, window: Window, measurement: LinearMeasurement, advance: Callable[[int], None]
    ) -> DiffusionPrior:
        if self._is_native:

            def denoise(noisy: Tensor, noise_std: float) -> Tensor:
                denoised = self._prior.denoiser(noisy, noise_std)
                advance(len(noisy))
                return denoised

            prior = copy.copy(self._prior)
            prior.denoiser = denoise
            return prior
        shape = torch.Size([self._prior.shape[0], *window.target.shape])
        bound = measurement.bind(shape, get_float64_device(self._prior.device))
        mean, covariance = fit_gaussian(bound)
        # The levels of dou_song are those of the prior's schedule, which a gain would not scale.
        is_amplified = self._task.hole is not None and self._variant == "twisted"
        gain = fit_contrast_gain(bound, mean, window) if is_amplified else 1.0
        noise_std_range = self._get_noise_std_range(window)
        return MultiscalePrior(self._prior, mean, covariance, window.target, noise_std_range, advance, gain)

    def _get_noise_std_range(self, window: Window) -> tuple[float, float]:
        return _MIN_NOISE_STD, max(_MIN_HIGHEST_NOISE_STD, _NOISE_STD_PER_PIXEL * window.radius)

    def _count_tiles(self, window: Window) -> int:
        if self._variant == "dou_song":
            levels = compute_dou_song_levels(self._prior, self.num_steps)
        else:
            levels = compute_twisted_levels(self._get_noise_std_range(window), self.num_steps)
        if self._is_native:
            return len(levels)
        tile_size = self._prior.shape[1], self._prior.shape[2]
        return sum(len(plan_tiling(window.target, tile_size, level).corners) for level in levels)
