"""Our optimizer and its peers behind one interface: `add` a result, `suggest` a setting, `recommend` the best."""

import math
import warnings
from typing import Any

import optuna
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_mixed
from gpytorch.mlls import ExactMarginalLogLikelihood
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from benchmarks.optimization_problems import Problem

type Params = dict[str, Any]

optuna.logging.set_verbosity(optuna.logging.ERROR)


class OwnMethod:
    def __init__(self, problem: Problem, seed: int) -> None:
        from pai_torch import bayesopt

        def convert(x: Any) -> Any:
            if isinstance(x, CategoricalDistribution):
                return bayesopt.CategoricalParameter(x.choices)
            cls = bayesopt.FloatParameter if isinstance(x, FloatDistribution) else bayesopt.IntParameter
            return cls(x.low, x.high, log=x.log)

        space = {name: convert(distribution) for name, distribution in problem.space.items()}
        self.optimizer, self.trial = bayesopt.BayesianOptimizer(space, seed=seed, device="cpu"), None

    def suggest(self) -> Params:
        self.trial = self.optimizer.ask()
        return self.trial.params

    def add(self, params: Params, value: float) -> None:
        if self.trial is None:
            self.optimizer.add_trial(params, value)
        else:
            self.optimizer.tell(self.trial, value)
        self.trial = None

    def recommend(self) -> Params:
        return self.optimizer.best_params


class OptunaMethod:
    def __init__(self, problem: Problem, sampler: optuna.samplers.BaseSampler) -> None:
        self.space, self.study, self.trial = problem.space, optuna.create_study(sampler=sampler), None

    def suggest(self) -> Params:
        self.trial = self.study.ask(self.space)
        return self.trial.params

    def add(self, params: Params, value: float) -> None:
        if self.trial is None:
            self.study.add_trial(optuna.trial.create_trial(params=params, distributions=self.space, value=value))
        else:
            self.study.tell(self.trial, value)
        self.trial = None

    def recommend(self) -> Params:
        return self.study.best_params


class BoTorchMethod:
    """The loop of BoTorch's tutorials: 10 Sobol points, then the default GP and log expected improvement.

    It is told whether the problem is noisy, and then uses the noisy form and recommends by the posterior mean.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        torch.manual_seed(seed)
        self.space, self.is_noisy = problem.space, problem.noise_std > 0
        self.engine = torch.quasirandom.SobolEngine(len(self.space), scramble=True, seed=seed)
        self.choices = {
            index: len(x.choices) for index, x in enumerate(self.space.values()) if type(x) is CategoricalDistribution
        }
        self.params, self.points, self.values = list[Params](), list[list[float]](), list[float]()

    def fit(self) -> Any:
        X, Y = torch.tensor(self.points, dtype=torch.float64), -torch.tensor(self.values, dtype=torch.float64)[:, None]
        model = MixedSingleTaskGP(X, Y, list(self.choices)) if self.choices else SingleTaskGP(X, Y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return model

    def suggest(self) -> Params:
        with warnings.catch_warnings(action="ignore"):
            point = self.engine.draw(1)[0] if len(self.values) < 10 else self.maximize_acquisition()
        return {name: decode(x, u) for (name, x), u in zip(self.space.items(), point.tolist(), strict=True)}

    def maximize_acquisition(self) -> torch.Tensor:
        model = self.fit()
        if self.is_noisy:
            acquisition = qLogNoisyExpectedImprovement(model, model.train_inputs[0])
        else:
            acquisition = LogExpectedImprovement(model, -min(self.values))
        bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64).repeat(1, len(self.space))
        options = {"q": 1, "num_restarts": 10, "raw_samples": 512}
        if not self.choices:
            return optimize_acqf(acquisition, bounds, **options)[0][0]
        ((index, count),) = self.choices.items()
        fixed_features = [{index: (choice + 0.5) / count} for choice in range(count)]
        return optimize_acqf_mixed(acquisition, bounds, fixed_features_list=fixed_features, **options)[0][0]

    def add(self, params: Params, value: float) -> None:
        self.params.append(params)
        self.points.append([encode(x, params[name]) for name, x in self.space.items()])
        self.values.append(value)

    def recommend(self) -> Params:
        if not self.is_noisy:
            return self.params[self.values.index(min(self.values))]
        with warnings.catch_warnings(action="ignore"):
            model = self.fit()
            return self.params[int(model.posterior(model.train_inputs[0]).mean.argmax())]


def encode(distribution: Any, value: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return (distribution.choices.index(value) + 0.5) / len(distribution.choices)
    if isinstance(distribution, IntDistribution):
        return (value - distribution.low + 0.5) / (distribution.high - distribution.low + 1)
    if distribution.log:
        return math.log(value / distribution.low) / math.log(distribution.high / distribution.low)
    return (value - distribution.low) / (distribution.high - distribution.low)


def decode(distribution: Any, coordinate: float) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[min(int(coordinate * len(distribution.choices)), len(distribution.choices) - 1)]
    low, high = distribution.low, distribution.high
    if isinstance(distribution, IntDistribution):
        return min(high, low + int(coordinate * (high - low + 1)))
    return min(
        high, max(low, low * (high / low) ** coordinate if distribution.log else low + coordinate * (high - low))
    )


METHODS = {
    "pai-torch": OwnMethod,
    "GPSampler": lambda problem, seed: OptunaMethod(problem, optuna.samplers.GPSampler(seed=seed)),
    "TPE": lambda problem, seed: OptunaMethod(problem, optuna.samplers.TPESampler(seed=seed)),
    "BoTorch": BoTorchMethod,
    "random": lambda problem, seed: OptunaMethod(problem, optuna.samplers.RandomSampler(seed=seed)),
}
