"""The log density of `NetworkProgram` for a batch of weights, in float32 and one chunk of rows at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.rows import Batch, Rows


@dataclass(frozen=True)
class NetworkDensity:
    """A position is weights / `scales`. Normalization layers use the fixed `statistics`."""

    fit: NetworkFit
    prior_means: Tensor
    prior_stds: Tensor
    rows: Rows
    statistics: Tensor
    scales: Tensor

    def evaluate(self, positions: Tensor, batches: Iterable[Batch] | None = None) -> tuple[Tensor, Tensor]:
        """Return values, up to a constant, and gradients. With `batches`, they are unbiased estimates."""
        weights = (positions * self.scales).float()
        values, gradients = self.evaluate_likelihood(weights, batches or self.rows.iterate_chunks())
        values -= ((weights - self.prior_means) / self.prior_stds).square().sum(1, dtype=torch.float64) / 2
        return values, self.add_prior_gradients(weights, gradients).to(positions.dtype)

    def add_prior_gradients(self, weights: Tensor, gradients: Tensor) -> Tensor:
        """Return the gradients at the positions, from the likelihood's at the weights."""
        return gradients.addcdiv(self.prior_means - weights, self.prior_stds.square()) * self.scales

    def compute_gradients(self, positions: Tensor) -> Tensor:
        return self.evaluate(positions)[1]

    def evaluate_likelihood(self, weights: Tensor, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        total, gradients, num_rows = weights.new_zeros(len(weights), dtype=torch.float64), torch.zeros_like(weights), 0
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            for inputs, targets in batches:
                outputs = self.fit.network(weights, inputs, ForwardOptions(self.statistics))
                losses = self.fit.likelihood.compute_losses(outputs, targets)
                gradients += torch.autograd.grad(losses.sum(), weights)[0]
                total += losses.detach().sum(1, dtype=torch.float64)
                num_rows += losses.shape[1]
        return -len(self.rows) / num_rows * total, -len(self.rows) / num_rows * gradients
