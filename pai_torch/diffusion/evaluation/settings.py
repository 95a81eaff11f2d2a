"""The settings that determine the result of an evaluation."""

import os
from dataclasses import dataclass

from pai_torch.core.errors import InputError
from pai_torch.core.metrics import get_max_interval_probability
from pai_torch.core.validation import check_choice, check_count, check_seed
from pai_torch.diffusion.evaluation.degradations import MIN_IMAGE_SIZE, TASK_NAMES
from pai_torch.diffusion.fps_smc import Variant
from pai_torch.diffusion.priors.checkpoints import DEFAULT_PRIOR
from pai_torch.diffusion.tasks import check_pixel_noise_std
from pai_torch.io.images import MAX_NUM_PIXELS


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """The settings of `evaluate_restoration`. A run resumes only if they are unchanged.

    Attributes:
        task: "box" hides a central square of half the shorter side, and "random" 92% of the pixels. "sr4" is bicubic
            downsampling by 4, "gaussian-blur" has a standard deviation of 3 pixels, and "motion-blur" a random kernel.
        prior: A Hub name or a path, as for `load_prior`.
        size: The side in pixels of the central square that each image is cropped and resized to. None keeps its size.
        noise_std: The Gaussian noise that is added to the measurement, on the 0-1 scale.
        num_samples: Posterior samples for each image, at least 2.
        seed: With the content of an image, it determines that image's measurement and samples.

    See `run_fps_smc` for `variant`, `num_particles` and `num_steps`.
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
        check_choice(self.task, TASK_NAMES, "task")
        check_pixel_noise_std(self.noise_std)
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
