"""Saving and loading of fitted models. A file names its class only through the fixed table here."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from pai_torch.core.errors import InputError
from pai_torch.io.model_files import read_model_file, write_model_file

# A saved type name, and its public class in `pai_torch`, whose package is imported when it is needed.
_CLASS_NAMES = {
    "linear_regression": "models.BayesianLinearRegression",
    "gp_regressor": "models.GPRegressor",
    "gp_classifier": "models.GPClassifier",
    "logistic_regression": "models.BayesianLogisticRegression",
    "pyro_regressor": "models.PyroRegressor",
    "bayesian_network_regressor": "models.BayesianNeuralNetworkRegressor",
    "bayesian_network_classifier": "models.BayesianNeuralNetworkClassifier",
    "dropout_regressor": "models.MCDropoutRegressor",
    "dropout_classifier": "models.MCDropoutClassifier",
    "ensemble_regressor": "models.DeepEnsembleRegressor",
    "ensemble_classifier": "models.DeepEnsembleClassifier",
    "table": "models.TableModel",
    "state_space_model": "filtering.LinearGaussianStateSpaceModel",
    "structural_model": "filtering.StructuralModel",
    "bayesian_optimizer": "bayesopt.BayesianOptimizer",
    "bernoulli_bandit": "rl.BernoulliBandit",
    "gaussian_bandit": "rl.GaussianBandit",
    "contextual_bandit": "rl.ContextualBandit",
    "q_learning_agent": "rl.QLearningAgent",
    "psrl_agent": "rl.PSRLAgent",
    "dqn_agent": "rl.BootstrappedDQNAgent",
    "pets_agent": "rl.PETSAgent",
}


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one safetensors file, atomically. An existing file is replaced.

    Args:
        model: A fitted estimator, a `TableModel`, a linear or structural state-space model, a `BayesianOptimizer`, a
            bandit or an agent. A subclass is not accepted.
        path: The file. Missing directories are created.

    Raises:
        InputError: `model` is of another type, or holds a value that the format cannot store.
    """
    write_model_file(_export(model), Path(path))


def load_model(path: str | os.PathLike[str], **user_objects: Any) -> Any:
    """Read a file of `save_model` or of a command. No pickle and no code from the file runs.

    Args:
        path: The file.
        **user_objects: The user's own code that the model holds, under the name of its constructor argument:
            `kernel`, `mean_function`, `network`, `program` or `reward_function`.

    Returns:
        An object of the saved class. For a table that `pai-torch fit` read, it is a `TableModel`.

    Raises:
        InputError: The file is missing, damaged or of a later format version, or a required user object is missing.
    """
    document = read_model_file(Path(path))
    try:
        return _restore(document, user_objects)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is from a later release: {error!r}") from error


def _get_class(type_name: str) -> Any:
    return pkgutil.resolve_name(f"pai_torch.{_CLASS_NAMES[type_name].replace('.', ':')}")


def _export(model: Any) -> dict[str, Any]:
    for type_name, class_name in _CLASS_NAMES.items():
        if class_name.endswith(f".{type(model).__name__}") and type(model) is _get_class(type_name):
            nested = {"estimator": _export(model.estimator)} if type_name == "table" else {}
            return {"type": type_name, "state": model.export_state(), **nested}
    raise InputError(
        f"save_model takes a model, an optimizer, a bandit or an agent of pai_torch; got {type(model).__name__}"
    )


def _restore(document: dict[str, Any], user_objects: dict[str, Any]) -> Any:
    cls = _get_class(document["type"])
    if document["type"] == "table":
        return cls.from_state(document["state"], _restore(document["estimator"], user_objects))
    return cls.from_state(document["state"], user_objects)
