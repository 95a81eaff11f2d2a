import itertools

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pai_torch.core.errors import InputError
from pai_torch.rl import run_policy_iteration, run_value_iteration
from pai_torch.rl.planning import Planner, run_cem

for_solvers = pytest.mark.parametrize("solve", [run_value_iteration, run_policy_iteration])


@for_solvers
@given(seed=st.integers(0, 1000), discount=st.sampled_from([0, 0.5, 0.95]))
def test_values_are_those_of_the_best_of_all_policies(solve, seed, discount):
    random, states = np.random.default_rng(seed), np.arange(4)
    transitions, rewards = random.dirichlet(np.full(5, 0.3), (4, 3))[..., :4], random.normal(size=(4, 3))
    values = {
        policy: np.linalg.solve(np.eye(4) - discount * transitions[states, policy], rewards[states, policy])
        for policy in itertools.product(range(3), repeat=4)
    }
    solution = solve(transitions, rewards, discount)
    np.testing.assert_allclose(solution.values, np.max(list(values.values()), 0), atol=1e-8)
    np.testing.assert_allclose(values[tuple(solution.policy)], solution.values, atol=1e-8)


@for_solvers
def test_invalid_mdp_is_named(solve):
    with pytest.raises(InputError, match="sum to at most 1"):
        solve([[[1.5]]], [[1]], 0.9)
    with pytest.raises(InputError, match="discount"):
        solve([[[1]]], [[1]], 1)
    with pytest.raises(InputError, match=r"got \(1, 1, 1\) and \(1,\)"):
        solve([[[1]]], [1], 0.9)


def test_cem_finds_the_maximum_of_a_quadratic_within_its_bounds(generator):
    center = torch.tensor([[0.3, -0.6], [2.0, 0.1]])
    best = run_cem(lambda x: -(x - center).square().sum((1, 2)), torch.zeros(2, 2), 300, 30, generator)
    torch.testing.assert_close(best, center.clamp(-1, 1), atol=0.01, rtol=0)


def test_planner_with_the_true_dynamics_swings_the_pendulum_up(generator):
    def step_pendulum(states, torques):
        angles, speeds = states.unbind(-1)
        costs = ((angles + torch.pi) % (2 * torch.pi) - torch.pi) ** 2 + 0.1 * speeds**2 + 0.001 * torques[..., 0] ** 2
        speeds = (speeds + 0.05 * (15 * angles.sin() + 3 * torques[..., 0])).clamp(-8, 8)
        return torch.stack([angles + 0.05 * speeds, speeds], -1), -costs, torch.ones(())

    environment, plan = gymnasium.make("Pendulum-v1").unwrapped, torch.zeros(25, 1, dtype=torch.float64)
    environment.state, planner, rewards = np.array([np.pi, 0]), Planner(lambda x: 2 * x, 1, 100, 3), []
    for _ in range(120):
        plan = planner.improve_plan(step_pendulum, torch.tensor(environment.state), plan, generator)
        rewards.append(environment.step(2 * plan[0].numpy())[1])
        plan = torch.cat([plan[1:], plan[-1:]])
    assert sum(rewards) > -400
    assert min(rewards[-20:]) > -0.1
