"""Adam on one tensor of batched weights. An optimizer object would import the compiler, which takes seconds."""

import torch
from torch import Tensor
from torch.optim.adam import adam


def create_adam_state(weights: Tensor) -> dict[str, Tensor]:
    return {"weights": weights, "first_moment": torch.zeros_like(weights), "second_moment": torch.zeros_like(weights)}


def step_adam(state: dict[str, Tensor], gradients: Tensor, step: int, learning_rate: float) -> None:
    """Update `state` in place. `step` counts the earlier updates."""
    adam(
        [state["weights"]],
        [gradients.contiguous()],
        [state["first_moment"]],
        [state["second_moment"]],
        [],
        [gradients.new_full((), step, dtype=torch.float32)],
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.99,
        lr=learning_rate,
        weight_decay=0.0,
        eps=1e-8,
        maximize=False,
    )
