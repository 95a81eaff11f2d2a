"""The analysis of one series with no options: choose a structural model, fit it, smooth, and find outliers."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.predictive import GaussianMixturePredictive, PredictiveDistribution
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.filtering.arguments import convert_sequence
from pai_torch.filtering.averaging import sample_parameters
from pai_torch.filtering.fitting import FitResult, fit_state_space_model
from pai_torch.filtering.kalman import run_kalman_filter, run_kalman_smoother
from pai_torch.filtering.results import KalmanFilterResult
from pai_torch.filtering.structural import (
    StructuralModel,
    build_autoregressive,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
)

# Steps times squared state size.
MAX_NUM_VALUES, _MAX_NUM_AVERAGED_VALUES = 60_000_000, 30_000
_MAX_NUM_FIT_ROWS, _MAX_NUM_AVERAGED_ROWS, _NUM_PARAMETER_SAMPLES = 5000, 500, 64
_MIN_NUM_ROWS, _MIN_NUM_SPARE_ROWS = 5, 10
_FALSE_ALARM_PROBABILITY = 0.01


@dataclass(frozen=True)
class SeriesAnalysis:
    """`distribution` is that of a new reading at each time given all values, and its epistemic part is the signal.

    `is_averaged` says whether it includes the uncertainty of the parameters. `fit` used the last `num_fit_rows` values.
    """

    description: str
    fit: FitResult
    num_fit_rows: int
    is_averaged: bool
    distribution: PredictiveDistribution
    innovations: Tensor
    outlier_threshold: float
    is_outlier: Tensor


@dataclass(frozen=True)
class _Candidate:
    """`cycles` has each seasonal component's period and count of harmonics."""

    has_slope: bool
    cycles: tuple[tuple[float, int], ...]
    order: int

    def count_states(self) -> int:
        return 1 + self.has_slope + sum(2 * count for _, count in self.cycles) + self.order

    def build_structure(self) -> StructuralModel:
        structure = build_local_linear_trend() if self.has_slope else build_local_level()
        structure = sum((build_seasonal(period, num_harmonics=count) for period, count in self.cycles), structure)
        return structure + build_autoregressive(self.order) if self.order else structure

    def describe(self) -> str:
        parts = ["local linear trend" if self.has_slope else "local level"]
        parts += [f"seasonal (period {period:.5g})" for period, _ in self.cycles]
        return " + ".join(parts + [f"AR({self.order})"] * bool(self.order))


