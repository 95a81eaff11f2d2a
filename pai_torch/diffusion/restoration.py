"""Restoration of an image: a point estimate, and posterior samples that say how sure it is."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import torch
from PIL import Image
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.metrics import compute_psnr
from pai_torch.core.validation import check_count, check_seed
from pai_torch.diffusion.fps_smc import MAX_NUM_SAMPLE_VALUES, Variant
from pai_torch.diffusion.photographs.sampler import PhotographSampler
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.priors.checkpoints import DEFAULT_PRIOR, load_prior
from pai_torch.diffusion.tasks import BlurKernel, RestorationTask, build_task
from pai_torch.io.images import DecodedImage, ImageSource

type PriorSource = DiffusionPrior | str | os.PathLike[str] | None

# By default, draw the first of these counts that fits in the time limit, and otherwise none.
_DEFAULT_SAMPLE_COUNTS = (8, 4)
_MAX_DEFAULT_SAMPLING_SECONDS = 300
_MIN_NUM_LONG_JOB_PIXELS = 400 * 32**2


@dataclass(frozen=True)
class Restoration:
    """The result of `restore_image`. Tensors are float32 in [0, 1], on the CPU, with the input's channels.

    Attributes:
        task: The measurement that was inverted: its `name`, `observation`, `operator`, `noise_std` and `hole`.
        estimate: The point estimate, of shape (channel, height, width). For "dou_song" it is a sample.
        samples: Posterior samples, of shape (num_samples, channel, height, width). There may be none.
        num_particles: The count that was used, which is the default if the argument was None.
        num_steps: Likewise.
        num_denoiser_evaluations: Images of the prior's size that were denoised, for the estimate and the samples.
        device: Where the denoiser ran.
    """

    task: RestorationTask
    estimate: Tensor
    samples: Tensor
    num_particles: int
    num_steps: int
    num_denoiser_evaluations: int
    device: torch.device

    @property
    def image(self) -> Image.Image:
        """The point estimate as a PIL image, with the input's alpha channel."""
        return self.task.build_image(self.estimate).to_pil()

    @cached_property
    def mean(self) -> Tensor | None:
        """The mean of the samples, or None if there are none."""
        return self.samples.mean(0) if len(self.samples) else None

    @cached_property
    def std(self) -> Tensor | None:
        """The standard deviation of the samples, or None if there are fewer than two."""
        return self.samples.std(0) if len(self.samples) > 1 else None

    @property
    def psnr(self) -> float | None:
        """The estimate's PSNR in dB against the input, where the task hid a central box of it."""
        return None if self.task.truth is None else compute_psnr(self.estimate, self.task.truth)


