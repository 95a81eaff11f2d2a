"""A prior from a DDPM's network."""

import math

import torch
from torch import Tensor, nn

from pai_torch.core.validation import check_choice
from pai_torch.diffusion.covariance import Covariance
from pai_torch.diffusion.priors.acceleration import TunedNetwork
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.priors.schedule import NoiseSchedule

_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


class DDPMPrior(DiffusionPrior):
    """An image prior from `network`, which maps (√ᾱ x + √(1 − ᾱ) z, timestep) to `prediction_type`, x in [−1, 1].

    Output channels after the image's (a learned variance) are ignored.
    """

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, int, int],
        schedule: NoiseSchedule,
        *,
        prediction_type: str = "epsilon",
        mean: Tensor | None = None,
        covariance: Covariance | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        check_choice(prediction_type, _PREDICTION_TYPES, "prediction_type")
        super().__init__(self._denoise, shape, mean=mean, covariance=covariance, is_image=True, device=device)
        self.schedule, self.prediction_type = schedule, prediction_type
        self.network = TunedNetwork(network, shape, self.device)
        self.max_batch_size = self.network.max_batch_size

    def prepare(self, num_evaluations: int) -> None:
        self.network.prepare(num_evaluations)

    def increase_precision(self) -> bool:
        return self.network.increase_precision()

    def _denoise(self, noisy: Tensor, noise_std: float) -> Tensor:
        centered, level = 2 * noisy - 1, 2 * noise_std
        alpha = 1 / math.sqrt(1 + level**2)
        output = self.network(alpha * centered, self.schedule.compute_timestep(level))[:, : self.shape[0]]
        match self.prediction_type:
            case "epsilon":
                clean = centered - level * output
            case "v_prediction":
                clean = alpha**2 * centered - alpha * level * output
            case _:
                clean = output
        # The clamp alone would turn an overflow into a saturated pixel.
        return torch.where(clean.isfinite(), (clean.clamp(-1, 1) + 1) / 2, math.nan)
