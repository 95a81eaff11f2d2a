"""Two environments that need deep exploration, and the lookup of an environment by name."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_count

type Environment = gymnasium.Env[Any, Any]
type Step = tuple[int, float, bool, bool, dict[str, Any]]

_DEFAULT_MAX_EPISODE_STEPS = 1000


class RiverSwim(gymnasium.Env[int, int]):  # type: ignore[misc]
    """A chain of `num_states` states (Strehl and Littman, 2008). An episode is truncated after `horizon` steps.

    Action 0 moves left, for 0.005 at the start. Action 1 swims right against the current, for 1 at the end.

    Attributes:
        transitions, rewards: The true MDP, as `run_value_iteration` takes it.
    """

    def __init__(self, num_states: int = 6, horizon: int = 20) -> None:
        check_count(num_states, "num_states", minimum=2)
        check_count(horizon, "horizon")
        self.observation_space, self.action_space = spaces.Discrete(num_states), spaces.Discrete(2)
        self.horizon = horizon
        self.transitions, self.rewards = np.zeros((num_states, 2, num_states)), np.zeros((num_states, 2))
        for state in range(num_states):
            self.transitions[state, 0, max(state - 1, 0)] = 1
        for state in range(1, num_states - 1):
            self.transitions[state, 1, state - 1 : state + 2] = 0.05, 0.6, 0.35
        self.transitions[0, 1, :2] = self.transitions[-1, 1, -2:] = 0.4, 0.6
        self.rewards[0, 0], self.rewards[-1, 1] = 0.005, 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._num_steps = 0
        return 0, {}

    def step(self, action: int) -> Step:
        reward, probabilities = float(self.rewards[self._state, action]), self.transitions[self._state, action]
        self._state = int(self.np_random.choice(len(probabilities), p=probabilities))
        self._num_steps += 1
        return self._state, reward, False, self._num_steps >= self.horizon, {}


class DeepSea(gymnasium.Env[int, int]):  # type: ignore[misc]
    """A grid (Osband et al., 2019) in which each step descends a row, to the left or, at a cost, to the right.

    Only `size` moves to the right give a reward, for a return of 0.99. Which action is which differs between cells,
    by `mapping_seed`. An observation is the cell's index.
    """

    def __init__(self, size: int = 10, mapping_seed: int = 0) -> None:
        check_count(size, "size")
        self.observation_space, self.action_space, self.size = spaces.Discrete(size**2), spaces.Discrete(2), size
        self.right_actions = np.random.default_rng(mapping_seed).integers(2, size=(size, size))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return 0, {}

    def step(self, action: int) -> Step:
        is_right = bool(action == self.right_actions[self._row, self._column])
        self._row, self._column = self._row + 1, max(0, self._column + (1 if is_right else -1))
        reward, terminated = (self._column == self.size) - is_right * 0.01 / self.size, self._row == self.size
        return 0 if terminated else self._row * self.size + self._column, reward, terminated, False, {}


def make_environment(name: str, **options: Any) -> Environment:
    """Return RiverSwim, DeepSea, or the environment of a Gymnasium id. `module:id` first imports that module.

    An environment that is registered with no time limit gets one of 1,000 steps, or of `max_episode_steps`.
    """
    try:
        if constructor := {"riverswim": RiverSwim, "deepsea": DeepSea}.get(name.lower()):
            return constructor(**options)
        environment = gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"cannot make the environment {name!r}: {error}") from error
    has_limit = environment.spec and environment.spec.max_episode_steps
    return environment if has_limit else TimeLimit(environment, _DEFAULT_MAX_EPISODE_STEPS)
