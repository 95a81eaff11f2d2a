"""Gymnasium spaces: their saved form, and their values as indices or vectors."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from pai_torch.core.errors import InputError

type Space = spaces.Space[Any]


def describe_space(space: Space, role: str) -> dict[str, Any]:
    """Return JSON values from which `build_space` makes an equal space."""
    match space:
        case spaces.Discrete():
            return {"kind": "discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
        case spaces.Box():
            return {"kind": "box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
        case spaces.MultiDiscrete():
            return {
                "kind": "multi_discrete",
                "n": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": space.dtype.name,
            }
        case spaces.MultiBinary():
            return {"kind": "multi_binary", "n": np.asarray(space.n).tolist()}
        case spaces.Tuple():
            return {"kind": "tuple", "parts": [describe_space(x, role) for x in space.spaces]}
        case spaces.Dict():
            return {"kind": "dict", "parts": [[name, describe_space(x, role)] for name, x in space.spaces.items()]}
    raise InputError(f"the {role} space {space} is not supported")


def build_space(description: dict[str, Any]) -> Space:
    match description:
        case {"kind": "discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"kind": "box", "low": low, "high": high, "dtype": dtype}:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case {"kind": "multi_discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(n, start=start, dtype=dtype)
        case {"kind": "multi_binary", "n": n}:
            return spaces.MultiBinary(n)
        case {"kind": "tuple", "parts": parts}:
            return spaces.Tuple(map(build_space, parts))
    return spaces.Dict([(name, build_space(x)) for name, x in description["parts"]])


def count_values(space: Space) -> int | None:
    """Return the size of a Discrete space or a tuple of them, and None for any other."""
    if isinstance(space, spaces.Tuple) and all(isinstance(x, spaces.Discrete) for x in space.spaces):
        return math.prod(count_values(x) or 0 for x in space.spaces)
    return int(space.n) if isinstance(space, spaces.Discrete) else None


def convert_to_index(space: Space, value: Any, role: str) -> int:
    """Return the position of `value` in a space that `count_values` counts."""
    parts: Any = space.spaces if isinstance(space, spaces.Tuple) else [space]
    items, index = np.ravel(value).tolist(), 0
    if len(items) != len(parts) or not all(
        item in range(x.start, x.start + x.n) for item, x in zip(items, parts, strict=False)
    ):
        raise InputError(f"the {role} {value!r} is not in {space}")
    for item, part in zip(items, parts, strict=True):
        index = index * int(part.n) + int(item - part.start)
    return index


def convert_to_vector(space: Space, value: Any, role: str) -> np.ndarray:
    """Return finite float64 values, with discrete parts one-hot encoded. Values may exceed a Box's bounds."""
    try:
        vector = np.ravel(value if isinstance(space, spaces.Box) else spaces.flatten(space, value)).astype(np.float64)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the {role} {value!r} is not in {space}") from error
    if len(vector) != spaces.flatdim(space) or not np.isfinite(vector).all():
        raise InputError(f"the {role} must have {spaces.flatdim(space)} finite values, got {value!r}")
    return vector
