"""Bootstrapped DQN with randomized prior functions (Osband, Aslanides and Cassirer, 2018)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pai_torch.core.errors import NonFiniteError
from pai_torch.core.validation import check_fraction, check_nonnegative
from pai_torch.models.standardization import compute_center_and_scale
from pai_torch.nn.adam import create_adam_state, step_adam
from pai_torch.nn.mlp import BatchedMLP
from pai_torch.rl.learner import convert_reward
from pai_torch.rl.mdp import check_discount
from pai_torch.rl.network_agent import NetworkAgent
from pai_torch.rl.spaces import convert_to_index, convert_to_vector

_TARGET_RATE = 0.1
_MASK_PROBABILITY = 0.8
_PRIOR_MARGIN = 3.0


@dataclass(eq=False, kw_only=True)
class BootstrappedDQNAgent(NetworkAgent):
    """Each member is Q = s·(f + `prior_scale`·p), where f learns by double Q-learning and the network p is random.

    An episode follows one member. Members learn from their own random subsets of the steps, so they disagree where
    the steps are few. ε-greedy DQN is `num_members=1, prior_scale=0, epsilon=0.1`.

    Actions are Discrete. Observations are Discrete, or flatten to at most 4,096 values.

    Args:
        prior_scale: About the standard deviation of a value with no data, relative to s.
        num_random_steps: Taken before learning starts. They fix the scale of each observed value, and s: the size
            of their discounted return, and at least 1.
        epsilon: The probability of a random action while exploring.
        batch_size, update_interval: A gradient step on `batch_size` stored steps follows every `update_interval` steps.
        hidden_sizes, learning_rate: Of each member's MLP, which Adam trains.
        buffer_size: The latest steps that are kept for training.
        device: "auto", "cpu" or "cuda".
    """

    num_members: int = 10
    prior_scale: float = 1.0
    epsilon: float = 0.0
    discount: float = 0.99
    batch_size: int = 64
    update_interval: int = 2
    num_random_steps: int = 200

    _SAVED_ATTRIBUTES = ("num_updates", "value_scale", "max_reward")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_discount(self.discount)
        check_nonnegative(self.prior_scale, "prior_scale")
        check_fraction(self.epsilon, "epsilon")
        self._actions, size = self._get_discrete_actions(), self._get_observation_size()
        self._is_indexed = isinstance(self.observation_space, spaces.Discrete)
        self._network = BatchedMLP([size, *self.hidden_sizes, len(self._actions)])
        generator = self._create_generator(torch.device("cpu"))
        weights = self._network.initialize_weights(self.num_members, generator)
        prior = self._network.build_prior()[1] * torch.randn(weights.shape, generator=generator, dtype=torch.float32)
        # Unit activations in the first layer, for one-hot inputs too. Without biases, distinct states are unrelated.
        for parameters in map(self._network.split_weights, (weights, prior)):
            parameters[0] *= size**0.5 if self._is_indexed else 1
        for bias in self._network.split_weights(prior)[1::2]:
            bias *= 0 if self._is_indexed else 0.3
        scaling = {"center": torch.zeros(size, dtype=torch.float64), "scale": torch.ones(size, dtype=torch.float64)}
        tensors = create_adam_state(weights) | {"target": weights.clone(), "prior": prior} | scaling
        self.tensors = {name: x.to(self._device) for name, x in tensors.items()}
        self.num_updates = self._member = 0
        self.value_scale, self.max_reward = 1.0, 0.0

    def start_episode(self) -> None:
        """Draw the member that the episode follows."""
        self._member = int(self._random.integers(self.num_members))

    def select_action(self, observation: Any, *, explore: bool = True) -> int:
        """Return the best action under the episode's member or, without `explore`, under the members' mean."""
        members = slice(self._member, self._member + 1) if explore else slice(None)
        values = self._compute_values(
            self.tensors["weights"], self._encode(self._convert(observation))[None, None], members
        )
        if explore and (self.buffer.num_steps < self.num_random_steps or self._random.random() < self.epsilon):
            return self._actions[self._random.integers(len(self._actions))]
        return self._actions[int(values.mean((0, 1)).argmax())]

    def sample_action_values(self, observation: Any) -> np.ndarray:
        """Return each member's values (member, action), which are approximate posterior samples."""
        inputs = self._encode(self._convert(observation))[None, None]
        return self.value_scale * self._compute_values(self.tensors["weights"], inputs)[:, 0].cpu().numpy()

    def update(self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool) -> None:
        """Learn from one step. `terminated` is false where only a time limit ended the episode."""
        reward = convert_reward(reward)
        is_used = (self._random.random(self.num_members) < _MASK_PROBABILITY) | (self.num_members == 1)
        self.buffer.add_step(
            observations=torch.stack([self._convert(observation), self._convert(next_observation)]),
            action=torch.tensor(convert_to_index(self.action_space, action, "action")),
            outcome=torch.tensor([reward, not terminated], dtype=torch.float32),
            mask=torch.from_numpy(is_used),
        )
        self.max_reward = max(self.max_reward, reward)
        if self.buffer.num_steps == self.num_random_steps:
            rewards, continuations = self.buffer["outcome"].T
            self.value_scale = max(1.0, float(rewards.abs().median() / (1 - self.discount * continuations.mean())))
            self.tensors |= {} if self._is_indexed else self._fit_scaling()
        if self.buffer.num_steps >= self.num_random_steps and not self.buffer.num_steps % self.update_interval:
            self._learn()

    def _convert(self, observation: Any) -> Tensor:
        convert = convert_to_index if self._is_indexed else convert_to_vector
        return torch.as_tensor(convert(self.observation_space, observation, "observation"), device=self._device)

    def _encode(self, observations: Tensor) -> Tensor:
        if self._is_indexed:
            return observations
        return ((observations - self.tensors["center"]) / self.tensors["scale"]).float()

    def _fit_scaling(self) -> dict[str, Tensor]:
        """Indicators stay as they are. A value with small changes so far is scaled by its bounds."""
        observations = self.buffer["observations"].flatten(0, 1)
        center, scale = compute_center_and_scale(observations)
        box: Any = spaces.flatten_space(self.observation_space)
        widths = torch.from_numpy(box.high.astype(float) - box.low).to(scale)
        is_indicator = ((observations == 0) | (observations == 1)).all(0)
        scale = (2 * scale).maximum(widths.where(widths < 1000 * scale, 0) / 10)
        return {"center": center.where(~is_indicator, 0), "scale": scale.where(~is_indicator, 1)}

    def _compute_values(self, weights: Tensor, inputs: Tensor, members: slice = slice(None)) -> Tensor:
        return self._network(weights[members], inputs) + self._compute_prior(inputs, members)

    def _compute_prior(self, inputs: Tensor, members: slice = slice(None)) -> Tensor:
        if not self.prior_scale:
            return torch.zeros(1, inputs.shape[1], 1, dtype=torch.float32, device=self._device)
        return self.prior_scale * self._network(self.tensors["prior"][members], inputs)

    def _learn(self) -> None:
        rows = torch.from_numpy(self._random.integers(len(self.buffer), size=self.batch_size)).to(self._device)
        observations, actions, outcomes, masks = (
            self.buffer[x][rows] for x in ("observations", "action", "outcome", "mask")
        )
        inputs, weights = self._encode(observations).transpose(0, 1), self.tensors["weights"]
        prior, next_prior = self._compute_prior(inputs.flatten(0, 1)[None]).chunk(2, 1)
        best_values, best_actions = (self._network(weights, inputs[1:]) + next_prior).max(2, keepdim=True)
        next_values = (self._network(self.tensors["target"], inputs[1:]) + next_prior).gather(2, best_actions)[..., 0]
        # A maximum over noisy values is too high, and the error compounds. It is limited by the lower of two
        # estimates, and by what the observed rewards and the prior allow.
        limit = (self.max_reward / (1 - self.discount) + _PRIOR_MARGIN * self.prior_scale) / self.value_scale
        next_values = next_values.minimum(best_values[..., 0]).clamp(max=limit)
        targets = outcomes[:, 0] / self.value_scale + self.discount * outcomes[:, 1] * next_values
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            values = (self._network(weights, inputs[:1]) + prior)[:, torch.arange(len(rows)), actions]
            loss = ((values - targets).square() * masks.T).mean()
            (gradients,) = torch.autograd.grad(loss, weights)
        if not loss.isfinite():
            raise NonFiniteError(
                f"the Q-learning loss is {float(loss.detach())}; scale the rewards and the observations"
            )
        step_adam(self.tensors, gradients, self.num_updates, self.learning_rate)
        self.tensors["target"].lerp_(self.tensors["weights"], _TARGET_RATE)
        self.num_updates += 1
