"""A bandit whose arms' rewards are linear in a context."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_positive, convert_to_float64
from pai_torch.models.linear_regression import BayesianLinearRegression
from pai_torch.rl.bandits import Bandit


@dataclass(eq=False)
class ContextualBandit(Bandit):
    """A bandit whose mean rewards are linear in a context, which is a vector of numbers of one size.

    Each arm is first tried until its rewards determine what the prior does not.

    Args:
        num_arms: Actions are the integers from 0 to `num_arms` − 1.
        strategy: "thompson" samples each arm's posterior. "ucb" takes its quantile 1 − 1/t after t rewards.
        prior_std, noise_std: As in `BayesianLinearRegression`. A scale left as None is learned.

    Attributes:
        models: A `BayesianLinearRegression` for each arm.
    """

    prior_std: float | None = None
    noise_std: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_std is not None:
            check_positive(self.noise_std, "noise_std")
        scales: dict[str, Any] = {"prior_std": self.prior_std, "noise_std": self.noise_std}
        self.models = [BayesianLinearRegression(**scales, device="cpu") for _ in range(self.num_arms)]

    def export_state(self) -> dict[str, Any]:
        states = [x.export_state() if count else None for x, count in zip(self.models, self.moments[:, 0], strict=True)]
        return super().export_state() | {"models": states}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        for arm, saved in enumerate(state["models"]):
            self.models[arm] = BayesianLinearRegression.from_state(saved, {}) if saved else self.models[arm]

    def _observe(self, action: int, reward: float, context: Any) -> None:
        self.models[action].partial_fit(self._convert_context(context), [reward])

    def _compute_quantiles(self, probabilities: np.ndarray, context: Any) -> np.ndarray:
        row, quantiles, counts = self._convert_context(context), np.full(self.num_arms, np.inf), self.moments[:, 0]
        is_stated = self.prior_std is not None and self.noise_std is not None and np.isfinite(self.prior_std)
        num_determined = 0 if is_stated else row.size + 1
        for arm in np.flatnonzero((counts > num_determined) & bool(self.noise_std or self._compute_total_variance())):
            distribution, degrees_of_freedom = self.models[arm].predict_distribution(row), counts[arm] - num_determined
            variance, factor = float(distribution.epistemic_variance), scipy.special.ndtri(probabilities[arm])
            if self.noise_std is None:
                variance += self._compute_total_variance() / counts[arm] / degrees_of_freedom
                factor = scipy.special.stdtrit(degrees_of_freedom + 1, probabilities[arm])
            quantiles[arm] = float(distribution.mean) + factor * variance**0.5
        return quantiles

    def _convert_context(self, context: Any) -> np.ndarray:
        if context is None:
            raise InputError("ContextualBandit needs a context: a vector of numbers")
        row = np.atleast_2d(convert_to_float64(context, "context").numpy())
        size = next((x.n_features_in_ for x in self.models if hasattr(x, "coef_")), row.shape[-1])
        if row.shape != (1, size):
            raise InputError(f"context must be a vector of {size} numbers, got shape {np.shape(context)}")
        return row
