"""A network as a function of flat weights, so that members, chains and posterior samples are rows of one tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ForwardOptions:
    """What a forward pass needs besides the weights.

    Attributes:
        statistics: The running means and variances of normalization layers, (member, size). Training updates them.
        is_training: Otherwise, no output depends on the other rows, and all rows share their dropout masks.
        dropout_rates: One for each member.
        variances: Those of independent Gaussian weights, whose noise is then drawn for each row's activations (local
            reparameterization; Kingma, Salimans and Welling, 2015).
    """

    statistics: Tensor | None = None
    is_training: bool = False
    generator: torch.Generator | None = None
    dropout_rates: Tensor | None = None
    variances: Tensor | None = None

    def sample_normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, dtype=like.dtype, device=like.device)

    def drop_units(self, values: Tensor, rates: Tensor, shape: Sequence[int]) -> Tensor:
        """The generator's device does not depend on that of `values`, so neither do the masks."""
        assert self.generator is not None
        uniform = torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.generator.device)
        return values * uniform.to(values).ge_(rates).div_(1 - rates)


class Network(ABC):
    """Maps weights (member, size) and inputs (1 or member, row, ...) to outputs (member, row, num_outputs).

    `shapes` are those of the parameters, in order. With `has_constant_output`, the first parameter is the last output.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], has_constant_output: bool) -> None:
        self.shapes, self.has_constant_output = [(1, 1)] * has_constant_output + list(shapes), has_constant_output
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self.sizes)

    def __call__(self, weights: Tensor, inputs: Tensor, options: ForwardOptions | None = None) -> Tensor:
        return self.apply_parameters(self.split_weights(weights), inputs, options or ForwardOptions())

    def split_weights(self, weights: Tensor) -> list[Tensor]:
        return [x.view(-1, *shape) for x, shape in zip(weights.split(self.sizes, 1), self.shapes, strict=True)]

    def apply_parameters(self, parameters: Sequence[Tensor], inputs: Tensor, options: ForwardOptions) -> Tensor:
        variances = None if options.variances is None else self.split_weights(options.variances)
        if not self.has_constant_output:
            return self._apply(parameters, variances, inputs, options)
        outputs = self._apply(parameters[1:], variances and variances[1:], inputs, options)
        constant = parameters[0].expand(*outputs.shape[:2], 1)
        if variances:
            constant = constant + variances[0].sqrt() * options.sample_normal(constant)
        return torch.cat([outputs, constant], -1)

    def initialize_weights(self, num_members: int, generator: torch.Generator) -> Tensor:
        """Return float32 weights on the CPU."""
        constant = torch.zeros(num_members, int(self.has_constant_output), dtype=torch.float32)
        return torch.cat([constant, self._initialize_weights(num_members, generator)], 1)

    def initialize_statistics(self, num_members: int) -> Tensor:
        return torch.zeros(num_members, 0, dtype=torch.float32)

    def build_prior(self) -> tuple[Tensor, Tensor]:
        """Return the means and the standard deviations of weights that keep activations near unit scale."""
        means, stds = self._build_prior()
        constant = means.new_zeros(int(self.has_constant_output))
        return torch.cat([constant, means]), torch.cat([constant + 3, stds])

    @abstractmethod
    def _apply(
        self, parameters: Sequence[Tensor], variances: Sequence[Tensor] | None, inputs: Tensor, options: ForwardOptions
    ) -> Tensor: ...

    @abstractmethod
    def _initialize_weights(self, num_members: int, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def _build_prior(self) -> tuple[Tensor, Tensor]: ...
