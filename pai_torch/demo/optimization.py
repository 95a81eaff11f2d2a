"""Bayesian optimization of the Branin function, whose minimum is 0.397887."""

import math

from matplotlib.figure import Figure

from pai_torch.bayesopt import BayesianOptimizer, FloatParameter
from pai_torch.plotting.optimization import build_optimization_figure


def compute_branin(x: float, y: float) -> float:
    valley = y - 5.1 * (x / (2 * math.pi)) ** 2 + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    space = {"x": FloatParameter(-5, 10), "y": FloatParameter(0, 15)}
    optimizer = BayesianOptimizer(space, direction="minimize", seed=seed, device=device)
    for _ in range(35):
        trial = optimizer.ask()
        optimizer.tell(trial, compute_branin(**trial.params))
    return build_optimization_figure(optimizer), {"Branin: regret after 35 trials": optimizer.best_value - 0.397887}
