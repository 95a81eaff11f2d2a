"""Conversion and validation of users' arguments."""

import math
import numbers
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pai_torch.core.errors import InputError

type TensorLike = Tensor | ArrayLike


def convert_to_tensor(values: TensorLike, name: str) -> Tensor:
    """Return `values` as a tensor with no gradient. Python floats become float64."""
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers") from error
    if tensor.is_complex():
        raise InputError(f"{name} must be real; stack its real and imaginary parts")
    return tensor


def convert_to_float64(values: TensorLike, name: str) -> Tensor:
    """Return a finite float64 copy of `values` on the CPU."""
    tensor = convert_to_tensor(values, name).cpu().to(torch.float64, copy=True)
    if not tensor.isfinite().all():
        raise InputError(f"{name} contains NaN or infinity")
    return tensor


def check_choice(value: object, choices: Iterable[str], name: str) -> None:
    if value not in (choices := tuple(choices)):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(count: int, name: str, minimum: int = 1) -> None:
    if not isinstance(count, numbers.Integral) or count < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {count!r}")


def check_nonnegative(value: float, name: str) -> None:
    if np.ndim(value) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be one finite number that is not negative, got {value}")


def check_positive(value: float, name: str) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < math.inf):
        raise InputError(f"{name} must be one positive number, got {value!r}")


def check_fraction(value: float, name: str) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be from 0 to 1, got {value!r}")


def check_seed(seed: int | None) -> None:
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64):
        raise InputError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")


def check_probability(value: float, name: str) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise InputError(f"{name} must be between 0 and 1, exclusive, got {value!r}")
