"""What bandits and agents share: settings as dataclass fields, a private generator, and a saved state."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_count, check_seed


@dataclass(eq=False)
class Learner:
    _: KW_ONLY
    seed: int | None = None

    # The attributes that learning changes. Their names are part of the file format.
    _SAVED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        check_seed(self.seed)
        for field in fields(self):
            if field.name.startswith("num_") or field.name.endswith(("_size", "_interval", "horizon")):
                check_count(getattr(self, field.name), field.name)
        self._random = np.random.default_rng(self.seed)

    def draw_seed(self) -> int:
        """Return a seed from the private generator."""
        return int(self._random.integers(2**62))

    def export_parameters(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON values."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def export_state(self) -> dict[str, Any]:
        """Return what `save_model` stores."""
        learned = {name: getattr(self, name) for name in self._SAVED_ATTRIBUTES}
        return {"parameters": self.export_parameters(), "learned": learned, "random": self._random.bit_generator.state}

    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from the `export_state` of a learner with the same parameters."""
        self._random.bit_generator.state = state["random"]
        for name in self._SAVED_ATTRIBUTES:
            setattr(self, name, state["learned"][name])

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        """Invert `export_state`. `user_objects` are the keyword arguments of `load_model`."""
        learner = cls(**cls._import_parameters(state["parameters"], user_objects))
        learner.load_state(state)
        return learner

    @classmethod
    def _import_parameters(cls, parameters: dict[str, Any], user_objects: Mapping[str, Any]) -> dict[str, Any]:
        return parameters

    def _select_maximum(self, values: np.ndarray) -> int:
        """Return the index of the largest value. Ties are broken at random."""
        indices = np.flatnonzero(values == values.max())
        return int(indices[self._random.integers(len(indices)) if len(indices) > 1 else 0])


def convert_reward(reward: Any) -> float:
    value = np.asarray(reward).item() if np.size(reward) == 1 else None
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise InputError(f"reward must be one finite number, got {reward!r}")
    return float(value)


def update_moments(moments: np.ndarray, value: float) -> None:
    """Add `value` to a count, a mean and a sum of squared deviations, in place (Welford's algorithm)."""
    count, deviation = moments[0] + 1, value - moments[1]
    moments += 1, deviation / count, deviation**2 * (count - 1) / count
