"""Fit times beside scikit-learn and BoTorch.

Targets: an exact GP 3x faster than each at an equal or higher marginal likelihood; linear regression 2x faster than
BayesianRidge; logistic regression within 2x of LogisticRegression; a GP on 100,000 rows in about two minutes
and under 2 GB.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.preprocessing import minmax_scale, scale

from benchmarks.uci_tables import read_table
from pai_torch.core.scores import compute_scores
from pai_torch.models import BayesianLinearRegression, BayesianLogisticRegression, GPRegressor


def measure_seconds[T](function: Callable[[], T], num_repetitions: int) -> tuple[float, T]:
    durations = []
    for _ in range(num_repetitions):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def fit_own(X: np.ndarray, y: np.ndarray, **options: bool) -> float:
    """Each of these functions returns the log marginal likelihood of the standardized `y`."""
    return GPRegressor(device="cpu", **options).fit(X, y).log_marginal_likelihood_


def fit_scikit_learn(X: np.ndarray, y: np.ndarray) -> float:
    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(X.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel).fit(scale(X), y).log_marginal_likelihood_value_


def fit_botorch(X: np.ndarray, y: np.ndarray) -> float:
    from botorch import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.from_numpy(minmax_scale(X)), torch.from_numpy(y[:, None]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    log_density = model.likelihood(model.forward(*model.train_inputs)).log_prob(model.train_targets)
    return log_density.item() - len(y) * model.outcome_transform.stdvs.log().item()


def compare_exact_fits(data_directory: Path, sizes: list[int]) -> None:
    fits = {
        "stationary": partial(fit_own, heteroscedastic=False, nonstationary=False),
        "default": fit_own,
        "scikit-learn": fit_scikit_learn,
        "BoTorch": fit_botorch,
    }
    for size in sizes:
        name = "concrete" if size <= 1030 else "power"
        X, y = read_table(data_directory, name)
        rows = np.random.default_rng(0).permutation(len(y))[:size]
        problems = {name: (X[rows], y[rows]), "Friedman 1": make_friedman1(size, 6, noise=1, random_state=1)}
        for name, (X, y) in problems.items():
            results = []
            for label, fit in fits.items():
                fit(X[:30], scale(y[:30]))
                seconds, evidence = measure_seconds(partial(fit, X, scale(y)), 5 if size < 500 else 1)
                results.append(f"{label} {seconds:.2f} s ({evidence:.1f})")
            print(f"{name}, {size} rows: {'; '.join(results)}", flush=True)


def compare_linear_fits() -> None:
    random = np.random.default_rng(0)
    X = random.normal(size=(1_000_000, 50))
    y = X @ random.normal(size=50) + random.normal(size=len(X))
    own, peer = (measure_seconds(partial(x.fit, X, y), 2)[0] for x in (BayesianLinearRegression(), BayesianRidge()))
    print(f"Linear, 1,000,000 x 50: {own:.2f} s; BayesianRidge {peer:.2f} s", flush=True)


def compare_logistic_fits() -> None:
    random = np.random.default_rng(0)
    X = random.normal(size=(100_000, 50))
    y = X @ random.normal(0, 0.3, 50) + random.logistic(size=len(X)) > 0
    estimators = BayesianLogisticRegression(method="laplace"), LogisticRegression()
    own, peer = (measure_seconds(partial(x.fit, X, y), 5)[0] for x in estimators)
    print(f"Logistic, 100,000 x 50: {own:.3f} s; LogisticRegression {peer:.3f} s", flush=True)


def measure_large_gp() -> None:
    X, y = make_friedman1(110_000, noise=1, random_state=1)
    seconds, model = measure_seconds(partial(GPRegressor(random_state=0).fit, X[10_000:], y[10_000:]), 1)
    scores = compute_scores(model.predict_distribution(X[:10_000]), y[:10_000])
    print(
        f"GP, 100,000 rows: {seconds:.0f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB; "
        f"NLL {scores['nll']:.3f} (the noise alone has 1.419), coverage {scores['coverage']:.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    parser.add_argument(
        "--parts", nargs="+", choices=["large", "linear", "exact"], default=["large", "linear", "exact"]
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[200, 1000, 3000])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # The peak memory is that of the process, so this part is first.
    if "large" in arguments.parts:
        measure_large_gp()
    if "linear" in arguments.parts:
        compare_linear_fits()
        compare_logistic_fits()
    if "exact" in arguments.parts:
        compare_exact_fits(arguments.data_directory, arguments.sizes)


if __name__ == "__main__":
    main()
