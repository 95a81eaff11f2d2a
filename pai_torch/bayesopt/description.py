"""An optimizer's arguments as plain data: the content of a space file, and a part of a saved optimizer."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pai_torch.bayesopt.linear_constraints import LinearConstraint
from pai_torch.bayesopt.outcomes import OutcomeConstraint
from pai_torch.bayesopt.parameters import PARAMETER_TYPES
from pai_torch.core.errors import InputError

if TYPE_CHECKING:
    from pai_torch.bayesopt.optimizer import BayesianOptimizer

_OPTION_NAMES = ("acquisition", "noisy", "num_initial_trials", "reference_point", "seed")


def describe_arguments(optimizer: "BayesianOptimizer") -> dict[str, Any]:
    type_names = {cls: name for name, cls in PARAMETER_TYPES.items()}
    return {
        "parameters": {
            name: {"type": type_names[type(x)], **vars(x)} for name, x in optimizer.space.parameters.items()
        },
        "objectives": optimizer.outcomes.directions,
        "linear_constraints": [vars(x) | {"coefficients": dict(x.coefficients)} for x in optimizer.space.constraints],
        "outcome_constraints": [vars(x) for x in optimizer.outcomes.constraints],
        **{name: getattr(optimizer, name) for name in _OPTION_NAMES},
    }


def parse_arguments(document: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `BayesianOptimizer`. An unknown key is an error."""
    constraint_types = {"linear_constraints": LinearConstraint, "outcome_constraints": OutcomeConstraint}
    required = ("parameters", "objectives")
    _check_keys(document, required, (*required, *constraint_types, *_OPTION_NAMES), "the top level")
    for key in required:
        if not isinstance(document[key], dict):
            raise InputError(f"{key} must be a table, as in [{key}], got {document[key]!r}")
    space, constraints = {}, []
    for name, table in document["parameters"].items():
        if not isinstance(table, dict):
            raise InputError(f"parameter {name!r} must be a table such as {{ low = 0, high = 1 }}, got {table!r}")
        fields = dict(table)
        type_name = fields.pop("type", "categorical" if "choices" in table else "float")
        if type_name not in list(PARAMETER_TYPES):
            raise InputError(f"parameter {name!r}: type must be one of {list(PARAMETER_TYPES)}, got {type_name!r}")
        space[name] = _build(PARAMETER_TYPES[type_name], fields, f"parameter {name!r}")
    for key, cls in constraint_types.items():
        tables = document.get(key, [])
        if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise InputError(f"{key} must be a list of tables, each under [[{key}]]")
        constraints += [_build(cls, table, f"entry {index} of {key}") for index, table in enumerate(tables, 1)]
    options = {name: document[name] for name in _OPTION_NAMES if name in document}
    return {"space": space, "direction": document["objectives"], "constraints": constraints, **options}


def _build(cls: Any, table: dict[str, Any], location: str) -> Any:
    fields = dataclasses.fields(cls)
    _check_keys(table, [x.name for x in fields if x.default is dataclasses.MISSING], [x.name for x in fields], location)
    return cls(**table)


def _check_keys(table: dict[str, Any], required: Collection[str], allowed: Collection[str], location: str) -> None:
    if unknown := [key for key in table if key not in allowed]:
        raise InputError(f"{location} has the unknown key {unknown[0]!r}; the keys are {', '.join(allowed)}")
    if missing := [key for key in required if key not in table]:
        raise InputError(f"{location} lacks the key {missing[0]!r}")
