"""The ask/tell interface."""

# The initial design needs no GP.
__lazy_modules__ = [
    "pai_torch.bayesopt.acquisition",
    "pai_torch.bayesopt.history",
    "pai_torch.bayesopt.surrogate",
    "pandas",
]

import copy
import math
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from pai_torch.bayesopt.acquisition import AcquisitionProblem, build_acquisition
from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.description import describe_arguments, parse_arguments
from pai_torch.bayesopt.history import History
from pai_torch.bayesopt.linear_constraints import LinearConstraint
from pai_torch.bayesopt.outcomes import OutcomeConstraint, Outcomes
from pai_torch.bayesopt.parameters import Parameter
from pai_torch.bayesopt.selection import Selector
from pai_torch.bayesopt.space import SearchSpace
from pai_torch.bayesopt.surrogate import WarmStart
from pai_torch.bayesopt.trials import NoFeasibleTrialError, Params, Recommendation, SpaceExhaustedError, Trial
from pai_torch.core.devices import get_float64_device, resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed
from pai_torch.core.validation import check_count, check_probability, check_seed

type ExceptionTypes = type[Exception] | tuple[type[Exception], ...]

MAX_NUM_TRIALS = 3000
_ACQUISITION_NAMES = ("auto", "log_ei", "log_nei", "ucb", "pi", "thompson")
_NUM_BEST_ROWS = 4
# Selecting the best of many estimates also selects the GP's errors. Without this factor, 90% intervals cover about 80%.
_SELECTION_WIDENING = 1.3


