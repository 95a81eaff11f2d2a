"""Structural time series: sums of components, plus observation noise."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, check_count, check_positive, convert_to_float64
from pai_torch.filtering.arguments import can_inspect_values, convert_array
from pai_torch.filtering.components import BLOCK_BUILDERS, build_block_diagonal
from pai_torch.filtering.model import LinearGaussianStateSpaceModel

type Parameter = TensorLike | None

_MAX_PERIOD_WITHOUT_HARMONICS, _MAX_ORDER = 400, 50
# Each std's first guess as a fraction of the series' typical change, and the power of time in its unit.
_INITIAL_STDS = {
    "observation_std": (0.5, 0.0),
    "innovation_std": (0.5, 0.0),
    "level_std": (0.3, 0.5),
    "seasonal_std": (0.01, 0.5),
    "slope_std": (0.01, 1.5),
    "acceleration_std": (0.1, 1.5),
}


@dataclass(frozen=True)
class Component:
    kind: str
    settings: dict[str, Any]
    parameters: dict[str, Parameter]


@dataclass(frozen=True)
class StructuralModel:
    """The `build_` functions create these, and `+` adds them. `fit_state_space_model` learns each parameter of None."""

    components: tuple[Component, ...]
    observation_std: Parameter = None

    def __add__(self, other: "StructuralModel") -> Self:
        stds = [x.observation_std for x in (self, other) if x.observation_std is not None]
        if len(stds) > 1:
            raise InputError("both terms have an observation_std; set it once, on their sum")
        return type(self)(self.components + other.components, *stds)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """A name that an earlier component has too gets a number, as in `seasonal_std_2`."""
        values = {key: x.parameters[name] for x, keys in self._iterate_names() for name, key in keys.items()}
        return {"observation_std": self.observation_std, **values}

    def replace_parameters(self, **parameters: Parameter) -> Self:
        values = self.parameters
        if unknown := parameters.keys() - values.keys():
            raise InputError(f"the model has no parameter {min(unknown)}; it has {', '.join(values)}")
        values |= parameters
        components = (
            replace(x, parameters={name: values[key] for name, key in keys.items()})
            for x, keys in self._iterate_names()
        )
        return type(self)(tuple(components), values["observation_std"])

    def build_state_space_model(
        self, times: TensorLike | None = None, **parameters: Parameter
    ) -> LinearGaussianStateSpaceModel:
        """`times` defaults to 0, 1, 2, …. `parameters` replace the model's, and may be tensors with batch axes."""
        model = self.replace_parameters(**parameters)
        values = {name: _convert_parameter(value, name) for name, value in model.parameters.items()}
        device = max((x.device for x in values.values()), key=lambda x: x.type != "cpu")
        steps = compute_time_steps(times).to(device)[:, None, None]
        blocks = [
            BLOCK_BUILDERS[x.kind](steps, **x.settings, **{name: values[key].to(device) for name, key in keys.items()})
            for x, keys in self._iterate_names()
        ]
        transitions, noises, designs, starts = zip(*blocks, strict=True)
        if len(sizes := {len(x) for x in designs}) > 1:
            raise InputError(f"the components must have equal observation sizes, got {sorted(sizes)}")
        diffuse = (steps.new_full(x.shape[-1:], torch.inf).diag() for x in designs)
        return LinearGaussianStateSpaceModel(
            build_block_diagonal(transitions),
            build_block_diagonal(noises),
            torch.cat(designs, -1),
            values["observation_std"].to(device) ** 2 * torch.eye(len(designs[0])).to(steps),
            initial_covariance=build_block_diagonal(
                [y if x is None else x for x, y in zip(starts, diffuse, strict=True)]
            ),
            check_transition_covariance=False,
        )

    def guess_parameters(self, observations: Tensor, times: TensorLike | None) -> dict[str, Any]:
        """Return a starting value for each parameter of None, from (..., time, size) observations."""
        columns = observations.detach().movedim(-2, -1).flatten(0, -2)
        changes = torch.cat([x[~x.isnan()].diff() for x in columns])
        if not changes.any():
            raise InputError("observations must have two different values, or no variance can be estimated")
        scale, steps = float(changes.square().mean().sqrt()), compute_time_steps(times)
        step = float(steps[steps > 0].median().nan_to_num(1.0))
        stds = {name: fraction * scale / step**power for name, (fraction, power) in _INITIAL_STDS.items()}
        guesses: dict[str, Any] = {"observation_std": stds["observation_std"]}
        for component, keys in self._iterate_names():
            for name, key in keys.items():
                guesses[key] = stds.get(name) or [0.5] + [0.0] * (component.settings["order"] - 1)
        return {name: guesses[name] for name, value in self.parameters.items() if value is None}

    def export_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: dict[str, Any]) -> Self:
        return cls(tuple(Component(**x) for x in state["components"]), state["observation_std"])

    def _iterate_names(self) -> Iterator[tuple[Component, dict[str, str]]]:
        """Yield each component, with the model's unique name for each of its parameters."""
        counts: Counter[str] = Counter()
        for component in self.components:
            counts.update(component.parameters.keys())
            yield (
                component,
                {name: f"{name}_{counts[name]}" if counts[name] > 1 else name for name in component.parameters},
            )


