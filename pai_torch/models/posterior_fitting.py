"""The use of `infer_posterior` by the estimators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.seeding import draw_seed
from pai_torch.inference import Posterior, infer_posterior

_BATCH_SIZE = 256
_MINIBATCH_METHODS = ("svi", "sgld", "sghmc")


def select_batch_size(method: str, num_rows: int) -> int | None:
    """The gradient noise of a minibatch grows with the row count, unless the batch grows with its root."""
    return max(_BATCH_SIZE, 4 * int(num_rows**0.5)) if method in _MINIBATCH_METHODS else None


def infer_from_rows(
    program: Callable[..., Any],
    features: Tensor,
    targets: Tensor,
    method: str,
    generator: torch.Generator,
    device: torch.device,
) -> Posterior:
    seed = draw_seed(generator)
    return infer_posterior(program, (features, targets), method=method, seed=seed, device=device, show_progress=False)


def thin_samples(posterior: Posterior, names: list[str], num_samples: int) -> dict[str, Tensor]:
    """Return at most `num_samples` values of each site, evenly spaced over the chains."""
    total = posterior.is_divergent.numel()
    indices = torch.linspace(0, total - 1, min(total, num_samples)).long()
    return {name: posterior.samples[name].flatten(0, 1)[indices] for name in names}
