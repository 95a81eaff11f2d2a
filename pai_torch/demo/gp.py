"""Gaussian processes: the closed form, a linear kernel, Brownian motion, and a fit with no options."""

import numpy as np
from gpytorch.kernels import LinearKernel, RBFKernel
from matplotlib.figure import Figure

from pai_torch.core.scores import compute_coverage
from pai_torch.models import BayesianLinearRegression, GPRegressor
from pai_torch.models.kernels import BrownianKernel
from pai_torch.plotting.regression import plot_bands, plot_function_samples, plot_interval_outline


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    random, grid = np.random.default_rng(seed), np.linspace(0, 8, 161)[:, None]
    X, y = np.array([[1.0], [2.0], [2.5], [5.0], [6.0]]), np.array([0.6, 1.1, 0.7, 1.4, 2.0])

    models = {}
    for axes, name, kernel, noise_std in (
        (panels[0], "RBF kernel", RBFKernel(), 0.1),
        (panels[1], "Linear kernel", LinearKernel().initialize(variance=1.0), 0.3),
        (panels[2], "Brownian motion, observed exactly", BrownianKernel(), 0.0),
    ):
        models[name] = model = GPRegressor(
            kernel, noise_std=noise_std, fit_hyperparameters=False, standardize=False, random_state=seed, device=device
        ).fit(X, y)
        plot_bands(axes, grid, model.predict_distribution(grid))
        plot_function_samples(axes, grid, model.sample_function_values(grid, num_samples=4))
        axes.plot(X, y, "ko", markersize=4)
        axes.set_title(name)

    # A GP with a linear kernel is Bayesian linear regression.
    regression = BayesianLinearRegression(prior_std=1, noise_std=0.3, fit_intercept=False, device=device).fit(X, y)
    plot_interval_outline(panels[1], grid, regression.predict_distribution(grid), "Bayesian linear regression")
    difference = np.abs(regression.predict(grid) - models["Linear kernel"].predict(grid)).max()

    x = random.uniform(0, 8, 1200)
    targets = np.sin(1.5 * x) + random.normal(0, 0.05 + 0.06 * x)
    model = GPRegressor(random_state=seed, device=device).fit(x[:200, None], targets[:200])
    coverage = compute_coverage(model.predict_distribution(x[200:, None]), targets[200:])
    plot_bands(panels[3], grid, model.predict_distribution(grid))
    panels[3].plot(x[:200], targets[:200], "k.", markersize=3)
    panels[3].set_title("GPRegressor(): a learned kernel, and noise that grows with x")
    for axes in panels:
        axes.legend(fontsize="small")
    return figure, {
        "Linear kernel: largest difference from linear regression": difference,
        "Learned kernel: coverage of 90% intervals": coverage,
    }
