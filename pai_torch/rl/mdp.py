"""Planning in a known, discounted Markov decision process."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pai_torch.core.errors import InputError
from pai_torch.core.validation import convert_to_float64

_RELATIVE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class MDPSolution:
    """`action_values` is (state, action)."""

    action_values: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.action_values.max(1)

    @property
    def policy(self) -> np.ndarray:
        return self.action_values.argmax(1)


def run_value_iteration(transitions: ArrayLike, rewards: ArrayLike, discount: float) -> MDPSolution:
    """Repeat Q ← R + γ P max Q, until the bound on the remaining change is 1e-10 of the largest value.

    Args:
        transitions: Probabilities (state, action, next state). What a row lacks to a sum of 1 is termination.
        rewards: Expected rewards (state, action).
        discount: γ, at least 0 and below 1.

    Returns:
        The optimal `action_values` (state, action), `values` (state,) and `policy` (state,).
    """
    probabilities, expected_rewards = _convert_mdp(transitions, rewards, discount)
    action_values = expected_rewards
    while True:
        previous, action_values = action_values, expected_rewards + discount * (probabilities @ action_values.max(1))
        tolerance = max(_RELATIVE_TOLERANCE * (1 - discount), 1e-14) * np.abs(action_values).max()
        if np.abs(action_values - previous).max() <= tolerance:
            return MDPSolution(action_values)


def run_policy_iteration(transitions: ArrayLike, rewards: ArrayLike, discount: float) -> MDPSolution:
    """Solve for a policy's values and improve it, until no action is better by more than rounding error.

    The arguments and the result are those of `run_value_iteration`.
    """
    probabilities, expected_rewards = _convert_mdp(transitions, rewards, discount)
    states, policy = np.arange(len(expected_rewards)), expected_rewards.argmax(1)
    while True:
        system = np.eye(len(states)) - discount * probabilities[states, policy]
        values = np.linalg.solve(system, expected_rewards[states, policy])
        solution = MDPSolution(expected_rewards + discount * (probabilities @ values))
        is_improved = (
            solution.values - solution.action_values[states, policy] > _RELATIVE_TOLERANCE * np.abs(values).max()
        )
        if not is_improved.any():
            return solution
        policy = np.where(is_improved, solution.policy, policy)


def check_discount(discount: float) -> None:
    if not 0 <= discount < 1:
        raise InputError(f"discount must be at least 0 and below 1, got {discount!r}")


def _convert_mdp(transitions: ArrayLike, rewards: ArrayLike, discount: float) -> tuple[np.ndarray, np.ndarray]:
    check_discount(discount)
    probabilities = convert_to_float64(transitions, "transitions").numpy()
    expected_rewards = convert_to_float64(rewards, "rewards").numpy()
    if expected_rewards.ndim != 2 or probabilities.shape != (*expected_rewards.shape, len(expected_rewards)):
        raise InputError(
            "transitions must be (state, action, state) and rewards (state, action), "
            f"got {probabilities.shape} and {expected_rewards.shape}"
        )
    totals = probabilities.sum(2, keepdims=True)
    if probabilities.min() < 0 or totals.max() > 1 + 1e-6:
        raise InputError("transitions must not be negative, and must sum to at most 1 over the next states")
    return probabilities / np.maximum(totals, 1), expected_rewards
