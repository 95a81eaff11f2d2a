"""Pyro's NUTS kernel on a `Target`, one chain after another in this process."""

import torch
from pyro.infer import NUTS
from torch import Tensor

from pai_torch.inference.hmc import EnsembleHMC
from pai_torch.inference.target import Target

_TARGET_ACCEPTANCE_RATES = (0.8, 0.95, 0.99)
_NUM_WARMUP_ITERATIONS = 100
_MAX_TREE_DEPTH = 8


class SequentialNUTS:
    """The kernels use the global generator, and see coordinates that a short run of HMC has whitened."""

    def __init__(self, target: Target, positions: Tensor, generator: torch.Generator) -> None:
        self._target, ensemble = target, EnsembleHMC(target, positions, generator)
        ensemble.approach()
        self._metric, self._positions, self.num_gradients = ensemble.metric, ensemble.state.positions, 0
        self._kernels: list[NUTS] = []

    def warm_up(self, round_index: int) -> None:
        target_rate = _TARGET_ACCEPTANCE_RATES[min(round_index, len(_TARGET_ACCEPTANCE_RATES) - 1)]
        num_iterations, self._center = _NUM_WARMUP_ITERATIONS * 2**round_index, self._positions.mean(0)
        # The first half refines the shared metric, and the second adapts each chain's step size.
        for is_final in (False, True):
            self._whitened, self._kernels = list(self._metric.apply_inverse(self._positions - self._center)), []
            for whitened in self._whitened:
                kernel = NUTS(
                    potential_fn=self._compute_potential,
                    step_size=0.5,
                    adapt_mass_matrix=False,
                    target_accept_prob=target_rate,
                    max_tree_depth=_MAX_TREE_DEPTH,
                )
                kernel.initial_params = {"whitened": whitened}
                with torch.enable_grad():
                    kernel.setup(num_iterations // 2)
                self._kernels.append(kernel)
            positions = self.sample(num_iterations // 2)[0][:, num_iterations // 8 :].flatten(0, 1)
            if not is_final:
                self._metric = self._metric.refine(positions, self._target.evaluate(positions)[1])

    def sample(self, num_samples: int) -> tuple[Tensor, Tensor]:
        whitened = self._positions.new_empty(len(self._kernels), num_samples, self._target.size)
        is_divergent = torch.zeros_like(whitened[..., 0], dtype=torch.bool)
        for chain, kernel in enumerate(self._kernels):
            for index in range(num_samples):
                num_divergences = len(kernel._divergences)
                with torch.enable_grad():
                    parameters = kernel.sample({"whitened": self._whitened[chain]})
                whitened[chain, index] = self._whitened[chain] = parameters["whitened"].detach()
                is_divergent[chain, index] = len(kernel._divergences) > num_divergences
        positions = self._center + self._metric.apply(whitened)
        self._positions = positions[:, -1]
        return positions, is_divergent

    def _compute_potential(self, parameters: dict[str, Tensor]) -> Tensor:
        """Return the negative log density, as a linear function with the right gradient."""
        whitened = parameters["whitened"]
        values, gradients = self._target.evaluate(self._center + self._metric.apply(whitened.detach()[None]))
        self.num_gradients += 1
        return -values[0] - self._metric.apply_transpose(gradients)[0] @ (whitened - whitened.detach())
