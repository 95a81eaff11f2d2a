"""The latest steps of an agent, as named tensors that grow with their rows."""

from typing import Any

import torch
from torch import Tensor


class ReplayBuffer:
    """Step i is in row i modulo `capacity`."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.num_steps, self._capacity, self._device = 0, capacity, device
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return min(self.num_steps, self._capacity)

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name][: len(self)]

    def add_step(self, **values: Tensor) -> None:
        row = self.num_steps % self._capacity
        for name, value in values.items():
            column = self._columns.get(name, value.new_empty(0, *value.shape, device=self._device))
            if row == len(column):
                column = torch.cat([column, column.new_empty(min(row + 256, self._capacity - row), *value.shape)])
            column[row], self._columns[name] = value, column
        self.num_steps += 1

    def export_state(self) -> dict[str, Any]:
        return {"num_steps": self.num_steps, "columns": {name: self[name] for name in self._columns}}

    def load_state(self, state: dict[str, Any]) -> None:
        self.num_steps, self._columns = state["num_steps"], {x: y.to(self._device) for x, y in state["columns"].items()}
