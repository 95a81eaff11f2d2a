"""Kalman filtering, smoothing and forecasting: a simulated track with a gap, and the flow of the Nile."""

import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import nile

from pai_torch.filtering import build_constant_velocity, build_local_level, fit_state_space_model, run_kalman_smoother
from pai_torch.plotting.filtering import plot_track
from pai_torch.plotting.regression import plot_bands


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    figure, scores = Figure(figsize=(12, 8.5), layout="constrained"), {}
    panels = figure.subplot_mosaic("ab;cc", height_ratios=(4, 3))

    angles = np.linspace(0, 5, 80)
    track = (20 + 6 * angles[:, None]) * np.column_stack([1.5 * np.cos(angles), np.sin(angles)])
    readings = track + np.random.default_rng(seed).normal(0, 2, track.shape)
    readings[35:45] = np.nan
    fit = fit_state_space_model(build_constant_velocity(num_dimensions=2), readings, device=device)
    result = run_kalman_smoother(fit.model, readings, device=device)
    for axes, name, means, covariances in (
        (panels["a"], "Filter", result.filtered_means, result.filtered_covariances),
        (panels["b"], "Smoother", result.smoothed_means, result.smoothed_covariances),
    ):
        axes.plot(*track.T, "--", color="C1", label="Truth")
        plot_track(axes, means, covariances, readings)
        axes.set_title(f"{name}: a track with 10 missing readings")
        scores[f"{name}: RMSE of the position"] = np.sqrt(np.mean((means[:, :2].numpy() - track) ** 2))

    flow, years = nile.load_pandas().data["volume"].to_numpy(), np.arange(1871, 1991)
    fit = fit_state_space_model(build_local_level(), flow, device=device)
    # The steps to forecast are missing values at the end.
    result = run_kalman_smoother(fit.model, np.append(flow, [np.nan] * 20), device=device)
    plot_bands(panels["c"], years, result.smoothed_signal.distribution)
    panels["c"].plot(years, result.filtered_means, color="C2", linewidth=1, label="Filtered mean")
    panels["c"].plot(years[: len(flow)], flow, "k.")
    panels["c"].set(title="The Nile at Aswan: a smoothed level, and a 20-year forecast", ylabel="Flow (10⁸ m³)")
    panels["c"].legend(ncols=4, fontsize="small")
    scores["Nile: fitted observation variance"] = float(fit.parameters["observation_std"] ** 2)
    return figure, scores
