"""The choice of a structural model for one series, by the score of its one-step forecasts."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning
from pai_torch.filtering.fitting import fit_state_space_model
from pai_torch.filtering.kalman import run_kalman_filter
from pai_torch.filtering.structural import (
    StructuralModel,
    build_autoregressive,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
)

_MIN_NUM_SPARE_VALUES = 10


@dataclass(frozen=True)
class Specification:
    """The components of a model. A `has_slope` or an `order` of None is still open, and counts as True or 1."""

    has_slope: bool | None
    periods: tuple[float, ...]
    num_harmonics: int | None
    order: int | None

    def count_states(self) -> int:
        num_seasonal_states = sum(2 * self._count_harmonics(period) for period in self.periods)
        return 1 + (self.has_slope is not False) + num_seasonal_states + (1 if self.order is None else self.order)

    def add_periods(self, periods: Sequence[float], duration: float, num_values: int) -> Self:
        """Add each period that the series covers twice, and has enough values for."""
        result = self
        for period in periods:
            extended = replace(result, periods=(*result.periods, period))
            if (
                2 <= period <= duration / 2
                and replace(extended, order=0).count_states() + _MIN_NUM_SPARE_VALUES <= num_values
            ):
                result = extended
        return result

    def build_structure(self) -> StructuralModel:
        structure = build_local_linear_trend() if self.has_slope else build_local_level()
        structure = sum((build_seasonal(x, num_harmonics=self._count_harmonics(x)) for x in self.periods), structure)
        return structure + build_autoregressive(self.order) if self.order else structure

    def describe(self) -> str:
        parts = ["local linear trend" if self.has_slope else "local level"]
        parts += [f"seasonal (period {period:.5g})" for period in self.periods]
        return " + ".join(parts + [f"AR({self.order})"] * bool(self.order))

    def _count_harmonics(self, period: float) -> int:
        return max(1, min(int(period / 2), self.num_harmonics or (6 if period <= 12 else 4)))


def select_specification(
    largest: Specification, optional_periods: Sequence[float], y: Tensor, times: Tensor, device: str | torch.device
) -> Specification:
    """Decide on each optional period, the slope and the order in turn, by the AIC.

    Diffuse likelihoods of different models do not compare, so only the forecasts after the longest season count.
    """

    @cache
    def compute_deviances(candidate: Specification) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = fit_state_space_model(candidate.build_structure(), y, times=times, device=device)
        result = run_kalman_filter(fit.model, y, device=device)
        variances = (result.predicted_signal.covariances + result.predicted_signal.noise_covariances)[:, 0, 0]
        return result.standardized_innovations[:, 0] ** 2 + variances.log()

    best = first = replace(largest, has_slope=largest.has_slope is not False, order=largest.order or 0)

    def compute_score(candidate: Specification) -> float:
        is_counted = compute_deviances(first).isfinite() & (times >= times[0] + max(first.periods, default=0))
        return float(compute_deviances(candidate)[is_counted].sum()) + 2 * len(candidate.build_structure().parameters)

    for period in optional_periods:
        best = min(best, replace(best, periods=tuple(x for x in best.periods if x != period)), key=compute_score)
    if largest.has_slope is None:
        best = min(best, replace(best, has_slope=False), key=compute_score)
    if largest.order is None and 2 * (best.count_states() + _MIN_NUM_SPARE_VALUES) <= y.isfinite().sum():
        best = min(best, replace(best, order=1), key=compute_score)
    return best
