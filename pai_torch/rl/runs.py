"""The training and the evaluation of any agent."""

import copy
import math
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed
from pai_torch.core.validation import check_count
from pai_torch.nn.checkpoints import Checkpoint
from pai_torch.rl.agent import Agent
from pai_torch.rl.environments import Environment
from pai_torch.rl.learner import convert_reward

_MAX_NUM_EVALUATION_STEPS = 100_000


@dataclass(frozen=True)
class Episodes:
    """The undiscounted return and the length of each finished episode."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def standard_error(self) -> float:
        """The standard error of `mean_return`. It is infinite for one episode."""
        return statistics.stdev(self.returns) / len(self.returns) ** 0.5 if len(self.returns) > 1 else math.inf


def train_agent(
    agent: Agent,
    environment: Environment,
    num_steps: int,
    *,
    seed: int | None = None,
    checkpoint_path: str | os.PathLike[str] | None = None,
    show_progress: bool = True,
) -> Episodes:
    """Train `agent` in place for `num_steps` steps, and return the episodes that ended.

    `seed` determines the resets. By default, it comes from the agent's generator.

    `checkpoint_path` is written between episodes, every 10 seconds or more. A call with the same arguments resumes from
    it, with the result of an uninterrupted run, and deletes it at the end.
    """
    check_count(num_steps, "num_steps")
    _check_spaces(agent, environment)
    spec, parameters = environment.spec, agent.export_parameters()
    parameters.pop("device", None)
    settings = {"agent": type(agent).__name__, "environment": spec and f"{spec.id} {spec.kwargs}", "reset_seed": seed}
    checkpoint = Checkpoint(checkpoint_path, settings | parameters)
    seed = checkpoint.load_stage("seed", lambda: agent.draw_seed() if seed is None else seed)
    saved = checkpoint.load_stage("run", dict)
    episodes = Episodes(**copy.deepcopy(saved.get("episodes", {})))
    if saved:
        agent.load_state(copy.deepcopy(saved["agent"]))
    remaining = num_steps - sum(episodes.lengths)
    with checkpoint.guard_run(), track_progress("Training", remaining, enabled=show_progress) as advance:
        while remaining > 0:
            reset_seed = derive_seed(seed, "training", len(episodes.returns))
            remaining -= _run_episode(agent, environment, reset_seed, remaining, episodes, advance, is_training=True)
            if checkpoint.is_due and remaining > 0:
                checkpoint.store_stage(
                    "run", copy.deepcopy({"episodes": vars(episodes), "agent": agent.export_state()})
                )
    return episodes


def evaluate_agent(
    agent: Agent, environment: Environment, num_episodes: int = 10, *, seed: int = 0, show_progress: bool = True
) -> Episodes:
    """Run a copy of the agent, with no exploration and no learning, from resets that training never uses."""
    check_count(num_episodes, "num_episodes")
    _check_spaces(agent, environment)
    agent, episodes = copy.deepcopy(agent), Episodes()
    with track_progress("Evaluating", num_episodes, enabled=show_progress) as advance:
        for index in range(num_episodes):
            reset_seed = derive_seed(seed, "evaluation", index)
            _run_episode(
                agent, environment, reset_seed, _MAX_NUM_EVALUATION_STEPS, episodes, lambda _: None, is_training=False
            )
            if len(episodes.returns) == index:
                raise InputError(
                    f"an episode did not end in {_MAX_NUM_EVALUATION_STEPS:,} steps; add a TimeLimit wrapper"
                )
            advance(1)
    return episodes


def _run_episode(
    agent: Agent,
    environment: Environment,
    seed: int,
    max_steps: int,
    episodes: Episodes,
    advance: Callable[[int], None],
    *,
    is_training: bool,
) -> int:
    """Return the step count, and add the episode to `episodes` if it ends."""
    observation, total = environment.reset(seed=seed % 2**31)[0], 0.0
    agent.start_episode()
    with torch.no_grad():
        for length in range(1, max_steps + 1):
            # An environment may reuse the array that it returned.
            observation = copy.deepcopy(observation)
            action = agent.select_action(observation, explore=is_training)
            next_observation, reward, terminated, truncated, _ = environment.step(copy.copy(action))
            total += (value := convert_reward(reward))
            if is_training:
                agent.update(observation, action, value, next_observation, terminated)
            observation = next_observation
            advance(1)
            if terminated or truncated:
                episodes.returns.append(total)
                episodes.lengths.append(length)
                break
    return length


def _check_spaces(agent: Agent, environment: Environment) -> None:
    for name in ("observation_space", "action_space"):
        if getattr(agent, name) != getattr(environment, name):
            raise InputError(
                f"the agent has the {name} {getattr(agent, name)}, but the environment {getattr(environment, name)}"
            )
