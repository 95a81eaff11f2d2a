"""The types of parameter. Each converts between a user's value and one number: the value, or the index of a choice."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, cast

import numpy as np

from pai_torch.core.errors import InputError

type Parameter = FloatParameter | IntParameter | CategoricalParameter

_MAX_MAGNITUDE, _MAX_NUM_STEPS = 1e100, 10**15


def is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and bool(abs(cast(float, value)) < math.inf)


@dataclass(frozen=True)
class FloatParameter:
    """A number from `low` to `high`, inclusive.

    Args:
        log: Whether to search on a logarithmic scale, for which `low` must be positive.
        step: Suggestions are `low` plus a multiple of it. A recorded trial may lie between two steps.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def validate(self) -> None:
        if not all(is_finite_number(bound) and abs(bound) <= _MAX_MAGNITUDE for bound in (self.low, self.high)):
            raise InputError(f"low and high must be finite numbers within ±1e100, got {self.low!r} and {self.high!r}")
        if self.low >= self.high:
            raise InputError(f"low must be less than high, got {self.low} and {self.high}")
        if not isinstance(self.log, bool):
            raise InputError(f"log must be a Boolean, got {self.log!r}")
        if self.log and self.low <= 0:
            raise InputError(f"a log scale needs a positive low, got {self.low}")
        if self.step is None:
            return
        span = self.high - self.low
        if not (is_finite_number(self.step) and span / _MAX_NUM_STEPS <= self.step <= span * (1 + 1e-9)):
            raise InputError(f"step must be from (high - low)/1e15 to high - low, got {self.step!r}")
        if self.log and self.step >= 2 * self.low:
            raise InputError(f"a log scale needs a step below 2 * low, got {self.step}")

    def encode(self, value: Any) -> float:
        """A value between two steps is valid: an experiment is recorded as it was run."""
        if not is_finite_number(value):
            raise InputError(f"{value!r} is not a finite number")
        if not self.low <= value <= self.high:
            raise InputError(f"{value} is outside the range from {self.low} to {self.high}")
        return float(value)

    def decode(self, number: float) -> Any:
        if self.step is not None:
            # Decimal arithmetic gives 0.3, where binary arithmetic gives 0.30000000000000004.
            number = float(Decimal(str(self.low)) + round((number - self.low) / self.step) * Decimal(str(self.step)))
        return float(min(self.high, max(self.low, number)))


@dataclass(frozen=True)
class IntParameter(FloatParameter):
    """An integer from `low` to `high`, inclusive. `log` and `step` are as in `FloatParameter`."""

    step: int = 1

    def validate(self) -> None:
        for name in ("low", "high", "step"):
            if not (is_finite_number(value := getattr(self, name)) and value % 1 == 0 and abs(value) <= _MAX_NUM_STEPS):
                raise InputError(f"{name} must be an integer within ±1e15, got {value!r}")
        super().validate()

    def encode(self, value: Any) -> float:
        if not (number := super().encode(value)).is_integer():
            raise InputError(f"{value} is not an integer")
        return number

    def decode(self, number: float) -> int:
        return round(number)


@dataclass(frozen=True)
class CategoricalParameter:
    """One of the unordered `choices`, which are strings, numbers, Booleans or None."""

    choices: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.choices, Sequence | np.ndarray) and not isinstance(self.choices, str):
            choices = tuple(x.item() if isinstance(x, np.generic) else x for x in self.choices)
            object.__setattr__(self, "choices", choices)

    def validate(self) -> None:
        if not (isinstance(self.choices, tuple) and self.choices):
            raise InputError(f"choices must be a nonempty list, got {self.choices!r}")
        if not all(x is None or isinstance(x, str | bool) or is_finite_number(x) for x in self.choices):
            raise InputError(f"choices must be strings, finite numbers, Booleans or None, got {list(self.choices)}")
        if len(set(self.choices)) < len(self.choices):
            raise InputError(f"choices has a duplicate: {list(self.choices)}")

    def encode(self, value: Any) -> float:
        if np.ndim(value) or value not in self.choices:
            raise InputError(f"{value!r} is not one of {list(self.choices)}")
        return self.choices.index(value)

    def decode(self, number: float) -> Any:
        return self.choices[round(number)]


PARAMETER_TYPES: dict[str, type[Parameter]] = {
    "float": FloatParameter,
    "int": IntParameter,
    "categorical": CategoricalParameter,
}
