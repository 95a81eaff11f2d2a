"""A user's Pyro program and its data, from the files that the command line names."""

import inspect
import json
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pai_torch.core.errors import InputError


def load_program(reference: str) -> Callable[..., Any]:
    """Run the file of `file.py:name`, and return its function."""
    file_name, _, name = reference.rpartition(":")
    if not (name.isidentifier() and Path(file_name).is_file()):
        raise InputError(
            f"the program must be an existing file and a function in it, as in model.py:name; got {reference!r}"
        )
    # As for a script, the file's directory has the modules that it imports.
    sys.path.insert(0, str(Path(file_name).absolute().parent))
    try:
        namespace = runpy.run_path(file_name, run_name="pai_torch_program")
    except Exception as error:
        raise InputError(f"{file_name} raised {type(error).__name__}: {error}") from error
    if not callable(namespace.get(name)):
        functions = [key for key, value in namespace.items() if getattr(value, "__module__", "") == "pai_torch_program"]
        raise InputError(f"{file_name} has no function {name!r}; it has {functions}")
    return namespace[name]


def read_program_arguments(path: Path | None, program: Callable[..., Any]) -> dict[str, Any]:
    """Return the members of a JSON object that `program` has parameters for. Lists of numbers become arrays."""
    try:
        document = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold one JSON object, with a member for each argument of the program")
    parameters = inspect.signature(program).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    spellings = {name.casefold(): name for name in parameters if name not in document}
    names: dict[str, str] = {
        key: key if key in parameters else spellings.get(key.strip().casefold(), str(key)) for key in document
    }
    arguments = {name: _convert(document[key], key) for key, name in names.items() if takes_any or name in parameters}
    unused = [key for key, name in names.items() if name not in arguments]
    # A misspelled name would otherwise leave data unobserved, and give the prior.
    missing = [
        name
        for name, x in parameters.items()
        if name not in arguments
        and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        and (x.default is x.empty or (x.default is None and unused))
    ]
    if missing:
        raise InputError(f"the data lack the program's arguments {missing}; they have {list(document)}")
    return arguments


def _convert(value: Any, name: str) -> Any:
    """A flat list of integers stays integer, for indexing. In a list of numbers, null is NaN."""
    if not isinstance(value, list):
        return value
    with suppress(ValueError, TypeError):
        array = np.array(value)
        if array.dtype.kind in "bi" and array.ndim == 1:
            return array
        return array.astype(float)
    raise InputError(f"the member {name!r} must be a rectangular array of numbers")
