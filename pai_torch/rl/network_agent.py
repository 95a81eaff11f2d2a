"""What the agents with a batched ensemble share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, get_float64_device, resolve_device
from pai_torch.core.validation import check_count, check_positive
from pai_torch.rl.agent import Agent
from pai_torch.rl.replay import ReplayBuffer


@dataclass(eq=False, kw_only=True)
class NetworkAgent(Agent):
    """`tensors` holds the weights, and whatever else learning changes besides `buffer`."""

    hidden_sizes: Sequence[int] = (64, 64)
    learning_rate: float = 1e-3
    buffer_size: int = 100_000
    device: str | torch.device = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.learning_rate, "learning_rate")
        self.hidden_sizes = tuple(self.hidden_sizes)
        for size in self.hidden_sizes:
            check_count(size, "each of hidden_sizes")
        self._device = get_float64_device(resolve_device(self.device))
        self.buffer = ReplayBuffer(self.buffer_size, self._device)
        self.tensors: dict[str, Tensor] = {}

    def export_parameters(self) -> dict[str, Any]:
        return super().export_parameters() | {"hidden_sizes": list(self.hidden_sizes), "device": str(self.device)}

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"tensors": self.tensors, "buffer": self.buffer.export_state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.tensors = {name: x.to(self._device) for name, x in state["tensors"].items()}
        self.buffer.load_state(state["buffer"])

    def _create_generator(self, device: torch.device | None = None) -> torch.Generator:
        return create_generator(self.draw_seed(), device or self._device)