def build_local_level(level_std: Parameter = None) -> StructuralModel:
    """A random walk. Here and in the other builders, a std is that of the change over one unit of time."""
    return _build_model("local_level", {}, level_std=level_std)


def build_local_linear_trend(level_std: Parameter = None, slope_std: Parameter = None) -> StructuralModel:
    """A random walk whose slope is a random walk too. The state is (level, slope)."""
    return _build_model("local_linear_trend", {}, level_std=level_std, slope_std=slope_std)


def build_constant_velocity(num_dimensions: int = 2, acceleration_std: Parameter = None) -> StructuralModel:
    """Motion under white-noise acceleration. The state is the positions, which are observed, then the velocities."""
    check_count(num_dimensions, "num_dimensions")
    return _build_model("constant_velocity", {"num_dimensions": num_dimensions}, acceleration_std=acceleration_std)


def build_seasonal(period: float, seasonal_std: Parameter = None, num_harmonics: int | None = None) -> StructuralModel:
    """A drifting cycle: one effect for each step, or `num_harmonics` sinusoids, which allow any period and times."""
    check_positive(period, "period")
    if num_harmonics is not None:
        check_count(num_harmonics, "num_harmonics")
    elif period % 1 or not 2 <= period <= _MAX_PERIOD_WITHOUT_HARMONICS:
        raise InputError(
            f"period must be an integer from 2 to {_MAX_PERIOD_WITHOUT_HARMONICS} without num_harmonics, got {period}"
        )
    return _build_model("seasonal", {"period": period, "num_harmonics": num_harmonics}, seasonal_std=seasonal_std)


def build_autoregressive(
    order: int = 1, autoregressive_coefficients: Parameter = None, innovation_std: Parameter = None
) -> StructuralModel:
    """A stationary process around zero. Add `build_local_level(0)` for an unknown mean."""
    check_count(order, "order")
    if order > _MAX_ORDER:
        raise InputError(f"order must be at most {_MAX_ORDER}, got {order}")
    parameters = {"autoregressive_coefficients": autoregressive_coefficients, "innovation_std": innovation_std}
    return _build_model("autoregressive", {"order": order}, **parameters)


def compute_time_steps(times: TensorLike | None) -> Tensor:
    """Return the differences of `times`, or only one if they are all equal."""
    values = convert_to_float64([0] if times is None else times, "times")
    if values.ndim != 1 or not torch.equal(values, values.cummax(0).values):
        raise InputError("times must be a vector of numbers in ascending order")
    steps = values.diff() if len(values) > 1 else values.new_ones(1)
    return steps[:1] if torch.equal(steps, steps[0].expand_as(steps)) else steps


def _build_model(kind: str, settings: dict[str, Any], **parameters: Parameter) -> StructuralModel:
    return StructuralModel((Component(kind, settings, parameters),))


def _convert_parameter(value: Parameter, name: str) -> Tensor:
    if value is None:
        raise InputError(f"{name} has no value; pass one, or learn it with fit_state_space_model")
    tensor = convert_array(value, name)
    if "_std" not in name:
        return torch.atleast_1d(tensor)
    if can_inspect_values() and not ((tensor >= 0) & tensor.isfinite()).all():
        raise InputError(f"{name} must be finite and not negative, got {value}")
    return tensor[..., None, None, None]
