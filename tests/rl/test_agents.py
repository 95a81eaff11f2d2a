import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit

from pai_torch import load_model, rl, save_model
from pai_torch.core.errors import InputError
from pai_torch.nn import checkpoints
from pai_torch.rl.replay import ReplayBuffer
from pai_torch.rl.spaces import build_space, describe_space

BOX, FIXTURE_DIRECTORY = spaces.Box(-1, 1, (2,)), Path(__file__).parents[1] / "data" / "rl"
SmallDQN = partial(rl.BootstrappedDQNAgent, hidden_sizes=(16,), num_members=3, num_random_steps=20)
SmallPETS = partial(rl.PETSAgent, hidden_sizes=(32,), horizon=4, num_candidates=30, num_random_steps=60)


class Constant(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, self.terminates, False, {}


class Line(gymnasium.Env):
    """The reward is the negative distance from 0.5. Each step returns the same array."""

    observation_space = spaces.Box(-2, 2, (1,), np.float64)

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(3, start=-1) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1)
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position[:] = np.clip(self.position + 0.25 * action, -2, 2)
        return self.position, -abs(self.position[0] - 0.5), False, False, {}


def build_agent(cls, environment, **options):
    return cls(environment.observation_space, environment.action_space, seed=0, **options)


@pytest.mark.parametrize(("terminates", "expected"), [(False, 10), (True, 1)])
@pytest.mark.parametrize(
    ("cls", "get_value"),
    [
        (rl.QLearningAgent, lambda agent: agent.action_values[0, 0]),
        (rl.PSRLAgent, lambda agent: agent.sample_action_values(50).mean()),
        (partial(SmallDQN, learning_rate=0.02, update_interval=1), lambda agent: agent.sample_action_values(0).mean()),
    ],
)
def test_truncation_is_not_termination(cls, get_value, terminates, expected):
    environment = TimeLimit(Constant(terminates), 3)
    agent = build_agent(cls, environment, discount=0.9)
    rl.train_agent(agent, environment, 700)
    assert get_value(agent) == pytest.approx(expected, rel=0.06)


def test_psrl_learns_river_swim_and_its_posterior_holds_the_true_value():
    environment = rl.RiverSwim()
    agent = build_agent(rl.PSRLAgent, environment, discount=0.95)
    rl.train_agent(agent, environment, 4000)
    exact = rl.run_policy_iteration(environment.transitions, environment.rewards, 0.95)
    samples = agent.sample_action_values(100)[:, 0].max(1)
    assert [agent.select_action(state, explore=False) for state in range(6)] == exact.policy.tolist()
    assert abs(samples.mean() - exact.values[0]) < 3 * samples.std() < 0.5 * exact.values[0]


def test_dqn_values_stay_bounded_where_every_reward_is_negative():
    environment = rl.make_environment("CliffWalking-v1")
    agent = build_agent(rl.BootstrappedDQNAgent, environment, num_members=3, learning_rate=0.005)
    rl.train_agent(agent, environment, 2000)
    assert agent.sample_action_values(36).max() < 4 * agent.value_scale < 500


def test_bootstrapped_dqn_solves_deep_sea():
    environment = rl.DeepSea(6)
    agent = build_agent(rl.BootstrappedDQNAgent, environment)
    rl.train_agent(agent, environment, 1200)
    assert rl.evaluate_agent(agent, environment, 1).returns == [pytest.approx(0.99)]


@pytest.mark.parametrize("is_discrete", [False, True])
def test_pets_learns_the_dynamics_and_the_reward_and_plans(is_discrete):
    environment = TimeLimit(Line(is_discrete), 10)
    agent = build_agent(SmallPETS, environment)
    rl.train_agent(agent, environment, 160)
    distribution = agent.predict_distribution([0.0], 1 if is_discrete else [1.0])
    np.testing.assert_allclose(distribution.mean, [0.25, -0.25], atol=0.07)
    assert rl.evaluate_agent(agent, environment, 5).mean_return > -2.5


def test_pets_follows_a_known_reward_which_loading_needs(tmp_path):
    def compute_reward(observations, actions, next_observations):
        return -next_observations[..., 0]

    environment = TimeLimit(Line(is_discrete=True), 10)
    agent = build_agent(SmallPETS, environment, reward_function=compute_reward)
    rl.train_agent(agent, environment, 60)
    save_model(agent, path := tmp_path / "agent.safetensors")
    assert load_model(path, reward_function=compute_reward).select_action([0.0]) == -1
    with pytest.raises(InputError, match="reward_function="):
        load_model(path)


