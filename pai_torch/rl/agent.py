"""The interface of an agent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from gymnasium import spaces

from pai_torch.core.errors import InputError
from pai_torch.rl.learner import Learner
from pai_torch.rl.spaces import Space, build_space, describe_space

_MAX_NUM_OBSERVATION_VALUES = 4096


@dataclass(eq=False)
class Agent(Learner, ABC):
    """The base class of an agent on Gymnasium's spaces, which `train_agent` and `evaluate_agent` run.

    In a loop of your own, call `start_episode` after each reset, and then `select_action` and `update` at each step.

    Args:
        observation_space, action_space: Those of the environment.
        seed: Of the agent's private generator.
    """

    observation_space: Space
    action_space: Space

    def __post_init__(self) -> None:
        super().__post_init__()
        if math.prod(self.observation_space.shape or ()) > _MAX_NUM_OBSERVATION_VALUES:
            self._get_observation_size()
        # A space that cannot be saved fails here, and not after the training.
        self.export_parameters()

    def start_episode(self) -> None:
        """Draw what stays fixed within an episode, such as a posterior sample."""

    @abstractmethod
    def select_action(self, observation: Any, *, explore: bool = True) -> Any:
        """Return an element of `action_space`. Without `explore`, it is the best one under the posterior mean."""

    @abstractmethod
    def update(self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool) -> None:
        """Learn from one step. `terminated` is false where only a time limit ended the episode."""

    def export_parameters(self) -> dict[str, Any]:
        descriptions = {f"{x}_space": describe_space(getattr(self, f"{x}_space"), x) for x in ("observation", "action")}
        return super().export_parameters() | descriptions

    @classmethod
    def _import_parameters(cls, parameters: dict[str, Any], user_objects: Mapping[str, Any]) -> dict[str, Any]:
        restored = {name: build_space(parameters[name]) for name in ("observation_space", "action_space")}
        if parameters.get("device", "cpu") != "cpu":
            parameters = parameters | {"device": "auto"}
        return parameters | restored

    def _reject_space(self, role: str, requirement: str) -> NoReturn:
        space = getattr(self, f"{role}_space")
        raise InputError(f"{type(self).__name__} does not support the {role} space {space}: it needs {requirement}")

    def _get_discrete_actions(self) -> range:
        if not isinstance(space := self.action_space, spaces.Discrete):
            self._reject_space("action", "a Discrete one")
        return range(space.start, space.start + space.n)

    def _get_observation_size(self) -> int:
        size = spaces.flatdim(self.observation_space)
        if size > _MAX_NUM_OBSERVATION_VALUES or len(self.observation_space.shape or ()) > 2:
            self._reject_space("observation", f"at most {_MAX_NUM_OBSERVATION_VALUES:,} values, and not an image")
        return size
