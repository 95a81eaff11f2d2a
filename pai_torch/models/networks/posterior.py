"""A posterior over a network's weights, and the outputs of its samples."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.nn.base import ForwardOptions, Network

_NUM_GROUP_WEIGHTS = 2**22
_LINEARIZATION_STEP = 1e-3


@dataclass(frozen=True)
class WeightPosterior:
    """The samples are the rows of `weights`, or `num_samples` perturbations of its one row that `seed` determines.

    Attributes:
        statistics: Sample i has the normalization statistics of row i, modulo their count.
        stds: Those of independent Gaussian weights.
        dropout_rate: Each sample has one mask for all rows.
        offsets: Samples (sample, size) of a change to the last weights, in which the network is linearized.
    """

    weights: Tensor
    statistics: Tensor
    num_samples: int = 0
    seed: int = 0
    stds: Tensor | None = None
    dropout_rate: float | None = None
    offsets: Tensor | None = None

    def move_to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})  # type: ignore[arg-type]

    def compute_outputs(self, network: Network, inputs: Tensor) -> Tensor:
        """Map inputs (1, row, ...) to (sample, row, output). The samples are the same in each call."""
        generator = create_generator(self.seed, torch.device("cpu"))
        dtype = torch.float64 if inputs.dtype == torch.float64 else torch.float32
        group_size = max(1, _NUM_GROUP_WEIGHTS // network.size // len(self.statistics)) * len(self.statistics)
        options, outputs = ForwardOptions(self.statistics, generator=generator), []
        for samples in torch.arange(self.num_samples or len(self.weights)).split(2 * group_size):
            weights = self.weights[samples % len(self.weights)].to(dtype)
            if self.stds is not None:
                # Antithetic pairs remove the first-order error of the mean.
                noise = torch.randn((len(samples) + 1) // 2, network.size, generator=generator, dtype=torch.float32)
                weights += self.stds * torch.cat([noise, -noise])[: len(samples)].to(weights)
            if self.offsets is not None:
                weights[:, -self.offsets.shape[1] :] += _LINEARIZATION_STEP * self.offsets[samples]
            if self.dropout_rate is not None:
                options = replace(options, dropout_rates=weights.new_full((len(samples),), self.dropout_rate))
            outputs.append(network(weights, inputs, options).double())
        if self.offsets is None:
            return torch.cat(outputs)
        center = network(self.weights.to(dtype), inputs, options).double()
        return center + (torch.cat(outputs) - center) / _LINEARIZATION_STEP
