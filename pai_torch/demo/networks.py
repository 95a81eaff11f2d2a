"""Bayes by backprop, MCMC, MC dropout and a deep ensemble, on data with a gap."""

import numpy as np
from matplotlib.figure import Figure

from pai_torch.core.scores import compute_coverage
from pai_torch.models import BayesianNeuralNetworkRegressor, DeepEnsembleRegressor, MCDropoutRegressor
from pai_torch.plotting.networks import plot_families


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    random = np.random.default_rng(seed)
    x = random.uniform(1, 3.5, 1150) * random.choice([-1, 1], 1150)
    y = np.sin(2 * x) + random.normal(0, 0.2, len(x))
    X, X_test, y, y_test = x[:150, None], x[150:, None], y[:150], y[150:]

    models = {
        "Bayes by backprop": BayesianNeuralNetworkRegressor(method="svi", random_state=seed, device=device),
        "MCMC": BayesianNeuralNetworkRegressor(method="hmc", random_state=seed, device=device),
        "MC dropout": MCDropoutRegressor(random_state=seed, device=device),
        "Deep ensemble": DeepEnsembleRegressor(random_state=seed, device=device),
    }
    scores = {}
    for name, model in models.items():
        distribution = model.fit(X, y).predict_distribution(X_test)
        scores[f"{name}: coverage of 90% intervals"] = compute_coverage(distribution, y_test)

    figure = Figure(figsize=(12, 8), layout="constrained")
    plot_families(list(figure.subplots(2, 2).flat), models, X, y)
    return figure, scores
