"""Bayesian linear regression in closed form, beside three approximations of the same posterior."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

from pai_torch.core.scores import compute_coverage
from pai_torch.models import BayesianLinearRegression
from pai_torch.plotting.regression import plot_bands, plot_interval_outline, plot_predictions, plot_weights


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    figure, scores = Figure(figsize=(13, 8), layout="constrained"), {}
    panels = figure.subplot_mosaic("aabbcc;dddeee")

    random, grid = np.random.default_rng(seed), np.linspace(-3, 7, 100)[:, None]
    X = random.uniform(0, 4, (20, 1))
    y = 1 + 0.5 * X[:, 0] + random.normal(0, 0.5, 20)
    exact = BayesianLinearRegression(device=device).fit(X, y)
    for key, method in zip("abc", ("laplace", "svi", "hmc"), strict=True):
        approximate = BayesianLinearRegression(method=method, random_state=seed, device=device).fit(X, y)
        scores[f"{method}: std of the slope over the exact one"] = approximate.coef_std_[0] / exact.coef_std_[0]
        plot_bands(panels[key], grid, exact.predict_distribution(grid))
        plot_interval_outline(panels[key], grid, approximate.predict_distribution(grid), method)
        panels[key].plot(X, y, "k.")
        panels[key].set(title=f'Closed form, and method="{method}"', xlabel="x", ylabel="y")
        panels[key].legend(loc="upper left", fontsize="small")

    diabetes = load_diabetes()
    model = BayesianLinearRegression(device=device).fit(diabetes.data[:300], diabetes.target[:300])
    distribution, y_test = model.predict_distribution(diabetes.data[300:]), diabetes.target[300:]
    scores["Diabetes: coverage of 90% intervals"] = compute_coverage(distribution, y_test)
    plot_weights(panels["d"], model.coef_, model.coef_std_, diabetes.feature_names)
    plot_predictions(panels["e"], distribution, y_test)
    panels["e"].set_title("Diabetes progression of held-out patients")
    return figure, scores
