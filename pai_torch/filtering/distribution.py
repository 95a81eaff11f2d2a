"""A linear Gaussian state-space model as a Pyro distribution over whole series."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, check_count
from pai_torch.filtering.arguments import broadcast_batch_shapes, can_inspect_values, convert_sequence
from pai_torch.filtering.factors import compute_lower_root
from pai_torch.filtering.kalman import compute_log_likelihood
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.system import build_system


class StateSpaceDistribution(TorchDistribution):
    """The distribution of (num_steps, observation_size) observations. `log_prob` skips those that are NaN."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self, model: LinearGaussianStateSpaceModel, num_steps: int, controls: TensorLike | None = None
    ) -> None:
        check_count(num_steps, "num_steps")
        self.model = model
        self.controls = None if controls is None else convert_sequence(controls, "controls", None)
        control_shape = () if self.controls is None else self.controls.shape[:-2]
        batch_shape = broadcast_batch_shapes({"model": model.batch_shape, "controls": control_shape})
        super().__init__(torch.Size(batch_shape), torch.Size([num_steps, model.observation_size]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        value = value[:, None] if value.ndim == 1 else value
        if value.shape[-2:] != self.event_shape:
            raise InputError(f"observations must end in the shape {tuple(self.event_shape)}, got {tuple(value.shape)}")
        return compute_log_likelihood(self.model, value, self.controls, device=value.device)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Simulate series with the global generator, as Pyro expects. The initial state must not be diffuse."""
        placeholder = self.model.transition_matrix.new_zeros((*sample_shape, *self.batch_shape, *self.event_shape))
        system, layout = build_system(self.model, placeholder, self.controls, placeholder.device)
        if not can_inspect_values():
            # Pyro's vectorized predictive runs fall back to a loop, where the prior can be checked.
            raise RuntimeError("StateSpaceDistribution.sample does not support torch.vmap")
        if system.initial_covariance.isinf().any():
            raise InputError("a diffuse initial state cannot be sampled; pass a finite initial_covariance")
        num_series, num_steps = system.observations.shape[:2]

        def sample_noise(covariance: Tensor, length: int) -> Tensor:
            return (
                compute_lower_root(covariance)
                @ covariance.new_empty(num_series, length, covariance.shape[-1], 1).normal_()
            )

        inputs = sample_noise(system.transition_covariance, num_steps)
        inputs = inputs if system.offsets is None else inputs + system.offsets
        transitions = system.transition_matrix.expand(num_series, num_steps, -1, -1)
        states = [(system.initial_means + sample_noise(system.initial_covariance, 1))[:, 0]]
        for transition, step_input in zip(transitions.unbind(1)[:-1], inputs.unbind(1), strict=False):
            states.append(torch.baddbmm(step_input, transition, states[-1]))
        signal = system.observation_matrix @ torch.stack(states, 1)
        return layout.restore((signal + sample_noise(system.observation_covariance, num_steps))[..., 0])
