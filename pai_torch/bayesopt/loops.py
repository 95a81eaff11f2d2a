"""The optimization of a Python function."""

from collections.abc import Callable, Mapping
from typing import Any

from pai_torch.bayesopt.optimizer import BayesianOptimizer, ExceptionTypes
from pai_torch.bayesopt.parameters import Parameter


def minimize(
    objective: Callable[..., Any],
    space: Mapping[str, Parameter],
    num_trials: int = 50,
    *,
    catch: ExceptionTypes = (),
    **options: Any,
) -> BayesianOptimizer:
    """Evaluate `objective(**params)` on `num_trials` settings, and return the optimizer with its `best_params`.

    Args:
        objective: It returns a result as `BayesianOptimizer.tell` takes it. None or NaN is a failed trial.
        space: The parameters, by name.
        catch: Exception types of `objective` that count as a failed trial.
        options: Keyword arguments of `BayesianOptimizer`, such as `constraints` and `seed`.
    """
    return BayesianOptimizer(space, "minimize", **options).run(objective, num_trials, catch=catch)


def maximize(
    objective: Callable[..., Any],
    space: Mapping[str, Parameter],
    num_trials: int = 50,
    *,
    catch: ExceptionTypes = (),
    **options: Any,
) -> BayesianOptimizer:
    """Like `minimize`, for an objective of which more is better."""
    return BayesianOptimizer(space, "maximize", **options).run(objective, num_trials, catch=catch)
