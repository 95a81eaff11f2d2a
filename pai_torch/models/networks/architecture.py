"""The choice of a network for the data, in a form that a saved file can hold."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from pai_torch.core.errors import InputError
from pai_torch.core.seeding import seed_global_generators
from pai_torch.nn.base import Network
from pai_torch.nn.cnn import build_cnn
from pai_torch.nn.mlp import BatchedMLP
from pai_torch.nn.modules import ModuleNetwork


def has_embedding(module: nn.Module | None) -> bool:
    return module is not None and any(isinstance(x, nn.Embedding | nn.EmbeddingBag) for x in module.modules())


@dataclass(frozen=True)
class Architecture:
    """`kind` is "mlp", "cnn" or "module". `sizes` are the layers' of an MLP, or a CNN's channels and outputs."""

    kind: str
    sizes: list[int]
    has_constant_output: bool = False
    takes_indices: bool = False

    @classmethod
    def from_module(
        cls, module: nn.Module, example: Tensor, allowed_sizes: tuple[int, ...], learns_noise: bool
    ) -> Self:
        """A module with no noise output gets a constant one."""
        network = ModuleNetwork(module)
        # An embedding layer may get its indices as they are, or from a column that the module converts.
        for takes_indices in (False, True):
            inputs = example.long() if takes_indices else example.float()
            try:
                outputs = network(network.initialize_weights(1, torch.Generator()), inputs)
                break
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                if takes_indices or not has_embedding(module):
                    raise InputError(f"network fails on inputs of shape {tuple(inputs.shape[1:])}: {error}") from error
        if network.returns_probabilities(inputs):
            raise InputError("network ends in a sigmoid or a softmax; remove it, since its outputs must be unbounded")
        size = outputs.shape[-1]
        if size not in allowed_sizes:
            raise InputError(f"network must have {' or '.join(map(str, allowed_sizes))} outputs, but has {size}")
        return cls("module", [size], learns_noise and size == 1, takes_indices)

    def build_network(self, module: nn.Module | None, is_pretrained: bool, seed: int = 0) -> Network:
        if self.kind == "mlp":
            return BatchedMLP(self.sizes, "silu", self.has_constant_output)
        if self.kind == "cnn":
            with seed_global_generators(seed):
                return ModuleNetwork(build_cnn(*self.sizes))
        if module is None:
            raise InputError("the model holds a user's own network; pass it as load_model(path, network=...)")
        return ModuleNetwork(module, is_pretrained=is_pretrained, has_constant_output=self.has_constant_output)
