"""The loop that runs any Markov chain sampler until its diagnostics pass, or its budget ends."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pai_torch.inference.diagnostics import Diagnostics

_MAX_NUM_ROUNDS = 4
_MAX_NUM_DOUBLINGS = 4
# With a higher R-hat, more samples from the same adaptation are unlikely to help.
_MAX_EXTENDABLE_R_HAT = 1.3
_MAX_NUM_VALUES = 2**28


class Sampler(Protocol):
    num_gradients: int

    def warm_up(self, round_index: int) -> None:
        """Adapt. Later rounds adapt for longer, and take smaller steps."""

    def sample(self, num_samples: int) -> tuple[Tensor, Tensor]:
        """Return positions (chain, sample, size), and whether each transition diverged."""


def run_until_converged(
    sampler: Sampler,
    diagnose: Callable[[Tensor, Tensor], Diagnostics],
    num_samples: int,
    max_num_gradients: int,
) -> tuple[Tensor, Tensor, Diagnostics]:
    """Double a run that mixes slowly. After divergences, or if that does not help, adapt again and start a new one."""
    for round_index in range(_MAX_NUM_ROUNDS):
        sampler.warm_up(round_index)
        positions, is_divergent = sampler.sample(num_samples)
        for num_doublings in range(_MAX_NUM_DOUBLINGS + 1):
            diagnostics = diagnose(positions, is_divergent)
            if not diagnostics.problems or sampler.num_gradients > max_num_gradients:
                return positions, is_divergent, diagnostics
            is_extendable = (
                "diverged" not in diagnostics.problems[0] and (diagnostics.r_hat or 1) < _MAX_EXTENDABLE_R_HAT
            )
            if not is_extendable or num_doublings == _MAX_NUM_DOUBLINGS or 2 * positions.numel() > _MAX_NUM_VALUES:
                break
            more = sampler.sample(positions.shape[1])
            positions, is_divergent = torch.cat([positions, more[0]], 1), torch.cat([is_divergent, more[1]], 1)
    return positions, is_divergent, diagnostics
