"""Probabilistic ensembles with trajectory sampling (Chua, Calandra, McAllister and Levine, 2018)."""

__lazy_modules__ = ["pai_torch.core.predictive"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.predictive import GaussianMixturePredictive
from pai_torch.core.validation import check_count
from pai_torch.nn.training import TrainingSettings
from pai_torch.rl.dynamics import DynamicsEnsemble
from pai_torch.rl.learner import convert_reward
from pai_torch.rl.network_agent import NetworkAgent
from pai_torch.rl.planning import Planner
from pai_torch.rl.spaces import convert_to_index, convert_to_vector

_BATCH_SIZE, _NUM_FIT_STEPS, _NUM_FIRST_FIT_STEPS = 64, 250, 1000


@dataclass(eq=False, kw_only=True)
class PETSAgent(NetworkAgent):
    """Learns the dynamics, the reward and termination, and plans `horizon` steps ahead before each action.

    Each candidate plan is simulated once by each member, with its noise. Observations are vectors. Actions are
    Discrete, or a bounded Box of floats.

    Args:
        num_candidates, num_iterations: Each action follows `num_iterations` rounds of the cross-entropy method, with
            `num_candidates` plans in each.
        reward_function: The known reward, from tensors (..., size) of observations, actions and next observations.
            They are float64 and on `device`, and a discrete action is one-hot. It returns the shape (...).
        num_random_steps: Taken before the first fit. The ensemble trains again after every `update_interval` steps.
        hidden_sizes, learning_rate: Of each member's MLP, which Adam trains.
        buffer_size: The latest steps that are kept for training.
        device: "auto", "cpu" or "cuda".
    """

    num_members: int = 5
    horizon: int = 20
    num_candidates: int = 100
    num_iterations: int = 2
    num_random_steps: int = 200
    update_interval: int = 50
    learning_rate: float = 5e-3
    reward_function: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.num_candidates, "num_candidates", minimum=4)
        actions, state_size = self.action_space, self._get_observation_size()
        if isinstance(self.observation_space, spaces.Discrete):
            self._reject_space("observation", "a vector")
        is_continuous = (
            isinstance(actions, spaces.Box) and actions.is_bounded() and np.issubdtype(actions.dtype, np.floating)
        )
        if not (is_continuous or isinstance(actions, spaces.Discrete)):
            self._reject_space("action", "a Discrete one, or a bounded Box of floats")
        self._state_bounds, self._action_bounds = map(self._get_bounds, (self.observation_space, actions))
        self._ensemble = DynamicsEnsemble(state_size, spaces.flatdim(actions), self.hidden_sizes)
        self._planner = Planner(self._decode_actions, self.num_members, self.num_candidates, self.num_iterations)
        self.start_episode()

    def start_episode(self) -> None:
        """Discard the last episode's plan."""
        self._plan = torch.zeros(
            self.horizon, spaces.flatdim(self.action_space), dtype=torch.float32, device=self._device
        )

    def select_action(self, observation: Any, *, explore: bool = True) -> Any:
        """Return the first action of the best plan, or a random one before the first fit. `explore` has no effect."""
        state, generator = self._convert(observation), self._create_generator()
        if self.tensors:
            plan = self._planner.improve_plan(
                partial(self._sample_step, generator=generator), state, self._plan, generator
            )
            self._plan = torch.cat([plan[1:], plan[-1:]])
        else:
            plan = 2 * torch.rand(self._plan.shape, generator=generator, device=self._device) - 1
        action = self._decode_actions(plan[0]).cpu().numpy()
        if isinstance(space := self.action_space, spaces.Box):
            return action.reshape(space.shape).astype(space.dtype).clip(space.low, space.high)
        return self._get_discrete_actions()[action.argmax()]

    def update(self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool) -> None:
        """Learn from one step. `terminated` is false where only a time limit ended the episode."""
        state = self._convert(observation)
        self.buffer.add_step(
            inputs=torch.cat([state, self._convert_action(action)]),
            targets=torch.cat([self._convert(next_observation) - state, state.new_tensor([convert_reward(reward)])]),
            terminations=torch.tensor(bool(terminated)),
        )
        num_later_steps = self.buffer.num_steps - self.num_random_steps
        if num_later_steps >= 0 and not num_later_steps % self.update_interval:
            self._fit_ensemble()

    def predict_distribution(self, observation: Any, action: Any) -> GaussianMixturePredictive:
        """Return the distribution of each value of the next observation, and last that of the reward."""
        if not self.tensors:
            raise InputError(f"the agent has no model before num_random_steps={self.num_random_steps} steps")
        state = self._convert(observation)
        means, stds, _ = self._ensemble.predict(
            self.tensors, torch.cat([state, self._convert_action(action)])[None, None]
        )
        return GaussianMixturePredictive(
            means[:, 0] + torch.cat([state, state.new_zeros(1)]), stds.new_zeros(1), stds[:, 0] ** 2
        )

    def export_parameters(self) -> dict[str, Any]:
        return super().export_parameters() | {"reward_function": self.reward_function is not None}

    @classmethod
    def _import_parameters(cls, parameters: dict[str, Any], user_objects: Mapping[str, Any]) -> dict[str, Any]:
        function = user_objects.get("reward_function")
        if parameters["reward_function"] and function is None:
            raise InputError("the agent has a known reward; pass it as load_model(path, reward_function=...)")
        return super()._import_parameters(parameters, user_objects) | {"reward_function": function}

    def _get_bounds(self, space: spaces.Space[Any]) -> tuple[Tensor, ...]:
        box: Any = spaces.flatten_space(space)
        return tuple(torch.tensor(x, dtype=torch.float64, device=self._device) for x in (box.low, box.high))

    def _convert(self, observation: Any) -> Tensor:
        return torch.from_numpy(convert_to_vector(self.observation_space, observation, "observation")).to(self._device)

    def _convert_action(self, action: Any) -> Tensor:
        if isinstance(self.action_space, spaces.Discrete):
            convert_to_index(self.action_space, action, "action")
        return torch.from_numpy(convert_to_vector(self.action_space, action, "action")).to(self._device)

    def _decode_actions(self, plans: Tensor) -> Tensor:
        """A plan has a score for each discrete action, and takes the highest."""
        if isinstance(self.action_space, spaces.Discrete):
            return torch.nn.functional.one_hot(plans.argmax(-1), plans.shape[-1]).double()
        lower, upper = self._action_bounds
        return lower.lerp(upper, (plans.double() + 1) / 2)

    def _sample_step(
        self, states: Tensor, actions: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        actions = actions.expand(len(states), -1, -1)
        means, stds, terminations = self._ensemble.predict(self.tensors, torch.cat([states, actions], -1))
        # All candidates share their noise, so that it does not decide between them.
        noise = torch.randn(
            len(states), 1, states.shape[2], generator=generator, dtype=states.dtype, device=states.device
        )
        next_states = (states + means[..., :-1]).addcmul(stds[..., :-1], noise).clamp(*self._state_bounds)
        if self.reward_function is None:
            return next_states, means[..., -1], 1 - terminations
        rewards = torch.as_tensor(self.reward_function(states, actions, next_states), device=states.device)
        if rewards.shape != states.shape[:2]:
            raise InputError(f"reward_function must return shape {tuple(states.shape[:2])}, got {tuple(rewards.shape)}")
        return next_states, rewards, 1 - terminations

    def _fit_ensemble(self) -> None:
        generator, num_steps = self._create_generator(torch.device("cpu")), _NUM_FIT_STEPS
        if (weights := self.tensors.get("weights")) is None:
            weights = self._ensemble.network.initialize_weights(self.num_members, generator)
            num_steps = _NUM_FIRST_FIT_STEPS
        settings = TrainingSettings(num_steps, _BATCH_SIZE, self.learning_rate, generator.initial_seed())
        inputs, targets, terminations = (self.buffer[name] for name in ("inputs", "targets", "terminations"))
        self.tensors = self._ensemble.fit(weights, inputs, targets, terminations, settings)