def analyze_series(
    values: TensorLike,
    times: TensorLike | None = None,
    *,
    has_slope: bool | None = None,
    periods: Sequence[float] = (),
    candidate_periods: Sequence[float] = (),
    num_harmonics: int | None = None,
    autoregressive_order: int | None = None,
    outlier_threshold: float | None = None,
    device: str | torch.device = "auto",
) -> SeriesAnalysis:
    """Smooth a vector of values, which is NaN in gaps and at the times to forecast. A typical step of `times` is 1.

    The score of the one-step forecasts decides on each of `candidate_periods`, and on the options that are None.
    By default a series with no outlier has a 1% probability that an innovation exceeds `outlier_threshold`.
    """
    y = convert_sequence(values, "values", 1, allow_missing=True).detach().cpu()
    times = convert_to_float64(range(len(y)) if times is None else times, "times")
    if y.ndim != 2 or times.shape != y.shape[:1]:
        raise InputError(f"values and times must be vectors of one length, got shapes {y.shape[:-1]} and {times.shape}")
    rows = (~y.isnan()).nonzero()[:, 0]
    if len(rows) < _MIN_NUM_ROWS or y[rows].min() == y[rows].max():
        raise InputError(f"the series needs at least {_MIN_NUM_ROWS} values, not all equal; it has {len(rows)}")
    num_fit_rows = min(len(rows), _MAX_NUM_FIT_ROWS)
    window = slice(int(rows[-num_fit_rows]), int(rows[-1]) + 1)

    def describe_cycle(period: float) -> tuple[float, int]:
        return period, max(1, min(int(period / 2), num_harmonics or (6 if period <= 12 else 4)))

    num_spare_rows = num_fit_rows - _MIN_NUM_SPARE_ROWS
    fixed = _Candidate(bool(has_slope), tuple(map(describe_cycle, periods)), autoregressive_order or 0)
    largest = replace(fixed, has_slope=num_spare_rows >= 0 if has_slope is None else has_slope)
    for period in candidate_periods:
        extended = replace(largest, cycles=(*largest.cycles, describe_cycle(period)))
        if 4 <= 2 * period <= times[window][-1] - times[window][0] + 1 and extended.count_states() <= num_spare_rows:
            largest = extended
    has_unit_steps = bool((times.diff() == 1).all())
    if fixed.order and not has_unit_steps:
        raise InputError("an autoregressive component needs evenly spaced times with no repeats")
    may_add_order = (
        autoregressive_order is None and has_unit_steps and num_spare_rows >= 2 * largest.count_states() + 10
    )
    if len(y) * (size := largest.count_states() + may_add_order) ** 2 > MAX_NUM_VALUES:
        raise InputError(
            f"a model with {size} states is limited to {MAX_NUM_VALUES // size**2:,} steps, got {len(y):,}; "
            "use a part of the series, or fewer seasonal periods or harmonics"
        )

    @cache
    def fit_candidate(candidate: _Candidate) -> tuple[FitResult, KalmanFilterResult]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = fit_state_space_model(candidate.build_structure(), y[window], times=times[window], device=device)
        return fit, run_kalman_filter(fit.model, y[window], device=device)

    changes: list[Callable[[_Candidate], _Candidate]] = [
        *(
            lambda x, cycle=cycle: replace(x, cycles=tuple(c for c in x.cycles if c != cycle))
            for cycle in largest.cycles[len(periods) :]
        ),  # type: ignore[misc]
        *[lambda x: replace(x, has_slope=False)] * (has_slope is None),
        *[lambda x: replace(x, order=1)] * may_add_order,
    ]
    best = _select_candidate(largest, changes, fit_candidate)
    fit = fit_candidate(best)[0]
    if not fit.converged:
        warnings.warn("the likelihood's maximum was not reached", ConvergenceWarning, stacklevel=2)
    assert fit.structural_model is not None
    model = fit.structural_model.build_state_space_model(times)
    result, samples = run_kalman_smoother(model, y, device=device), None
    signal = result.smoothed_signal
    if len(rows) <= _MAX_NUM_AVERAGED_ROWS and len(y) * model.state_size**2 <= _MAX_NUM_AVERAGED_VALUES:
        samples = sample_parameters(best.build_structure(), y[window], times[window], _NUM_PARAMETER_SAMPLES, device)
    if samples is not None:
        models = best.build_structure().build_state_space_model(times, **samples)
        signal = run_kalman_smoother(models, y, device=device).smoothed_signal
    distribution = GaussianMixturePredictive(
        signal.means[..., 0], signal.covariances[..., 0, 0], signal.noise_covariances[..., 0, 0]
    )
    if outlier_threshold is None:
        outlier_threshold = -float(torch.special.ndtri(torch.tensor(_FALSE_ALARM_PROBABILITY / 2 / len(rows))))
    innovations = result.standardized_innovations[:, 0]
    is_outlier = _find_outliers(
        innovations, outlier_threshold, y, lambda x: run_kalman_filter(model, x, device=device).standardized_innovations
    )
    return SeriesAnalysis(
        best.describe(),
        fit,
        num_fit_rows,
        samples is not None,
        distribution,
        innovations,
        outlier_threshold,
        is_outlier,
    )


def _select_candidate(
    largest: _Candidate,
    changes: Sequence[Callable[[_Candidate], _Candidate]],
    fit_candidate: Callable[[_Candidate], tuple[FitResult, KalmanFilterResult]],
) -> _Candidate:
    """Keep each change that improves the BIC. Diffuse likelihoods do not compare, so it counts common forecasts."""
    has_forecast = fit_candidate(largest)[1].standardized_innovations[:, 0].isfinite()

    def compute_score(candidate: _Candidate) -> float:
        fit, result = fit_candidate(candidate)
        variances = (result.predicted_signal.covariances + result.predicted_signal.noise_covariances)[:, 0, 0]
        deviances = (result.standardized_innovations[:, 0] ** 2 + variances.log())[has_forecast]
        return float(deviances.sum()) + len(fit.parameters) * math.log(len(deviances))

    best = largest
    for change in changes:
        best = min(best, change(best), key=compute_score)
    return best


def _find_outliers(
    innovations: Tensor, threshold: float, y: Tensor, compute_innovations: Callable[[Tensor], Tensor]
) -> Tensor:
    """A spike spoils the next forecasts too, so the later rows of a run count only if they exceed without the first."""
    rows = innovations.isfinite().nonzero()[:, 0]
    is_large = innovations.abs() > threshold
    is_first = is_large.clone()
    is_first[rows[1:]] &= ~is_large[rows[:-1]]
    if is_large.sum() < 2:
        return is_large
    return is_first | (
        is_large & (compute_innovations(y.masked_fill(is_first[:, None], torch.nan))[:, 0].abs() > threshold)
    )
