"""Bayesian optimization of expensive objectives, on BoTorch's acquisition functions."""

from pai_torch.bayesopt.linear_constraints import LinearConstraint
from pai_torch.bayesopt.loops import maximize, minimize
from pai_torch.bayesopt.optimizer import BayesianOptimizer
from pai_torch.bayesopt.outcomes import OutcomeConstraint
from pai_torch.bayesopt.parameters import CategoricalParameter, FloatParameter, IntParameter
from pai_torch.bayesopt.trials import NoFeasibleTrialError, Recommendation, SpaceExhaustedError, Trial

__all__ = [
    "BayesianOptimizer",
    "CategoricalParameter",
    "FloatParameter",
    "IntParameter",
    "LinearConstraint",
    "NoFeasibleTrialError",
    "OutcomeConstraint",
    "Recommendation",
    "SpaceExhaustedError",
    "Trial",
    "maximize",
    "minimize",
]
