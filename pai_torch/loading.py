"""Saving and loading of fitted models. A file names its class only through the fixed table here."""

import os
from pathlib import Path
from typing import Any

from pai_torch import models
from pai_torch.core.errors import InputError
from pai_torch.io.model_files import read_model_file, write_model_file

# A saved type name, and its class in `pai_torch.models`, which is imported when it is needed.
_CLASS_NAMES = {
    "linear_regression": "BayesianLinearRegression",
    "gp_regressor": "GPRegressor",
    "gp_classifier": "GPClassifier",
    "logistic_regression": "BayesianLogisticRegression",
    "pyro_regressor": "PyroRegressor",
    "table": "TableModel",
}


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one safetensors file, atomically."""
    write_model_file(_export(model), Path(path))


def load_model(path: str | os.PathLike[str], **user_objects: Any) -> Any:
    """Read a file of `save_model` or of `pai-torch fit`. No pickle and no code from the file runs.

    If the model holds an object of the user's own class, pass one under its constructor argument, as in `kernel=...`.
    """
    document = read_model_file(Path(path))
    try:
        return _restore(document, user_objects)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is from a later release: {error!r}") from error


def _export(model: Any) -> dict[str, Any]:
    for type_name, class_name in _CLASS_NAMES.items():
        if type(model).__name__ == class_name and type(model) is getattr(models, class_name):
            nested = {"estimator": _export(model.estimator)} if type_name == "table" else {}
            return {"type": type_name, "state": model.export_state(), **nested}
    raise InputError(f"save_model takes one of {', '.join(_CLASS_NAMES.values())}; got {type(model).__name__}")


def _restore(document: dict[str, Any], user_objects: dict[str, Any]) -> Any:
    cls = getattr(models, _CLASS_NAMES[document["type"]])
    if document["type"] == "table":
        return cls.from_state(document["state"], _restore(document["estimator"], user_objects))
    return cls.from_state(document["state"], user_objects)
