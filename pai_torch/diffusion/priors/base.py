"""A prior: a denoiser and a Gaussian approximation of the distribution that it denoises."""

import math
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from pai_torch.core.devices import resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, check_count, convert_to_float64
from pai_torch.diffusion.covariance import Covariance, build_natural_image_covariance
from pai_torch.diffusion.measurement import BoundMeasurement
from pai_torch.diffusion.priors.schedule import NoiseSchedule
from pai_torch.diffusion.scale_fitting import estimate_covariance_scale


class Denoiser(Protocol):
    """The function that defines a `DiffusionPrior`. Its input and its output have the shape (batch, *signal_shape)."""

    def __call__(self, noisy: Tensor, noise_std: float, /) -> Tensor:
        """Return E[x | x + noise_std · z = noisy] for a batch, in the signal's own units: [0, 1] for images."""


class DiffusionPrior:
    """The distribution that `denoiser` denoises.

    Args:
        denoiser: Called without gradients, on tensors of `dtype` on `device`.
        shape: The shape of one signal. (channel, height, width) with no `covariance` means an image in [0, 1].
        mean: The mean of the Gaussian approximation. Default: 0.5 for an image, and 0 otherwise.
        covariance: Its covariance Λ: a scalar, a variance for each value, or a matrix. Default for an image: the
            spectrum of natural images, with its scale fitted to each measurement.
        is_image: Whether signals lie in [0, 1], so that samples are clamped. Default: whether `covariance` is None.
        noise_std_range: The lowest and the highest noise level of the twisted variant. Default: from Λ.
        device: Where `denoiser` runs. "auto" is CUDA or MPS if available, and otherwise the CPU.
        dtype: That of the input of `denoiser`, and of the samples. Conditioning always runs in float64.
        max_batch_size: The most signals in one call of `denoiser`.
    """

    # See `build_iterative_solver`. At 0, conditioning is exact.
    relative_nugget = 0.0

    def __init__(
        self,
        denoiser: Denoiser,
        shape: tuple[int, ...],
        *,
        mean: TensorLike | None = None,
        covariance: Covariance | TensorLike | None = None,
        is_image: bool | None = None,
        noise_std_range: tuple[float, float] | None = None,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        max_batch_size: int = 64,
    ) -> None:
        check_count(max_batch_size, "max_batch_size")
        self.denoiser, self.shape = denoiser, torch.Size(shape)
        self.device, self.dtype, self.max_batch_size = resolve_device(device), dtype, max_batch_size
        self.is_image = covariance is None if is_image is None else is_image
        self.fit_covariance_scale = covariance is None
        self.schedule = NoiseSchedule.build_linear()

        if covariance is None:
            if len(shape) != 3:
                raise InputError(f"covariance is required, since shape {tuple(shape)} is not (channel, height, width)")
            covariance = build_natural_image_covariance(shape)
        self.covariance = (
            covariance if isinstance(covariance, Covariance) else Covariance.from_array(covariance, self.shape)
        )
        mean = convert_to_float64(0.5 * self.is_image if mean is None else mean, "mean")
        try:
            self.mean = mean.expand(self.shape)
        except RuntimeError as error:
            raise InputError(f"mean has shape {tuple(mean.shape)}, but signals have shape {tuple(shape)}") from error

        self.noise_std_range = noise_std_range or self._select_noise_std_range()
        if not 0 < self.noise_std_range[0] < self.noise_std_range[1] < math.inf:
            raise InputError(f"noise_std_range must be positive and increasing, got {noise_std_range}")

    @property
    def schedule_scale(self) -> float:
        """The length, in the signal's units, of one unit of `schedule`."""
        if self.is_image:
            return 0.5
        # The linear schedule spans 0.01 to 157, which suits signals with a standard deviation from 0.5 to 16.
        std = float(self.covariance.variances.mean().sqrt())
        return std / min(max(std, 0.5), 16.0)

    def denoise(self, noisy: Tensor, noise_std: float) -> Tensor:
        """Call the denoiser on a batch of any size, dtype and device, and return its output in that same form."""
        outputs = []
        for chunk in noisy.split(self.max_batch_size):
            # Cast before the transfer, and back after it: the device may have no float64.
            output = self.denoiser(chunk.to(self.dtype, copy=True).to(self.device), noise_std)
            if output.shape != chunk.shape:
                raise InputError(f"the denoiser returned shape {tuple(output.shape)} for shape {tuple(chunk.shape)}")
            outputs.append(output.to(noisy.device).to(noisy.dtype))
        return torch.cat(outputs)

    def get_covariance(self, measurement: BoundMeasurement) -> Covariance:
        """Return Λ for this measurement, on its device."""
        covariance = self.covariance.to(measurement.y.device)
        if not self.fit_covariance_scale:
            return covariance
        scale = estimate_covariance_scale(self.mean.to(measurement.y.device), covariance, measurement)
        return replace(covariance, variances=scale * covariance.variances)

    def prepare(self, num_evaluations: int) -> None:
        """Called before a run, so that a subclass can invest in speed that `num_evaluations` will repay."""

    def increase_precision(self) -> bool:
        """Called after a non-finite output. Return whether the run should be repeated in a higher precision."""
        return False

    def _select_noise_std_range(self) -> tuple[float, float]:
        if self.is_image:
            return 0.025, 3 * math.sqrt(self.shape[-2:].numel()) / 32
        variances = self.covariance.variances
        return 0.01 * float(variances.mean().sqrt()), 2 * float(variances.max().sqrt())
