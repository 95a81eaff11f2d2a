"""A Gaussian mixture, whose denoiser has a closed form."""

import torch
from torch import Tensor

from pai_torch.core.devices import get_float64_device, resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.diffusion.priors.base import DiffusionPrior


class GaussianMixturePrior(DiffusionPrior):
    """The prior Σₖ weights[k] · N(means[k], std[k]² I), with its exact denoiser in float64.

    Args:
        weights: Of shape (num_components,). They are scaled to sum to 1.
        means: Of shape (num_components, *signal_shape). With one axis, signals have shape (1,).
        std: One positive number, or one for each component.
        device: "auto" is CUDA if available. MPS has no float64, so the CPU replaces it.
    """

    def __init__(
        self, weights: TensorLike, means: TensorLike, std: TensorLike, *, device: str | torch.device = "auto"
    ) -> None:
        weights, means = convert_to_float64(weights, "weights"), convert_to_float64(means, "means")
        std = convert_to_float64(std, "std")
        if weights.ndim != 1 or (weights < 0).any() or not weights.any():
            raise InputError("weights must be a vector of numbers that are not negative, with a positive sum")
        if means.shape[:1] != weights.shape:
            raise InputError(f"means needs one row for each of {len(weights)} weights, got shape {tuple(means.shape)}")
        if std.shape not in ((), weights.shape) or (std <= 0).any():
            raise InputError(f"std must be one positive number or {len(weights)} of them, got {std.tolist()}")
        shape = means.shape[1:] or torch.Size([1])
        weights, means, variances = weights / weights.sum(), means.reshape(len(means), -1), std.expand_as(weights) ** 2
        mean = weights @ means
        centered = means - mean
        covariance = weights @ variances
        if len(weights) > 1:
            covariance = centered.T * weights @ centered + covariance * torch.eye(len(mean))
        super().__init__(
            self._denoise,
            shape,
            mean=mean.view(shape),
            covariance=covariance,
            device=get_float64_device(resolve_device(device)),
            dtype=torch.float64,
            max_batch_size=max(1, 2**24 // max(means.shape)),
        )
        self.noise_std_range = 0.1 * float(std.min()), self.noise_std_range[1]
        self._center, self._centered_means = mean.to(self.device), centered.to(self.device)
        self._log_weights, self._variances = weights.log().to(self.device), variances.to(self.device)

    def _denoise(self, noisy: Tensor, noise_std: float) -> Tensor:
        points, means = noisy.flatten(1) - self._center, self._centered_means
        total_variances = self._variances + noise_std**2
        squared_distances = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
        log_densities = -0.5 * (squared_distances / total_variances + points.shape[1] * total_variances.log())
        responsibilities = (self._log_weights + log_densities).softmax(1)
        gains = self._variances / total_variances
        denoised = (responsibilities * (1 - gains)) @ means + (responsibilities @ gains)[:, None] * points
        return (denoised + self._center).view(noisy.shape)