def test_pets_avoids_termination():
    environment = rl.make_environment("CartPole-v1", max_episode_steps=100)
    agent = build_agent(
        rl.PETSAgent, environment, horizon=15, num_candidates=50, num_iterations=2, num_random_steps=400
    )
    random_return = rl.train_agent(agent, environment, 400).mean_return
    assert rl.evaluate_agent(agent, environment, 2).mean_return > 3 * random_return


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (rl.QLearningAgent, "Blackjack-v1"),
        (rl.PSRLAgent, "FrozenLake-v1"),
        (partial(SmallDQN, buffer_size=50), "CartPole-v1"),
        (SmallDQN, "Blackjack-v1"),
        (partial(SmallPETS, hidden_sizes=(4,), num_random_steps=80, update_interval=100), "CartPole-v1"),
    ],
)
def test_interrupted_or_saved_agent_continues_alike(cls, name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MIN_SECONDS_BETWEEN_WRITES", 0)
    environment, path, rewards = rl.make_environment(name), tmp_path / "checkpoint.safetensors", []

    def interrupt_once(reward):
        rewards.append(reward)
        if len(rewards) == 75:
            raise KeyboardInterrupt
        return reward

    reference, state = build_agent(cls, environment), torch.get_rng_state()
    expected = rl.train_agent(reference, environment, 120)
    wrapped = gymnasium.wrappers.TransformReward(environment, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        rl.train_agent(build_agent(cls, environment), wrapped, 120, checkpoint_path=path)
    with pytest.raises(InputError, match="started with reset_seed=None, not 5"):
        rl.train_agent(build_agent(cls, environment), wrapped, 120, seed=5, checkpoint_path=path)
    agent = build_agent(cls, environment)
    assert rl.train_agent(agent, wrapped, 120, checkpoint_path=path) == expected
    assert len(rewards) < 75 + 120
    save_model(agent, path)
    rl.evaluate_agent(reference, environment, 1)
    assert rl.train_agent(load_model(path), environment, 40) == rl.train_agent(reference, environment, 40)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem)
def test_file_of_an_earlier_release_has_the_same_posterior(path):
    method, arguments, expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())[path.name]
    result = getattr(load_model(path), method)(*arguments)
    np.testing.assert_allclose(result.std if method == "predict_distribution" else result, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("cls", "observation_space", "action_space", "message"),
    [
        (rl.PSRLAgent, BOX, spaces.Discrete(2), r"observation space Box\(-1.0"),
        (rl.PSRLAgent, spaces.Discrete(10**5), spaces.Discrete(2), "fewer states"),
        (rl.QLearningAgent, spaces.Discrete(2), BOX, "action space Box"),
        (rl.BootstrappedDQNAgent, BOX, BOX, "action space Box"),
        (rl.BootstrappedDQNAgent, spaces.Box(0, 255, (2100, 1600, 3), np.uint8), spaces.Discrete(2), "not an image"),
        (rl.PETSAgent, spaces.Text(5), BOX, "observation space Text"),
        (rl.PETSAgent, BOX, spaces.Box(-np.inf, np.inf), "a bounded Box"),
        (rl.PETSAgent, BOX, spaces.MultiDiscrete([2, 2]), "action space MultiDiscrete"),
    ],
)
def test_unsupported_space_is_named(cls, observation_space, action_space, message):
    with pytest.raises(InputError, match=message):
        cls(observation_space, action_space)


def test_invalid_step_is_named():
    with pytest.raises(InputError, match="observation -1 is not in"):
        rl.PSRLAgent(spaces.Discrete(2), spaces.Discrete(2)).select_action(-1)
    with pytest.raises(InputError, match="2 finite values"):
        rl.PETSAgent(BOX, BOX).update([0, 0], [0, 0], 0, [0, np.nan], False)


def test_invalid_horizon_is_named():
    with pytest.raises(InputError, match="horizon must be an integer of at least 1, got 0"):
        rl.RiverSwim(horizon=0)


def test_nested_space_is_restored():
    parts = {
        "b": spaces.Tuple([BOX, spaces.MultiBinary(2)]),
        "a": spaces.MultiDiscrete([2, 3], start=[1, 0], dtype=np.int32),
    }
    space = spaces.Dict(list(parts.items()))
    assert list(build_space(describe_space(space, "observation")).items()) == list(space.items())


def test_buffer_keeps_the_latest_steps():
    buffer = ReplayBuffer(300, torch.device("cpu"))
    for index in range(700):
        buffer.add_step(index=torch.tensor(index))
    assert sorted(buffer["index"].tolist()) == list(range(400, 700))


@pytest.mark.parametrize("cls", [rl.RiverSwim, rl.DeepSea])
def test_environment_follows_the_gymnasium_interface(cls):
    check_env(cls(), skip_render_check=True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_network_agents_import_no_estimator_library():
    program = """
import sys
from pai_torch import rl
environment = rl.make_environment("CartPole-v1")
for cls, num_random_steps in ((rl.BootstrappedDQNAgent, 2), (rl.PETSAgent, 200)):
    agent = cls(environment.observation_space, environment.action_space, num_random_steps=num_random_steps)
    rl.train_agent(agent, environment, 4)
assert not {"pandas", "pyro", "scipy.stats", "sklearn", "sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("cls", [partial(SmallDQN, learning_rate=0.01, discount=0.5, update_interval=1), SmallPETS])
def test_cuda_agent_learns(cls):
    environment = TimeLimit(Line(is_discrete=True), 10)
    agent = build_agent(cls, environment, device="cuda")
    rl.train_agent(agent, environment, 160 if cls is SmallPETS else 600)
    assert rl.evaluate_agent(agent, environment, 5).mean_return > -3.5
