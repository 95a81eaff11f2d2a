"""Filters, smoothers and fitting for state-space models."""

from pai_torch.filtering.fitting import FitResult, fit_state_space_model
from pai_torch.filtering.gaussian_filters import (
    NonlinearResult,
    run_extended_filter,
    run_extended_smoother,
    run_unscented_filter,
    run_unscented_smoother,
)
from pai_torch.filtering.kalman import (
    Forecast,
    compute_log_likelihood,
    forecast_series,
    run_kalman_filter,
    run_kalman_smoother,
    sample_trajectories,
)
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.nonlinear import NonlinearStateSpaceModel
from pai_torch.filtering.online import FilterState, OnlineKalmanFilter
from pai_torch.filtering.particles import ParticleResult, run_particle_filter, run_particle_smoother
from pai_torch.filtering.results import KalmanFilterResult, KalmanSmootherResult, Signal
from pai_torch.filtering.structural import (
    StructuralModel,
    build_autoregressive,
    build_constant_velocity,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
)

__all__ = [
    "FilterState",
    "FitResult",
    "Forecast",
    "KalmanFilterResult",
    "KalmanSmootherResult",
    "LinearGaussianStateSpaceModel",
    "NonlinearResult",
    "NonlinearStateSpaceModel",
    "OnlineKalmanFilter",
    "ParticleResult",
    "Signal",
    "StructuralModel",
    "build_autoregressive",
    "build_constant_velocity",
    "build_local_level",
    "build_local_linear_trend",
    "build_seasonal",
    "compute_log_likelihood",
    "fit_state_space_model",
    "forecast_series",
    "run_extended_filter",
    "run_extended_smoother",
    "run_kalman_filter",
    "run_kalman_smoother",
    "run_particle_filter",
    "run_particle_smoother",
    "run_unscented_filter",
    "run_unscented_smoother",
    "sample_trajectories",
]
