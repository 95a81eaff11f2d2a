"""The optimization of a Python function."""

from collections.abc import Callable, Mapping
from typing import Any

from pai_torch.bayesopt.optimizer import BayesianOptimizer
from pai_torch.bayesopt.parameters import Parameter


def minimize(
    objective: Callable[..., Any], space: Mapping[str, Parameter], num_trials: int = 50, **options: Any
) -> BayesianOptimizer:
    """Return an optimizer after `run`. `options` are those of `BayesianOptimizer`, and `catch` of `run`."""
    catch = options.pop("catch", ())
    return BayesianOptimizer(space, "minimize", **options).run(objective, num_trials, catch=catch)


def maximize(
    objective: Callable[..., Any], space: Mapping[str, Parameter], num_trials: int = 50, **options: Any
) -> BayesianOptimizer:
    """Like `minimize`, for an objective of which more is better."""
    catch = options.pop("catch", ())
    return BayesianOptimizer(space, "maximize", **options).run(objective, num_trials, catch=catch)
