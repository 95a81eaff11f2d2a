"""The analysis of one series with no options: choose a structural model, fit it, smooth, and find outliers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.predictive import GaussianMixturePredictive, PredictiveDistribution
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.filtering.arguments import convert_sequence
from pai_torch.filtering.averaging import ParameterPosterior
from pai_torch.filtering.kalman import run_kalman_filter, run_kalman_smoother
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.selection import Specification, select_specification
from pai_torch.filtering.structural import StructuralModel

# Steps times squared state size.
MAX_NUM_VALUES, _MAX_NUM_AVERAGED_VALUES = 60_000_000, 30_000
_MIN_NUM_ROWS, _MAX_NUM_FIT_ROWS, _MAX_NUM_AVERAGED_ROWS = 5, 5000, 500
_NUM_PARAMETER_SAMPLES = 64
_FALSE_ALARM_PROBABILITY = 0.01


@dataclass(frozen=True)
class SeriesAnalysis:
    """`distribution` is that of a new reading at each time given all values, and its epistemic part is the signal.

    If `is_averaged`, it includes the uncertainty of the parameters, and `model` has their posterior medians. Otherwise
    `model` has their posterior mode. They come from the last `num_fit_rows` values.
    """

    description: str
    model: StructuralModel
    converged: bool
    num_fit_rows: int
    is_averaged: bool
    distribution: PredictiveDistribution
    innovations: Tensor
    outlier_threshold: float
    is_outlier: Tensor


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
    y, times, rows = _convert_series(values, times)
    window = slice(int(rows[-_MAX_NUM_FIT_ROWS:][0]), int(rows[-1]) + 1)
    num_fit_rows, duration = min(len(rows), _MAX_NUM_FIT_ROWS), float(times[window][-1] - times[window][0] + 1)
    if not (times.diff() == 1).all():
        if autoregressive_order:
            raise InputError("an autoregressive component needs evenly spaced times with no repeats")
        autoregressive_order = 0
    largest = Specification(has_slope, tuple(periods), num_harmonics, autoregressive_order)
    largest = largest.add_periods(candidate_periods, duration, num_fit_rows)
    if len(y) * (size := largest.count_states()) ** 2 > MAX_NUM_VALUES:
        raise InputError(
            f"a model with {size} states is limited to {MAX_NUM_VALUES // size**2:,} steps, got {len(y):,}; "
            "use a part of the series, or fewer seasonal periods or harmonics"
        )
    best = select_specification(largest, largest.periods[len(periods) :], y[window], times[window], device)

    structure, samples, converged = best.build_structure(), None, True
    posterior = ParameterPosterior(structure, y[window], times[window], device)
    if len(rows) <= _MAX_NUM_AVERAGED_ROWS and len(y) * best.count_states() ** 2 <= _MAX_NUM_AVERAGED_VALUES:
        samples = posterior.sample(_NUM_PARAMETER_SAMPLES)
    if samples is None:
        parameters, converged = posterior.find_mode()
    else:
        parameters = {name: x.median(0).values for name, x in samples.items()}
    if not converged:
        warnings.warn("the search for the parameters did not converge", ConvergenceWarning, stacklevel=2)
    fitted = structure.replace_parameters(**{name: x.tolist() for name, x in parameters.items()})

    signal = run_kalman_smoother(
        fitted.build_state_space_model(times, **samples or {}), y, device=device
    ).smoothed_signal
    variances = (x[..., 0, 0] for x in (signal.covariances, signal.noise_covariances))
    distribution = GaussianMixturePredictive(signal.means[..., 0], *variances)
    threshold = outlier_threshold or -float(torch.special.ndtri(torch.tensor(_FALSE_ALARM_PROBABILITY / 2 / len(rows))))
    innovations, is_outlier = _find_outliers(fitted.build_state_space_model(times), y, threshold, device)
    return SeriesAnalysis(
        best.describe(),
        fitted,
        converged,
        num_fit_rows,
        samples is not None,
        distribution,
        innovations,
        threshold,
        is_outlier,
    )


def _convert_series(values: TensorLike, times: TensorLike | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values as a column, the times, and the indices of the observed rows."""
    y = convert_sequence(values, "values", 1, allow_missing=True).detach().cpu()
    times = convert_to_float64(range(len(y)) if times is None else times, "times")
    if y.ndim != 2 or times.shape != y.shape[:1]:
        raise InputError(f"values and times must be vectors of one length, got {y.shape[:-1]} and {times.shape}")
    rows = y.isfinite().nonzero()[:, 0]
    if len(rows) < _MIN_NUM_ROWS:
        raise InputError(f"the series needs at least {_MIN_NUM_ROWS} values, but has {len(rows)}")
    if y[rows].min() == y[rows].max():
        raise InputError(f"all values of the series are {y[rows].min():g}, so no variance can be estimated")
    return y, times, rows


def _find_outliers(
    model: LinearGaussianStateSpaceModel, y: Tensor, threshold: float, device: str | torch.device
) -> tuple[Tensor, Tensor]:
    """Return the innovations and the outliers.

    A spike also spoils the later forecasts, so an innovation counts only if it stays large once the first value of
    each run of large ones is removed.
    """
    innovations = run_kalman_filter(model, y, device=device).standardized_innovations[:, 0]
    is_outlier = innovations.abs() > threshold
    if is_outlier.sum() > 1:
        rows, is_first = innovations.isfinite().nonzero()[:, 0], is_outlier.clone()
        is_first[rows[1:]] &= ~is_outlier[rows[:-1]]
        result = run_kalman_filter(model, y.masked_fill(is_first[:, None], torch.nan), device=device)
        signal = result.predicted_signal
        variances = (signal.covariances + signal.noise_covariances)[:, 0, 0]
        is_outlier &= (y - signal.means)[:, 0].abs() > threshold * variances.sqrt()
    return innovations, is_outlier