class BayesianOptimizer:
    """Suggests the settings to try next, from a GP of the results so far.

    Args:
        space: The parameters, by name.
        direction: "minimize" or "maximize" for one objective named "value", or a mapping from names to directions.
        constraints: `LinearConstraint`s, which every suggestion satisfies, and `OutcomeConstraint`s.
        acquisition: "log_ei", "log_nei", "ucb", "pi" or "thompson". "auto" is "log_nei" with noise and "log_ei"
            without, and the expected hypervolume improvement for several objectives.
        noisy: Whether a repeated trial can give another result. None infers it.
        num_initial_trials: The size of the space-filling design. Earlier data count toward it. Default: 4 plus the
            number of parameters.
        reference_point: The worst useful value of each of several objectives.
        seed: Repeats the suggestions for the same results, and leaves the global generators unchanged.
        device: Of the GPs: "auto", "cpu" or "cuda".
    """

    def __init__(
        self,
        space: Mapping[str, Parameter],
        direction: str | Mapping[str, str] = "minimize",
        *,
        constraints: Sequence[LinearConstraint | OutcomeConstraint] = (),
        acquisition: str = "auto",
        noisy: bool | None = None,
        num_initial_trials: int | None = None,
        reference_point: Mapping[str, float] | Sequence[float] | None = None,
        seed: int | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        types = LinearConstraint | OutcomeConstraint
        if not (isinstance(constraints, Sequence) and all(isinstance(x, types) for x in constraints)):
            raise InputError(
                f"constraints must be a list of LinearConstraint and OutcomeConstraint, got {constraints!r}"
            )
        self.space = SearchSpace(space, [x for x in constraints if isinstance(x, LinearConstraint)])
        self.outcomes = Outcomes(direction, [x for x in constraints if isinstance(x, OutcomeConstraint)])
        for name in space.keys() & self.outcomes.names:
            raise InputError(f"{name!r} is the name of both a parameter and an outcome")
        names = _ACQUISITION_NAMES if self.outcomes.num_objectives == 1 else ("auto",)
        if acquisition not in names:
            raise InputError(f"acquisition must be one of {names} for these objectives, got {acquisition!r}")
        if not (noisy is None or isinstance(noisy, bool)):
            raise InputError(f"noisy must be a Boolean or None, got {noisy!r}")
        self.num_initial_trials = 4 + len(space) if num_initial_trials is None else num_initial_trials
        check_count(self.num_initial_trials, "num_initial_trials")
        check_seed(seed)
        self.acquisition, self.noisy = acquisition, noisy
        self.seed = secrets.randbits(63) if seed is None else int(seed)
        self.reference_point = None if reference_point is None else self.outcomes.parse_reference_point(reference_point)
        self._device = get_float64_device(resolve_device(device))
        self._rows, self._values = np.empty((0, len(space))), np.empty((0, len(self.outcomes.names)))
        self._is_pending = np.empty(0, dtype=bool)
        self._warm_starts: dict[str, WarmStart] = {}
        self._history: History | None = None

    def ask(self) -> Trial:
        """Return a new pending trial. It accounts for the other pending trials, and differs from all earlier ones."""
        self._check_capacity(1)
        generator = np.random.default_rng(derive_seed(self.seed, len(self._rows)))
        selector = Selector(self.space, self._rows, bool(self.noisy), generator)
        if len(self._rows) < self.num_initial_trials or len(self._get_history().rows) < 2:
            row = selector.select_from_design(self.seed)
        else:
            problem = self._build_problem()
            row = selector.select_by_acquisition(problem, self.acquisition, self._find_best_rows(problem, generator))
            # Only `ask` advances the warm starts, so reading a result does not change later suggestions.
            self._warm_starts = dict(self._get_history().warm_starts)
        return self.add_pending_trial(self.space.decode(row))

    def ask_batch(self, num_trials: int) -> list[Trial]:
        """Return trials to run in parallel. They are fewer than `num_trials` if the space has no more settings."""
        check_count(num_trials, "num_trials")
        self._check_capacity(num_trials)
        trials = [self.ask()]
        with suppress(SpaceExhaustedError):
            while len(trials) < num_trials:
                trials.append(self.ask())
        return trials

    def tell(self, trial: Trial | int, result: Any, *, params: Mapping[str, Any] | None = None) -> Trial:
        """Record the result of a pending trial, and return the finished trial.

        `result` is a number, or the outcomes as a mapping or in order. None, NaN or infinity is a failure.
        `params` has the values that were used, where they differ from those suggested.
        """
        number = trial.number if isinstance(trial, Trial) else trial
        if not (isinstance(number, int | np.integer) and 0 <= number < len(self._rows)):
            raise InputError(f"there is no trial {number!r}; use add_trial for a setting that ask did not return")
        if not self._is_pending[number]:
            raise InputError(f"trial {number} already has a result; use add_trial to record a repetition")
        suggested = self._build_trial(number).params
        if isinstance(trial, Trial) and params is None and trial.params != suggested:
            raise InputError(
                f"trial {number} was suggested as {suggested}, not {trial.params}; pass changes as params="
            )
        try:
            row, values = self.space.encode({**suggested, **(params or {})}), self.outcomes.parse_result(result)
        except InputError as error:
            raise InputError(f"trial {number}: {error}") from None
        self._rows[number], self._values[number], self._is_pending[number], self._history = row, values, False, None
        return self._build_trial(number)

    def run(self, objective: Callable[..., Any], num_trials: int, *, catch: ExceptionTypes = ()) -> Self:
        """Evaluate `objective(**params)` on `num_trials` more trials, or until the space is exhausted.

        An exception of a type in `catch` is a failed trial. Any other propagates, with this optimizer as its attribute
        `optimizer`, so that the results so far are not lost.
        """
        check_count(num_trials, "num_trials")
        self._check_capacity(num_trials)
        with track_progress("Optimizing", num_trials) as advance:
            try:
                for _ in range(num_trials):
                    trial, result = self.ask(), None
                    with suppress(catch):  # type: ignore[arg-type]
                        result = objective(**trial.params)
                    self.tell(trial, result)
                    advance(1)
            except SpaceExhaustedError as error:
                warnings.warn(str(error), stacklevel=2)
            except BaseException as error:
                vars(error)["optimizer"] = self
                error.add_note("The trials so far are in this exception's attribute `optimizer`.")
                raise
        return self

    def add_trial(self, params: Mapping[str, Any], result: Any) -> Trial:
        """Record a finished trial that `ask` did not suggest."""
        return self._append([self.space.encode(params)], [self.outcomes.parse_result(result)])[0]

    def add_pending_trial(self, params: Mapping[str, Any]) -> Trial:
        """Record a setting that `ask` did not suggest, and whose result `tell` will give."""
        return self._append([self.space.encode(params)], [None])[0]

    def add_trials(self, data: pd.DataFrame | Iterable[Mapping[str, Any]]) -> list[Trial]:
        """Record earlier data, all rows or none. A row has the parameters and the outcomes, and may have a "status"."""
        rows, results = [], []
        for label, record in _label_records(data):
            try:
                rows.append(self.space.encode({name: record[name] for name in self.space.parameters if name in record}))
                is_pending = "status" not in self.space.parameters and record.get("status") == "pending"
                results.append(None if is_pending else self.outcomes.parse_result(record))
            except InputError as error:
                raise InputError(f"row {label}: {error}") from None
        return self._append(rows, results)

    @property
    def trials(self) -> list[Trial]:
        """All trials, in the order of their numbers."""
        return [self._build_trial(number) for number in range(len(self._rows))]

    @property
    def best_params(self) -> Params:
        """The setting of the trial that `recommend` returns."""
        return self.recommend().params

    @property
    def best_value(self) -> float:
        """The objective at `best_params`: the observation, or the posterior's estimate if it is noisy."""
        return self.recommend().value

    @property
    def pareto_front(self) -> list[Trial]:
        """The feasible trials whose observed objectives no other's dominate."""
        return [self._build_trial(number) for number in self.outcomes.find_pareto_front(self._values)]

    def compute_hypervolume(self, reference_point: Mapping[str, float] | Sequence[float] | None = None) -> float:
        """Return the volume between `pareto_front` and the reference point, by default the constructor's."""
        point = (
            self.reference_point if reference_point is None else self.outcomes.parse_reference_point(reference_point)
        )
        if point is None:
            raise InputError("compute_hypervolume needs a reference_point")
        return self.outcomes.compute_hypervolume(self._values, point)

    def recommend(self, probability: float = 0.9) -> Recommendation:
        """Return the best feasible trial. Where an outcome is noisy, its posterior decides, not its observation."""
        check_probability(probability, "probability")
        if self.outcomes.num_objectives > 1:
            raise InputError("several objectives have no single best trial; use pareto_front")
        history = self._get_history()
        values = history.estimate_values()
        if not (indices := np.flatnonzero(self.outcomes.find_feasible(values))).size:
            cause = "is feasible under the outcome constraints" if len(values) else "is completed"
            raise NoFeasibleTrialError(f"no trial {cause}")
        index = indices[self.outcomes.compute_gains(values[indices]).argmax()]
        trial = self._build_trial(int(np.flatnonzero(~np.isnan(self._values[:, 0]))[index]))
        value = float(values[index, 0])
        if self.noisy is False:
            return Recommendation(trial, value, value, value, is_noisy=False)
        prediction = history.noisy_objective.predict(history.points[index, None], probability, _SELECTION_WIDENING)
        _, lower, upper = prediction[:, 0].tolist()
        return Recommendation(trial, value, min(value, lower), max(value, upper), history.surrogates[0].is_noisy)

    def predict(self, settings: Iterable[Mapping[str, Any]], probability: float = 0.9) -> pd.DataFrame:
        """Return each noise-free outcome's estimate and central interval: the columns name, name_lower, name_upper."""
        check_probability(probability, "probability")
        points, columns = self._encode_settings(settings), dict[str, Array]()
        for name, surrogate in zip(self.outcomes.names, self._get_history().surrogates, strict=True):
            columns[name], columns[f"{name}_lower"], columns[f"{name}_upper"] = surrogate.predict(points, probability)
        return pd.DataFrame(columns)

    @torch.no_grad()
    def compute_acquisition(self, settings: Iterable[Mapping[str, Any]]) -> Array:
        """Return the score that `ask` maximizes. Thompson sampling has no fixed score, and gives that of "auto"."""
        points = self._encode_settings(settings)
        name = "auto" if self.acquisition == "thompson" else self.acquisition
        return build_acquisition(self._build_problem(), name)(points[:, None]).cpu().numpy()

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each trial, with its status, parameters and outcomes. `add_trials` reads it."""
        records = [{"status": trial.status, **trial.params, **trial.outcomes} for trial in self.trials]
        columns = dict.fromkeys(["status", *self.space.parameters, *self.outcomes.names])
        frame = pd.DataFrame(records, columns=list(columns))
        for name, parameter in self.space.parameters.items():
            if None in getattr(parameter, "choices", ()):
                # pandas would turn None into NaN.
                frame[name] = pd.Series([record[name] for record in records], dtype=object)
        return frame

    def export_state(self) -> dict[str, Any]:
        arrays = {"rows": self._rows, "values": self._values, "is_pending": self._is_pending}
        return copy.deepcopy({"arguments": describe_arguments(self), **arrays, "warm_starts": self._warm_starts})

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        optimizer = cls(**parse_arguments(state["arguments"]), device=user_objects.get("device", "auto"))
        optimizer._rows, optimizer._values, optimizer._is_pending = state["rows"], state["values"], state["is_pending"]
        optimizer._warm_starts = state["warm_starts"]
        return optimizer

    def _check_capacity(self, num_new_trials: int) -> None:
        if (total := len(self._rows) + num_new_trials) > MAX_NUM_TRIALS:
            raise InputError(f"that makes {total:,} trials, and the limit is {MAX_NUM_TRIALS:,}")

    def _append(self, rows: Sequence[Array], results: Sequence[Array | None]) -> list[Trial]:
        """Add a trial for each row. A result of None is pending."""
        self._check_capacity(len(rows))
        unknown, is_pending = np.full(len(self.outcomes.names), math.nan), [result is None for result in results]
        self._rows = np.vstack([self._rows, *rows])
        self._values = np.vstack([self._values, *(unknown if result is None else result for result in results)])
        self._is_pending = np.append(self._is_pending, is_pending).astype(bool)
        self._history = self._history if all(is_pending) else None
        return [self._build_trial(number) for number in range(len(self._rows) - len(rows), len(self._rows))]

    def _build_trial(self, number: int) -> Trial:
        params, values = self.space.decode(self._rows[number], snap=False), self._values[number].tolist()
        if math.isnan(values[0]):
            return Trial(number, params, "pending" if self._is_pending[number] else "failed")
        return Trial(number, params, "completed", dict(zip(self.outcomes.names, values, strict=True)))

    def _get_history(self) -> History:
        if self._history is None:
            rows, values = self._rows[~self._is_pending], self._values[~self._is_pending]
            self._history = History(
                self.space,
                self.outcomes,
                rows,
                values,
                noisy=self.noisy,
                warm_starts=self._warm_starts,
                device=self._device,
            )
        return self._history

    def _encode_settings(self, settings: Iterable[Mapping[str, Any]]) -> torch.Tensor:
        if not len(self._get_history().rows):
            raise InputError("a prediction needs at least one completed trial")
        if not (rows := [self.space.encode(x, check_constraints=False) for _, x in _label_records(settings)]):
            raise InputError("settings is empty")
        return self.space.compute_features(np.array(rows), self._device)

    def _build_problem(self) -> AcquisitionProblem:
        pending_points = self.space.compute_features(self._rows[self._is_pending], self._device)
        return self._get_history().build_problem(pending_points, self.reference_point)

    def _find_best_rows(self, problem: AcquisitionProblem, generator: np.random.Generator) -> Array:
        """Return the rows around which the search for the next setting is densest."""
        if self.outcomes.num_objectives > 1 and (front := self.outcomes.find_pareto_front(self._values)):
            return generator.permutation(self._rows[front])
        order = problem.compute_ranking(problem.estimate_values()).argsort(descending=True)
        return self._get_history().rows[order[:_NUM_BEST_ROWS].tolist()]


def _label_records(data: pd.DataFrame | Iterable[Mapping[str, Any]]) -> Iterable[tuple[Any, Mapping[str, Any]]]:
    return zip(data.index, data.to_dict("records"), strict=True) if isinstance(data, pd.DataFrame) else enumerate(data)