def restore_image(
    image: ImageSource | DecodedImage,
    mask: ImageSource | None = None,
    prior: PriorSource = None,
    *,
    invert_mask: bool = False,
    dilate_mask: int = 0,
    factor: int | None = None,
    downsampling_kernel: str = "bicubic",
    blur_kernel: BlurKernel | None = None,
    noise_std: float | None = None,
    variant: Variant = "twisted",
    num_samples: int | None = None,
    num_particles: int | None = None,
    num_steps: int | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    show_progress: bool = True,
    on_start: Callable[[RestorationTask, float | None], None] | None = None,
    on_estimate: Callable[[DecodedImage], None] | None = None,
) -> Restoration:
    """Inpaint `image`, enlarge it by `factor`, or remove `blur_kernel` from it.

    Args:
        image: A path or a PIL image.
        mask: White, or paint, where the image is to be filled. With no `mask`, `factor` or `blur_kernel`, the hole is
            the transparent pixels or, if there are none, a central box.
        prior: A prior, a Hub name or a checkpoint directory. Default: google/ddpm-cifar10-32.
        invert_mask: Whether to fill the pixels that the mask does not mark instead.
        dilate_mask: Pixels by which the hole grows on each side.
        factor: The integer by which the height and the width are multiplied.
        downsampling_kernel: How the image is taken to have been shrunk: "box", "bicubic" or "lanczos".
        blur_kernel: A Gaussian's standard deviation in pixels, or a 2-D array or a file, which is scaled to sum to 1.
        noise_std: The image's noise on the 0-1 scale. Default: 0 to inpaint, 0.005 to enlarge and 0.01 to deblur.
        num_samples: Default: 8, or 4 or 0 where more would take over five minutes.
        num_steps: Default: as in `run_fps_smc` at the prior's own size. At other sizes, "twisted" takes 12 steps,
            or 6 on a CPU if more than 1024² pixels change.
        device: Where to load a prior that is given by name.
        on_start: Called once the arguments are validated, with the task and, for a long job, the expected seconds
            for the point estimate and any samples that `num_samples` requests.
        on_estimate: Called with the point estimate, before the samples are drawn.

    See `run_fps_smc` for the other arguments.
    """
    check_seed(seed)
    check_count(num_samples or 0, "num_samples", minimum=0)
    task = build_task(
        image,
        mask=mask,
        invert_mask=invert_mask,
        dilate_mask=dilate_mask,
        factor=factor,
        downsampling_kernel=downsampling_kernel,
        blur_kernel=blur_kernel,
        noise_std=noise_std,
    )
    _check_num_samples(task, num_samples)
    if not isinstance(prior, DiffusionPrior):
        prior = load_prior(DEFAULT_PRIOR if prior is None else prior, device=device)
    sampler = PhotographSampler(task, prior, variant, num_particles, num_steps)
    # The published variant has no point estimate. Its seed differs, so that this sample is not drawn twice.
    temperature, estimate_seed = float(variant == "dou_song"), None if seed is None else seed ^ 1
    num_evaluations = sampler.count_evaluations(1, temperature)
    if on_start:
        total = num_evaluations + sampler.count_evaluations(num_samples or 0, temperature=1)
        on_start(task, _predict_seconds(prior, total))

    start_time = perf_counter()
    estimate = sampler.run(1, temperature, estimate_seed, show_progress)[0]
    seconds_per_sample = (perf_counter() - start_time) * sampler.count_evaluations(1, temperature=1) / num_evaluations
    if on_estimate:
        on_estimate(task.build_image(estimate))

    if num_samples is None:
        limit = min(_MAX_DEFAULT_SAMPLING_SECONDS / seconds_per_sample, _compute_max_num_samples(task))
        num_samples = next((count for count in _DEFAULT_SAMPLE_COUNTS if count <= limit), 0)
    samples = sampler.run(num_samples, 1.0, seed, show_progress) if num_samples else estimate[None][:0]
    num_evaluations += sampler.count_evaluations(num_samples, temperature=1)
    return Restoration(task, estimate, samples, sampler.num_particles, sampler.num_steps, num_evaluations, prior.device)


def check_task(
    task: RestorationTask,
    prior: DiffusionPrior,
    *,
    variant: Variant,
    num_samples: int | None,
    num_particles: int | None,
    num_steps: int | None,
) -> None:
    """Raise InputError if `restore_image` would refuse `task` with these arguments. The network is not evaluated."""
    _check_num_samples(task, num_samples)
    PhotographSampler(task, prior, variant, num_particles, num_steps)


def _compute_max_num_samples(task: RestorationTask) -> int:
    return MAX_NUM_SAMPLE_VALUES // (len(task.observation.pixels) * math.prod(task.output_size))


def _check_num_samples(task: RestorationTask, num_samples: int | None) -> None:
    if (num_samples or 0) > (max_num_samples := _compute_max_num_samples(task)):
        raise InputError(f"num_samples must be at most {max_num_samples} for this image, got {num_samples}")


@torch.no_grad()
def _predict_seconds(prior: DiffusionPrior, num_evaluations: int) -> float | None:
    """Return the denoiser's time for a long job, from one batch after a warm-up, and None for a short job."""
    if num_evaluations * prior.shape[1:].numel() < _MIN_NUM_LONG_JOB_PIXELS:
        return None
    batch = torch.full((max(1, prior.max_batch_size // 2), *prior.shape), 0.5)
    prior.denoise(batch, 0.1)
    start_time = perf_counter()
    prior.denoise(batch, 0.1)
    return (perf_counter() - start_time) * num_evaluations / len(batch)
