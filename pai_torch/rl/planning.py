"""Planning by the cross-entropy method (CEM), over any model of the dynamics."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# From states (particle, candidate, size) and actions (1, candidate, size): the next states, the rewards, and the
# probabilities that the episode continues.
type Dynamics = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_ELITE_FRACTION = 0.1
# Of the noise at neighboring steps. Independent noise averages out, and rarely tries a sustained action.
_CORRELATION = 0.8


def run_cem(
    objective: Callable[[Tensor], Tensor],
    mean: Tensor,
    num_candidates: int,
    num_iterations: int,
    generator: torch.Generator,
) -> Tensor:
    """Return the best point found in [−1, 1], for an `objective` to maximize over (candidate, *mean.shape) points.

    Each iteration fits a Gaussian to its best candidates. Noise is correlated along the first axis of `mean`.
    """
    steps = torch.arange(len(mean), dtype=mean.dtype, device=mean.device)
    root = torch.linalg.cholesky(_CORRELATION ** (steps[:, None] - steps).abs())
    std, best = torch.ones_like(mean), mean
    for _ in range(num_iterations):
        noise = torch.randn(num_candidates, *mean.shape, generator=generator, dtype=mean.dtype, device=mean.device)
        candidates = (mean + std * (root @ noise)).clamp(-1, 1)
        candidates[0], candidates[1] = mean, best
        returns = objective(candidates).nan_to_num(-torch.inf, -torch.inf)
        elites = candidates[returns.topk(max(2, round(_ELITE_FRACTION * num_candidates))).indices]
        best, mean, std = elites[0], elites.mean(0), std.lerp(elites.std(0), 0.7)
    return best


@dataclass(frozen=True)
class Planner:
    """`decode` maps a plan's values in [−1, 1] to the actions that the dynamics take."""

    decode: Callable[[Tensor], Tensor]
    num_particles: int
    num_candidates: int
    num_iterations: int

    def improve_plan(self, dynamics: Dynamics, state: Tensor, plan: Tensor, generator: torch.Generator) -> Tensor:
        """Return the (step, size) plan with the highest return from `state`, averaged over the particles."""

        def compute_returns(plans: Tensor) -> Tensor:
            states = state.expand(self.num_particles, len(plans), -1)
            returns, survivals = torch.zeros_like(states[..., 0]), torch.ones_like(states[..., 0])
            for actions in self.decode(plans)[None].unbind(2):
                states, rewards, continuations = dynamics(states, actions)
                returns, survivals = returns.addcmul(survivals, rewards), survivals * continuations
            return returns.mean(0)

        return run_cem(compute_returns, plan, self.num_candidates, self.num_iterations, generator)
