"""The ask/tell interface."""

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

from pai_torch.bayesopt.acquisition import (
    ACQUISITION_NAMES,
    AcquisitionProblem,
    build_acquisition,
    select_by_thompson_sampling,
)
from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.description import describe_arguments, parse_arguments
from pai_torch.bayesopt.history import History
from pai_torch.bayesopt.linear_constraints import LinearConstraint
from pai_torch.bayesopt.outcomes import OutcomeConstraint, Outcomes
from pai_torch.bayesopt.parameters import Parameter
from pai_torch.bayesopt.search import generate_candidates, rank_candidates
from pai_torch.bayesopt.space import SearchSpace
from pai_torch.bayesopt.surrogate import WarmStart
from pai_torch.bayesopt.trials import NoFeasibleTrialError, Params, Recommendation, SpaceExhaustedError, Trial
from pai_torch.core.devices import create_generator, get_float64_device, resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed
from pai_torch.core.validation import check_count, check_probability, check_seed

type ExceptionTypes = type[Exception] | tuple[type[Exception], ...]

MAX_NUM_TRIALS = 3000
_NUM_BEST_ROWS = 4
_NUM_FALLBACK_ROWS = 200_000
_NUM_INITIAL = (4, 1)


class BayesianOptimizer:
    """Suggests the settings to try next, from a GP of the results so far.

    Args:
        space: The parameters, by name.
        direction: "minimize" or "maximize" for one objective named "value", or a mapping from names to directions.
        constraints: `LinearConstraint`s, which every suggestion satisfies, and `OutcomeConstraint`s.
        acquisition: "log_ei", "log_nei", "ucb", "pi" or "thompson". "auto" is "log_nei" with noise and "log_ei"
            without, and the expected hypervolume improvement for several objectives.
        noisy: Whether a repeated trial can give another result. None infers it.
        num_initial_trials: The size of the space-filling design. Earlier data count toward it.
        reference_point: The worst useful value of each of several objectives.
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
        names = ACQUISITION_NAMES if self.outcomes.num_objectives == 1 else ("auto",)
        if acquisition not in names:
            raise InputError(f"acquisition must be one of {names} for these objectives, got {acquisition!r}")
        if not (noisy is None or isinstance(noisy, bool)):
            raise InputError(f"noisy must be a Boolean or None, got {noisy!r}")
        self.num_initial_trials = (
            _NUM_INITIAL[0] + _NUM_INITIAL[1] * len(space) if num_initial_trials is None else num_initial_trials
        )
        check_count(self.num_initial_trials, "num_initial_trials")
        check_seed(seed)
        self.acquisition, self.noisy, self.seed = acquisition, noisy, secrets.randbits(63) if seed is None else seed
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
        is_initial = len(self._rows) < self.num_initial_trials or len(self._get_history().rows) < 2
        params = self.space.decode(self._select_initial_row(generator) if is_initial else self._select_row(generator))
        # Only `ask` advances the warm starts, so reading a result does not change later suggestions.
        self._warm_starts = self._warm_starts if is_initial else dict(self._get_history().warm_starts)
        return self._append([self.space.encode(params)], [None])[0]

    def ask_batch(self, num_trials: int) -> list[Trial]:
        """Return trials to run in parallel. They are fewer than `num_trials` if the space has no more settings."""
        check_count(num_trials, "num_trials")
        self._check_capacity(num_trials)
        trials = [self.ask()]
        try:
            while len(trials) < num_trials:
                trials.append(self.ask())
        except SpaceExhaustedError:
            pass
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
        return self._append([self.space.encode(params)], [None])[0]

    def add_trials(self, data: pd.DataFrame | Iterable[Mapping[str, Any]]) -> list[Trial]:
        """Record earlier data, all rows or none. A row has the parameters and the outcomes, and may have a "status"."""
        rows, results = [], []
        pairs = (
            zip(data.index, data.to_dict("records"), strict=True) if isinstance(data, pd.DataFrame) else enumerate(data)
        )
        for label, record in pairs:
            try:
                rows.append(self.space.encode({name: record[name] for name in self.space.parameters if name in record}))
                is_pending = "status" not in self.space.parameters and record.get("status") == "pending"
                results.append(None if is_pending else self.outcomes.parse_result(record))
            except InputError as error:
                raise InputError(f"row {label}: {error}") from None
        return self._append(rows, results)

    @property
    def trials(self) -> list[Trial]:
        return [self._build_trial(number) for number in range(len(self._rows))]

    @property
    def best_params(self) -> Params:
        return self.recommend().params

    @property
    def best_value(self) -> float:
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
        if self.noisy is False or not history.surrogates[0].is_noisy:
            return Recommendation(trial, *[float(values[index, 0])] * 3, is_noisy=False)  # type: ignore[misc]
        value, lower, upper = history.surrogates[0].predict(history.points[index, None], probability)[:, 0].tolist()
        return Recommendation(trial, value, lower, upper, is_noisy=True)

    def predict(self, settings: Iterable[Mapping[str, Any]], probability: float = 0.9) -> pd.DataFrame:
        """Return each noise-free outcome's estimate and central interval: the columns name, name_lower, name_upper."""
        check_probability(probability, "probability")
        points, columns = self._encode_settings(settings), dict[str, Array]()
        for name, surrogate in zip(self.outcomes.names, self._get_history().surrogates, strict=True):
            columns |= zip(
                (name, f"{name}_lower", f"{name}_upper"), surrogate.predict(points, probability), strict=True
            )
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
        frame = pd.DataFrame(
            records, columns=list(dict.fromkeys(["status", *self.space.parameters, *self.outcomes.names]))
        )
        for name, parameter in self.space.parameters.items():
            if None in getattr(parameter, "choices", ()):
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
        records = settings.to_dict("records") if isinstance(settings, pd.DataFrame) else settings
        if not (rows := [self.space.encode(params, check_constraints=False) for params in records]):
            raise InputError("settings is empty")
        return self.space.compute_features(np.array(rows), self._device)

    def _build_problem(self) -> AcquisitionProblem:
        pending_points = self.space.compute_features(self._rows[self._is_pending], self._device)
        return self._get_history().build_problem(pending_points, self.reference_point)

    def _select_initial_row(self, generator: np.random.Generator) -> Array:
        engine = torch.quasirandom.SobolEngine(len(self.space.parameters), scramble=True, seed=self.seed)
        coordinates = engine.draw(len(self._rows) + 1, dtype=torch.float64)[-1:].numpy()
        row = self._find_untried(self.space.build_rows(coordinates, generator, spread=True))
        row = self._find_any_untried(generator) if row is None else row
        return self.space.sample_rows(_NUM_FALLBACK_ROWS, generator)[0] if row is None else row

    def _select_row(self, generator: np.random.Generator) -> Array:
        problem = self._build_problem()
        values = problem.estimate_values()
        order = problem.compute_ranking(values).argsort(descending=True)[:_NUM_BEST_ROWS].cpu().numpy()
        best_rows = self._get_history().rows[order]
        if self.outcomes.num_objectives > 1 and (front := self.outcomes.find_pareto_front(self._values)):
            best_rows = generator.permutation(self._rows[front])
        rows = generate_candidates(self.space, best_rows, generator)
        name, may_repeat = self.acquisition, False
        if self._find_untried(rows) is None:
            row = self._find_any_untried(generator)
            # Expected improvement is zero at a tried setting, so UCB selects the one to repeat.
            rows, name, may_repeat = (rows, "ucb", True) if row is None else (np.vstack([rows, row]), name, False)
        if name == "thompson":
            rows = rows[self.space.find_untried(rows, self._rows)]
            sample_generator = create_generator(int(generator.integers(2**63)), torch.device("cpu"))
            points = self.space.compute_features(rows, self._device)
            return rows[select_by_thompson_sampling(problem, points, sample_generator)]
        rows = rank_candidates(self.space, build_acquisition(problem, name), rows, generator, self._device)
        row = None if may_repeat else self._find_untried(rows)
        return rows[0] if row is None else row

    def _find_untried(self, rows: Array) -> Array | None:
        """Return the first of `rows` that is not a trial."""
        for start in range(0, len(rows), 32):
            block = rows[start : start + 32]
            if (is_untried := self.space.find_untried(block, self._rows)).any():
                return block[is_untried.argmax()]
        return None

    def _find_any_untried(self, generator: np.random.Generator) -> Array | None:
        """Return an untried row. If there is none, return None where a repetition is useful, and raise otherwise."""
        for num_rows in (256, _NUM_FALLBACK_ROWS if self.space.box.num_settings <= _NUM_FALLBACK_ROWS else 10_000):
            if (row := self._find_untried(rows := self.space.sample_rows(num_rows, generator))) is not None:
                return row
        if self.noisy and len(rows):
            return None
        raise SpaceExhaustedError(
            f"the space is exhausted: no setting was found beyond the {len(self._rows):,} that are tried or pending; "
            "set noisy to true to repeat settings"
        )
