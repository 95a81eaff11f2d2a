import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from pai_torch.core.errors import InputError
from pai_torch.filtering import build_local_level, compute_log_likelihood, fit_state_space_model
from pai_torch.filtering.averaging import ParameterPosterior
from pai_torch.filtering.series import analyze_series
from pai_torch.plotting.filtering import plot_track


def test_parameter_samples_match_quadrature(nile):
    y, grid = torch.tensor(nile[:40, None]), torch.arange(1.0, 400, 4).double()
    stds = dict(zip(["observation_std", "level_std"], torch.meshgrid(grid, grid, indexing="ij"), strict=True))
    guesses = build_local_level().guess_parameters(y, None)
    log_prior = -sum(((stds[name] / (3 * guesses[name])) ** 2).log1p() for name in stds)
    weights = (
        (compute_log_likelihood(build_local_level().build_state_space_model(**stds), y) + log_prior)
        .flatten()
        .softmax(0)
    )
    samples = ParameterPosterior(build_local_level(), y, torch.arange(40.0), "cpu").sample(1000)
    for name, values in stds.items():
        mean = weights @ values.flatten()
        std = (weights @ (values.flatten() - mean) ** 2).sqrt()
        assert_allclose([samples[name].mean(), samples[name].std()], [mean, std], atol=0.2 * std)


@pytest.mark.parametrize("num_steps", [40, 600])
def test_noise_that_maximum_likelihood_puts_at_zero_leaves_uncertainty(num_steps):
    changes = np.random.default_rng(0).normal(size=num_steps + 1)
    y = (changes[1:] + 0.5 * changes[:-1]).cumsum()
    assert fit_state_space_model(build_local_level(), y).parameters["observation_std"] < 1e-3
    analysis = analyze_series(y, has_slope=False, autoregressive_order=0)
    assert analysis.converged
    assert analysis.is_averaged == (num_steps == 40)
    assert analysis.distribution.epistemic_variance.sqrt().min() > 0.02


def test_series_past_the_size_limit_is_refused():
    with pytest.raises(InputError, match="limited to"):
        analyze_series(np.arange(10_000.0), periods=[100], num_harmonics=50)


def test_track_ellipses_hold_the_stated_probability():
    axes, covariance = Figure().subplots(), np.array([[4.0, 1.5], [1.5, 1.0]])
    plot_track(axes, [[0, 0], [3, 4]], [np.diag([np.inf, np.inf]), covariance], np.zeros((2, 2)), probability=0.8)
    (ellipses,) = axes.collections
    assert_allclose(ellipses.get_offsets(), [[3, 4]])
    points = np.random.default_rng(0).multivariate_normal([0, 0], covariance, 20_000) @ [1, 1j]
    rotated = points * np.exp(-1j * np.radians(ellipses.get_angles()))
    is_inside = np.hypot(rotated.real / ellipses.get_widths(), rotated.imag / ellipses.get_heights()) < 0.5
    assert is_inside.mean() == pytest.approx(0.8, abs=0.012)
