"""The saved-model format: one safetensors file, with a JSON document in its metadata that refers to the tensors."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.io.atomic import write_atomically

FORMAT_VERSION = 1
_FORMAT_NAME = "pai-torch-model"


def write_model_file(document: dict[str, Any], path: Path) -> None:
    """Write nested dictionaries and lists of JSON scalars, non-finite floats, tensors and NumPy arrays."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, key: str) -> Any:
        match value:
            case Tensor():
                tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
                return {"$tensor": key}
            case np.ndarray() if value.dtype.kind in "biuf":
                tensors[key] = torch.from_numpy(value.copy(order="C"))
                return {"$array": key}
            case np.ndarray():
                return {"$list": encode(value.tolist(), key), "dtype": value.dtype.str}
            case np.generic():
                return encode(value.item(), key)
            case dict() if any(name.startswith("$") for name in value):
                # A user's column or site may have such a name.
                return {
                    "$items": [
                        [name, encode(item, f"{key}/{index}")] for index, (name, item) in enumerate(value.items())
                    ]
                }
            case dict():
                return {name: encode(item, f"{key}/{name}") for name, item in value.items()}
            case list() | tuple():
                return [encode(item, f"{key}/{index}") for index, item in enumerate(value)]
            case float() if not math.isfinite(value):
                return {"$float": str(value)}
            case None | str() | int() | float():
                return value
            case torch.device():
                return str(value)
        raise InputError(f"cannot save {key}, which is a {type(value).__name__}")

    text = json.dumps(encode(document, "model"))
    metadata = {"format": _FORMAT_NAME, "format_version": str(FORMAT_VERSION), "document": text}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))


def read_model_file(path: Path) -> dict[str, Any]:
    """Return the document that `write_model_file` wrote, with tensors on the CPU and lists in place of tuples.

    Raises:
        InputError: The file is missing, damaged, not a saved model, or of another format version.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT_NAME:
                raise InputError(f"{path} was not written by pai_torch.save_model")
            if metadata.get("format_version") != str(FORMAT_VERSION):
                raise InputError(
                    f"{path} has format version {metadata.get('format_version')}, and this release reads version "
                    f"{FORMAT_VERSION}: upgrade pai-torch"
                )

            def decode(value: dict[str, Any]) -> Any:
                match value:
                    case {"$tensor": key}:
                        return file.get_tensor(key).clone()
                    case {"$array": key}:
                        return file.get_tensor(key).numpy().copy()
                    case {"$list": items, "dtype": dtype}:
                        return np.array(items, dtype=dtype)
                    case {"$items": items}:
                        return dict(items)
                    case {"$float": text}:
                        return float(text)
                return value

            document: dict[str, Any] = json.loads(metadata["document"], object_hook=decode)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"{path} is damaged or is not a saved model: {error}") from error
    return document
