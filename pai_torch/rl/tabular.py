"""Agents for finite state spaces: posterior sampling, and Q-learning as its baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pai_torch.core.validation import check_fraction, check_positive
from pai_torch.rl.agent import Agent
from pai_torch.rl.learner import convert_reward, update_moments
from pai_torch.rl.mdp import check_discount, run_policy_iteration
from pai_torch.rl.spaces import convert_to_index, count_values

_MAX_NUM_TABLE_VALUES = 20_000_000


@dataclass(eq=False, kw_only=True)
class _TabularAgent(Agent):
    discount: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        check_discount(self.discount)
        self._actions, self._num_states = self._get_discrete_actions(), count_values(self.observation_space) or 0
        if not self._num_states:
            self._reject_space("observation", "a Discrete one, or a Tuple of them")

    def _create_table(self, *shape: int) -> np.ndarray:
        if np.prod((self._num_states, len(self._actions), *shape), dtype=float) > _MAX_NUM_TABLE_VALUES:
            self._reject_space("observation", f"fewer states, for a table of at most {_MAX_NUM_TABLE_VALUES:,} values")
        return np.zeros((self._num_states, len(self._actions), *shape))

    def _convert_state(self, observation: Any) -> int:
        return convert_to_index(self.observation_space, observation, "observation")

    def _convert_step(self, observation: Any, action: Any, reward: float) -> tuple[tuple[int, int], float]:
        pair = self._convert_state(observation), convert_to_index(self.action_space, action, "action")
        return pair, convert_reward(reward)


@dataclass(eq=False, kw_only=True)
class QLearningAgent(_TabularAgent):
    """ε-greedy Q-learning, for Discrete actions, and observations that are Discrete or a Tuple of them.

    Its step size after n visits is (H + 1)/(H + n), for H = 1/(1 − `discount`) up to 10.

    Args:
        epsilon: The probability of a random action while exploring.

    Attributes:
        action_values, counts: The estimates and the visits, (state, action).
    """

    epsilon: float = 0.1

    _SAVED_ATTRIBUTES = ("action_values", "counts")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.epsilon, "epsilon")
        self.action_values, self.counts = self._create_table(), self._create_table()

    def select_action(self, observation: Any, *, explore: bool = True) -> int:
        """Return the action with the highest value or, with `explore` and probability `epsilon`, a random one."""
        values = self.action_values[self._convert_state(observation)]
        is_random = explore and self._random.random() < self.epsilon
        return self._actions[self._select_maximum(np.zeros_like(values) if is_random else values)]

    def update(self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool) -> None:
        """Learn from one step. `terminated` is false where only a time limit ended the episode."""
        pair, target = self._convert_step(observation, action, reward)
        if not terminated:
            target += self.discount * self.action_values[self._convert_state(next_observation)].max()
        self.counts[pair] += 1
        horizon = min(1 / (1 - self.discount), 10)
        self.action_values[pair] += (horizon + 1) / (horizon + self.counts[pair]) * (target - self.action_values[pair])


@dataclass(eq=False, kw_only=True)
class PSRLAgent(_TabularAgent):
    """Posterior sampling (Osband, Russo and Van Roy, 2013): each episode follows the optimum of one sampled MDP.

    The prior counts as one visit of each state and action. Its next state, or termination, is uniform, and its reward
    is normal, at the highest reward so far. Its standard deviation is the rewards' range, and at least `reward_scale`.
    Actions are Discrete, and observations are Discrete or a Tuple of them.

    Attributes:
        transition_counts: (state, action, next state), with termination last.
        reward_moments: (state, action, 3): the count, the mean and the sum of squared deviations.
    """

    reward_scale: float = 1.0

    _SAVED_ATTRIBUTES = ("transition_counts", "reward_moments", "reward_range")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.reward_scale, "reward_scale")
        self.transition_counts, self.reward_moments = self._create_table(self._num_states + 1), self._create_table(3)
        self.reward_range = [0.0, 0.0]
        self._mean_values: np.ndarray | None = None
        self.start_episode()

    def start_episode(self) -> None:
        """Discard the last episode's sampled MDP."""
        self._sampled_values: np.ndarray | None = None
        self._num_steps = 0

    def select_action(self, observation: Any, *, explore: bool = True) -> int:
        """Return the best action in the sampled MDP or, without `explore`, under `compute_action_values`."""
        state = self._convert_state(observation)
        if not explore:
            self._mean_values = self.compute_action_values() if self._mean_values is None else self._mean_values
            return self._actions[self._select_maximum(self._mean_values[state])]
        # An episode that does not end still gets new samples.
        if self._sampled_values is None or self._num_steps > 1 / (1 - self.discount):
            self._sampled_values, self._num_steps = self.sample_action_values(1)[0], 0
        self._num_steps += 1
        return self._actions[self._select_maximum(self._sampled_values[state])]

    def update(self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool) -> None:
        """Learn from one step. `terminated` is false where only a time limit ended the episode."""
        pair, reward = self._convert_step(observation, action, reward)
        self.transition_counts[pair][-1 if terminated else self._convert_state(next_observation)] += 1
        update_moments(self.reward_moments[pair], reward)
        self.reward_range = [min(self.reward_range[0], reward), max(self.reward_range[1], reward)]
        self._mean_values = None

    def compute_action_values(self) -> np.ndarray:
        """Return (state, action) values in the MDP of the observed frequencies. An untried action is the worst."""
        counts, means, _ = self.reward_moments.transpose(2, 0, 1)
        transitions = self.transition_counts[..., :-1] / np.maximum(counts, 1)[..., None]
        rewards = np.where(counts > 0, means, self.reward_range[0] / (1 - self.discount))
        return run_policy_iteration(transitions, rewards, self.discount).action_values

    def sample_action_values(self, num_samples: int = 20) -> np.ndarray:
        """Return optimal values (sample, state, action) of MDPs from the posterior."""
        (counts, means, squares), (lowest, highest) = self.reward_moments.transpose(2, 0, 1), self.reward_range
        stds = np.sqrt(squares + max(highest - lowest, self.reward_scale) ** 2) / (counts + 1)
        samples = []
        for _ in range(num_samples):
            weights = self._random.standard_gamma(self.transition_counts + 1 / (self._num_states + 1))
            rewards = self._random.normal((counts * means + highest) / (counts + 1), stds)
            transitions = weights[..., :-1] / weights.sum(2, keepdims=True)
            samples.append(run_policy_iteration(transitions, rewards, self.discount).action_values)
        return np.stack(samples)
