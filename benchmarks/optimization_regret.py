"""Regret at the recommended setting over 20 seeds, beside Optuna's GPSampler and TPE, BoTorch and random search.

Targets: half of the best peer's median regret in the geometric mean, and a success rate no lower than its on any
problem. The peers' values are cached in results/optimization_peers.csv; delete a row to measure it again.
BoTorch takes minutes for a seed, so a run adds its seeds only up to --num-botorch-seeds.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.optimization_methods import METHODS
from benchmarks.optimization_problems import DEVELOPMENT_PROBLEMS, REPORTED_PROBLEMS, Problem

_CACHE_PATH = Path(__file__).parent / "results" / "optimization_peers.csv"
_OWN_NAME = "pai-torch"
# Some minima are known to five or six digits. The floor also keeps one problem from deciding the geometric mean.
_MIN_REGRET = 1e-5


def run_method(method_name: str, problem: Problem, seed: int) -> float:
    """Return the noise-free value at the setting that the method recommends."""
    method, generator = METHODS[method_name](problem, seed), np.random.default_rng(seed)
    for _ in range(problem.num_trials):
        params = method.suggest()
        method.add(params, problem.evaluate(params) + problem.noise_std * generator.standard_normal())
    return problem.evaluate(method.recommend())


def measure_regrets(method_name: str, problem_name: str, problem: Problem, num_seeds: int) -> pd.Series:
    """Return the regret of the first `num_seeds` seeds, and of any other cached ones."""
    with _CACHE_PATH.open("a+", newline="") as file:
        file.seek(0)
        values = {int(row[2]): float(row[3]) for row in csv.reader(file) if row[:2] == [problem_name, method_name]}
        for seed in sorted(set(range(num_seeds)) - set(values)):
            values[seed] = run_method(method_name, problem, seed)
            if method_name != _OWN_NAME:
                print(problem_name, method_name, seed, f"{values[seed]:.10g}", sep=",", file=file, flush=True)
    return (pd.Series(values, dtype=float) - problem.minimum).clip(_MIN_REGRET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--development", action="store_true", help="run the problems on which defaults are chosen")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--num-seeds", type=int, default=20)
    parser.add_argument("--num-botorch-seeds", type=int, default=5)
    arguments = parser.parse_args()
    ratios, shortfalls = [], []
    for name, problem in (DEVELOPMENT_PROBLEMS if arguments.development else REPORTED_PROBLEMS).items():
        counts = {x: arguments.num_botorch_seeds if x == "BoTorch" else arguments.num_seeds for x in arguments.methods}
        regrets = pd.DataFrame({x: measure_regrets(x, name, problem, count) for x, count in counts.items()})
        medians, success_rates = regrets.median(), (regrets <= problem.tolerance).sum() / regrets.count()
        scores = "; ".join(f"{x} {medians[x]:.2g} ({success_rates[x]:.0%} of {regrets[x].count()})" for x in regrets)
        print(f"{name}, {problem.num_trials} trials, median (success within {problem.tolerance}): {scores}", flush=True)
        if _OWN_NAME in regrets and len(medians) > 1:
            ratios.append(medians[_OWN_NAME] / medians.drop(_OWN_NAME).min())
            shortfalls += [name] * bool(success_rates[_OWN_NAME] < success_rates.max())
    if ratios:
        print(f"Median regret over each problem's best peer's: {', '.join(f'{ratio:.2g}' for ratio in ratios)}")
        print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.2f} (target: 0.5 or less)")
        print(f"Problems on which a peer has a higher success rate: {', '.join(shortfalls) or 'none'} (target: none)")


if __name__ == "__main__":
    main()
