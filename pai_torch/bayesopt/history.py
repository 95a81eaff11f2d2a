"""The surrogates of a list of trials."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from pai_torch.bayesopt.acquisition import AcquisitionProblem
from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.outcomes import Outcomes
from pai_torch.bayesopt.space import SearchSpace
from pai_torch.bayesopt.surrogate import Surrogate, WarmStart, fit_surrogate

# With fewer completed trials, noise cannot be told from signal, except by a repeated setting.
_MIN_NUM_TRIALS_FOR_NOISE = 10
# The objective's surrogate sees a failure as its worst target with this noise, so nearby successes outweigh it.
_FAILURE_NOISE_VARIANCE = 0.3


class History:
    """The finished trials: `rows`, and their `values`, which are NaN for a failure. Surrogates are fitted on demand."""

    def __init__(
        self,
        space: SearchSpace,
        outcomes: Outcomes,
        rows: Array,
        values: Array,
        *,
        noisy: bool | None,
        warm_starts: Mapping[str, WarmStart],
        device: torch.device,
    ) -> None:
        self._space, self._outcomes, self._noisy = space, outcomes, noisy
        self.warm_starts = dict(warm_starts)
        # A warp would distort hypervolumes and the bounds of constraints.
        self._is_warped = outcomes.num_objectives == 1 and 0 not in outcomes.constraint_columns
        is_failed = np.isnan(values[:, 0])
        self.rows, self.values = rows[~is_failed], values[~is_failed]
        self.points, self._failed_points = (space.compute_features(x, device) for x in (self.rows, rows[is_failed]))

    @cached_property
    def surrogates(self) -> list[Surrogate]:
        """One for each outcome."""
        outcomes, surrogates = self._outcomes, []
        for column, values in enumerate(self.values.T):
            warp = self._is_warped and column == 0
            sign = outcomes.signs[column] if column < outcomes.num_objectives else 1.0
            fit, noisy = partial(self._fit, str(column), self.points, values, sign, warp), self._resolve_noisy(values)
            surrogate = fit(noisy)
            if noisy is None and surrogate.is_noisy:
                # The prior that tests for noise favors little of it, and would make the intervals too narrow.
                self.warm_starts.setdefault(f"{column}/True", surrogate.warm_start)
                surrogate = fit(True)
            surrogates.append(surrogate)
        return surrogates

    @cached_property
    def noisy_objective(self) -> Surrogate:
        """The first objective's surrogate under the assumption of noise, which few trials can hide."""
        if (surrogate := self.surrogates[0]).is_noisy:
            return surrogate
        arguments, sign = (self._space, self.points, self.values[:, 0]), self._outcomes.signs[0]
        return fit_surrogate(*arguments, sign=sign, warp=self._is_warped, noisy=True, warm_start=surrogate.warm_start)

    def estimate_values(self) -> Array:
        """Return `values`, with the posterior's estimates in the columns that are noisy."""
        if not len(self.values) or self._noisy is False:
            return self.values
        pairs = zip(self.surrogates, self.values.T, strict=True)
        return np.column_stack([x.predict(self.points, 0.5)[0] if x.is_noisy else values for x, values in pairs])

    def build_problem(self, pending_points: Tensor, reference_point: Array | None) -> AcquisitionProblem:
        """Failures enter twice: as poor values of the objectives, and as a constraint on a GP of their indicator."""
        outcomes = self._outcomes
        objectives = self.surrogates[: outcomes.num_objectives]
        constraints = [self.surrogates[column] for column in outcomes.constraint_columns]
        bounds = list(outcomes.bounds)
        if len(self._failed_points):
            objectives = [
                x.add_observations(self._failed_points, float(x.observations.targets.min()), _FAILURE_NOISE_VARIANCE)
                for x in objectives
            ]
            constraints.append(self._failure_surrogate)
            bounds.append(np.array([-np.inf, 0.5]))
        bounds = [np.sort(x.transform.apply_linear(pair)) for x, pair in zip(constraints, bounds, strict=True)]
        # The targets are rounded, and an observation on a bound is feasible.
        widened_bounds = torch.from_numpy(np.reshape(bounds, (-1, 2)) + np.array([-1e-8, 1e-8])).to(self.points)
        reference = None
        if reference_point is not None:
            targets = [x.transform.apply_linear(value) for x, value in zip(objectives, reference_point, strict=True)]
            reference = self.points.new_tensor(targets)
        is_indicator = torch.from_numpy(self._space.is_indicator).to(self.points.device)
        return AcquisitionProblem(
            objectives, constraints, widened_bounds, self.points, pending_points, reference, is_indicator
        )

    @cached_property
    def _failure_surrogate(self) -> Surrogate:
        # As in every surrogate, the completed trials come first.
        indicators = np.repeat([0.0, 1.0], [len(self.points), len(self._failed_points)])
        return self._fit("failure", torch.cat([self.points, self._failed_points]), indicators, 1.0, False, None)

    def _resolve_noisy(self, values: Array) -> bool | None:
        if self._noisy is not None:
            return self._noisy
        settings = list(map(tuple, self.rows.tolist()))
        if len(set(zip(settings, values.tolist(), strict=True))) > len(set(settings)):
            return True
        return None if len(values) >= _MIN_NUM_TRIALS_FOR_NOISE else False

    def _fit(self, key: str, points: Tensor, values: Array, sign: float, warp: bool, noisy: bool | None) -> Surrogate:
        key = f"{key}/{noisy}"
        surrogate = fit_surrogate(
            self._space, points, values, sign=sign, warp=warp, noisy=noisy, warm_start=self.warm_starts.get(key)
        )
        self.warm_starts[key] = surrogate.warm_start
        return surrogate
