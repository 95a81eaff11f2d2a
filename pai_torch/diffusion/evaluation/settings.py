"""The settings that determine the result of an evaluation."""

import os
from dataclasses import dataclass

from pai_torch.core.errors import InputError
from pai_torch.core.metrics import get_max_interval_probability
from pai_torch.core.validation import check_count, check_seed
from pai_torch.diffusion.evaluation.degradations import MIN_IMAGE_SIZE, TASK_NAMES
from pai_torch.diffusion.fps_smc import Variant
from pai_torch.diffusion.priors.checkpoints import DEFAULT_PRIOR
from pai_torch.io.images import MAX_NUM_PIXELS


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """`size` is the side of the central square that each image is cropped and resized to. None keeps its own size.

    See `restore_image` for the sampler's settings.
    """

    task: str = "box"
    prior: str | os.PathLike[str] = DEFAULT_PRIOR
    size: int | None = None
    noise_std: float = 0.025
    variant: Variant = "twisted"
    num_samples: int = 8
    num_particles: int | None = None
    num_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        # settings.json stores the path as a string.
        object.__setattr__(self, "prior", os.fspath(self.prior))
        if self.task not in TASK_NAMES:
            raise InputError(f"task must be one of {', '.join(TASK_NAMES)}, got {self.task!r}")
        if not 0 <= self.noise_std < 1:
            raise InputError(f"noise_std is on the 0-1 scale of pixel values, got {self.noise_std:g}")
        if self.size is not None:
            check_count(self.size, "size", minimum=MIN_IMAGE_SIZE)
            if self.size**2 > MAX_NUM_PIXELS:
                raise InputError(f"size={self.size} exceeds the limit of {MAX_NUM_PIXELS // 10**6} megapixels")
        check_count(self.num_samples, "num_samples", minimum=2)
        check_seed(self.seed)

    @property
    def interval_probability(self) -> float:
        """0.9, or the probability of the samples' range where there are fewer than 19."""
        return min(0.9, get_max_interval_probability(self.num_samples))
