"""Multilayer perceptrons, with one batched matrix product for each layer."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pai_torch.nn.base import ForwardOptions, Network

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "silu": functional.silu}


class BatchedMLP(Network):
    """`layer_sizes` begin with the inputs and end with the outputs. Dropout applies to the hidden units.

    Integer inputs (member, row) stand for one-hot vectors.
    """

    def __init__(self, layer_sizes: Sequence[int], activation: str = "relu", has_constant_output: bool = False) -> None:
        self._layers, self._activate = list(itertools.pairwise(layer_sizes)), _ACTIVATIONS[activation]
        super().__init__([shape for layer in self._layers for shape in (layer, (1, layer[1]))], has_constant_output)

    def _apply(
        self, parameters: Sequence[Tensor], variances: Sequence[Tensor] | None, inputs: Tensor, options: ForwardOptions
    ) -> Tensor:
        values = inputs.expand(len(parameters[0]), *inputs.shape[1:])
        for index in range(0, len(parameters), 2):
            if index:
                values = self._activate(values)
                if (rates := options.dropout_rates) is not None:
                    shape = len(values), values.shape[1] if options.is_training else 1, values.shape[2]
                    values = options.drop_units(values, rates.view(-1, 1, 1), shape)
            if values.is_floating_point():
                means = torch.baddbmm(parameters[index + 1], values, parameters[index])
            else:
                means = parameters[1] + parameters[0].gather(
                    1, values[..., None].expand(-1, -1, parameters[0].shape[2])
                )
            if variances:
                stds = torch.baddbmm(variances[index + 1], values * values, variances[index]).sqrt()
                means = means.addcmul(stds, options.sample_normal(stds))
            values = means
        return values

    def _initialize_weights(self, num_members: int, generator: torch.Generator) -> Tensor:
        bounds = torch.cat([torch.full(((rows + 1) * columns,), rows**-0.5) for rows, columns in self._layers]).float()
        return bounds * (2 * torch.rand(num_members, len(bounds), generator=generator, dtype=torch.float32) - 1)

    def _build_prior(self) -> tuple[Tensor, Tensor]:
        stds = [
            torch.full((size,), std, dtype=torch.float32)
            for rows, columns in self._layers
            for size, std in ((rows * columns, (2 / rows) ** 0.5), (columns, 1.0))
        ]
        return torch.zeros_like(torch.cat(stds)), torch.cat(stds)
