"""Thompson sampling and upper confidence bounds, on the posterior of each arm's mean reward."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_positive, check_probability
from pai_torch.rl.learner import Learner, convert_reward, update_moments


@dataclass(eq=False)
class Bandit(Learner, ABC):
    """`strategy` is "thompson", or "ucb": the posterior quantile 1 − 1/t after t rewards (Kaufmann et al., 2012).

    Rewards may arrive late and in any order. `moments` holds each arm's count, mean and sum of squared deviations.
    """

    num_arms: int
    strategy: str = "thompson"

    _SAVED_ATTRIBUTES = ("moments",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy not in ("thompson", "ucb"):
            raise InputError(f"strategy must be 'thompson' or 'ucb', got {self.strategy!r}")
        self.moments = np.zeros((self.num_arms, 3))

    def select_action(self, context: Any = None) -> int:
        """Return the index of the arm to pull. Only `ContextualBandit` takes a `context`."""
        if self.strategy == "thompson":
            # A sample of a posterior is its quantile at a uniform probability.
            probabilities = self._random.random(self.num_arms)
        else:
            probabilities = np.full(self.num_arms, 1 - 1 / (2 + self.moments[:, 0].sum()))
        return self._select_maximum(self._compute_quantiles(probabilities, context))

    def update(self, action: int, reward: float, context: Any = None) -> None:
        """Record a reward of the arm `action`. Rewards may arrive late and in any order."""
        if not (isinstance(action, numbers.Integral) and 0 <= action < self.num_arms):
            raise InputError(f"action must be an integer from 0 to {self.num_arms - 1}, got {action!r}")
        self._observe(action, reward := convert_reward(reward), context)
        update_moments(self.moments[action], reward)

    def compute_interval(self, probability: float = 0.9, context: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound of the central posterior interval of each arm's mean reward."""
        check_probability(probability, "probability")
        lower, upper = (np.full(self.num_arms, (1 + sign * probability) / 2) for sign in (-1, 1))
        lower = self._compute_quantiles(lower, context)
        return np.where(np.isinf(lower), -np.inf, lower), self._compute_quantiles(upper, context)

    def _observe(self, action: int, reward: float, context: Any) -> None:
        _reject_context(context)

    def _compute_total_variance(self) -> float:
        """Return the variance of all rewards, which keeps an arm whose rewards were all equal from seeming certain."""
        counts, means, squares = self.moments.T
        total = max(1.0, counts.sum())
        deviations = means - means[counts.argmax()]
        return float(squares.sum() + counts @ (deviations - counts @ deviations / total) ** 2) / total

    @abstractmethod
    def _compute_quantiles(self, probabilities: np.ndarray, context: Any) -> np.ndarray:
        """An arm has infinity while its rewards are too few, or while equal rewards leave the noise unknown."""


@dataclass(eq=False)
class BernoulliBandit(Bandit):
    """A bandit whose rewards are 0 or 1.

    Args:
        num_arms: Actions are the integers from 0 to `num_arms` − 1.
        strategy: "thompson" samples each arm's posterior. "ucb" takes its quantile 1 − 1/t after t rewards.
        prior_successes, prior_failures: The parameters of each arm's Beta prior.
    """

    prior_successes: float = 1.0
    prior_failures: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.prior_successes, "prior_successes")
        check_positive(self.prior_failures, "prior_failures")

    def _observe(self, action: int, reward: float, context: Any) -> None:
        _reject_context(context)
        if reward not in (0, 1):
            raise InputError(f"reward must be 0 or 1, got {reward}; use GaussianBandit for other values")

    def _compute_quantiles(self, probabilities: np.ndarray, context: Any) -> np.ndarray:
        _reject_context(context)
        counts, means, _ = self.moments.T
        successes, failures = self.prior_successes + counts * means, self.prior_failures + counts * (1 - means)
        return scipy.special.betaincinv(successes, failures, probabilities)


@dataclass(eq=False)
class GaussianBandit(Bandit):
    """A bandit with real rewards in any units, and a flat prior on each arm's mean.

    Args:
        num_arms: Actions are the integers from 0 to `num_arms` − 1.
        strategy: "thompson" samples each arm's posterior. "ucb" takes its quantile 1 − 1/t after t rewards.
        noise_std: Of a reward. By default each arm has its own, whose prior counts as one reward with the variance of
            all rewards.
    """

    noise_std: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_std is not None:
            check_positive(self.noise_std, "noise_std")

    def _compute_quantiles(self, probabilities: np.ndarray, context: Any) -> np.ndarray:
        _reject_context(context)
        counts, means, squares = self.moments.T
        is_known, counts = counts >= (1 if self.noise_std else 2), np.maximum(counts, 1)
        if self.noise_std:
            errors = self.noise_std * scipy.special.ndtri(probabilities)
        else:
            stds = np.sqrt((squares + self._compute_total_variance()) / counts)
            errors = stds * scipy.special.stdtrit(counts, probabilities)
        is_known &= bool(self.noise_std or self._compute_total_variance())
        return np.where(is_known, means + errors / np.sqrt(counts), np.inf)


def _reject_context(context: Any) -> None:
    if context is not None:
        raise InputError("this bandit takes no context; use ContextualBandit")
