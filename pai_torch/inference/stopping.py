"""The loop that runs any Markov chain sampler until its diagnostics pass, or its budget ends."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pai_torch.inference.diagnostics import has_excess_divergences
from pai_torch.inference.posterior import Posterior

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
    build_posterior: Callable[[Tensor, Tensor], Posterior],
    num_samples: int,
    max_num_gradients: int,
) -> Posterior:
    """Double a run that mixes slowly. After divergences, or if that does not help, adapt again and start a new one."""
    for round_index in range(_MAX_NUM_ROUNDS):
        sampler.warm_up(round_index)
        positions, is_divergent = sampler.sample(num_samples)
        for num_doublings in range(_MAX_NUM_DOUBLINGS + 1):
            posterior = build_posterior(positions, is_divergent)
            if posterior.converged or sampler.num_gradients > max_num_gradients:
                return posterior
            r_hat = posterior.diagnostics.r_hat or 1
            is_extendable = r_hat < _MAX_EXTENDABLE_R_HAT and not has_excess_divergences(is_divergent)
            if not is_extendable or num_doublings == _MAX_NUM_DOUBLINGS or 2 * positions.numel() > _MAX_NUM_VALUES:
                break
            more = sampler.sample(positions.shape[1])
            positions, is_divergent = torch.cat([positions, more[0]], 1), torch.cat([is_divergent, more[1]], 1)
    return posterior
