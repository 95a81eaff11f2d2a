"""The settings that determine the result of training."""

import math
import os
from dataclasses import dataclass, replace
from typing import Self

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_count, check_positive, check_seed
from pai_torch.io.images import MAX_NUM_PIXELS

_NETWORK_DEFAULTS = {"size": 32, "num_base_channels": 64, "num_residual_blocks": 2, "dropout": 0.1}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The settings of `train_prior`. A run resumes only if they are unchanged.

    `size`, `num_base_channels`, `num_residual_blocks` and `dropout` describe a new network, so exclude `prior`.

    Attributes:
        prior: The Hub name or the directory of the checkpoint to fine-tune. None trains from scratch.
        size: The side of the training crops in pixels, a multiple of 8. Default: 32.
        num_base_channels: The U-Net's width at its highest resolution, a multiple of 8. Default: 64.
        num_residual_blocks: At each resolution. Default: 2.
        dropout: The dropout probability in the residual blocks. Default: 0.1.
        num_steps: Optimizer steps.
        batch_size: Images in one step, summed over the processes.
        learning_rate: The peak of the schedule. Default: 2e-4, or 2e-5 with `prior`.
        ema_decay: The decay for each step of the moving average of the weights. The saved prior has that average.
        min_crop_fraction: The smallest side of a random crop, as a fraction of the largest crop that fits the image.
        flip: Whether to mirror half of the crops horizontally.
        mixed_precision: Whether to use a 16-bit type, where the device has native support for one.
        seed: Determines the initial weights, the order and the crops of the images, and the noise.
    """

    prior: str | os.PathLike[str] | None = None
    size: int | None = None
    num_base_channels: int | None = None
    num_residual_blocks: int | None = None
    dropout: float | None = None
    num_steps: int = 10_000
    batch_size: int = 32
    learning_rate: float | None = None
    ema_decay: float = 0.999
    min_crop_fraction: float = 1.0
    flip: bool = True
    mixed_precision: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.prior is not None:
            # settings.json stores the path as a string.
            object.__setattr__(self, "prior", os.fspath(self.prior))
        for name in _NETWORK_DEFAULTS:
            if self.prior is not None and getattr(self, name) is not None:
                raise InputError(f"{name} cannot be combined with prior, whose checkpoint defines the network")
        for name in ("size", "num_base_channels", "num_residual_blocks", "num_steps", "batch_size"):
            if (count := getattr(self, name)) is not None:
                check_count(count, name)
                if name in ("size", "num_base_channels") and count % 8:
                    raise InputError(f"{name} must be a multiple of 8, got {count}")
        for name in ("dropout", "ema_decay"):
            if not 0 <= (value := getattr(self, name) or 0) < 1:
                raise InputError(f"{name} must be in [0, 1), got {value}")
        if self.learning_rate is not None:
            check_positive(self.learning_rate, "learning_rate")
        if not 0.05 <= self.min_crop_fraction <= 1:
            raise InputError(f"min_crop_fraction must be in [0.05, 1], got {self.min_crop_fraction}")
        if (self.size or 0) > self.min_crop_fraction * math.sqrt(MAX_NUM_PIXELS):
            raise InputError(
                f"size={self.size} with min_crop_fraction={self.min_crop_fraction:g} needs images above the limit of "
                f"{MAX_NUM_PIXELS // 10**6} megapixels"
            )
        check_seed(self.seed)

    def fill_defaults(self) -> Self:
        """Return a copy in which each None that has a default is replaced by it."""
        defaults = {"learning_rate": 2e-4, **_NETWORK_DEFAULTS} if self.prior is None else {"learning_rate": 2e-5}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})  # type: ignore[arg-type]
